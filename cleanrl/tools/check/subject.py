"""A script under examination, reached only through `Args`, `make_env`, `Agent` and `train`."""

import contextlib
import functools
import io
import shlex
import tempfile
import traceback
import typing
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium as gym
import torch

from cleanrl.runtime.envs.envs import Envs
from cleanrl.runtime.errors import BadInput, Failure, Interrupted, require
from cleanrl.runtime.run.playing import evaluate_agent
from cleanrl.runtime.settings.flags import OPERATIONAL_FLAGS, CommonArgs, with_settings
from cleanrl.runtime.settings.parsing import parse
from cleanrl.runtime.tensorfiles import load_model
from cleanrl.tools.check.data import random_episodes
from cleanrl.tools.check.goal_tasks import WithGoals
from cleanrl.tools.check.pair import PAIR_ID, registered_pair
from cleanrl.tools.check.tasks import Cues, Family, FinalForkWithRival, Lopsided, Record, Task

ENV_ID = "CleanrlCheck-v0"
NUM_ENVS = 8
TEST_EPISODES = 200
UPDATES_FOR_A_PROBE = 100  # none is made, but a script refuses a budget that is too small
# A fork's own defaults might track, film or upload.
QUIET = {name: value for name, value in vars(CommonArgs()).items() if name in OPERATIONAL_FLAGS} | {
    "env_kwargs": {},
    "keep_replay": False,
    "device": "cpu",
    "threads": 1,
    "compile": "off",
    "precision": "fp32",
}
HOW_TO_DECLARE = f"""does not say how to shrink it for a check. Import Traits from cleanrl.runtime, and add to its Args:

    traits = Traits(
        check_flags="",  # flags that make it small and quick: layers and batches of 64, and a learning rate of 3e-3
        check_steps=lambda updates: 64 * updates,  # the budget for so many updates with them, on {NUM_ENVS} envs
    )

If it began as a copy of one of our scripts, take the `traits` lines of that script instead."""


class Crash(Exception):
    """The script raised an error, which the message describes."""


class Trial(NamedTuple):
    exploring: Record  # training, and then the saved model's sampled actions
    greedy: Record  # the saved model's likeliest actions


class Subject:
    def __init__(self, script: ModuleType) -> None:
        self.script, self.path, self.flags = script, Path(str(script.__file__)), ""
        is_ours = isinstance(script.Args, type) and issubclass(script.Args, CommonArgs)
        require(
            is_ours,
            f"The Args of {self.path.name} does not inherit cleanrl.runtime.CommonArgs. "
            "If this file is a plain export, check the script that it was made from.",
        )
        self.traits = script.Args.traits
        require(self.traits.check_steps, f"{self.path.name} {HOW_TO_DECLARE}")
        try:
            with self.crashes_explained():
                self.looks_further = self.make_args(one_step=True) != self.make_args()
        except Crash as crash:
            if isinstance(crash.__cause__, BadInput):
                raise BadInput(
                    f"{self.path.name} refuses the flags that its `traits` give for a check.\n{crash}"
                ) from None
            raise
        self.family, self.is_recurrent = self.find_family()

    def find_family(self) -> tuple[Family, bool]:
        """The first kind of env in which the agent can act. Scripts for vectors also take a small image, flattened."""
        crashes = []
        for family in typing.get_args(Family):
            try:
                if agent_output := self.first_action(family):
                    return family, agent_output[1] is not None
            except Crash as crash:
                crashes.append(crash)
        if crashes:
            raise crashes[0]
        raise BadInput(
            f"The make_env of {self.path.name} builds none of the diagnostic envs. It must build the env that "
            "args.env_id names, and take vectors with discrete or continuous actions, or images with discrete ones."
        )

    @functools.cached_property
    def takes_levers(self) -> bool:
        """Some scripts take continuous actions as well as discrete ones."""
        with contextlib.suppress(Crash):
            takes_both = self.family == "discrete" and bool(self.first_action("continuous"))
            return takes_both or self.family in ("continuous", "goal")
        return False

    @functools.cached_property
    def takes_teams(self) -> bool:
        """Whether `make_env` builds an env with several agents."""
        record = Record()
        try:
            return bool(self.first_action(self.family, FinalForkWithRival, record))
        except Crash:
            return record.was_built  # so that the crash is reported

    def first_action(
        self, family: Family, task: type[Task] = Cues, record: Record | None = None
    ) -> tuple[Any, Any] | None:
        """What `act` returns, or None if `make_env` refuses this family or builds some other env."""
        record = record or Record()
        with registered(task, family, record), self.crashes_explained():
            args = self.make_args(task)
            try:
                envs = Envs(self.script.make_env, args, seed=0)
            except BadInput:
                return None
            with contextlib.closing(envs), torch.no_grad():
                if not record.was_built:
                    return None
                agent = self.script.Agent(envs.observation_space, envs.action_space, args).eval()
                output = agent.act(envs.obs, None, True)
            if not (isinstance(output, tuple) and len(output) == 2):
                raise Failure("Agent.act must return (action, state), with None as the state if it has none.")
        return output

    def make_args(
        self, task: type[Task] = Cues, updates: int = UPDATES_FOR_A_PROBE, seed: int = 1, one_step: bool = False
    ) -> Any:
        steps = self.traits.check_steps(updates)
        declared = f"{self.traits.check_flags} {self.traits.one_step_flags * one_step}".replace("{steps}", str(steps))
        self.flags = f"--total-timesteps {steps} --num-envs {NUM_ENVS} {declared}"
        words = [*shlex.split(self.flags), "--env-id", PAIR_ID if task.has_rival else ENV_ID, "--seed", str(seed)]
        return with_settings(parse(self.script.Args, words), **QUIET)

    def try_task(self, task: type[Task], updates: int, seed: int, one_step: bool = False) -> Trial:
        """Train in a folder that is then removed, and play the model that was saved there."""
        script, trial = self.script, Trial(Record(), Record())
        family: Family = "continuous" if task is Lopsided and self.family != "goal" else self.family
        with tempfile.TemporaryDirectory(prefix="cleanrl-check-") as runs_dir, self.crashes_explained():
            args = with_settings(self.make_args(task, updates, seed, one_step), runs_dir=runs_dir)
            if self.traits.data != "none":
                args.dataset = random_episodes(task(family, Record()), self.traits.data == "demonstrations", seed)
            with registered(task, family, trial.exploring):
                folder = script.train(args)
                if not isinstance(folder, str | Path):
                    raise Failure(f"train() must return the run folder, and returned {folder!r}.")
                with contextlib.closing(Envs(script.make_env, args, seed)) as envs:
                    agent = script.Agent(envs.observation_space, envs.action_space, args)
                agent.load_state_dict(load_model(Path(folder)))
                evaluate_agent(agent, script.make_env, args, TEST_EPISODES, greedy=False, seed=seed)
            with registered(task, family, trial.greedy):
                evaluate_agent(agent, script.make_env, args, TEST_EPISODES, greedy=True, seed=seed)
        return trial

    @contextlib.contextmanager
    def crashes_explained(self) -> Iterator[None]:
        """Also hides what the script prints."""
        try:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                yield
        except Interrupted as interruption:  # its advice to resume names a folder that is about to go
            raise Interrupted(interruption.exit_status - 128, "Stopped before the check was complete.") from None
        except (Exception, SystemExit) as error:
            raise Crash(self.describe(error)) from error

    def describe(self, error: BaseException) -> str:
        if isinstance(error, Failure):
            lines = [f"The script stopped: {str(error).partition(' The last good checkpoint')[0]}"]
        else:
            lines = [f"The script crashed with {type(error).__name__}: {error}"]
            own = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) == self.path]
            lines += [f"At {self.path.name}, line {frame.lineno}, in {frame.name}: {frame.line}" for frame in own[-1:]]
        return "\n".join([*lines, f"It was run with {self.flags.strip()}"])


def registered(task: type[Task], family: Family, record: Record) -> contextlib.AbstractContextManager[None]:
    return (registered_pair if task.has_rival else registered_alone)(task, family, record)


@contextlib.contextmanager
def registered_alone(task: type[Task], family: Family, record: Record) -> Iterator[None]:
    """Have ENV_ID name `task`, whose copies all write to `record`."""

    def build() -> gym.Env:
        return WithGoals(task("continuous", record)) if family == "goal" else task(family, record)

    gym.register(ENV_ID, lambda **_: build(), order_enforce=False)
    try:
        yield
    finally:
        del gym.registry[ENV_ID]

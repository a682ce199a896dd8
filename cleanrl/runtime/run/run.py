"""A run, as a script sees it: make envs, compile, start, log, checkpoint. Each job has a file of its own."""

import shlex
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar, cast

import torch
from torch import nn

from cleanrl.runtime.compute.device import choose_device, training_arithmetic
from cleanrl.runtime.compute.speed import FastPath, speed_settings, standing_decisions
from cleanrl.runtime.envs.actions import choices_of
from cleanrl.runtime.envs.envs import Envs, Step
from cleanrl.runtime.envs.failures import is_env_failure
from cleanrl.runtime.envs.families import family_of
from cleanrl.runtime.envs.masks import mask_size_of
from cleanrl.runtime.envs.protocol import Episode, MakeEnv
from cleanrl.runtime.envs.simulators import rehearse
from cleanrl.runtime.envs.units import Units
from cleanrl.runtime.errors import NO_ROOM_TO_WRITE, BadInput, Failure, Interrupted, NonFinite, notify, require
from cleanrl.runtime.files import score_text
from cleanrl.runtime.run.clock import Clock, StopRequest, multiples_passed
from cleanrl.runtime.run.folder import RunFolder
from cleanrl.runtime.run.live_code import source_of
from cleanrl.runtime.run.logs import Logs, Metrics, Progress, check_losses
from cleanrl.runtime.run.playing import measure_at_random, render_without_screen, require_rendering, require_spare_env
from cleanrl.runtime.run.saving import Checkpoints
from cleanrl.runtime.run.side_work import SideWork
from cleanrl.runtime.run.spaces import record_spaces, require_same_spaces
from cleanrl.runtime.run.variables import Variables
from cleanrl.runtime.run.warm_start import start_from
from cleanrl.runtime.seeding import derive_seed, seed_globals
from cleanrl.runtime.settings.flags import CommonArgs
from cleanrl.runtime.settings.source import script_record
from cleanrl.runtime.sharing.tracking import require_wandb_login
from cleanrl.runtime.sharing.upload import require_hub_login, upload_finished_run
from cleanrl.runtime.tensorfiles import save_model

LATE_MASK = (
    "A step of the env gave an action mask, but its first reset gave none, so the agent would ignore it. "
    "Give one in reset too, or add --no-action-masks."
)

ScriptFunction = TypeVar("ScriptFunction", bound=Callable[..., Any])


class Run:
    """Use it in a `with` block, whose end saves the final checkpoint and prints the score.

    Nothing is written until `start`, so input that is refused before then leaves no folder behind.
    `updates_per_step` is the script's gradient steps per transition, for `--compile auto` and for reports.
    """

    folder: Path

    def __init__(self, args: CommonArgs, updates_per_step: float) -> None:
        self.args, self.updates_per_step = args, updates_per_step
        self.source = source_of(args)
        # Ctrl-C also ends the compiler's processes, which is no reason to fall back to eager.
        self.fast_path = FastPath(args, on_failure=self.stop_if_asked)
        self.started = self.has_reached_return = False
        self.variables: Variables | None = None
        self.units = Units()
        self.rehearsed: dict[MakeEnv, bool] = {}

    def __enter__(self) -> Self:
        args = self.args
        with ExitStack() as cleanup:
            self.files = RunFolder(args, self.source, cleanup)
            self.config, self.changed = self.files.config, self.files.changed
            if self.config:
                self.folder = self.files.path
            self.resolved = standing_decisions(self.config.get("resolved", {}), self.changed, args)
            self.device = self.choose_device(self.resolved.get("device", args.device))
            if args.track:
                require_wandb_login()
            if args.upload_model:
                require_hub_login()
            if args.capture_video:
                render_without_screen()
            cleanup.enter_context(training_arithmetic(args.torch_deterministic))
            seed_globals(args.seed, self.device)
            self.cleanup = cleanup.pop_all()
        return self

    def measure_units(self, make_env: MakeEnv, reward_factor: float = 1.0) -> Units:
        """Play at random, to see how large the env's numbers are. Give the result to the agent, which saves it.

        Call this before `make_envs`. `reward_factor` is by how much the user's flags already scale the rewards.
        """
        is_stored = self.args.init_from or (self.config and (self.folder / "checkpoint.pt").exists())
        is_known = self.rehearse(make_env) or is_stored  # `start` loads what a stored agent has
        self.units = Units() if is_known else measure_at_random(make_env, self.args, reward_factor)
        if self.units.in_words():
            self.announce_units("The env's numbers are far from size 1")
        return self.units.to(self.device)

    def make_envs(self, make_env: MakeEnv, kind: type[Envs] = Envs) -> Any:
        """Build the `Envs` that training plays, with the script's `make_env`."""
        self.make_env = make_env
        self.rehearse(make_env)
        self.envs = kind(make_env, self.args, derive_seed(self.args.seed, "training"), self.device)
        self.cleanup.callback(self.envs.close)
        if objection := self.envs.metadata.get("objection"):
            # A stored run must go on, and a user's own script may undo what the wrapper did.
            require(self.config or not script_record(self.source)["script_is_shipped"], objection)
            notify(objection)
        for notice in self.envs.notices:
            notify(notice)
        may_ignore_masks = choices_of(self.envs.action_space) and not mask_size_of(self.envs.observation_space)
        if may_ignore_masks and self.args.action_masks and not family_of(self.args.env_id).is_proven:
            self.envs.unexpected_mask = BadInput(LATE_MASK)
        return self.envs

    def compile(self, function: ScriptFunction) -> ScriptFunction:
        """Have `function` run as one graph from `start` on, if this run compiles. Pass changing values as tensors."""
        return cast(ScriptFunction, self.fast_path.add_function(function))

    def accelerate(self, *networks: nn.Module) -> None:
        """From `start` on, have their linear and convolutional layers compute faster, and in the run's precision."""
        for network in networks:
            self.fast_path.add_network(network)

    def start(self, agent: nn.Module, **parts: Any) -> None:
        """Name everything that a checkpoint must hold. On resume, this puts the saved values into them."""
        args = self.args
        self.parts = {"agent": agent, **parts}
        self.resolve_settings()
        require_spare_env(agent, self.make_env, args)
        if args.capture_video:
            require_rendering(agent, self.make_env, args)
        require_same_spaces(self.config, self.envs)
        self.checkpoints = Checkpoints(self.files, self.envs, self.parts, self.device)
        saved = self.checkpoints.restore(self.restore_envs) if self.config else None
        facts = {"resolved": self.resolved, "spaces": record_spaces(self.envs)}
        if args.init_from and not saved:
            facts["started_from"] = start_from(args, self.make_env, self.envs, self.parts)
        self.stop = StopRequest()
        self.cleanup.callback(self.stop.close)
        self.begin_fast_path()

        self.tracker = self.files.open(facts, self.step, self.cleanup)
        self.folder, self.config = self.files.path, self.files.config
        self.logs = Logs(self.folder, self.step, saved["logs"] if saved else None, self.tracker)
        self.cleanup.callback(self.logs.close)
        self.envs.on_episode = self.note_episode
        self.envs.on_step = None if self.units.reward_offset is None else self.note_step
        self.clock = Clock(saved["seconds"] if saved else 0.0)
        self.side_work = SideWork(args, self.parts, self.envs, self.make_env, self.logs, self.clock, self.stop)
        self.variables = Variables(self.parts, also_saved=lambda: [self, self.envs, self.envs.obs])
        self.cleanup.callback(setattr, self, "variables", None)  # it holds the script's frame

        self.first_step = self.checkpoint_call_step = self.step
        self.next_log_step = saved["next_log_step"] if saved else 0
        self.unlogged: Metrics = {}
        self.passes = 0  # of the script's loop
        self.started, self.has_reached_return = True, self.checkpoints.reached is not None
        if saved:
            self.variables.left_out += saved["left_out"] * (not args.allow_script_change)
            self.side_work.restore(saved["side_work"], self.step)
            if self.side_work.owed:
                self.do_side_work()
        else:
            self.save()
        action = f"Resuming at step {self.step:,}" if saved else "Training"
        notify(f"{action} on {self.fast_path.in_words()}: {self.folder}")
        self.progress = Progress(self.step, args.total_timesteps)
        self.cleanup.callback(self.progress.close)

    @property
    def agent(self) -> nn.Module:
        return self.parts["agent"]

    @property
    def step(self) -> int:
        """Transitions so far, summed over envs."""
        if torch.compiler.is_compiling():
            raise NotImplementedError(
                "it reads run.step, which changes at every call. "
                "Pass torch.tensor(run.step, device=run.device) to it as an argument"
            )
        return self.envs.steps

    @property
    def seconds(self) -> float:
        """Training time so far, without evaluations, videos or the time between a stop and its resume."""
        return self.clock.seconds

    @property
    def returns(self) -> list[float]:
        """The scores of the latest training episodes, oldest first: at least 100, once so many have ended."""
        return list(self.logs.recent_returns)

    def has_budget(self, steps: int) -> bool:
        """Whether `steps` more transitions fit, so that a run never takes more than it was given or needs."""
        if self.variables and not self.variables.is_in_loop:
            self.variables.enter_loop()
        return self.step + steps <= self.args.total_timesteps and not self.has_reached_return

    def count_update(self) -> None:
        """For a script that only learns from data, whose step is one update."""
        self.envs.steps += 1

    def due(self, every: float, steps: int | None = None) -> range:
        """The events, of one every `every` transitions, that fell in the last step of the envs; numbered from 0.

        With several envs a step may pass several multiples, or jump over one, which `step % every == 0` would miss.
        `steps` is how many transitions are new, if that is more than one step of the envs.
        """
        return multiples_passed(self.step - (steps or self.envs.num_envs), self.step, every)

    def log(self, metrics: Metrics) -> None:
        """Record the newest value of each tag, at most once in `--log-frequency` steps. Stops on a non-finite loss.

        A value is a number, a text, an image as uint8, or many numbers for a histogram.
        """
        if self.device.type == "cpu":
            check_losses(self.step, metrics)
        self.unlogged.update(metrics)
        if self.step >= self.next_log_step:
            self.write_metrics()

    def checkpoint(self) -> None:
        """Call this where the parts given to `start` are the whole state. It evaluates, films and saves when due."""
        args, previous = self.args, self.checkpoint_call_step
        self.checkpoint_call_step = self.step
        self.progress.update(self.step, self.logs.recent_returns)
        self.logs.write_arrived(wait=False)
        self.passes += 1
        if self.passes.bit_count() == 1:  # often at first, when a stop loses little
            self.check_variables()
        self.side_work.note_what_is_due(previous, self.step)
        self.do_side_work()
        if not self.has_reached_return and args.stop_at and self.step >= args.stop_at:
            self.stop.signal_number = self.stop.signal_number or signal.SIGTERM
        if self.stop.signal_number:
            self.save()
            self.stop_if_asked()
        if self.checkpoints.is_due(previous):
            try:
                self.save()
            except OSError as error:
                notify(f"Cannot save a checkpoint ({error.strerror}). The one from step {self.saved_step:,} stands.")

    def save(self, is_last: bool = False) -> None:
        """Write a checkpoint now."""
        left_out = self.check_variables(may_stop=not is_last)
        progress = {"next_log_step": self.next_log_step, "side_work": self.side_work.state_dict(), "left_out": left_out}
        self.checkpoints.save(self.logs, self.clock, progress, with_replay=self.args.keep_replay or not is_last)

    @property
    def saved_step(self) -> int:
        return self.checkpoints.saved_step

    def evaluate(self) -> None:
        """Evaluate the agent now, and log the result."""
        self.check_variables()
        self.side_work.evaluate(self.step)

    def film(self) -> None:
        self.check_variables()
        self.side_work.film(self.step)

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        with self.cleanup:
            if not self.started:
                return
            try:
                if error is None:
                    self.finish()
            except BaseException as late_error:
                error = late_error
            if error is not None:
                self.fail(error)
        print(f"{self.outcome()} in {self.config['seconds']:,.0f} s: {self.folder}", flush=True)
        if self.args.upload_model:
            upload_finished_run(self.folder, self.args)

    # The rest serves the methods above.

    def outcome(self) -> str:
        if not self.args.traits.is_offline:
            return f"{self.logs.score()}, {self.step:,} steps"
        was_played = self.side_work.done_at["evaluate"] == self.step
        score = f"Mean return {score_text(self.side_work.last_score)} in {self.args.eval_episodes} test episodes"
        return f"{score if was_played else 'Not tested on a simulator'}, {self.step:,} updates"

    def choose_device(self, name: str) -> torch.device:
        return choose_device(name, self.args.cuda)

    def rehearse(self, make_env: MakeEnv) -> bool:
        if make_env not in self.rehearsed:
            self.rehearsed[make_env] = rehearse(make_env, self.args)
        return self.rehearsed[make_env]

    def note_episode(self, episode: Episode) -> None:
        self.logs.episode(self.step - episode.steps_ago, self.seconds, episode)
        if self.units.note_episode(episode.length, episode.info):
            self.announce_units("The episodes differ in length")

    def note_step(self, step: Step) -> None:
        if self.units.note_step(step, self.envs.step_infos):
            self.announce_units("The env has paid otherwise than in random play")

    def announce_units(self, reason: str) -> None:
        notify(
            f"{reason}, so for the agent {self.units.in_words() or 'nothing is converted'}. Logged returns stay raw."
        )

    def restore_envs(self, saved: dict[str, Any]) -> bool:
        return self.envs.restore(saved)

    @property
    def networks(self) -> list[nn.Module]:
        return [part for part in self.parts.values() if isinstance(part, nn.Module)]

    def resolve_settings(self) -> None:
        updates, accelerated = self.args.total_timesteps * self.updates_per_step, self.fast_path.networks
        self.resolved = speed_settings(
            self.args, self.device, self.networks, updates, self.resolved, self.envs.busy_cores, accelerated
        )
        self.resolved |= {"device": str(self.device), "updates_per_step": self.updates_per_step}
        if self.args.traits.is_offline:
            self.resolved["steps_are_updates"] = True
        if protocol := self.envs.metadata.get("protocol"):
            self.resolved["protocol"] = protocol

    def begin_fast_path(self) -> None:
        torch.set_num_threads(self.resolved["threads"])
        self.cleanup.callback(self.fast_path.close)
        self.fast_path.begin(self.resolved, self.device, self.networks)
        self.cleanup.enter_context(self.fast_path.products())

    def check_variables(self, may_stop: bool = True) -> list[str]:
        """Bring the parts up to date, and return the names of what changes outside them."""
        assert self.variables, "run.start comes first"
        self.variables.check(may_stop)
        converts = any(isinstance(part, Units) and part.state_dict() for part in self.agent.modules())
        if self.units.state_dict() and not converts:
            raise Failure("The agent lacks the units that were measured. After making one, write agent.units = units.")
        return self.variables.left_out

    def do_side_work(self) -> None:
        if self.side_work.owed:
            self.check_variables()
            self.side_work.do_what_is_owed(self.step)
        if (score := self.side_work.reached_return()) is not None:
            self.checkpoints.reached, self.has_reached_return = score, True

    def write_metrics(self) -> None:
        self.logs.metrics(self.step, self.unlogged | {"charts/SPS": self.step / max(self.seconds, 1e-9)})
        self.unlogged = {}
        self.next_log_step = (self.step // self.args.log_frequency + 1) * self.args.log_frequency

    def stop_if_asked(self) -> None:
        if self.stop.signal_number:
            raise Interrupted(self.stop.signal_number, f"Stopped. {self.how_to_resume()}")

    def how_to_resume(self) -> str:
        return f"Continue from step {self.saved_step:,} with --resume {shlex.quote(str(self.folder))}"

    def finish(self) -> None:
        args = self.args
        if self.step > self.first_step or not self.files.was_finished:
            if self.unlogged:
                self.write_metrics()
            if not self.next_log_step:
                notify("The run logged no update, so its agent may be untrained. Raise --total-timesteps.")
            self.check_variables(may_stop=False)
            self.side_work.note_the_end(self.step)
            self.side_work.do_what_is_owed(self.step)
            if self.side_work.owed:
                self.save()
                self.stop_if_asked()
            self.save(is_last=True)
        else:
            if "total_timesteps" in self.changed and not self.has_reached_return:
                notify(f"--total-timesteps {args.total_timesteps} leaves no room for another iteration. Raise it.")
            save_model(self.folder, self.agent, self.step, self.envs.saved_states()[0])
        self.config.pop("reached_return", None)
        if self.has_reached_return:
            self.config["reached_return"] = self.checkpoints.reached
            notify(f"The run has reached --stop-at-return {args.stop_at_return:g}, so it is finished.")
        self.files.update(status="finished")

    def fail(self, error: BaseException) -> None:
        with suppress(OSError):
            self.files.update(status="interrupted" if isinstance(error, Interrupted | KeyboardInterrupt) else "failed")
        if is_env_failure(error):
            error.add_note(self.how_to_resume())
            raise error
        if isinstance(error, BadInput):  # whose status would say that nothing was begun
            raise Failure(f"{error} {self.how_to_resume()}") from error
        if isinstance(error, NonFinite):
            raise NonFinite(
                f"{error} The last good checkpoint is from step {self.saved_step}: {self.folder}"
            ) from error
        if isinstance(error, OSError) and error.errno in NO_ROOM_TO_WRITE:
            raise Failure(f"Cannot write to {self.folder}: {error.strerror}. {self.how_to_resume()}") from error
        raise error

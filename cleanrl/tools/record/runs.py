"""Playing a trained run."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from cleanrl.runtime.envs.wrappers import NeedsSingleEnv
from cleanrl.runtime.errors import BadInput
from cleanrl.runtime.run.playing import side_envs
from cleanrl.runtime.seeding import derive_seed
from cleanrl.runtime.settings.flags import with_settings
from cleanrl.tools.loading import PERMISSIONS, load_run
from cleanrl.tools.record.playing import Recorder, played, require_one_agent
from cleanrl.tools.record.writing import Recording


@contextmanager
def recording(options: Namespace) -> Iterator[Recording]:
    torch.set_num_threads(1)
    allowed = {name: value for name in PERMISSIONS if (value := getattr(options, name))}
    run = load_run(options.run, options.script, allowed, "best" if options.best else "model")
    env_id, seed = run.args.env_id, derive_seed(options.seed, "record command")
    require_one_agent(env_id)
    # As the last of --wrappers, it lies just beneath the script's own.
    wrappers = (*run.args.wrappers, f"{Recorder.__module__}:{Recorder.__name__}")
    args = with_settings(run.args, wrappers=wrappers, num_envs=1, subprocess_envs=False)
    memory = None

    def take_step() -> None:
        nonlocal memory
        with torch.no_grad():
            action, memory = run.agent.act(envs.obs, memory, options.greedy)
        step = envs.step(action)
        if step.terminated or step.truncated:
            memory = None

    with ExitStack() as stack:
        try:
            envs = stack.enter_context(side_envs(run.agent, run.script.make_env, args, seed))
        except NeedsSingleEnv as error:
            raise BadInput(f"{env_id} steps all its envs at once, and only a single env can be recorded.") from error
        (tape,) = envs.get_attr("tape")
        metadata = {"algorithm_name": run.config["script"], "env_id": env_id, "had_action_masks": tape.had_masks}
        yield Recording(tape.observation_space, tape.action_space, played(tape, take_step, options), metadata)

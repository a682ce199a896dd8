"""No simulator at all, for a run that has only a dataset."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from cleanrl.runtime.envs.families.gymnasium import Gymnasium
from cleanrl.runtime.envs.logged import NO_ENV, SpacesOnly
from cleanrl.runtime.errors import BadInput, require
from cleanrl.runtime.settings.flags import CommonArgs, flag_name

PLAYING_FLAGS = ("eval_frequency", "save_model", "capture_video", "stop_at_return", "env_kwargs", "wrappers")


class NoEnv(Gymnasium):
    is_proven = True

    def names(self, env_id: str) -> bool:
        return env_id == NO_ENV

    def owns(self, env: Any) -> bool:
        return isinstance(env.unwrapped, SpacesOnly)

    def complete_settings(self, args: CommonArgs) -> None:
        require(args.traits.is_offline, "This script needs a simulator. Give it --env-id.")
        for name in PLAYING_FLAGS:
            require(not getattr(args, name), f"{flag_name(name)} needs a simulator. Name one with --env-id.")

    def make(self, args: CommonArgs, kinds: Sequence[str]) -> gym.Env:
        return SpacesOnly(args)

    def for_evaluation(self, env: Any, args: CommonArgs, max_steps: int) -> Any:
        raise BadInput("This run was trained on data alone. To play it, name a simulator with --env-id.")

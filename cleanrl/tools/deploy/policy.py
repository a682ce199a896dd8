"""The agent's greedy `act` as a graph for any batch size, which is checked against the agent before it is written."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from cleanrl.runtime.envs.protocol import observation_dtype
from cleanrl.runtime.envs.spaces import describe_space
from cleanrl.runtime.errors import BadInput, require
from cleanrl.tools.deploy.formats import INPUT_NAMES, OUTPUT_NAMES, Format, Play, as_list
from cleanrl.tools.loading import SavedAgent

TRACED_BATCH = 3  # PyTorch takes a size of 1 for a constant
CHECKED_BATCHES = (1, 15)
LEAST_AGREEMENT = 0.8  # of the checked rows, since rounding may decide between two actions that tie


class GreedyPolicy(nn.Module):
    """Actions have the shape and the first number of the action space, so the env takes them as they are."""

    def __init__(self, agent: Any, action_space: Any) -> None:
        super().__init__()
        self.agent, self.action_shape = agent, action_space.shape
        start = getattr(action_space, "start", 0)
        self.start = nn.Buffer(torch.tensor(np.array(start, np.int64))) if np.any(start) else None

    def forward(self, obs: Tensor, state: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        action, state = self.agent.act(obs, state, True)
        action = action.reshape(obs.shape[0], *self.action_shape)
        action = action if self.start is None else action + self.start
        return action if state is None else (action, state)


def deployed(saved: SavedAgent, kind: Format) -> tuple[bytes, str]:
    """The file's content, and its inputs and outputs in words."""
    observations, actions = saved.spaces
    policy = GreedyPolicy(saved.agent, actions).eval()
    inputs = example_inputs(policy, observations, TRACED_BATCH)
    metadata = {
        "env_id": saved.args.env_id,
        "script": saved.config["script"],
        "global_step": saved.step,
        "observation_space": describe_space(observations),
        "action_space": describe_space(actions),
    } | ({"observation_names": columns_of(saved)} if columns_of(saved) else {})
    try:
        with quietly():
            content = kind.write(trace(policy, inputs), metadata)
            play = kind.read(content)
            agreement = np.concatenate([rows_agree(policy, play, observations, size) for size in CHECKED_BATCHES])
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise BadInput(
            f"Agent.act cannot be written as one graph ({cause}). "
            "With greedy=True it must use only tensor operations, and no `if` on a tensor's value."
        ) from error
    require(
        agreement.mean() >= LEAST_AGREEMENT,
        f"The file would act otherwise than the agent on {np.sum(~agreement)} of {len(agreement)} observations, so it "
        "was not written. With greedy=True, Agent.act must draw no random numbers and change nothing in the agent.",
    )
    return content, in_words(saved, inputs, as_list(policy(*inputs)))


def columns_of(saved: SavedAgent) -> Any:
    """The names of an observation's numbers, if the run has them."""
    return saved.config.get("spaces", {}).get("observation_names")


def example_inputs(policy: GreedyPolicy, space: gym.spaces.Box, size: int) -> tuple[Tensor, ...]:
    """Made-up observations, and for a recurrent agent the state that they lead to."""
    random, dtype, shape = np.random.default_rng(size), observation_dtype(space), (size, *space.shape)
    values = random.integers(0, 256, shape) if dtype == np.uint8 else random.normal(size=shape)
    obs = torch.from_numpy(values.clip(space.low, space.high).astype(dtype))
    return obs, *as_list(policy(obs))[1:]


def trace(policy: GreedyPolicy, inputs: tuple[Tensor, ...]) -> torch.export.ExportedProgram:
    shapes = [{0: torch.export.Dim("batch")}] * len(inputs)
    try:
        return torch.export.export(policy, inputs, dynamic_shapes=shapes, strict=False)
    except Exception:  # only the slower, strict way can follow len(obs)
        return torch.export.export(policy, inputs, dynamic_shapes=shapes, strict=True)


def rows_agree(policy: GreedyPolicy, play: Play, space: gym.spaces.Box, size: int) -> np.ndarray:
    inputs = example_inputs(policy, space, size)
    close = [
        torch.isclose(ours.double(), theirs.double(), rtol=1e-3, atol=1e-3).reshape(size, -1)
        for ours, theirs in zip(as_list(policy(*inputs)), play(inputs), strict=True)
    ]
    return torch.cat(close, 1).all(1).numpy()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The exporters warn about their own insides, and print the whole graph when they fail."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def in_words(saved: SavedAgent, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> str:
    is_changed = not saved.own_spaces or saved.own_spaces[0].shape != saved.spaces[0].shape
    notes = {
        "obs": "as the script's make_env gives it, not the bare env" * is_changed,
        "state": "zeros at an episode's start",
    }
    if columns := columns_of(saved):
        notes["obs"] = f"the columns {columns!r}, in this order"
    lines = []
    for side, names, tensors in (("input", INPUT_NAMES, inputs), ("output", OUTPUT_NAMES, outputs)):
        for name, tensor in zip(names, tensors, strict=False):
            form = f"{str(tensor.dtype).removeprefix('torch.')} [{', '.join(['batch', *map(str, tensor.shape[1:])])}]"
            lines.append(f"  {side:<7}{name:<11}{form}  {notes.get(name, '')}".rstrip())
    return "\n".join(lines)

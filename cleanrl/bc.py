"""Behaviour cloning (BC), for discrete and continuous actions.

A network learns to give the action that the data show for each observation. Rewards serve only to choose the best
episodes, if that is asked for. So the clone is about as good as whoever made the data, and no simulator is needed.

Source: Pomerleau 1988, with the choice of the best episodes from Chen et al. 2021, https://arxiv.org/abs/2106.01345
The network is the actor of PPO or of SAC, so that either can go on from it with --init-from.

    python cleanrl/bc.py --dataset data/furnace-v0
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import gymnasium as gym
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn

from cleanrl.runtime import (
    NO_ENV,
    Adam,
    CommonArgs,
    Count,
    Dataset,
    Fixed,
    Fraction,
    Metrics,
    Needs,
    Positive,
    PositiveFraction,
    Run,
    Shaping,
    Step,
    Traits,
    Units,
    Width,
    action_bounds,
    flatten_observations,
    gradient_step,
    main,
    make_for_data,
    set_learning_rate,
    up_to,
)


@dataclass
class Args(CommonArgs):
    dataset: str = ""
    """a folder that `cleanrl record` wrote, or the id of a local Minari dataset"""
    env_id: Fixed[str] = NO_ENV
    """a simulator to test the agent on, if you have one; nothing is learned from it"""
    total_timesteps: Count = 20_000
    """the budget, in updates"""
    eval_greedy: bool = True
    """evaluate and film the most likely actions, not sampled ones"""
    held_out: Fixed[Fraction] = 0.05
    """the share of episodes that is not learned from, and on which a loss is logged"""
    hidden_size: Shaping[Width] = 256
    """width of the hidden layers"""
    batch_size: Annotated[int, up_to(100_000)] = 256
    """transitions in one update"""
    learning_rate: Positive = 1e-3
    """Adam's step size, which falls linearly to 0 over the budget"""
    best_share: Fixed[PositiveFraction] = 1.0
    """the share of episodes to imitate, beginning with the highest return"""
    shaped_for: Shaping[Literal["sac", "ppo"]] = "sac"
    """whose actor the network is, and so which of the two can start from it"""
    action_std: Fixed[Positive] = 0.1
    """the deviation of continuous actions when they are sampled, as a share of half their range; it is not learned"""

    # What tools such as `cleanrl check` need to know. You can skip it: none of it changes what is learned.
    traits = Traits(
        based_on="bc",
        algorithm="bc",
        data="demonstrations",
        clone_for=lambda args: args.shaped_for,
        needs=lambda args: Needs(width=args.hidden_size),
        check_flags="--hidden-size 64 --batch-size 64 --learning-rate 3e-3",
        check_steps=lambda updates: updates,
    )


def make_env(args: Args) -> gym.Env:
    return flatten_observations(make_for_data(args, "discrete", "continuous"))


def orthogonal(layer: nn.Module, gain: float = math.sqrt(2)) -> nn.Module:
    """Orthogonal weights keep a signal's size from layer to layer."""
    nn.init.orthogonal_(layer.get_parameter("weight"), gain)
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


def tanh_network(inputs: int, hidden: int, outputs: int, output_gain: float) -> nn.Sequential:
    return nn.Sequential(
        orthogonal(nn.Linear(inputs, hidden)),
        nn.Tanh(),
        orthogonal(nn.Linear(hidden, hidden)),
        nn.Tanh(),
        orthogonal(nn.Linear(hidden, outputs), output_gain),
    )


def relu_network(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, hidden),
        nn.ReLU(),
        nn.Linear(hidden, hidden),
        nn.ReLU(),
        nn.Linear(hidden, outputs),
    )


class Agent(nn.Module):
    """Continuous actions are learned in [-1, 1]; only the data and the env have them in their own bounds."""

    def __init__(self, observation_space: Box, action_space: Box | Discrete, args: Args) -> None:
        super().__init__()
        self.units = Units()  # the network takes observations that this has converted
        self.is_discrete, self.is_sacs = isinstance(action_space, Discrete), args.shaped_for == "sac"
        self.std, inputs = args.action_std, observation_space.shape[0]
        if isinstance(action_space, Discrete):
            self.size = outputs = int(action_space.n)
        else:
            low, high = action_bounds(action_space)
            self.low, self.high, self.size = nn.Buffer(low), nn.Buffer(high), len(low)
            outputs = 2 * self.size if self.is_sacs else self.size
        if self.is_sacs:
            self.actor = relu_network(inputs, args.hidden_size, outputs)
        else:
            self.actor = tanh_network(inputs, args.hidden_size, outputs, output_gain=0.01)

        # The logarithm of the deviation, where each of the two will look for it.
        if self.is_sacs:
            nn.init.zeros_(self.actor.get_parameter("4.weight").detach()[self.size :])
            nn.init.constant_(self.actor.get_parameter("4.bias").detach()[self.size :], math.log(self.std))
        elif not self.is_discrete:
            self.log_std = nn.Buffer(torch.full((self.size,), math.log(self.std)))

    def forward(self, obs: Tensor) -> Tensor:
        """The logits of discrete actions, or the mean of continuous ones, (B, size)."""
        output = self.actor(obs)[:, : self.size]
        return output.tanh() if self.is_sacs and not self.is_discrete else output

    def to_bounds(self, action: Tensor) -> Tensor:
        return self.low.lerp(self.high, (action + 1) / 2).clamp(self.low, self.high)

    def from_bounds(self, action: Tensor) -> Tensor:
        return (2 * (action - self.low) / (self.high - self.low).clamp(min=1e-30) - 1).clamp(-1, 1)

    def act(self, obs: Tensor, state: None = None, greedy: bool = False) -> tuple[Tensor, None]:
        output = self(self.units(obs))
        if self.is_discrete:
            return (output if greedy else add_gumbel_noise(output)).argmax(-1), state
        return self.to_bounds(output if greedy else output + self.std * torch.randn_like(output)), state


def add_gumbel_noise(logits: Tensor) -> Tensor:
    """The argmax of the result is a sample from softmax(logits)."""
    return logits - (-torch.rand_like(logits).log()).log()


def best_episodes(returns: Tensor, share: float) -> Tensor:
    """Their numbers. There is at least one."""
    return returns.argsort(descending=True, stable=True)[: max(1, round(share * len(returns)))]


def cloning_loss(agent: Agent, steps: Step) -> Tensor:
    """-log π(a | s) for a discrete action, and the squared error for a continuous one."""
    output = agent(agent.units(steps.obs))
    if agent.is_discrete:
        return F.cross_entropy(output, steps.action)
    return (output - agent.from_bounds(steps.action)).square().mean()


def train(args: Args) -> Path:
    with Run(args, updates_per_step=1) as run:
        envs = run.make_envs(make_env)
        data = Dataset(args, envs)
        held_out = data.hold_out(args.held_out, among=best_episodes(data.returns, args.best_share))
        agent = Agent(envs.observation_space, envs.action_space, args).to(run.device)
        agent.units = data.units
        optimizer = Adam(agent.parameters(), lr=args.learning_rate)

        @run.compile
        def update(steps: Step) -> Metrics:
            loss = cloning_loss(agent, steps)
            gradient_step(optimizer, loss)
            return {"losses/actor_loss": loss.detach()}

        run.accelerate(agent)  # faster arithmetic for the same layers
        run.start(agent, optimizer=optimizer, data=data)
        while run.has_budget(1):
            set_learning_rate(optimizer, args.learning_rate * (1 - run.step / args.total_timesteps))
            metrics = update(data.sample(args.batch_size))
            run.count_update()
            if len(held_out) and run.due(every=args.log_frequency, steps=1):
                metrics["losses/held_out_loss"] = cloning_loss(agent, data[held_out]).detach()
            run.log(metrics)
            run.checkpoint()
    return run.folder


if __name__ == "__main__":
    main(Args, train)

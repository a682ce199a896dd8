"""Implicit Q-learning (IQL) from logged data, for discrete and continuous actions.

Without a simulator, nothing corrects a critic that overrates an action which the data never show. So IQL asks its
critics only about logged actions. It values a state by the better of those, and clones them by how good they are.

Paper: Kostrikov et al. 2021, https://arxiv.org/abs/2110.06169
Departs from the paper: observations are standardised. Beyond the paper: discrete actions.

    python cleanrl/iql.py --dataset data/furnace-v0
"""

import copy
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import gymnasium as gym
import numpy as np
import torch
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
    NonNegative,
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
    total_timesteps: Count = 100_000
    """the budget, in updates"""
    eval_greedy: bool = True
    """evaluate and film the most likely actions, not sampled ones"""
    held_out: Fixed[Fraction] = 0.05
    """the share of episodes that is not learned from, and on which a loss is logged"""
    hidden_size: Shaping[Width] = 256
    """width of the hidden layers"""
    batch_size: Annotated[int, up_to(100_000)] = 256
    """transitions in one update"""
    learning_rate: Positive = 3e-4
    """Adam's step size; the actor's falls to 0 along a cosine over the budget"""
    gamma: Fraction = 0.99
    """the discount γ"""
    tau: PositiveFraction = 0.005
    """how far the targets move towards the critics"""
    expectile: Fraction = 0.7
    """τ: 0.5 values a state by the mean of its logged actions, and nearer 1 by the best of them"""
    beta: NonNegative = 3.0
    """β: 0 clones all actions alike, and more favours those with an advantage"""
    reward_scale: Fixed[Positive | None] = None
    """a factor on rewards; by default one with which the best episode beats the worst by the longest one's steps"""

    # What tools such as `cleanrl check` need to know. You can skip it: none of it changes what is learned.
    traits = Traits(
        based_on="iql",
        algorithm="iql",
        data="only",
        needs=lambda args: Needs(width=args.hidden_size),
        check_flags="--hidden-size 64 --batch-size 128 --learning-rate 5e-3 --tau 0.1 --beta 10",
        check_steps=lambda updates: updates,
    )


def make_env(args: Args) -> gym.Env:
    return flatten_observations(make_for_data(args, "discrete", "continuous"))


def relu_network(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, hidden),
        nn.ReLU(),
        nn.Linear(hidden, hidden),
        nn.ReLU(),
        nn.Linear(hidden, outputs),
    )


class Agent(nn.Module):
    """The actor. Continuous actions are learned in [-1, 1]; only the data and the env have them in their bounds."""

    def __init__(self, observation_space: Box, action_space: Box | Discrete, args: Args) -> None:
        super().__init__()
        self.units = Units()  # the networks take observations that this has converted
        self.is_discrete = isinstance(action_space, Discrete)
        if isinstance(action_space, Discrete):
            self.size = int(action_space.n)
        else:
            low, high = action_bounds(action_space)
            self.low, self.high, self.size = nn.Buffer(low), nn.Buffer(high), len(low)
            self.log_std = nn.Parameter(torch.zeros_like(low))
        self.actor = relu_network(observation_space.shape[0], args.hidden_size, self.size)

    def to_bounds(self, action: Tensor) -> Tensor:
        return self.low.lerp(self.high, (action + 1) / 2).clamp(self.low, self.high)

    def from_bounds(self, action: Tensor) -> Tensor:
        return (2 * (action - self.low) / (self.high - self.low).clamp(min=1e-30) - 1).clamp(-1, 1)

    def as_vector(self, action: Tensor) -> Tensor:
        """A logged action as the networks take it, (B, size)."""
        if self.is_discrete:
            return (action[:, None] == torch.arange(self.size, device=action.device)).float()
        return self.from_bounds(action)

    def log_prob(self, obs: Tensor, action: Tensor) -> Tensor:
        """log π(action | obs), for actions that `as_vector` gave."""
        if self.is_discrete:
            return (action * self.actor(obs).log_softmax(-1)).sum(-1)
        return gaussian_log_prob_and_entropy(self.actor(obs).tanh(), self.log_std.clamp(-20, 2), action)[0]

    def act(self, obs: Tensor, state: None = None, greedy: bool = False) -> tuple[Tensor, None]:
        output = self.actor(self.units(obs))
        if self.is_discrete:
            return (output if greedy else add_gumbel_noise(output)).argmax(-1), state
        noise = 0 if greedy else self.log_std.clamp(-20, 2).exp() * torch.randn_like(output)
        return self.to_bounds(output.tanh() + noise), state


class Critics(nn.Module):
    def __init__(self, inputs: int, args: Args) -> None:
        super().__init__()
        self.twins = nn.ModuleList(relu_network(inputs, args.hidden_size, 1) for _ in range(2))

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        """Q(obs, action) by each critic, (2, B)."""
        pairs = torch.cat([obs, action], -1)
        return torch.stack([critic(pairs).squeeze(-1) for critic in self.twins])


def add_gumbel_noise(logits: Tensor) -> Tensor:
    """The argmax of the result is a sample from softmax(logits)."""
    return logits - (-torch.rand_like(logits).log()).log()


def gaussian_log_prob_and_entropy(mean: Tensor, log_std: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    log_normalizer = log_std.expand_as(mean) + 0.5 * math.log(2 * math.pi)
    deviations = (action - mean) * (-log_std).exp()
    return -(0.5 * deviations.square() + log_normalizer).sum(-1), (0.5 + log_normalizer).sum(-1)


def scale_of_rewards(data: Dataset) -> float:
    """β multiplies rewards, so their size matters. The paper's episodes of 1,000 steps get returns 1,000 apart."""
    converted = data.units.reward(data.reward).cpu().double()
    returns = torch.zeros_like(data.returns).index_add(0, data.episode_of.cpu(), converted)
    # With few episodes or rare rewards that rule has no bound, so no two rewards may end up more than 10 apart.
    divisor = max(np.ptp(returns.numpy()) / int(data.lengths.max()), np.ptp(converted.numpy()) / 10).item()
    return 1 / divisor if divisor > 1e-6 * float(converted.abs().max()) else 1.0


def expectile_loss(advantage: Tensor, expectile: float) -> Tensor:
    """A squared error that weighs Q above V with τ, and Q below V with 1 - τ. So V settles among the higher Q."""
    return (torch.where(advantage > 0, expectile, 1 - expectile) * advantage.square()).mean()


def weighted_cloning_loss(log_prob: Tensor, advantage: Tensor, beta: float) -> Tensor:
    """-exp(β A) log π(a | s). The limit keeps a few lucky steps from drowning the rest."""
    return -((beta * advantage.detach()).exp().clamp(max=100) * log_prob).mean()


def twin_critic_loss(q: Tensor, target: Tensor) -> tuple[Tensor, Metrics]:
    losses = (q - target).square().mean(1)  # (2,)
    values, errors = q.detach().mean(1), losses.detach()
    return losses.sum(), {
        "losses/qf1_values": values[0],
        "losses/qf2_values": values[1],
        "losses/qf1_loss": errors[0],
        "losses/qf2_loss": errors[1],
        "losses/qf_loss": errors.mean(),
    }


@torch.no_grad()
def move_target(target: nn.Module, network: nn.Module, tau: float) -> None:
    for old, new in zip(target.parameters(), network.parameters(), strict=True):
        old.lerp_(new, tau)


def train(args: Args) -> Path:
    with Run(args, updates_per_step=1) as run:
        envs = run.make_envs(make_env)
        data = Dataset(args, envs)
        held_out = data.hold_out(args.held_out)
        reward_scale = args.reward_scale or scale_of_rewards(data)
        agent = Agent(envs.observation_space, envs.action_space, args).to(run.device)
        agent.units = data.units
        inputs = envs.observation_space.shape[0]
        state_critic = relu_network(inputs, args.hidden_size, 1).to(run.device)
        critics = Critics(inputs + agent.size, args).to(run.device)
        targets = copy.deepcopy(critics).requires_grad_(False)
        actor_optimizer = Adam(agent.parameters(), lr=args.learning_rate)
        critic_optimizer = Adam([*state_critic.parameters(), *critics.parameters()], lr=args.learning_rate)

        def losses(steps: Step) -> tuple[Tensor, Tensor, Metrics]:
            obs, action, reward, next_obs, terminated, _ = agent.units.convert(steps)
            action = agent.as_vector(action)
            with torch.no_grad():
                q = targets(obs, action).amin(0)
                target = reward_scale * reward + args.gamma * ~terminated * state_critic(next_obs).squeeze(-1)
            advantage = q - state_critic(obs).squeeze(-1)
            value_loss = expectile_loss(advantage, args.expectile)
            critic_loss, metrics = twin_critic_loss(critics(obs, action), target)
            actor_loss = weighted_cloning_loss(agent.log_prob(obs, action), advantage, args.beta)
            metrics |= {"losses/value_loss": value_loss.detach(), "losses/actor_loss": actor_loss.detach()}
            return value_loss + critic_loss, actor_loss, metrics

        @run.compile
        def update(steps: Step) -> Metrics:
            critic_loss, actor_loss, metrics = losses(steps)
            gradient_step(critic_optimizer, critic_loss)
            gradient_step(actor_optimizer, actor_loss)
            move_target(targets, critics, args.tau)
            return metrics

        run.accelerate(agent, state_critic, critics, targets)  # faster arithmetic for the same layers
        run.start(
            agent,
            state_critic=state_critic,
            critics=critics,
            targets=targets,
            actor_optimizer=actor_optimizer,
            critic_optimizer=critic_optimizer,
            data=data,
        )
        while run.has_budget(1):
            cosine = math.cos(math.pi * run.step / args.total_timesteps)
            set_learning_rate(actor_optimizer, args.learning_rate * (1 + cosine) / 2)
            metrics = update(data.sample(args.batch_size))
            run.count_update()
            if len(held_out) and run.due(every=args.log_frequency, steps=1):
                metrics["losses/held_out_loss"] = losses(data[held_out])[2]["losses/qf_loss"]
            run.log(metrics)
            run.checkpoint()
    return run.folder


if __name__ == "__main__":
    main(Args, train)

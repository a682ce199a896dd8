"""Quantile regression DQN (QR-DQN) for discrete actions.

DQN learns the mean of the return. This network learns its whole spread, as the returns that a given share of outcomes
fall below, which are called quantiles. It acts on their mean. Unlike C51, it needs no bounds on the return.

Paper: Dabney et al. 2018, https://arxiv.org/abs/1710.10044
Departs from the paper: it takes vectors and not screens, has fewer quantiles, and lowers its step size.
Targets sum three rewards, which is a little off-policy but learns more reliably; --n-step 1 is the paper's.

    python cleanrl/qrdqn.py --env-id CartPole-v1
"""

import copy
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import gymnasium as gym
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn

from cleanrl.runtime import (
    Adam,
    CommonArgs,
    Count,
    Fixed,
    Fraction,
    Metrics,
    Natural,
    Needs,
    Positive,
    PositiveFraction,
    Replay,
    Run,
    Shaping,
    Step,
    Traits,
    Units,
    Width,
    flatten_observations,
    gradient_step,
    main,
    make_gym,
    require,
    set_learning_rate,
    up_to,
)


@dataclass
class Args(CommonArgs):
    env_id: Fixed[str] = "CartPole-v1"
    """a Gymnasium id, or module:Name-v0 for your own env"""
    total_timesteps: Count = 200_000
    """the budget, in transitions summed over all envs"""
    num_envs: Fixed[Count] = 8
    """envs stepped side by side"""
    hidden_size: Shaping[Width] = 64
    """width of the hidden layers"""
    n_quantiles: Shaping[Annotated[int, up_to(1000)]] = 10
    """N: quantiles of the return for each action; the loss takes time in proportion to N²"""
    buffer_size: Fixed[Count] = 1_000_000
    """transitions kept for replay"""
    batch_size: Annotated[int, up_to(100_000)] = 128
    """transitions in one update"""
    learning_starts: Natural = 1_000
    """steps before the first update"""
    train_frequency: Positive = 16.0
    """steps for each update; a fraction such as 1/2 gives several updates a step"""
    learning_rate: Positive = 5e-3
    """Adam's step size"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0 over the budget"""
    gamma: Fraction = 0.99
    """the discount γ"""
    n_step: Annotated[int, up_to(1000)] = 3
    """rewards summed before the target trusts the target network"""
    target_network_frequency: Count = 500
    """steps for each move of the target network"""
    tau: PositiveFraction = 1.0
    """τ: how far the target network moves towards the online one; 1 copies it"""
    exploration: Literal["epsilon-greedy", "boltzmann"] = "epsilon-greedy"
    """take a random action with probability ε, or draw actions from softmax(Q / temperature)"""
    start_e: Fraction = 1.0
    """ε at the first step"""
    end_e: Fraction = 0.01
    """ε once it has stopped falling"""
    start_temperature: Positive = 1.0
    """the Boltzmann temperature at the first step, in units of return"""
    end_temperature: Positive = 0.05
    """the Boltzmann temperature once it has stopped falling"""
    exploration_fraction: Fraction = 0.2
    """the part of the budget over which ε or the temperature falls"""
    convert_units: Shaping[bool] = True
    """bring observations and rewards to about size 1, if random play shows that they are far from it"""

    # What tools such as `cleanrl check` need to know. You can skip it: none of it changes what is learned.
    traits = Traits(
        based_on="qrdqn",
        algorithm="qrdqn",
        other_scripts={"masked": "ddqn_per", "pixel": "dqn_atari"},
        needs=lambda args: Needs(width=args.hidden_size, vectors=args.buffer_size),
        check_flags="--hidden-size 64 --buffer-size {steps} --batch-size 64 --learning-starts 512 --train-frequency 8 "
        "--learning-rate 5e-3 --target-network-frequency 64 --tau 1 --end-e 0.2 --exploration-fraction 0.5",
        check_steps=lambda updates: 512 + 8 * updates,
        one_step_flags="--n-step 1",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        learning_steps = self.total_timesteps // self.num_envs * self.num_envs - self.learning_starts
        require(
            learning_steps >= self.train_frequency,
            f"--total-timesteps {self.total_timesteps} leaves less than one --train-frequency after --learning-starts "
            f"{self.learning_starts}. Raise the first or lower the others.",
        )


def make_env(args: Args) -> gym.Env:
    return flatten_observations(make_gym(args, "discrete"))


def relu_network(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, hidden),
        nn.ReLU(),
        nn.Linear(hidden, hidden),
        nn.ReLU(),
        nn.Linear(hidden, outputs),
    )


class Agent(nn.Module):
    def __init__(self, observation_space: Box, action_space: Discrete, args: Args) -> None:
        super().__init__()
        self.units = Units()  # the networks take observations that this has converted
        self.exploration, self.final_level = args.exploration, exploration_level(args.total_timesteps, args)
        self.shape = args.n_quantiles, int(action_space.n)
        self.network = relu_network(observation_space.shape[0], args.hidden_size, math.prod(self.shape))

    def forward(self, obs: Tensor) -> Tensor:
        """The quantiles of each action's return, (B, N, actions). Their mean is Q(obs, ·)."""
        return self.network(obs).unflatten(-1, self.shape)

    def act(self, obs: Tensor, state: None = None, greedy: bool = False) -> tuple[Tensor, None]:
        q = self(self.units(obs)).mean(1)
        return q.argmax(-1) if greedy else explore(q, self.exploration, self.final_level), state


class Batch(NamedTuple):
    """Transitions over up to n steps, whose target is reward + discount · (the value of next_obs)."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_obs: Tensor


def exploration_level(step: int, args: Args) -> float:
    """ε or the temperature: it moves in a straight line from its first value to its last, and stays there."""
    is_boltzmann = args.exploration == "boltzmann"
    start, end = (args.start_temperature, args.end_temperature) if is_boltzmann else (args.start_e, args.end_e)
    duration = args.exploration_fraction * args.total_timesteps
    return start + (end - start) * step / duration if step < duration else end


def add_gumbel_noise(logits: Tensor) -> Tensor:
    """The argmax of the result is a sample from softmax(logits)."""
    return logits - (-torch.rand_like(logits).log()).log()


def explore(q: Tensor, exploration: str, level: Tensor | float) -> Tensor:
    """An action for each row of q, (B, actions), each with a draw of its own. `level` is ε or the temperature."""
    if exploration == "boltzmann":
        return add_gumbel_noise(q / level).argmax(-1)
    best = q.argmax(-1)
    return torch.where(torch.rand(len(q), device=q.device) < level, torch.randint_like(best, q.shape[-1]), best)


def n_step_batch(steps: Step, gamma: float) -> Batch:
    """Fold sequences of n steps, (n, B, ...), into single transitions that stop where their episode ends."""
    reward, next_obs = steps.reward[-1], steps.next_obs[-1]
    discount = gamma * ~steps.terminated[-1]
    for k in reversed(range(len(steps.reward) - 1)):
        goes_on = ~(steps.terminated[k] | steps.truncated[k])
        reward = steps.reward[k] + gamma * reward * goes_on
        discount = gamma * torch.where(goes_on, discount, ~steps.terminated[k])  # a time limit still bootstraps
        next_obs = torch.where(goes_on.view(-1, *[1] * (next_obs.dim() - 1)), next_obs, steps.next_obs[k])
    return Batch(steps.obs[0], steps.action[0], reward, discount, next_obs)


def quantiles_of(quantiles: Tensor, action: Tensor) -> Tensor:
    """Each row's quantiles for its own action: (B, N, actions) → (B, N)."""
    return quantiles.take_along_dim(action[:, None, None], -1).squeeze(-1)


def quantile_target(reward: Tensor, discount: Tensor, next_quantiles: Tensor) -> Tensor:
    """y_j = r + γ θ_j(s′, a′), (B, N), where a′ is the action with the best mean."""
    return reward[:, None] + discount[:, None] * quantiles_of(next_quantiles, next_quantiles.mean(1).argmax(-1))


def quantile_regression_loss(quantiles: Tensor, target: Tensor) -> tuple[Tensor, Metrics]:
    """The quantile at level p is pulled up with weight p and down with 1 - p, so it rests above a share p of the y."""
    count = quantiles.shape[-1]
    levels = (torch.arange(count, device=quantiles.device)[:, None] + 0.5) / count
    theta, y = torch.broadcast_tensors(quantiles[:, :, None], target[:, None])  # (B, quantiles, targets)
    loss = (torch.where(y < theta, 1 - levels, levels) * F.huber_loss(theta, y, reduction="none")).sum(1).mean()
    return loss, {"losses/quantile_loss": loss.detach(), "losses/q_values": quantiles.detach().mean()}


@torch.no_grad()
def move_target(target: nn.Module, network: nn.Module, tau: float) -> None:
    for old, new in zip(target.parameters(), network.parameters(), strict=True):
        old.lerp_(new, tau)


def train(args: Args) -> Path:
    with Run(args, updates_per_step=1 / args.train_frequency) as run:
        units = run.measure_units(make_env) if args.convert_units else Units()
        envs = run.make_envs(make_env)
        agent = Agent(envs.observation_space, envs.action_space, args).to(run.device)
        agent.units = units
        target_network = copy.deepcopy(agent).requires_grad_(False)
        optimizer = Adam(agent.parameters(), lr=args.learning_rate, eps=0.01 / args.batch_size)
        replay = Replay(args.buffer_size, envs)

        @run.compile
        def act(obs: Tensor, level: Tensor) -> Tensor:
            with torch.no_grad():
                return explore(agent(units(obs)).mean(1), args.exploration, level)

        @run.compile
        def update(steps: Step) -> Metrics:
            batch = n_step_batch(units.convert(steps), args.gamma)
            with torch.no_grad():
                target = quantile_target(batch.reward, batch.discount, target_network(batch.next_obs))
            loss, metrics = quantile_regression_loss(quantiles_of(agent(batch.obs), batch.action), target)
            gradient_step(optimizer, loss)
            return metrics

        run.accelerate(agent, target_network)  # faster arithmetic for the same layers
        run.start(agent, target_network=target_network, optimizer=optimizer, replay=replay)
        while run.has_budget(args.num_envs):
            level = exploration_level(run.step, args)
            learning_rate = args.learning_rate * (1 - run.step / args.total_timesteps if args.anneal_lr else 1)

            action = act(envs.obs, torch.scalar_tensor(level, device=run.device))
            replay.add(envs.step(action))

            if replay.added > args.learning_starts:
                for _ in run.due(every=args.train_frequency):
                    set_learning_rate(optimizer, learning_rate)
                    metrics = update(replay.sample_sequences(args.batch_size, args.n_step))
                    run.log(metrics | {"charts/exploration": level, "charts/learning_rate": learning_rate})
            for _ in run.due(every=args.target_network_frequency):
                move_target(target_network, agent, args.tau)
            run.checkpoint()
    return run.folder


if __name__ == "__main__":
    main(Args, train)

"""Reinforcement learning with prior data (RLPD), for continuous actions.

SAC learns online as usual, but half of every batch comes from logged data, such as a few demonstrations. So it knows of
rewards that its own exploration would not find. Layer normalisation bounds the critics where neither half has data.

Paper: Ball et al. 2023, https://arxiv.org/abs/2302.02948
Departs from the paper: by default there are two critics and two updates for each step, where it has 10 and 20.

    python cleanrl/rlpd_continuous_action.py --env-id MountainCarContinuous-v0 --dataset data/mountain-car-v0
"""

import copy
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import gymnasium as gym
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box
from torch import Tensor, nn

from cleanrl.runtime import (
    Adam,
    CommonArgs,
    Count,
    Dataset,
    Fixed,
    Fraction,
    Metrics,
    Natural,
    Needs,
    NonNegative,
    Positive,
    PositiveFraction,
    Replay,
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
    make_gym,
    require,
    up_to,
)


@dataclass
class Args(CommonArgs):
    dataset: str = ""
    """a folder that `cleanrl record` wrote, or the id of a local Minari dataset"""
    env_id: Fixed[str] = "MountainCarContinuous-v0"
    """a Gymnasium id, or module:Name-v0 for your own env"""
    total_timesteps: Count = 100_000
    """the budget, in transitions summed over all envs"""
    data_share: Fixed[Fraction] = 0.5
    """the share of each batch that comes from the dataset; with 0 there need be none"""
    hidden_size: Shaping[Width] = 256
    """width of the hidden layers"""
    critic_layers: Shaping[Annotated[int, up_to(16)]] = 2
    """hidden layers of each critic"""
    n_critics: Shaping[Annotated[int, up_to(100)]] = 2
    """critics, whose mean the actor climbs"""
    n_target_critics: Annotated[int, up_to(100)] = 2
    """how many of them, drawn anew for each update, a target takes the lowest of"""
    buffer_size: Fixed[Count] = 1_000_000
    """the agent's own transitions kept for replay"""
    batch_size: Annotated[int, up_to(100_000)] = 256
    """transitions in one update"""
    learning_starts: Natural = 5_000
    """steps of random actions before the first update"""
    updates_per_step: Positive = 2.0
    """updates of the critics for each transition"""
    policy_frequency: Count = 2
    """updates of the critics for each update of the actor"""
    learning_rate: Positive = 3e-4
    """Adam's step size"""
    gamma: Fraction = 0.99
    """the discount γ"""
    tau: PositiveFraction = 0.005
    """τ: how far the targets move towards the critics"""
    alpha: Fixed[Positive] = 1.0
    """the first value of the temperature α"""
    target_entropy: float | None = None
    """the entropy that the temperature aims for; by default -1/2 for each action dimension"""
    entropy_in_target: bool = True
    """the critics also learn the bonus for entropy; the paper leaves it out where rewards are sparse"""
    step_cost: Fixed[NonNegative] = 0.0
    """taken from every converted reward, in the data too; the paper has 1 in its mazes"""
    convert_units: Shaping[bool] = True
    """bring observations and rewards to about size 1, if random play shows that they are far from it"""

    # What tools such as `cleanrl check` need to know. You can skip it: none of it changes what is learned.
    traits = Traits(
        based_on="rlpd_continuous_action",
        algorithm="rlpd",
        data="prior",
        needs=lambda args: Needs(width=args.hidden_size, vectors=args.buffer_size),
        check_flags="--hidden-size 64 --buffer-size {steps} --batch-size 64 --learning-starts 512 "
        "--updates-per-step 1/8 --policy-frequency 1 --learning-rate 3e-3 --tau 0.1 --alpha 0.1",
        check_steps=lambda updates: 512 + 8 * updates,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.n_target_critics <= self.n_critics, "--n-target-critics cannot be more than --n-critics.")
        learning_steps = self.total_timesteps // self.num_envs * self.num_envs - self.learning_starts
        require(
            learning_steps * self.updates_per_step >= 1,
            f"--total-timesteps {self.total_timesteps} leaves no update after --learning-starts "
            f"{self.learning_starts}. Raise the first or lower the second.",
        )


def make_env(args: Args) -> gym.Env:
    return flatten_observations(make_gym(args, "continuous"))


def relu_network(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, hidden),
        nn.ReLU(),
        nn.Linear(hidden, hidden),
        nn.ReLU(),
        nn.Linear(hidden, outputs),
    )


class Agent(nn.Module):
    """The actor. Replay and the critics see its actions in [-1, 1]; only the env sees them in its own bounds."""

    def __init__(self, observation_space: Box, action_space: Box, args: Args) -> None:
        super().__init__()
        self.units = Units()  # the networks take observations that this has converted
        low, high = action_bounds(action_space)
        self.low, self.high = nn.Buffer(low), nn.Buffer(high)
        self.actor = relu_network(observation_space.shape[0], args.hidden_size, 2 * len(low))

    def sample(self, obs: Tensor, greedy: bool = False) -> tuple[Tensor, Tensor]:
        mean, log_std = self.actor(obs).chunk(2, -1)
        noise = torch.zeros_like(mean) if greedy else torch.randn_like(mean)
        return squashed_gaussian(mean, log_std.clamp(-20, 2), noise)

    def to_bounds(self, action: Tensor) -> Tensor:
        return self.low.lerp(self.high, (action + 1) / 2).clamp(self.low, self.high)

    def from_bounds(self, action: Tensor) -> Tensor:
        return (2 * (action - self.low) / (self.high - self.low).clamp(min=1e-30) - 1).clamp(-1, 1)

    def act(self, obs: Tensor, state: None = None, greedy: bool = False) -> tuple[Tensor, None]:
        return self.to_bounds(self.sample(self.units(obs), greedy)[0]), state


class Critics(nn.Module):
    def __init__(self, observation_space: Box, action_space: Box, args: Args) -> None:
        super().__init__()
        inputs, width = observation_space.shape[0] + math.prod(action_space.shape), args.hidden_size
        self.members = nn.ModuleList()
        for _ in range(args.n_critics):
            layers: list[nn.Module] = []
            for size in [inputs] + [width] * (args.critic_layers - 1):
                layers += [nn.Linear(size, width), nn.LayerNorm(width), nn.ReLU()]
            self.members.append(nn.Sequential(*layers, nn.Linear(width, 1)))

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        """Q(obs, action) by each critic, (critics, B)."""
        pairs = torch.cat([obs, action], -1)
        return torch.stack([critic(pairs).squeeze(-1) for critic in self.members])


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action tanh(u) for u = mean + std · noise, and its log-probability. Gradients pass through both."""
    u = mean + log_std.exp() * noise
    gaussian_log_prob = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
    log_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log(1 - tanh²u), still exact where tanh u rounds to ±1
    return u.tanh(), (gaussian_log_prob - log_slope).sum(-1)


def mixed_batch(agent: Agent, replay: Replay, data: Dataset | None, args: Args) -> Step:
    from_data = round(args.data_share * args.batch_size)
    own = replay.sample(args.batch_size - from_data)
    if data is None:
        return own
    logged = data.sample(from_data)
    return Step(*map(torch.cat, zip(own, logged._replace(action=agent.from_bounds(logged.action)), strict=True)))


def soft_target(reward: Tensor, discount: Tensor, next_q: Tensor, next_log_prob: Tensor, alpha: Tensor) -> Tensor:
    """y = r + γ (min Q(s′, a′) - α log π(a′ | s′)). The smaller of two estimates offsets the bias of maximising."""
    return reward + discount * (next_q.amin(0) - alpha * next_log_prob)


def ensemble_critic_loss(q: Tensor, target: Tensor) -> tuple[Tensor, Metrics]:
    loss = (q - target).square().mean()
    return loss, {"losses/qf_loss": loss.detach(), "losses/qf_values": q.detach().mean()}


def ensemble_actor_loss(q: Tensor, log_prob: Tensor, alpha: Tensor) -> Tensor:
    """The critics have learned from cautious targets, so the actor can trust their mean."""
    return (alpha * log_prob - q.mean(0)).mean()


def temperature_loss(log_alpha: Tensor, entropy: Tensor, target_entropy: float) -> Tensor:
    """α falls while the policy has more entropy than the target, and rises while it has less."""
    return log_alpha.exp() * (entropy.detach() - target_entropy)


@torch.no_grad()
def move_target(target: nn.Module, network: nn.Module, tau: float) -> None:
    for old, new in zip(target.parameters(), network.parameters(), strict=True):
        old.lerp_(new, tau)


def train(args: Args) -> Path:
    with Run(args, updates_per_step=args.updates_per_step) as run:
        units = run.measure_units(make_env) if args.convert_units else Units()
        envs = run.make_envs(make_env)
        data = Dataset(args, envs) if args.data_share else None
        if data is not None:  # its largest reward may be a prize that random play did not show
            units.note_step(data[data.reward.abs().argmax()[None]], [{}])
        agent = Agent(envs.observation_space, envs.action_space, args).to(run.device)
        agent.units = units
        critics = Critics(envs.observation_space, envs.action_space, args).to(run.device)
        targets = copy.deepcopy(critics).requires_grad_(False)
        log_alpha = nn.Parameter(torch.tensor(math.log(args.alpha), device=run.device))
        target_entropy = -len(agent.low) / 2 if args.target_entropy is None else args.target_entropy
        actor_optimizer = Adam(agent.parameters(), lr=args.learning_rate)
        critic_optimizer = Adam(critics.parameters(), lr=args.learning_rate)
        alpha_optimizer = Adam([log_alpha], lr=args.learning_rate)
        replay = Replay(args.buffer_size, envs)

        @run.compile
        def act(obs: Tensor) -> Tensor:
            with torch.no_grad():
                return agent.sample(units(obs))[0]

        @run.compile
        def update(steps: Step, chosen_critics: Tensor, trains_actor: bool) -> Metrics:
            obs, action, reward, next_obs, terminated, _ = units.convert(steps)
            with torch.no_grad():
                alpha = log_alpha.exp()
                next_action, next_log_prob = agent.sample(next_obs)
                next_q = targets(next_obs, next_action)[chosen_critics]
                discount, bonus_weight = args.gamma * ~terminated, alpha * args.entropy_in_target
                target = soft_target(reward - args.step_cost, discount, next_q, next_log_prob, bonus_weight)
            critic_loss, metrics = ensemble_critic_loss(critics(obs, action), target)
            gradient_step(critic_optimizer, critic_loss)
            move_target(targets, critics, args.tau)

            if trains_actor:
                action, log_prob = agent.sample(obs)
                actor_loss = ensemble_actor_loss(critics(obs, action), log_prob, alpha)
                gradient_step(actor_optimizer, actor_loss)
                entropy = -log_prob.detach().mean()
                gradient_step(alpha_optimizer, temperature_loss(log_alpha, entropy, target_entropy))
                metrics |= {"losses/actor_loss": actor_loss.detach(), "losses/entropy": entropy, "losses/alpha": alpha}
            return metrics

        run.accelerate(agent, critics, targets)  # faster arithmetic for the same layers
        run.start(
            agent,
            critics=critics,
            targets=targets,
            log_alpha=log_alpha,
            actor_optimizer=actor_optimizer,
            critic_optimizer=critic_optimizer,
            alpha_optimizer=alpha_optimizer,
            replay=replay,
            data={} if data is None else data,
        )
        while run.has_budget(args.num_envs):
            if run.step < args.learning_starts:
                action = 2 * torch.rand(args.num_envs, len(agent.low), device=run.device) - 1
            else:
                action = act(envs.obs)
            replay.add(envs.step(agent.to_bounds(action))._replace(action=action))

            if replay.added > args.learning_starts:
                for number in run.due(every=1 / args.updates_per_step):
                    steps = mixed_batch(agent, replay, data, args)
                    chosen_critics = torch.randperm(args.n_critics, device=run.device)[: args.n_target_critics]
                    run.log(update(steps, chosen_critics, number % args.policy_frequency == 0))
            run.checkpoint()
    return run.folder


if __name__ == "__main__":
    main(Args, train)

"""Soft actor-critic (SAC) for continuous actions.

Two critics learn from replayed transitions how much reward, plus α times entropy, follows an action. The actor climbs
the smaller of their estimates, and the temperature α moves until the policy has a chosen entropy.

Paper: Haarnoja et al. 2018, https://arxiv.org/abs/1812.05905
Departs from the paper: the critics have a larger step size.
Entropy is measured on actions scaled to [-1, 1], so one target suits any bounds.
Beyond the paper: optional n-step returns, which leave out the entropy of the steps in between.

    python cleanrl/sac_continuous_action.py --env-id Hopper-v5
"""

import copy
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

import gymnasium as gym
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box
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
    env_id: Fixed[str] = "Hopper-v5"
    """a Gymnasium id, playground/Name, or module:Name-v0 for your own env"""
    total_timesteps: Count = 1_000_000
    """the budget, in transitions summed over all envs"""
    num_envs: Fixed[Count] = 1
    """envs stepped side by side"""
    hidden_size: Shaping[Width] = 256
    """width of the hidden layers"""
    buffer_size: Fixed[Count] = 1_000_000
    """transitions kept for replay"""
    batch_size: Annotated[int, up_to(100_000)] = 256
    """transitions in one update"""
    learning_starts: Natural = 5_000
    """steps of random actions before the first update"""
    updates_per_step: Positive = 1.0
    """updates for each transition; a fraction such as 1/4 trades samples for speed"""
    gamma: Fraction = 0.99
    """the discount γ"""
    n_step: Annotated[int, up_to(1000)] = 1
    """rewards summed before the target trusts the critics"""
    policy_lr: Positive = 3e-4
    """Adam's step size for the actor"""
    q_lr: Positive = 1e-3
    """Adam's step size for the critics and the temperature"""
    policy_frequency: Count = 1
    """updates of the critics for each update of the actor"""
    target_network_frequency: Count = 1
    """updates of the critics for each move of their targets"""
    tau: PositiveFraction = 0.005
    """τ: how far the targets move towards the critics; 1 copies them"""
    alpha: Fixed[Positive] = 1.0
    """the temperature α, or its first value when it is learned"""
    autotune: bool = True
    """learn the temperature"""
    target_entropy: float | None = None
    """the entropy that the temperature aims for; by default -1 for each action dimension"""
    actor_starts: Natural = field(default=0, kw_only=True)
    """steps in which only the critics learn, so that they do not mislead an actor that is good already"""
    convert_units: Shaping[bool] = True
    """bring observations and rewards to about size 1, if random play shows that they are far from it"""

    # What tools such as `cleanrl check` need to know. You can skip it: none of it changes what is learned.
    traits = Traits(
        based_on="sac_continuous_action",
        algorithm="sac",
        other_scripts={"discrete": "sac", "pixel": "sac_atari"},
        needs=lambda args: Needs(width=args.hidden_size, vectors=args.buffer_size),
        after_cloning={
            "learning_starts": 0,
            "actor_starts": 5_000,
            "policy_lr": 3e-5,
            "alpha": 0.01,
            "autotune": False,
        },
        check_flags="--hidden-size 64 --buffer-size {steps} --batch-size 64 --learning-starts 512 "
        "--updates-per-step 1/8 --policy-lr 3e-3 --q-lr 3e-3 --target-network-frequency 1 --tau 0.1 "
        "--alpha 0.1",
        check_steps=lambda updates: 512 + 8 * updates,
        one_step_flags="--n-step 1",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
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

    def act(self, obs: Tensor, state: None = None, greedy: bool = False) -> tuple[Tensor, None]:
        return self.to_bounds(self.sample(self.units(obs), greedy)[0]), state


class Critics(nn.Module):
    def __init__(self, observation_space: Box, action_space: Box, args: Args) -> None:
        super().__init__()
        inputs = observation_space.shape[0] + math.prod(action_space.shape)
        self.twins = nn.ModuleList(relu_network(inputs, args.hidden_size, 1) for _ in range(2))

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        """Q(obs, action) by each critic, (2, B)."""
        pairs = torch.cat([obs, action], -1)
        return torch.stack([critic(pairs).squeeze(-1) for critic in self.twins])


class Batch(NamedTuple):
    """Transitions over up to n steps, whose target is reward + discount · (the value of next_obs)."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_obs: Tensor


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action tanh(u) for u = mean + std · noise, and its log-probability. Gradients pass through both."""
    u = mean + log_std.exp() * noise
    gaussian_log_prob = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
    log_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log(1 - tanh²u), still exact where tanh u rounds to ±1
    return u.tanh(), (gaussian_log_prob - log_slope).sum(-1)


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


def soft_target(reward: Tensor, discount: Tensor, next_q: Tensor, next_log_prob: Tensor, alpha: Tensor) -> Tensor:
    """y = r + γ (min Q(s′, a′) - α log π(a′ | s′)). The smaller of two estimates offsets the bias of maximising."""
    return reward + discount * (next_q.amin(0) - alpha * next_log_prob)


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


def soft_actor_loss(q: Tensor, log_prob: Tensor, alpha: Tensor) -> Tensor:
    return (alpha * log_prob - q.amin(0)).mean()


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
        agent = Agent(envs.observation_space, envs.action_space, args).to(run.device)
        agent.units = units
        critics = Critics(envs.observation_space, envs.action_space, args).to(run.device)
        targets = copy.deepcopy(critics).requires_grad_(False)
        log_alpha = nn.Parameter(torch.tensor(math.log(args.alpha), device=run.device))
        fixed_alpha = torch.tensor(args.alpha, device=run.device)
        target_entropy = -len(agent.low) if args.target_entropy is None else args.target_entropy
        actor_optimizer = Adam(agent.parameters(), lr=args.policy_lr)
        critic_optimizer = Adam(critics.parameters(), lr=args.q_lr)
        alpha_optimizer = Adam([log_alpha], lr=args.q_lr)
        replay = Replay(args.buffer_size, envs)

        @run.compile
        def act(obs: Tensor) -> Tensor:
            with torch.no_grad():
                return agent.sample(units(obs))[0]

        @run.compile
        def update(steps: Step, trains_actor: bool, moves_targets: bool) -> Metrics:
            batch = n_step_batch(units.convert(steps), args.gamma)
            with torch.no_grad():
                alpha = log_alpha.exp() if args.autotune else fixed_alpha
                next_action, next_log_prob = agent.sample(batch.next_obs)
                next_q = targets(batch.next_obs, next_action)
                target = soft_target(batch.reward, batch.discount, next_q, next_log_prob, alpha)
            critic_loss, metrics = twin_critic_loss(critics(batch.obs, batch.action), target)
            gradient_step(critic_optimizer, critic_loss)

            if trains_actor:
                action, log_prob = agent.sample(batch.obs)
                actor_loss = soft_actor_loss(critics(batch.obs, action), log_prob, alpha)
                gradient_step(actor_optimizer, actor_loss)
                entropy = -log_prob.detach().mean()
                metrics |= {"losses/actor_loss": actor_loss.detach(), "losses/entropy": entropy, "losses/alpha": alpha}
                if args.autotune:
                    alpha_loss = temperature_loss(log_alpha, entropy, target_entropy)
                    gradient_step(alpha_optimizer, alpha_loss)
                    metrics["losses/alpha_loss"] = alpha_loss.detach()

            if moves_targets:
                move_target(targets, critics, args.tau)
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
        )
        while run.has_budget(args.num_envs):
            if run.step < args.learning_starts:
                action = 2 * torch.rand(args.num_envs, len(agent.low), device=run.device) - 1
            else:
                action = act(envs.obs)
            replay.add(envs.step(agent.to_bounds(action))._replace(action=action))

            if replay.added > args.learning_starts:
                for number in run.due(every=1 / args.updates_per_step):
                    steps = replay.sample_sequences(args.batch_size, args.n_step)
                    trains_actor = number % args.policy_frequency == 0 and run.step >= args.actor_starts
                    run.log(update(steps, trains_actor, number % args.target_network_frequency == 0))
            run.checkpoint()
    return run.folder


if __name__ == "__main__":
    main(Args, train)

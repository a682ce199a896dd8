"""Proximal policy optimisation (PPO) for continuous actions.

Play the policy for a while, estimate how much better than expected each action turned out, and take a few epochs of
gradient steps towards the better ones. Clipping the probability ratio keeps the new policy near the one that played.

Paper: Schulman et al. 2017, https://arxiv.org/abs/1707.06347, with the advantages of https://arxiv.org/abs/1506.02438
Beyond the paper: orthogonal initialisation, normalised advantages, a clipped value loss, gradient clipping, an optional
stop at a target KL, bootstrapping through time limits, and normalised observations and rewards.
Departs from the paper: eight envs each play 256 steps of a rollout, where the paper and CleanRL have one env play
2,048. --spec paper has their settings.
--rpo-alpha makes it robust policy optimisation (RPO): Rahman and Xue 2022, https://arxiv.org/abs/2212.07536

    python cleanrl/ppo_continuous_action.py --env-id HalfCheetah-v5
"""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import gymnasium as gym
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from cleanrl.runtime import (
    Adam,
    CommonArgs,
    Count,
    Fixed,
    Fraction,
    Metrics,
    Needs,
    NonNegative,
    Positive,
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
    set_learning_rate,
    stack_steps,
    up_to,
)


@dataclass
class Args(CommonArgs):
    env_id: Fixed[str] = "HalfCheetah-v5"
    """a Gymnasium id, playground/Name, or module:Name-v0 for your own env"""
    total_timesteps: Count = 1_000_000
    """the budget in transitions, rounded down to whole rollouts"""
    num_envs: Fixed[Count] = 8
    """envs stepped side by side"""
    num_steps: Count = 256
    """steps of each env in one rollout"""
    hidden_size: Shaping[Width] = 64
    """width of the hidden layers"""
    learning_rate: Positive = 3e-4
    """Adam's step size"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0 over the budget"""
    gamma: Fraction = 0.99
    """the discount γ"""
    gae_lambda: Fraction = 0.95
    """λ: 0 trusts the critic after one step, 1 uses whole returns"""
    num_minibatches: Count = 32
    """minibatches that a rollout is split into"""
    update_epochs: Annotated[int, up_to(1000)] = 10
    """passes over each rollout"""
    norm_adv: bool = True
    """standardise the advantages in each minibatch"""
    clip_coef: Positive = 0.2
    """ε: how far the probability ratio may move from 1"""
    clip_vloss: bool = True
    """also keep values within ε of their old ones, which suits only returns of about unit size"""
    ent_coef: NonNegative = 0.0
    """weight of the entropy bonus"""
    vf_coef: NonNegative = 0.5
    """weight of the value loss"""
    max_grad_norm: Positive | None = 0.5
    """a longer gradient is scaled down to this length"""
    target_kl: Positive | None = None
    """skip a rollout's remaining epochs once the policy has moved this far"""
    norm_obs: Shaping[bool] = True
    """standardise observations by their running mean and deviation"""
    norm_reward: Shaping[bool] = True
    """divide rewards by the running deviation of the discounted return"""
    initial_std: Fixed[Positive] = 1.0
    """the policy's standard deviation at the start, before any scaling to the bounds"""
    scale_actions: Shaping[Literal["auto", "on", "off"]] = field(default="auto", kw_only=True)
    """stretch the policy's ±1 to each action's bounds; auto leaves bounds from ±1/3 to ±3 as they are"""
    rpo_alpha: NonNegative = field(default=0.0, kw_only=True)
    """α of RPO: updates shift each mean by noise from -α to α, which keeps the policy wide; 0 is plain PPO"""
    convert_units: Shaping[bool] = True
    """bring observations and rewards to about size 1, if random play shows that they are far from it"""

    # What tools such as `cleanrl check` need to know. You can skip it: none of it changes what is learned.
    traits = Traits(
        based_on="ppo_continuous_action",
        algorithm="ppo",
        needs=lambda args: Needs(width=args.hidden_size, vectors=args.num_envs * args.num_steps),
        after_cloning={"norm_obs": False, "scale_actions": "on", "learning_rate": 5e-5, "target_kl": 0.02},
        check_flags="--num-steps 16 --hidden-size 64 --learning-rate 3e-3 --num-minibatches 2 --update-epochs 4",
        check_steps=lambda updates: 16 * updates,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        rollout = f"one rollout of {self.batch_size} steps (--num-envs × --num-steps)"
        require(self.batch_size <= 10_000_000, f"The limit of 10,000,000 steps rules out {rollout}.")
        require(self.total_timesteps >= self.batch_size, f"--total-timesteps must cover at least {rollout}.")
        require(self.batch_size % self.num_minibatches == 0, f"--num-minibatches must divide {rollout}.")

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps


def make_env(args: Args) -> gym.Env:
    return flatten_observations(make_gym(args, "continuous"))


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


class RunningMoments(nn.Module):
    """The mean and variance of all rows seen so far. They are buffers, so the saved model has them."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.int64))
        self.mean = nn.Buffer(torch.zeros(shape))
        self.var = nn.Buffer(torch.ones(shape))

    def update(self, rows: Tensor) -> None:
        """Pool the old moments with those of `rows` (Chan et al. 1979)."""
        self.count.add_(len(rows))
        weight, shift = len(rows) / self.count, rows.mean(0) - self.mean
        self.var.lerp_(rows.var(0, correction=0), weight).add_(weight * (1 - weight) * shift.square())
        self.mean.add_(weight * shift)

    def scale(self, x: Tensor) -> Tensor:
        return (x * (self.var + 1e-8).rsqrt()).clamp(-10, 10)

    def standardize(self, x: Tensor) -> Tensor:
        return self.scale(x - self.mean)


def action_scale(low: Tensor, high: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """The env's action is middle + radius × the policy's, so that a policy near 0 ± 1 explores within any bounds."""
    if mode == "off":
        return torch.zeros_like(low), torch.ones_like(low)
    middle, radius = low / 2 + high / 2, high / 2 - low / 2
    is_near_unit = (middle == 0) & (radius >= 1 / 3) & (radius <= 3)
    is_scaled = (high - low).isfinite() & ~(is_near_unit & (mode == "auto"))
    # The others keep their units, and start from the legal action that is nearest to 0.
    return middle.where(is_scaled, torch.zeros_like(low).clamp(low, high)), radius.where(is_scaled, 1)


class Agent(nn.Module):
    def __init__(self, observation_space: Box, action_space: Box, args: Args) -> None:
        super().__init__()
        self.units = Units()  # the networks take observations that this has converted
        low, high = action_bounds(action_space, must_be_finite=False)
        self.low, self.high = nn.Buffer(low), nn.Buffer(high)
        middle, radius = action_scale(low, high, args.scale_actions)
        self.middle, self.radius = nn.Buffer(middle, persistent=False), nn.Buffer(radius, persistent=False)
        self.norm_obs = args.norm_obs
        self.obs_moments = RunningMoments(observation_space.shape)
        self.return_moments = RunningMoments(())
        # Small output weights centre the first policy on zero. Its deviation is learned, and the same in every state.
        self.actor = tanh_network(observation_space.shape[0], args.hidden_size, len(self.low), output_gain=0.01)
        self.log_std = nn.Parameter(torch.full_like(self.low, math.log(args.initial_std)))
        self.critic = tanh_network(observation_space.shape[0], args.hidden_size, 1, output_gain=1.0)

    def normalize(self, obs: Tensor) -> Tensor:
        return self.obs_moments.standardize(obs) if self.norm_obs else obs

    def sample(self, obs: Tensor, greedy: bool = False) -> Tensor:
        mean = self.actor(self.normalize(obs))
        return mean if greedy else mean + self.log_std.exp() * torch.randn_like(mean)

    def to_bounds(self, action: Tensor) -> Tensor:
        return torch.addcmul(self.middle, self.radius, action).clamp(self.low, self.high)

    def act(self, obs: Tensor, state: None = None, greedy: bool = False) -> tuple[Tensor, None]:
        return self.to_bounds(self.sample(self.units(obs), greedy)), state

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(self.normalize(obs)).squeeze(-1)

    def assess(self, obs: Tensor, action: Tensor, rpo_alpha: float = 0.0) -> tuple[Tensor, Tensor, Tensor]:
        """log π(action | obs), the entropy of π(· | obs), and V(obs), each (B,)."""
        mean = perturbed_mean(self.actor(self.normalize(obs)), rpo_alpha)
        log_prob, entropy = gaussian_log_prob_and_entropy(mean, self.log_std, action)
        return log_prob, entropy, self.value(obs)


class Batch(NamedTuple):
    """A rollout, flattened to (T·N, ...), and what the networks made of it before the update."""

    obs: Tensor
    action: Tensor
    log_prob: Tensor
    value: Tensor
    advantage: Tensor


def gaussian_log_prob_and_entropy(mean: Tensor, log_std: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    log_normalizer = log_std.expand_as(mean) + 0.5 * math.log(2 * math.pi)
    deviations = (action - mean) * (-log_std).exp()
    return -(0.5 * deviations.square() + log_normalizer).sum(-1), (0.5 + log_normalizer).sum(-1)


def perturbed_mean(mean: Tensor, alpha: float) -> Tensor:
    """RPO's μ + z, with z ~ U(-α, α) drawn anew for each number. A narrow policy is hurt most by such a shift."""
    return mean + alpha * (2 * torch.rand_like(mean) - 1) if alpha else mean


def normalize_rewards(rollout: Step, running_return: Tensor, moments: RunningMoments, gamma: float) -> Step:
    """Scale rewards so that values are of about unit size. `running_return`, (N,), is carried on in place."""
    returns = []
    for reward, goes_on in zip(rollout.reward, ~(rollout.terminated | rollout.truncated), strict=True):
        returns.append(torch.add(reward, running_return, alpha=gamma))
        torch.mul(returns[-1], goes_on, out=running_return)
    moments.update(torch.cat(returns))
    # The mean stays: shifting rewards would change whether an early ending is good or bad.
    return rollout._replace(reward=moments.scale(rollout.reward))


def generalized_advantages(rollout: Step, value: Tensor, next_value: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """A_t = δ_t + γλ A_{t+1}, where δ_t = r_t + γ V(s_{t+1}) - V(s_t). All tensors are (T, N)."""
    # Only a true ending makes the next state worthless, but any ending cuts the sum: what follows is another episode.
    deltas = rollout.reward + gamma * next_value * ~rollout.terminated - value
    decays = gamma * gae_lambda * ~(rollout.terminated | rollout.truncated)
    advantages = [torch.zeros_like(value[0])]
    for delta, decay in zip(deltas.flip(0), decays.flip(0), strict=True):
        advantages.append(torch.addcmul(delta, decay, advantages[-1]))
    return torch.stack(advantages[1:]).flip(0)


@torch.no_grad()
def make_batch(agent: Agent, rollout: Step, args: Args) -> Batch:
    obs, action = rollout.obs.flatten(0, 1), rollout.action.flatten(0, 1)
    log_prob, _, value = agent.assess(obs, action)
    values = value.view_as(rollout.reward)
    # V(s_{t+1}) is the next row's value, except where that row is another episode's or is not in the rollout.
    next_values, unknown = values.roll(-1, 0), rollout.truncated.clone()
    unknown[-1] = True
    next_values[unknown] = agent.value(rollout.next_obs[unknown])
    advantages = generalized_advantages(rollout, values, next_values, args.gamma, args.gae_lambda)
    return Batch(obs, action, log_prob, value, advantages.flatten())


def ppo_loss(log_prob: Tensor, entropy: Tensor, value: Tensor, old: Batch, args: Args) -> tuple[Tensor, Metrics]:
    advantage, target = old.advantage, old.advantage + old.value
    if args.norm_adv and len(advantage) > 1:
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)

    # The worse of the two terms: moving the ratio beyond 1 ± ε can lose, but never gain.
    log_ratio = log_prob - old.log_prob
    ratio = log_ratio.exp()
    policy_loss = -torch.min(ratio * advantage, ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef) * advantage).mean()

    squared_error = (value - target).square()
    if args.clip_vloss:
        clipped_value = old.value + (value - old.value).clamp(-args.clip_coef, args.clip_coef)
        squared_error = torch.max(squared_error, (clipped_value - target).square())
    value_loss = 0.5 * squared_error.mean()

    metrics = {
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy.mean(),
        "losses/old_approx_kl": -log_ratio.mean(),
        "losses/approx_kl": (ratio - 1 - log_ratio).mean(),  # also estimates KL(old ‖ new), and is never negative
        "losses/clipfrac": ((ratio - 1).abs() > args.clip_coef).float().mean(),
    }
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * metrics["losses/entropy"]
    return loss, {tag: metric.detach() for tag, metric in metrics.items()}


def explained_variance(value: Tensor, target: Tensor) -> Tensor:
    """1 for a perfect critic, 0 for one no better than a constant."""
    return 1 - (target - value).var(correction=0) / target.var(correction=0)


def train(args: Args) -> Path:
    with Run(args, updates_per_step=args.update_epochs * args.num_minibatches / args.batch_size) as run:
        units = run.measure_units(make_env) if args.convert_units else Units()
        envs = run.make_envs(make_env)
        agent = Agent(envs.observation_space, envs.action_space, args).to(run.device)
        agent.units = units
        optimizer = Adam(agent.parameters(), lr=args.learning_rate, eps=1e-5)
        running_return = torch.zeros(args.num_envs, device=run.device)

        @run.compile
        def act(obs: Tensor) -> tuple[Tensor, Tensor]:
            with torch.no_grad():
                action = agent.sample(units(obs))
                return action, agent.to_bounds(action)

        def play() -> Step:
            # The env gets the scaled and clipped action, but the loss needs the probability of the one that was drawn.
            action, clipped = act(envs.obs)
            return envs.step(clipped)._replace(action=action)

        @run.compile
        def update(batch: Batch, rows: Tensor) -> Metrics:
            minibatch = Batch(*(column[rows] for column in batch))
            loss, metrics = ppo_loss(*agent.assess(minibatch.obs, minibatch.action, args.rpo_alpha), minibatch, args)
            gradient_step(optimizer, loss, args.max_grad_norm)
            return metrics

        run.accelerate(agent)  # faster arithmetic for the same layers
        run.start(agent, optimizer=optimizer, running_return=running_return)
        while run.has_budget(args.batch_size):
            learning_rate = args.learning_rate * (1 - run.step / args.total_timesteps if args.anneal_lr else 1)
            set_learning_rate(optimizer, learning_rate)

            rollout = units.convert(stack_steps([play() for _ in range(args.num_steps)]))
            if args.norm_reward:
                rollout = normalize_rewards(rollout, running_return, agent.return_moments, args.gamma)
            batch = make_batch(agent, rollout, args)

            for _ in range(args.update_epochs):
                for rows in torch.randperm(args.batch_size, device=run.device).chunk(args.num_minibatches):
                    metrics = update(batch, rows)
                if args.target_kl is not None and metrics["losses/approx_kl"] > args.target_kl:
                    break
            # Only now, so that the update saw each observation exactly as the policy did when it acted.
            agent.obs_moments.update(batch.obs)

            metrics["losses/explained_variance"] = explained_variance(batch.value, batch.value + batch.advantage)
            run.log(metrics | {"charts/learning_rate": learning_rate})
            run.checkpoint()
    return run.folder


if __name__ == "__main__":
    main(Args, train)

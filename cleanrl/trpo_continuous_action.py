"""Trust region policy optimisation (TRPO) for continuous actions.

Play the policy for a while, and estimate how much better than expected each action turned out. Then take the one step
that favours the better ones most, among all that change the policy's actions by no more than a set KL divergence.

Paper: Schulman et al. 2015, https://arxiv.org/abs/1502.05477, with the advantages of https://arxiv.org/abs/1506.02438
Departs from the papers: Adam trains the critic, and the curvature is measured on the whole rollout and damped.
Beyond the papers: orthogonal initialisation, normalised advantages, bootstrapping through time limits, and normalised
observations and rewards.

    python cleanrl/trpo_continuous_action.py --env-id HalfCheetah-v5
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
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
    make_gym,
    require,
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
    target_kl: Positive = 0.01
    """δ: the most that one step may change the policy, as a mean KL divergence"""
    anneal_kl: bool = False
    """lower δ linearly to 0 over the budget, so that the policy settles"""
    cg_steps: Annotated[int, up_to(1000)] = 15
    """iterations of conjugate gradients, which find the step's direction"""
    cg_damping: Positive = 0.1
    """added to the curvature in every direction, so that none looks free"""
    line_search_steps: Annotated[int, up_to(1000)] = 10
    """lengths that are tried before a step is given up"""
    line_search_factor: PositiveFraction = 0.8
    """each of them is this share of the one before"""
    learning_rate: Positive = 1e-3
    """Adam's step size, for the critic"""
    gamma: Fraction = 0.99
    """the discount γ"""
    gae_lambda: Fraction = 0.95
    """λ: 0 trusts the critic after one step, 1 uses whole returns"""
    num_minibatches: Count = 8
    """minibatches that a rollout is split into for the critic"""
    update_epochs: Annotated[int, up_to(1000)] = 10
    """the critic's passes over each rollout"""
    norm_obs: Shaping[bool] = True
    """standardise observations by their running mean and deviation"""
    norm_reward: Shaping[bool] = True
    """divide rewards by the running deviation of the discounted return"""
    initial_std: Fixed[Positive] = 1.0
    """the policy's standard deviation at the start, before any scaling to the bounds"""
    scale_actions: Shaping[Literal["auto", "on", "off"]] = "auto"
    """stretch the policy's ±1 to each action's bounds; auto leaves bounds from ±1/3 to ±3 as they are"""
    convert_units: Shaping[bool] = True
    """bring observations and rewards to about size 1, if random play shows that they are far from it"""

    # What tools such as `cleanrl check` need to know. You can skip it: none of it changes what is learned.
    traits = Traits(
        based_on="trpo_continuous_action",
        algorithm="trpo",
        needs=lambda args: Needs(width=args.hidden_size, vectors=args.num_envs * args.num_steps),
        check_flags="--num-steps 32 --hidden-size 64 --learning-rate 3e-3 --num-minibatches 2 --update-epochs 4 "
        "--target-kl 0.1 --cg-steps 5",
        check_steps=lambda updates: 16 * updates,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        rollout = f"one rollout of {self.batch_size} steps (--num-envs × --num-steps)"
        require(self.batch_size <= 10_000_000, f"The limit of 10,000,000 steps rules out {rollout}.")
        require(self.batch_size > 1, f"Advantages are compared within {rollout}, so it needs at least 2.")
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

    def policy(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean of π(· | obs), (B, actions), and the logarithm of its deviation."""
        return self.actor(self.normalize(obs)), self.log_std


class Batch(NamedTuple):
    """A rollout, flattened to (T·N, ...), and what the networks made of it before the update."""

    obs: Tensor
    action: Tensor
    value: Tensor
    advantage: Tensor


def gaussian_log_prob_and_entropy(mean: Tensor, log_std: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    log_normalizer = log_std.expand_as(mean) + 0.5 * math.log(2 * math.pi)
    deviations = (action - mean) * (-log_std).exp()
    return -(0.5 * deviations.square() + log_normalizer).sum(-1), (0.5 + log_normalizer).sum(-1)


def gaussian_kl(old_mean: Tensor, old_log_std: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """KL(old ‖ new), averaged over the states."""
    spread = (2 * old_log_std).exp() + (old_mean - mean).square()
    return (log_std - old_log_std + spread / (2 * (2 * log_std).exp()) - 0.5).sum(-1).mean()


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
    value = agent.value(obs)
    values = value.view_as(rollout.reward)
    # V(s_{t+1}) is the next row's value, except where that row is another episode's or is not in the rollout.
    next_values, unknown = values.roll(-1, 0), rollout.truncated.clone()
    unknown[-1] = True
    next_values[unknown] = agent.value(rollout.next_obs[unknown])
    advantages = generalized_advantages(rollout, values, next_values, args.gamma, args.gae_lambda)
    return Batch(obs, action, value, advantages.flatten())


def flat_gradient(output: Tensor, weights: list[nn.Parameter], differentiable: bool = False) -> Tensor:
    parts = torch.autograd.grad(output, weights, retain_graph=True, create_graph=differentiable)
    return torch.cat([part.flatten() for part in parts])


def conjugate_gradients(times_matrix: Callable[[Tensor], Tensor], b: Tensor, steps: int) -> Tensor:
    """x with A x ≈ b, from products with A alone. Each step takes a direction that spoils no earlier one."""
    x, residual, direction = torch.zeros_like(b), b, b
    for _ in range(steps):
        if (error := residual @ residual) < 1e-10:
            break
        product = times_matrix(direction)
        length = error / (direction @ product)
        x, residual = x + length * direction, residual - length * product
        direction = residual + (residual @ residual) / error * direction
    return x


def natural_step(gain: Tensor, kl: Tensor, weights: list[nn.Parameter], delta: float, args: Args) -> Tensor:
    """The x that maximises gᵀx while ½ xᵀFx ≤ δ, for the gain's gradient g and the KL's curvature F: F⁻¹g, rescaled."""
    kl_gradient = flat_gradient(kl, weights, differentiable=True)

    def times_curvature(vector: Tensor) -> Tensor:
        """F is too large to build, but F v is the gradient of (∇KL · v)."""
        return flat_gradient(kl_gradient @ vector, weights) + args.cg_damping * vector

    direction = conjugate_gradients(times_curvature, flat_gradient(gain, weights), args.cg_steps)
    return direction * (2 * delta / (direction @ times_curvature(direction)).clamp(min=1e-20)).sqrt()


@torch.no_grad()
def set_weights(weights: list[nn.Parameter], vector: Tensor) -> None:
    for weight, values in zip(weights, vector.split([weight.numel() for weight in weights]), strict=True):
        weight.copy_(values.view_as(weight))


def trust_region_update(agent: Agent, batch: Batch, delta: float, args: Args) -> Metrics:
    advantage = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8)
    old_mean, old_log_std = (part.detach().clone() for part in agent.policy(batch.obs))
    old_log_prob, entropy = gaussian_log_prob_and_entropy(old_mean, old_log_std, batch.action)

    def gain_and_kl() -> tuple[Tensor, Tensor]:
        mean, log_std = agent.policy(batch.obs)
        ratio = (gaussian_log_prob_and_entropy(mean, log_std, batch.action)[0] - old_log_prob).exp()
        return (ratio * advantage).mean(), gaussian_kl(old_mean, old_log_std, mean, log_std)

    weights = [agent.log_std, *agent.actor.parameters()]
    start = nn.utils.parameters_to_vector(weights).detach()
    old_gain, no_kl = gain_and_kl()
    step = natural_step(old_gain, no_kl, weights, delta, args)

    # The step trusts a line and a parabola, so shorten it until the real gain and KL agree. The last try is no step.
    for share in [*(args.line_search_factor**tries for tries in range(args.line_search_steps)), 0.0]:
        set_weights(weights, start + share * step)
        with torch.no_grad():
            gain, kl = gain_and_kl()
        if kl < delta and gain > old_gain:
            break
    return {"losses/policy_loss": -gain, "losses/kl": kl, "losses/entropy": entropy.mean(), "charts/step_share": share}


def explained_variance(value: Tensor, target: Tensor) -> Tensor:
    """1 for a perfect critic, 0 for one no better than a constant."""
    return 1 - (target - value).var(correction=0) / target.var(correction=0)


def train(args: Args) -> Path:
    with Run(args, updates_per_step=args.update_epochs * args.num_minibatches / args.batch_size) as run:
        units = run.measure_units(make_env) if args.convert_units else Units()
        envs = run.make_envs(make_env)
        agent = Agent(envs.observation_space, envs.action_space, args).to(run.device)
        agent.units = units
        optimizer = Adam(agent.critic.parameters(), lr=args.learning_rate, eps=1e-5)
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
        def update_critic(batch: Batch, rows: Tensor) -> Metrics:
            loss = (agent.value(batch.obs[rows]) - (batch.value + batch.advantage)[rows]).square().mean()
            gradient_step(optimizer, loss)
            return {"losses/value_loss": loss.detach()}

        run.accelerate(agent.critic)  # faster arithmetic; the actor's curvature needs all of its precision
        run.start(agent, optimizer=optimizer, running_return=running_return)
        while run.has_budget(args.batch_size):
            delta = args.target_kl * (1 - run.step / args.total_timesteps if args.anneal_kl else 1)

            rollout = units.convert(stack_steps([play() for _ in range(args.num_steps)]))
            if args.norm_reward:
                rollout = normalize_rewards(rollout, running_return, agent.return_moments, args.gamma)
            batch = make_batch(agent, rollout, args)

            metrics = trust_region_update(agent, batch, delta, args)
            for _ in range(args.update_epochs):
                for rows in torch.randperm(args.batch_size, device=run.device).chunk(args.num_minibatches):
                    metrics |= update_critic(batch, rows)
            # Only now, so that the update saw each observation exactly as the policy did when it acted.
            agent.obs_moments.update(batch.obs)

            metrics["losses/explained_variance"] = explained_variance(batch.value, batch.value + batch.advantage)
            run.log(metrics)
            run.checkpoint()
    return run.folder


if __name__ == "__main__":
    main(Args, train)

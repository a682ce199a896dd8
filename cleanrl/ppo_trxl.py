"""PPO with a transformer's memory (PPO-TrXL), for discrete actions.

An LSTM squeezes the past into one vector. Here each layer keeps its inputs of the latest steps, and looks back at them
by attention, so something seen long ago is only one look away. The rest is ppo.py's.

Paper: Pleines et al. 2023, https://arxiv.org/abs/2309.17207, with Transformer-XL of https://arxiv.org/abs/1901.02860
Departs from the paper: it takes vectors and not screens, and is far smaller. As in Transformer-XL, an update computes
a rollout's steps anew, with gradients, and only the memory from before the rollout is kept as it was. A step also
attends to itself, and its position is added once, before the first layer.

    python cleanrl/ppo_trxl.py --env-id CartPoleNoVel-v1
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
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
    flatten_observations,
    gradient_step,
    main,
    make_gym,
    register_envs_without_velocities,
    require,
    set_learning_rate,
    stack_steps,
    up_to,
)

LEARNED_POSITIONS = 2048  # later steps of an episode share the last one


@dataclass
class Args(CommonArgs):
    env_id: Fixed[str] = "CartPoleNoVel-v1"
    """a Gymnasium id, or module:Name-v0 for your own env"""
    total_timesteps: Count = 500_000
    """the budget in transitions, rounded down to whole rollouts"""
    num_envs: Fixed[Count] = 16
    """envs stepped side by side"""
    num_steps: Annotated[int, up_to(4096)] = 128
    """steps of each env in one rollout, which is as far back as a gradient reaches"""
    trxl_num_layers: Shaping[Annotated[int, up_to(64)]] = 2
    """layers of attention"""
    trxl_num_heads: Shaping[Annotated[int, up_to(64)]] = 4
    """separate looks at the memory in each layer"""
    trxl_dim: Shaping[Width] = 64
    """numbers that a layer keeps of each step"""
    trxl_memory_length: Shaping[Annotated[int, up_to(4096)]] = 64
    """earlier steps that a layer can look at"""
    trxl_positional_encoding: Shaping[Literal["absolute", "learned", "none", ""]] = "absolute"
    """how a step is told its number in the episode: by fixed waves, by a learned table, or not at all"""
    hidden_size: Shaping[Width] = 64
    """width of the hidden layers of the actor and the critic"""
    init_lr: Positive = 1e-3
    """Adam's step size at the start"""
    final_lr: NonNegative = 1e-5
    """and once it has stopped falling"""
    init_ent_coef: NonNegative = 1e-3
    """weight of the entropy bonus at the start"""
    final_ent_coef: NonNegative = 1e-5
    """and once it has stopped falling"""
    anneal_steps: Count | None = None
    """steps over which those two fall; the budget by default"""
    gamma: Fraction = 0.99
    """the discount γ"""
    gae_lambda: Fraction = 0.95
    """λ: 0 trusts the critic after one step, 1 uses whole returns"""
    num_minibatches: Count = 4
    """groups of envs that a rollout is split into"""
    update_epochs: Annotated[int, up_to(1000)] = 3
    """passes over each rollout"""
    norm_adv: bool = True
    """standardise the advantages in each minibatch"""
    clip_coef: Positive = 0.2
    """ε: how far the probability ratio may move from 1"""
    clip_vloss: bool = False
    """also keep values within ε of their old ones, which suits only returns of about unit size"""
    vf_coef: NonNegative = 0.5
    """weight of the value loss"""
    reconstruction_coef: NonNegative = 0.0
    """weight of a loss for rebuilding the observation from the transformer's output"""
    max_grad_norm: Positive | None = 0.5
    """a longer gradient is scaled down to this length"""
    target_kl: Positive | None = None
    """skip a rollout's remaining epochs once the policy has moved this far"""
    norm_reward: Shaping[bool] = True
    """divide rewards by the running deviation of the discounted return"""
    convert_units: Shaping[bool] = True
    """bring observations and rewards to about size 1, if random play shows that they are far from it"""

    # What tools such as `cleanrl check` need to know. You can skip it: none of it changes what is learned.
    traits = Traits(
        based_on="ppo_trxl",
        algorithm="ppo_trxl",
        other_scripts={"masked": "ppo_lstm", "continuous": "ppo_lstm", "pixel": "ppo_atari_lstm"},
        needs=lambda args: Needs(width=args.trxl_dim, vectors=args.num_envs * args.num_steps),
        check_flags="--num-steps 16 --hidden-size 64 --trxl-dim 32 --trxl-num-layers 1 --trxl-memory-length 4 "
        "--init-lr 3e-3 --init-ent-coef 0.01 --num-minibatches 2 --update-epochs 4",
        check_steps=lambda updates: 16 * updates,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        rollout = f"one rollout of {self.batch_size} steps (--num-envs × --num-steps)"
        require(self.batch_size <= 10_000_000, f"The limit of 10,000,000 steps rules out {rollout}.")
        require(self.total_timesteps >= self.batch_size, f"--total-timesteps must cover at least {rollout}.")
        require(self.num_envs % self.num_minibatches == 0, "--num-minibatches must divide --num-envs.")
        require(self.trxl_dim % (2 * self.trxl_num_heads) == 0, "Twice --trxl-num-heads must divide --trxl-dim.")

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps


def make_env(args: Args) -> gym.Env:
    register_envs_without_velocities()
    return flatten_observations(make_gym(args, "discrete", "multi-discrete"))


def orthogonal(layer: nn.Module, gain: float = math.sqrt(2)) -> nn.Module:
    """Orthogonal weights keep a signal's size from layer to layer."""
    nn.init.orthogonal_(layer.get_parameter("weight"), gain)
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


def tanh_head(inputs: int, hidden: int, outputs: int, output_gain: float) -> nn.Sequential:
    return nn.Sequential(
        orthogonal(nn.Linear(inputs, hidden)), nn.Tanh(), orthogonal(nn.Linear(hidden, outputs), output_gain)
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


class AttentionLayer(nn.Module):
    """Each step gathers what it asks for from the steps that it can see, and then works on that alone."""

    def __init__(self, size: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(size)
        self.query, self.key, self.value, self.mix = (nn.Linear(size, size) for _ in range(4))
        self.work = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, size), nn.ReLU(), nn.Linear(size, size))

    def by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def forward(self, history: Tensor, is_visible: Tensor) -> Tensor:
        """The outputs, (N, T, size), of the last T steps of `history`, (N, W + T, size)."""
        steps, seen = is_visible.shape[1], self.norm(history)
        query, key, value = map(self.by_head, (self.query(seen[:, -steps:]), self.key(seen), self.value(seen)))
        gathered = nn.functional.scaled_dot_product_attention(query, key, value, is_visible[:, None])
        x = history[:, -steps:] + self.mix(gathered.transpose(1, 2).flatten(2))
        return x + self.work(x)


class Agent(nn.Module):
    """Its state holds each layer's inputs of the last W steps, and then the number of steps in the episode so far."""

    def __init__(self, observation_space: Box, action_space: Discrete | MultiDiscrete, args: Args) -> None:
        super().__init__()
        self.units = Units()  # the networks take observations that this has converted
        self.return_moments = RunningMoments(())
        # A multi-discrete action is several independent choices, each with its own logits.
        self.choices = np.ravel(action_space.n if isinstance(action_space, Discrete) else action_space.nvec).tolist()
        self.action_shape, self.encoding = action_space.shape or (), args.trxl_positional_encoding
        inputs, size = observation_space.shape[0], args.trxl_dim
        self.memory_shape = args.trxl_num_layers, args.trxl_memory_length, size
        self.state_size = math.prod(self.memory_shape) + 1
        self.encoder = orthogonal(nn.Linear(inputs, size), gain=math.sqrt(size))  # as loud as the position's waves
        self.positions = nn.Embedding(LEARNED_POSITIONS, size) if self.encoding == "learned" else None
        self.layers = nn.ModuleList(AttentionLayer(size, args.trxl_num_heads) for _ in range(args.trxl_num_layers))
        self.norm = nn.LayerNorm(size)
        self.actor = tanh_head(size, args.hidden_size, sum(self.choices), output_gain=0.01)
        self.critic = tanh_head(size, args.hidden_size, 1, output_gain=1.0)
        self.decoder = nn.Linear(size, inputs)

    def forward(self, obs: Tensor, position: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The features of T steps of N envs, (N, T, size), and the state after them. `state` is from before them."""
        x, window = self.encoder(obs), self.memory_shape[1]
        if self.encoding == "absolute":
            x = x + position_waves(position, x.shape[-1])
        elif self.positions is not None:
            x = x + self.positions(position.long().clamp(max=LEARNED_POSITIONS - 1))
        is_visible, kept = visible_steps(position, window), []
        for layer, memory in zip(self.layers, state[:, :-1].unflatten(1, self.memory_shape).unbind(1), strict=True):
            history = torch.cat([memory, x], 1)
            kept.append(history[:, -window:].flatten(1))
            x = layer(history, is_visible)
        return self.norm(x), torch.cat([*kept, position[:, -1:] + 1], 1)

    def advance(self, obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step: its features, (N, size), and the next state."""
        features, state = self(obs[:, None], state[:, -1:], state)
        return features[:, 0], state

    def act(self, obs: Tensor, state: Tensor | None = None, greedy: bool = False) -> tuple[Tensor, Tensor]:
        state = obs.new_zeros(obs.shape[0], self.state_size) if state is None else state
        features, state = self.advance(self.units(obs), state)
        scores = self.actor(features) if greedy else add_gumbel_noise(self.actor(features))
        action = torch.stack([part.argmax(-1) for part in scores.split(self.choices, -1)], -1)
        return action.view(-1, *self.action_shape), state

    def value(self, obs: Tensor, state: Tensor) -> Tensor:
        return self.critic(self.advance(obs, state)[0]).squeeze(-1)

    def assess(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """log π(action), the entropy of π, and V, each (N·T,)."""
        features = features.flatten(0, 1)
        logits, chosen = self.actor(features).split(self.choices, -1), action.reshape(len(features), -1).unbind(-1)
        log_probs, entropies = zip(*map(categorical_log_prob_and_entropy, logits, chosen), strict=True)
        return torch.stack(log_probs).sum(0), torch.stack(entropies).sum(0), self.critic(features).squeeze(-1)


class Batch(NamedTuple):
    """A rollout env by env, (N, T, ...), and what the networks made of it before the update."""

    obs: Tensor
    position: Tensor  # earlier steps in the same episode
    action: Tensor
    log_prob: Tensor
    value: Tensor
    advantage: Tensor


def position_waves(position: Tensor, size: int) -> Tensor:
    """Sines and cosines of the position, at wavelengths from 2π to about 10,000 · 2π (Vaswani et al. 2017)."""
    angles = position[..., None] * 10_000 ** (-torch.arange(0, size, 2, device=position.device) / size)
    return torch.cat([angles.sin(), angles.cos()], -1)


def visible_steps(position: Tensor, window: int) -> Tensor:
    """(N, T, W + T): a step sees itself and up to W steps before it, but none from before its episode began."""
    times = torch.arange(window + position.shape[1], device=position.device)
    steps_back = times[window:, None] - times
    return (steps_back >= 0) & (steps_back <= position[..., None].clamp(max=window))


def annealed(start: float, end: float, step: int, args: Args) -> float:
    return start + (end - start) * min(1, step / (args.anneal_steps or args.total_timesteps))


def add_gumbel_noise(logits: Tensor) -> Tensor:
    """The argmax of the result is a sample from softmax(logits)."""
    return logits - (-torch.rand_like(logits).log()).log()


def categorical_log_prob_and_entropy(logits: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    log_probs = logits.log_softmax(-1)
    return log_probs.gather(-1, action[:, None]).squeeze(-1), -(log_probs.exp() * log_probs).sum(-1)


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
def make_batch(agent: Agent, rollout: Step, position: Tensor, state: Tensor, last_values: Tensor, args: Args) -> Batch:
    """`state` is from before the rollout. `last_values`, (T, N), has V(next_obs) wherever no later row has it."""
    obs, action = rollout.obs.transpose(0, 1), rollout.action.transpose(0, 1)
    features, _ = agent(obs, position.T, state)
    log_prob, _, value = (column.view(obs.shape[:2]) for column in agent.assess(features, action))
    next_values = torch.where(rollout.truncated, last_values, torch.cat([value.T[1:], last_values[-1:]]))
    advantages = generalized_advantages(rollout, value.T, next_values, args.gamma, args.gae_lambda)
    return Batch(obs, position.T, action, log_prob, value, advantages.T)


def annealed_ppo_loss(
    log_prob: Tensor, entropy: Tensor, value: Tensor, old: Batch, ent_coef: Tensor, args: Args
) -> tuple[Tensor, Metrics]:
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
    loss = policy_loss + args.vf_coef * value_loss - ent_coef * metrics["losses/entropy"]
    return loss, {tag: metric.detach() for tag, metric in metrics.items()}


def explained_variance(value: Tensor, target: Tensor) -> Tensor:
    """1 for a perfect critic, 0 for one no better than a constant."""
    return 1 - (target - value).var(correction=0) / target.var(correction=0)


class CarriedOver(nn.Module):
    """What each env's episode in progress takes from one rollout into the next."""

    def __init__(self, num_envs: int, state_size: int) -> None:
        super().__init__()
        self.state = nn.Buffer(torch.zeros(num_envs, state_size))
        self.running_return = nn.Buffer(torch.zeros(num_envs))

    def cut_episodes(self) -> None:
        """Called when a resumed run has to start new episodes."""
        self.state.zero_()
        self.running_return.zero_()


def train(args: Args) -> Path:
    with Run(args, updates_per_step=args.update_epochs * args.num_minibatches / args.batch_size) as run:
        units = run.measure_units(make_env) if args.convert_units else Units()
        envs = run.make_envs(make_env)
        agent = Agent(envs.observation_space, envs.action_space, args).to(run.device)
        agent.units = units
        optimizer = Adam(agent.parameters(), lr=args.init_lr, eps=1e-5)
        carried = CarriedOver(args.num_envs, agent.state_size).to(run.device)

        @run.compile
        def act(obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
            with torch.no_grad():
                return agent.act(obs, state)

        @torch.no_grad()
        def play() -> tuple[Step, Tensor, Tensor]:
            """A rollout, each step's position, and V(next_obs) where an episode or the rollout was cut off."""
            steps, (position, last_values) = [], torch.zeros(2, args.num_steps, args.num_envs, device=run.device)
            for t in range(args.num_steps):
                position[t] = carried.state[:, -1]
                action, state = act(envs.obs, carried.state)
                steps.append(step := envs.step(action))
                if t == args.num_steps - 1 or step.truncated.any():
                    last_values[t] = agent.value(units(step.next_obs), state)
                carried.state.copy_(state * ~(step.terminated | step.truncated)[:, None])
            return units.convert(stack_steps(steps)), position, last_values

        @run.compile
        def update(batch: Batch, first_state: Tensor, env_indices: Tensor, ent_coef: Tensor) -> Metrics:
            part = Batch(*(column[env_indices] for column in batch))
            features, _ = agent(part.obs, part.position, first_state[env_indices])
            rows = Batch(*(column.flatten(0, 1) for column in part))
            loss, metrics = annealed_ppo_loss(*agent.assess(features, part.action), rows, ent_coef, args)
            reconstruction_loss = (agent.decoder(features) - part.obs).square().mean()
            gradient_step(optimizer, loss + args.reconstruction_coef * reconstruction_loss, args.max_grad_norm)
            return metrics | {"losses/reconstruction_loss": reconstruction_loss.detach()}

        run.accelerate(agent)  # faster arithmetic for the same layers
        run.start(agent, optimizer=optimizer, carried=carried)
        while run.has_budget(args.batch_size):
            learning_rate = annealed(args.init_lr, args.final_lr, run.step, args)
            ent_coef = torch.tensor(
                annealed(args.init_ent_coef, args.final_ent_coef, run.step, args), device=run.device
            )
            set_learning_rate(optimizer, learning_rate)

            first_state = carried.state.clone()
            rollout, position, last_values = play()
            if args.norm_reward:
                rollout = normalize_rewards(rollout, carried.running_return, agent.return_moments, args.gamma)
            batch = make_batch(agent, rollout, position, first_state, last_values, args)

            for _ in range(args.update_epochs):
                for env_indices in torch.randperm(args.num_envs, device=run.device).chunk(args.num_minibatches):
                    metrics = update(batch, first_state, env_indices, ent_coef)
                if args.target_kl is not None and metrics["losses/approx_kl"] > args.target_kl:
                    break

            metrics["losses/explained_variance"] = explained_variance(batch.value, batch.value + batch.advantage)
            run.log(metrics | {"charts/learning_rate": learning_rate, "charts/entropy_coefficient": ent_coef})
            run.checkpoint()
    return run.folder


if __name__ == "__main__":
    main(Args, train)

"""Proximal policy optimisation (PPO) with an LSTM for Atari games, from single frames.

ppo_atari.py with a memory in place of a stack of frames. Each env's state is carried from step to step and from rollout
to rollout, and is zeroed when its game ends. An update replays whole envs in order, so gradients flow through time.

Paper: Schulman et al. 2017, https://arxiv.org/abs/1707.06347, with the advantages of https://arxiv.org/abs/1506.02438
Beyond the paper: the LSTM, and all that ppo_atari.py adds. Every epoch starts from the state that was stored in play,
although the weights have moved since.

    python cleanrl/ppo_atari_lstm.py --env-id ALE/Pong-v5
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import gymnasium as gym
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn

from cleanrl.runtime import (
    Adam,
    CommonArgs,
    Count,
    Envs,
    Fixed,
    Fraction,
    Metrics,
    Needs,
    NonNegative,
    Positive,
    ProtocolName,
    Run,
    Shaping,
    Step,
    Traits,
    Width,
    fill_in_protocol,
    gradient_step,
    main,
    make_atari,
    require,
    set_learning_rate,
    stack_steps,
    up_to,
)


@dataclass
class Args(CommonArgs):
    env_id: Fixed[str] = "ALE/Pong-v5"
    """an Atari id such as ALE/Breakout-v5 or BreakoutNoFrameskip-v4, or any env that gives images"""
    total_timesteps: Count = 10_000_000
    """the budget in transitions, rounded down to whole rollouts"""
    num_envs: Fixed[Count] = 8
    """envs stepped side by side"""
    num_steps: Count = 128
    """steps of each env in one rollout"""
    channels: Shaping[Annotated[int, up_to(1024)]] = 32
    """planes in the first convolution; the other two have twice as many"""
    hidden_size: Shaping[Width] = 512
    """width of the layer after the convolutions"""
    lstm_size: Shaping[Annotated[int, up_to(8192)]] = 128
    """width of the LSTM"""
    learning_rate: Positive = 2.5e-4
    """Adam's step size"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0 over the budget"""
    gamma: Fraction = 0.99
    """the discount γ"""
    gae_lambda: Fraction = 0.95
    """λ: 0 trusts the critic after one step, 1 uses whole returns"""
    num_minibatches: Count = 4
    """minibatches that a rollout is split into, each holding whole envs"""
    update_epochs: Annotated[int, up_to(1000)] = 4
    """passes over each rollout"""
    norm_adv: bool = True
    """standardise the advantages in each minibatch"""
    clip_coef: Positive = 0.1
    """ε: how far the probability ratio may move from 1"""
    clip_vloss: bool = True
    """also keep values within ε of their old ones, which suits only returns of about unit size"""
    ent_coef: NonNegative = 0.01
    """weight of the entropy bonus"""
    vf_coef: NonNegative = 0.5
    """weight of the value loss"""
    max_grad_norm: Positive | None = 0.5
    """a longer gradient is scaled down to this length"""
    target_kl: Positive | None = None
    """skip a rollout's remaining epochs once the policy has moved this far"""
    norm_obs: Shaping[bool] = True
    """standardise each pixel by its running mean and deviation"""

    clip_rewards: Shaping[bool] = True
    """the learner sees only the sign of each reward; logged scores stay raw"""
    frame_stack: Shaping[Annotated[int, up_to(64)]] = 1
    """recent frames in one observation"""
    protocol: Fixed[ProtocolName | None] = None
    """how games are played, which sets the flags below; by default ale-v5, or dqn-2015 for a v4 id"""
    sticky_action_probability: Fixed[Fraction | None] = None
    """chance that a frame repeats the last action"""
    noop_max: Fixed[Annotated[int, up_to(1000, least=0)] | None] = None
    """most no-ops at the start of a game"""
    full_action_space: Shaping[bool | None] = None
    """all 18 actions, not only those that the game uses"""
    terminal_on_life_loss: Fixed[bool | None] = None
    """the learner sees a lost life as an ending; logged scores stay whole games"""
    screen_size: Shaping[Annotated[int, up_to(512)] | None] = None
    """side of the square, grey frames"""
    frame_skip: Shaping[Annotated[int, up_to(1000)] | None] = None
    """emulator frames for which each action is held"""
    max_episode_frames: Fixed[Annotated[int, up_to(1_000_000_000)] | None] = None
    """emulator frames after which a game is cut short"""

    # What tools such as `cleanrl check` need to know. You can skip it: none of it changes what is learned.
    traits = Traits(
        based_on="ppo_atari_lstm",
        algorithm="ppo_lstm",
        other_scripts=dict.fromkeys(["discrete", "multi-discrete", "continuous", "grid"], "ppo_lstm"),
        needs=lambda args: Needs(images=args.num_envs * args.num_steps),
        check_flags="--num-steps 16 --hidden-size 64 --lstm-size 64 --learning-rate 1e-3 --num-minibatches 2 "
        "--update-epochs 4 --frame-stack 1 --screen-size 36",
        check_steps=lambda updates: 16 * updates,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        fill_in_protocol(self)
        rollout = f"one rollout of {self.batch_size} steps (--num-envs × --num-steps)"
        require(self.batch_size <= 1_000_000, f"The limit of 1,000,000 steps rules out {rollout}.")
        require(self.total_timesteps >= self.batch_size, f"--total-timesteps must cover at least {rollout}.")
        require(self.num_envs % self.num_minibatches == 0, f"--num-minibatches must divide --num-envs {self.num_envs}.")

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps


def make_env(args: Args) -> gym.Env | gym.vector.VectorEnv:
    return make_atari(args)


def orthogonal(layer: nn.Module, gain: float = math.sqrt(2)) -> nn.Module:
    """Orthogonal weights keep a signal's size from layer to layer."""
    nn.init.orthogonal_(layer.get_parameter("weight"), gain)
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


def nature_cnn(frames: int, screen_size: int, features: int, channels: int = 32) -> nn.Sequential:
    require(screen_size >= 36, "--screen-size must be at least 36 for the three convolutions.")
    side = ((screen_size - 8) // 4 - 3) // 2 - 1  # of the last feature map: 7 for 84
    return nn.Sequential(
        orthogonal(nn.Conv2d(frames, channels, kernel_size=8, stride=4)),
        nn.ReLU(),
        orthogonal(nn.Conv2d(channels, 2 * channels, kernel_size=4, stride=2)),
        nn.ReLU(),
        orthogonal(nn.Conv2d(2 * channels, 2 * channels, kernel_size=3)),
        nn.ReLU(),
        nn.Flatten(),
        orthogonal(nn.Linear(2 * channels * side * side, features)),
        nn.ReLU(),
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


class Agent(nn.Module):
    def __init__(self, observation_space: Box, action_space: Discrete, args: Args) -> None:
        super().__init__()
        self.norm_obs = args.norm_obs
        self.obs_moments = RunningMoments(observation_space.shape)

        # The convolutions are nearly all of the work, so the actor and the critic share them.
        self.torso = nature_cnn(observation_space.shape[0], observation_space.shape[1], args.hidden_size, args.channels)

        # The LSTM: each of its four gates adds a share from the observation to a share from the last output.
        self.input_gates = orthogonal(nn.Linear(args.hidden_size, 4 * args.lstm_size), gain=1.0)
        self.state_gates = nn.Linear(args.lstm_size, 4 * args.lstm_size, bias=False)
        nn.init.orthogonal_(self.state_gates.weight)

        # Small output weights make the first policy nearly uniform.
        self.actor = orthogonal(nn.Linear(args.lstm_size, int(action_space.n)), gain=0.01)
        self.critic = orthogonal(nn.Linear(args.lstm_size, 1), gain=1.0)

    def encode(self, obs: Tensor) -> Tensor:
        """The observation's share of the LSTM's gates. It needs no state, so a whole rollout goes through at once."""
        # Standardising removes the background, beside which a ball of two pixels is hard to notice.
        pixels = self.obs_moments.standardize(obs / 255) if self.norm_obs else obs / 255
        return self.input_gates(self.torso(pixels))

    def advance(self, obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The LSTM's output and cell after `obs`. A state is these two side by side, (B, 2 · lstm_size)."""
        output, cell = state.chunk(2, -1)
        return lstm_cell(self.encode(obs) + self.state_gates(output), cell)

    def act(self, obs: Tensor, state: Tensor | None = None, greedy: bool = False) -> tuple[Tensor, Tensor]:
        if state is None:
            state = torch.zeros(len(obs), 2 * self.state_gates.in_features, device=obs.device)
        output, cell = self.advance(obs, state)
        logits = self.actor(output)
        scores = logits if greedy else add_gumbel_noise(logits)
        return scores.argmax(-1), torch.cat([output, cell], -1)

    def value(self, obs: Tensor, state: Tensor) -> Tensor:
        return self.critic(self.advance(obs, state)[0]).squeeze(-1)

    def assess(
        self, encoded: Tensor, action: Tensor, state: Tensor, game_over: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """log π(action), the entropy and the value, each (T·N,), replaying T steps of N envs on from `state`."""
        output, cell = state.chunk(2, -1)
        gates_by_step = encoded.unflatten(0, game_over.shape)  # (T, N, 4 · lstm_size)

        outputs = []
        for gates, goes_on in zip(gates_by_step, ~game_over[..., None], strict=True):
            output, cell = lstm_cell(gates + self.state_gates(output), cell)
            outputs.append(output)
            output, cell = output * goes_on, cell * goes_on  # a new game starts from an empty state

        features = torch.cat(outputs)
        log_prob, entropy = categorical_log_prob_and_entropy(self.actor(features), action)
        return log_prob, entropy, self.critic(features).squeeze(-1)


class Batch(NamedTuple):
    """A rollout, (T, N, ...), and what the networks made of it before the update."""

    obs: Tensor
    action: Tensor
    log_prob: Tensor
    value: Tensor
    advantage: Tensor


class Memory(nn.Module):
    """Each env's LSTM state between rollouts."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.state = nn.Buffer(torch.zeros(args.num_envs, 2 * args.lstm_size))

    def cut_episodes(self) -> None:
        """Called when a resumed run has to start new games."""
        self.state.zero_()


class Trace(NamedTuple):
    """What the LSTM went through in a rollout."""

    first_state: Tensor  # (N, 2 · lstm_size)
    next_state: Tensor  # (T, N, 2 · lstm_size): after each step, and before any zeroing
    game_over: Tensor  # (T, N): where the state was then zeroed


def learner_step(envs: Envs, action: Tensor, args: Args) -> Step:
    """A step as the learner sees it. Clipping gives all games one scale, and a lost life is felt at once."""
    step = envs.step(action)
    return step._replace(
        reward=step.reward.sign() if args.clip_rewards else step.reward,
        terminated=step.terminated | envs.info("life_lost") if args.terminal_on_life_loss else step.terminated,
    )


def lstm_cell(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """The new output and cell (Hochreiter and Schmidhuber 1997, with a forget gate)."""
    write, keep, candidate, read = gates.chunk(4, -1)
    cell = keep.sigmoid() * cell + write.sigmoid() * candidate.tanh()
    return read.sigmoid() * cell.tanh(), cell


def play_rollout(
    act: Callable[..., tuple[Tensor, Tensor]], envs: Envs, memory: Memory, args: Args
) -> tuple[Step, Trace]:
    """Play on from the states in `memory`, and leave the last ones there for the next rollout."""
    first_state = memory.state.clone()
    steps, next_states, game_overs = [], [], []
    for _ in range(args.num_steps):
        action, state = act(envs.obs, memory.state)
        step = learner_step(envs, action, args)

        # The state outlasts a lost life, as it does in evaluation.
        game_over = (step.terminated | step.truncated) & ~envs.info("life_lost")
        memory.state.copy_(state * ~game_over[:, None])

        steps.append(step)
        next_states.append(state)
        game_overs.append(game_over)

    trace = Trace(first_state, torch.stack(next_states), torch.stack(game_overs))
    return stack_steps(steps), trace


def add_gumbel_noise(logits: Tensor) -> Tensor:
    """The argmax of the result is a sample from softmax(logits)."""
    return logits - (-torch.rand_like(logits).log()).log()


def categorical_log_prob_and_entropy(logits: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    log_probs = logits.log_softmax(-1)
    return log_probs.gather(-1, action[:, None]).squeeze(-1), -(log_probs.exp() * log_probs).sum(-1)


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
def make_batch(agent: Agent, encode: Callable[[Tensor], Tensor], rollout: Step, trace: Trace, args: Args) -> Batch:
    encoded = encode(rollout.obs.flatten(0, 1))
    assessed = agent.assess(encoded, rollout.action.flatten(), trace.first_state, trace.game_over)
    log_prob, _, values = (column.view_as(rollout.reward) for column in assessed)

    # V(s_{t+1}) is the next row's value, except where that row is another episode's or is not in the rollout.
    next_values, unknown = values.roll(-1, 0), rollout.truncated.clone()
    unknown[-1] = True
    next_values[unknown] = agent.value(rollout.next_obs[unknown], trace.next_state[unknown])

    advantages = generalized_advantages(rollout, values, next_values, args.gamma, args.gae_lambda)
    return Batch(rollout.obs, rollout.action, log_prob, values, advantages)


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
        envs = run.make_envs(make_env)
        agent = Agent(envs.observation_space, envs.action_space, args).to(run.device)
        optimizer = Adam(agent.parameters(), lr=args.learning_rate, eps=1e-5)
        memory = Memory(args).to(run.device)

        @run.compile
        def act(obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
            with torch.no_grad():
                return agent.act(obs, state)

        @run.compile
        def encode(obs: Tensor) -> Tensor:
            return agent.encode(obs)  # nearly all of the work; a loop over 128 steps is too long to compile

        def update(batch: Batch, trace: Trace, env_indices: Tensor) -> Metrics:
            """A minibatch is the whole rollout of a few envs, since the LSTM needs their steps in order."""
            minibatch = Batch(*(column[:, env_indices].flatten(0, 1) for column in batch))
            first_state = trace.first_state[env_indices]
            game_over = trace.game_over[:, env_indices]

            log_prob, entropy, value = agent.assess(encode(minibatch.obs), minibatch.action, first_state, game_over)
            loss, metrics = ppo_loss(log_prob, entropy, value, minibatch, args)
            gradient_step(optimizer, loss, args.max_grad_norm)
            return metrics

        run.accelerate(agent)  # faster arithmetic for the same layers
        run.start(agent, optimizer=optimizer, memory=memory)
        while run.has_budget(args.batch_size):
            learning_rate = args.learning_rate * (1 - run.step / args.total_timesteps if args.anneal_lr else 1)
            set_learning_rate(optimizer, learning_rate)

            rollout, trace = play_rollout(act, envs, memory, args)
            batch = make_batch(agent, encode, rollout, trace, args)

            for _ in range(args.update_epochs):
                for env_indices in torch.randperm(args.num_envs, device=run.device).chunk(args.num_minibatches):
                    metrics = update(batch, trace, env_indices)
                if args.target_kl is not None and metrics["losses/approx_kl"] > args.target_kl:
                    break
            # Only now, so that the update saw each observation exactly as the policy did when it acted.
            agent.obs_moments.update(rollout.obs[::8].flatten(0, 1) / 255)  # neighbouring steps look alike

            metrics["losses/explained_variance"] = explained_variance(batch.value, batch.value + batch.advantage)
            run.log(metrics | {"charts/learning_rate": learning_rate})
            run.checkpoint()
    return run.folder


if __name__ == "__main__":
    main(Args, train)

"""PPO with random network distillation (RND), for Atari games whose rewards are too rare to find by chance.

A predictor learns to copy what a fixed random network makes of each frame. It errs most on frames unlike those it has
seen, so its error is paid as a bonus for novelty. A second critic values that bonus, and looks past an episode's end.

Paper: Burda et al. 2018, https://arxiv.org/abs/1810.12894. Departures: the agent's network, protocol, falling step
size, normalised advantages, and clipping of values and gradients are those of ppo_atari.py. The value loss has half
the authors' weight, and the budget is four times theirs. --spec paper has their settings.

    python cleanrl/ppo_rnd_atari.py --env-id ALE/MontezumaRevenge-v5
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
    Natural,
    Needs,
    NonNegative,
    Positive,
    PositiveFraction,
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
    env_id: Fixed[str] = "ALE/MontezumaRevenge-v5"
    """an Atari id such as ALE/Breakout-v5 or BreakoutNoFrameskip-v4, or any env that gives images"""
    total_timesteps: Count = 2_000_000_000
    """the budget in transitions, rounded down to whole rollouts"""
    num_envs: Fixed[Count] = 128
    """envs stepped side by side"""
    num_steps: Count = 128
    """steps of each env in one rollout"""
    channels: Shaping[Annotated[int, up_to(1024)]] = 32
    """planes in the agent's first convolution; the other two have twice as many"""
    hidden_size: Shaping[Width] = 512
    """width of the layers after the convolutions, and of the random network's output"""
    learning_rate: Positive = 1e-4
    """Adam's step size"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0 over the budget"""
    gamma: Fraction = 0.999
    """the discount γ of the game's rewards"""
    gae_lambda: Fraction = 0.95
    """λ: 0 trusts the critic after one step, 1 uses whole returns"""
    num_minibatches: Count = 4
    """minibatches that a rollout is split into"""
    update_epochs: Annotated[int, up_to(1000)] = 4
    """passes over each rollout"""
    norm_adv: bool = True
    """standardise the advantages in each minibatch"""
    clip_coef: Positive = 0.1
    """ε: how far the probability ratio may move from 1"""
    clip_vloss: bool = True
    """also keep the values of rewards within ε of their old ones, which suits only returns of about unit size"""
    ent_coef: NonNegative = 0.001
    """weight of the entropy bonus"""
    vf_coef: NonNegative = 0.5
    """weight of the value loss"""
    max_grad_norm: Positive | None = 0.5
    """a longer gradient is scaled down to this length"""
    target_kl: Positive | None = None
    """skip a rollout's remaining epochs once the policy has moved this far"""

    int_coef: NonNegative = 1.0
    """weight of the bonus's advantage; 0 turns the search for novelty off"""
    ext_coef: NonNegative = 2.0
    """weight of the reward's advantage"""
    int_gamma: Fraction = 0.99
    """the discount of the bonus"""
    update_proportion: PositiveFraction = 0.25
    """share of each minibatch that trains the predictor; less keeps frames novel for longer"""
    num_iterations_obs_norm_init: Natural = 50
    """rollouts at the start that only measure each pixel's mean and deviation"""
    authors_network: Shaping[bool] = False
    """give the agent layers of 256 and 448 in place of --hidden-size, and a residual layer in each head"""

    clip_rewards: Shaping[bool] = True
    """the learner sees only the sign of each reward; logged scores stay raw"""
    frame_stack: Shaping[Annotated[int, up_to(64)]] = 4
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
        based_on="ppo_rnd_atari",
        algorithm="ppo_rnd",
        needs=lambda args: Needs(images=args.num_envs * args.num_steps),
        check_flags="--num-steps 16 --hidden-size 64 --learning-rate 1e-3 --num-minibatches 2 --update-epochs 4 "
        "--num-iterations-obs-norm-init 1 --frame-stack 1 --screen-size 36",
        check_steps=lambda updates: 16 * updates,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        fill_in_protocol(self)
        rollout = f"one rollout of {self.batch_size} steps (--num-envs × --num-steps)"
        require(self.batch_size <= 1_000_000, f"The limit of 1,000,000 steps rules out {rollout}.")
        enough = self.total_timesteps // self.batch_size > self.num_iterations_obs_norm_init
        require(enough, f"--total-timesteps must cover at least {rollout} after --num-iterations-obs-norm-init.")
        require(self.batch_size % self.num_minibatches == 0, f"--num-minibatches must divide {rollout}.")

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


class Skipped(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def output_head(width: int, outputs: int, is_residual: bool) -> nn.Module:
    """Small output weights make the first policy nearly uniform."""
    output = orthogonal(nn.Linear(width, outputs), gain=0.01)
    if not is_residual:
        return output
    return nn.Sequential(Skipped(orthogonal(nn.Linear(width, width), gain=0.1), nn.ReLU()), output)


class Agent(nn.Module):
    def __init__(self, observation_space: Box, action_space: Discrete, args: Args) -> None:
        super().__init__()
        first, last = (256, 448) if args.authors_network else (args.hidden_size, args.hidden_size)
        # The convolutions are nearly all of the work, so the actor and the critic share them.
        self.torso = nature_cnn(observation_space.shape[0], observation_space.shape[1], first, args.channels)
        if args.authors_network:
            self.torso.extend([orthogonal(nn.Linear(first, last)), nn.ReLU()])
        self.actor = output_head(last, int(action_space.n), args.authors_network)
        self.critic = output_head(last, 2, args.authors_network)  # the values of rewards and of bonuses

    def act(self, obs: Tensor, state: None = None, greedy: bool = False) -> tuple[Tensor, None]:
        logits = self.actor(self.torso(obs / 255))
        scores = logits if greedy else add_gumbel_noise(logits)
        return scores.argmax(-1), state

    def assess(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """log π(action | obs) and the entropy of π(· | obs), each (B,), and the two values of obs, (B, 2)."""
        features = self.torso(obs / 255)
        return *categorical_log_prob_and_entropy(self.actor(features), action), self.critic(features)


class Novelty(nn.Module):
    def __init__(self, screen_size: int, width: int) -> None:
        super().__init__()
        self.frame_moments, self.return_moments = RunningMoments((1, screen_size, screen_size)), RunningMoments(())
        self.target, self.predictor = (
            nn.Sequential(*(nn.LeakyReLU(0.2) if isinstance(layer, nn.ReLU) else layer for layer in list(cnn)[:-1]))
            for cnn in (nature_cnn(1, screen_size, width), nature_cnn(1, screen_size, width))
        )
        self.target.requires_grad_(False)
        for _ in range(2):
            self.predictor.extend([nn.ReLU(), orthogonal(nn.Linear(width, width))])

    def forward(self, frame: Tensor) -> Tensor:
        """The predictor's mean squared error, (B,). Standardising matters, as the target cannot adapt to its input."""
        x = self.frame_moments.standardize(frame / 255).clamp(-5, 5)
        return (self.predictor(x) - self.target(x)).square().mean(-1)


class Batch(NamedTuple):
    """A rollout, flattened to (T·N, ...), and what the networks made of it before the update."""

    obs: Tensor
    action: Tensor
    log_prob: Tensor
    value: Tensor  # this and the next have a column for rewards and one for bonuses
    advantage: Tensor
    next_frame: Tensor


def learner_step(envs: Envs, action: Tensor, args: Args) -> Step:
    """A step as the learner sees it. Clipping gives all games one scale, and a lost life is felt at once."""
    step = envs.step(action)
    return step._replace(
        reward=step.reward.sign() if args.clip_rewards else step.reward,
        terminated=step.terminated | envs.info("life_lost") if args.terminal_on_life_loss else step.terminated,
    )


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
def make_batch(agent: Agent, assess: Callable, rollout: Step, bonus: Tensor, obs_now: Tensor, args: Args) -> Batch:
    obs, action = rollout.obs.flatten(0, 1), rollout.action.flatten(0, 1)
    parts = map(assess, obs.chunk(args.num_minibatches), action.chunk(args.num_minibatches))
    log_prob, _, value = map(torch.cat, zip(*parts, strict=True))
    values = torch.cat([value, agent.critic(agent.torso(obs_now / 255))]).view(-1, len(obs_now), 2)  # (T + 1, N, 2)
    # After a time limit the next row is another episode's, which only the bonus runs on into.
    next_values = values[1:, :, 0].clone()
    next_values[rollout.truncated] = agent.critic(agent.torso(rollout.next_obs[rollout.truncated] / 255))[:, 0]
    extrinsic = generalized_advantages(rollout, values[:-1, :, 0], next_values, args.gamma, args.gae_lambda)
    life = endless(rollout, bonus)
    intrinsic = generalized_advantages(life, values[:-1, :, 1], values[1:, :, 1], args.int_gamma, args.gae_lambda)
    advantage = torch.stack([extrinsic, intrinsic], -1).flatten(0, 1)
    return Batch(obs, action, log_prob, value, advantage, rollout.next_obs.flatten(0, 1)[:, -1:])


def endless(rollout: Step, bonus: Tensor) -> Step:
    """The rollout as the bonus sees it. If a game's end cut it off, the agent would never dare to take a risk."""
    never = torch.zeros_like(rollout.terminated)
    return rollout._replace(reward=bonus, terminated=never, truncated=never)


def two_critic_loss(log_prob: Tensor, entropy: Tensor, value: Tensor, old: Batch, args: Args) -> tuple[Tensor, Metrics]:
    advantage = args.ext_coef * old.advantage[:, 0] + args.int_coef * old.advantage[:, 1]
    if args.norm_adv and len(advantage) > 1:
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)

    # The worse of the two terms: moving the ratio beyond 1 ± ε can lose, but never gain.
    log_ratio = log_prob - old.log_prob
    ratio = log_ratio.exp()
    policy_loss = -torch.min(ratio * advantage, ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef) * advantage).mean()

    target = old.advantage + old.value
    reward_error, bonus_error = (value - target).square().unbind(-1)
    if args.clip_vloss:
        clipped_value = old.value + (value - old.value).clamp(-args.clip_coef, args.clip_coef)
        reward_error = torch.max(reward_error, (clipped_value - target)[:, 0].square())
    value_loss = 0.5 * (reward_error + bonus_error).mean()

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


def train(args: Args) -> Path:
    with Run(args, updates_per_step=args.update_epochs * args.num_minibatches / args.batch_size) as run:
        envs = run.make_envs(make_env)
        agent = Agent(envs.observation_space, envs.action_space, args).to(run.device)
        novelty = Novelty(envs.observation_space.shape[1], args.hidden_size).to(run.device)
        optimizer = Adam([*agent.parameters(), *novelty.predictor.parameters()], lr=args.learning_rate, eps=1e-5)
        running_return = torch.zeros(args.num_envs, device=run.device)

        @run.compile
        def act(obs: Tensor) -> Tensor:
            with torch.no_grad():
                return agent.act(obs)[0]

        @run.compile
        def assess(obs: Tensor, action: Tensor) -> tuple[Tensor, ...]:
            return agent.assess(obs, action)  # with images, even this one pass over a rollout is worth compiling

        @run.compile
        def update(batch: Batch, rows: Tensor) -> Metrics:
            minibatch = Batch(*(column[rows] for column in batch))
            loss, metrics = two_critic_loss(*agent.assess(minibatch.obs, minibatch.action), minibatch, args)
            predictor_loss = novelty(minibatch.next_frame[: math.ceil(args.update_proportion * len(rows))]).mean()
            gradient_step(optimizer, loss + predictor_loss, args.max_grad_norm)
            return metrics | {"losses/fwd_loss": predictor_loss.detach()}

        run.accelerate(agent, novelty)  # faster arithmetic for the same layers
        run.start(agent, novelty=novelty, optimizer=optimizer, running_return=running_return)
        while run.has_budget(args.batch_size):
            learning_rate = args.learning_rate * (1 - run.step / args.total_timesteps if args.anneal_lr else 1)
            set_learning_rate(optimizer, learning_rate)

            rollout = stack_steps([learner_step(envs, act(envs.obs), args) for _ in range(args.num_steps)])
            frames = rollout.next_obs.flatten(0, 1)[:, -1:]
            novelty.frame_moments.update(frames / 255)
            if run.step <= args.num_iterations_obs_norm_init * args.batch_size:  # the new policy is nearly uniform
                run.checkpoint()
                continue
            with torch.no_grad():
                error = torch.cat([novelty(part) for part in frames.chunk(args.num_minibatches)])
            error = error.view_as(rollout.reward)
            life = normalize_rewards(endless(rollout, error), running_return, novelty.return_moments, args.int_gamma)
            batch = make_batch(agent, assess, rollout, life.reward, envs.obs, args)

            for _ in range(args.update_epochs):
                for rows in torch.randperm(args.batch_size, device=run.device).chunk(args.num_minibatches):
                    metrics = update(batch, rows)
                if args.target_kl is not None and metrics["losses/approx_kl"] > args.target_kl:
                    break

            if (ended := rollout.terminated | rollout.truncated).any():
                metrics["charts/episode_curiosity_reward"] = error[ended].mean()
            if returns := run.returns[-20:]:
                metrics["charts/avg_episodic_return"] = sum(returns) / len(returns)
            run.log(metrics | {"charts/learning_rate": learning_rate, "charts/bonus": life.reward.mean()})
            run.checkpoint()
    return run.folder


if __name__ == "__main__":
    main(Args, train)

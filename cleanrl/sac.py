"""Soft actor-critic (SAC) for discrete actions.

Two critics learn from replayed transitions how much reward, plus α times entropy, follows each action. The actor climbs
the smaller of their estimates, and the temperature α moves until the policy has a chosen entropy. With every action's
value and probability at hand, each expectation over actions is an exact sum.

Paper: Christodoulou 2019, https://arxiv.org/abs/1910.07207, after Haarnoja et al. 2018, https://arxiv.org/abs/1812.05905
Departs from the paper: the target entropy is lower than its 98% of the most possible, which keeps play nearly random.
Targets sum five rewards, which is a little off-policy but learns more reliably. They leave out the entropy of the four
states in between, so the critics count about a fifth of the entropy bonus. --n-step 1 is the paper's.

    python cleanrl/sac.py --env-id CartPole-v1
"""

import copy
import math
from dataclasses import dataclass, field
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
    up_to,
)


@dataclass
class Args(CommonArgs):
    env_id: Fixed[str] = "CartPole-v1"
    """a Gymnasium id, or module:Name-v0 for your own env"""
    total_timesteps: Count = 300_000
    """the budget, in transitions summed over all envs"""
    num_envs: Fixed[Count] = 8
    """envs stepped side by side"""
    hidden_size: Shaping[Width] = 64
    """width of the hidden layers"""
    buffer_size: Fixed[Count] = 1_000_000
    """transitions kept for replay"""
    batch_size: Annotated[int, up_to(100_000)] = 128
    """transitions in one update"""
    learning_starts: Natural = 1_000
    """steps of random actions before the first update"""
    updates_per_step: Positive = 1 / 32
    """updates for each transition; a fraction such as 1/4 trades samples for speed"""
    gamma: Fraction = 0.99
    """the discount γ"""
    n_step: Annotated[int, up_to(1000)] = 5
    """rewards summed before the target trusts the critics"""
    policy_lr: Positive = 1e-3
    """Adam's step size for the actor"""
    q_lr: Positive = 5e-3
    """Adam's step size for the critics and the temperature"""
    policy_frequency: Count = 2
    """updates of the critics for each update of the actor"""
    target_network_frequency: Count = 1
    """updates of the critics for each move of their targets"""
    tau: PositiveFraction = 0.01
    """τ: how far the targets move towards the critics; 1 copies them"""
    alpha: Fixed[Positive] = 1.0
    """the temperature α, or its first value when it is learned"""
    autotune: bool = True
    """learn the temperature"""
    target_entropy_scale: Fraction = 0.5
    """the entropy that the temperature aims for, as a part of the uniform policy's"""
    actor_starts: Natural = field(default=0, kw_only=True)
    """steps in which only the critics learn, so that they do not mislead an actor that is good already"""
    convert_units: Shaping[bool] = True
    """bring observations and rewards to about size 1, if random play shows that they are far from it"""

    # What tools such as `cleanrl check` need to know. You can skip it: none of it changes what is learned.
    traits = Traits(
        based_on="sac",
        algorithm="sac",
        other_scripts={"masked": "ddqn_per", "continuous": "sac_continuous_action", "pixel": "sac_atari"},
        needs=lambda args: Needs(width=args.hidden_size, vectors=args.buffer_size),
        after_cloning={
            "learning_starts": 0,
            "actor_starts": 5_000,
            "policy_lr": 3e-5,
            "alpha": 0.01,
            "autotune": False,
        },
        check_flags="--hidden-size 64 --buffer-size {steps} --batch-size 64 --learning-starts 512 "
        "--updates-per-step 1/8 --policy-lr 3e-3 --q-lr 5e-3 --target-network-frequency 1 --tau 0.1 "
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
        require(self.target_entropy_scale < 1, "--target-entropy-scale must be below 1, or α would rise without end.")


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
    """The actor."""

    def __init__(self, observation_space: Box, action_space: Discrete, args: Args) -> None:
        super().__init__()
        self.units = Units()  # the networks take observations that this has converted
        self.actor = relu_network(observation_space.shape[0], args.hidden_size, int(action_space.n))

    def log_probs(self, obs: Tensor) -> Tensor:
        """log π(· | obs), (B, actions)."""
        return self.actor(obs).log_softmax(-1)

    def act(self, obs: Tensor, state: None = None, greedy: bool = False) -> tuple[Tensor, None]:
        logits = self.actor(self.units(obs))
        scores = logits if greedy else add_gumbel_noise(logits)
        return scores.argmax(-1), state


class Critics(nn.Module):
    def __init__(self, observation_space: Box, action_space: Discrete, args: Args) -> None:
        super().__init__()
        inputs, actions = observation_space.shape[0], int(action_space.n)
        self.twins = nn.ModuleList(relu_network(inputs, args.hidden_size, actions) for _ in range(2))

    def forward(self, obs: Tensor) -> Tensor:
        """Q(obs, ·) by each critic, (2, B, actions)."""
        return torch.stack([critic(obs) for critic in self.twins])


class Batch(NamedTuple):
    """Transitions over up to n steps, whose target is reward + discount · (the value of next_obs)."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_obs: Tensor


def add_gumbel_noise(logits: Tensor) -> Tensor:
    """The argmax of the result is a sample from softmax(logits)."""
    return logits - (-torch.rand_like(logits).log()).log()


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


def soft_value(q: Tensor, log_probs: Tensor, alpha: Tensor) -> Tensor:
    """V(s) = Σ π(a | s) (min Q(s, a) - α log π(a | s)). The smaller of two estimates offsets the bias of maximising."""
    return (log_probs.exp() * (q.amin(0) - alpha * log_probs)).sum(-1)


def twin_values_of(q: Tensor, action: Tensor) -> Tensor:
    """Each critic's value for each row's own action: (2, B, actions) → (2, B)."""
    return q.take_along_dim(action[None, :, None], -1).squeeze(-1)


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


def expected_actor_loss(q: Tensor, log_probs: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
    """The loss, which is lowest at π = softmax(min Q / α), and the policy's mean entropy."""
    entropy = -(log_probs.exp() * log_probs).sum(-1).mean()
    return -soft_value(q.detach(), log_probs, alpha).mean(), entropy.detach()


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
        target_entropy = args.target_entropy_scale * math.log(envs.action_space.n)
        actor_optimizer = Adam(agent.parameters(), lr=args.policy_lr)
        critic_optimizer = Adam(critics.parameters(), lr=args.q_lr)
        alpha_optimizer = Adam([log_alpha], lr=args.q_lr)
        replay = Replay(args.buffer_size, envs)

        @run.compile
        def act(obs: Tensor) -> Tensor:
            with torch.no_grad():
                return agent.act(obs)[0]

        @run.compile
        def update(steps: Step, trains_actor: bool, moves_targets: bool) -> Metrics:
            batch = n_step_batch(units.convert(steps), args.gamma)
            with torch.no_grad():
                alpha = log_alpha.exp() if args.autotune else fixed_alpha
                next_value = soft_value(targets(batch.next_obs), agent.log_probs(batch.next_obs), alpha)
                target = batch.reward + batch.discount * next_value
            critic_loss, metrics = twin_critic_loss(twin_values_of(critics(batch.obs), batch.action), target)
            gradient_step(critic_optimizer, critic_loss)

            if trains_actor:
                actor_loss, entropy = expected_actor_loss(critics(batch.obs), agent.log_probs(batch.obs), alpha)
                gradient_step(actor_optimizer, actor_loss)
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
                action = torch.randint(int(envs.action_space.n), (args.num_envs,), device=run.device)
            else:
                action = act(envs.obs)
            replay.add(envs.step(action))

            if replay.added > args.learning_starts:
                for number in run.due(every=1 / args.updates_per_step):
                    steps = replay.sample_sequences(args.batch_size, args.n_step)
                    trains_actor = number % args.policy_frequency == 0 and run.step >= args.actor_starts
                    run.log(update(steps, trains_actor, number % args.target_network_frequency == 0))
            run.checkpoint()
    return run.folder


if __name__ == "__main__":
    main(Args, train)

"""TD3 with behaviour cloning (TD3+BC) from logged data, for continuous actions.

Without a simulator, nothing corrects a critic that overrates an action which the data never show. So TD3's actor, as it
climbs its critic, also pays for its distance from the logged action.

Paper: Fujimoto and Gu 2021, https://arxiv.org/abs/2106.06860
The last four flags make it ReBRAC: Tarasov et al. 2023, https://arxiv.org/abs/2305.09836
Departs from ReBRAC: observations are standardised, and the first weights are PyTorch's usual ones.

    python cleanrl/td3_bc_continuous_action.py --dataset data/furnace-v0
"""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import gymnasium as gym
import torch
from gymnasium.spaces import Box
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
    require,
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
    """Adam's step size"""
    gamma: Fraction = 0.99
    """the discount γ"""
    policy_frequency: Count = 2
    """updates of the critics for each update of the actor and move of the targets"""
    tau: PositiveFraction = 0.005
    """τ: how far the targets move towards their networks"""
    policy_noise: NonNegative = 0.2
    """the deviation of the noise on the target's actions, as a share of half of each dimension's range"""
    noise_clip: NonNegative = 0.5
    """the most that this noise may move the target's actions, in the same units"""
    alpha: Positive = 2.5
    """α: how far the critic outweighs the data; ReBRAC's β₁ is 1 / (α × the action's dimensions)"""
    hidden_layers: Shaping[Annotated[int, up_to(16)]] = 2
    """of each network; ReBRAC has 3"""
    layer_norm: Shaping[bool] = False
    """normalise the critics' hidden layers, as ReBRAC does"""
    target_penalty: Fixed[NonNegative] = 0.0
    """ReBRAC's β₂: what a target loses for its action's distance from the next logged one"""
    cautious_actor: bool = False
    """the actor climbs the lower of the two critics, as in ReBRAC, and not the first"""

    # What tools such as `cleanrl check` need to know. You can skip it: none of it changes what is learned.
    traits = Traits(
        based_on="td3_bc_continuous_action",
        algorithm="td3_bc",
        data="only",
        other_scripts={"discrete": "iql", "pixel": "iql"},
        needs=lambda args: Needs(width=args.hidden_size),
        check_flags="--hidden-size 64 --batch-size 64 --learning-rate 3e-3 --tau 0.1 --alpha 10",
        check_steps=lambda updates: updates,
    )


def make_env(args: Args) -> gym.Env:
    return flatten_observations(make_for_data(args, "continuous"))


def deep_network(inputs: int, outputs: int, args: Args, layer_norm: bool = False) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in [inputs] + [args.hidden_size] * (args.hidden_layers - 1):
        layers += [nn.Linear(width, args.hidden_size), nn.ReLU()] + [nn.LayerNorm(args.hidden_size)] * layer_norm
    return nn.Sequential(*layers, nn.Linear(args.hidden_size, outputs))


class Agent(nn.Module):
    """The actor. The critics see its actions in [-1, 1]; only the data and the env have them in their own bounds."""

    def __init__(self, observation_space: Box, action_space: Box, args: Args) -> None:
        super().__init__()
        self.units = Units()  # the networks take observations that this has converted
        low, high = action_bounds(action_space)
        self.low, self.high = nn.Buffer(low), nn.Buffer(high)
        self.actor = deep_network(observation_space.shape[0], len(low), args)

    def forward(self, obs: Tensor) -> Tensor:
        return self.actor(obs).tanh()

    def to_bounds(self, action: Tensor) -> Tensor:
        return self.low.lerp(self.high, (action + 1) / 2).clamp(self.low, self.high)

    def from_bounds(self, action: Tensor) -> Tensor:
        return (2 * (action - self.low) / (self.high - self.low).clamp(min=1e-30) - 1).clamp(-1, 1)

    def act(self, obs: Tensor, state: None = None, greedy: bool = False) -> tuple[Tensor, None]:
        """The policy has no chance in it. When asked for a sample, it adds TD3's usual noise."""
        action = self(self.units(obs))
        return self.to_bounds(action if greedy else action + 0.1 * torch.randn_like(action)), state


class Critics(nn.Module):
    def __init__(self, inputs: int, args: Args) -> None:
        super().__init__()
        self.twins = nn.ModuleList(deep_network(inputs, 1, args, args.layer_norm) for _ in range(2))

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        """Q(obs, action) by each critic, (2, B)."""
        pairs = torch.cat([obs, action], -1)
        return torch.stack([critic(pairs).squeeze(-1) for critic in self.twins])

    def first(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.twins[0](torch.cat([obs, action], -1)).squeeze(-1)


def smoothed_action(action: Tensor, policy_noise: float, noise_clip: float) -> Tensor:
    """A nearby action, with noise of its own in every row and dimension."""
    noise = (policy_noise * torch.randn_like(action)).clamp(-noise_clip, noise_clip)
    return (action + noise).clamp(-1, 1)


def penalised_values(next_q: Tensor, next_action: Tensor, logged_next_action: Tensor, penalty: float) -> Tensor:
    """Q(s′, a′) - β₂ ‖a′ - â′‖², (2, B). The critics know least about actions that are far from the logged one."""
    return next_q - penalty * (next_action - logged_next_action).square().sum(-1)


def clipped_double_target(reward: Tensor, discount: Tensor, next_q: Tensor) -> Tensor:
    """y = r + γ min Q(s′, a′). The smaller of two estimates offsets the bias of maximising."""
    return reward + discount * next_q.amin(0)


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


def anchored_actor_loss(q: Tensor, action: Tensor, logged_action: Tensor, alpha: float) -> tuple[Tensor, Metrics]:
    """-α Q / mean|Q| + (π(s) - a)². Dividing by the size of Q makes one α suit rewards of any size."""
    distance = (action - logged_action).square().mean()
    loss = distance - alpha * q.mean() / q.detach().abs().mean().clamp(min=1e-8)
    return loss, {"losses/actor_loss": loss.detach(), "losses/bc_loss": distance.detach()}


@torch.no_grad()
def move_target(target: nn.Module, network: nn.Module, tau: float) -> None:
    for old, new in zip(target.parameters(), network.parameters(), strict=True):
        old.lerp_(new, tau)


def train(args: Args) -> Path:
    with Run(args, updates_per_step=1) as run:
        envs = run.make_envs(make_env)
        data = Dataset(args, envs)
        held_out = data.hold_out(args.held_out)
        if args.target_penalty:  # the last step of an episode that was cut off has no next action
            data.training_rows, held_out = (rows[~data.truncated[rows]] for rows in (data.training_rows, held_out))
            require(len(data.training_rows), "--target-penalty needs episodes of more than one step.")
        agent = Agent(envs.observation_space, envs.action_space, args).to(run.device)
        agent.units = data.units
        critics = Critics(envs.observation_space.shape[0] + len(agent.low), args).to(run.device)
        target_actor = copy.deepcopy(agent).requires_grad_(False)
        target_critics = copy.deepcopy(critics).requires_grad_(False)
        actor_optimizer = Adam(agent.parameters(), lr=args.learning_rate)
        critic_optimizer = Adam(critics.parameters(), lr=args.learning_rate)

        def transitions(rows: Tensor) -> tuple[Step, Tensor]:
            """With the action logged next. After a true end it is another episode's, and counts for nothing."""
            return data[rows], data.action[(rows + 1) % len(data)]

        def critic_loss(steps: Step, logged_next_action: Tensor) -> tuple[Tensor, Metrics]:
            obs, action, reward, next_obs, terminated, _ = agent.units.convert(steps)
            with torch.no_grad():
                next_action = smoothed_action(target_actor(next_obs), args.policy_noise, args.noise_clip)
                next_q = target_critics(next_obs, next_action)
                next_q = penalised_values(
                    next_q, next_action, agent.from_bounds(logged_next_action), args.target_penalty
                )
                target = clipped_double_target(reward, args.gamma * ~terminated, next_q)
            return twin_critic_loss(critics(obs, agent.from_bounds(action)), target)

        @run.compile
        def update(steps: Step, logged_next_action: Tensor, trains_actor: bool) -> Metrics:
            loss, metrics = critic_loss(steps, logged_next_action)
            gradient_step(critic_optimizer, loss)

            if trains_actor:
                obs = agent.units(steps.obs)
                action = agent(obs)
                q = critics(obs, action).amin(0) if args.cautious_actor else critics.first(obs, action)
                actor_loss, actor_metrics = anchored_actor_loss(q, action, agent.from_bounds(steps.action), args.alpha)
                gradient_step(actor_optimizer, actor_loss)
                metrics |= actor_metrics
                move_target(target_actor, agent, args.tau)
                move_target(target_critics, critics, args.tau)
            return metrics

        run.accelerate(agent, critics, target_actor, target_critics)  # faster arithmetic for the same layers
        run.start(
            agent,
            critics=critics,
            target_actor=target_actor,
            target_critics=target_critics,
            actor_optimizer=actor_optimizer,
            critic_optimizer=critic_optimizer,
            data=data,
        )
        while run.has_budget(1):
            metrics = update(*transitions(data.random_rows(args.batch_size)), run.step % args.policy_frequency == 0)
            run.count_update()
            if len(held_out) and run.due(every=args.log_frequency, steps=1):
                with torch.random.fork_rng([run.device] * (run.device.type == "cuda")):  # logging must not change a run
                    metrics["losses/held_out_loss"] = critic_loss(*transitions(held_out))[1]["losses/qf_loss"]
            run.log(metrics)
            run.checkpoint()
    return run.folder


if __name__ == "__main__":
    main(Args, train)

"""Q-learning with a table, and its relatives SARSA and expected SARSA.

The table holds Q(s, a): how much reward is to come after action a in state s. After each step, that entry moves a
little towards the reward just received plus the value of the state just reached. The agent mostly takes the best entry.

Source: Sutton and Barto 2018, sections 6.4 to 6.6, http://incompleteideas.net/book/the-book-2nd.html
The defaults are those of their cliff walk, example 6.6.

    python cleanrl/q_learning.py --env-id CliffWalking-v1
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import gymnasium as gym
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn

from cleanrl.runtime import (
    CommonArgs,
    Count,
    Fixed,
    Fraction,
    Needs,
    PositiveFraction,
    Run,
    Traits,
    append_action_mask,
    flatten_observations,
    main,
    make_gym,
    mask_size_of,
    require,
)


@dataclass
class Args(CommonArgs):
    env_id: Fixed[str] = "CliffWalking-v1"
    """a Gymnasium id whose states and actions are both numbered, such as FrozenLake-v1 or Taxi-v4"""
    total_timesteps: Count = 15_000
    """the budget, in steps summed over all envs"""
    target: Literal["q-learning", "sarsa", "expected-sarsa"] = "q-learning"
    """value the next state by its best action, by the action taken there, or by the mean over what might be taken"""
    learning_rate: PositiveFraction = 0.5
    """α: how far an entry moves towards its target"""
    anneal_lr: bool = False
    """lower α to 0 over the budget, which lets the table settle where the env has chance in it"""
    gamma: Fraction = 1.0
    """the discount γ: what a reward is worth for coming one step later"""
    epsilon: Fraction = 0.1
    """ε: the chance of a random action"""

    # What tools such as `cleanrl sweep` need to know. You can skip it.
    traits = Traits(based_on="q_learning", needs=lambda args: Needs(), check_steps=lambda updates: 8 * updates)


def make_env(args: Args) -> gym.Env:
    env = make_gym(args, "discrete")
    require(isinstance(env.observation_space, Discrete), f"{args.env_id} has no numbered states. Use dqn.py.")
    return append_action_mask(flatten_observations(env), args)


class Agent(nn.Module):
    """An observation has a 1 at its state's number. If the env has a mask, a 1 for each legal action follows."""

    def __init__(self, observation_space: Box, action_space: Discrete, args: Args) -> None:
        super().__init__()
        self.epsilon, self.mask_size = args.epsilon, mask_size_of(observation_space)
        states = observation_space.shape[0] - self.mask_size
        self.q = nn.Parameter(torch.zeros(states, int(action_space.n)), requires_grad=False)

    def state_of(self, obs: Tensor) -> Tensor:
        return obs[:, : len(self.q)].argmax(-1)

    def values(self, obs: Tensor) -> Tensor:
        """Q(s, ·) for each env, (envs, actions), with -∞ for a forbidden action."""
        q = self.q[self.state_of(obs)]
        return q.where(obs[:, -self.mask_size :] > 0, -torch.inf) if self.mask_size else q

    def act(self, obs: Tensor, state: None = None, greedy: bool = False) -> tuple[Tensor, None]:
        q = self.values(obs)
        return q.argmax(-1) if greedy else epsilon_greedy_chances(q, self.epsilon).multinomial(1)[:, 0], state


def epsilon_greedy_chances(q: Tensor, epsilon: float) -> Tensor:
    """Each action's probability. All the legal ones share ε, and the best ones share the rest."""
    is_legal, is_best = q > -torch.inf, q == q.amax(-1, keepdim=True)
    return epsilon * is_legal / is_legal.sum(-1, keepdim=True) + (1 - epsilon) * is_best / is_best.sum(-1, keepdim=True)


def state_value(q: Tensor, action: Tensor, args: Args) -> Tensor:
    """What a state is worth, given Q(s, ·) and the action drawn there. The three methods differ only in this."""
    if args.target == "q-learning":
        return q.amax(-1)
    if args.target == "sarsa":
        return q.gather(-1, action[:, None])[:, 0]
    return (epsilon_greedy_chances(q, args.epsilon) * q.nan_to_num(neginf=0)).sum(-1)


def drawn_on_grid(q: Tensor, env_id: str, has_masks: bool) -> str:
    """Each cell's best action and its value. A dot marks one in which nothing was learned, such as a goal or a hole."""
    if env_id.startswith("CliffWalking"):
        arrows, columns = list("↑→↓←"), 12
    elif env_id.startswith("FrozenLake"):
        arrows, columns = list("←↓→↑"), round(len(q) ** 0.5)
    elif env_id.startswith("Taxi"):  # with the passenger at the top left, and bound for the top right
        arrows, columns, q = list("↓↑→←PD"), 5, q[1::20]
    else:
        arrows, columns, q = [f"{action}:" for action in range(q.shape[1])], 10, q[:100]
    is_learned = q != 0 if has_masks else q.any(-1, keepdim=True)  # a forbidden action's entry stays 0
    best = q.where(is_learned, -torch.inf).max(-1)
    pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    cells = [f"{arrows[action]}{value:.3g}" if value > -torch.inf else "·" for action, value in pairs]
    return "\n".join("".join(f"{cell:>8}" for cell in cells[at : at + columns]) for at in range(0, len(cells), columns))


def train(args: Args) -> Path:
    with Run(args, updates_per_step=0) as run:
        envs = run.make_envs(make_env)
        agent = Agent(envs.observation_space, envs.action_space, args).to(run.device)
        action = agent.act(envs.obs)[0]

        run.start(agent, action=action)
        while run.has_budget(args.num_envs):
            learning_rate = args.learning_rate * (1 - run.step / args.total_timesteps if args.anneal_lr else 1)
            step = envs.step(action)
            next_action = agent.act(step.next_obs)[0]

            # Q(s, a) ← Q(s, a) + α (r + γ V(s′) - Q(s, a)). Nothing follows a true end, but a time limit is none.
            next_value = state_value(agent.values(step.next_obs), next_action, args)
            entry = agent.state_of(step.obs), action
            error = step.reward + args.gamma * next_value * ~step.terminated - agent.q[entry]
            agent.q[entry] += learning_rate * error  # where several envs meet in one entry, one of them counts

            # SARSA must now take the action that it has counted on, unless a new episode has begun.
            is_promised = ~(step.terminated | step.truncated) & (args.target == "sarsa")
            action = torch.where(is_promised, next_action, agent.act(envs.obs)[0])
            run.log({"losses/td_loss": error.square().mean(), "charts/learning_rate": learning_rate})
            run.checkpoint()
        print(drawn_on_grid(agent.q.cpu(), args.env_id, agent.mask_size > 0))
    return run.folder


if __name__ == "__main__":
    main(Args, train)

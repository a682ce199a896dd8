"""AlphaZero with Gumbel search, for games in which two players take turns and see everything.

One network rates the moves and the position. A search looks ahead with it, and so plays better than it does. The agent
plays against itself, and the network learns to rate moves as the search did, and positions by who went on to win.

Paper: Danihelka et al. 2022, https://openreview.net/forum?id=bERaNdoegnO, after https://arxiv.org/abs/1712.01815
Departs from the paper: the network is small and has no batch normalisation, and games begin with a few random moves.

    python cleanrl/alphazero.py --env-id openspiel/tic_tac_toe --run-dir runs/noughts
    python cleanrl/alphazero.py --resume runs/noughts --play first
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
from gymnasium.spaces import Discrete
from safetensors.torch import load_file
from torch import Tensor, nn

from cleanrl.runtime import (
    Adam,
    CommonArgs,
    Count,
    Fixed,
    GameBox,
    GameEnv,
    Metrics,
    Natural,
    Needs,
    NonNegative,
    Position,
    Positive,
    Run,
    Shaping,
    Traits,
    Width,
    gradient_step,
    main,
    make_game,
    match_points,
    observe_positions,
    play_games,
    playout_player,
    require,
    set_learning_rate,
    terminal_player,
    up_to,
)


@dataclass
class Args(CommonArgs):
    env_id: Fixed[str] = "openspiel/tic_tac_toe"
    """openspiel/name, or module:Class for your own game"""
    total_timesteps: Count = 40_000
    """the budget, in moves summed over all games"""
    num_envs: Fixed[Count] = 128
    """games played, and searched, side by side"""
    channels: Shaping[Annotated[int, up_to(1024)]] = 32
    """planes in the network's convolutions"""
    num_blocks: Shaping[Annotated[int, up_to(64)]] = 2
    """residual blocks of two convolutions each"""
    hidden_size: Shaping[Width] = 128
    """width of the layer after them"""
    simulations: Annotated[int, up_to(10_000)] = 32
    """n: positions that the search visits for each move"""
    considered_moves: Annotated[int, up_to(10_000)] = 16
    """m: the most moves among which the search chooses"""
    c_visit: NonNegative = 50.0
    """with the most visits of any move, how far the search's values outweigh the network's logits"""
    c_scale: Positive = 0.1
    """a factor on that weight"""
    opening_moves: Fixed[Annotated[int, up_to(1000, least=0)]] = 4
    """a game begins with up to this many random moves, so that the agent meets many positions"""
    mirror: bool = False
    """also learn from mirrored boards; only for games like Connect Four, whose moves are the board's columns"""
    buffer_size: Fixed[Annotated[int, up_to(10_000_000)]] = 20_000
    """positions kept for replay"""
    batch_size: Annotated[int, up_to(100_000)] = 256
    """positions in one update"""
    learning_starts: Natural = 2_000
    """moves before the first update"""
    updates_per_step: Positive = 1 / 32
    """updates for each move"""
    learning_rate: Positive = 2e-3
    """Adam's step size, which falls linearly to 0 over the budget"""
    match_frequency: Count = 10_000
    """moves between matches against fixed opponents"""
    match_pairs: Annotated[int, up_to(10_000)] = 10
    """openings in a match, each of which is played from both sides"""
    play: Literal["first", "second"] | None = None
    """do not train, but play the run that --resume names in the terminal, with you moving first or second"""

    # What tools such as `cleanrl sweep` need to know. You can skip it: none of it changes what is learned.
    traits = Traits(
        based_on="alphazero",
        algorithm="alphazero",
        needs=lambda args: Needs(width=args.hidden_size, vectors=args.buffer_size),
        check_steps=lambda updates: 2_000 + 32 * updates,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        learning_steps = self.total_timesteps // self.num_envs * self.num_envs - self.learning_starts
        require(
            learning_steps * self.updates_per_step >= 1,
            f"--total-timesteps {self.total_timesteps} leaves no update after --learning-starts "
            f"{self.learning_starts}. Raise the first or lower the second.",
        )


def make_env(args: Args) -> GameEnv:
    return make_game(args, args.opening_moves)


class BoardBlock(nn.Module):
    def __init__(self, channels: int, kernel: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, kernel, padding=kernel // 2) for _ in range(2))

    def forward(self, planes: Tensor) -> Tensor:
        return (planes + self.second(self.first(planes).relu())).relu()


class Agent(nn.Module):
    """An observation is the board's numbers, then the player to move, and then a 1 for each legal move."""

    def __init__(self, observation_space: GameBox, action_space: Discrete, args: Args) -> None:
        super().__init__()
        shape, self.num_moves = observation_space.board_shape, int(action_space.n)
        is_grid = len(shape) in (2, 3)
        self.board_shape = (1, *shape)[-3:] if is_grid else (math.prod(shape), 1, 1)
        (planes, rows, columns), kernel = self.board_shape, 3 if is_grid else 1
        self.trunk = nn.Sequential(
            nn.Conv2d(planes + 1, args.channels, kernel, padding=kernel // 2),
            nn.ReLU(),
            *(BoardBlock(args.channels, kernel) for _ in range(args.num_blocks)),
            nn.Flatten(),
            nn.Linear(args.channels * rows * columns, args.hidden_size),
            nn.ReLU(),
        )
        self.policy, self.value = nn.Linear(args.hidden_size, self.num_moves), nn.Linear(args.hidden_size, 1)

    def parts(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        board, player, legal = obs.split([math.prod(self.board_shape), 1, self.num_moves], -1)
        return board.unflatten(-1, self.board_shape), player, legal

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The moves' logits, (B, moves), and the result that the player to move can expect, (B,)."""
        board, player, _ = self.parts(obs)
        features = self.trunk(torch.cat([board, player[..., None, None].expand_as(board[:, :1])], 1))
        return legal_only(self.policy(features), obs, self.num_moves), self.value(features).squeeze(-1).tanh()

    def act(self, obs: Tensor, state: None = None, greedy: bool = False) -> tuple[Tensor, None]:
        """The network's own choice. A search needs the rules as well as the observation."""
        logits, _ = self(obs)
        return (logits if greedy else add_gumbel_noise(logits).maximum(logits - 100)).argmax(-1), state


def legal_only(scores: Tensor, obs: Tensor, mask_size: int) -> Tensor:
    """Sink the scores of the actions that the mask at the end of `obs` forbids, if it has one."""
    if not mask_size:
        return scores
    # A softmax gives them probability 0, as with -∞, but an entropy meets no 0 · ∞.
    return torch.where(obs[..., -mask_size:] > 0, scores.clamp(min=-1e29), -1e30)


def add_gumbel_noise(logits: Tensor) -> Tensor:
    """The argmax of the result is a sample from softmax(logits)."""
    return logits - (-torch.rand_like(logits).log()).log()


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def completed_values(logits: np.ndarray, value: np.ndarray, visits: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """q of each move, (B, moves): the mean of what its visits found, or v_mix = (v + ΣN · q̄) / (1 + ΣN) without any."""
    q, all_visits = totals / np.maximum(visits, 1), visits.sum(-1)
    visited_prior = softmax(np.where(visits > 0, logits, -1e30))
    mixed = (value + all_visits * (visited_prior * q).sum(-1)) / (1 + all_visits)
    return np.where(visits > 0, q, mixed[:, None])


def improved_logits(logits: np.ndarray, q: np.ndarray, visits: np.ndarray, args: Args) -> np.ndarray:
    """logits + σ(q), whose softmax is the improved policy π′. The longer the search, the more its values count."""
    low, high = q.min(-1, keepdims=True), q.max(-1, keepdims=True)
    weight = args.c_scale * (args.c_visit + visits.max(-1, keepdims=True))
    return logits + weight * (q - low) / np.maximum(high - low, 1e-8)


@functools.cache
def halving_plan(moves: int, simulations: int) -> list[int]:
    """Sequential halving: for each simulation, how many visits the root's move that gets it has had before.

    Each round visits all the survivors equally often. Only the better half then get a further visit, and so survive.
    """
    plan: list[int] = []
    rounds, survivors, visits = max(1, math.ceil(math.log2(moves))), moves, 0
    while len(plan) < simulations:
        for _ in range(max(1, simulations // (rounds * survivors))):
            plan += [visits] * survivors
            visits += 1
        survivors = min(moves, max(2, survivors // 2))
    return plan[:simulations]


Assess = Callable[[Sequence[Position]], tuple[np.ndarray, np.ndarray]]  # the network's logits and values


class Trees:
    """A search tree for each game, in arrays indexed by [node, game, move]. Simulation k adds node k to each."""

    def __init__(self, roots: Sequence[Position], assess: Assess, args: Args) -> None:
        self.assess, self.args = assess, args
        shape = args.simulations + 1, len(roots), roots[0].num_moves
        self.logits, self.visits, self.totals = np.zeros((3, *shape), np.float32)  # totals are for the node's player
        self.value, self.sign = np.zeros((2, *shape[:2]), np.float32)  # the sign is 1 for player 0, and else -1
        self.child = np.zeros(shape, np.int32)  # 0 where there is none yet, or the move ends the game
        self.positions: list[Sequence[Position]] = []
        self.add_nodes(roots)

    def add_nodes(self, positions: Sequence[Position]) -> int:
        node = len(self.positions)
        self.positions.append(positions)
        self.logits[node], self.value[node] = self.assess(positions)
        self.sign[node] = [1 - 2 * position.player() for position in positions]
        return node

    def improved(self, at: int | tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        logits, visits = self.logits[at], self.visits[at]
        q = completed_values(logits, self.value[at], visits, self.totals[at])
        return improved_logits(logits, q, visits, self.args)

    def simulate(self, move: np.ndarray) -> None:
        """Follow each root's `move` down to a new position, and tell every move on the way what that is worth."""
        everyone = games = np.arange(len(move))
        node, last_node, last_move = np.zeros((3, len(move)), np.int64)
        path = []
        while len(games):
            path.append((node, games, move))
            last_node[games], last_move[games] = node, move
            child = self.child[node, games, move]
            node, games = child[child > 0], games[child > 0]
            # Below the root, take the move whose share of the visits lags furthest behind π′.
            visits, policy = self.visits[node, games], softmax(self.improved((node, games)))
            lag = policy - visits / (1 + visits.sum(-1, keepdims=True))
            move = np.where(self.logits[node, games] > -1e30, lag, -np.inf).argmax(-1)

        leaves = [self.positions[last_node[game]][game].after(int(last_move[game])) for game in everyone]
        new = self.add_nodes(leaves)
        is_over = np.array([not leaf.legal_moves() for leaf in leaves])
        result = self.sign[new] * self.value[new]  # for player 0
        result[is_over] = [leaves[game].result() for game in everyone[is_over]]
        self.child[last_node, everyone, last_move] = np.where(is_over, 0, new)
        for node, games, move in path:
            self.visits[node, games, move] += 1
            self.totals[node, games, move] += self.sign[node, games] * result[games]


def search(roots: Sequence[Position], assess: Assess, args: Args, gumbel: np.ndarray | float = 0.0) -> tuple:
    """The move to play in each position, (B,), and the improved policy π′, (B, moves). Only `gumbel` explores."""
    trees = Trees(roots, assess, args)
    visits, is_legal = trees.visits[0], trees.logits[0] > -1e30

    def best_with(required_visits: np.ndarray) -> np.ndarray:
        is_candidate = is_legal & (visits == required_visits[:, None])
        return np.where(is_candidate, gumbel + trees.improved(0), -np.inf).argmax(-1)

    plans = [halving_plan(min(moves, args.considered_moves), args.simulations) for moves in is_legal.sum(-1).tolist()]
    for required_visits in np.transpose(plans):
        trees.simulate(best_with(required_visits))
    return best_with(visits.max(-1)), softmax(trees.improved(0))


def assess_with(network: Callable[[Tensor], tuple[Tensor, Tensor]], device: torch.device | str = "cpu") -> Assess:
    @torch.no_grad()
    def assess(positions: Sequence[Position]) -> tuple[np.ndarray, np.ndarray]:
        logits, value = network(torch.from_numpy(observe_positions(positions)).to(device))
        return logits.numpy(force=True), value.numpy(force=True)

    return assess


def searching_player(assess: Assess, args: Args) -> Callable[[Sequence[Position]], Sequence[int]]:
    return lambda positions: search(positions, assess, args)[0]


def half_mirrored(agent: Agent, obs: Tensor, policy: Tensor) -> tuple[Tensor, Tensor]:
    board, player, legal = agent.parts(obs)
    mirrored = torch.cat([board.flip(-1).flatten(1), player, legal.flip(-1)], -1)
    half = len(obs) // 2
    return torch.cat([mirrored[:half], obs[half:]]), torch.cat([policy[:half].flip(-1), policy[half:]])


def alphazero_loss(logits: Tensor, value: Tensor, policy: Tensor, z: Tensor, is_over: Tensor) -> tuple[Tensor, Metrics]:
    """The cross-entropy from π′, plus ½ (v - z)². z is the result for the player to move, if the game `is_over`."""
    policy_loss = -(policy * logits.log_softmax(-1)).sum(-1).mean()
    value_loss = 0.5 * ((value - z).square() * is_over).mean()
    metrics = {"losses/policy_loss": policy_loss.detach(), "losses/value_loss": value_loss.detach()}
    return policy_loss + value_loss, metrics


def strength(start: Position, assess: Assess, args: Args) -> Metrics:
    """Self-play always wins as much as it loses, so progress shows only against opponents that stay the same."""
    ours = searching_player(assess, args)
    return {
        "charts/points_against_random": match_points(start, ours, playout_player(0, seed=0), args.match_pairs),
        "charts/points_against_playouts": match_points(start, ours, playout_player(20, seed=0), args.match_pairs),
    }


def train(args: Args) -> Path:
    with Run(args, updates_per_step=args.updates_per_step) as run:
        envs = run.make_envs(make_env)
        agent = Agent(envs.observation_space, envs.action_space, args).to(run.device)
        require(not args.mirror or agent.board_shape[-1] == agent.num_moves, "--mirror needs one move for each column.")
        optimizer = Adam(agent.parameters(), lr=args.learning_rate)
        # A ring with a row for each of the latest steps, and a column for each game. A result is player 0's.
        ring = args.buffer_size // args.num_envs, args.num_envs
        least = 2 * envs.call("usual_length")[0] * args.num_envs  # or positions would be gone before their result came
        require(args.buffer_size >= least, f"Games this long need a --buffer-size of {least:,}, or fewer --num-envs.")
        examples = {
            "obs": torch.zeros(*ring, envs.obs.shape[1], device=run.device),
            "policy": torch.zeros(*ring, agent.num_moves, device=run.device),
            "result": torch.zeros(ring, device=run.device),
            "is_over": torch.zeros(ring, dtype=torch.bool, device=run.device),
        }

        @run.compile
        def rate(obs: Tensor) -> tuple[Tensor, Tensor]:
            with torch.no_grad():
                return agent(obs)

        @run.compile
        def update(obs: Tensor, policy: Tensor, result: Tensor, is_over: Tensor) -> Metrics:
            z = result * (1 - 2 * agent.parts(obs)[1].squeeze(-1))
            if args.mirror:
                obs, policy = half_mirrored(agent, obs, policy)
            logits, value = agent(obs)
            loss, metrics = alphazero_loss(logits, value, policy, z, is_over)
            gradient_step(optimizer, loss)
            return metrics

        run.accelerate(agent)  # faster arithmetic for the same layers
        run.start(agent, optimizer=optimizer, examples=examples)
        while run.has_budget(args.num_envs):
            gumbel = np.random.gumbel(size=(args.num_envs, agent.num_moves))
            moves, policy = search(envs.get_attr("position"), assess_with(rate, run.device), args, gumbel)
            row = run.step // args.num_envs % ring[0]
            step = envs.step(torch.from_numpy(moves).to(run.device))

            examples["obs"][row], examples["policy"][row] = step.obs, torch.from_numpy(policy).to(run.device)
            examples["is_over"][row] = False
            # A game that has just ended gives its result to all of its positions.
            examples["result"] = examples["result"].where(examples["is_over"], step.reward)
            examples["is_over"] |= step.terminated

            if run.step > args.learning_starts:
                learning_rate = args.learning_rate * (1 - (run.step - args.num_envs) / args.total_timesteps)
                set_learning_rate(optimizer, learning_rate)
                for _ in run.due(every=1 / args.updates_per_step):
                    rows = torch.randint(min(run.step, math.prod(ring)), (args.batch_size,), device=run.device)
                    metrics = update(*(column.flatten(0, 1)[rows] for column in examples.values()))
                    run.log(metrics | {"charts/learning_rate": learning_rate})
            if run.due(every=args.match_frequency) or not run.has_budget(args.num_envs):
                run.log(strength(envs.get_attr("start")[0], assess_with(agent, run.device), args))
            run.checkpoint()
    return run.folder


def play_a_person(args: Args) -> None:
    folder = vars(args).get("resume")
    require(folder, "--play needs --resume RUN, to say which agent you want to play.")
    game = make_env(args)
    agent = Agent(game.observation_space, game.action_space, args)
    agent.load_state_dict(load_file(Path(str(folder), "model.safetensors")))
    players = [terminal_player, searching_player(assess_with(agent), args)]
    sign = 1 if (args.play == "first") == (game.start.player() == 0) else -1
    (end,) = play_games([game.start], players[::sign])
    print(f"\n{end}\n{('The agent wins.', 'It is a draw.', 'You win.')[int(np.sign(sign * end.result())) + 1]}")


if __name__ == "__main__":
    main(Args, lambda args: play_a_person(args) if args.play else train(args))

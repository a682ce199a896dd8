"""Games for two players who take turns and see everything: OpenSpiel's or a user's own, and opponents to meet."""

import random
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol

import gymnasium as gym
import numpy as np

from cleanrl.runtime.envs.failures import blaming_env_kwargs, needs_extra
from cleanrl.runtime.envs.families.gymnasium import Gymnasium
from cleanrl.runtime.errors import BadInput, did_you_mean, require
from cleanrl.runtime.settings.env_flags import import_env_module
from cleanrl.runtime.settings.flags import CommonArgs

SPIEL_PREFIX = "openspiel/"
MAX_GAME_LENGTH = 10_000
GAME_MEMBERS = ("num_moves", "player", "legal_moves", "after", "result", "observation")


class Position(Protocol):
    """A moment in a game, which never changes. A game is a class whose constructor gives the first position."""

    num_moves: int  # moves are numbered from 0 to this, less one

    def player(self) -> int:
        """Who is to move: 0 or 1."""

    def legal_moves(self) -> Sequence[int]:
        """Empty once the game is over."""

    def after(self, move: int) -> "Position":
        """A new position."""

    def result(self) -> float:
        """Of a finished game, for player 0: 1 for a win, 0 for a draw and -1 for a loss."""

    def observation(self) -> np.ndarray:
        """What the network sees: planes of the board, (planes, rows, columns), or a vector."""


GamePlayer = Callable[[Sequence[Position]], Sequence[int]]  # a move for each position


class SpielPosition:
    def __init__(self, state: Any, num_moves: int, shape: Sequence[int], best_result: float) -> None:
        self.state, self.num_moves, self.shape, self.best_result = state, num_moves, shape, best_result

    def player(self) -> int:
        return max(self.state.current_player(), 0)  # it is negative after the end

    def legal_moves(self) -> Sequence[int]:
        return self.state.legal_actions()

    def after(self, move: int) -> Position:
        return SpielPosition(self.state.child(move), self.num_moves, self.shape, self.best_result)

    def result(self) -> float:
        return self.state.player_return(0) / self.best_result

    def observation(self) -> np.ndarray:
        return np.array(self.state.observation_tensor(self.player()), np.float32).reshape(self.shape)

    def __str__(self) -> str:
        names = (f"{move}: {self.state.action_to_string(move)}" for move in self.legal_moves())
        return f"{self.state}\n{'   '.join(names)}".rstrip()


def spiel_position(name: str, parameters: dict[str, Any]) -> Position:
    with needs_extra("games"):
        import pyspiel

    kinds = {kind.short_name: kind for kind in pyspiel.registered_games()}
    require(name in kinds, f"OpenSpiel has no game named {name}.{did_you_mean(name, kinds)}")
    for key in parameters.keys() - (known := kinds[name].parameter_specification).keys():
        raise BadInput(f"{name} has no parameter {key}.{did_you_mean(key, known)}")
    try:
        game = pyspiel.load_game(name, parameters)
    except pyspiel.SpielError as error:
        raise BadInput(f"OpenSpiel cannot load {name}: {str(error).splitlines()[0]}") from error
    kind, options = game.get_type(), pyspiel.GameType
    needs = {
        "two players": game.num_players() == 2,
        "turns": kind.dynamics == options.Dynamics.SEQUENTIAL,
        "no chance": kind.chance_mode == options.ChanceMode.DETERMINISTIC,
        "nothing hidden": kind.information == options.Information.PERFECT_INFORMATION,
        "one player's gain as the other's loss": kind.utility == options.Utility.ZERO_SUM,
        "an observation for a network": kind.provides_observation_tensor,
    }
    for need, is_met in needs.items():
        require(is_met, f"The search needs a game with {need}, and {name} is not one.")
    shape = game.observation_tensor_shape()
    return SpielPosition(game.new_initial_state(), game.num_distinct_actions(), shape, game.max_utility())


def game_class(env_id: str) -> Any:
    """The user's class that module:Class names, or None if that is no game."""
    module, _, name = env_id.rpartition(":")
    named = getattr(env_id, "factory", None) or (module and getattr(import_env_module(module), name, None))
    is_env = isinstance(named, type) and issubclass(named, gym.Env | gym.vector.VectorEnv)
    return named if hasattr(named, "legal_moves") and not is_env else None


def require_fair_play(position: Position, name: str) -> None:
    """Play one game at random. A search would go wrong in silence if a move changed the position before it."""
    missing = [member for member in GAME_MEMBERS if not hasattr(position, member)]
    require(not missing, f"The game {name} lacks {' and '.join(missing)}.")
    choices, shape = random.Random(0), np.shape(position.observation())
    for _ in range(MAX_GAME_LENGTH):
        seen, moves = np.array(position.observation()), list(position.legal_moves())
        require(seen.shape == shape, f"The observations of {name} have the shapes {shape} and {seen.shape}.")
        require(position.player() in (0, 1), f"player() of {name} must give 0 or 1, also once the game is over.")
        require(all(0 <= move < position.num_moves for move in moves), f"{name} has a move outside its num_moves.")
        if not moves:
            require(-1 <= position.result() <= 1, f"result() of {name} must lie between -1 and 1.")
            return
        before, position = position, position.after(choices.choice(moves))
        is_kept = np.array_equal(before.observation(), seen) and list(before.legal_moves()) == moves
        require(is_kept and position, f"after() of {name} must return a new position, and leave its own as it was.")
    raise BadInput(f"A game of {name} went on beyond the limit of {MAX_GAME_LENGTH:,} moves.")


class GameBox(gym.spaces.Box):
    """A position as one vector: its observation, the player to move, and a 1 for each legal move."""

    def __init__(self, board_shape: tuple[int, ...], mask_size: int) -> None:
        super().__init__(-np.inf, np.inf, (int(np.prod(board_shape)) + 1 + mask_size,), np.float32)
        self.board_shape, self.mask_size = board_shape, mask_size


def observe_positions(positions: Sequence[Position]) -> np.ndarray:
    """One vector of a GameBox for each position."""
    boards = np.array([position.observation() for position in positions], np.float32).reshape(len(positions), -1)
    rest = np.zeros((len(positions), 1 + positions[0].num_moves), np.float32)
    for row, position in zip(rest, positions, strict=True):
        row[0] = position.player()
        for move in position.legal_moves():
            row[1 + move] = 1
    return np.concatenate([boards, rest], 1)


def after_opening(position: Position, moves: int, choices: random.Random) -> Position:
    """After up to so many random moves, short of the game's end."""
    for _ in range(moves):
        if (following := position.after(choices.choice(position.legal_moves()))).legal_moves():
            position = following
    return position


class GameEnv(gym.Env):
    """The agent plays both sides, and the reward is player 0's result. In an evaluation it meets a random player."""

    observation_space: GameBox
    action_space: gym.spaces.Discrete

    def __init__(self, start: Position, opening_moves: int) -> None:
        self.start = self.position = start
        self.opening_moves, self.has_rival = opening_moves, False
        self.observation_space = GameBox(np.shape(start.observation()), start.num_moves)
        self.action_space = gym.spaces.Discrete(start.num_moves)

    def usual_length(self) -> int:
        """The moves of the longest of ten random games."""
        positions, choices, moves = [self.start] * 10, random.Random(0), 0
        while positions := [game.after(choices.choice(legal)) for game in positions if (legal := game.legal_moves())]:
            moves += 1
        return moves

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.choices = random.Random(seed)
        if self.has_rival:
            self.position = after_opening(self.start, self.choices.randint(0, 1), self.choices)
        else:
            self.position = after_opening(self.start, self.choices.randint(0, self.opening_moves), self.choices)
        self.side = self.position.player() if self.has_rival else 0
        return observe_positions([self.position])[0], {}

    def step(self, action: Any) -> Any:
        self.position = self.position.after(int(action))
        while (moves := self.position.legal_moves()) and self.has_rival and self.position.player() != self.side:
            self.position = self.position.after(self.choices.choice(moves))
        reward = 0.0 if moves else self.position.result() * (1 - 2 * self.side)
        return observe_positions([self.position])[0], reward, not moves, False, {}


def make_game(args: CommonArgs, opening_moves: int = 0) -> GameEnv:
    """The game that openspiel/name or module:Class names. Each begins with up to `opening_moves` random moves."""
    require(not vars(args).get("wrappers"), "The search would not see --wrappers. Change the game's class instead.")
    if args.env_id.startswith(SPIEL_PREFIX):
        return GameEnv(spiel_position(args.env_id.removeprefix(SPIEL_PREFIX), args.env_kwargs), opening_moves)
    own = game_class(args.env_id)
    require(own, f"{args.env_id} is no game for two. Name one as openspiel/connect_four, or yours as module:Class.")
    with blaming_env_kwargs(args):
        start = own(**args.env_kwargs)
    if own not in TRIED_GAMES:
        require_fair_play(start, args.env_id)
        TRIED_GAMES.add(own)
    return GameEnv(start, opening_moves)


TRIED_GAMES: set[type] = set()


def playout_player(playouts: int, seed: int) -> GamePlayer:
    """Finishes so many random games after each legal move, and takes the best on average. With 0 it is random."""
    choices = random.Random(seed)

    def result_of(position: Position) -> float:
        while moves := position.legal_moves():
            position = position.after(choices.choice(moves))
        return position.result()

    def choose(position: Position) -> int:
        sign, moves = 1 - 2 * position.player(), list(position.legal_moves())
        choices.shuffle(moves)
        return max(moves, key=lambda move: sign * sum(result_of(position.after(move)) for _ in range(playouts)))

    return lambda positions: list(map(choose, positions))


def terminal_player(positions: Sequence[Position]) -> list[int]:
    """Asks a person for the move."""
    (position,) = positions
    print(f"\n{position}")
    with suppress(EOFError):
        while (typed := input("Your move: ").strip()) not in map(str, position.legal_moves()):
            print(f"Type one of {', '.join(map(str, position.legal_moves()))}.")
        return [int(typed)]
    sys.exit("\nThe game was left unfinished.")


def play_games(positions: Sequence[Position], players: Sequence[GamePlayer]) -> list[Position]:
    """Play all of them to the end, side by side. `players` are player 0 and player 1."""
    games = list(positions)
    while any(game.legal_moves() for game in games):
        for side, player in enumerate(players):
            if turns := [index for index, game in enumerate(games) if game.legal_moves() and game.player() == side]:
                for index, move in zip(turns, player([games[index] for index in turns]), strict=True):
                    games[index] = games[index].after(int(move))
    return games


def match_points(start: Position, ours: GamePlayer, theirs: GamePlayer, pairs: int, opening_moves: int = 2) -> float:
    """Our share of the points, with half for a draw. Each of `pairs` random openings is played from both sides."""
    openings = [after_opening(start, opening_moves, random.Random(seed)) for seed in range(pairs)]
    results = [game.result() for game in play_games(openings, (ours, theirs))]
    results += [-game.result() for game in play_games(openings, (theirs, ours))]
    return float(np.mean(np.sign(results)) + 1) / 2


class Games(Gymnasium):
    is_proven = True  # make_game tries a user's own

    def names(self, env_id: str) -> bool:
        with suppress(Exception):  # what is wrong with a module is told when its env is made
            return env_id.startswith(SPIEL_PREFIX) or bool(game_class(env_id))
        return False

    def owns(self, env: Any) -> bool:
        return isinstance(env.unwrapped, GameEnv)

    def make(self, args: CommonArgs, kinds: Sequence[str]) -> gym.Env:
        raise BadInput(f"{args.env_id} is a game for two, which this script does not take. Use alphazero.py.")

    def for_evaluation(self, env: Any, args: CommonArgs, max_steps: int) -> Any:
        env.unwrapped.has_rival = True
        return super().for_evaluation(env, args, max_steps)

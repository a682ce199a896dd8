"""How well does a run of alphazero.py play? Prints its mistakes in solved positions, and its points against MCTS.

python -m benchmark.checks.games RUN [--simulations N ...]

Tic-tac-toe is solved here, by minimax. Connect Four's solved positions are in benchmark/reference.
"""

import argparse
import csv
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cleanrl import alphazero
from cleanrl.runtime import Position, match_points
from cleanrl.runtime.envs.families.games import GamePlayer
from cleanrl.runtime.settings.flags import with_settings
from cleanrl.tools.loading import load_run

Solved = list[tuple[Position, set[int]]]  # positions, each with the moves that keep its best result
CONNECT_FOUR_POSITIONS = Path(__file__).parent.parent / "reference" / "connect_four_positions.csv"


def solved_by_minimax(start: Position) -> Solved:
    """Every unfinished position that can be reached."""
    values: dict[bytes, float] = {}
    solved: Solved = []

    def value(position: Position) -> float:
        key = position.observation().tobytes() + bytes([position.player()])
        if not position.legal_moves():
            return position.result()
        if key not in values:
            results = {move: value(position.after(move)) for move in position.legal_moves()}
            values[key] = (min if position.player() else max)(results.values())
            solved.append((position, {move for move in results if results[move] == values[key]}))
        return values[key]

    value(start)
    return solved


def solved_in_file(start: Position) -> Solved:
    def after(moves: str) -> Position:
        return functools.reduce(lambda position, move: position.after(int(move)), moves, start)

    with CONNECT_FOUR_POSITIONS.open(encoding="utf-8") as file:
        return [(after(row["moves"]), set(map(int, row["best_moves"]))) for row in csv.DictReader(file)]


def count_mistakes(player: GamePlayer, solved: Solved) -> int:
    moves = player([position for position, _ in solved])
    return sum(move not in best for move, (_, best) in zip(moves, solved, strict=True))


def mcts_player(start: Any, rollouts: int) -> GamePlayer:
    """OpenSpiel's own search, as its examples set it up: one random game from each new position, and a solver."""
    import pyspiel

    evaluator = pyspiel.RandomRolloutEvaluator(n_rollouts=1, seed=0)
    bot = pyspiel.MCTSBot(start.state.get_game(), evaluator, 2.0, rollouts, 1000, True, 0, False)
    return lambda positions: [bot.step(position.state) for position in positions]  # type: ignore[attr-defined]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("--simulations", type=int, nargs="+", default=[128], help="for each move; 0 is no search")
    parser.add_argument("--pairs", type=int, default=100, help="openings, each played from both sides; 0 is no match")
    options = parser.parse_args(argv)
    torch.set_num_threads(1)
    run = load_run(options.run)
    start, assess = run.script.make_env(run.args).start, alphazero.assess_with(run.agent)
    solved = (solved_in_file if run.args.env_id == "openspiel/connect_four" else solved_by_minimax)(start)
    for simulations in options.simulations:
        player = alphazero.searching_player(assess, with_settings(run.args, simulations=simulations))
        player = player if simulations else lambda positions: np.argmax(assess(positions)[0], -1)
        line = f"{simulations} simulations: {count_mistakes(player, solved)} mistakes in {len(solved):,} positions"
        if options.pairs:
            points = match_points(start, player, mcts_player(start, 1000), options.pairs, opening_moves=3)
            line += f", {points:.1%} of the points in {2 * options.pairs} games against MCTS with 1,000 rollouts"
        print(line, flush=True)


if __name__ == "__main__":
    main()

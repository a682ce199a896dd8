"""Games of a user's own, for alphazero.py."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Nim:
    """Take one to three sticks, and win by taking the last. The right move leaves a multiple of four."""

    sticks: int = 10
    turn: int = 0
    num_moves = 3

    def player(self):
        return self.turn

    def legal_moves(self):
        return range(min(3, self.sticks))

    def after(self, move):
        return replace(self, sticks=self.sticks - move - 1, turn=1 - self.turn)

    def result(self):
        return 1 if self.turn else -1

    def observation(self):
        return np.arange(11) == self.sticks

    def __str__(self):
        return "|" * self.sticks


@dataclass(frozen=True)
class Encore(Nim):
    """Whoever takes exactly one stick goes again."""

    winner: int = 0

    def after(self, move):
        return replace(super().after(move), turn=self.turn if move == 0 else 1 - self.turn, winner=self.turn)

    def result(self):
        return 1 - 2 * self.winner


class Careless(Nim):
    def after(self, move):
        vars(self).update(vars(super().after(move)))
        return self

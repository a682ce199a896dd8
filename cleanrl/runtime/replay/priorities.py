"""Raw storage for prioritised replay: a number for each row, and sums that find a row in O(log n)."""

import math
from typing import Any

import torch
from torch import Tensor

# A tensor operation costs about the same for 32 children as for 2, and a million rows then need 4 levels, not 20.
SUM_TREE_CHILDREN = 32


class SumTree:
    """`capacity` priorities, 0 at first and never negative. Every method takes a batch and stays on the device."""

    def __init__(self, capacity: int, device: torch.device | str = "cpu") -> None:
        self.capacity = capacity
        # Leaves first. Row i of a level holds the children of node i of the next, and the last level has one row.
        self.levels: list[Tensor] = []
        nodes = capacity
        while not self.levels or nodes > 1:
            nodes = math.ceil(nodes / SUM_TREE_CHILDREN)
            self.levels.append(torch.zeros(nodes, SUM_TREE_CHILDREN, dtype=torch.float64, device=device))
        self.child_numbers = torch.arange(SUM_TREE_CHILDREN, device=device)

    @property
    def leaves(self) -> Tensor:
        """The priority of every row."""
        return self.levels[0].view(-1)[: self.capacity]

    @property
    def total(self) -> Tensor:
        """The sum of all priorities."""
        return self.levels[-1].sum()

    def __getitem__(self, rows: Tensor) -> Tensor:
        return self.leaves.index_select(0, rows)

    def __setitem__(self, rows: Tensor, priorities: Tensor) -> None:
        """One priority for each row, or one for all. A row that is named twice keeps one of its two values."""
        nodes, values = rows, torch.empty_like(self[rows]).copy_(priorities.detach())  # reading checks the rows
        for level in self.levels:
            parents = nodes // SUM_TREE_CHILDREN
            level[parents, nodes % SUM_TREE_CHILDREN] = values
            # Summed afresh, since adding differences would let rounding errors pile up.
            nodes, values = parents, level.index_select(0, parents).sum(1)

    def find(self, points: Tensor) -> Tensor:
        """Lay the priorities end to end from 0 to `total`, and return the row under each point.

        While any priority is above 0, no row of priority 0 is returned, even for a point at `total` or beyond.
        """
        remaining = points.double()[:, None]
        nodes = torch.zeros_like(points, dtype=torch.int64)
        for level in reversed(self.levels):
            sizes = level.index_select(0, nodes)
            starts = sizes.cumsum(1) - sizes
            child = (self.child_numbers * ((starts <= remaining) & (sizes > 0))).amax(1)  # the last one reached
            remaining = remaining - starts.gather(1, child[:, None])
            nodes = nodes * SUM_TREE_CHILDREN + child
        return nodes

    def clear(self) -> None:
        """Set every priority to 0."""
        for level in self.levels:
            level.zero_()

    def state_dict(self) -> dict[str, Any]:
        """The priorities up to the last that is above 0, so that a nearly empty tree makes a small file."""
        leaves = self.leaves.cpu()
        used = leaves.nonzero()
        return {"priorities": leaves[: int(used[-1]) + 1 if len(used) else 0].clone()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.clear()
        self.leaves[: len(state["priorities"])].copy_(state["priorities"])
        for children, parents in zip(self.levels, self.levels[1:], strict=False):
            parents.view(-1)[: len(children)] = children.sum(1)

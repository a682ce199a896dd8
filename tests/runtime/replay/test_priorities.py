import bisect
import itertools
import random

import pytest
import torch
from torch import tensor

from cleanrl.runtime import SumTree

# Around the sizes at which the tree gains a level.
CAPACITIES = [1, 3, 5, 32, 33, 1024, 1025]


def tree_of(priorities, capacity):
    tree = SumTree(capacity)
    tree[torch.arange(len(priorities))] = tensor(priorities, dtype=torch.float64)
    return tree


def find_in_list(priorities, points):
    ends = list(itertools.accumulate(priorities))
    last = max(row for row, priority in enumerate(priorities) if priority)
    return [min(bisect.bisect_right(ends, point), last) for point in points]


@pytest.mark.parametrize("capacity", CAPACITIES)
def test_agrees_with_a_plain_list(capacity):
    rng = random.Random(capacity)
    tree, plain = SumTree(capacity), [0.0] * capacity
    for _ in range(30):
        rows = [rng.randrange(capacity) for _ in range(rng.randint(1, 60))]
        for row in rows:
            plain[row] = rng.choice([0.0, 0.0, 0.25, 1.0, 7.5, 4096.0])  # these add up without rounding
        tree[tensor(rows)] = tensor([plain[row] for row in rows])

        assert tree[torch.arange(capacity)].tolist() == plain
        assert tree.total == sum(plain)
        if any(plain):
            edges = rng.choices(list(itertools.accumulate(plain)), k=20)
            points = [0.0, sum(plain), *edges, *(rng.uniform(0, sum(plain)) for _ in range(20))]
            assert tree.find(tensor(points, dtype=torch.float64)).tolist() == find_in_list(plain, points)


@pytest.mark.parametrize(
    ("capacity", "priorities", "ends"),
    [(1, [2], [0, 0]), (3, [1, 2], [0, 1]), (3, [1, 2, 3], [0, 2]), (5, [0, 1, 0, 2], [1, 3])],
)
def test_zero_and_the_total_find_the_first_and_last_filled_rows(capacity, priorities, ends):
    tree = tree_of(priorities, capacity)
    assert tree.total == sum(priorities)
    assert tree.find(tensor([0, sum(priorities)])).tolist() == ends


@pytest.mark.parametrize("seed", range(5))
def test_rounding_never_finds_an_empty_row(seed):
    rng = random.Random(seed)
    priorities = [rng.choice([0, 0, 0, 10 ** rng.uniform(-12, 12)]) for _ in range(1500)]
    tree = tree_of(priorities, 2000)
    edges = torch.cat([tensor(priorities, dtype=torch.float64).cumsum(0), tree.total[None]])
    points = torch.cat([edges, edges.nextafter(edges * 2), edges.nextafter(edges / 2)])
    assert (tree[tree.find(points)] > 0).all()


def test_a_huge_priority_leaves_no_trace_once_it_is_replaced():
    tree = tree_of([1.0] * 40, 40)
    tree[tensor([3])] = tensor([1e30])
    tree[tensor([3])] = tensor([1.0])
    assert tree.total == 40


def test_a_row_named_twice_is_counted_once():
    tree = SumTree(100)
    tree[tensor([70, 70, 2])] = tensor([3.0, 5.0, 1.0])
    assert tree.total - 1 == tree[tensor([70])] and tree.total.item() in (4, 6)


def test_one_priority_serves_many_rows():
    tree = SumTree(100)
    tree[tensor([99, 0, 1])] = tensor(2.0)
    assert tree.find(tensor([1.0, 3.0, 5.0])).tolist() == [0, 1, 99]


def test_a_row_beyond_the_capacity_is_refused():
    with pytest.raises(IndexError):
        SumTree(5)[tensor([5])] = tensor(1.0)


def test_a_million_rows_are_four_steps_from_the_root():
    tree = SumTree(1_000_000)
    tree[tensor([0, 500_000, 999_999])] = tensor(1.0)
    assert len(tree.levels) == 4
    assert tree.find(tensor([0.5, 1.5, 2.5])).tolist() == [0, 500_000, 999_999]


@pytest.mark.parametrize("capacity", CAPACITIES)
@pytest.mark.parametrize("filled", [0, 0.7, 1])
def test_a_loaded_tree_is_the_saved_one_bit_for_bit(capacity, filled):
    rng = random.Random(capacity)
    saved, count = SumTree(capacity), round(capacity * filled)
    for rows in torch.arange(count).split(100):
        saved[rows] = tensor([rng.random() for _ in rows], dtype=torch.float64)
    assert len(saved.state_dict()["priorities"]) == count
    torch.save(saved.state_dict(), "tree.pt")

    loaded = tree_of([9.0] * capacity, capacity)
    loaded.load_state_dict(torch.load("tree.pt", weights_only=True))
    torch.testing.assert_close(loaded.levels, saved.levels, rtol=0, atol=0)


def test_clear_forgets_every_row():
    tree = tree_of([1.0] * 100, 100)
    tree.clear()
    tree[tensor([40])] = tensor(2.0)
    assert tree.total == 2
    assert tree.find(tensor([0.0, 2.0])).tolist() == [40, 40]

import copy

import pytest
import torch
from torch import nn

from cleanrl.runtime import Adam, RMSprop, gradient_step, set_learning_rate

ADAM_SETTINGS = [{}, {"betas": (0.5, 0.99), "eps": 1e-2}, {"betas": (0.0, 0.9)}]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))


@pytest.mark.parametrize("max_grad_norm", [None, 0.05, 100])
@pytest.mark.parametrize(
    ("kind", "settings", "can_fuse"),
    [
        *((Adam, settings, can_fuse) for settings in ADAM_SETTINGS for can_fuse in (False, True)),
        (RMSprop, {}, False),
        (RMSprop, {"alpha": 0.9, "eps": 1e-2}, False),
    ],
)
def test_optimizers_and_clipping_match_torch_optim(kind, settings, can_fuse, max_grad_norm):
    ours = network()
    theirs = copy.deepcopy(ours)
    optimizer, reference = (
        kind(ours.parameters(), 0.01, **settings),
        getattr(torch.optim, kind.__name__)(theirs.parameters(), 0.01, **settings),
    )
    optimizer.can_fuse = can_fuse  # if not, Adam runs the loop that is compiled
    for step in range(50):
        x = torch.randn(16, 3)
        for each in (optimizer, reference):
            set_learning_rate(each, 0.01 * (1 - step / 50))
        gradient_step(optimizer, (ours(x) - 1).square().mean(), max_grad_norm)
        reference.zero_grad()
        (theirs(x) - 1).square().mean().backward()
        if max_grad_norm:
            nn.utils.clip_grad_norm_(theirs.parameters(), max_grad_norm)
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert not torch.allclose(ours[0].weight, network()[0].weight)


def test_any_torch_optimizer_works_and_only_its_own_parameters_get_a_gradient():
    trained, unused, bystander = (nn.Parameter(torch.tensor([3.0, 4.0])) for _ in range(3))
    gradient_step(torch.optim.SGD([trained, unused], lr=1), (trained * bystander).sum(), max_grad_norm=1)
    assert trained.tolist() == pytest.approx([2.4, 3.2])
    assert unused.tolist() == [3, 4]
    assert bystander.grad is None

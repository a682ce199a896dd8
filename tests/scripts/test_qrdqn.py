import pytest
import torch

from cleanrl.qrdqn import quantile_regression_loss, quantile_target


def test_the_target_takes_every_quantile_of_the_action_with_the_best_mean():
    next_quantiles = torch.tensor([[[0.0, 4], [9, 6]]] * 2)  # the first action has the highest quantile
    target = quantile_target(torch.tensor([1.0, 2]), torch.tensor([0.5, 0]), next_quantiles)
    assert target.tolist() == [[3, 4], [2, 2]]


def test_the_loss_sums_over_quantiles_and_averages_over_targets():
    loss, _ = quantile_regression_loss(torch.tensor([[0.0, 1]]), torch.tensor([[0.5, 3]]))
    assert loss == pytest.approx((0.25 * (0.125 + 2.5) + 0.25 * 0.125 + 0.75 * 1.5) / 2)


def test_the_loss_is_least_at_the_quantiles_of_the_targets():
    quantiles = torch.tensor([[125.0, 375, 625, 875]], requires_grad=True)
    quantile_regression_loss(quantiles, torch.arange(0.5, 1000)[None])[0].backward()
    assert quantiles.grad.abs().max() < 1e-3

import copy

import pytest
import torch
from torch import nn

from cleanrl.ppo_atari import nature_cnn
from cleanrl.runtime.compute.layers import accelerate, hidden_layers
from cleanrl.sac_continuous_action import relu_network

NETWORKS = {
    "cnn": (lambda: nature_cnn(4, 84, 64), (4, 4, 84, 84)),
    "cnn with an odd screen": (lambda: nature_cnn(4, 45, 64), (4, 4, 45, 45)),
    "padded": (lambda: nn.Sequential(nn.Conv2d(3, 8, 4, 2, padding=1, bias=False), nn.Tanh()), (2, 3, 16, 16)),
    "mlp": (lambda: relu_network(5, 64, 40), (64, 5)),
}


def outputs_and_gradient(network, x):
    outputs = network(x)
    return outputs, torch.cat(
        [grad.flatten() for grad in torch.autograd.grad(outputs.square().mean(), network.parameters())]
    )


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 5e-2)])
@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("is_avx2", [False, True])
def test_faster_layers_compute_the_same_function_from_fp32_weights(is_avx2, name, precision, tolerance, monkeypatch):
    monkeypatch.setattr("cleanrl.runtime.compute.layers.HAS_NARROW_VECTORS", is_avx2)
    torch.manual_seed(0)
    make, shape = NETWORKS[name]
    plain, x = make(), torch.rand(shape)
    fast = copy.deepcopy(plain)
    accelerate(fast, precision)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), rtol=0, atol=0)
    for expected, actual in zip(outputs_and_gradient(plain, x), outputs_and_gradient(fast, x), strict=True):
        assert actual.dtype == torch.float32
        error = (actual - expected).norm() / expected.norm()
        assert error < tolerance
        assert precision == "fp32" or error > 1e-5  # bf16 really was used


@pytest.mark.parametrize("name", ["cnn", "mlp"])
def test_the_stand_in_for_bf16_kernels_rounds_as_they_do(name, monkeypatch):
    torch.manual_seed(0)
    make, shape = NETWORKS[name]
    network, x = make(), torch.rand(shape)
    exact = outputs_and_gradient(network, x)
    accelerate(network, "bf16")
    results = []
    for is_avx2 in (False, True):
        monkeypatch.setattr("cleanrl.runtime.compute.layers.HAS_NARROW_VECTORS", is_avx2)
        results.append(outputs_and_gradient(network, x))
    for unrounded, real, stand_in in zip(exact, *results, strict=True):
        assert (stand_in - real).norm() < 0.3 * (unrounded - real).norm()


def test_bf16_spares_raw_inputs_and_outputs():
    network = relu_network(5, 64, 40)
    assert hidden_layers(network) == [network[2]]
    accelerate(network, "bf16")
    outputs = network(torch.rand(64, 5))
    assert not torch.equal(outputs, outputs.bfloat16().float())

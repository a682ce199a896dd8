"""Each test of `device` runs on the stand-in of tests/recorded_graphs.py, and on real graphs where there is a GPU."""

import gc
import random
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from cleanrl.runtime import Adam, gradient_step
from cleanrl.runtime.compute import speed
from cleanrl.runtime.compute.closed_over import ClosedOver
from cleanrl.runtime.compute.cuda_graphs import CudaGraphs
from cleanrl.runtime.errors import Failure
from cleanrl.tools.scripts import import_script
from tests import recorded_graphs
from tests.support import SCRIPTS_SOME_SLOW, assert_same_run, edited_copy, family_of, train_tiny

SCALE = 1.0


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(CudaGraphs, "warm_up", recorded_graphs.warm_up)
    monkeypatch.setattr(CudaGraphs, "record", recorded_graphs.record)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("stand_in")
    return request.param


@pytest.fixture
def train_with_graphs(stand_in, monkeypatch):
    """Trains on the CPU with stand-in graphs. Returns the folder, and the names of the functions that were captured."""

    def train(script, **settings):
        captured, on_cpu = set(), speed.cpu_settings

        def record(graphs, *arguments):
            captured.add(graphs.source.__name__)
            return recorded_graphs.record(graphs, *arguments)

        with monkeypatch.context() as patch:
            patch.setattr(speed, "cpu_settings", lambda *arguments: on_cpu(*arguments) | {"cuda_graphs": "on"})
            patch.setattr(CudaGraphs, "record", record)
            return train_tiny(script, **settings), captured

    return train


@pytest.mark.parametrize("script", SCRIPTS_SOME_SLOW)
def test_every_script_is_captured_and_learns_exactly_what_it_does_eagerly(script, train_with_graphs, capsys):
    flags = import_script(script).Args.__dataclass_fields__
    settings = {"total_timesteps": 112, "num_steps": 4, "batch_size": 8, "learning_starts": 40, "n_step": 2}
    settings = {name: value for name, value in settings.items() if name in flags}
    settings |= {"env_id": "tests.envs:Catch-v0"} if family_of(script) == "pixel" else {}
    folder, captured = train_with_graphs(script, **settings)
    assert "CUDA graph:" not in capsys.readouterr().err
    assert captured or script == "q_learning"  # a table has no graph
    assert_same_run(folder, train_tiny(script, **settings))


def test_a_fork_that_anneals_a_setting_gets_the_right_result(train_with_graphs, capsys):
    line = "            set_learning_rate(optimizer, learning_rate)\n"
    fork = edited_copy("ppo", "fork.py", (line, f"{line}            args.ent_coef *= 1.5\n"))
    settings = {"num_steps": 2, "total_timesteps": 80, "update_epochs": 3}
    folder, captured = train_with_graphs(fork, **settings)
    assert captured == {"act", "update"}
    assert capsys.readouterr().err.count("update() as a CUDA graph: args.ent_coef keeps changing") == 1
    assert_same_run(folder, train_tiny(fork, **settings))


def test_no_graph_outlives_its_run_or_is_collected_during_a_capture(train_with_graphs, monkeypatch):
    def record(*arguments):
        assert not gc.isenabled()
        replay, outputs = real_record(*arguments)
        recordings.append((weakref.ref(replay.__self__), arguments[0]))
        return replay, outputs

    recordings, real_record = [], recorded_graphs.record
    monkeypatch.setattr(recorded_graphs, "record", record)
    train_with_graphs("ppo")
    assert gc.isenabled()
    gc.collect()
    assert [recording() for recording, _ in recordings] == [None, None]


class Scaling(nn.Module):
    factor = 1.0

    def forward(self, x):
        return x * self.factor * SCALE * self.sign

    @property
    def sign(self):
        return 1 if self.training else -1


@pytest.mark.parametrize(
    "place", ["cell", "tensor", "attribute", "key", "item", "array", "class", "global", "mode", "layer", "hook"]
)
def test_a_changed_python_value_takes_effect_at_the_next_call(place, device, monkeypatch, capsys):
    cell, tensor, settings = 1.0, torch.ones(1, device=device), types.SimpleNamespace(used=1.0, unused=0)
    table, array, network = {"key": 1.0, "items": [1.0]}, np.ones(1), nn.Sequential(nn.LeakyReLU(1.0), Scaling())

    @torch.no_grad()
    def function(x):
        return network(-x) * cell * tensor * settings.used * table["key"] * table["items"][0] * float(array[0])

    graphs, x = CudaGraphs(function, device=device), torch.ones(1, device=device)
    for settings.unused in range(5):
        assert graphs(x).item() == -1
    assert len(graphs.graphs) == 1
    cell, tensor = (2.0 if place == "cell" else cell), (2 * tensor if place == "tensor" else tensor)
    {
        "attribute": lambda: setattr(settings, "used", 2.0),
        "key": lambda: table.update(key=2.0),
        "item": lambda: table["items"].__setitem__(0, 2.0),
        "array": lambda: array.fill(2),
        "class": lambda: monkeypatch.setattr(Scaling, "factor", 2.0),
        "global": lambda: monkeypatch.setitem(globals(), "SCALE", 2.0),
        "mode": network.eval,
        "layer": lambda: setattr(network[0], "negative_slope", 2.0),
        "hook": lambda: network.register_forward_hook(lambda module, inputs, output: 2 * output),
    }.get(place, lambda: None)()
    assert [graphs(x).item() for _ in range(5)] == [1 if place == "mode" else -2] * 5
    assert (len(graphs.graphs), capsys.readouterr().err) == (1, "")


@pytest.mark.parametrize(("kind", "keeps_its_graph"), [(Adam, True), (torch.optim.SGD, False)])
def test_a_scheduler_takes_effect(kind, keeps_its_graph, device):
    weight, one = nn.Parameter(torch.zeros(1, device=device)), torch.ones(1, device=device)
    optimizer = kind([weight], lr=1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5, gamma=0.5)
    update = CudaGraphs(lambda slope: gradient_step(optimizer, (weight * slope).sum()), device=device)
    for _ in range(15):
        update(one)
        scheduler.step()
    assert weight.item() == pytest.approx(-5 * (1 + 0.5 + 0.25), rel=1e-4)
    assert (update.attempts == 1) == keeps_its_graph


def awkward_functions():
    calls = []

    def counts(x):
        calls.append(None)
        return x * len(calls)

    return {
        "waits for the GPU": lambda x: x * x.item(),
        "changes calls": counts,
        "changes an argument": lambda x: x.add_(1) * 2,
        "random numbers on the CPU": lambda x: x * random.random(),
    }


@pytest.mark.parametrize("reason", awkward_functions())
def test_what_a_graph_cannot_repeat_runs_without_one_or_is_an_error(reason, device, capsys):
    def results(function):
        random.seed(0)
        xs = torch.arange(8.0, device=device)[:, None]
        return [function(x).item() for x in xs], xs.tolist()

    assert results(CudaGraphs(awkward_functions()[reason], device=device)) == results(awkward_functions()[reason])
    assert capsys.readouterr().err.count(reason) == 1
    with pytest.raises(Failure, match=f"{reason}.*Use --cuda-graphs auto"):
        results(CudaGraphs(awkward_functions()[reason], must_capture=True, device=device))


def test_a_number_that_is_an_argument_is_never_frozen(device, capsys):
    times, one = CudaGraphs(lambda x, factor: x * factor, device=device), torch.ones(1, device=device)
    factors = [2] * 5 + [3] * 5 + list(range(20))
    assert [times(one, factor).item() for factor in factors] == factors
    assert capsys.readouterr().err.count("keeps changing") == 1


def test_after_a_failed_capture_the_function_and_the_other_graphs_go_on(device, monkeypatch, capsys):
    def spoiled(graphs, args, kwargs):
        if device == "cpu":
            raise RuntimeError("operation not permitted when stream is capturing")
        with monkeypatch.context() as patch:
            patch.setattr(graphs, "function", lambda x: x.item())
            return CudaGraphs.record(graphs, args, kwargs)

    x = torch.zeros(1, device=device)
    sound, failing = (CudaGraphs(lambda x: x + torch.rand_like(x), device=device) for _ in range(2))
    failing.record = types.MethodType(spoiled, failing)
    draws = [function(x).item() for function in (sound, failing, sound, torch.rand_like) for _ in range(6)]
    assert len(set(draws)) == 24
    assert (len(sound.graphs), capsys.readouterr().err.count("It runs without one")) == (1, 1)
    assert device == "cpu" or torch.cuda.current_stream() == torch.cuda.default_stream()


def test_only_what_a_function_reads_is_watched_and_looking_runs_no_code(monkeypatch):
    class Proxy:
        __slots__ = ()

        def __getattr__(self, name):
            raise RuntimeError("not connected")

    settings, proxy = types.SimpleNamespace(SCALE=2.0), Proxy()
    watched = ClosedOver(lambda: (settings.SCALE, proxy), torch.device("cpu"))
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert watched.first_change() is None
    settings.SCALE = 3.0
    assert watched.first_change() == "settings.SCALE"

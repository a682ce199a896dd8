"""Real processes under torchrun, talking over loopback."""

import os
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest
import torch

from cleanrl import ppo_atari
from cleanrl.runtime import BadInput
from tests.support import (
    assert_same_run,
    config_of,
    edited_copy,
    episodes_of,
    run_process,
    scalars_of,
    start_process,
    tiny_flags,
    train_tiny,
    train_with,
    wait_for_step,
    weights_of,
)

SCRIPT = "ppo_atari_multigpu"
LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
# The script as it is, but for saving what each rank saw and computed in its first update, and its last weights.
SPYING = [
    (
        "            gradient_step(optimizer, loss, args.max_grad_norm, combine=mean_over_ranks)\n",
        """            def spy(grads):
                mean = mean_over_ranks(grads)
                if optimizer.steps == 0:
                    torch.save([agent.state_dict(), tuple(minibatch), mean], f"first-{torch.distributed.get_rank()}.pt")
                return mean

            gradient_step(optimizer, loss, args.max_grad_norm, combine=spy)
""",
    ),
    (
        "            run.checkpoint()\n",
        '            torch.save(agent.state_dict(), f"last-{torch.distributed.get_rank()}.pt")\n'
        "            run.checkpoint()\n",
    ),
]


def torchrun(script, *flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return [sys.executable, *launcher, *([script] if Path(script).suffix else ["-m", f"cleanrl.{script}"]), *flags]


def flags(**settings):
    return tiny_flags(SCRIPT, **{"env_id": "tests.envs:Catch-v0", "num_envs": 4, "total_timesteps": 512} | settings)


def succeed(command):
    result = run_process(command, env=LOOPBACK)
    assert result.returncode == 0, result.stderr
    return result


def test_one_process_is_ppo_atari():
    assert_same_run(*(train_tiny(script, env_id="tests.envs:Catch-v0") for script in (SCRIPT, "ppo_atari")))


def test_two_ranks_share_one_run_one_set_of_weights_and_the_gradient_of_the_joined_batch():
    result = succeed(torchrun(edited_copy(SCRIPT, "spy.py", *SPYING), *flags(precision="fp32")))
    (folder,) = Path("runs").iterdir()
    assert (config_of(folder)["steps"], result.stdout.count("Mean return")) == (512, 1)
    assert [step for step, _ in scalars_of(folder)["losses/entropy"]] == [128, 256, 384, 512]
    steps, _, lengths = zip(*episodes_of(folder), strict=True)
    assert list(steps) == sorted(steps)
    assert 512 - 4 * 14 < sum(lengths) <= 512  # the episodes of all four envs, each once
    for rank in (0, 1):
        torch.testing.assert_close(dict(torch.load(f"last-{rank}.pt")), weights_of(folder), rtol=0, atol=0)

    (weights, first_share, gradient), (_, second_share, other_gradient) = (torch.load(f"first-{n}.pt") for n in (0, 1))
    assert not torch.equal(first_share[0], second_share[0])
    joined = ppo_atari.Batch(*map(torch.cat, zip(first_share, second_share, strict=True)))
    args = ppo_atari.Args(env_id="tests.envs:Catch-v0", screen_size=36, hidden_size=32)
    env = ppo_atari.make_env(args)
    agent = ppo_atari.Agent(env.observation_space, env.action_space, args)
    agent.load_state_dict(weights)
    loss, _ = ppo_atari.ppo_loss(*agent.assess(joined.obs, joined.action), joined, args)
    torch.testing.assert_close(gradient, list(torch.autograd.grad(loss, list(agent.parameters()))))
    torch.testing.assert_close(gradient, other_gradient, rtol=0, atol=0)

    with pytest.raises(BadInput, match="started with 2 processes"):
        train_with("spy.py", "--resume", folder, "--total-timesteps", 1024)


@pytest.mark.slow
def test_a_stopped_and_then_killed_run_resumes_to_the_same_end():
    settings = {"total_timesteps": 2560, "checkpoint_frequency": 256}
    succeed(torchrun(SCRIPT, *flags(run_dir="whole", **settings)))
    for step, is_killed in ((200, False), (1100, True)):
        process = start_process(torchrun(SCRIPT, *flags(run_dir="cut", **settings)), env=LOOPBACK)
        wait_for_step(process, "cut", step)
        ranks = [child for child in psutil.Process(process.pid).children() if os.getsid(child.pid) == child.pid]
        assert len(ranks) == 2  # each leads a session, which the server that forks them does not
        ranks[-1].kill() if is_killed else process.send_signal(signal.SIGTERM)
        process.communicate()
        assert process.returncode != 0
        assert not psutil.wait_procs(ranks, timeout=30)[1]
        assert is_killed or config_of("cut")["status"] == "interrupted"
    succeed(torchrun(SCRIPT, "--resume", "cut"))
    assert_same_run("cut", "whole")


@pytest.mark.slow
def test_two_ranks_play_atari_with_the_averaging_inside_the_compiled_update():
    for mode in ("on", "off"):
        succeed(
            torchrun(SCRIPT, *tiny_flags(SCRIPT, compile=mode, run_dir=mode, precision="fp32", total_timesteps=128))
        )
    torch.testing.assert_close(weights_of("on"), weights_of("off"), rtol=1e-3, atol=3e-4)


def test_envs_that_cannot_be_shared_equally_are_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(BadInput, match="--num-envs 3 cannot be shared equally by 2"):
        train_tiny(SCRIPT, num_envs=3)


@pytest.mark.gpu
def test_two_gpus_train_over_nccl():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA GPUs")
    succeed(torchrun(edited_copy(SCRIPT, "spy.py", SPYING[1]), *flags(device="cuda", compile="on")))
    torch.testing.assert_close(*(torch.load(f"last-{rank}.pt", map_location="cpu") for rank in (0, 1)), rtol=0, atol=0)

"""Steps per second, with a script's own defaults. Several processes compile at once, and then each is timed alone."""

import json
from typing import Any

from benchmark.gpu.processes import Child
from benchmark.gpu.proof import Proof, expect_as_asked, speed_choices
from benchmark.gpu.results import expect
from benchmark.gpu.settings import Settings, brief_settings, those_of
from cleanrl.tools.scripts import import_script

SCRIPTS = ["ppo", "ppo_atari", "sac_continuous_action", "dqn", "dqn_atari", "rainbow_atari"]
SECONDS, REHEARSAL_SECONDS = 5.0, 0.5
WARM_UP_ROLLOUTS, WARM_UP_STEPS = 6, 500  # a function's first calls compile it and capture its graph
EARLY_LEARNING = {"learning_starts": 1000, "buffer_size": 100_000, "num_actors": 0}


def timed_settings(script: str, rehearsal: bool) -> tuple[Settings, int]:
    """The settings, and the steps of the warm-up. The budget is the script's, so `auto` chooses as in a real run."""
    defaults = import_script(script).Args
    settings = brief_settings(script, rehearsal) if rehearsal else those_of(script, EARLY_LEARNING)
    settings |= {"total_timesteps": defaults.total_timesteps, "checkpoint_frequency": 10**12}
    if "learning_starts" in settings:
        return settings, settings["learning_starts"] + WARM_UP_STEPS
    return settings, WARM_UP_ROLLOUTS * getattr(defaults(**settings), "batch_size", 1)


def prove(proof: Proof) -> None:
    modes: dict[str, Settings] = proof.modes() | {"auto": {}}
    arms = {f"{script} {mode}": modes[mode] for script in proof.scripts(SCRIPTS) for mode in modes}
    names, speeds = list(arms), dict[str, float]()

    def start(name: str) -> Child:
        script, seconds = name.split()[0], REHEARSAL_SECONDS if proof.rehearsal else SECONDS
        settings, warm_up = timed_settings(script, proof.rehearsal)
        arguments = ["-m", "benchmark.gpu.timed", proof.path(f"{name}.json"), warm_up, seconds, script]
        return proof.start(
            name, arguments, settings | arms[name] | {"device": proof.device, "run_dir": proof.path(name)}
        )

    def measure(name: str, child: Child) -> dict[str, Any]:
        if child.stdin:
            child.stdin.close()  # its turn
        proof.processes.finish(child)
        notes = proof.path(f"{name}.json")
        expect(notes.exists() and notes.read_text(), "Its budget ended before it was timed.")
        measured = json.loads(notes.read_text())
        expect_as_asked(measured["resolved"], arms[name] | {"device": proof.device})
        speeds[name] = speed = measured["steps_per_second"]
        eager = speeds.get(f"{name.split()[0]} eager")
        found = {"steps_per_second": round(speed), "times_eager": eager and round(speed / eager, 2)}
        return found | speed_choices(measured["resolved"])

    for first in range(0, len(names), proof.workers):
        children = {}
        for name in names[first : first + proof.workers]:
            with proof.results.catching(name):
                children[name] = start(name)
        for name, child in children.items():
            proof.processes.wait(child, until=proof.path(f"{name}.json").exists)
        for name, child in children.items():
            with proof.results.catching(name):
                proof.results.add(name, "passed", **measure(name, child))

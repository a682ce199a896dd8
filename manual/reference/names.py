"""The pages of Python names: the runtime that scripts import, and the interface for a user's own programs."""

import importlib
import itertools

from cleanrl import ppo, runtime
from cleanrl.tools.predicting import Predictor
from manual.reference.entries import entry, function_entry
from manual.reference.shown import imported_names, used_members
from manual.reference.source import signature
from manual.reference.text import fenced, paragraphs, prose

RUNTIME = """# The runtime

The runtime does whatever does not decide what is learned, such as reading flags, stepping envs and saving. A script
imports these names from `cleanrl.runtime`. All are [stable](index.md#what-you-may-rely-on), except the members that are
marked *internal*."""
PYTHON = """# The Python interface

These are the names for your own programs and notebooks. All are [stable](index.md#what-you-may-rely-on).

## A script

Import a script as in `from cleanrl import ppo`. Every script defines these four names, shown here as in `ppo.py`.

### `Args`

A dataclass with a field for each of the script's [flags](flags.md), so that `--num-envs 4` is `Args(num_envs=4)`.

### `train`

{train}

Train with these settings, and return the run's folder.

### `make_env`

{make_env}

Build one env with the script's wrappers.

### `Agent`

{agent}

The networks, as a PyTorch module. `act` takes a batch of observations as `make_env` gives them, and returns the actions
and the next `state`, which is a recurrent agent's memory. A `greedy` agent takes its most likely action."""


def runtime_page() -> str:
    homes, used = runtime._homes(), used_members()
    public = [getattr(runtime, name) for name in runtime.__all__]

    def group_of(name: str) -> str:
        return homes[name].split(".")[2]

    parts = [RUNTIME]
    for group, names in itertools.groupby(sorted(runtime.__all__, key=group_of), group_of):
        about = importlib.import_module(f"cleanrl.runtime.{group}").__doc__ or ""
        parts += [f"## {group.capitalize()} {{ #about-{group} }}", prose(about.partition("\n\n")[0])]
        parts += [entry(importlib.import_module(homes[name]), name, public, used) for name in names]
    return paragraphs(*parts)


def python_page() -> str:
    parts = [
        PYTHON.format(
            train=fenced(signature(ppo.train, "train")),
            make_env=fenced(signature(ppo.make_env, "make_env")),
            agent=fenced(f"{signature(ppo.Agent.__init__, 'Agent')}\n{signature(ppo.Agent.act, 'agent.act')}"),
        )
    ]
    names, used = [pair for pair in imported_names() if pair[0] != runtime.__name__], used_members()
    for module, pairs in itertools.groupby(names, lambda pair: pair[0]):
        parts.append(f"## From `{module}`")
        for _, name in pairs:
            parts.append(entry(importlib.import_module(module), name, (), used))
            if name == "load_agent":  # which adds this method, so no import shows it
                parts += ["### `agent.predict`", function_entry(Predictor.__call__, "agent.predict")]
    return paragraphs(*parts)

"""Deciding what `auto` means for a run: once, from its settings and the hardware, and never from a timing."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from cleanrl.runtime.compute.compiling import missing_compiler
from cleanrl.runtime.compute.cores import available_cores
from cleanrl.runtime.compute.device import choose_device, has_bf16
from cleanrl.runtime.compute.layers import hidden_layers
from cleanrl.runtime.errors import notify, require
from cleanrl.runtime.settings.flags import CommonArgs

LARGE_NETWORK = 1_000_000  # parameters; below this a second thread costs more in waiting than it saves
MAX_AUTO_THREADS = 8
WIDE_LAYER = 256 * 256  # weights; below this bf16 costs more in conversions than it saves
# What compiling costs from a cold cache, and what it saves, in seconds on one CPU core.
COMPILE_COST = 60.0
SAVED_PER_UPDATE = 1e-3
SAVED_PER_UPDATE_AND_PARAMETER = 2e-8


def standing_decisions(resolved: dict[str, Any], changed: Collection[str], args: CommonArgs) -> dict[str, Any]:
    """What `auto` once decided holds for the whole run, unless its flag changes or the run moves to another device."""
    redecided = set(changed)
    if redecided & {"device", "cuda"} and str(choose_device(args.device, args.cuda)) != resolved.get("device"):
        redecided |= {"device", "threads", "precision"}
    return {key: value for key, value in resolved.items() if key not in redecided}


def speed_settings(
    args: CommonArgs,
    device: torch.device,
    networks: list[nn.Module],
    updates: float,
    decided: dict[str, Any],
    busy_cores: int = 0,
) -> dict[str, Any]:
    """The threads, precision and compilation to use. What a resumed run has `decided` already stands."""
    parameters = sum(weights.numel() for net in networks for weights in net.parameters() if weights.requires_grad)
    is_large = device.type == "cpu" and parameters >= LARGE_NETWORK
    is_wide = any(layer.weight.numel() >= WIDE_LAYER for net in networks for layer in hidden_layers(net))
    compiling_pays = updates * (SAVED_PER_UPDATE + SAVED_PER_UPDATE_AND_PARAMETER * parameters) > COMPILE_COST
    automatic = {
        "threads": min(max(1, available_cores() - busy_cores), MAX_AUTO_THREADS) if is_large else 1,
        "precision": "bf16" if is_wide and has_bf16(device) else "fp32",
        "compile": "on" if compiling_pays else "off",
    }
    asked = {name: getattr(args, name) for name in automatic if getattr(args, name) not in (None, "auto")}
    settings = automatic | asked | decided

    if settings["compile"] == "on" and (compiler := missing_compiler()):
        problem = f"Compiling needs a C++ compiler, and {compiler} was not found"
        require(args.compile == "auto", f"{problem}. Install it, or use --compile off.")
        notify(f"{problem}. This run is eager.")
        settings["compile"] = "off"
    return settings

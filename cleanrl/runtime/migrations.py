"""Reading what earlier releases stored: each function gives a record the form in which it would be written today."""

from collections.abc import Mapping
from typing import Any


def migrated_config(config: dict[str, Any]) -> dict[str, Any]:
    shipped = config["script"] if config.get("script_is_shipped") else None
    return config | {"based_on": config.get("based_on") or shipped}


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """A flag that was added since gets the value under which the run goes on as it was, if that is not its default."""
    if config.get("clone_for"):  # its script has none of those flags
        return dict(config["settings"])
    is_playground = str(config["settings"].get("env_id")).startswith("playground/")
    as_it_was = {"scale_actions": "off", "convert_units": False, "action_masks": False}
    return as_it_was | {"on_divergence": "terminate" if is_playground else "stop"} | config["settings"]


def migrated_checkpoint(
    saved: dict[str, Any], as_built: dict[str, Any], has_same_settings: bool, best: dict[str, Any] | None
) -> dict[str, Any]:
    """`as_built` is how the script builds its optimisers and schedulers now, and `best` the run's best model."""
    if "as_built" not in saved:  # so if a setting has changed, the new learning rates win
        optimizers = [name for name in as_built if "param_groups" in saved["parts"].get(name, {})]
        then = {name: {"param_groups": saved["parts"][name]["param_groups"]} for name in optimizers}
        saved = saved | {"as_built": as_built if has_same_settings else as_built | then}
    return {"side_work": {"best": best}, "left_out": [], "reached_return": None} | saved


def migrated_optimizer(saved: dict[str, Any], optimizer: Any, averages: tuple[str, str]) -> dict[str, Any]:
    """The earliest runs have one count of steps, and a list of each average for the parameters that were trained."""
    if "state" in saved:
        return saved
    trained = [index for index, param in enumerate(optimizer.params) if param.requires_grad]
    state = {index: {"step": saved["steps"]} if "steps" in saved else {} for index in trained}
    for old, new in zip(("means", "squares"), averages, strict=True):
        for index, average in zip(trained, saved.get(old, ()), strict=old in saved):
            state[index][new] = average
    return optimizer.state_dict() | {"state": state}

"""The flags that a run earns by itself. Those that depend on its group are set in groups.py."""

import ast
import dataclasses
import functools
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from cleanrl.runtime.settings.flags import CommonArgs
from cleanrl.runtime.settings.protocols import fill_in_protocol
from cleanrl.runtime.settings.source import shipped_script
from cleanrl.runtime.settings.specs import read_spec
from cleanrl.tools.metric import EPISODE_TAG
from cleanrl.tools.report.reference import benchmark_folder
from cleanrl.tools.report.runs import CITED, OURS, LoggedRun, value_text


def flag_state(run: LoggedRun, score: str) -> None:
    """Whether the run came to a proper end, and what happened to it on the way."""
    budget = run.settings.get("total_timesteps")
    progress = f"at step {run.steps:,}" + (f" of {budget:,.0f}" if isinstance(budget, int | float) else "")
    if run.status == "failed":
        run.flag("crashed", f"failed {progress}")
    elif run.status == "stopped":
        run.flag("stopped", f"stopped on purpose {progress}")
    elif run.status == "unknown":
        run.flag("unverified", "its log does not say what its budget was or whether it finished")
    elif run.status not in ("finished", CITED):
        run.flag("unfinished", f"{'live or killed' if run.status == 'running' else run.status} {progress}")
    if run.config.get("tuning"):
        run.flag("tuning", "a trial of a search, whose score is biased by selection")
    for change in run.learning_changes:
        run.flag("changed", f"resumed with {change_text(change)}")
    if not run.is_unread:
        flag_score(run, score)


def flag_score(run: LoggedRun, score: str, when: str = "") -> None:
    nothing = "no episode ended" if run.metric.tag == EPISODE_TAG else f"it logs no {run.metric.tag}"
    if run.is_offline and run.metric.tag == EPISODE_TAG:
        nothing = "it was not evaluated on a simulator"
    if score not in run.scores:
        run.flag("no-score", ("no checkpoint came after its first episode" if run.scores else nothing) + when)
    elif run.curve.steps[-1] < run.steps / 2:
        run.flag("stale", f"{nothing} in the second half of the run, so the score is an early one")


def change_text(change: dict[str, Any]) -> str:
    what = "another source" if change["setting"] == "script" else f"{change['setting']}={value_text(change['new'])}"
    return f"{what} from step {change['step']}"


def flag_departures(run: LoggedRun) -> None:
    """How a run of one of our scripts differs from the committed experiment."""
    if run.library != OURS or not shipped_script(run.script):
        return
    if run.config.get("script_is_shipped") is False:
        run.flag("edited", f"its source was not the {run.script}.py that is shipped")
    expected = committed_settings(run.script, run.env, "protocol" in run.resolved)
    differences = [
        f"{name}={value_text(value)} (spec: {value_text(expected[name])})"
        for name, value in run.learning_settings.items()
        if name in expected and value_text(value) != value_text(expected[name])
    ]
    if differences:
        run.flag("off-spec", ", ".join(differences))


@functools.cache
def committed_settings(script: str, env: str, has_protocol: bool) -> dict[str, Any]:
    """What the tuned spec gives. The script is read as text, since a report runs nothing that a run names."""
    spec, path = benchmark_folder("specs") / f"{script}.toml", shipped_script(script)
    if not (path and spec.is_file()):
        return {}
    defaults = {flag.name: flag.default for flag in dataclasses.fields(CommonArgs)}
    classes = [node for node in ast.parse(path.read_bytes()).body if getattr(node, "name", "") == "Args"]
    for line in (line for node in classes for line in ast.walk(node) if isinstance(line, ast.AnnAssign)):
        name = ast.unparse(line.target)
        defaults[name] = dataclasses.MISSING
        with suppress(ValueError):  # a default that is computed
            defaults[name] = ast.literal_eval(line.value or line.target)
    args = SimpleNamespace(**defaults | read_spec(spec, defaults).values_for(env) | {"env_id": env})
    if has_protocol and "protocol" in defaults:
        fill_in_protocol(args)
    return {name: value for name, value in vars(args).items() if value is not dataclasses.MISSING}

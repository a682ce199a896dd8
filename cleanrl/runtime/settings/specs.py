"""Reading a spec: a TOML file of flag values, with top-level defaults and one table per env id."""

import re
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from cleanrl.runtime.errors import BadInput, did_you_mean, require
from cleanrl.runtime.settings.env_flags import registered_id
from cleanrl.runtime.settings.source import shipped_script

MAX_SPEC_BYTES = 1_000_000
SPEC_SETS = {"tuned": "", "paper": "paper", "laptop": "laptop"}  # and their folders in benchmark/specs
COMMAND_LINE_FLAGS = ("spec", "resume", "run_dir", "allow_import", "public")


class Spec(NamedTuple):
    defaults: dict[str, Any]
    envs: dict[str, dict[str, Any]]

    def values_for(self, env_id: str) -> dict[str, Any]:
        return self.defaults | self.table_for(env_id)

    def table_for(self, env_id: str) -> dict[str, Any]:
        return self.envs.get(self.table_name(env_id) or env_id, {})

    def table_name(self, env_id: str) -> str | None:
        """An id without a version gets the table of the version that it stands for."""
        versions = [name for name in self.envs if re.fullmatch(rf"{re.escape(env_id)}-v\d+", name)]
        if env_id in self.envs or not versions:
            return env_id if env_id in self.envs else None
        if (registered := registered_id(env_id)) != env_id:
            return registered if registered in versions else None
        return max(versions, key=lambda name: int(name.rpartition("-v")[2]))


def find_spec(spec: str, based_on: str | None) -> Path:
    """A file, or the name of a set of shipped specs, in which the script gets that of the one it is based on."""
    if spec not in SPEC_SETS or Path(spec).is_file():
        return Path(spec)
    require(based_on, f"""--spec {spec} needs a line such as traits = Traits(based_on="ppo") in the script's Args.""")
    package = Path(str(shipped_script(str(based_on)) or "unknown")).parent
    paths = [root / "benchmark/specs" / SPEC_SETS[spec] / f"{based_on}.toml" for root in (package, package.parent)]
    require(any(map(Path.is_file, paths)), f"No {spec} spec is shipped for {based_on}.py. Give --spec a file.")
    return next(filter(Path.is_file, paths))


def require_table_spelled_alike(spec: Spec, path: Path, env_id: str) -> None:
    for table in spec.envs:
        require(
            re.sub(r"[\W_]", "", table).lower() != re.sub(r"[\W_]", "", env_id).lower(),
            f"{path} has a table [{table}], but the env is {env_id}. Spell both the same way.",
        )


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_SPEC_BYTES + 1)
        require(len(content) <= MAX_SPEC_BYTES, f"{path} is larger than the limit of 1 MB.")
        return tomllib.loads("\n".join(content.decode("utf-8-sig").splitlines()))
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise BadInput(
            f"{path} is not valid TOML: {error}. "
            'Use plain spaces, straight quotes around text and env ids (["ALE/Pong-v5"]), 0.5, and true or false.'
        ) from error


def read_spec(path: Path, flags: Collection[str]) -> Spec:
    """Every table is checked, so a mistake shows at once and not when its env's turn comes."""
    document = read_toml(path)
    tables = {key: value for key, value in document.items() if isinstance(value, dict) and field_name(key) not in flags}
    defaults = {key: value for key, value in document.items() if key not in tables}
    envs = {env_id: known_values(table, flags, f"{path} [{env_id}]") for env_id, table in tables.items()}
    for env_id, values in envs.items():
        require(values.get("env_id", env_id) == env_id, f"{path} [{env_id}] sets another env_id. Remove that line.")
    return Spec(known_values(defaults, flags, str(path)), envs)


def known_values(table: dict[str, Any], flags: Collection[str], where: str) -> dict[str, Any]:
    values = {}
    for key, value in table.items():
        name = field_name(key)
        require(name in flags, f"{where} has the unknown key {key}.{did_you_mean(name, flags)}")
        require(name not in COMMAND_LINE_FLAGS, f"{where} cannot set {key}. Give it on the command line.")
        require(name not in values, f"{where} sets {name} twice. Keep one.")
        values[name] = value
    return values


def field_name(key: str) -> str:
    return key.lstrip("-").replace("-", "_")

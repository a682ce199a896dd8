"""The script that a run comes from, and whether it is one of ours."""

import hashlib
import importlib.util
import sys
from pathlib import Path
from typing import Any, NamedTuple

from cleanrl.runtime.settings.flags import CommonArgs


class Source(NamedTuple):
    """The file that defines a run's `Args`. Code typed into a notebook has none, and is recorded as empty."""

    path: Path
    content: bytes

    @property
    def sha256(self) -> str:
        return source_hash(self.content)


def source_hash(content: bytes) -> str:
    """Line endings do not count, since git changes them between systems."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()


def source_of(args: CommonArgs) -> Source:
    path = Path(getattr(sys.modules.get(type(args).__module__), "__file__", None) or "interactive")
    return Source(path, path.read_bytes() if path.is_file() else b"")


def shipped_script(name: str) -> Path | None:
    """The installed package's script of this name."""
    package = importlib.util.find_spec("cleanrl")
    if not (package and package.origin and name.isidentifier() and not name.startswith("_")):
        return None
    path = Path(package.origin).with_name(f"{name}.py")
    return path if path.is_file() else None


def script_record(source: Source) -> dict[str, Any]:
    shipped = shipped_script(source.path.stem)
    return {
        "script": source.path.stem,
        "script_sha256": source.sha256,
        "script_is_shipped": shipped is not None and source_hash(shipped.read_bytes()) == source.sha256,
    }

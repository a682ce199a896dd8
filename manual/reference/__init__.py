"""The pages of `docs/reference/`, which are made from the source when the site is built."""

import hashlib
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from manual import ROOT, SCRIPTS
from manual.reference.shown import imported_names, used_members

FOLDER = ROOT / "docs/reference"  # git ignores all but its index


def write_all(folder: Path = FOLDER) -> str:
    """Write the pages, unless they are up to date, and return a hash of what they were made from.

    `mkdocs.yml` calls this as it is read. A new process does the work, since `zensical serve` outlives edits to the
    modules that it imported, and so that a build with nothing to write does not wait for PyTorch.
    """
    code = sorted([*SCRIPTS.rglob("*.py"), *Path(__file__).parent.glob("*.py")])
    shown = repr([imported_names(), sorted(used_members())]).encode()
    digest = hashlib.sha256(shown + b"".join(path.name.encode() + path.read_bytes() for path in code)).hexdigest()
    stamp = folder / ".made-from"
    folder.mkdir(exist_ok=True)
    with FileLock(folder / ".lock"):  # tests may build the site side by side
        if not stamp.exists() or stamp.read_text() != digest:
            stamp.unlink(missing_ok=True)
            subprocess.run([sys.executable, "-m", __name__, folder.resolve()], cwd=ROOT, check=True)
            stamp.write_text(digest)
    return digest

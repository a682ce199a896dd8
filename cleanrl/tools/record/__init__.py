"""Write a Minari dataset: from a trained run, a rule, a run's replay, a table of logged steps, or arrays."""

import importlib
from collections.abc import Sequence

from cleanrl.tools.record.options import parse_options

MODULE_FOR_SOURCE = {"run": "runs", "rule": "rules", "replay": "replays", "table": "tables", "arrays": "arrays"}


def main(argv: Sequence[str]) -> None:
    options = parse_options(argv, __doc__)

    from cleanrl.tools.record.writing import require_extra, require_free, write_dataset  # --help goes without these

    require_extra("minari", "h5py")
    require_free(options.out)
    source = importlib.import_module(f"{__name__}.{MODULE_FOR_SOURCE[options.source]}")
    with source.recording(options) as recording:
        summary = write_dataset(recording, options.out)
    print(f"Wrote {options.out}: {summary}")

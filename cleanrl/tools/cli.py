"""The `cleanrl` command. Each subcommand is a module with `main(argv)`, imported only when it is called."""

import importlib
import importlib.metadata
import sys
from collections.abc import Sequence

from cleanrl.runtime.errors import exit_on_failure
from cleanrl.runtime.settings.parsing import escape_what_cannot_be_printed

COMMANDS = {
    "evaluate": "play a run's saved model, and print its score",
    "deploy": "write a run's greedy policy as an .onnx or .pt2 file",
    "record": "write a dataset from a run, a rule, a replay or a table of logged steps",
    "check": "train a script on tiny envs with known answers, and say what is broken",
    "export": "write a script and the runtime that it uses as one file",
    "sweep": "run scripts over envs, seeds and variants",
    "report": "make tables and figures from runs",
    "tune": "search for better settings, and test them on fresh seeds",
    "hub": "push, pull and list runs on the Hugging Face Hub",
}
USAGE = "usage: cleanrl COMMAND [--help], or cleanrl --version\n\n" + "\n".join(
    f"  {name:<10}{text}" for name, text in COMMANDS.items()
)


def main(argv: Sequence[str] | None = None) -> None:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or [""]
    if command in ("-h", "--help"):
        print(USAGE)
        return
    if command == "--version":
        print("onefile-rl", importlib.metadata.version("onefile-rl"))
        return
    if command not in COMMANDS:
        print(f"error: there is no command {command}.\n{USAGE}" if command else USAGE, file=sys.stderr)
        sys.exit(2)

    escape_what_cannot_be_printed()
    with exit_on_failure():
        importlib.import_module(f"cleanrl.tools.{command}").main(arguments)
        print(end="", flush=True)

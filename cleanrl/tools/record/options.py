"""The flags of each source."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from cleanrl.runtime.errors import require
from cleanrl.runtime.settings.flags import FlagKind
from cleanrl.runtime.settings.parsing import convert_value


def parse_options(argv: Sequence[str], description: str) -> Namespace:
    parser = ArgumentParser(prog="cleanrl record", description=description, allow_abbrev=False)
    sources = parser.add_subparsers(dest="source", required=True)
    for name, add_flags, text in (
        ("run", add_run_flags, "play a trained run"),
        ("rule", add_rule_flags, "play a Python function that takes an observation and returns an action"),
        ("replay", add_replay_flags, "put a run's kept replay back into episodes"),
        ("table", add_table_flags, "import rows of an observation, the action taken on it, and the reward after it"),
        ("arrays", add_array_flags, "import NumPy arrays with one row for each step"),
    ):
        source = sources.add_parser(name, help=text, description=text, allow_abbrev=False)
        source.add_argument("--out", metavar="DIR", type=Path, required=True, help="a new folder, such as furnace-v0")
        add_flags(source)
    return parser.parse_args(argv)


def count(word: str) -> int:
    """As in the scripts, it may be written 1e6."""
    number = convert_value(FlagKind(int), word, "A number of episodes, steps or choices")
    require(number >= 1, f"A number of episodes, steps or choices must be at least 1, not {word}.")
    return number


def add_playing_flags(parser: ArgumentParser) -> None:
    amount = parser.add_mutually_exclusive_group(required=True)
    amount.add_argument("--episodes", metavar="N", type=count, help="whole episodes to record")
    amount.add_argument("--steps", metavar="N", type=count, help="steps to record; the last episode may be cut")
    parser.add_argument("--seed", metavar="S", type=int, default=0, help="of the env and the sampling")


def add_run_flags(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, or hf://owner/repository[/path]")
    add_playing_flags(parser)
    parser.add_argument("--greedy", action="store_true", help="take the most likely action, not a sampled one")
    parser.add_argument("--best", action="store_true", help="the model with the best periodic evaluation")
    parser.add_argument("--script", metavar="PATH", help="your own script, if it made the run")
    parser.add_argument("--allow-script-change", action="store_true", help="although your code has changed since")
    parser.add_argument("--allow-import", metavar="MODULE", nargs="+", default=[], help="the env's, if you trust it")


def add_rule_flags(parser: ArgumentParser) -> None:
    parser.add_argument("rule", metavar="MODULE:FUNCTION", help="such as rules:balance, for balance in rules.py")
    parser.add_argument("--env-id", metavar="ID", required=True, help="a Gymnasium id, or module:Name-v0")
    parser.add_argument(
        "--env-kwargs", metavar="KEY=VALUE", nargs="+", action="extend", default=[], help="or one JSON object"
    )
    add_playing_flags(parser)
    parser.add_argument(
        "--noise",
        metavar="X",
        type=float,
        default=0.0,
        help="the deviation of Gaussian noise, as a share of half of each action's range; "
        "for discrete actions, the chance of a random one",
    )


def add_replay_flags(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="the folder of a run that kept its replay")


def add_table_flags(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", type=Path, help="a CSV file in UTF-8, or a .parquet file")
    add_log_flags(parser, "COLUMN", are_required=True)
    parser.add_argument("--decimal-comma", action="store_true", help="one and a half is written 1,5")


def add_array_flags(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", type=Path, help="an .npz file, as numpy.savez writes")
    add_log_flags(parser, "NAME", are_required=False)
    parser.set_defaults(observations=["observations"], actions=["actions"], reward="rewards", decimal_comma=False)
    parser.epilog = (
        "Arrays with these names need no flag: observations, actions, rewards, next_observations, "
        "terminations or terminals, and truncations or timeouts."
    )


def add_log_flags(parser: ArgumentParser, name: str, are_required: bool) -> None:
    add = parser.add_argument
    add("--observations", metavar=name, nargs="+", required=are_required, help="what was seen")
    add("--actions", metavar=name, nargs="+", required=are_required, help="what was then done")
    add("--reward", metavar=name, required=are_required, help="the reward that followed")
    add("--next-observations", metavar=name, nargs="+", help="what was seen next, in the order of --observations")
    add("--action-low", metavar="X", type=float, nargs="+", help="the lower bound of all actions, or of each")
    add("--action-high", metavar="X", type=float, nargs="+", help="the upper bound of all actions, or of each")
    add("--choices", metavar="N", type=count, help="the action is a whole number from 0 to N - 1")
    add("--episode", metavar=name, help="the same for all the rows of an episode")
    add("--terminated", metavar=name, help="true where the task came to a real end, with no reward after it")
    add("--truncated", metavar=name, help="true where an episode was only cut, as by a time limit")
    add("--ends", choices=("terminated", "truncated"), help="how episodes ended, where the data leaves that open")
    add("--time", metavar=name, help="numbers or ISO dates, to check that no row is missing or out of order")
    add("--time-format", metavar="FORM", help='of other dates, such as "%%d/%%m/%%Y %%H:%%M:%%S"')

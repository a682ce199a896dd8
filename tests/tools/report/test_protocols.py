"""A report says so when Atari's games were played under rules that are no preset's."""

from pathlib import Path

import pytest

from cleanrl.ppo_atari import Args
from cleanrl.runtime.settings.protocols import protocol_record
from tests.tools.report.made_up import report, rows_of, write_run


def write_game(name="mine", game="Pong", **flags):
    resolved = {"protocol": protocol_record(Args(**flags))}
    write_run(1, env=f"ALE/{game}-v5", name=name, script="ppo_atari", resolved=resolved)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, ""),
        ({"protocol": "dreamer-v3"}, ""),
        ({"screen_size": 60}, "ale-v5 with screen_size=60"),
        ({"protocol": "dqn-2015", "screen_size": 52, "frame_skip": 5}, "dqn-2015 with screen_size=52, frame_skip=5"),
        ({"protocol": "baselines", "screen_size": 52}, "baselines with screen_size=52"),
    ],
)
def test_the_scores_and_the_published_ones_name_what_departs_from_the_nearest_preset(flags, expected):
    write_game(**flags)
    report()
    assert rows_of("scores")[0]["custom_protocol"] == rows_of("published")[0]["custom_protocol"] == expected
    assert ("Non-standard protocol" in Path("report/report.md").read_text()) == bool(expected)


def test_every_table_of_scores_says_so_since_each_may_be_copied_alone():
    for name in ("mine", "yours"):
        for game in ("Phoenix", "Qbert"):
            write_game(name, game, screen_size=60)
    report("runs", "--baseline", "yours")
    tables = {path.stem: path.read_text().replace("\\", "") for path in Path("report").glob("*.md")}
    assert tables.keys() >= {"scores", "differences", "atari_5", "paper", "aggregate", "improvement", "progress"}
    assert [name for name, text in tables.items() if "ale-v5 with screen_size=60" not in text] == ["audit"]


def test_only_the_rows_with_such_rules_are_marked():
    write_game("usual")
    write_game("small", screen_size=60)
    report()
    marks = {row["group"]: row["custom_protocol"] for row in rows_of("scores")}
    assert marks == {"usual": "", "small": "ale-v5 with screen_size=60"}
    assert "protocol for small on ALE/Pong-v5: ale-v5 with" in Path("report/paper.md").read_text()

"""A report says so when Atari's games were played under rules that are no preset's."""

from pathlib import Path

import pytest

from cleanrl.ppo_atari import Args
from cleanrl.runtime.settings.protocols import protocol_record
from tests.tools.report.made_up import report, rows_of, write_run


def write_pong(name="mine", **flags):
    write_run(
        1, env="ALE/Pong-v5", name=name, script="ppo_atari", resolved={"protocol": protocol_record(Args(**flags))}
    )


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
    write_pong(**flags)
    report()
    assert rows_of("scores")[0]["custom_protocol"] == rows_of("published")[0]["custom_protocol"] == expected
    assert Path("report/report.md").read_text().count("Non-standard protocol") == (2 if expected else 0)


def test_only_the_rows_with_such_rules_are_marked():
    write_pong("usual")
    write_pong("small", screen_size=60)
    report()
    marks = {row["group"]: row["custom_protocol"] for row in rows_of("scores")}
    assert marks == {"usual": "", "small": "ale-v5 with screen_size=60"}

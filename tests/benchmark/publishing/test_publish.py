import json
import re
from pathlib import Path

import numpy as np
import pytest

from benchmark.publishing.__main__ import main
from benchmark.publishing.result_blocks import MAX_FIGURE_BYTES, rebuild_docs
from cleanrl.tools import cli
from cleanrl.tools.report.sources.result_files import read_result
from cleanrl.tools.report.sources.run_folders import read_run_folder
from cleanrl.tools.report.statistics.scores import scores_of
from tests.support import ROOT, doc_blocks, doc_commands
from tests.tools.report.made_up import left_out, rows_of, write_run, write_seeds


def publish(*arguments):
    main([str(argument) for argument in arguments], root=Path.cwd())


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        publish(*arguments)
    assert stop.value.code == 2
    return capsys.readouterr().err


def write_page(*requests, path="docs/page.md"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    blocks = "".join(f"<!-- results {request} -->\n<!-- /results -->\n" for request in requests)
    Path(path).write_text(f"Before.\n{blocks}After.\n")
    return Path(path)


def test_the_docs_agree_with_the_committed_results():
    assert rebuild_docs(ROOT, write=False) == [], "Run python -m benchmark.publishing docs"
    assert all(path.stat().st_size <= MAX_FIGURE_BYTES for path in ROOT.glob("docs/figures/*"))


def test_every_result_set_and_figure_is_used_by_some_page():
    pages = "".join(page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
    shown = {name for sets in re.findall(r"^<!-- results \S+ (\S+)", pages, re.M) for name in sets.split(",")}
    assert {folder.name for folder in ROOT.glob("benchmark/results/*/")} <= shown
    figures = [path.relative_to(ROOT / "docs").as_posix() for path in ROOT.glob("docs/figures/**/*.*")]
    assert figures and [figure for figure in figures if figure not in pages] == []


@pytest.mark.parametrize(
    ("env", "every"), [("CartPole-v1", 37), ("Hopper-v5", 333), ("ALE/Pong-v5", 11), ("Own-v0", 5)]
)
def test_a_small_result_gives_both_scores_to_the_last_bit(env, every):
    returns = np.random.default_rng(0).normal(np.arange(8000), 500)
    folder = write_run(returns, env=env, every=every, settings={"gamma": 0.9, "run_dir": "/home/someone"})
    publish("add", "mine", folder)
    (path,) = Path("benchmark/results/mine").iterdir()
    assert scores_of(read_result(path)) == scores_of(read_run_folder(folder))
    stored = json.loads(path.read_text())
    assert (stored["settings"]["gamma"], stored["git"]["commit"], stored["hardware"]["cpu"]) == (
        0.9,
        "c" * 40,
        "Some CPU",
    )
    assert path.stat().st_size < 10_000 and "someone" not in path.read_text()


def test_the_commands_and_blocks_on_the_page():
    write_seeds([400, 420], name="ppo", script="ppo")
    Path("README.md").write_text("".join(doc_blocks("benchmark/publishing/README.md", "markdown")))
    report, *publishing = doc_commands("benchmark/publishing/README.md")
    for words in publishing:
        assert words[:3] == ["python", "-m", "benchmark.publishing"]
        if words[3] != "replay":  # it needs real runs, and has tests of its own
            publish(*words[3:])
    page = Path("README.md").read_text()
    assert "| CartPole-v1 | ppo | 410.0 [282.9, 537.1] | 410.0 | 10.0 s |" in page
    assert "Steps: 1,000. Updates/step: 0.25. Seed numbers: 1, 2. Precision: fp32. Specs tried: 1." in page
    assert "Hardware: Some CPU, 1 thread. Commit: ccccccc." in page
    assert "(docs/figures/results-mine-CartPole-v1-ppo.png)" in page

    cli.main(report[1:])
    assert [(row["score"], row["seeds"]) for row in rows_of("scores")] == [("410.0", "2")]
    assert [flag for flag, _ in left_out().values()] == ["duplicate"] * 2


def test_the_check_fails_when_a_page_a_figure_or_a_result_changes(capsys):
    write_seeds([400, 420], name="ppo", script="ppo")
    publish("add", "mine", "runs")
    assert "No page shows the set mine" in refusal(capsys, "docs", "--check")
    page = write_page("table mine", "published mine", "curves mine", path="docs/deep/page.md")
    publish("docs")
    text = page.read_text()
    assert text.startswith("Before.\n") and text.endswith("After.\n") and "(../figures/results-mine.png)" in text
    assert text.count("| SLM-Lab | total_reward_ma |") == 1 and "solved" not in text
    publish("docs", "--check")

    page.write_text(text.replace("410.0", "499.0"))
    assert "Out of date: docs/deep/page.md." in refusal(capsys, "docs", "--check")
    assert "499.0" in page.read_text()
    page.write_text(text)
    publish("add", "mine", write_run(401, name="ppo", script="ppo", folder="again"))
    assert "docs/deep/page.md, docs/figures/results-mine.png." in refusal(capsys, "docs", "--check")
    write_page("table mine", path=page)
    publish("docs")
    assert not list(Path("docs/figures").iterdir())


def test_slm_labs_rows_are_judged_by_its_measure_and_within_its_budget(capsys):
    write_seeds([500, 499], name="ppo", script="ppo")
    write_run([0] * 100 + [450] * 100, name="dqn", script="dqn")  # its last 100 episodes would pass
    publish("add", "mine", "runs")
    page = write_page("slm-lab mine", "tally mine")
    publish("docs")
    text = page.read_text()
    assert "| ppo | 499.5 [493.1, 505.9] | 500.0, 499.0 | 1,000 | 498.9 | 400 | solved |" in text
    assert "| dqn | 118.1 | 118.1 | 20,000 | 239.9 | 400 | failed |" in text
    assert "| CartPole-v1 | 8 | 1 | 1 | 0 | reinforce, sarsa, ddqn_per, a2c, sac, crossq |" in text
    assert "| Pendulum-v1 | 4 | 0 | 0 | 0 | a2c, ppo, sac, crossq |" in text

    publish("add", "mine", write_run(500, name="sac", script="sac", every=20_001))
    assert "sac on CartPole-v1 took more than the row's 200,000 steps" in refusal(capsys, "docs")


def test_rows_without_a_result_show_as_not_run_in_every_family():
    for env, script in [
        ("CartPole-v1", "ppo"),
        ("Acrobot-v1", "ppo"),
        ("CartPole-v1", "sarsa"),
        ("CartPole-v1", "sac"),
    ]:
        write_run(100, env=env, name=script, script=script)
    publish("add", "mine", "runs")
    page = write_page("not-run mine")
    publish("docs")
    text = page.read_text()
    assert "| classic.sh | ppo | 3 | Pendulum-v1 |" in text
    assert "| classic.sh | sac | 3 | all but CartPole-v1 |" in text
    assert "| atari.sh | ppo | 57 | all |" in text and "| playground.sh | ppo | 54 | all |" in text
    assert "sarsa" not in text


def test_cleanrl_s_rows_are_judged_by_the_last_episodes_at_no_more_than_its_steps(capsys):
    write_seeds([500, 490], name="ppo", script="ppo")
    write_run(488, name="dqn", script="dqn")
    publish("add", "mine", "runs")
    page = write_page("cleanrl mine")
    publish("docs")
    assert "| ppo | 495.0 [431.5, 558.5] | 500.0, 490.0 | 490.0 | yes |" in page.read_text()
    assert "| dqn | 488.0 | 488.0 | 488.7 | no |" in page.read_text()

    publish("add", "mine", write_run(500, name="c51", script="c51", every=50_001))
    assert "more than CleanRL's 500,000 steps" in refusal(capsys, "docs")


def test_a_seed_that_misses_the_pass_mark_is_counted_though_the_mean_passes():
    publish("add", "mine", *write_seeds([500, 400, 399, 501]))
    page = write_page("passes mine")
    publish("docs")
    assert "| 400 | 3 of 4 | 399.0 | 450.0 |" in page.read_text()


def test_bf16_is_shown_beside_fp32_with_the_difference(capsys):
    write_seeds([10, 12], name="mine-fp32")
    publish("add", "mine", "runs")
    page = write_page("precision mine")
    assert "needs one group in each precision" in refusal(capsys, "docs")
    write_seeds([7, 9], name="mine-bf16", resolved={"precision": "bf16"})
    publish("add", "mine", "runs")
    publish("docs")
    assert "| 11.00 [-1.71, 23.71] | 8.00 [-4.71, 20.71] | -3.000 [-9.085, 3.085] |" in page.read_text()


def test_a_run_that_was_stopped_on_purpose_says_so_with_its_true_steps(capsys):
    options = {"env": "ALE/Pong-v5", "every": 200_000, "settings": {"total_timesteps": 10_000_000}}
    write_run(12, status="interrupted", **options)
    assert "--stopped" in refusal(capsys, "add", "pong", "runs")
    publish("add", "pong", "runs", "--stopped")
    page = write_page("table pong")
    publish("docs")
    assert "| mine (stopped early) | 12.00 | 12.00 |" in page.read_text() and "Steps: 2,000,000." in page.read_text()
    assert "stopped on purpose at step 2,000,000 of 10,000,000" in page.read_text()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"status": "failed"}, "crashed"),
        ({"tuning": True}, "tuning"),
        ({"seed": 1}, "seed of another run"),
        ({"git": {"commit": None, "dirty": None}}, "--commit"),
        ({"format": 9}, "Upgrade"),
    ],
)
def test_one_bad_run_adds_nothing(fields, message, capsys):
    write_run(1)
    write_run(2, **{"seed": 2} | fields)
    assert message in refusal(capsys, "add", "mine", "runs", "--stopped")
    assert not Path("benchmark").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<!-- results table mine -->\nProse.\n<!-- results table mine -->\n<!-- /results -->\n", "must follow"),
        ("<!-- results chart mine -->\n<!-- /results -->\n", "Write table, published or curves"),
        ("<!-- results table other -->\n<!-- /results -->\n", "There is no folder"),
        ("<!-- results table mine env=Pong -->\n<!-- /results -->\n", "No result has env=Pong"),
    ],
)
def test_a_bad_block_is_named_and_its_page_is_left_alone(text, message, capsys):
    publish("add", "mine", write_run(1))
    Path("README.md").write_text(text)
    assert message in refusal(capsys, "docs")
    assert Path("README.md").read_text() == text

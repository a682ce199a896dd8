import os
import re
import signal
import tempfile
from pathlib import Path

import pytest

from cleanrl.runtime import Run
from cleanrl.runtime.run.logs import EventFile
from cleanrl.tools import cli
from cleanrl.tools.check.subject import Subject, Trial
from cleanrl.tools.check.tasks import CutFork, FinalFork, Fork, Lopsided, PaysLeft, Record
from cleanrl.tools.scripts import import_script
from tests.support import RECURRENT_SCRIPTS, SCRIPTS, doc_blocks, edited_copy, family_of, run_cleanrl

REWARD, OBSERVATION, PIXELS, MEMORY = "learning from reward", "using the observation", "seeing pixels", "memory"
CREDIT, BOUNDS, TEAMS = "delayed credit", "respecting action bounds", "telling agents apart"
TIME_LIMIT, TERMINATION = "bootstrapping at a time limit", "not bootstrapping at a termination"
HINDSIGHT, UNITS = "learning in hindsight", "any units"
CORE = {REWARD, OBSERVATION, UNITS, CREDIT, TIME_LIMIT, TERMINATION}
CHECKED = [script for script in SCRIPTS if family_of(script) not in ("game", "table")]
RECURRENT = Path(__file__).with_name("recurrent_a2c.py")


@pytest.fixture
def check(capsys, monkeypatch):
    monkeypatch.setattr(EventFile, "write", lambda *_: None)  # nothing reads these, and episodes here last one step

    def run(script):
        try:
            cli.main(["check", str(script)])
            status = 0
        except SystemExit as error:
            status = error.code
        return status, "".join(capsys.readouterr())

    return run


def marked(output, status):
    return set(re.findall(rf"^{status} +([^:\n]+)", output, flags=re.M))


def in_one_line(output):
    return " ".join(output.split())


@pytest.mark.slow
@pytest.mark.parametrize("script", CHECKED)
def test_every_script_has_every_ability_that_applies(script, check):
    status, output = check(script)
    own = {"pixel": {PIXELS}, "continuous": {BOUNDS}, "discrete": set(), "goal": {BOUNDS, HINDSIGHT}}[family_of(script)]
    own |= {MEMORY} if script in RECURRENT_SCRIPTS else set()
    own |= {BOUNDS} if script in ("bc", "iql", "ppo_lstm", "ppo_multi_input", "ppo_pettingzoo") else set()
    own |= {TEAMS} if script == "ppo_pettingzoo" else set()
    lacking = {UNITS} if PIXELS in own else {CREDIT, TIME_LIMIT, TERMINATION} if script == "bc" else set()
    assert marked(output, "ok") == CORE - lacking | own, output
    assert marked(output, "n/a") == {PIXELS, MEMORY, BOUNDS} - own | lacking
    assert status == 0


PPO_DELTA = "gamma * next_value * ~rollout.terminated - value"
DISCOUNT = "discount = gamma * ~steps.terminated[-1]"
ANY_END = "~(steps.terminated[-1] | steps.truncated[-1])"
BUGS = {
    "team-ends-as-one": ("ppo_pettingzoo", TEAMS, ('envs.info("agent_terminated") |', 'envs.info("acted") &')),
    "ppo-descends": ("ppo", REWARD, ("policy_loss = -torch.min(", "policy_loss = torch.min(")),
    "ppo-never-steps": ("ppo", REWARD, ("gradient_step(optimizer, loss, args.max_grad_norm)", "pass")),
    "sac-descends": ("sac_continuous_action", REWARD, ("log_prob - q.amin(0))", "log_prob + q.amin(0))")),
    "ppo-blind": (
        "ppo",
        OBSERVATION,
        ("self.actor(self.normalize(self.units(obs)))", "self.actor(0 * obs)"),
        ("self.actor(self.normalize(obs))", "self.actor(0 * obs)"),
    ),
    "sac-blind-critics": ("sac_continuous_action", OBSERVATION, ("cat([obs, action]", "cat([0 * obs, action]")),
    "ppo-myopic": ("ppo", CREDIT, ("args.gamma, args.gae_lambda)", "1 - args.gamma, args.gae_lambda)")),
    "dqn-frozen-target": ("dqn", CREDIT, ("move_target(target_network, agent, args.tau)", "pass")),
    "sac-same-obs": ("sac_continuous_action", CREDIT, ("targets(batch.next_obs,", "targets(batch.obs,")),
    "ppo-limit-ends": (
        "ppo",
        TIME_LIMIT,
        (PPO_DELTA, "gamma * next_value * ~(rollout.terminated | rollout.truncated) - value"),
    ),
    "ppo-values-the-reset": ("ppo", TIME_LIMIT, ("rollout.truncated.clone()", "torch.zeros_like(rollout.truncated)")),
    "atari-limit-ends": (
        "ppo_atari",
        TIME_LIMIT,
        (PPO_DELTA, "gamma * next_value * ~(rollout.terminated | rollout.truncated) - value"),
    ),
    "sac-limit-ends": ("sac_continuous_action", TIME_LIMIT, (DISCOUNT, f"discount = gamma * {ANY_END}")),
    "td3-stores-the-reset": (
        "td3_continuous_action",
        TIME_LIMIT,
        ("._replace(action=action)", "._replace(action=action, next_obs=envs.obs)"),
    ),
    "ppo-never-ends": ("ppo", TERMINATION, (PPO_DELTA, "gamma * next_value - value")),
    "continuous-ppo-never-ends": ("ppo_continuous_action", TERMINATION, (PPO_DELTA, "gamma * next_value - value")),
    "dqn-limit-overrules-end": (
        "dqn",
        TERMINATION,
        (DISCOUNT, "discount = gamma * (~steps.terminated[-1] | steps.truncated[-1])"),
    ),
    "dqn-sums-past-the-end": (
        "dqn",
        TERMINATION,
        ("goes_on = ~(steps.terminated[k] | steps.truncated[k])", "goes_on = ~steps.truncated[k]"),
    ),
    "dqn-never-ends": ("dqn", TERMINATION, (DISCOUNT, "discount = gamma * torch.ones_like(reward)")),
    "sac-never-ends": ("sac_continuous_action", TERMINATION, (DISCOUNT, "discount = gamma * torch.ones_like(reward)")),
    "ppo-unclipped": ("ppo_continuous_action", BOUNDS, ("envs.step(clipped)", "envs.step(action)")),
    "ppo-unscaled": ("ppo_continuous_action", BOUNDS, ("torch.addcmul(self.middle, self.radius, action)", "action")),
    "ppo-act-unclipped": (
        "ppo_continuous_action",
        BOUNDS,
        ("self.to_bounds(self.sample(self.units(obs), greedy))", "self.sample(self.units(obs), greedy)"),
    ),
    "sac-symmetric-bounds": (
        "sac_continuous_action",
        BOUNDS,
        ("self.low.lerp(self.high, (action + 1) / 2).clamp(self.low, self.high)", "action * self.high"),
    ),
    "td3-clips-for-scaling": (
        "td3_continuous_action",
        BOUNDS,
        ("self.low.lerp(self.high, (action + 1) / 2).clamp(", "action.clamp("),
    ),
    "sac-stores-scaled-actions": ("sac_continuous_action", BOUNDS, ("._replace(action=action)", "")),
}
SHOWN_IN_THE_MANUAL = "ppo-limit-ends"
NEED_A_TIME_LIMIT = {
    "ppo-values-the-reset",
    "atari-limit-ends",
    "sac-limit-ends",
    "td3-stores-the-reset",
    "dqn-limit-overrules-end",
}


def can_affect(bug, task):
    """In any other task the fork learns, up to rounding, the weights of the shipped script, which is tested above."""
    ability = BUGS[bug][1]
    if ability == BOUNDS:
        return task is Lopsided  # the others have bounds of ±1, and clip to them
    if ability == CREDIT:
        return issubclass(task, Fork)  # the others end after one step
    if ability == TEAMS:
        return task.has_rival
    return task in (CutFork, FinalFork) or bug not in NEED_A_TIME_LIMIT


@pytest.mark.slow
@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_blamed_on_its_own_ability_alone(bug, check, monkeypatch):
    def try_if_affected(subject, task, *arguments):
        return try_task(subject, task, *arguments) if can_affect(bug, task) else faultless

    try_task, faultless = Subject.try_task, Trial(Record(), Record(answers=[True]))
    monkeypatch.setattr(Subject, "try_task", try_if_affected)
    script, ability, *edits = BUGS[bug]
    status, output = check(edited_copy(script, "my_ppo.py" if script == "ppo" else "mine.py", *edits))
    assert marked(output, "BROKEN") == {ability}, output
    assert "It was run with" not in output, "it only crashed"
    assert output.endswith(f"Broken: {ability}.\n")
    assert status == 1
    if bug == SHOWN_IN_THE_MANUAL:
        assert re.sub(r"\d+%", "0%", in_one_line(output)) == in_one_line(doc_blocks("docs/forking.md", "text")[0])


@pytest.mark.slow
def test_a_loss_that_broadcasts_is_caught(check):
    """Each row still learns a little from its own target, so the fault may first show in any ability."""
    status, output = check(edited_copy("dqn", "mine.py", ("(q - target).square()", "(q[:, None] - target).square()")))
    assert (status, "crashed" in output) == (1, False), output


@pytest.mark.slow
def test_integer_division_of_pixels_is_blindness(check):
    fork = edited_copy("ppo_atari", "mine.py")
    fork.write_text(fork.read_text("utf-8").replace("obs / 255", "(obs // 255).float()"), "utf-8")
    status, output = check(fork)
    assert marked(output, "ok") == {REWARD}, output
    assert marked(output, "BROKEN") == {PIXELS, OBSERVATION}
    assert status == 1


@pytest.mark.slow
def test_a_recurrent_script_has_memory_and_its_forgetful_twin_has_none(check):
    status, output = check(RECURRENT)
    others = CORE - {UNITS}  # it converts none
    assert (status, marked(output, "BROKEN"), marked(output, "ok")) == (1, {UNITS}, others | {MEMORY}), output

    Path("twin.py").write_text(RECURRENT.read_text().replace("self.cell(obs, state)", "self.cell(obs)"))
    status, output = check("twin.py")
    assert (status, marked(output, "BROKEN"), marked(output, "ok")) == (1, {UNITS, MEMORY}, others), output


@pytest.mark.slow
def test_pure_monte_carlo_is_not_blamed_for_time_limits(check):
    status, output = check(
        edited_copy("reinforce", "mine.py", ("baseline: Shaping[bool] = True", "baseline: Shaping[bool] = False"))
    )
    assert (status, marked(output, "ok")) == (0, CORE - {TIME_LIMIT}), output
    assert f"{TIME_LIMIT}: with these settings it learns no value to bootstrap from" in output


def test_a_sound_fork_passes_and_leaves_nothing_behind(tmp_path):
    """It also prints, and by default asks for a video and for W&B."""
    (scratch := tmp_path / "scratch").mkdir()
    edited_copy(
        "dqn",
        "my fork (2).py",
        (
            "    def __post_init__(",
            "    track: bool = True\n    capture_video: bool = True\n\n    def __post_init__(",
        ),
        ("    return run.folder", "    print('chatter')\n    return run.folder"),
    )
    result = run_cleanrl("check", "my fork (2).py", env=os.environ | {"TMPDIR": str(scratch)})
    assert (result.returncode, result.stderr) == (0, "")
    assert marked(result.stdout, "ok") == CORE
    assert "chatter" not in result.stdout
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["my fork (2).py", "scratch"]


def test_what_builds_on_a_broken_ability_is_skipped(check):
    status, output = check(edited_copy("dqn", "mine.py", ("q.argmax(-1) if greedy", "q.argmin(-1) if greedy")))
    assert (status, marked(output, "BROKEN"), marked(output, "skipped")) == (1, {REWARD}, CORE - {REWARD})
    assert "the trained agent chose it 0% of the time" in in_one_line(output)
    assert f"{TERMINATION}: it builds on {REWARD}" in output


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            ("log_ratio = log_prob - old.log_prob", "log_ratio = log_prob - old.logp"),
            r"crashed with AttributeError: .*'logp'.* At mine.py, line \d+, in ppo_loss: log_ratio = .* --num-envs 8",
        ),
        (("    value_loss = 0.5 *", "    value_loss = math.nan *"), "The script stopped: .* became non-finite"),
        (("    return run.folder", "    return None"), r"train\(\) must return the run folder"),
        (("    return run.folder", "    raise SystemExit(0)"), "crashed with SystemExit"),
        (("nn.Linear(inputs, hidden)", "nn.Linear(4, hidden)"), "cannot take a first action.* RuntimeError"),
        (("*self.action_shape), state", "*self.action_shape)"), r"Agent.act must return \(action, state\)"),
    ],
)
def test_a_crash_is_explained_without_a_traceback(edit, message, check):
    status, output = check(edited_copy("ppo", "mine.py", edit))
    assert status == 1
    assert re.search(message, in_one_line(output)), output
    assert "Traceback" not in output
    assert "cleanrl-check-" not in output, "it names a folder that is gone"


def test_a_stop_signal_gives_no_verdict_and_leaves_no_folder(check, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    stop = "import signal; signal.raise_signal(signal.SIGTERM); run.checkpoint()"
    status, output = check(edited_copy("ppo", "mine.py", ("run.checkpoint()", stop)))
    assert status == 128 + signal.SIGTERM
    assert "BROKEN" not in output
    assert "--resume" not in output
    assert not list(scratch.iterdir())


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("def train(", "def learn("), "defines no train"),
        (("def train(", "def train(("), "SyntaxError"),
        (('make_gym(args, "discrete", "multi-discrete")', 'gym.make("CartPole-v1")'), "the env that args.env_id names"),
        (("--num-steps 16", "--rollout 16"), "for a check.\nThe script stopped: Unknown flag --rollout"),
        (("class Args(CommonArgs):", "class Args:"), "does not inherit cleanrl.runtime.CommonArgs"),
    ],
)
def test_a_script_that_breaks_the_contract_is_bad_input(edit, message, check):
    status, output = check(edited_copy("ppo", "mine.py", edit))
    assert status == 2
    assert message in output


def with_strange_names(script, names):
    source = edited_copy(script, "mine.py").read_text("utf-8")
    for old, new in names.items():
        source = source.replace(old, new).replace(old.replace("_", "-"), new)
    Path("mine.py").write_text(source, "utf-8")
    return "mine.py"


def test_a_script_whose_flags_no_tool_has_seen_is_shrunk_as_it_declares(check, monkeypatch):
    def note_settings(run, args, *more, **named):
        seen.add((args.girth, args.handful, args.patience, args.foresight, args.hoard == args.total_timesteps))
        start_run(run, args, *more, **named)

    seen, start_run = set(), Run.__init__
    monkeypatch.setattr(Run, "__init__", note_settings)
    names = {"hidden_size": "girth", "batch_size": "handful", "learning_starts": "patience", "buffer_size": "hoard"}
    names |= {"n_step": "foresight", "train_frequency": "tempo", "target_network_frequency": "lag"}
    status, output = check(with_strange_names("dqn", names))
    assert (status, marked(output, "ok")) == (0, CORE), output
    assert seen == {(64, 64, 512, 3, True), (64, 64, 512, 1, True)}


def test_a_script_that_declares_nothing_is_given_lines_that_work(check):
    undeclared = re.sub(r"    traits = .*\n", "", RECURRENT.read_text())
    Path("mine.py").write_text(undeclared)
    status, output = check("mine.py")
    assert status == 2
    lines = re.search(r"^    traits = .*?^    \)\n", output, re.M | re.S)[0]
    Path("mended.py").write_text(undeclared.replace("class Args(CommonArgs):\n", f"class Args(CommonArgs):\n{lines}"))
    assert Subject(import_script("mended.py")).try_task(PaysLeft, updates=24, seed=1).greedy.share_right == 1


def test_a_misspelt_script_is_bad_input(check):
    assert check("pppo") == (2, "error: There is no script pppo. Did you mean ppo?\n")


@pytest.mark.parametrize("script", CHECKED)
def test_the_env_family_is_found_whatever_the_file_is_called(script):
    subject = Subject(import_script(edited_copy(script, "mine.py")))
    assert subject.family == family_of(script)
    assert subject.is_recurrent == (script in RECURRENT_SCRIPTS)
    assert subject.takes_teams == (script == "ppo_pettingzoo")


def test_a_script_that_takes_any_env_is_known_by_what_its_agent_can_do():
    fork = edited_copy("sac_continuous_action", "mine.py", ('make_gym(args, "continuous")', "gym.make(args.env_id)"))
    assert Subject(import_script(fork)).family == "continuous"


def test_one_seed_gives_one_trial():
    subject = Subject(import_script("dqn"))
    first, again, other = (subject.try_task(PaysLeft, updates=8, seed=seed) for seed in (1, 1, 2))
    assert first == again != other

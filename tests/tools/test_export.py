import ast
import importlib.metadata
import json
import os
import re
import shutil
import site
import sys
import tomllib
from pathlib import Path
from unittest.mock import patch

import pytest

from cleanrl.tools import cli
from cleanrl.tools.scripts import find_script
from tests.ray_cluster import needs_ray
from tests.support import (
    OFFLINE,
    ROOT,
    SCRIPTS,
    SHORT,
    assert_same_run,
    doc_commands,
    episodes_of,
    run_cleanrl,
    run_process,
    tiny_flags,
    train_tiny,
)

# Importing torch takes longer than a tiny run, so one process plays `python FILE FLAGS` many times.
RUN_EACH = """
import importlib.util, json, runpy, sys
assert importlib.util.find_spec("cleanrl") is None
for sys.argv in json.loads(sys.argv[1]):
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def export(script, out="exported.py", *flags):
    cli.main(["export", str(script), "--out", str(out), *flags])
    return Path(out).read_text(encoding="utf-8")


def export_text(source):
    Path("mine.py").write_text(source, encoding="utf-8")
    return export("mine.py")


def python_without_this_project(*arguments, cwd):
    """-S skips the .pth file through which an editable install is found."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(site.getsitepackages())}
    result = run_process([sys.executable, "-S", *arguments], cwd=cwd, env=env)
    assert result.returncode == 0, result.stderr


def dependencies_of(source):
    """Read as PEP 723 prescribes."""
    (block,) = re.findall(r"(?m)^# /// script$\s((?:^#(?: .*)?$\s)+)^# ///$", source)
    metadata = tomllib.loads("".join(line[2:] for line in block.splitlines(keepends=True)))
    assert metadata["requires-python"].startswith(">=3.")
    return {re.match(r"[\w-]+", line)[0]: line for line in metadata["dependencies"]}


@pytest.fixture(scope="module")
def standalone(tmp_path_factory):
    """A folder that held only exports and an env, each of which has been run there."""
    folder = tmp_path_factory.mktemp("standalone")
    (folder / "tests").mkdir()
    for name in ("__init__.py", "envs.py"):  # ppo_procgen's tiny run plays one of these envs
        shutil.copy(ROOT / "tests" / name, folder / "tests")
    commands = []
    for name in SCRIPTS:
        export(name, folder / f"{name}.py")
        commands.append([f"{name}.py", *tiny_flags(name, **SHORT), f"--run-dir={name}"])
    python_without_this_project("-c", RUN_EACH, json.dumps(commands), cwd=folder)
    return folder


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_export_trains_alone_and_gives_the_same_run(name, standalone, short_run):
    assert episodes_of(standalone / name) or name in OFFLINE
    assert_same_run(standalone / name, short_run(name))


@pytest.mark.slow
def test_an_export_steps_envs_in_subprocesses(tmp_path):
    export("ppo")
    python_without_this_project("exported.py", *tiny_flags("ppo"), "--subprocess-envs", "--run-dir=own", cwd=tmp_path)
    assert_same_run("own", train_tiny("ppo"))


@needs_ray
@pytest.mark.slow
def test_an_export_starts_actors(tmp_path):
    export("apex_dqn_atari")
    flags = tiny_flags("apex_dqn_atari", num_actors=1)
    python_without_this_project("exported.py", *flags, "--run-dir=own", cwd=tmp_path)
    assert episodes_of("own")


@pytest.mark.slow
def test_an_export_compiles_films_and_resumes(tmp_path):
    export("ppo")
    first = ["exported.py", *tiny_flags("ppo", compile="on"), "--capture-video", "--run-dir=own"]
    second = ["exported.py", "--resume=own", "--total-timesteps=512"]
    python_without_this_project("-c", RUN_EACH, json.dumps([first, second]), cwd=tmp_path)
    assert episodes_of("own")[-1][0] > 256
    assert list(Path("own/videos").glob("*.mp4"))


@pytest.mark.slow
def test_the_commands_in_the_manual(tmp_path):
    (tmp_path / "cleanrl").symlink_to(ROOT / "cleanrl")
    commands = doc_commands("docs/export.md")
    assert {"cp", "python", "cleanrl"} == {command[0] for command in commands}
    for program, *arguments in commands:
        if program == "cp":
            shutil.copy(*arguments)
        elif program == "cleanrl":
            cli.main(arguments)
        else:
            result = run_process([sys.executable, *arguments, *tiny_flags("ppo")])
            assert result.returncode == 0, result.stderr
    original, exported = Path("runs").iterdir()
    assert_same_run(original, exported)


def test_the_script_stands_whole_and_an_edit_takes_effect(tmp_path):
    source, exported = find_script("ppo").read_text(encoding="utf-8"), export("ppo")
    assert ast.get_docstring(ast.parse(exported)) == ast.get_docstring(ast.parse(source))
    assert source.split('"""\n\n', 1)[1] in exported

    # As an editor on Windows saves it, with its trailing spaces trimmed.
    edited = "\r\n".join(line.rstrip() for line in exported.replace("nn.Tanh()", "nn.ReLU()").split("\n")).rstrip()
    Path("exported.py").write_bytes(edited.encode("utf-8-sig"))
    Path("temporary").mkdir()
    with patch.dict(os.environ, TMPDIR=str(tmp_path / "temporary")):
        python_without_this_project("exported.py", *tiny_flags("ppo"), "--run-dir=own", cwd=tmp_path)
    assert not list(Path("temporary").glob("cleanrl*"))
    Path("fork.py").write_text(source.replace("nn.Tanh()", "nn.ReLU()"), encoding="utf-8")
    assert_same_run("own", train_tiny("fork.py"))


@pytest.fixture
def fork_in_several_files(tmp_path):
    """A layer that uses the runtime, a package with an env, and a module that only the command line names."""
    files = {
        "layers.py": "# coding: latin-1\nfrom torch import nn\n\nfrom cleanrl.runtime import require\n\n\n"
        "class Squash(nn.Softsign):\n    def __init__(self):\n        super().__init__()\n"
        "        require(ord('é') == 233, 'misread')\n",
        "worlds/__init__.py": "import gymnasium\n\nfrom .limits import STEPS\n\n"
        "gymnasium.register('Brief-v0', 'gymnasium.envs.classic_control:CartPoleEnv', max_episode_steps=STEPS)\n",
        "worlds/limits.py": "STEPS = 7\n",
        "rewards.py": "import gymnasium\n\n\nclass Twice(gymnasium.RewardWrapper):\n    def reward(self, reward):\n"
        "        return 2 * reward\n",
    }
    for name, text in files.items():
        Path("lab", name).parent.mkdir(parents=True, exist_ok=True)
        Path("lab", name).write_text(text, encoding="latin-1")
    source = find_script("ppo").read_text("utf-8").replace("nn.Tanh()", "Squash()")
    source = source.replace('= "CartPole-v1"', '= "worlds:Brief-v0"')
    source = source.replace("\nimport math\n", "\nimport math\nfrom layers import Squash\nrequire_ = 1\n")
    Path("lab/fork.py").write_text(source, "utf-8")
    return tmp_path / "lab"


@pytest.mark.parametrize("kind", [[], ["--plain"]], ids=["full", "plain"])
def test_a_fork_in_several_files_becomes_one(kind, fork_in_several_files):
    flags = [flag for flag in tiny_flags("ppo", compile="off") if not flag.startswith("--env-")]
    flags += [] if kind else ["--wrappers=rewards:Twice"]
    result = run_process([sys.executable, "fork.py", *flags, "--run-dir=../original"], cwd=fork_in_several_files)
    assert result.returncode == 0, result.stderr
    cli.main(["export", "lab/fork.py", *kind, "--include", "rewards", "--out", "away/alone.py"])
    shutil.rmtree(fork_in_several_files)
    python_without_this_project("alone.py", *flags, "--run-dir=own", cwd="away")
    assert {(score, length) for _, score, length in episodes_of("away/own")} == {(7, 7)}
    assert_same_run("away/own", "original")
    result = run_cleanrl("evaluate", "away/own", "--script=away/alone.py", "--allow-import=worlds", "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["mean"] == 7


def test_an_own_module_may_import_the_script(tmp_path):
    Path("helper.py").write_text("def answer():\n    from mine import ANSWER\n    return ANSWER\n")
    source = "from cleanrl.runtime import require\nimport helper\nANSWER = 1\nrequire(helper.answer() == 1, 'no')\n"
    export_text(source)
    Path("mine.py").unlink()
    python_without_this_project("exported.py", cwd=tmp_path)


def test_the_header_lists_lazy_imports_and_only_the_extras_that_the_script_needs():
    ppo, apex = (dependencies_of(export(name)) for name in ("ppo", "apex_dqn_atari"))
    assert {"torch", "tyro", "wandb", "tensorboard", "imageio-ffmpeg", "huggingface-hub", "ale-py"} <= ppo.keys()
    assert not {"onefile-rl", "optuna", "matplotlib", "ray", "jax", "envpool"} & ppo.keys()
    assert "ray" in apex
    assert {"box2d", "mujoco"} <= set(re.findall(r"\w+", ppo["gymnasium"] + " " + ppo["box2d"]))
    assert ppo["numpy"] == f"numpy=={importlib.metadata.version('numpy')}"
    assert re.fullmatch(r"torch==[\d.]+", ppo["torch"])


def test_a_forks_own_packages_and_header_are_merged(capsys):
    exported = export_text(
        '#!/usr/bin/env python\n# /// script\n# dependencies = ["onefile_rl", "my-env>=2", "scipy<9"]\n# ///\n'
        "from cleanrl.runtime import require\ndef later():\n    import PIL.Image, scipy, not_installed\n"
    )
    assert exported.startswith("#!/usr/bin/env python\n# /// script\n")
    pillow = f"pillow=={importlib.metadata.version('pillow')}"
    assert {"my-env>=2", pillow, "scipy<9"} <= set(dependencies_of(exported).values())
    assert "onefile_rl" not in dependencies_of(exported)
    assert "No installed package provides not_installed" in capsys.readouterr().err


def test_a_file_saved_on_windows_gives_the_same_export():
    source = '"""γ."""\n\nfrom cleanrl.runtime import require\n\nname = "λ"\n'
    Path("windows.py").write_bytes(source.rstrip().replace("\n", "\r\n").encode("utf-8-sig"))
    assert export("windows.py", "a/new/folder.py") == export_text(source)


def refusal(capsys, script, out="exported.py", *flags):
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    with pytest.raises(SystemExit) as stop:
        export(script, out, *flags)
    assert stop.value.code == 2
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("from . import helpers", "line 2: a relative import"),
        ("from cleanrl.ppo import Agent", "cleanrl.ppo.Agent is not in cleanrl.runtime"),
        ('API_KEY = "abc123def456"', "mine.py seems to hold a secret"),
        ("import logins", "logins.py seems to hold a secret"),
        ("def broken(:", "is not valid Python"),
        ("# /// script\n# dependencies = [\n# ///", "header of"),
        ("#" * 1_000_000, "over 1 MB"),
    ],
    ids=lambda text: text[:30],
)
def test_what_cannot_become_one_file_is_refused(line, message, capsys):
    Path("logins.py").write_text('PASSWORD = "abc123def456"')
    Path("mine.py").write_text(f"from cleanrl.runtime import require\n{line}\n")
    assert message in refusal(capsys, "mine.py")


def test_only_an_earlier_export_is_overwritten(capsys):
    first = export_text("from cleanrl.runtime import require\n")
    assert export_text("from cleanrl.runtime import require\nmore = 1\n") != first
    Path("link.py").symlink_to("mine.py")
    Path("thesis.py").write_text("years_of_work = 4\n")
    assert "is the script itself" in refusal(capsys, "mine.py", "mine.py")
    assert "is the script itself" in refusal(capsys, "mine.py", "link.py")
    assert "is not an earlier export" in refusal(capsys, "mine.py", "thesis.py")
    assert "is not a file" in refusal(capsys, "mine.py", ".")
    assert "Cannot write to" in refusal(capsys, "mine.py", "thesis.py/inside.py")
    assert "imports nothing from cleanrl.runtime" in refusal(capsys, "thesis.py", "again.py")
    assert "is an export already" in refusal(capsys, "exported.py", "again.py")
    assert "no such module" in refusal(capsys, "mine.py", "again.py", "--include=missing")
    assert "Did you mean ppo?" in refusal(capsys, "pppo")

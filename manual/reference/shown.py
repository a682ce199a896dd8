"""What the manual shows and the scripts use. Users may rely on that, and on nothing else."""

import json
import re

from manual import ROOT, SCRIPTS

CODE = re.compile(r"^```(\w*)\n(.*?)^```|`([^`\n]+)`", re.M | re.S)
IMPORT = re.compile(r"from (cleanrl\.[\w.]+) import (\([^)]*\)|.*)")
DOTTED = re.compile(r"\b[A-Za-z_]\w*(?:\.\w+)+")
NOT_OURS = {"args", "cleanrl", "gym", "math", "nn", "np", "onnxruntime", "torch"}  # torch.load is not Replay.load


def code_in_the_manual() -> list[str]:
    """The guides' Python blocks and spans of code, and the notebooks' cells."""
    docs, code = ROOT / "docs", []
    for page in sorted({*docs.rglob("*.md")} - {*docs.glob("reference/*.md")}):
        found = CODE.findall(page.read_text(encoding="utf-8"))
        code += [block or span for language, block, span in found if span or language in ("python", "pycon")]
    for notebook in sorted(docs.glob("*.ipynb")):
        code += ["".join(cell["source"]) for cell in json.loads(notebook.read_bytes())["cells"]]
    return code


def imported_names() -> list[tuple[str, str]]:
    """Each (module, name) that the manual imports from one of our modules."""
    imports = IMPORT.findall("\n".join(code_in_the_manual()))
    parts = [(module, part) for module, names in imports for part in names.strip("()").split(",")]
    return sorted({(module, part.split()[0]) for module, part in parts if part.strip()})


def used_members() -> set[str]:
    """The names that follow a dot. Only the name is known, so classes that share a member's name share its mark."""
    scripts = [path.read_text(encoding="utf-8") for path in SCRIPTS.glob("[!_]*.py")]
    chains = [chain.split(".") for chain in DOTTED.findall("\n".join([*scripts, *code_in_the_manual()]))]
    return {name for owner, *names in chains if owner not in NOT_OURS for name in names}

"""The parts of the docs that are made from benchmark/results: what stands between two marks, and its figures.

<!-- results KIND SET[,SET] [env=ID[,ID]] [script=NAME[,NAME]] -->
<!-- /results -->

`speed TABLE` and `speed chart` come from benchmark/speed/measured.jsonl. The tables `bf16`, `compiling` and `budgets`
each have a file of their own beside it, such as measured-bf16.jsonl.
"""

import hashlib
import io
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from benchmark.publishing.method import DIFFERS, EVALUATION_MEAN, LOST_SEEDS, SPECS_TRIED, evaluation_mean, with_method
from benchmark.publishing.replays import read_replays
from benchmark.publishing.sources import sources_table
from benchmark.publishing.tried import read_tried, row_name, seeds_in, spec_digest
from benchmark.publishing.verdicts import (
    cleanrl_table,
    falling_short,
    not_run_table,
    passes_table,
    precision_table,
    slm_lab_table,
    tally_table,
)
from benchmark.speed.processes import read_trials
from benchmark.speed.tables import TABLES, budgets_table, speed_chart
from cleanrl.runtime.errors import BadInput, require
from cleanrl.runtime.files import path_component, write_whole
from cleanrl.tools.report.output.curves import curve_panels
from cleanrl.tools.report.output.facts import with_caption
from cleanrl.tools.report.output.figures import Layout, Panel, figure_bytes, line_figure, styled
from cleanrl.tools.report.output.formats import Column, Table, as_markdown, estimate_text, markdown_text, number_text
from cleanrl.tools.report.output.published import published_table
from cleanrl.tools.report.output.tables import ENV, STEPS, UPDATES, WALL_TIME, costs
from cleanrl.tools.report.runs import LoggedRun
from cleanrl.tools.report.sources.finding import Skipped, read_sources
from cleanrl.tools.report.statistics.audit import flag_state
from cleanrl.tools.report.statistics.estimates import mean_estimate
from cleanrl.tools.report.statistics.groups import Group, form_groups, ordered_labels, partition
from cleanrl.tools.report.statistics.scores import LAST_100, MOVING_AVERAGE, scores_of

FENCE_OR_BLOCK = re.compile(
    r"^```.*?^```|^<!-- results (?P<request>[^\n]*?) -->\n(?P<body>(?:(?!^<!-- results ).)*?^<!-- /results -->)?",
    re.M | re.S,
)
KINDS = "table|published|curves|slm-lab|shortfalls|tally|not-run|cleanrl|passes|precision|sources"
REQUEST = re.compile(rf"({KINDS}) (\S+)((?: (?:env|script)=\S+)*)")
FIGURE_PREFIX = "results-"
MAX_FIGURE_BYTES = 150_000


class Rebuild:
    def __init__(self, root: Path) -> None:
        self.results, self.figure_folder = root / "benchmark" / "results", root / "docs" / "figures"
        self.speed_file = root / "benchmark" / "speed" / "measured.jsonl"
        self.figures: dict[Path, tuple[str, Callable[[], bytes]]] = {}  # a digest of the data, and how to draw it
        self.shown_sets: set[str] = set()

    def page_text(self, page: Path) -> str:
        def replace(match: re.Match[str]) -> str:
            if (request := match["request"]) is None:
                return match[0]  # an example in a code block
            try:
                require(match["body"], "The line <!-- /results --> must follow it.")
                return f"<!-- results {request} -->\n\n{self.block_text(request, page)}\n\n<!-- /results -->"
            except BadInput as error:
                raise BadInput(f"{page.name}, block `{request}`: {error}") from error

        return FENCE_OR_BLOCK.sub(replace, page.read_text(encoding="utf-8"))

    def block_text(self, request: str, page: Path) -> str:
        if request.startswith("speed "):
            return self.speed_text(request.removeprefix("speed "), page)
        if not (parsed := REQUEST.fullmatch(request)):
            raise BadInput(
                "Write table, published or curves, or slm-lab, shortfalls, tally, not-run, cleanrl, passes, precision "
                "or sources. Then a set, then env=ID or script=NAME if you wish."
            )
        kind, sets = parsed[1], parsed[2].split(",")
        wanted = {key: names.split(",") for key, _, names in (word.partition("=") for word in parsed[3].split())}
        self.shown_sets.update(sets)
        groups = load_groups([self.results / name for name in sets], wanted)
        tried = [row for row in read_tried(self.results) if row.partition("/")[0] in sets]
        if kind == "not-run":
            return as_markdown(not_run_table(groups, tried)).rstrip()
        if kind == "shortfalls" and not (groups := falling_short(groups)):
            return "No row falls short."
        if kind != "curves":
            table = tally_table(groups, tried) if kind == "tally" else SCORE_TABLES[kind](groups)
            caption = f"{markdown_text(table.caption)} {provenance(groups)}".lstrip()
            return f"{as_markdown(table)}\n{caption}"
        name = path_component("-".join([*sets, *(name for names in wanted.values() for name in names)]))
        panels = curve_panels(groups, "steps")
        draw = partial(small_png, panels, ordered_labels(groups))
        return f"![Learning curves]({self.figure_link(name, data_digest(panels), draw, page)})"

    def speed_text(self, name: str, page: Path) -> str:
        apart = {"bf16": TABLES["steady"][1], "compiling": TABLES["compiling"][1], "budgets": budgets_table}
        names = ["chart", *TABLES | apart]
        require(name in names, f"After speed, write one of: {' '.join(names)}")
        if name in apart:
            return apart[name](read_trials(self.speed_file.with_stem(f"measured-{name}")))
        trials = read_trials(self.speed_file)
        if name != "chart":
            return TABLES[name][1](trials)
        digest = hashlib.sha256(str(trials).encode()).hexdigest()
        draw = partial(png_with_digest, digest, partial(speed_chart, trials))
        return f"![Speed beside the peers]({self.figure_link('speed', digest, draw, page)})"

    def figure_link(self, name: str, digest: str, draw: Callable[[], bytes], page: Path) -> str:
        path = self.figure_folder / f"{FIGURE_PREFIX}{name}.png"
        self.figures[path] = digest, draw
        return Path(os.path.relpath(path, page.parent)).as_posix()


def stored_row(result: LoggedRun) -> str:
    return row_name(Path(result.name).parent.name, result)


def load_groups(folders: Sequence[Path], wanted: dict[str, list[str]]) -> list[Group]:
    runs, tried, replays = [], read_tried(folders[0].parent), read_replays(folders[0].parent)
    for run in read_sources([str(folder) for folder in folders]):
        if isinstance(run, Skipped):
            raise BadInput(f"{run.name}: {run.reason}")
        if all(getattr(run, key) in names for key, names in wanted.items()):
            run.scores = scores_of(run)
            flag_state(run, LAST_100)
            runs.append(run)
    for row in partition(runs, stored_row):
        specs = tried.get(stored_row(row[0]), {})
        lost = seeds_in(specs.get(spec_digest(row[0]), "")) - {run.seed for run in row}
        for run in row:
            run.config |= {SPECS_TRIED.key: len(specs) or 1, LOST_SEEDS: lost}
            run.config[DIFFERS.key] = run.id in replays and not replays[run.id]["matches"]
    for key, names in wanted.items():
        for name in names:
            require(any(getattr(run, key) == name for run in runs), f"No result has {key}={name}.")
    groups = form_groups(runs)
    for run in set(runs) - {run for group in groups for run in group.runs}:
        raise BadInput(f"{run.name} cannot be counted: {run.flags[-1].detail}.")
    for group in groups:
        if group.runs[0].status == "stopped":
            group.label = f"{group.label.replace(' (stopped=True)', '')} (stopped early)"
    return groups


def results_table(groups: Sequence[Group]) -> Table:
    rows, notes = [], []
    for group in groups:
        has_average = all(MOVING_AVERAGE in run.scores for run in group.runs)
        average = float(group.scores(MOVING_AVERAGE).mean()) if has_average else None
        scores = mean_estimate(group.scores(LAST_100)), average, evaluation_mean(group)
        rows.append((group.env, group.label, *scores, *costs(group)[1:]))
        if details := [flag.detail for run in group.runs for flag in run.flags if flag.kind != "mixed"]:
            notes.append(f"{group.runs[0].exp_name} on {group.env}: {'; '.join(dict.fromkeys(details))}.")
    has_averages = any(row[3] is not None for row in rows)
    is_offline = all(run.is_offline for group in groups for run in group.runs)  # their score is their evaluation
    heading = "Evaluation [95%]" if is_offline else "Last 100 episodes [95%]"
    columns = [ENV, Column("group", "Script"), Column(LAST_100, heading, estimate_text)]
    columns += [Column(MOVING_AVERAGE, MOVING_AVERAGE if has_averages else None, number_text)]
    columns += [EVALUATION_MEAN._replace(heading=None) if is_offline else EVALUATION_MEAN]
    table = Table("results", "", "", [*columns, STEPS, UPDATES, WALL_TIME], rows)
    return with_caption(with_method(table, [[group] for group in groups]), *notes)


def comparison_table(groups: Sequence[Group]) -> Table:
    """Only the rows that were run. There is no status, since the two sides' measures and budgets may differ."""
    table = published_table(groups, LAST_100)
    keys = [column.key for column in table.columns]
    hidden = ("algorithm", "seeds", "target", "status", "flags", "custom_protocol")
    columns = [column._replace(heading=None) if column.key in hidden else column for column in table.columns]
    rows = [row for row in table.rows if row[keys.index("group")] and row[keys.index("source")]]
    require(rows, "None of these results has a published score.")
    named = {(group.env, group.label): group for group in groups}
    behind = [[named[row[keys.index("env")], row[keys.index("group")]]] for row in rows]
    return with_method(Table(table.name, "", "", columns, rows), behind)


SCORE_TABLES = {
    "table": results_table,
    "published": comparison_table,
    "slm-lab": slm_lab_table,
    "shortfalls": slm_lab_table,
    "cleanrl": cleanrl_table,
    "passes": passes_table,
    "precision": precision_table,
    "sources": sources_table,
}


def machine_of(run: LoggedRun) -> str:
    hardware, threads = run.config["hardware"], run.resolved.get("threads", 1)
    if str(run.resolved.get("device")).startswith("cuda"):
        return f"{hardware['gpu']} with {hardware['cpu']}"
    return f"{hardware['cpu']}, {threads} thread{'s' * (threads != 1)}"


def provenance(groups: Sequence[Group]) -> str:
    runs = [run for group in groups for run in group.runs]
    gits = [run.config["git"] for run in runs]
    commits = sorted({git["commit"][:7] + " with uncommitted changes" * bool(git["dirty"]) for git in gits})
    return markdown_text(f"Hardware: {'; '.join(sorted(set(map(machine_of, runs))))}. Commit: {', '.join(commits)}.")


def data_digest(panels: Sequence[Panel]) -> str:
    """Pixels differ between Matplotlib's releases, so a figure is checked by a digest of what it plots."""
    words = []
    for title, lines, _ in panels:
        for label, x, y, band, _ in lines:
            numbers = [*x, *y, *([] if band is None else band.ravel())]
            words += [title, label, *(f"{number:.9g}" for number in numbers)]
    return hashlib.sha256("\n".join(words).encode()).hexdigest()


def stored_digest(path: Path) -> str | None:
    try:
        with Image.open(path) as image:
            return image.info.get("data-sha256")
    except OSError:
        return None


def small_png(panels: Sequence[Panel], labels: Sequence[str]) -> bytes:
    layout = Layout(6.0, 3.4) if len(panels) == 1 else Layout(3.4, 2.6)
    return png_with_digest(data_digest(panels), partial(line_figure, panels, labels, "Steps", "Return", layout))


def png_with_digest(digest: str, draw: Callable[[], Figure]) -> bytes:
    """With a palette, and at a lower resolution if need be, since every version stays in git for ever."""
    notes = PngInfo()
    notes.add_text("data-sha256", digest)
    with styled():
        figure = draw()
        for dpi in (130, 100, 70):
            output = io.BytesIO()
            image = Image.open(io.BytesIO(figure_bytes(figure, "png", dpi))).convert("RGB")
            image.quantize(128, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(output, "png", pnginfo=notes)
            if output.tell() <= MAX_FIGURE_BYTES:
                return output.getvalue()
    raise BadInput(
        f"A figure of {len(figure.axes)} envs is larger than the limit of 150 kB. Split its block with env=."
    )


def rebuild_docs(root: Path, write: bool) -> list[str]:
    """The files that disagree with the results, or did until now."""
    rebuild = Rebuild(root)
    pages = {page: rebuild.page_text(page) for page in [*root.glob("README.md"), *sorted(root.glob("docs/**/*.md"))]}
    for folder in rebuild.results.glob("*/"):
        require(folder.name in rebuild.shown_sets, f"No page shows the set {folder.name}. Give it a block.")
    files = {page: text.encode() for page, text in pages.items() if text != page.read_text(encoding="utf-8")}
    for path, (digest, draw) in rebuild.figures.items():
        if stored_digest(path) != digest:
            files[path] = draw() if write else b""
    unused = [path for path in rebuild.figure_folder.glob(f"{FIGURE_PREFIX}*.png") if path not in rebuild.figures]
    if write:
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, content)
        for path in unused:
            path.unlink()
    return [path.relative_to(root).as_posix() for path in [*files, *unused]]

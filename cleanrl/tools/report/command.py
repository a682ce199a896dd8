"""Tables and figures from runs: our run folders, W&B, and the logs of CleanRL or Stable-Baselines3."""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path

from cleanrl.runtime.errors import notify, require
from cleanrl.runtime.files import SCORE_WINDOW
from cleanrl.runtime.settings.flags import FlagKind, flag_name
from cleanrl.runtime.settings.parsing import convert_value
from cleanrl.runtime.sharing.card import printable_line
from cleanrl.tools.metric import EPISODE_TAG, MAX_WINDOW, TRAINING_RETURN, chosen_metric
from cleanrl.tools.report.output.across_envs import aggregate_table, find_suites, improvement_table, profile_panels
from cleanrl.tools.report.output.atari_5 import atari_5_table
from cleanrl.tools.report.output.curves import curve_panels, plotted_data, steps_label
from cleanrl.tools.report.output.facts import custom_protocol_caption, with_caption
from cleanrl.tools.report.output.figures import MAX_LINES, Layout, Panel, interval_figure, line_figure, styled
from cleanrl.tools.report.output.folder import Report, require_usable_folder
from cleanrl.tools.report.output.formats import as_terminal
from cleanrl.tools.report.output.paper import paper_table
from cleanrl.tools.report.output.published import progress_table, published_table
from cleanrl.tools.report.output.tables import audit_table, difference_table, run_table, score_table
from cleanrl.tools.report.selection import announce, load_groups, require_groups
from cleanrl.tools.report.statistics.equal_steps import cut_to_equal_steps
from cleanrl.tools.report.statistics.estimates import Estimate
from cleanrl.tools.report.statistics.groups import INCLUDABLE, Group, groups_called, ordered_labels, rename
from cleanrl.tools.report.statistics.scores import LAST_100, SCORES, thinned_curve

KEPT_POINTS = 600  # of each run's curve
MAX_ENVS = 200
LARGEST_VALUES = {
    "checkpoint_steps": 10**12,
    "at_step": 10**12,
    "metric_window": MAX_WINDOW,
    "smooth": MAX_WINDOW,
    "columns": MAX_ENVS,
}


def parse_options(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="cleanrl report", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add_list = functools.partial(add, nargs="+", action="extend", default=[])
    add(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="a folder, wandb://entity/project, hf://... or published://ours/ppo",
    )
    add("--out", default="report", metavar="DIR", help="the folder to write (default: report)")
    add("--metric", metavar="TAG", help=f"score runs by this logged tag (default: {EPISODE_TAG})")
    add("--minimize", action="store_true", help="lower values of the metric are better")
    add("--metric-window", metavar="N", help="average its last N values (default: 100 episodes, else 1)")
    add("--score", choices=SCORES, default=LAST_100, help="last 100 training episodes (default), or SLM-Lab's measure")
    add("--checkpoint-steps", metavar="N", help="steps between total_reward_ma's checkpoints (default: by env family)")
    add("--at-step", metavar="N", help="score all runs at this step, or each at its `last` (default: smallest budget)")
    add_list("--envs", metavar="ENV", help="only these envs, in this order")
    add_list("--group-by", metavar="SETTING", help="group runs by these settings (default: exp_name)")
    add_list("--order", metavar="GROUP", help="put these groups first, in this order")
    add("--baseline", metavar="GROUP", help="give an interval on each group's difference from this one")
    add_list("--include", choices=INCLUDABLE, help="average such runs, flagged")
    add("--assume-env", metavar="ENV", help="the env of runs that name none, such as Stable-Baselines3's")
    add("--label", nargs=2, action="append", default=[], metavar=("GROUP", "TEXT"), help="rename a group; repeatable")
    add("--smooth", metavar="N", help="the episodes or values in the curves' mean (default: as in the score)")
    add("--size", nargs=2, type=float, default=Layout()[:2], metavar=("W", "H"), help="of a panel, in inches (4 3)")
    add("--columns", metavar="N", help="panels in a row")
    options = parser.parse_args(argv)

    options.own_steps = options.at_step == "last"
    options.at_step = None if options.own_steps else options.at_step
    for name, most in LARGEST_VALUES.items():
        value = convert_value(FlagKind(int, optional=True), getattr(options, name), flag_name(name))
        require(value is None or 1 <= value <= most, f"{flag_name(name)} must be from 1 to {most:,}, not {value}.")
        setattr(options, name, value)
    options.metric = chosen_metric(options.metric, options.minimize, options.metric_window)
    options.smooth = options.smooth or options.metric.window
    require(
        options.score == LAST_100 or options.metric == TRAINING_RETURN,
        f"--score {options.score} measures only training returns. Leave out the options for a metric.",
    )
    require(all(1.5 <= inches <= 20 for inches in options.size), "--size takes two lengths from 1.5 to 20 inches.")
    require(options.out, "--out needs a folder, not an empty word.")
    options.group_by = [name for word in options.group_by for name in word.split(",") if name]
    options.layout = Layout(options.size[0], options.size[1], options.columns)
    return options


def add_curves(report: Report, groups: Sequence[Group], labels: Sequence[str], options: argparse.Namespace) -> None:
    y_label, is_return = options.metric.name, options.metric.tag == EPISODE_TAG
    y_key, what = ("return", "episodes") if is_return else ("value", "value" + "s" * (options.smooth > 1))
    caption = f"The mean over seeds of each run's last {options.smooth} {what}, with its 95% interval."
    if is_return and any(run.is_offline for group in groups for run in group.runs):
        caption += " A run that learned from data alone shows its evaluations, and is scored by the last of them."
    panels = curve_panels(groups, "steps")
    figure = line_figure(panels, labels, steps_label(groups), y_label, options.layout)
    report.add_figure("curves_steps", figure, caption, "Learning curves")
    report.add_data(plotted_data("curves_steps", panels, ("env", "step", y_key)))

    groups = [group for group in groups if not group.is_cited]
    panels = curve_panels(groups, "seconds")
    longest = max(run.seconds for group in groups for run in group.runs)
    unit, seconds = ("s", 1) if longest < 300 else ("min", 60) if longest < 18_000 else ("h", 3600)
    scaled = [
        Panel(title, [line._replace(x=line.x / seconds) for line in lines], ends) for title, lines, ends in panels
    ]
    figure = line_figure(scaled, labels, f"Wall time ({unit})", y_label, options.layout)
    report.add_figure("curves_time", figure, "The same against wall time, as far as each group's fastest run.")
    report.add_data(plotted_data("curves_time", panels, ("env", "seconds", y_key)))
    if len(labels) > MAX_LINES:
        report.add_notes([f"The figures show the first {MAX_LINES} of {len(labels)} groups; choose them with --order."])


def add_across_envs(
    report: Report,
    groups: Sequence[Group],
    labels: Sequence[str],
    baselines: Sequence[Group],
    options: argparse.Namespace,
) -> None:
    suites, notes = find_suites(groups, labels, options.score)
    if not suites:
        return
    table, protocols = aggregate_table(suites), custom_protocol_caption(groups)
    report.add_table(with_caption(table, protocols))
    report.add_notes(notes)
    estimates: dict[str, dict[str, Estimate]] = {}
    for suite, label, estimate, *_ in table.rows:
        estimates.setdefault(suite, {})[label] = estimate
    report.add_figure("aggregate", interval_figure(estimates, labels, options.layout), "The same, as a figure.")
    panels = profile_panels(suites)
    figure = line_figure(panels, labels, "Normalised score τ", "Fraction of runs above τ", options.layout)
    report.add_figure("profiles", figure, "With stratified bootstrap 95% bands.", "Performance profiles")
    report.add_data(plotted_data("profiles", panels, ("suite", "threshold", "fraction")))
    report.add_table(with_caption(improvement_table(suites, [group.label for group in baselines]), protocols))


def main(argv: Sequence[str]) -> None:
    options = parse_options(argv)
    folder, score = Path(options.out), options.score
    require_usable_folder(folder)
    chosen = {name: getattr(options, name) for name in ("envs", "include", "assume_env", "group_by", "score")}
    groups, runs, skipped = load_groups(options.sources, options.metric, interval=options.checkpoint_steps, **chosen)
    require(
        len({run.env for run in runs}) <= MAX_ENVS,
        f"The runs are on more envs than the limit of {MAX_ENVS}. Choose some with --envs.",
    )
    rename(groups, options.label)
    labels = ordered_labels(groups, options.order)
    groups.sort(
        key=lambda group: (options.envs.index(group.env) if options.envs else group.env, labels.index(group.label))
    )
    baselines = [] if options.baseline is None else groups_called(groups, options.baseline, "--baseline")
    require(
        not any(group.is_cited for group in baselines),
        f"--baseline {options.baseline} is a single published number, and an interval needs the seeds behind it.",
    )
    at_steps = "" if options.own_steps else cut_to_equal_steps(groups, options.at_step, score, options.checkpoint_steps)
    shown, baselines = ([group for group in some if group.runs] for some in (groups, baselines))
    groups = [group for group in shown if not group.is_cited]
    require_groups(groups, runs, skipped)
    for run in (run for group in shown for run in group.runs):
        run.curve = thinned_curve(run, options.smooth, KEPT_POINTS)
        if run.is_averaged and {options.smooth, options.metric.window} != {SCORE_WINDOW}:
            flag = "--smooth" if options.metric.window == SCORE_WINDOW else "--metric-window"
            run.flag("averaged", f"its source holds only means of 100 episodes, so {flag} does not apply")

    report, audit = Report(), audit_table(runs, skipped, shown)
    headline, protocols = [score_table(groups, score)], custom_protocol_caption(shown)
    if baselines:
        headline.append(with_caption(difference_table(groups, baselines, score), protocols))
    headline.append(atari_5_table(groups, score))
    for table in (*headline, with_caption(paper_table(shown, labels, score), protocols)):
        report.add_table(with_caption(table, at_steps))
    report.add_table(audit, if_empty="No run is flagged.")
    report.add_data(run_table(runs, shown, score))
    with styled():
        add_curves(report, shown, labels, options)
        add_across_envs(report, groups, labels, baselines, options)
    if options.metric == TRAINING_RETURN:
        report.add_table(published_table(groups, score))
        report.add_table(with_caption(progress_table(groups, score), protocols))
    report.write(folder)  # before any output, whose reader may leave
    announce(audit)

    print("\n\n".join(as_terminal(table) for table in headline if table.rows))
    if at_steps:
        print(printable_line(at_steps) + " Name another step with --at-step." * (not options.at_step))
    if options.metric != TRAINING_RETURN:
        print(printable_line(f"A run's score is {options.metric}."))
    counted = sum(len(group.runs) for group in shown)
    notify(printable_line(f"{counted:,} of {len(runs) + len(skipped):,} runs counted: {folder / 'report.md'}"))

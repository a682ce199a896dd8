"""The abilities, the tasks that show each, and what to say when one is missing."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from cleanrl.tools.check import tasks
from cleanrl.tools.check.goal_tasks import Aim
from cleanrl.tools.check.subject import Crash, Subject, Trial

PASS_MARK = 0.95  # of greedy decisions; one state wrong in eight falls well short
# An ability that fails is tried once more, from another seed, for this many times as long. All its tasks are, or an
# agent that never learns could guess one from each seed.
SECOND_CHANCE = 3
OUT_OF_BOUNDS = "With bounds from (20, -300) to (27, 50), the env was given the action"


class Ability(NamedTuple):
    name: str
    tasks: tuple[type[tasks.Task], ...]
    updates: int
    needs: "Ability | None"
    symptom: str  # may mention {right}, a share of the greedy decisions, and {action}, the last of them
    advice: str


REWARD = Ability(
    "learning from reward",
    (tasks.PaysLeft, tasks.PaysRight),
    updates=96,
    needs=None,
    symptom="In a one-step task where one action always pays more, the trained agent chose it {right} of the time.",
    advice="Look at the sign of the loss, whether the optimiser holds and steps the agent's parameters, whether "
    "rewards stay in line with their actions, and what `act` does when greedy.",
)
OBSERVATION = Ability(
    "using the observation",
    (tasks.Cues,),
    updates=192,
    needs=REWARD,
    symptom="In a one-step task where the observation shows which of two actions pays, it was right {right} of the "
    "time.",
    advice="Look at whether the observation reaches the network, whether it stays in line with its action and reward "
    "in a batch, and whether a (B, 1) tensor meets a (B,) one in the loss.",
)
UNITS = Ability(
    "any units",
    (tasks.CuesInOddUnits,),
    updates=192,
    needs=OBSERVATION,
    symptom="With observations and rewards that are tiny, or huge and far from 0, it was right {right} of the time.",
    advice="Look at whether `train` calls `run.measure_units` and gives the result to the agent, and whether `act` and "
    "the update both convert what they are given, each exactly once.",
)
PIXELS = Ability(
    "seeing pixels",
    (tasks.Cues,),
    updates=192,
    needs=REWARD,
    symptom="It could not tell where on the screen a grey square was.",
    advice="Look at how bytes become floats, at the order of the axes, and at any crop or pooling.",
)
MEMORY = Ability(
    "memory",
    (tasks.Recall,),
    updates=256,
    needs=OBSERVATION,
    symptom="Where a cue seen two steps earlier shows which of two actions pays, it was right {right} of the time.",
    advice="Look at whether `act` uses and returns its state, and whether the update replays each env's steps in "
    "order, zeroing the state only where an episode ends.",
)
CREDIT = Ability(
    "delayed credit",
    (tasks.Fork,),
    updates=256,
    needs=OBSERVATION,
    symptom="Offered a small reward now or a large one over the next two steps, it waited {right} of the time.",
    advice="Look at the discount, the direction in which returns are summed, whether the target uses the next "
    "observation and has the shape of the prediction, and whether target networks are updated.",
)
TIME_LIMIT = Ability(
    "bootstrapping at a time limit",
    (tasks.CutFork,),
    updates=256,
    needs=CREDIT,
    symptom="When a time limit cut the episode just before a large reward, it headed for that reward {right} of the "
    "time.",
    advice="Where `truncated` is set, the target must add the discounted value of `next_obs`: not zero, and not the "
    "value of the next episode's first observation. If returns are summed, the critic must be learning too.",
)
TERMINATION = Ability(
    "not bootstrapping at a termination",
    (tasks.FinalFork,),
    updates=256,
    needs=CREDIT,
    symptom="It counted on reward after the episode's true end, and took the best last action {right} of the time.",
    advice="Where `terminated` is set, the target must be the reward alone, even if `truncated` is set too, and "
    "no sum of rewards may run on into the next episode.",
)
BOUNDS = Ability(
    "respecting action bounds",
    (tasks.Lopsided,),
    updates=256,
    needs=REWARD,
    symptom="With bounds from (20, -300) to (27, 50) and the best action at (25, -200), it settled on {action}.",
    advice="Look at how actions are scaled or clipped to each dimension's own bounds, in training and in `act`, and "
    "whether the loss sees them on the scale on which they were stored.",
)
TEAMS = Ability(
    "telling agents apart",
    (tasks.FinalForkWithRival, tasks.CutForkWithRival),
    updates=256,
    needs=TIME_LIMIT,
    symptom="An agent that left before its rival, and won what the rival lost, chose well {right} of the time.",
    advice="Look at whether each agent learns from its own reward, `terminated` and `truncated`, not the team's, and "
    "whether these stay in line with its observation and action when envs and agents are flattened into rows.",
)
HINDSIGHT = Ability(
    "learning in hindsight",
    (Aim,),
    updates=384,
    needs=CREDIT,
    symptom="Where no real episode reaches its goal, it aimed to the goal's side {right} of the time.",
    advice="Look at whether new goals come from later in the same episode, whether the networks see them, and "
    "whether the reward is computed anew, from the goal that `next_obs` achieved.",
)
ABILITIES = (REWARD, OBSERVATION, UNITS, PIXELS, MEMORY, CREDIT, TIME_LIMIT, TERMINATION, BOUNDS)


class Verdict(NamedTuple):
    ability: str
    status: Literal["ok", "BROKEN", "skipped", "n/a"]
    reason: str = ""


def why_not_applicable(ability: Ability, subject: Subject) -> str | None:
    if ability is PIXELS and subject.family != "pixel":
        return "the script takes vectors"
    if ability is UNITS and subject.family == "pixel":
        return "the script takes images"
    if ability is MEMORY and not subject.is_recurrent:
        return "`act` returns no state"
    if ability is BOUNDS and not subject.takes_levers:
        return "the actions are discrete"
    if ability in (CREDIT, TIME_LIMIT, TERMINATION) and subject.traits.data == "demonstrations":
        return "the script imitates, and does not weigh rewards"
    if ability is TIME_LIMIT and not subject.traits.bootstraps(subject.make_args()):
        return "with these settings it learns no value to bootstrap from"
    return None


def examine(subject: Subject, seed: int = 1) -> Iterator[Verdict]:
    """An ability is tried only if those that it builds on work, so that the blame falls on the cause."""
    try_task: Callable[..., Trial] = functools.cache(subject.try_task)  # two abilities may share a task
    missing: dict[Ability | None, str] = {}  # each ability that does not work, and the one to blame

    def first_fault(ability: Ability, updates: int, seed: int) -> str:
        # Returns over several steps span these short episodes, and would hide a bad target.
        also_one_step = subject.looks_further and ability in (CREDIT, TIME_LIMIT, TERMINATION)
        for task, one_step in itertools.product(ability.tasks, (False, True) if also_one_step else (False,)):
            if found := fault(ability, try_task(task, updates, seed, one_step)):
                return f"{found}\nThis was with {subject.traits.one_step_flags}." if one_step else found
        return ""

    special = {TEAMS: subject.takes_teams, HINDSIGHT: subject.family == "goal"}
    for ability in (*ABILITIES, *filter(special.get, special)):
        if reason := why_not_applicable(ability, subject):
            yield Verdict(ability.name, "n/a", reason)
        elif ability.needs in missing:
            missing[ability] = missing[ability.needs]
            yield Verdict(ability.name, "skipped", f"it builds on {missing[ability]}")
        else:
            try:
                reason = first_fault(ability, ability.updates, seed)
                if reason and not reason.startswith(OUT_OF_BOUNDS):  # which no further training would excuse
                    reason = first_fault(ability, ability.updates * SECOND_CHANCE, seed + 1)
            except Crash as crash:
                reason = str(crash)
            if reason:
                missing[ability] = ability.name
            yield Verdict(ability.name, "BROKEN" if reason else "ok", reason)


def illegal_action(trial: Trial) -> str | None:
    return next((in_words(record.illegal_action) for record in trial if record.illegal_action is not None), None)


def in_words(action: list[float]) -> str:
    return f"({', '.join(f'{value:.3g}' for value in action)})"


def fault(ability: Ability, trial: Trial) -> str | None:
    if action := illegal_action(trial):
        return f"{OUT_OF_BOUNDS} {action}.\n{ability.advice}"
    if trial.greedy.share_right >= PASS_MARK:
        return None
    symptom = ability.symptom.format(right=f"{trial.greedy.share_right:.0%}", action=in_words(trial.greedy.last_action))
    return f"{symptom}\n{ability.advice}"

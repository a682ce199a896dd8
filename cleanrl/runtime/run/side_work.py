"""The evaluations and videos of a run: when they are due, and where their results go."""

import contextlib
import math
import re
import statistics
from pathlib import Path
from typing import Any

from cleanrl.runtime.envs.envs import Envs
from cleanrl.runtime.envs.failures import is_env_failure
from cleanrl.runtime.envs.logged import NO_ENV
from cleanrl.runtime.envs.protocol import MakeEnv
from cleanrl.runtime.errors import BadInput, notify
from cleanrl.runtime.run.clock import Clock, StopRequest, multiples_passed
from cleanrl.runtime.run.logs import Logs
from cleanrl.runtime.run.playing import count_cut, cut_in_words, evaluate_agent, record_video
from cleanrl.runtime.seeding import derive_seed
from cleanrl.runtime.settings.flags import CommonArgs, with_settings
from cleanrl.runtime.tensorfiles import load_model, model_metadata, model_weights, save_weights

VIDEOS_PER_RUN = 4
MIN_EPISODES_FOR_A_TARGET = 10  # the mean of fewer may be luck
FILE_OF_A_STEP = re.compile(r"step-(\d{9,})\.(safetensors|mp4)")


class SideWork:
    def __init__(
        self,
        args: CommonArgs,
        parts: dict[str, Any],
        envs: Envs,
        make_env: MakeEnv,
        logs: Logs,
        clock: Clock,
        stop: StopRequest,
    ) -> None:
        self.args, self.parts, self.envs, self.make_env = args, parts, envs, make_env
        self.logs, self.clock, self.stop = logs, clock, stop
        self.video_frequency = args.video_frequency or args.total_timesteps / VIDEOS_PER_RUN
        self.owed: list[str] = []  # the work that is due. What a stop leaves here is done when the run resumes
        self.done_at = {"evaluate": -1, "film": -1}
        self.last_score = -math.inf
        self.best: dict[str, Any] | None = None  # its weights, step and score

    def state_dict(self) -> dict[str, Any]:
        return {"owed": self.owed, "done_at": self.done_at, "last_score": self.last_score, "best": self.best}

    def restore(self, state: dict[str, Any], step: int) -> None:
        """Also undo what was kept after the checkpoint, which the resumed run may never come to."""
        vars(self).update({name: state[name] for name in self.state_dict().keys() & state.keys()})
        folder = self.logs.folder
        for path in (*folder.glob("models/*"), *folder.glob("videos/*")):
            if (name := FILE_OF_A_STEP.fullmatch(path.name)) and int(name[1]) > step:
                path.unlink()
        if self.best:
            save_weights(folder, name="best", **self.best)
        else:
            (folder / "best.safetensors").unlink(missing_ok=True)

    def note_what_is_due(self, previous: int, step: int) -> None:
        if self.args.eval_frequency and multiples_passed(previous, step, self.args.eval_frequency):
            self.owed.append("evaluate")
        if self.args.capture_video and multiples_passed(previous, step, self.video_frequency):
            self.owed.append("film")

    def note_the_end(self, step: int) -> None:
        has_no_other_score = self.args.traits.is_offline and self.args.env_id != NO_ENV
        wanted = {"evaluate": self.args.save_model or has_no_other_score, "film": self.args.capture_video}
        self.owed += [work for work in wanted if wanted[work] and self.done_at[work] != step and work not in self.owed]

    def do_what_is_owed(self, step: int) -> None:
        """Off the clock. A stop comes first, and its signal may end the work's processes."""
        with self.clock.paused():
            try:
                while self.owed and not self.stop.signal_number:
                    (self.evaluate if self.owed[0] == "evaluate" else self.film)(step)
                    self.owed.pop(0)
            except Exception:
                if not self.stop.signal_number:
                    raise

    def reached_return(self) -> float | None:
        """The score that --stop-at-return goes by, if it is high enough."""
        args, returns = self.args, self.logs.recent_returns
        if args.stop_at_return is None or not (args.eval_frequency or len(returns) >= MIN_EPISODES_FOR_A_TARGET):
            return None
        score = self.last_score if args.eval_frequency else statistics.fmean(returns)
        return score if score >= args.stop_at_return else None

    def side_settings(self) -> Any:
        """Side envs start from the state of the first training env, such as its place in a curriculum."""
        return with_settings(self.args, saved_env_state=self.envs.saved_states()[0])

    def evaluate(self, step: int) -> None:
        args, seed = self.side_settings(), derive_seed(self.args.seed, "evaluation", step)
        episodes = evaluate_agent(self.parts["agent"], self.make_env, args, args.eval_episodes, args.eval_greedy, seed)
        scores, lengths = [episode.score for episode in episodes], [episode.length for episode in episodes]
        means = {"eval/episodic_return": statistics.fmean(scores), "eval/episodic_length": statistics.fmean(lengths)}
        if cut := count_cut(episodes):
            means["eval/cut_episodes"] = cut
            notify(f"In the evaluation at step {step:,}, {cut_in_words(cut, len(episodes))}")
        self.logs.write(step, means)
        self.done_at["evaluate"], self.last_score = step, means["eval/episodic_return"]
        try:
            self.keep_model(step, self.last_score, args.saved_env_state)
        except OSError as error:
            notify(f"Cannot keep the model of step {step:,} ({error.strerror}).")

    def keep_model(self, step: int, score: float, env_state: str) -> None:
        weights = model_weights(self.parts["agent"])
        model: dict[str, Any] = {"weights": weights, "step": step, "score": score, "env_state": env_state}
        if not self.best or score >= self.best["score"]:  # of two that tie, the later has learned for longer
            self.best = model
            save_weights(self.logs.folder, name="best", **model)
        if self.args.keep_models:
            (self.logs.folder / "models").mkdir(exist_ok=True)
            save_weights(self.logs.folder, name=f"models/step-{step:09d}", **model)

    def film(self, step: int) -> None:
        args, seed = self.side_settings(), derive_seed(self.args.seed, "video", step)
        path = self.logs.folder / "videos" / f"step-{step:09d}.mp4"
        try:
            record_video(self.parts["agent"], self.make_env, args, path, args.eval_greedy, seed)
        except OSError as error:
            if is_env_failure(error) or self.stop.signal_number:
                raise
            notify(f"Cannot write {path}: {str(error).strip().partition(chr(10))[0]}")
        else:
            self.logs.video(step, path)
        self.done_at["film"] = step


def stored_best(folder: Path) -> dict[str, Any] | None:
    with contextlib.suppress(BadInput, KeyError, ValueError):  # there may be none
        about = model_metadata(folder, "best")
        step, score = int(about["global_step"]), float(about["eval_return"])
        return {"weights": load_model(folder, "best"), "step": step, "score": score}
    return None

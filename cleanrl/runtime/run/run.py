"""A run, as a script sees it: make envs, compile, start, log, checkpoint."""

import errno
import math
import shlex
import signal
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar, cast

import torch
from torch import nn

from cleanrl.runtime.compute.compiling import Compiled
from cleanrl.runtime.compute.device import choose_device, training_arithmetic
from cleanrl.runtime.compute.layers import accelerate
from cleanrl.runtime.compute.speed import speed_settings, standing_decisions
from cleanrl.runtime.envs.envs import Envs, MakeEnv
from cleanrl.runtime.envs.simulators import refuse_env_inside
from cleanrl.runtime.errors import Failure, Interrupted, NonFinite, notify, require
from cleanrl.runtime.files import write_whole
from cleanrl.runtime.run.checkpoint import (
    announce_dropped_replay,
    has_own_files,
    non_finite_weights,
    parts_state,
    remove_unused_replay,
    replay_is_small,
    restore_parts,
)
from cleanrl.runtime.run.folder import create_folder, lock_folder, run_name, unused_folder
from cleanrl.runtime.run.logs import Logs, Metrics, check_losses, require_logged_episodes
from cleanrl.runtime.run.playing import evaluate_agent, record_video, render_without_screen, require_rendering
from cleanrl.runtime.run.progress import Progress
from cleanrl.runtime.run.record import changed_settings, new_config, record_changes
from cleanrl.runtime.run.signals import StopRequest
from cleanrl.runtime.seeding import derive_seed, random_state, seed_globals, set_random_state
from cleanrl.runtime.settings.flags import OPERATIONAL_FLAGS, CommonArgs
from cleanrl.runtime.settings.source import source_of
from cleanrl.runtime.settings.stored import existing_run, read_config, write_config
from cleanrl.runtime.sharing.tracking import Tracker, require_wandb_login
from cleanrl.runtime.sharing.upload import require_hub_login, upload_finished_run
from cleanrl.runtime.tensorfiles import load_tensors, save_model, save_tensors

ScriptFunction = TypeVar("ScriptFunction", bound=Callable[..., Any])

MIN_SECONDS_BETWEEN_CHECKPOINTS = 30.0
TRAINING_TIME_PER_SAVING_TIME = 100
VIDEOS_PER_RUN = 4


class Run:
    """Use it in a `with` block, whose end saves the final checkpoint and prints the score.

    Nothing is written until `start`, so input that is refused before then leaves no folder behind.
    `updates_per_step` is the script's gradient steps per transition, for `--compile auto` and for reports.
    """

    folder: Path

    def __init__(self, args: CommonArgs, updates_per_step: float) -> None:
        self.args, self.updates_per_step = args, updates_per_step
        self.source = source_of(args)
        self.functions: list[Compiled] = []
        self.started = False
        self.evaluated_step = self.filmed_step = -1

    def __enter__(self) -> Self:
        args = self.args
        with ExitStack() as cleanup:
            self.config: dict[str, Any] = {}
            self.changed: dict[str, Any] = {}
            if folder := existing_run(args.resume, args.run_dir):
                read_config(folder)  # refuse what is not a run before putting a lock file in it
                cleanup.callback(lock_folder(folder).release)
                self.folder, self.config = folder, read_config(folder)
                self.changed = changed_settings(self.config, args, self.source)
                refuse_env_inside(folder, args.env_id)
            self.resolved = standing_decisions(self.config.get("resolved", {}), self.changed, args)
            self.device = self.choose_device(self.resolved.get("device", args.device))
            if args.track:
                require_wandb_login()
            if args.upload_model:
                require_hub_login()
            if args.capture_video:
                render_without_screen()
            cleanup.enter_context(training_arithmetic(args.torch_deterministic))
            seed_globals(args.seed, self.device)
            self.cleanup = cleanup.pop_all()
        return self

    def make_envs(self, make_env: MakeEnv, kind: type[Envs] = Envs) -> Any:
        self.make_env = make_env
        self.envs = kind(make_env, self.args, derive_seed(self.args.seed, "training"), self.device)
        self.cleanup.callback(self.envs.close)
        if self.envs.has_normalizing_wrapper:
            notify("Gymnasium's Normalize wrappers are not saved, so a resume or an evaluation starts them anew.")
        return self.envs

    def compile(self, function: ScriptFunction) -> ScriptFunction:
        """Have `function` run as one graph from `start` on, if this run compiles. Pass changing values as tensors."""
        self.functions.append(Compiled(function))
        if self.started:
            self.enable_compiling(self.functions[-1])
        return cast(ScriptFunction, self.functions[-1])

    def start(self, agent: nn.Module, **parts: Any) -> None:
        """Name everything that a checkpoint must hold. On resume, this puts the saved values into them."""
        args = self.args
        self.agent, self.parts = agent, {"agent": agent, **parts}
        self.apply_speed_settings()
        if args.capture_video:
            require_rendering(agent, self.make_env, args)
        saved = self.restore() if self.config else None
        self.was_finished = self.config.get("status") == "finished"
        self.stop = StopRequest()
        self.cleanup.callback(self.stop.close)
        self.open_folder()
        self.logs = Logs(self.folder, self.step, saved["logs"] if saved else None, self.tracker)
        self.cleanup.callback(self.logs.close)
        self.envs.on_episode = lambda episode: self.logs.episode(self.step - episode.steps_ago, self.seconds, episode)

        self.clock_start = time.monotonic() - (saved["seconds"] if saved else 0.0)
        self.first_step = self.checkpoint_call_step = self.saved_step = self.step
        self.next_log_step = saved["next_log_step"] if saved else 0
        self.next_save_time = time.monotonic() + MIN_SECONDS_BETWEEN_CHECKPOINTS
        self.unlogged: dict[str, torch.Tensor | float] = {}
        self.started = True
        if not saved:
            self.save()
        action = f"Resuming at step {self.step:,}" if saved else "Training"
        mode = "compiled" if self.resolved["compile"] == "on" else "eager"
        notify(f"{action} on {self.device}, {self.resolved['precision']}, {mode}: {self.folder}")
        self.progress = Progress(self.step, args.total_timesteps)
        self.cleanup.callback(self.progress.close)
        for function in self.functions:
            self.enable_compiling(function)

    @property
    def step(self) -> int:
        """Transitions so far, summed over envs."""
        return self.envs.steps

    @property
    def seconds(self) -> float:
        """Training time so far, without evaluations, videos or the time between a stop and its resume."""
        return time.monotonic() - self.clock_start

    def has_budget(self, steps: int) -> bool:
        """Whether `steps` more transitions fit, so that a run never takes more than it was given."""
        return self.step + steps <= self.args.total_timesteps

    def due(self, every: float, steps: int | None = None) -> range:
        """The events, of one every `every` transitions, that fell in the last step of the envs; numbered from 0.

        With several envs a step may pass several multiples, or jump over one, which `step % every == 0` would miss.
        `steps` is how many transitions are new, if that is more than one step of the envs.
        """
        return multiples_passed(self.step - (steps or self.envs.num_envs), self.step, every)

    def log(self, metrics: Metrics) -> None:
        """Record the newest value of each tag, at most once in `--log-frequency` steps. Stops on a non-finite loss."""
        if self.device.type == "cpu":
            check_losses(self.step, metrics)
        self.unlogged.update(metrics)
        if self.step >= self.next_log_step:
            self.write_metrics()

    def checkpoint(self) -> None:
        """Call this where the parts given to `start` are the whole state. It evaluates, films and saves when due."""
        args, previous = self.args, self.checkpoint_call_step
        self.checkpoint_call_step = self.step
        self.progress.update(self.step, self.logs.recent_returns)
        self.logs.write_arrived(wait=False)
        if args.eval_frequency and multiples_passed(previous, self.step, args.eval_frequency):
            self.aside(self.evaluate)
        video_frequency = args.video_frequency or args.total_timesteps / VIDEOS_PER_RUN
        if args.capture_video and multiples_passed(previous, self.step, video_frequency):
            self.aside(self.film)
        if args.stop_at and self.step >= args.stop_at:
            self.stop.signal_number = self.stop.signal_number or signal.SIGTERM
        if self.stop.signal_number:
            self.save()
            self.stop_if_asked()
        if (
            multiples_passed(previous, self.step, args.checkpoint_frequency)
            if args.checkpoint_frequency
            else time.monotonic() >= self.next_save_time
        ):
            try:
                self.save()
            except OSError as error:
                notify(f"Cannot save a checkpoint ({error.strerror}). The one from step {self.saved_step:,} stands.")

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        with self.cleanup:
            if not self.started:
                return
            try:
                if error is None:
                    self.finish()
            except BaseException as late_error:
                error = late_error
            if error is not None:
                self.fail(error)
        print(f"{self.logs.score()}, {self.step:,} steps in {self.config['seconds']:,.0f} s: {self.folder}", flush=True)
        if self.args.upload_model:
            upload_finished_run(self.folder, self.args)

    # The rest serves the methods above.

    def choose_device(self, name: str) -> torch.device:
        return choose_device(name, self.args.cuda)

    def apply_speed_settings(self) -> None:
        networks = [part for part in self.parts.values() if isinstance(part, nn.Module)]
        updates = self.args.total_timesteps * self.updates_per_step
        self.resolved = speed_settings(self.args, self.device, networks, updates, self.resolved, self.envs.busy_cores)
        self.resolved |= {"device": str(self.device), "updates_per_step": self.updates_per_step}
        if protocol := self.envs.metadata.get("protocol"):
            self.resolved["protocol"] = protocol
        torch.set_num_threads(self.resolved["threads"])
        for network in networks:
            accelerate(network, self.resolved["precision"])

    def enable_compiling(self, function: Compiled) -> None:
        if self.resolved["compile"] == "on":
            # Ctrl-C also ends the compiler's processes, which is no reason to fall back to eager.
            function.enable(self.device, must_compile=self.args.compile == "on", on_failure=self.stop_if_asked)

    def restore(self) -> dict[str, Any] | None:
        path = self.folder / "checkpoint.pt"
        if not path.exists() and self.config.get("steps") == 0:
            return None  # killed before its first checkpoint
        saved = load_tensors(path)
        missing = {"parts", "envs", "random", "logs", "seconds", "next_log_step"} - saved.keys()
        require(not missing, f"{path} is damaged: it lacks {min(missing, default='')}. Restore it from a copy.")
        step = saved["envs"]["steps"]
        require(
            step <= self.args.total_timesteps,
            f"--total-timesteps {self.args.total_timesteps} is below the {step} steps that this run has taken.",
        )
        require_logged_episodes(self.folder, saved["logs"])
        is_finished, parts = self.config["status"] == "finished", saved["parts"]
        if is_finished and not (self.folder / "replay").exists():  # as in a run from the Hub
            parts |= {name: None for name, part in self.parts.items() if has_own_files(part)}
        same_source = self.config["script_sha256"] == self.source.sha256
        same_settings = same_source and self.changed.keys() <= OPERATIONAL_FLAGS | {"total_timesteps"}
        restore_parts(self.parts, parts, self.folder, self.device, same_settings)
        steps_left = self.args.total_timesteps - step
        goes_on = "total_timesteps" in self.changed if is_finished else steps_left >= self.args.num_envs
        if goes_on:
            announce_dropped_replay(self.parts, parts, steps_left, getattr(self.args, "learning_starts", 0))
        if not self.restore_envs(saved["envs"]) and goes_on:
            notify(f"{self.args.env_id} cannot be rebuilt in mid-episode, so its episodes start anew.")
            for part in self.parts.values():
                if hasattr(part, "cut_episodes"):
                    part.cut_episodes()
        set_random_state(saved["random"], self.device)
        return saved

    def restore_envs(self, saved: dict[str, Any]) -> bool:
        return self.envs.restore(saved)

    def open_folder(self) -> None:
        is_new = not self.config
        config = self.config = self.config or new_config(self.args, self.source)
        config |= {"resolved": self.resolved, "status": "running"}
        replaced_script = config["script_sha256"] != self.source.sha256
        record_changes(config, self.changed, self.source, self.step)

        if is_new:
            self.folder = unused_folder(self.args, run_name(self.args, config["settings"]["exp_name"]))
        self.tracker = Tracker()
        self.cleanup.callback(lambda: self.tracker.close(config["status"]))
        if self.args.track:
            self.tracker.connect(self.args, config, self.folder.resolve().name)

        if is_new:
            self.cleanup.callback(create_folder(self.folder).release)
        earlier_script = self.folder / f"script-until-step-{self.step}.py"
        if replaced_script and (self.folder / "script.py").exists() and not earlier_script.exists():
            (self.folder / "script.py").replace(earlier_script)
        write_whole(self.folder / "script.py", self.source.content)
        write_config(self.folder, config)

    def write_metrics(self) -> None:
        self.logs.metrics(self.step, self.unlogged | {"charts/SPS": self.step / max(self.seconds, 1e-9)})
        self.unlogged = {}
        self.next_log_step = (self.step // self.args.log_frequency + 1) * self.args.log_frequency

    def aside(self, work: Callable[[], None]) -> None:
        """Do what is not training, off the clock. A stop comes first, and its signal may end the work's processes."""
        start = time.monotonic()
        try:
            if not self.stop.signal_number:
                work()
        except Exception:
            if not self.stop.signal_number:
                raise
        self.clock_start += time.monotonic() - start

    def evaluate(self) -> None:
        args, seed = self.args, derive_seed(self.args.seed, "evaluation", self.step)
        episodes = evaluate_agent(self.agent, self.make_env, args, args.eval_episodes, args.eval_greedy, seed)
        scores, lengths = [episode.score for episode in episodes], [episode.length for episode in episodes]
        means = {"eval/episodic_return": statistics.fmean(scores), "eval/episodic_length": statistics.fmean(lengths)}
        self.logs.write(self.step, means)
        self.evaluated_step = self.step

    def film(self) -> None:
        args, seed = self.args, derive_seed(self.args.seed, "video", self.step)
        path = self.folder / "videos" / f"step-{self.step:09d}.mp4"
        self.filmed_step = self.step
        try:
            record_video(self.agent, self.make_env, args, path, args.eval_greedy, seed)
        except OSError as error:
            notify(f"Cannot write {path}: {str(error).strip().partition(chr(10))[0]}")
        else:
            self.logs.video(self.step, path)

    def save(self, with_replay: bool = True) -> None:
        start = time.monotonic()
        try:
            self.envs.report_episodes()
            logs = self.logs.state_dict()
            if name := non_finite_weights(self.parts):
                raise NonFinite(f"The weights of {name} became non-finite by step {self.step}.")
            state = {
                "parts": parts_state(self.parts, self.folder, with_replay),
                "envs": self.envs.state_dict(),
                "random": random_state(self.device),
                "logs": logs,
                "seconds": self.seconds,
                "next_log_step": self.next_log_step,
            }
            save_tensors(self.folder / "checkpoint.pt", state)
            self.saved_step = self.step
            remove_unused_replay(self.parts, self.folder, with_replay)
            save_model(self.folder, self.agent, self.step)
            self.config |= {"steps": self.step, "seconds": round(self.seconds, 3)}
            write_config(self.folder, self.config)
        finally:
            wait = max(MIN_SECONDS_BETWEEN_CHECKPOINTS, TRAINING_TIME_PER_SAVING_TIME * (time.monotonic() - start))
            self.next_save_time = time.monotonic() + wait

    def stop_if_asked(self) -> None:
        if self.stop.signal_number:
            raise Interrupted(self.stop.signal_number, f"Stopped. {self.how_to_resume()}")

    def how_to_resume(self) -> str:
        return f"Continue from step {self.saved_step:,} with --resume {shlex.quote(str(self.folder))}"

    def finish(self) -> None:
        args = self.args
        if self.step > self.first_step or not self.was_finished:
            if self.unlogged:
                self.write_metrics()
            if not self.next_log_step:
                notify("The run logged no update, so its agent may be untrained. Raise --total-timesteps.")
            if args.save_model and self.evaluated_step != self.step:
                self.aside(self.evaluate)
            if args.capture_video and self.filmed_step != self.step:
                self.aside(self.film)
            self.save(with_replay=args.keep_replay or replay_is_small(self.parts))
        else:
            if "total_timesteps" in self.changed:
                notify(f"--total-timesteps {args.total_timesteps} leaves no room for another iteration. Raise it.")
            save_model(self.folder, self.agent, self.step)
        self.config["status"] = "finished"
        write_config(self.folder, self.config)

    def fail(self, error: BaseException) -> None:
        self.config["status"] = "interrupted" if isinstance(error, Interrupted | KeyboardInterrupt) else "failed"
        with suppress(OSError):
            write_config(self.folder, self.config)
        if isinstance(error, NonFinite):
            raise NonFinite(
                f"{error} The last good checkpoint is from step {self.saved_step}: {self.folder}"
            ) from error
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise Failure(f"Cannot write to {self.folder}: {error.strerror}. {self.how_to_resume()}") from error
        raise error


def multiples_passed(before: int, after: int, every: float) -> range:
    # The small margin keeps 3 / 0.1 from counting as 29.
    return range(math.floor(before / every + 1e-9), math.floor(after / every + 1e-9))

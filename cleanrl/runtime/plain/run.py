"""A run that trains, logs, and leaves a folder that `cleanrl evaluate` and `cleanrl report` can read."""

import copy
import hashlib
import json
import random
import re
import secrets
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from enum import Enum
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from gymnasium.wrappers import TimeLimit
from safetensors.torch import save_file
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from cleanrl.runtime.envs.masks import gives_masks, mask_refusal, mask_size_of
from cleanrl.runtime.envs.units import Units, measuring_plan, units_of
from cleanrl.runtime.envs.wrappers import is_benchmark
from cleanrl.runtime.files import FORMAT_VERSION, score_text
from cleanrl.runtime.plain.envs import Envs
from cleanrl.runtime.plain.settings import BadInput, CommonArgs, require
from cleanrl.runtime.run.logs import Metrics
from cleanrl.runtime.seeding import derive_seed, separate_randomness

# Until this file is edited, its runs count as those of the script that it was exported from.
ORIGINAL: dict[str, Any] = {}  # filled in by the export
UNEDITED_SHA256 = ""  # of this file without the hash


def first_config(args: CommonArgs, source: str) -> dict[str, Any]:
    is_unedited = hashlib.sha256(source.replace(UNEDITED_SHA256, "").encode()).hexdigest() == UNEDITED_SHA256
    edited = {"script_sha256": hashlib.sha256(source.encode()).hexdigest(), "script_is_shipped": False}
    settings = {name: value.name if isinstance(value, Enum) else value for name, value in asdict(args).items()}
    return {
        "format": FORMAT_VERSION,
        "id": secrets.token_hex(8),
        **(ORIGINAL if is_unedited else ORIGINAL | edited),
        "based_on": args.traits.based_on,
        "algorithm": args.traits.algorithm,
        **({"clone_for": args.traits.clone_for(args)} if args.traits.clone_for else {}),
        "settings": settings | {"exp_name": args.exp_name or Path(__file__).stem},
        "resolved": {"runtime": "plain", "precision": "fp32", "compile": "off", "cuda_graphs": "off"},
        "changes": [],
    }


class Run:
    """Use it in a `with` block, whose end saves the model. Nothing is written until `start`."""

    def __init__(self, args: CommonArgs, updates_per_step: float) -> None:
        self.args, self.source, self.started = args, Path(__file__).read_text("utf-8"), False
        self.config, self.units = first_config(args, self.source), Units()
        devices = [f"cuda:{index}" for index in range(torch.cuda.device_count()) if args.cuda] + ["cpu"]
        device = {"auto": devices[0], "cuda": "cuda:0"}.get(args.device, args.device)
        require(device in devices, f"--device must be one of auto, {', '.join(devices)} here, not {args.device}.")
        self.device = torch.device(device)
        self.config["resolved"] |= {"device": device, "updates_per_step": updates_per_step}

    def __enter__(self) -> Self:
        self.cores = torch.get_num_threads()
        torch.set_num_threads(1)  # until `start`: initial weights must not depend on the number of cores
        torch.set_flush_denormal(True)  # Adam's averages for dead units decay below 1e-38, where a CPU is slow
        torch.backends.cudnn.deterministic = self.args.torch_deterministic
        random.seed(self.args.seed)
        np.random.seed(derive_seed(self.args.seed, "numpy"))
        torch.manual_seed(self.args.seed)
        return self

    def rehearse(self, make_env: Callable) -> bool:
        """Look at an env that is then thrown away, and return whether it is a benchmark in its own units."""
        with separate_randomness(0, torch.device("cpu")), make_env(self.args) as env:
            if gives_masks(env, self.args) and not mask_size_of(env.observation_space):
                raise mask_refusal(self.args.env_id, "ppo.py")
            return is_benchmark(env)

    def measure_units(self, make_env: Callable, reward_factor: float = 1.0) -> Units:
        """Play one env at random, to see how large its numbers are."""
        if not self.rehearse(make_env):
            (steps, longest), alone = measuring_plan(self.args.total_timesteps), copy.copy(self.args)
            alone.num_envs = 1
            with separate_randomness(derive_seed(0, "actions"), torch.device("cpu")):
                envs = Envs(lambda args: TimeLimit(make_env(args), longest), alone, derive_seed(0, "envs"))
                self.units = units_of(envs, steps, longest, reward_factor)
                envs.close()
        return self.units.to(self.device)

    def make_envs(self, make_env: Callable) -> Envs:
        self.rehearse(make_env)
        self.envs = Envs(make_env, self.args, derive_seed(self.args.seed, "training"), self.device)
        self.envs.on_episode, self.envs.on_step = self.log_episode, self.units.note_step
        self.config["resolved"]["protocol"] = self.envs.envs[0].metadata.get("protocol", {})
        return self.envs

    def compile(self, function: Callable) -> Callable:
        return function

    def accelerate(self, *networks: nn.Module) -> None:
        """Here every layer computes as PyTorch's own does."""

    def start(self, agent: nn.Module, **parts: Any) -> None:
        """Only the agent is saved. The full runtime keeps the other parts for a resume."""
        args, unique = self.args, f"{time.strftime('%Y%m%d-%H%M%S')}-{self.config['id'][:8]}"
        name = re.sub(r"[^\w.-]+", "-", f"{args.env_id}__{self.config['settings']['exp_name']}__{args.seed}__{unique}")
        # The loop may put a new agent in the script's variable, and then that is the one to save.
        self.agent, self.script = agent, sys._getframe(1)
        self.agent_names = [name for name, value in self.script.f_locals.items() if value is agent]
        self.folder = Path(args.run_dir or Path(args.runs_dir, name))
        try:
            require(not any(self.folder.glob("*")), f"{self.folder} is not empty, and a plain export cannot resume.")
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / "script.py").write_text(self.source, "utf-8")
        except OSError as error:
            raise BadInput(f"Cannot write to {self.folder}: {error.strerror}. Choose another --runs-dir.") from error
        self.writer, self.episodes = SummaryWriter(self.folder), (self.folder / "episodes.csv").open("w")
        print("global_step,return,length,seconds", file=self.episodes, flush=True)
        networks = [part for part in (agent, *parts.values()) if isinstance(part, nn.Module)]
        is_large = sum(param.numel() for net in networks for param in net.parameters() if param.requires_grad) >= 1e6
        torch.set_num_threads(args.threads or (min(8, self.cores) if is_large else 1))
        self.started, self.start_time, self.next_log_step = True, time.monotonic(), 0
        self.returns, self.unlogged = list[float](), Metrics()
        self.save("running")

    @property
    def step(self) -> int:
        return self.envs.steps

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.start_time

    def count_update(self) -> None:
        self.envs.steps += 1

    def has_budget(self, steps: int) -> bool:
        return self.step + steps <= self.args.total_timesteps

    def due(self, every: float, steps: int | None = None) -> range:
        """The events, of one every `every` transitions, that fell in the last step of the envs; numbered from 0."""
        before = self.step - (steps or self.envs.num_envs)
        return range(int(before / every + 1e-9), int(self.step / every + 1e-9))  # 3 / 0.1 must not count as 29

    def log_episode(self, score: float, length: int, info: dict[str, Any]) -> None:
        self.returns.append(score)
        self.units.note_episode(length, info)
        print(f"{self.step},{score},{length},{self.seconds:.3f}", file=self.episodes, flush=True)
        reported = {f"episode/{key}": value for key, value in info.items() if isinstance(value, np.bool_ | Real)}
        self.write({"charts/episodic_return": score, "charts/episodic_length": length} | reported)

    def log(self, metrics: Metrics) -> None:
        """Record the newest value of each tag, at most once in --log-frequency steps."""
        if not all(torch.as_tensor(value).isfinite().all() for tag, value in metrics.items() if tag.endswith("loss")):
            sys.exit(f"error: A loss became non-finite at step {self.step}: {self.folder}")
        self.unlogged |= metrics
        if self.step >= self.next_log_step:
            self.write(self.unlogged | {"charts/SPS": self.step / self.seconds})
            self.unlogged = {}
            self.next_log_step = (self.step // self.args.log_frequency + 1) * self.args.log_frequency

    def write(self, metrics: Metrics) -> None:
        for tag, value in metrics.items():
            if isinstance(value, str):
                self.writer.add_text(tag, value, self.step)
                continue
            array = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
            if array.size == 1:
                self.writer.add_scalar(tag, array.item(), self.step)
            elif array.dtype == np.uint8 and (array.ndim == 2 or (array.ndim == 3 and 3 in array.shape[::2])):
                layout = "HW" if array.ndim == 2 else "HWC" if array.shape[2] == 3 else "CHW"
                self.writer.add_image(tag, array, self.step, dataformats=layout)
            elif np.isfinite(array).any():
                self.writer.add_histogram(tag, array[np.isfinite(array)], self.step)

    def checkpoint(self) -> None:
        if self.seconds >= self.config["seconds"] + 30:
            self.save("running")

    def save(self, status: str) -> None:
        agents = {self.script.f_locals[name] for name in self.agent_names if name in self.script.f_locals}
        if len(agents) > 1:
            sys.exit(f"error: {' and '.join(self.agent_names)} are no longer one agent. Keep it in one variable.")
        self.agent = agents.pop() if agents else self.agent
        weights = {name: tensor.cpu().contiguous().clone() for name, tensor in self.agent.state_dict().items()}
        save_file(weights, self.folder / "model.safetensors", {"format": "pt", "run_format": str(FORMAT_VERSION)})
        self.config |= {"status": status, "steps": self.step, "seconds": round(self.seconds, 3)}
        (self.folder / "config.json").write_text(json.dumps(self.config, indent=2, default=str))
        score = f"mean return {score_text(np.mean(self.returns[-100:]))}" if self.returns else "no episode yet"
        print(f"{status}, {self.step:,} steps in {self.seconds:,.0f} s, {score}: {self.folder}", flush=True)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        torch.set_flush_denormal(False)
        torch.set_num_threads(self.cores)
        if self.started:
            self.write(self.unlogged)
            self.save({None: "finished", KeyboardInterrupt: "interrupted"}.get(kind, "failed"))
            self.writer.close()
            self.episodes.close()
            self.envs.close()
            if isinstance(error, BadInput):
                sys.exit(f"error: {error}")  # status 1, since 2 means that nothing was done

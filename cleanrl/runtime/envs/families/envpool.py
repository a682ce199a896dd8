"""The envs of envpool, as `--env-id envpool/Name`: their options, their true spaces, and stepping a pool of them."""

import ctypes
import functools
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from cleanrl.runtime.compute.limits import available_cores
from cleanrl.runtime.envs.failures import needs_extra, require_room
from cleanrl.runtime.envs.families.vector import OneOfVector, VectorEnvs, vector_size
from cleanrl.runtime.envs.observations import MINIGRID_CODES
from cleanrl.runtime.envs.protocol import AnyEnv
from cleanrl.runtime.envs.right_script import require_kind
from cleanrl.runtime.errors import BadInput, did_you_mean, require
from cleanrl.runtime.settings.flags import CommonArgs, flag_name
from cleanrl.runtime.settings.protocols import protocol_record

ENVPOOL_PREFIX = "envpool/"
# Where envpool's own default would give spaces that no script takes.
ENVPOOL_DEFAULTS = {"procgen": {"channel_first": False}, "vizdoom": {"use_combined_action": True}}
POOL_MUJOCO_FAMILIES = ("dmc", "gym", "metaworld", "myosuite", "playground", "robotics")
POOL_GAME_FAMILIES = ("atari", "vizdoom")  # these shrink and stack their frames themselves
LARGE_ENV_BYTES = 700_000  # of one game or robot
POOL_BOOKKEEPING = ("env_id", "players", "elapsed_step", "ram")
ENVPOOL_RENDER_OPTIONS = {"render_mode": "", "render_width": 1, "render_height": 1, "render_camera_id": 0}
INSTEAD_OF_ENVPOOL_OPTION = {
    **dict.fromkeys(("num_envs", "batch_size"), "Use --num-envs."),
    **dict.fromkeys(("seed", "env_seed"), "Use --seed."),
    **dict.fromkeys(("num_threads", "thread_affinity_offset"), "Use --threads."),
    **dict.fromkeys(("reward_clip", "episodic_life"), "It would hide the true score. The Atari scripts have flags."),
    **dict.fromkeys(("max_num_players", "gym_reset_return_info"), "Leave it out."),
    # A stored run brings its options along, and these could name a program to start or a file to write.
    **dict.fromkeys(("base_path", "cfg_path", "vzd_path", "game_args", "lmp_save_dir"), "Leave it out."),
}
POSITIVE_POOL_OPTIONS = ("max_episode_steps", "frame_skip", "frame_stack", "stack_num", "noop_max", "width", "height")
KIND_IN_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
# The options that the Atari scripts have flags for. ViZDoom has only the first four.
FLAG_FOR_POOL_OPTION = {
    "frame_skip": "frame_skip",
    "stack_num": "frame_stack",
    "img_height": "screen_size",
    "img_width": "screen_size",
    "repeat_action_probability": "sticky_action_probability",
    "noop_max": "noop_max",
    "full_action_space": "full_action_space",
}


class Envpool(VectorEnvs):
    is_proven = True
    one_by_one = ""  # a pool of one is still faster than the env in Python

    def names(self, env_id: str) -> bool:
        return env_id.startswith(ENVPOOL_PREFIX)

    def owns(self, env: AnyEnv) -> bool:
        return isinstance(env.unwrapped, PoolEnv)

    def make(self, args: CommonArgs, kinds: Sequence[str]) -> gym.Env:
        if envpool_family(args.env_id) in POOL_GAME_FAMILIES:
            require_kind(args, "pixel", kinds)
        task = PoolTask(args.env_id, args.env_kwargs)
        has_goals = task.name.startswith(("Fetch", "HandReach", "PointMaze"))
        return (PoolGoalEnv if has_goals else PoolEnv)(task, args)

    def make_frames(self, args: CommonArgs) -> AnyEnv | None:
        return make_pool_game(args) if envpool_family(args.env_id) in POOL_GAME_FAMILIES else None

    def as_seed(self, envs: gym.vector.VectorEnv, seeds: list[int]) -> Any:
        return seeds


def make_pool_game(args: Any) -> "PoolEnv":
    """An Atari or ViZDoom game, which envpool itself shrinks, turns grey and stacks as the script's flags say.

    An Atari game's first stack repeats the first frame, where ALE's own is filled with blank ones.
    """
    is_atari_game = envpool_family(args.env_id) == "atari"
    flags = dict(list(FLAG_FOR_POOL_OPTION.items())[: None if is_atari_game else 4])
    for key in args.env_kwargs.keys() & flags.keys():
        raise BadInput(f"Use {flag_name(flags[key])}, not --env-kwargs {key}.")
    options = {option: getattr(args, flag) for option, flag in flags.items()}
    if is_atari_game:
        require("presses_fire" not in protocol_record(args), "--protocol baselines needs an id such as ALE/Pong-v5.")
        options |= {"use_fire_reset": False, "max_episode_steps": -(-args.max_episode_frames // args.frame_skip)}
        options["noop_max"] = max(args.noop_max, 1)  # envpool always waits a frame, and crashes on 0
    env = PoolEnv(PoolTask(args.env_id, options | args.env_kwargs), args)
    env.metadata["render_fps"] = (60 if is_atari_game else 35) / args.frame_skip
    if is_atari_game:
        extra = {key: value for key, value in args.env_kwargs.items() if not key.startswith("render_")}
        env.metadata["protocol"] = protocol_record(args) | ({"name": "custom", **extra} if extra else {})
    return env


class PoolTask:
    """`options` are the user's. `family` is envpool's own name for a group of envs, such as atari or robotics."""

    def __init__(self, env_id: str, options: Mapping[str, Any]) -> None:
        self.env_id, self.name, self.family = env_id, env_id.removeprefix(ENVPOOL_PREFIX), envpool_family(env_id)
        self.options = ENVPOOL_DEFAULTS.get(self.family, {}) | dict(options)
        with needs_extra("envpool"):
            defaults = import_envpool().make_spec(self.name).config._asdict()  # Procgen loads Qt here
        require(
            defaults["max_num_players"] == 1,
            f"{env_id} has {defaults['max_num_players']} players, and only envpool's envs for one player are taken. "
            "For several agents, give ppo_pettingzoo.py a PettingZoo env.",
        )
        for key, value in options.items():
            require_pool_option(env_id, key, value, defaults | ENVPOOL_RENDER_OPTIONS | {"from_pixels": False})
        if self.family in POOL_MUJOCO_FAMILIES and (options.get("render_mode") or options.get("from_pixels")):
            advice = "On Debian or Ubuntu: apt install libegl1 libgl1-mesa-dri"
            require(load_system_egl(), f"{env_id} needs OpenGL to draw. {advice}")
        try:
            spec = import_envpool().make_spec(self.name, **self.options)
        except (TypeError, ValueError, RuntimeError) as error:
            raise self.rejection(error) from error
        self.config = spec.config
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*precision lowered")
            self.observation_space = true_observation_space(spec, self.family)
            self.action_space = true_action_space(spec)

    def make_pool(self, seeds: Sequence[int], threads: int) -> Any:
        """One env for each seed. envpool takes seeds only here, and never at a reset."""
        if self.family in POOL_MUJOCO_FAMILIES + POOL_GAME_FAMILIES:
            require_room(len(seeds), LARGE_ENV_BYTES, "env")
        sizes = {"num_envs": len(seeds), "num_threads": threads}
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", message=".*precision lowered")
                pool = import_envpool().make_gymnasium(self.name, env_seed=list(seeds), **sizes, **self.options)
                pool.observation_space  # noqa: B018  (built on first use, which would warn in the first step)
        except (ValueError, RuntimeError) as error:
            raise self.rejection(error) from error
        return pool

    def rejection(self, error: Exception) -> BadInput:
        reason = str(error).partition("\n")[0]
        return BadInput(f"envpool cannot make {self.name} with the options {self.options}: {reason}")


class PoolEnvs(gym.vector.VectorEnv):
    """A pool whose caller resets each env that ends. Left alone, envpool would do so a step late."""

    def __init__(self, task: PoolTask, threads: int | None, count: int) -> None:
        self.task, self.num_envs, self.threads = task, count, min(count, threads or available_cores())
        self.single_observation_space, self.single_action_space = task.observation_space, task.action_space
        self.render_mode: Any = task.options.get("render_mode")
        mode = gym.vector.AutoresetMode.DISABLED
        self.metadata = {"autoreset_mode": mode, "render_modes": ["rgb_array"], "render_fps": 30}
        self.pool: Any = None

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        """`seed` has one number for each env. It needs a new pool, which may take seconds."""
        if seed is not None or self.pool is None:
            seeds = self.np_random.integers(2**31, size=self.num_envs) if seed is None else np.ravel(seed) % 2**31
            self.pool = self.task.make_pool(seeds.tolist(), self.threads)
        chosen = np.flatnonzero(options["reset_mask"]) if options else np.arange(self.num_envs)
        obs, info = self.pool.reset(chosen.astype(np.int32))
        rows = {"obs": true_observations(obs, self.task.family), "info": own_info(info)}
        self.newest: Any = with_rows(self.newest, chosen, rows) if options else rows
        return self.newest["obs"], self.newest["info"]

    def step(self, actions: Any) -> Any:
        obs, reward, terminated, truncated, info = self.pool.step(actions)
        truncated = truncated | (info["elapsed_step"] >= self.task.config.max_episode_steps)  # some ignore the limit
        obs, info = true_observations(obs, self.task.family), own_info(info)
        if self.task.family in POOL_GAME_FAMILIES:
            has_fewer_lives = info.get("lives", 0) < self.newest["info"].get("lives", 0)
            info["life_lost"] = has_fewer_lives & ~terminated & ~truncated
        self.newest = {"obs": obs, "info": info}
        return obs, reward, terminated, truncated, info

    def render(self) -> Any:
        return self.pool.render()

    def close_extras(self, **_: Any) -> None:
        self.pool = None  # its threads end when it is freed


def own_info(info: dict[str, Any]) -> dict[str, Any]:
    return {key: values for key, values in info.items() if key not in POOL_BOOKKEEPING}


def with_rows(whole: Any, indices: np.ndarray, rows: Any) -> Any:
    """A copy of `whole`, an array or a dict of them, with `rows` in the places `indices`."""
    if isinstance(rows, dict):
        return {key: with_rows(whole[key], indices, part) for key, part in rows.items()}
    whole = whole.copy()
    whole[indices] = rows
    return whole


class PoolEnv(OneOfVector):
    """A pool of one, which any wrapper can reach."""

    def __init__(self, task: PoolTask, args: CommonArgs) -> None:
        super().__init__(PoolEnvs(task, args.threads, vector_size(args)), vector_size(args))
        self.task = task


class PoolGoalEnv(PoolEnv):
    """envpool has no `compute_reward`. These envs pay by the distance to the goal alone, so it can be given here."""

    MAZE_RADIUS = 0.45

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        config, distance = self.task.config, np.linalg.norm(achieved_goal - desired_goal, axis=-1)
        is_sparse = config.reward_type == "sparse"
        if self.task.name.startswith("PointMaze"):
            return (distance <= self.MAZE_RADIUS).astype(float) if is_sparse else np.exp(-distance)
        return -(distance > config.distance_threshold).astype(float) if is_sparse else -distance

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        ends_at_goal = not getattr(self.task.config, "continuing_task", True)
        return (np.linalg.norm(achieved_goal - desired_goal, axis=-1) <= self.MAZE_RADIUS) & ends_at_goal


def import_envpool() -> Any:
    load_system_egl()
    with needs_extra("envpool"):
        import envpool
    return envpool


@functools.cache
def load_system_egl() -> bool:
    """Unless this comes before envpool, MuJoCo mixes the system's EGL with envpool's copy, and exits when it draws."""
    try:
        return sys.platform != "linux" or bool(ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL))
    except OSError:
        return False


def envpool_family(env_id: str) -> str:
    name, known = env_id.removeprefix(ENVPOOL_PREFIX), import_envpool().registration.registry.specs
    if name not in known:
        versions = sorted(other for other in known if other.rpartition("-v")[0] == name)
        advice = did_you_mean(env_id, [ENVPOOL_PREFIX + other for other in versions[-1:] or known])
        raise BadInput(f"envpool has no env named {name}.{advice} envpool.list_all_envs() lists them.")
    return known[name][0].rpartition(".")[2]


def require_pool_option(env_id: str, key: str, value: Any, defaults: Mapping[str, Any]) -> None:
    """C++ would answer a value of the wrong type with a page of signatures, and a size of 0 with a crash."""
    if key in INSTEAD_OF_ENVPOOL_OPTION:
        raise BadInput(f"{env_id} takes no --env-kwargs {key}. {INSTEAD_OF_ENVPOOL_OPTION[key]}")
    allowed = sorted(defaults.keys() - INSTEAD_OF_ENVPOOL_OPTION.keys())
    advice = did_you_mean(key, allowed) or f" It takes {', '.join(allowed)}."
    require(key in allowed, f"{env_id} takes no --env-kwargs {key}.{advice}")
    kind = type(defaults[key])
    if kind in KIND_IN_WORDS:
        fits = type(value) is kind or (kind is float and type(value) is int)
        require(fits, f"--env-kwargs {key} must be {KIND_IN_WORDS[kind]}, not {value!r}.")
    if kind is int and key.endswith(POSITIVE_POOL_OPTIONS):
        require(0 < value < 2**31, f"--env-kwargs {key} must be 1 or more, and below 2³¹, not {value}.")


def true_observation_space(spec: Any, family: str) -> gym.Space:
    space: Any = with_true_bounds(spec.gymnasium_observation_space)
    if family == "minigrid":  # envpool calls the grid of codes a colour image
        space["image"] = spaces.MultiDiscrete(np.broadcast_to(MINIGRID_CODES, space["image"].shape))
        space["mission"] = spaces.Box(0, 1, space["mission"].shape, np.float32)
    if family == "jumanji" and "step_count" in space.spaces:  # some leave out the count of the last observation
        space["step_count"] = spaces.Discrete(max(space["step_count"].n, spec.config.max_episode_steps + 1))
    return space


def true_observations(rows: Any, family: str) -> Any:
    """MiniGrid's mission comes as character codes, which are too large to feed to a network."""
    return rows | {"mission": rows["mission"] / np.float32(255)} if family == "minigrid" else rows


def true_action_space(spec: Any) -> gym.Space:
    space = with_true_bounds(spec.gymnasium_action_space)
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.integer):
        return spaces.MultiDiscrete(space.high.astype(int) - space.low + 1, start=space.low)
    return space


def with_true_bounds(space: gym.Space) -> gym.Space:
    """For no bounds envpool gives C++'s min and max of the type, and the min of a float is the least above zero.

    A Dict's keys are sorted, as Gymnasium's are, so both flatten in one order.
    """
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: with_true_bounds(space[key]) for key in sorted(space)})
    if not isinstance(space, spaces.Box) or not np.issubdtype(space.dtype, np.floating):
        return space
    limits, dtype = np.finfo(space.low.dtype), space.low.dtype.type
    low = np.where((space.low == limits.tiny) | (space.low == limits.min), -np.inf, space.low)
    high = np.where(space.high == limits.max, np.inf, space.high)
    return spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype)

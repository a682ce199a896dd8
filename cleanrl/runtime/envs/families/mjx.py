"""Stepping thousands of MuJoCo Playground envs as one JAX call, whose tensors torch shares through DLPack."""

import importlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from cleanrl.runtime.envs.failures import needs_extra
from cleanrl.runtime.envs.families.gymnasium import following_camera
from cleanrl.runtime.envs.protocol import Batch, Episode, Infos, Outcome
from cleanrl.runtime.errors import NonFinite, notify
from cleanrl.runtime.seeding import derive_seed

# The host looks at the device once in this many steps, to collect finished episodes and to renew the spare starts.
# So an env that ends twice between two visits begins twice from the same start.
STEPS_BETWEEN_VISITS = 16
FILM_HEIGHT, FILM_WIDTH = 240, 320

OnDivergence = Literal["terminate", "truncate", "stop"]  # what it means when an env's physics becomes non-finite


def playground_module(name: str) -> Any:
    with needs_extra("playground"):
        return importlib.import_module(name)


def cuda_jax_requirement() -> str:
    """The two share NVIDIA's libraries, so JAX must be built for the same major release of CUDA as PyTorch."""
    return f"jax[cuda{torch.version.cuda.partition('.')[0]}]" if torch.version.cuda else "jax"


class MjxProgram:
    """An env's compiled functions. They pass states as flat lists of arrays, which JAX dispatches faster than trees.

    Playground's own wrappers lose an episode's last observation. They also either restart every episode from one
    state, or compute a reset in every step. Here each env has a spare start, which takes over when its episode ends.
    """

    def __init__(self, env: Any, episode_length: int, action_repeat: int) -> None:
        self.jax = jax = playground_module("jax")
        self.env, self.action_repeat = env, action_repeat
        self.max_steps = math.ceil(episode_length / action_repeat)  # Playground's length counts repeated actions
        self.reset_one = jax.jit(env.reset)  # so that it is traced once, here and for any number of envs
        example = jax.eval_shape(self.reset_one, jax.random.PRNGKey(0))
        self.layout = jax.tree.structure((example, 0.0, 0))  # the env's state, its score and its length
        self.state_size, *privileged = (part.size for part in observation_parts(example.obs))
        self.privileged_size = sum(privileged)
        self.metric_names = [name for name, metric in example.metrics.items() if not metric.shape]
        self.reset = jax.jit(self.reset_all, static_argnames=("count", "width"))
        self.step = jax.jit(self.step_all, static_argnames=("width", "truncates"))

    def flatten(self, tree: Any) -> list[Any]:
        """Without weak types, which would make the second step compile again."""
        return [self.jax.lax.convert_element_type(leaf, leaf.dtype) for leaf in self.jax.tree.leaves(tree)]

    def observe(self, state: Any, width: int) -> Any:
        return self.jax.numpy.concatenate(observation_parts(state.obs), -1)[..., :width].astype("float32")

    def reset_all(self, key: Any, count: int, width: int) -> tuple[list[Any], Any]:
        jax = self.jax
        states = jax.vmap(self.reset_one)(jax.random.split(key, count))
        scores, lengths = jax.numpy.zeros(count, "float32"), jax.numpy.zeros(count, "int32")
        return self.flatten((states, scores, lengths)), self.observe(states, width)

    def step_all(
        self, states: list[Any], spares: list[Any], actions: Any, width: int, truncates: bool = False
    ) -> tuple[Any, ...]:
        def step(current: tuple[Any, Any, Any], spare: Any, action: Any) -> tuple[Any, ...]:
            return self.step_one(*current, spare[0], action, width, truncates)

        after, *results = self.jax.vmap(step)(self.layout.unflatten(states), self.layout.unflatten(spares), actions)
        return self.flatten(after), *results

    def step_one(
        self, state: Any, score: Any, length: Any, spare: Any, action: Any, width: int, truncates: bool = False
    ) -> tuple[Any, ...]:
        jnp = self.jax.numpy
        last_finite_obs = self.observe(state, width) if truncates else 0
        state, reward, terminated = self.repeat_action(state, action)
        next_obs = self.observe(state, width)
        # Among thousands of envs, one's physics blows up now and then.
        diverged = ~(jnp.isfinite(next_obs).all() & jnp.isfinite(reward))
        next_obs = jnp.where(diverged, last_finite_obs, next_obs)
        reward = jnp.where(diverged, 0, reward).astype("float32")
        score, length = score + reward, length + 1
        terminated = jnp.where(diverged, not truncates, terminated)
        truncated = (length >= self.max_steps) | (diverged & truncates)
        ended = terminated | truncated
        metrics = (state.metrics[name] for name in self.metric_names)
        report = jnp.array([ended, score, length, diverged, *metrics], "float32")

        # Warp keeps the contacts of all envs in one array, which only `Data.where` knows to leave alone.
        data = state.data.where(ended, spare.data)
        rest = (part.replace(data=None) for part in (spare, state))
        state = self.jax.tree.map(lambda new, old: jnp.where(ended, new, old), *rest).replace(data=data)
        after = state, jnp.where(ended, 0, score), jnp.where(ended, 0, length)
        return after, report, self.observe(state, width), reward, next_obs, terminated, truncated

    def repeat_action(self, state: Any, action: Any) -> tuple[Any, Any, Any]:
        """The last state, the reward up to any ending, and whether there was one."""

        def once(state: Any, _: None) -> tuple[Any, tuple[Any, Any]]:
            state = self.env.step(state, action)
            return state, (state.reward, state.done > 0)

        if self.action_repeat == 1:
            state, (reward, done) = once(state, None)
            return state, reward, done
        state, (rewards, dones) = self.jax.lax.scan(once, state, length=self.action_repeat)
        ended_before = dones.cumsum() - dones > 0
        return state, rewards.sum(where=~ended_before), dones.any()


def observation_parts(obs: Any) -> list[Any]:
    return [obs[key] for key in ("state", "privileged_state") if key in obs] if isinstance(obs, Mapping) else [obs]


class MjxInfos(Sequence[dict[str, float]]):
    """Each env's metrics from one step. They stay on the device unless they are read."""

    def __init__(self, names: list[str], report: Any) -> None:
        self.names, self.report = names, report

    def __len__(self) -> int:
        return len(self.report)

    def __getitem__(self, index: Any) -> Any:
        return dict(zip(self.names, np.asarray(self.report)[index, 3:].tolist(), strict=True))

    def column(self, name: str) -> Tensor:
        return torch.from_dlpack(self.report)[:, 3 + self.names.index(name)]


class MjxBatch(Batch):
    """`count` copies of a Playground env, whose observations are the first `width` numbers of state and privileged."""

    steps_tensors = True

    def __init__(
        self, program: MjxProgram, count: int, width: int, seed: int, device: torch.device, on_divergence: OnDivergence
    ) -> None:
        self.on_divergence = on_divergence
        self.program, self.count, self.width, self.seed, self.device = program, count, width, seed, device
        self.jax = program.jax
        self.jax_device = self.jax.devices()[0]
        on_gpu = self.jax_device.platform == "gpu"
        self.own_device = torch.device("cuda", self.jax_device.local_hardware_id) if on_gpu else torch.device("cpu")
        if device.type == "cuda" and not on_gpu:
            notify(f'JAX has no GPU, so Playground runs on the CPU. For a GPU: pip install "{cuda_jax_requirement()}"')
        self.info_names = ["diverged", *program.metric_names]
        self.steps = self.draws = 0
        self.reports: list[Any] = []  # one for each step whose episodes have not been collected
        self.has_diverged = False
        self.renderer: Any = None

    def draw_starts(self, number: int) -> tuple[list[Any], Any]:
        # Both words of the key are derived, and each env gets its own split of it.
        key = np.array([derive_seed(self.seed, number, word) for word in range(2)], np.uint32)
        return self.program.reset(self.jax.device_put(key, self.jax_device), count=self.count, width=self.width)

    def renew_spares(self) -> None:
        self.draws += 1
        self.spares, self.spares_are_used = self.draw_starts(self.draws)[0], False

    def reset(self) -> np.ndarray:
        self.states, obs = self.draw_starts(self.draws)
        self.renew_spares()
        return np.array(obs)

    def first_infos(self) -> Infos:
        return [{}] * self.count

    def info_column(self, infos: Any, key: str) -> Tensor:
        return infos.column(key).to(self.device) if isinstance(infos, MjxInfos) else infos[0][key]

    def step(self, actions: Tensor) -> Outcome:
        """On a GPU this only queues the work, unless it is time to collect the episodes."""
        if self.steps % STEPS_BETWEEN_VISITS == 0 and self.spares_are_used:
            self.renew_spares()
        actions = actions.detach().to(self.own_device, torch.float32).reshape(self.count, -1).contiguous()
        self.states, report, *results = self.program.step(
            self.states,
            self.spares,
            self.jax.dlpack.from_dlpack(actions),
            width=self.width,
            truncates=self.on_divergence == "truncate",
        )
        self.steps += 1
        self.reports.append(report)
        infos = MjxInfos(self.info_names, report)
        obs, reward, next_obs, terminated, truncated = (torch.from_dlpack(part).to(self.device) for part in results)
        waits_anyway = self.device.type == "cpu" or self.renderer is not None
        episodes = self.held_episodes() if waits_anyway or self.steps % STEPS_BETWEEN_VISITS == 0 else []
        return Outcome(obs, next_obs, reward, terminated, truncated, infos, infos, episodes)

    def held_episodes(self) -> list[Episode]:
        """Those that ended since the last call. This waits for the device."""
        reports, self.reports, episodes = self.jax.device_get(self.reports), [], []
        for later_steps, report in zip(reversed(range(len(reports))), reports, strict=True):
            for index in np.flatnonzero(report[:, 0]).tolist():
                _, score, length, *values = report[index].tolist()
                # The reward's terms on an episode's last step say little, and there are up to two dozen.
                info = {
                    name: value
                    for name, value in zip(self.info_names, values, strict=True)
                    if "success" in name or not name.startswith("reward/")
                }
                episodes.append(Episode(score, int(length), info, index, later_steps * self.count))
        self.spares_are_used |= bool(episodes)
        if any(episode.info["diverged"] for episode in episodes):
            self.answer_divergence()
        return episodes

    def answer_divergence(self) -> None:
        if self.on_divergence == "stop":
            raise NonFinite(
                f"An env's physics became non-finite by step {self.steps * self.count}. To learn on through that, "
                "give --on-divergence terminate or --on-divergence truncate."
            )
        if not self.has_diverged:
            meaning = "cut short" if self.on_divergence == "truncate" else "terminated, with no more reward to come"
            notify(f"An env's physics became non-finite, so its episode counts as {meaning}. See episode/diverged.")
        self.has_diverged = True

    def render(self) -> np.ndarray:
        """Playground's own `render` makes a new OpenGL context for every frame."""
        mujoco, model = playground_module("mujoco"), self.program.env.mj_model
        self.renderer = self.renderer or mujoco.Renderer(model, FILM_HEIGHT, FILM_WIDTH)
        data, simulated = mujoco.MjData(model), self.program.layout.unflatten(self.states)[0].data
        for name in ("qpos", "qvel", "mocap_pos", "mocap_quat"):
            getattr(data, name)[:] = np.asarray(getattr(simulated, name))[0]
        mujoco.mj_forward(model, data)
        self.renderer.update_scene(data, following_camera(model))
        return self.renderer.render()

    def history(self) -> Any:
        counters = {"steps": self.steps, "draws": self.draws, "spares_are_used": self.spares_are_used}
        return counters | {"states": [np.array(leaf) for leaf in self.states]}

    def rebuild(self, history: Any, expected_obs: np.ndarray) -> bool:
        """False if the state is another backend's or another release's."""
        saved = [np.asarray(leaf) for leaf in history["states"]]
        if [leaf.shape for leaf in saved] != [leaf.shape for leaf in self.states]:
            return False
        self.states = self.jax.device_put(saved, self.jax_device)
        self.steps, self.draws, self.spares_are_used = history["steps"], history["draws"], history["spares_are_used"]
        self.spares = self.draw_starts(self.draws)[0]
        return True

    def restart(self, history: Any) -> np.ndarray:
        self.steps, self.draws = history["steps"], history["draws"] + 1
        return self.reset()

    def close(self) -> None:
        if self.renderer is not None:
            self.renderer.close()

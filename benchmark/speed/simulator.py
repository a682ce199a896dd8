"""Time a work's envs alone, on random actions: python -m benchmark.speed.simulator WORK SECONDS"""

import importlib
import itertools
import sys

import gymnasium as gym

from benchmark.speed.works import WORKS, Stopwatch


def time_simulator(name: str, seconds: float) -> None:
    work = WORKS[name]._replace(warm_up_steps=0, steps=0)
    script = importlib.import_module(f"cleanrl.{work.script}")
    env = script.make_env(script.Args(env_id=work.env_id, num_envs=work.num_envs))
    is_vector = isinstance(env, gym.vector.VectorEnv)  # any other is one env, and n of them take n times as long
    stopwatch = Stopwatch(work, seconds)
    env.reset()
    for count, action in enumerate(itertools.cycle([env.action_space.sample() for _ in range(1000)])):
        _, _, terminated, truncated, _ = env.step(action)
        if not is_vector and (terminated or truncated):
            env.reset()
        if count % 100 == 0:
            stopwatch.tick(count * (work.num_envs if is_vector else 1))


if __name__ == "__main__":
    time_simulator(sys.argv[1], float(sys.argv[2]))

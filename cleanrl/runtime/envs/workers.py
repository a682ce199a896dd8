"""Playing envs in other processes, one or several in each, for --subprocess-envs."""

import contextlib
import itertools
import multiprocessing
import multiprocessing.connection
import signal
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium as gym

from cleanrl.runtime.envs.failures import EnvFailure, blame_env, error_in_words, one_too_many, require_room
from cleanrl.runtime.envs.stepping import Player
from cleanrl.runtime.errors import Failure
from cleanrl.runtime.seeding import derive_seed, seed_globals

WORKER_BYTES = 160_000_000  # what a process that has imported PyTorch does not share with the others


class Share(gym.Env):
    """The players of one process, as the env that Gymnasium's pool wants there."""

    observation_space = action_space = gym.spaces.Discrete(1)

    def __init__(self, make_env: Callable[[], gym.Env], seed: int, indices: range) -> None:
        self.players: list[Player] = []
        self.failure: Failure | None = None  # told at the first call, since a process that dies prints a traceback
        if not multiprocessing.parent_process():  # the pool builds one here too, only to read its spaces
            return
        # Ctrl-C and schedulers signal the whole group, and the parent needs its envs for one last checkpoint.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        seed_globals(derive_seed(seed, indices[0], "process"))
        try:
            self.players.extend(Player(make_env(), seed, index) for index in indices)
        except Exception as error:
            self.failure = one_too_many(error)

    def serve(self, method: str, *arguments: Any) -> list[Any]:
        """An env's exception may not survive pickling, so only its words are sent."""
        if self.failure:
            raise self.failure
        try:
            return [getattr(player, method)(*arguments) for player in self.players]
        except Failure:
            raise
        except Exception as error:
            raise EnvFailure(f"The env raised {error_in_words(error)}") from None

    def close(self) -> None:
        for player in self.players:
            player.close()


class QuietPool(gym.vector.AsyncVectorEnv):
    def _raise_if_errors(self, successes: Any) -> None:
        """Gymnasium's own would first print each worker's traceback."""
        if not all(successes):
            raise self.error_queue.get()[2]


class RemotePlayers:
    def __init__(self, make_env: Callable[[], gym.Env], count: int, seed: int, processes: int) -> None:
        require_room(processes, WORKER_BYTES, "process of --subprocess-envs")
        bounds = [count * share // processes for share in range(processes + 1)]
        self.shares = list(itertools.starmap(range, itertools.pairwise(bounds)))
        makers = [partial(Share, make_env, seed, indices) for indices in self.shares]
        others = set(multiprocessing.active_children())
        try:
            self.pool = QuietPool(makers, shared_memory=False, context="spawn")
        except BaseException:
            for process in set(multiprocessing.active_children()) - others:
                process.kill()  # or this process would wait for them on exit
            raise

    def call(self, method: str, *arguments: Any) -> Sequence[Any]:
        try:
            return list(itertools.chain(*self.pool.call("serve", method, *arguments)))
        except (EOFError, ConnectionError) as error:
            raise EnvFailure(self.who_died()) from error
        except Exception as error:  # such as an info that cannot be pickled
            blame_env(error)
            raise

    def who_died(self) -> str:
        workers: dict[Any, Any] = {process.sentinel: process for process in self.pool.processes}
        for sentinel in multiprocessing.connection.wait(list(workers), timeout=3):
            process = workers[sentinel]
            process.join()
            code = process.exitcode or 0
            how = f"was killed by signal {-code}" if code < 0 else f"died with exit status {code}"
            return f"The process of env {self.shares[self.pool.processes.index(process)][0]} {how}."
        return "The process of an env stopped answering."

    def close(self) -> None:
        # Gymnasium's own close waits for ever on a worker that is stuck or ignores SIGTERM.
        self.pool.closed = True
        for pipe in filter(None, self.pool.parent_pipes):
            with contextlib.suppress(OSError):
                pipe.send(("close", None))
        for process in self.pool.processes:
            process.join(timeout=3)
            process.kill()

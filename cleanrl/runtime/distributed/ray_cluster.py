"""Joining a Ray cluster that is already running."""

import contextlib
import logging
import re
import signal
import socket
from collections.abc import Iterator

from cleanrl.runtime.distributed.local_ray import require_ray
from cleanrl.runtime.errors import BadInput

SECONDS_TO_ANSWER = 5


def require_ray_address(address: str) -> None:
    """Ray itself would try a wrong address for minutes."""
    if address == "auto":
        return
    if not (parts := re.fullmatch(r"\[?([\w.:-]+?)\]?:(\d{1,5})", address)) or int(parts[2]) > 65_535:
        raise BadInput("--ray-address takes auto, or the HOST:PORT that `ray start --head` prints, with no ray://.")
    try:
        socket.create_connection((parts[1], int(parts[2])), SECONDS_TO_ANSWER).close()
    except (OSError, UnicodeError) as error:
        raise BadInput(f"No Ray cluster answers at {address} ({error}). Start one with `ray start --head`.") from error


@contextlib.contextmanager
def joined_ray(address: str) -> Iterator[None]:
    """What this process starts on the cluster ends with it, however it ends."""
    require_ray()
    require_ray_address(address)
    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        try:
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise BadInput(f"Cannot join Ray at {address}: {reason} Run this on one of its nodes.") from error
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray replaces it
        yield
    finally:
        ray.shutdown()

"""Turning Ctrl-C and SIGTERM into a request to stop at the next checkpoint."""

import signal
import threading
from types import FrameType


class StopRequest:
    """`signal_number` is 0 until a signal comes. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.signal_number = 0
        self.previous = {}
        if threading.current_thread() is threading.main_thread():
            self.previous = {number: signal.signal(number, self.handle) for number in (signal.SIGINT, signal.SIGTERM)}

    def handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT == self.signal_number:
            raise KeyboardInterrupt
        self.signal_number = number

    def close(self) -> None:
        for number, handler in self.previous.items():
            signal.signal(number, handler)

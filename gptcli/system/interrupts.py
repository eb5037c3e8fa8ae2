"""Handle Ctrl-C, SIGTERM and a closed terminal: stop at once, or let the training loop save a checkpoint first."""

import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gptcli.errors import Interrupted


@dataclass
class StopRequest:
    signal_number: int = 0


@contextmanager
def _handled_by(handler: Callable[[int], None]) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    if hasattr(signal, "SIGBREAK"):  # Windows: Ctrl-Break, and a closed console
        numbers.append(signal.SIGBREAK)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {number: signal.signal(number, lambda number, frame: handler(number)) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


@contextmanager
def stopping_at_once() -> Iterator[None]:
    """Raise Interrupted on a signal. Outside the training loop there is nothing to save first."""

    def stop(number: int) -> None:
        if any("importlib._bootstrap" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)):
            signal.signal(number, signal.SIG_DFL)  # an exception in the middle of torch's import aborts the process
            signal.raise_signal(number)
        raise Interrupted("Stopped. Run the same command to continue from what was saved.", number)

    with _handled_by(stop):
        yield


@contextmanager
def stopping_on_request() -> Iterator[StopRequest]:
    """Record a signal as a request to stop, which the training loop polls. A second Ctrl-C stops at once."""
    request = StopRequest()

    def note(number: int) -> None:
        if request.signal_number == number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal_number = number

    with _handled_by(note):
        yield request

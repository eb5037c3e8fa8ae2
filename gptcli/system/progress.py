"""Progress reporting. Nothing is shown until a front end installs a display. Messages go to `logging` instead."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

Advance = Callable[[float, str], None]  # (work done so far, a short status such as the loss)
Display = Callable[[str, float | None, float], AbstractContextManager[Advance]]


@contextmanager
def _show_nothing(title: str, total: float | None, done: float) -> Iterator[Advance]:
    yield lambda done, status: None


_display: Display = _show_nothing


@contextmanager
def shown_by(display: Display | None) -> Iterator[None]:
    global _display
    before, _display = _display, display or _show_nothing
    try:
        yield
    finally:
        _display = before


@contextmanager
def quietly(shows_progress: bool = False) -> Iterator[None]:
    """Suppress the messages and the progress of work that is only a part of another job."""
    logger = logging.getLogger("gptcli")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with shown_by(_display if shows_progress else None):
            yield
    finally:
        logger.setLevel(level)


def track(title: str, total: float | None, done: float = 0) -> AbstractContextManager[Advance]:
    return _display(title, total, done)

"""The ways a job fails. Each message names the cause and the way out."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(Exception):
    """The input or the settings are wrong. The command line exits with 2."""


class Unavailable(UsageError):
    """Data or a model is not on this machine and cannot be downloaded."""


class DifferentRun(UsageError):
    """The folder holds a run with other settings or inputs."""

    def __init__(self, cause: str, hint: str) -> None:
        super().__init__(cause, hint)  # both, so that it can be pickled for the other processes
        self.cause = cause

    def __str__(self) -> str:
        return " ".join(self.args)


class RunError(Exception):
    """A run that started could not finish. The command line exits with 1."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, which was saved first. The command line exits with 128 plus the signal's number."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known word, or lists them all."""
    names = list(known)
    nearest = get_close_matches(word, names, n=1)
    return f'Did you mean "{nearest[0]}"?' if nearest else f"Choose from: {', '.join(names)}."

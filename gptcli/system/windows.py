"""Renaming files, quoting commands and detecting closed pipes, which all work differently on Windows."""

import errno
import platform
import re
import shlex
import time
from collections.abc import Iterable
from pathlib import Path

_SECONDS_BETWEEN_TRIES = (0.01, 0.05, 0.2, 0.5, 1, 2, 4)


def is_windows() -> bool:
    return platform.system() == "Windows"


def rename(source: Path, target: Path) -> None:
    """Rename, over any file that is there. Windows refuses while another process reads either, so wait for that."""
    for seconds in _SECONDS_BETWEEN_TRIES if is_windows() else ():
        try:
            source.replace(target)
            return
        except PermissionError:
            time.sleep(seconds)
    source.replace(target)


def command_line(words: Iterable[object]) -> str:
    """Return a command for the user to paste. cmd.exe knows only double quotes, which PowerShell takes too."""
    if not is_windows():
        return shlex.join(map(str, words))
    escaped = (str(word).replace('"', '""') for word in words)
    return " ".join(word if re.fullmatch(r"[\w=:./\\-]+", word) else f'"{word}"' for word in escaped)


def is_reader_gone(error: OSError) -> bool:
    """Tell whether a write failed because its pipe or terminal is closed."""
    return error.errno in (errno.EPIPE, errno.EIO) or (is_windows() and error.errno == errno.EINVAL)

"""Terminal output: progress and errors go to standard error, and results to standard output."""

import json
import logging
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TextIO

import typer
from rich import box
from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text
from typer.core import TyperCommand, TyperGroup

from gptcli.errors import RunError, UsageError
from gptcli.system import progress
from gptcli.system.interrupts import stopping_at_once
from gptcli.system.windows import command_line, is_reader_gone

_LOG_LINE_SECONDS = 15
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Output(NamedTuple):
    """What a command returns: its result for --json, a report to read, and any failure that makes it exit with 1."""

    result: Any
    report: list[Any]
    failure: str | None = None


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuse a flag that takes one value and is given twice. The parser would keep only the last value."""
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for flag in given:
            takes_one_value = not flag.multiple and not getattr(flag, "is_flag", False)
            if takes_one_value and given.count(flag) > 1 and not ctx.resilient_parsing:
                with job(ctx):
                    raise UsageError(f"{flag.opts[0]} takes one value, but was given more than once.")
        return super().parse_args(ctx, args)

    def get_params(self, ctx: Any) -> list[Any]:
        parameters = super().get_params(ctx)
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""  # Typer would show <bool>, as if the flag took a value
        return parameters


class Group(TyperGroup, Command):
    pass


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def literal(text: object, style: str = "") -> Text:
    """Wrap a user's text so that neither Rich's markup nor a terminal's escape sequences are interpreted."""
    return Text(_CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], str(text)), style=style)


def table(header: list[str], rows: list[list[str]], left: int = 1) -> Table:
    """Build a table whose first `left` columns are aligned left, and the others right."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for number, name in enumerate(header):
        result.add_column(literal(name), justify="left" if number < left else "right", overflow="fold")
    for row in rows:
        result.add_row(*map(literal, row))
    return result


def show(*items: RenderableType, stderr: bool = False) -> None:
    if not is_main_process():
        return
    console = _errors if stderr else _console(stderr=False)
    for item in items:
        console.print(literal(item) if isinstance(item, str) else item, soft_wrap=isinstance(item, str | Text))


def show_json(value: dict[str, Any]) -> None:
    if is_main_process():
        print(json.dumps(value, allow_nan=False))


def next_step(*words: object) -> Text:
    return Text.assemble("Next: ", literal(command_line(words), "bold cyan"))


@contextmanager
def job(context: typer.Context, debug: bool = False) -> Iterator[None]:
    """Show a job's messages and progress, and turn its failure into a short message and an exit status."""
    debug = debug or bool(context.obj)
    handler = _Handler()
    # The Hub client's HTTP module says when it waits before a retry, which can take minutes under a rate limit.
    levels = {logging.getLogger("gptcli"): "INFO", logging.getLogger("huggingface_hub.utils._http"): "WARNING"}
    for logger, level in levels.items():
        logger.setLevel(level)
        logger.propagate = False
        logger.addHandler(handler)
    display = _live_bar if _errors.is_terminal and not _errors.is_dumb_terminal else _log_lines
    try:
        with warnings.catch_warnings(), stopping_at_once(), progress.shown_by(display if is_main_process() else None):
            if not debug:
                _quiet_libraries()
            yield
    except (Exception, KeyboardInterrupt) as error:
        if debug or isinstance(error, typer.Exit):
            raise
        message, status = _explain(error)
        if not is_main_process():
            time.sleep(3)  # if the main process failed too, it says so, and the launcher then ends this one
        _errors.print(Text.assemble(("Error: " if status < 128 else "", "bold red"), literal(message)), soft_wrap=True)
        raise typer.Exit(status) from None
    finally:
        for logger in levels:
            logger.removeHandler(handler)
            logger.propagate = True


def _explain(error: BaseException) -> tuple[str, int]:
    if isinstance(error, KeyboardInterrupt):
        return str(error) or "Stopped.", 128 + getattr(error, "signal_number", 2)
    if isinstance(error, UsageError | RunError):
        return str(error), 2 if isinstance(error, UsageError) else 1
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}{f': {error.filename}' if error.filename else ''}.", 1
    memory = sys.modules.get("gptcli.system.memory")  # not imported here, as it would bring in torch
    if memory and memory.is_out_of_memory(error):
        return "Out of memory. Close other programs, use a smaller model, or on a GPU add --device cpu.", 1
    return f"{type(error).__name__}: {error}\nAdd --debug to see where it happened.", 1


def _quiet_libraries() -> None:
    warnings.simplefilter("ignore")
    for library in ("TRANSFORMERS", "DATASETS", "HF_HUB"):
        os.environ.setdefault(f"{library}_VERBOSITY", "error")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    if not _errors.is_terminal:  # in a terminal, a download's progress is worth seeing
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    for name in ("matplotlib", "accelerate", "torch"):
        logging.getLogger(name).setLevel(logging.ERROR)


def _console(*, stderr: bool) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=None if is_terminal else 200)


_errors = _console(stderr=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = ("Warning: ", "yellow") if record.levelno >= logging.WARNING else ""
        show(Text.assemble(prefix, literal(record.getMessage())), stderr=True)


_bars = Progress(
    TextColumn("{task.description}", markup=False),
    BarColumn(bar_width=20),
    TextColumn("{task.fields[status]}", markup=False),
    TimeRemainingColumn(compact=True),
    TextColumn("left"),
    console=_errors,
    transient=True,
    refresh_per_second=4,
    redirect_stdout=False,
)


@contextmanager
def _live_bar(title: str, total: float | None, done: float) -> Iterator[progress.Advance]:
    task = _bars.add_task(literal(title).plain, total=total, completed=int(done), status="")
    _bars.start()
    try:
        yield lambda done, status: _bars.update(task, completed=done, status=status)
    finally:
        _bars.remove_task(task)
        if not _bars.tasks:
            _bars.stop()


@contextmanager
def _log_lines(title: str, total: float | None, first: float) -> Iterator[progress.Advance]:
    began = shown = time.monotonic()

    def advance(done: float, status: str) -> None:
        nonlocal shown
        now = time.monotonic()
        if now - shown >= _LOG_LINE_SECONDS and total and done > first:
            left = timedelta(seconds=round((now - began) * max(total - done, 0) / (done - first)))
            show(f"{title}: {min(done / total, 1):.0%}  {status}  {left} left", stderr=True)
            shown = now

    yield advance


class UnbreakableStream:
    """A wrapper of standard output or error that ignores a closed pipe or terminal, so that a run carries on."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._try(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            if not is_reader_gone(error):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())

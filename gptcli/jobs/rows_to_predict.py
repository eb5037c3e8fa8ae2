"""What `predict` is given, as a table: a file, rows in memory, plain texts, or standard input."""

import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager, suppress
from io import BufferedIOBase
from pathlib import Path
from tempfile import TemporaryDirectory

from gptcli.data.own.columns import TEXT_WORDS
from gptcli.data.own.new_files import open_for, text_columns_of
from gptcli.data.tasks.examples import FileFlags
from gptcli.data.tasks.recipe import Task
from gptcli.errors import UsageError
from gptcli.records import as_list
from gptcli.tables import Row, Rows, Table, fold
from gptcli.tables.cells import excerpt
from gptcli.tables.text import open_text

log = logging.getLogger(__name__)

_LIKE_A_FILE_NAME = re.compile(r"\.[A-Za-z]\w{1,6}\Z|\A\S*[/\\]\S*\Z")
_START_OF_JSON_OR_PARQUET = re.compile(r"\s*(\[\s*)?\{|PAR1")


@contextmanager
def open_rows(
    task: Task, source: Rows | None, text: str | Sequence[str] | None, flags: FileFlags
) -> Iterator[tuple[Table, FileFlags]]:
    """Yield the table, and the flags that find its texts."""
    if (source is None) == (text is None):
        raise UsageError("Give one of these: a file, - for standard input, or --text.")
    if isinstance(source, BufferedIOBase):
        with TemporaryDirectory(prefix="gptcli-") as folder:
            yield _open_stream(task, source, Path(folder, "stdin"), flags)
        return
    if isinstance(source, Iterator):
        source = list(source)
    if source is None:
        yield _open_texts(task, as_list(text))
    elif isinstance(source, str) and not _is_file_name(source):
        yield _open_texts(task, [source])
    elif isinstance(source, Sized) and len(source) == 0:
        yield _open_texts(task, [])
    else:
        yield open_for(task, source, flags), flags


def _is_file_name(source: str) -> bool:
    """What only looks like a file's name is refused, as it may be a mistyped one."""
    if os.path.exists(source):  # noqa: PTH110 (Path.exists raises an error for a long text)
        return True
    if _LIKE_A_FILE_NAME.search(source):
        raise UsageError(f"There is no file {excerpt(source)}. Check the path. If it is a text, put it in a list.")
    return False


def _open_texts(task: Task, texts: list[str]) -> tuple[Table, FileFlags]:
    """For a model that reads pairs, every two texts are a row."""
    if task.format == "multiple-choice":
        if texts:
            raise UsageError("This model chooses among answers, so a text alone is not enough. Give it a table.")
        return _table_of(["text", "choices"], []), FileFlags(text_columns=["text"], choice_columns=["choices"])
    columns = ["text"] if task.format == "classification" else ["text_1", "text_2"]
    if len(texts) % len(columns):
        raise UsageError("This model reads a pair of texts. Give --text twice, once for each.")
    rows = [texts[start : start + len(columns)] for start in range(0, len(texts), len(columns))]
    return _table_of(columns, rows), FileFlags(text_columns=columns)


def _table_of(columns: list[str], rows: Iterable[Sequence[str]]) -> Table:
    records = [Row(number, dict(zip(columns, cells, strict=True))) for number, cells in enumerate(rows, 1)]
    return Table(Path("--text"), columns, lambda: iter(records), unit="row", keeps_blank_rows=True)


def _open_stream(task: Task, stream: BufferedIOBase, path: Path, flags: FileFlags) -> tuple[Table, FileFlags]:
    """A table is read more than once, so the stream is copied to `path` first."""
    with path.open("wb") as file:
        shutil.copyfileobj(stream, file)
    if not _holds_plain_lines(task, path, flags):
        return open_for(task, path, flags), flags
    log.info("Reading each line as one text. If standard input is a table, name its text's column with --text-column.")

    def read() -> Iterator[Row]:
        with open_text(path, flags.encoding) as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    yield Row(number, {"text": line.removesuffix("\n")})

    return Table(path, ["text"], read, reading=flags.reading), FileFlags(text_columns=["text"])


def _holds_plain_lines(task: Task, path: Path, flags: FileFlags) -> bool:
    """It is a table if the model or a flag needs one, if it is JSON or binary, or if its header names the text."""
    if task.format != "classification" or flags.text_columns or flags.separator:
        return False
    with suppress(UsageError), open_text(path, flags.encoding) as file:
        start = file.read(65_536).lstrip()
        if _START_OF_JSON_OR_PARQUET.match(start):
            return False
        rows = [{fold(cell.strip('" ')) for cell in re.split(r"[,;\t|]", line)} for line in start.split("\n")[:10]]
        own_names = {fold(name) for name in text_columns_of(task) if not name.isdecimal()}
        is_below_a_title = any(len(row) > 1 and row & own_names for row in rows)
        return flags.no_header or not (rows[0] & (own_names | TEXT_WORDS) or is_below_a_title)
    return False

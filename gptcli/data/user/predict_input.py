"""Open the input of `predict` as a table: a file, rows in memory, plain texts, or standard input."""

import logging
import re
import shutil
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path
from tempfile import TemporaryDirectory

from gptcli.data.tasks.examples import FileFlags
from gptcli.data.tasks.recipe import Task
from gptcli.data.user.columns import TEXT_WORDS
from gptcli.data.user.new_files import open_for, text_columns_of
from gptcli.errors import UsageError
from gptcli.records import as_list
from gptcli.tables import Row, Rows, Table
from gptcli.tables.reader import START_OF_JSON
from gptcli.tables.text import open_binary, open_text, read_lines

log = logging.getLogger(__name__)


@contextmanager
def open_rows(
    task: Task, source: Rows | None, text: str | Sequence[str] | None, flags: FileFlags
) -> Iterator[tuple[Table, FileFlags]]:
    """Yield the table, and the flags that find its texts."""
    if text is not None and flags != FileFlags():
        raise UsageError("The flags for columns and for reading files do not apply to --text. Leave them out.")
    if isinstance(source, BufferedIOBase):
        with TemporaryDirectory(prefix="gptcli-") as folder:  # A table is read more than once.
            with Path(folder, "stdin").open("wb") as file:
                shutil.copyfileobj(source, file)
            yield _open_standard_input(task, Path(folder, "stdin"), flags)
        return
    source = list(source) if isinstance(source, Iterator) else source
    if source is None or (isinstance(source, Sized) and len(source) == 0):
        yield _open_texts(task, [] if text is None else as_list(text))
    else:
        yield open_for(task, source, flags), flags


def _open_texts(task: Task, texts: list[str]) -> tuple[Table, FileFlags]:
    """Make each text a row or, for a model that reads pairs, every two texts."""
    choices = ["choices"] if task.format == "multiple-choice" else []
    if choices and texts:
        raise UsageError("This model chooses among answers, so a text alone is not enough. Give it a table.")
    columns = ["text"] if choices or task.format == "classification" else ["text_1", "text_2"]
    if len(texts) % len(columns):
        raise UsageError("This model reads a pair of texts. Give --text twice, once for each.")
    groups = [texts[start : start + len(columns)] for start in range(0, len(texts), len(columns))]
    rows = [Row(number, dict(zip(columns, cells, strict=True))) for number, cells in enumerate(groups, 1)]
    table = Table(Path("--text"), columns + choices, rows.__iter__, unit="row", keeps_blank_rows=True)
    return table, FileFlags(text_columns=columns, choice_columns=choices)


def _open_standard_input(task: Task, path: Path, flags: FileFlags) -> tuple[Table, FileFlags]:
    """Read one text from each line, blank ones included, unless the model or a flag needs a table or it is one."""
    if task.format != "classification" or flags.text_columns or flags.separator or _is_table(task, path, flags):
        table = open_for(task, path, flags)
        table.keeps_blank_rows = True
        return table, flags
    log.info("Reading each line as one text. If standard input is a table, name its text's column with --text-column.")

    def read() -> Iterator[Row]:
        for number, line in enumerate(read_lines(path, flags.encoding), 1):
            yield Row(number, {"text": line.rstrip("\r\n")})

    table = Table(path, ["text"], read, reading=flags.reading, keeps_blank_rows=True)
    return table, flags.model_copy(update={"text_columns": ["text"]})


def _is_table(task: Task, path: Path, flags: FileFlags) -> bool:
    """Match Parquet, xlsx, JSON objects, and lines below a header in which a field is exactly a text column's name."""
    with open_binary(path) as file:
        if file.read(4) in (b"PAR1", b"PK\x03\x04"):
            return True
    with open_text(path, flags.encoding) as stream:
        start = stream.read(65_536)
    first, _, rest = start.casefold().partition("\n")
    fields = re.split(r"[,;\t|]", first.replace('"', ""))
    names = {name.casefold() for name in text_columns_of(task) if not name.isdecimal()}
    names |= TEXT_WORDS if len(fields) > 1 else {"text"}
    return not flags.no_header and bool(START_OF_JSON.match(start) or (rest and names.intersection(fields)))

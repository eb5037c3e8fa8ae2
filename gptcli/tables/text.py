"""Open a text file, compressed or not, in the encoding that the user names or that chardet detects."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import chardet

from gptcli.errors import UsageError
from gptcli.system.files import refuse_lfs_pointer
from gptcli.tables.cells import MAX_FIELD_CHARACTERS, TOO_LONG

_TABLE_SUFFIXES = {".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".xlsx"}
HOW_TO_NAME_AN_ENCODING = "If its letters come out wrong, name the right one with --encoding."
_SAMPLE_BYTES = 1_000_000
# Unicode, and the code pages that Windows saves in. Among all that chardet knows, a lone ’ passes for MacRoman.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_ENCODINGS += ["cp874", "cp932", "cp949", "gb18030", "big5hkscs", *(f"cp{page}" for page in range(1250, 1257))]


def unpacked_name(path: Path) -> Path:
    return Path(re.sub(r"(?i)(?<=.)\.(gz|bz2|xz|zst|zstd)$", "", path.name))


def content_suffix(path: Path) -> str:
    """Return the suffix of what a file holds, in lower case: ".csv" for both a.CSV and a.csv.gz."""
    return unpacked_name(path).suffix.lower()


def table_suffix(path: Path) -> str:
    """Return the suffix of a file that is named as a table, and "" for any other."""
    return suffix if (suffix := content_suffix(path)) in _TABLE_SUFFIXES else ""


def detect_encoding(path: Path) -> str | None:
    """Detect a file's encoding from its first megabyte. None means that it is not text."""
    with open_binary(path) as file:
        start = file.read(_SAMPLE_BYTES)
    name = chardet.detect(start, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
    return "utf-8" if name in ("ascii", "utf-8-sig") else name


def guessed_code_page(path: Path) -> str | None:
    """Return the encoding of a file that is not Unicode. It may be the wrong one, so the user is told."""
    found = detect_encoding(path)
    return found if found and not found.startswith("utf") else None


@contextmanager
def open_text(path: Path, encoding: str | None = None, *, newline: str | None = None) -> Iterator[TextIO]:
    """Yield a file as text, without its byte-order mark. `newline` is as for `open`."""
    if not (name := encoding or detect_encoding(path)):
        raise UsageError(f"{path} is a binary file, not text. Save it as UTF-8 text, or name its --encoding.")
    try:
        with open_binary(path) as file:
            yield io.TextIOWrapper(file, "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name, newline=newline)
    except UnicodeError as error:
        hint = "Correct it, or name its --encoding, such as cp1252."
        raise UsageError(f"{path} is not {name} text: {error}. {hint}") from error


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield a file's lines with their own line ends, refusing one that is too long before it fills the memory."""
    with open_text(path, encoding, newline="") as stream:
        for number, line in enumerate(iter(lambda: stream.readline(2 * MAX_FIELD_CHARACTERS), ""), 1):
            if len(line) == 2 * MAX_FIELD_CHARACTERS:
                raise UsageError(f"{path}, line {number}: the row {TOO_LONG}. Shorten it.")
            yield line


@contextmanager
def open_binary(path: Path) -> Iterator[Any]:
    """Yield a file's bytes, decompressed if they are gzip, bz2, xz or zstd."""
    refuse_lfs_pointer(path)
    try:
        file = path.open("rb")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    with file:
        start = file.peek(10)
        kind = next((name for name, (mark, _) in _COMPRESSIONS.items() if re.match(mark, start, re.DOTALL)), None)
        try:
            yield _COMPRESSIONS[kind][1](file) if kind else file
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            cause = f"a damaged {kind} file" if kind else "unreadable"
            raise UsageError(f"{path} is {cause}: {error}. Download or copy it again.") from error


def _open_zstd(file: Any) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))


# How each kind of compressed file begins, and what opens it.
_COMPRESSIONS: dict[str, tuple[bytes, Any]] = {
    "gzip": (b"\x1f\x8b", gzip.open),
    "bz2": (rb"BZh\d1AY&SY", bz2.open),
    "xz": (b"\xfd7zXZ", lzma.open),
    "zstd": (rb"\x28\xb5\x2f\xfd", _open_zstd),
}

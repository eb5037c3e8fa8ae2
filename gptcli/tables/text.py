"""Open a text file however it was saved: compressed or not, and in any common encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TextIO

import chardet

from gptcli.errors import UsageError
from gptcli.system.files import refuse_lfs_pointer

_TABLE_SUFFIXES = {".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".xlsx"}
HOW_TO_NAME_AN_ENCODING = "If its letters come out wrong, name the right one with --encoding."
_SAMPLE_BYTES = 65_536
# Unicode, and the code pages that Windows saves in. Among all that chardet knows, a lone ’ passes for MacRoman.
_CANDIDATES = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_CANDIDATES += ["cp874", "cp932", "cp949", "gb18030", "big5hkscs", *(f"cp{page}" for page in range(1250, 1257))]


def unpacked_name(path: Path) -> Path:
    return Path(re.sub(r"(?i)(?<=.)\.(gz|bz2|xz|zst|zstd)$", "", path.name))


def content_suffix(path: Path) -> str:
    """Return the suffix of what a file holds, in lower case: ".csv" for both a.CSV and a.csv.gz."""
    return unpacked_name(path).suffix.lower()


def table_suffix(path: Path) -> str:
    """Return the suffix of a file that is named as a table, and "" for any other."""
    suffix = content_suffix(path)
    return suffix if suffix in _TABLE_SUFFIXES else ""


def detect_encoding(path: Path) -> str | None:
    """Judge a file's encoding from its lines that are not ASCII, wherever they are. None means that it is not text."""
    is_large = path.is_file() and path.stat().st_size > 16 * _SAMPLE_BYTES
    return _kept_encoding(path.resolve(), path.stat().st_ctime_ns) if is_large else _judge_encoding(path)


def guessed_code_page(path: Path) -> str | None:
    """Return the encoding of a file that is not Unicode. It may be the wrong one, so the user is told."""
    found = detect_encoding(path)
    return found if found and not found.startswith("utf") else None


@cache
def _kept_encoding(path: Path, changed_at: int) -> str | None:
    """A file is opened many times, and one that is all ASCII is read to its end for the sample."""
    return _judge_encoding(path)


def _judge_encoding(path: Path) -> str | None:
    sample = _sample(path)
    found = chardet.detect(sample, include_encodings=_CANDIDATES, compat_names=False)["encoding"]
    # For one stray byte, chardet gives up UTF-8 and garbles every other letter. As UTF-8, that byte is an error.
    replaced = sample.decode("utf-8", "replace")
    is_damaged_utf8 = b"\0" not in sample and 0 < 2 * replaced.count("\ufffd") < len(re.findall("[^\0-\x7f]", replaced))
    return "utf-8" if is_damaged_utf8 or found in ("ascii", "utf-8-sig") else found


def _sample(path: Path) -> bytes:
    sample = b""
    with _open_unpacked(path) as file:
        if b"\0" in (block := file.read(_SAMPLE_BYTES)):  # UTF-16 and binary files have no lines of bytes
            return block
        while block and len(sample) < _SAMPLE_BYTES:
            block += file.readline(_SAMPLE_BYTES)
            if not block.isascii():
                sample += b"".join(line for line in block.splitlines(keepends=True) if not line.isascii())
            block = file.read(_SAMPLE_BYTES)
    return sample


@contextmanager
def open_text(path: Path, encoding: str | None = None, *, newline: str | None = None) -> Iterator[TextIO]:
    """Yield a file as text, without its byte-order mark. `newline` is as for `open`."""
    name = encoding or detect_encoding(path)
    if name is None:
        raise UsageError(f"{path} is a binary file, not text. Save it as UTF-8 text, or name its --encoding.")
    try:
        with _open_unpacked(path) as file:
            yield io.TextIOWrapper(file, "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name, newline=newline)
    except UnicodeError as error:
        place = f"{path}, line {_first_undecodable_line(path, name)}"
        raise UsageError(f"{place}: this is not {name} text. Correct it, or name the file's --encoding.") from error


def _first_undecodable_line(path: Path, encoding: str) -> int:
    number = 1
    with _open_unpacked(path) as file, suppress(UnicodeError):
        for text in codecs.iterdecode(file, encoding):
            number += text.count("\n")
    return number


def open_binary(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


@contextmanager
def _open_unpacked(path: Path) -> Iterator[Any]:
    refuse_lfs_pointer(path)
    with open_binary(path) as file:
        start = file.peek(10)
        packing = next((name for name, (mark, _) in _PACKINGS.items() if re.match(mark, start, re.DOTALL)), None)
        try:
            yield _PACKINGS[packing][1](file) if packing else file
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            cause = f"a damaged {packing} file" if packing else "unreadable"
            raise UsageError(f"{path} is {cause}: {error}. Download or copy it again.") from error


def _open_zstd(file: Any) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))


# How each kind of compressed file begins, and what opens it.
_PACKINGS: dict[str, tuple[bytes, Any]] = {
    "gzip": (b"\x1f\x8b", gzip.open),
    "bz2": (rb"BZh\d1AY&SY", bz2.open),
    "xz": (b"\xfd7zXZ", lzma.open),
    "zstd": (rb"\x28\xb5\x2f\xfd", _open_zstd),
}

"""Open a text file however it was saved: compressed or not, and in any common encoding."""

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

TABLE_SUFFIXES = {".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".xlsx"}
_HEAD_BYTES = 65_536
# Unicode, and the code pages that Windows saves in. Among all that chardet knows, a lone ’ passes for MacRoman.
_CANDIDATES = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_CANDIDATES += ["cp874", "cp932", "cp949", "gb18030", "big5hkscs", *(f"cp{page}" for page in range(1250, 1257))]


def _read_as_windows_1252(error: Any) -> tuple[str, int]:
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", "ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error("gptcli-windows-1252", _read_as_windows_1252)


def unpacked_name(path: Path) -> Path:
    return Path(re.sub(r"(?i)(?<=.)\.(gz|bz2|xz|zst|zstd)$", "", path.name))


def content_suffix(path: Path) -> str:
    """Return the suffix of what a file holds, in lower case: ".csv" for both a.CSV and a.csv.gz."""
    return unpacked_name(path).suffix.lower()


def detect_encoding(path: Path) -> str | None:
    """Judge a file's encoding from its head. None means that it is not text."""
    with _open_bytes(path) as file:
        head = file.read(_HEAD_BYTES)
    # chardet would take one stray byte in a UTF-8 file as proof of a code page, or a few control codes as binary.
    valid = head.decode("utf-8", "ignore")
    stray_bytes, beyond_ascii = len(head) - len(valid.encode()), len(valid) - len(valid.encode("ascii", "ignore"))
    if stray_bytes < max(beyond_ascii, 1) and b"\0" not in head:
        return "utf-8"
    found = chardet.detect(head, include_encodings=_CANDIDATES, compat_names=False)["encoding"]
    return "utf-8" if found in ("ascii", "utf-8-sig") else found


@contextmanager
def open_text(path: Path, encoding: str | None = None, *, newline: str | None = None) -> Iterator[TextIO]:
    """Yield a file as text, without its byte-order mark. `newline` is as for `open`."""
    name = encoding or detect_encoding(path)
    if name is None:
        raise UsageError(f"{path} is a binary file, not text. Save it as UTF-8 text, or name its --encoding.")
    is_utf8 = codecs.lookup(name).name == "utf-8"
    # Only the head was judged. Further on, a byte that is not UTF-8 is nearly always from Windows-1252.
    errors = "gptcli-windows-1252" if name in ("utf-8", "cp1252") and not encoding else "strict"
    try:
        with _open_bytes(path) as file:
            yield io.TextIOWrapper(file, "utf-8-sig" if is_utf8 else name, errors, newline)
    except UnicodeError as error:
        raise UsageError(f"{path} is damaged {name}, or in another encoding. Name that with --encoding.") from error


@contextmanager
def _open_bytes(path: Path) -> Iterator[Any]:
    refuse_lfs_pointer(path)
    try:
        file = path.open("rb")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    with file:
        packing = next(
            (name for name, (mark, _) in _PACKINGS.items() if re.match(mark, file.peek(10), re.DOTALL)), None
        )
        try:
            yield _PACKINGS[packing][1](file) if packing else file
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            cause = f"a damaged {packing} file" if packing else "unreadable"
            raise UsageError(f"{path} is {cause}: {error}. Download or copy it again.") from error


def _open_zstd(file: Any) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


# How each kind of compressed file begins, and what opens it.
_PACKINGS: dict[str, tuple[bytes, Any]] = {
    "gzip": (b"\x1f\x8b", gzip.open),
    "bz2": (rb"BZh\d1AY&SY", bz2.open),
    "xz": (b"\xfd7zXZ", lzma.open),
    "zstd": (rb"\x28\xb5\x2f\xfd", _open_zstd),
}

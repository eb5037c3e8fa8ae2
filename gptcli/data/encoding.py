"""Open a text file however it was saved: gzipped or not, in UTF-8, UTF-16, UTF-32 or Windows-1252.

The encoding is judged from the head of the file, which is read only once. A stray Windows-1252 byte further on in a
UTF-8 file is read as the character it stands for, so that no file needs a second pass.
"""

import codecs
import gzip
import io
import re
import zlib
from pathlib import Path
from typing import Any, TextIO

from gptcli.errors import UsageError

_HEAD_BYTES = 65_536
_BINARY_PROBE_BYTES = 4_096
_SAVE_AS_UTF8 = "Save it as UTF-8 text."

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_WIDE_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_BINARY_SIGNATURES = (b"%PDF-", b"PK\x03\x04", b"\x89PNG", b"\xff\xd8\xff")
_CONTROL_BYTES = bytes([*range(8), *range(14, 26), *range(28, 32)])
# Windows itself reads the five bytes that the code page leaves undefined as the code points of the same number.
_WINDOWS_1252 = [bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(256)]


def _read_as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return _WINDOWS_1252[error.object[error.start]], error.start + 1


codecs.register_error("gptcli-windows-1252", _read_as_windows_1252)


def content_suffix(path: Path) -> str:
    """Return the suffix of what a file holds, in lower case: ".csv" for both a.CSV and a.csv.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_text(path: Path, *, newline: str | None = None) -> TextIO:
    """Open a file as a stream of text, without its byte-order mark. `newline` is as for `open`.

    Raises:
        UsageError: The file is missing, binary or damaged. Damage is also raised by the read that meets it.
    """
    source = _Bytes(path)
    try:
        encoding = _detect_encoding(source.head)
        if encoding is None:
            raise UsageError(f"{path} is a binary file, not text. {_SAVE_AS_UTF8}")
        if encoding == "cp1252" and _is_another_code_page(source.head):
            raise UsageError(f"{path} is in an encoding other than UTF-8, UTF-16 or Windows-1252. {_SAVE_AS_UTF8}")
    except UsageError:
        source.close()
        raise
    source.prepare_for(encoding)
    buffered = io.BufferedReader(source, _HEAD_BYTES)
    return io.TextIOWrapper(buffered, encoding, errors="gptcli-windows-1252", newline=newline)


def is_binary(path: Path) -> bool:
    """Tell from its head whether a file, unpacked if it is gzipped, holds something other than text."""
    with _Bytes(path, _BINARY_PROBE_BYTES) as source:
        return _detect_encoding(source.head) is None


class _Bytes(io.RawIOBase):
    """A file's unpacked bytes. Its head can be looked at first, and a failed read names the file."""

    def __init__(self, path: Path, head_bytes: int = _HEAD_BYTES) -> None:
        self.name = str(path)
        self._streams: list[io.BufferedIOBase] = []
        self._validator: codecs.IncrementalDecoder | None = None
        try:
            file = path.open("rb")
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        self._streams.append(file)
        if file.peek(2).startswith(b"\x1f\x8b"):
            self._streams.append(gzip.GzipFile(fileobj=file))
        try:
            self.head = self._read(head_bytes)
        except UsageError:
            self.close()
            raise

    def prepare_for(self, encoding: str) -> None:
        """Drop the byte-order mark, and check UTF-16 and UTF-32 here, where the file's name is known."""
        mark = "\ufeff".encode(encoding, "ignore") or codecs.BOM_UTF8
        while self.head.startswith(mark):
            self.head = self.head.removeprefix(mark)
        if encoding in _WIDE_MARKS.values():
            self._validator = codecs.getincrementaldecoder(encoding)()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = len(buffer)
        chunk, self.head = self.head[:size] or self._read(size), self.head[size:]
        if self._validator:
            try:
                self._validator.decode(chunk, final=not chunk)
            except UnicodeDecodeError as error:
                raise UsageError(f"{self.name} is damaged {error.encoding}: {error.reason}. {_SAVE_AS_UTF8}") from error
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def close(self) -> None:
        while self._streams:
            self._streams.pop().close()
        super().close()

    def _read(self, size: int) -> bytes:
        try:
            return self._streams[-1].read(size)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UsageError(f"{self.name} is a damaged gzip file: {error}. Download or compress it again.") from error
        except OSError as error:
            raise UsageError(f"Cannot read {self.name}: {error.strerror}.") from error


def _detect_encoding(head: bytes) -> str | None:
    """Return the encoding of a file that starts with these bytes, or None if it is binary."""
    for mark, encoding in _WIDE_MARKS.items():
        if head.startswith(mark):
            return encoding
    probe = head[:_BINARY_PROBE_BYTES]
    if probe.startswith(_BINARY_SIGNATURES):
        return None
    controls = _count_controls(probe)
    if b"\0" in probe:
        for encoding in ("utf-16-le", "utf-16-be"):
            if _is_utf16(probe, encoding):
                return encoding
        # Some exports leave a NUL after a text, but the rest is then valid UTF-8.
        return None if controls > len(probe) / 20 or _is_windows_1252(probe) else "utf-8"
    if controls > max(3, len(probe) / 20):
        return None
    return "cp1252" if _is_windows_1252(head) else "utf-8"


def _count_controls(data: bytes) -> int:
    return len(data) - len(data.translate(None, _CONTROL_BYTES))


def _is_utf16(probe: bytes, encoding: str) -> bool:
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(probe)
    except UnicodeDecodeError:
        return False
    plain = text.encode("ascii", "ignore")
    # Almost any bytes decode as Chinese, so text of other scripts has to show that its line ends are UTF-16 too.
    has_wide_line_ends = text.count("\n") >= max(2, probe.count(b"\n") / 4)
    return not _count_controls(plain) and (len(plain) > len(text) / 3 or has_wide_line_ends)


def _is_windows_1252(head: bytes) -> bool:
    try:
        codecs.utf_8_decode(head, "strict", False)
    except UnicodeDecodeError:
        text = codecs.utf_8_decode(head, "surrogateescape", False)[0]
        strays = len(re.findall("[\udc80-\udcff]", text))
        valid = len(text) - len(text.encode("ascii", "ignore")) - strays
        # A few strays in the head of a long file say little about the rest of it.
        return strays >= valid and (strays >= 8 or len(head) < _HEAD_BYTES)
    return False


def _is_another_code_page(head: bytes) -> bool:
    """Western text has accents here and there. Whole words of high bytes are Cyrillic, Greek, Shift JIS or the like."""
    runs = re.findall(rb"[\x80-\xff]+", head)
    words = [run for run in runs if len(run) >= 3 and len(set(run)) > 2]
    return len(words) >= 3 and sum(map(len, words)) > sum(map(len, runs)) / 2

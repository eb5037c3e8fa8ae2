"""Read a corpus, which is any mix of files, folders and Hub data sets, as a stream of bounded pieces of text."""

import logging
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby, islice
from pathlib import Path

from gptcli.data import builtin_text
from gptcli.data.corpus.unwrap import unwrap, wrap_width
from gptcli.data.tokenizer import END_OF_TEXT, well_formed
from gptcli.errors import UsageError
from gptcli.settings import Reading
from gptcli.system import hub, progress
from gptcli.system.files import cache_folder, file_fingerprint, fingerprint, refuse_lfs_pointer
from gptcli.tables import cell_text, fold, open_table, write_table
from gptcli.tables.cells import MAX_FIELD_CHARACTERS, excerpt
from gptcli.tables.text import (
    HOW_TO_NAME_AN_ENCODING,
    content_suffix,
    detect_encoding,
    guessed_code_page,
    open_text,
    table_suffix,
)

log = logging.getLogger(__name__)

_FINGERPRINT_VERSION = 1  # a part of every stored run's fingerprint, so it never changes
# A run records this and is resumed with it. Version 2 unwraps more strictly, reads JSON Lines that have no suffix,
# and ends a document at a line that holds only the end-of-text marker.
_READER_VERSION = 2
_BLOCK_CHARS = 32_768
_MAX_CHARS_PER_TOKEN = 6  # prose has 3 to 4.5
_MAX_METADATA_BYTES = 20_000_000
_TEXT_COLUMNS = ("text", "content", "document", "body", "article", "sentence")
_TEXT_SUFFIXES = (".txt", ".gz", ".xz", ".bz2", ".zst", ".md", ".raw")
_HOW_TO_NAME_A_FIELD = "--set text_column=NAME, or in eval, --text-column NAME"
_OUTPUT_MARKERS = {"run.json", "study.json", "model.safetensors"}
_LAST_WORD_END = re.compile(r".*\S(?=[ \n])", re.DOTALL)


@dataclass(frozen=True)
class Corpus:
    """The sources of a corpus and how to read them. It holds no text. With no sources, it is the built-in text."""

    files: tuple[str, ...]
    datasets: tuple[str, ...]
    text_column: str | None
    unwrap: bool
    reading: Reading
    end_of_document: str | None
    max_chars: int | None
    size_bytes: int
    fingerprint: str
    reader_version: int = _READER_VERSION
    counts: Counter[str] = field(default_factory=Counter, compare=False)  # of the latest pass over the text
    _reported: set[Path] = field(default_factory=set, compare=False)  # a corpus is read more than once

    def pieces(self) -> Iterator[str | None]:
        """Yield the text in pieces that tokenise as the whole would, and None after each document."""
        chars = 0
        self.counts.clear()
        for piece in self._all_pieces():
            yield piece
            chars += len(piece or "")
            if self.max_chars and chars >= self.max_chars and piece:
                yield None
                return

    def _all_pieces(self) -> Iterator[str | None]:
        for blocks in self._documents():
            is_strict = self.reader_version > 1
            pieces = _cut_between_words(unwrap(blocks, self.counts, is_strict) if self.unwrap else blocks)
            first = next(pieces, "")
            second = next(pieces, "")
            if first.strip() or second:
                yield from filter(None, chain([first, second], pieces))
                yield None

    def looks_wrapped(self) -> bool:
        blocks = next(self._documents(), ())
        return wrap_width(next(iter(blocks), "").split("\n")) is not None

    def refuse_unused_settings(self) -> None:
        """Refuse a setting that applies to none of the sources."""
        tables = map(self._is_table, map(Path, self.files))
        of_tables = self.reading.model_dump(exclude={"encoding"}) | {"text_column": self.text_column}
        if (key := next(filter(of_tables.get, of_tables), None)) and not self.datasets and not any(tables):
            raise UsageError(
                f"The setting {key} applies to tables, and this corpus is all plain text. "
                "Leave it out or, if a file is a table, end that file's name in .jsonl, .csv or .tsv."
            )
        if self.end_of_document and all(map(self._is_table, map(Path, self.files))):
            raise UsageError("The setting end_of_document applies to plain text files, and this corpus has none.")
        if self.reading.encoding and not self.files:
            raise UsageError("The setting encoding applies to files, and this corpus has none.")

    def _is_table(self, path: Path) -> bool:
        """A file is a table if its suffix says so, or if it has no suffix and begins with a JSON object."""
        if self.reader_version == 1 or content_suffix(path)[1:2].isalpha():
            return bool(table_suffix(path))
        return next(_blocks_of_file(path, self.reading.encoding), "").startswith('{"')

    def _has_end_of_text(self, path: Path) -> bool:
        with open_text(path, self.reading.encoding) as file:
            lines = iter(partial(file.readline, _BLOCK_CHARS), "")
            return self.reader_version > 1 and END_OF_TEXT in map(str.strip, lines)

    def _documents(self) -> Iterator[Iterable[str]]:
        if not self.files and not self.datasets:
            yield from map(_blocks_of, builtin_text.corpus_documents())
        for path in map(Path, self.files):
            if self._is_table(path):
                table = open_table(path, self.reading, expect=[self.text_column or "text"])
                column = _text_column(table.columns, self.text_column, str(path))
                yield from (_blocks_of(_as_text(row.cells.get(column), column, str(path))) for row in table.rows())
                if path not in self._reported:
                    self._reported.add(path)
                    table.log_notes()
            elif self.end_of_document or self._has_end_of_text(path):
                yield from _documents_of_file(path, self.reading.encoding, self.end_of_document or END_OF_TEXT)
            else:
                yield _blocks_of_file(path, self.reading.encoding)
        for name in self.datasets:
            dataset = _load_dataset(name)
            column = _text_column(dataset.column_names, self.text_column, name)
            for rows in dataset.select_columns(column).iter(batch_size=64):
                yield from (_blocks_of(_as_text(text, column, name)) for text in rows[column])


def find_corpus(
    sources: Sequence[str | Path],
    *,
    text_column: str | None = None,
    unwrap: bool = True,
    reading: Reading = Reading(),
    end_of_document: str | None = None,
    max_tokens: int | None = None,
) -> Corpus:
    """Check that every source can be read, and fingerprint the content. Names and dates play no part in that."""
    files: list[str] = []
    datasets = []
    max_chars = max_tokens and max_tokens * _MAX_CHARS_PER_TOKEN
    for source in map(str, sources):
        path = Path(source)
        has_file_suffix = table_suffix(path) or path.suffix.lower() in _TEXT_SUFFIXES
        if path.is_dir():
            files += _files_in(path, text_column, reading)
        elif path.is_file():
            if _is_unreadable(path, reading):
                raise UsageError(
                    f"{source} is a binary file. A corpus must be text or a table, such as JSON Lines or Parquet. "
                    "If this file is text, name its --encoding."
                )
            files.append(source)
        elif path.exists():
            raise UsageError(f"{source} is not a regular file. A corpus is read several times, so save it to a file.")
        elif "/" in source and hub.could_be_hub_id(source.partition(":")[0]) and not has_file_suffix:
            if max_chars:
                files.append(str(_streamed(source, text_column, max_chars)))
            else:
                datasets.append(source)
        else:
            raise UsageError(
                f"The corpus {source} does not exist. Name a file, a folder or a Hub data set (owner/name)."
            )

    by_content: dict[str, str] = {}
    for content, file in zip(_fingerprints(files), files, strict=True):
        by_content.setdefault(content, file)
    if repeats := len(files) - len(by_content):
        log.warning(f"Left out {repeats:,} duplicate file(s), so that the held-out text is not also trained on.")
    texts = (Path(file) for file in by_content.values() if not table_suffix(Path(file)) and not reading.encoding)
    for code_page, path in {guessed_code_page(path): path for path in texts}.items():
        if code_page:
            log.info(f"{path}: read as {code_page}. {HOW_TO_NAME_AN_ENCODING}")
    shards = [shard["filename"] for name in datasets for shard in _load_dataset(name).cache_files]
    # The same bytes give other text as a table than as plain text.
    of_files = [content + table_suffix(Path(file)) for content, file in by_content.items()]
    contents = [*of_files, *_fingerprints(shards)] if sources else builtin_text.corpus_documents()
    size = sum(Path(file).stat().st_size for file in chain(by_content.values(), shards))
    changed = reading.model_dump(exclude_defaults=True)
    changed |= {key: value for key, value in (("end", end_of_document), ("chars", max_chars)) if value}
    return Corpus(
        files=tuple(by_content.values()),
        datasets=tuple(datasets),
        text_column=text_column,
        unwrap=unwrap,
        reading=reading,
        end_of_document=end_of_document,
        max_chars=max_chars,
        size_bytes=min(size if sources else sum(map(len, contents)), max_chars or sys.maxsize),
        fingerprint=fingerprint([_FINGERPRINT_VERSION, contents, text_column, unwrap, *changed.items()]),
    )


def _fingerprints(files: list[str]) -> list[str]:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(file_fingerprint, map(Path, files)))


def _files_in(folder: Path, text_column: str | None, reading: Reading) -> list[str]:
    found, left_out, visited = list[str](), list[str](), set[str]()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if _OUTPUT_MARKERS.intersection(names) or (real := os.path.realpath(parent)) in visited:
            left_out.append(parent)
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            if path.is_file() and path.stat().st_size:
                is_text = not _is_unreadable(path, Reading()) and not _is_metadata(path, text_column, reading)
                (found if is_text else left_out).append(str(path))
    kinds = f"binary files, runs, and tables with no text field (name one with {_HOW_TO_NAME_A_FIELD})"
    if not found:
        raise UsageError(f"The folder {folder} has no text to read, leaving out {kinds}.")
    if left_out:
        log.warning(f"Left out {len(left_out):,} entries of {folder}, such as {left_out[0]}: {kinds}.")
    return found


def _is_metadata(path: Path, text_column: str | None, reading: Reading) -> bool:
    """Tell whether a file is a small table with no text field, such as an index of the books in its folder."""
    if not table_suffix(path) or path.stat().st_size > _MAX_METADATA_BYTES:
        return False
    try:
        columns = open_table(path, reading, expect=[text_column or "text"]).columns
    except UsageError:
        return path.suffix.lower() == ".json"  # JSON of some other shape; damage to any other table is an error
    return _find_text_column(columns, text_column) is None


def _is_unreadable(path: Path, reading: Reading) -> bool:
    refuse_lfs_pointer(path)
    return not table_suffix(path) and not reading.encoding and detect_encoding(path) is None


def _load_dataset(source: str) -> hub.Dataset:
    with _from_hub(source) as name:
        return hub.load_dataset(*name)


def _streamed(source: str, text_column: str | None, max_chars: int) -> Path:
    """Download the start of a Hub data set into a cached file, which is then read like any other file."""
    path = cache_folder("streams") / f"{fingerprint([source, text_column, max_chars])}.jsonl"
    checksum = path.with_suffix(".checksum")
    if path.exists() and checksum.exists() and checksum.read_bytes() == file_fingerprint(path).encode():
        return path
    chars = 0
    with (
        _from_hub(source) as name,
        write_table(path, [text_column or "text"]) as write,
        progress.track("Downloading", max_chars) as advance,
    ):
        for row in hub.stream_dataset(*name):
            column = _text_column(list(row), text_column, source)
            text = well_formed(_as_text(row[column], column, source)[:MAX_FIELD_CHARACTERS])
            write([text])
            chars += len(text)
            advance(chars, f"{chars:,} characters")
            if chars >= max_chars:
                break
    checksum.write_text(file_fingerprint(path))
    return path


@contextmanager
def _from_hub(source: str) -> Iterator[tuple[str, str | None, str]]:
    """Yield a data set's name, config and split, and explain a failed download."""
    name, config, split = [*source.split(":"), "", ""][:3]
    try:
        yield name, config or None, split or "train"
    except hub.HubError as error:
        raise UsageError(
            f"The corpus {source} is not a local file or folder, and cannot be downloaded from the Hub: {error}. "
            "Name local files, or a data set as owner/name[:config[:split]]."
        ) from error


def _find_text_column(columns: list[str], asked: str | None) -> str | None:
    by_name = {fold(column): column for column in columns}
    only = columns[0] if len(columns) == 1 and not asked else None
    return next((by_name[name] for name in ([fold(asked)] if asked else _TEXT_COLUMNS) if name in by_name), only)


def _text_column(columns: list[str], asked: str | None, source: str) -> str:
    if (column := _find_text_column(columns, asked)) is None:
        raise UsageError(
            f'{source} has no field named "{asked or "text"}". Its fields are: {", ".join(columns)}. '
            f"Name the one to read: {_HOW_TO_NAME_A_FIELD}. If those names are really a row of data, add --no-header."
        )
    return column


def _as_text(cell: object, column: str, source: str) -> str:
    if isinstance(cell, list | dict | bytes):
        raise UsageError(
            f'{source}: the field "{column}" is not text. It holds nested data or bytes, such as '
            f"{excerpt(cell_text(cell))}. Save each document as one text."
        )
    return cell_text(cell)


def _blocks_of_file(path: Path, encoding: str | None) -> Iterator[str]:
    with open_text(path, encoding) as file:
        while block := file.read(_BLOCK_CHARS):
            yield block.replace("\ufeff", "")  # joined files carry byte-order marks in the middle


def _documents_of_file(path: Path, encoding: str | None, end: str) -> Iterator[Iterator[str]]:
    def lines() -> Iterator[str | None]:
        """Yield None for a line that ends a document. A very long line comes in parts."""
        is_line_start = True
        with open_text(path, encoding) as file:
            while part := file.readline(_BLOCK_CHARS).replace("\ufeff", ""):
                yield None if is_line_start and part.strip() == end else part
                is_line_start = part.endswith("\n")

    def blocks(parts: Iterator[str]) -> Iterator[str]:
        while block := "".join(islice(parts, 500)):  # enough lines to tell whether they are wrapped
            yield block

    return (blocks(filter(None, parts)) for is_text, parts in groupby(lines(), key=bool) if is_text)


def _blocks_of(text: str) -> Iterator[str]:
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    return (text[start : start + _BLOCK_CHARS] for start in range(0, len(text), _BLOCK_CHARS))


def _cut_between_words(blocks: Iterable[str]) -> Iterator[str]:
    """Cut the text again where white space begins, which no token spans. A block with none is cut at its end."""
    pending = ""
    for block in blocks:
        if len(pending) >= _BLOCK_CHARS // 2 and block:
            word_end = _LAST_WORD_END.match(pending)
            cut = word_end.end() if word_end else len(pending)
            yield pending[:cut]
            pending = pending[cut:]
        pending += block
    yield pending

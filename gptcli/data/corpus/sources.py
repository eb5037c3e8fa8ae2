"""A corpus: any mix of files, folders and Hub data sets, read as a stream of bounded pieces of text."""

import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, groupby, islice
from pathlib import Path

from gptcli.data import builtin_text
from gptcli.data.corpus.unwrap import unwrap, wrap_width
from gptcli.data.tokenizer import well_formed
from gptcli.errors import UsageError
from gptcli.settings import Reading
from gptcli.system import hub, progress
from gptcli.system.files import cache_folder, file_fingerprint, fingerprint, refuse_lfs_pointer
from gptcli.tables import cell_text, fold, open_table, write_table
from gptcli.tables.cells import MAX_FIELD_CHARACTERS, excerpt
from gptcli.tables.text import HOW_TO_NAME_AN_ENCODING, detect_encoding, guessed_code_page, open_text, table_suffix

log = logging.getLogger(__name__)

_READER_VERSION = 1  # a part of every stored run's fingerprint, so it never changes
_BLOCK_CHARS = 32_768
_MOST_CHARS_PER_TOKEN = 6  # prose has 3 to 4.5
_LARGEST_METADATA_BYTES = 20_000_000
_TEXT_COLUMNS = ("text", "content", "document", "body", "article", "sentence")
_HOW_TO_NAME_A_FIELD = "--set text_column=NAME, or in eval, --text-column NAME"
_OUTPUT_MARKERS = {"run.json", "study.json", "model.safetensors"}
_LAST_WORD_END = re.compile(r".*\S(?=[ \n])", re.DOTALL)


@dataclass(frozen=True)
class Corpus:
    """Names its sources without holding their text. No sources means the built-in text."""

    files: tuple[str, ...]
    datasets: tuple[str, ...]
    text_column: str | None
    unwrap: bool
    reading: Reading
    end_of_document: str | None
    max_chars: int | None
    size_bytes: int
    fingerprint: str
    code_pages: tuple[str, ...]  # that were guessed. Version 0.2 may have guessed others, and cached what it misread.
    _reported: set[Path] = field(default_factory=set, compare=False)  # a corpus is read more than once

    def pieces(self) -> Iterator[str | None]:
        """Yield the text in pieces that tokenise as the whole would, and None after each document."""
        chars = 0
        for piece in self._all_pieces():
            yield piece
            chars += len(piece or "")
            if self.max_chars and chars >= self.max_chars and piece:
                yield None
                return

    def _all_pieces(self) -> Iterator[str | None]:
        for blocks in self._documents():
            pieces = _cut_between_words(unwrap(blocks) if self.unwrap else blocks)
            first = next(pieces, "")
            second = next(pieces, "")
            if first.strip() or second:
                yield from filter(None, chain([first, second], pieces))
                yield None

    def looks_wrapped(self) -> bool:
        blocks = next(self._documents(), ())
        return wrap_width(next(iter(blocks), "").split("\n")) is not None

    def has_line(self, text: str) -> bool:
        """Tell whether one of the first few text files has, near its start, a line that holds only this."""
        files = islice((path for path in map(Path, self.files) if not table_suffix(path)), 5)
        return any(text in next(_blocks_of_file(path, self.reading.encoding), "").split("\n") for path in files)

    def _documents(self) -> Iterator[Iterable[str]]:
        if not self.files and not self.datasets:
            yield from map(_blocks_of, builtin_text.corpus_documents())
        for path in map(Path, self.files):
            if table_suffix(path):
                table = open_table(path, self.reading, expect=[self.text_column or "text"])
                column = _text_column(table.columns, self.text_column, str(path))
                yield from (_blocks_of(_as_text(row.cells.get(column), column, str(path))) for row in table.rows())
                if table.skipped and path not in self._reported:
                    self._reported.add(path)
                    table.log_notes()
            elif self.end_of_document:
                yield from _documents_of_file(path, self.reading.encoding, self.end_of_document)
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
    max_chars = max_tokens and max_tokens * _MOST_CHARS_PER_TOKEN
    for source in map(str, sources):
        path = Path(source)
        if path.is_dir():
            files += _files_in(path, text_column, reading)
        elif path.is_file():
            if _is_unreadable(path, reading):
                raise UsageError(
                    f"{source} is a binary file. A corpus is text, JSON Lines, Parquet, compressed or not. "
                    "If it is text, name its --encoding."
                )
            files.append(source)
        elif path.exists():
            raise UsageError(f"{source} is not a regular file. A corpus is read more than once: save it to a file.")
        elif "/" in source and hub.could_be_hub_id(source.partition(":")[0]) and not _has_file_suffix(path):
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
        log.warning(f"{repeats:,} of the files repeat another, and are read once, so that held-out text stays unseen.")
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
        fingerprint=fingerprint([_READER_VERSION, contents, text_column, unwrap, *changed.items()]),
        code_pages=() if reading.encoding else _say_code_pages(by_content.values()),
    )


def _say_code_pages(files: Iterable[str]) -> tuple[str, ...]:
    """Name the first file in each code page. JSON and the typed tables are Unicode by their standards."""
    first_file: dict[str, Path] = {}
    for path in map(Path, files):
        if table_suffix(path) in ("", ".csv", ".tsv") and (code_page := guessed_code_page(path)):
            first_file.setdefault(code_page, path)
    for code_page, path in first_file.items():
        log.info(f"{path}: read as {code_page}. {HOW_TO_NAME_AN_ENCODING}")
    return tuple(first_file)


def _fingerprints(files: list[str]) -> list[str]:
    groups = [files[start : start + 16] for start in range(0, len(files), 16)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(chain.from_iterable(pool.map(lambda group: [file_fingerprint(Path(f)) for f in group], groups)))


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
    """Tell whether a small table has no text, as an index beside a folder's books has none."""
    if not table_suffix(path) or path.stat().st_size > _LARGEST_METADATA_BYTES:
        return False
    try:
        columns = open_table(path, reading, expect=[text_column or "text"]).columns
    except UsageError:
        return path.suffix.lower() == ".json"  # JSON of some other shape; damage to any other table is an error
    return _find_text_column(columns, text_column) is None


def _is_unreadable(path: Path, reading: Reading) -> bool:
    refuse_lfs_pointer(path)
    return not table_suffix(path) and not reading.encoding and detect_encoding(path) is None


def _has_file_suffix(path: Path) -> bool:
    return bool(table_suffix(path)) or path.suffix.lower() in (".txt", ".gz", ".xz", ".bz2", ".zst", ".md", ".raw")


def _load_dataset(source: str) -> hub.Dataset:
    with _from_hub(source) as name:
        return hub.load_dataset(*name)


def _streamed(source: str, text_column: str | None, max_chars: int) -> Path:
    """Keep the start of a Hub data set in the cache. From there on it is a file like any other."""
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
    """Yield a data set's name, config and split."""
    name, config, split = [*source.split(":"), "", ""][:3]
    try:
        yield name, config or None, split or "train"
    except hub.HubError as error:
        raise UsageError(
            f"The corpus {source} is no file or folder here, and cannot be had as a Hub data set: {error}. "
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
            f"Name the one to read: {_HOW_TO_NAME_A_FIELD}. If those are a row of data, add --no-header."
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
    """Cut only where white space begins, which no token spans. Text with none for a whole block is cut anywhere."""
    pending = ""
    for block in blocks:
        if len(pending) >= _BLOCK_CHARS // 2 and block:
            word_end = _LAST_WORD_END.match(pending)
            cut = word_end.end() if word_end else len(pending)
            yield pending[:cut]
            pending = pending[cut:]
        pending += block
    yield pending

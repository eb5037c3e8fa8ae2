"""The token cache: a corpus is tokenised once, as a stream, into a file that is then memory-mapped."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
from filelock import FileLock

from gptcli.data.corpus.sources import Corpus
from gptcli.data.tokenizer import Tokenizer, well_formed
from gptcli.errors import RunError, UsageError
from gptcli.system import progress
from gptcli.system.files import cache_folder, fingerprint, read_json, replacing, with_checksum, write_json
from gptcli.tables.writer import in_batches

log = logging.getLogger(__name__)

_PIECES_IN_A_BATCH, _CHARS_IN_A_BATCH = 20_000, 2_000_000
_SAMPLE_CHARS_PER_ENTRY, _MIN_SAMPLE_CHARS = 2_000, 8_000_000


@dataclass(frozen=True)
class Tokens:
    """The tokens of all documents, joined by the tokenizer's end-of-text and start-of-text tokens if it has them."""

    ids: np.ndarray
    text_bytes: int
    unigram_loss: float  # the loss of a model that knows only how common each token is
    joined_lines: int  # by unwrapping


def learn_tokenizer(corpus: Corpus, vocab_size: int) -> Tokenizer:
    """Train a tokenizer on a bounded sample that is spread evenly over the corpus, or take it from the cache."""
    path = cache_folder("tokenizers") / f"{fingerprint([corpus.fingerprint, corpus.reader_version, vocab_size])}.json"
    with _building(path):
        with suppress(Exception):  # which is what `tokenizers` raises for a damaged file
            return Tokenizer(*read_json(path))
        sample = _sample(corpus, max(_MIN_SAMPLE_CHARS, _SAMPLE_CHARS_PER_ENTRY * vocab_size))
        with progress.track("Learning the tokenizer", None):
            tokenizer = Tokenizer.learn(map(well_formed, sample), vocab_size)
        write_json(path, tokenizer.arguments())
        return tokenizer


def tokenise(corpus: Corpus, tokenizer: Tokenizer) -> Tokens:
    """Return the tokens of a corpus, from the cache if it has them."""
    key = fingerprint([corpus.fingerprint, corpus.reader_version, tokenizer.cache_key, *tokenizer.text_opening])
    path = cache_folder("tokens") / f"{key}.bin"
    dtype = np.dtype("<u2" if tokenizer.size <= 2**16 else "<u4")
    with _building(path):
        if (tokens := _open(path, dtype)) is None:
            _write(corpus, tokenizer, path, dtype)
            tokens = _open(path, dtype)
    assert tokens is not None
    return tokens


@contextmanager
def _building(path: Path) -> Iterator[None]:
    """Lock a cache entry, so that one process builds it while the others wait."""
    with FileLock(path.with_suffix(".lock")):
        try:
            yield
        except OSError as error:
            raise RunError(
                f"Cannot write the token cache in {path.parent}: {error.strerror or error}. "
                "Free some space, or set GPTCLI_CACHE to another folder."
            ) from error


def _open(path: Path, dtype: np.dtype) -> Tokens | None:
    with suppress(OSError, ValueError, AttributeError):
        facts = read_json(path.with_suffix(".json"))  # written last, so its checksum covers the tokens
        if facts == with_checksum(facts, path):
            return Tokens(
                np.memmap(path, dtype, "r"), facts["text_bytes"], facts["unigram_loss"], facts["joined_lines"]
            )
    return None


def _write(corpus: Corpus, tokenizer: Tokenizer, path: Path, dtype: np.dtype) -> None:
    opening, end = tokenizer.text_opening, tokenizer.end_of_text_id
    separator = opening if end is None or end in opening else (end, *opening)  # in OPT, one token does both
    counts, text_bytes = np.zeros(tokenizer.size, dtype=np.int64), 0
    pieces = (piece for piece, _following in pairwise(corpus.pieces()))  # no separator after the last document
    batches = in_batches(pieces, lambda piece: [piece], _PIECES_IN_A_BATCH, _CHARS_IN_A_BATCH)
    with (
        replacing(path) as scratch,
        scratch.open("wb") as file,
        progress.track("Tokenising", corpus.size_bytes) as advance,
        ThreadPoolExecutor(1) as reader,  # reads the next batch while the tokenizer's threads work on this one
    ):
        file.write(np.array(opening, dtype).data)
        upcoming = reader.submit(next, batches, None)
        while batch := upcoming.result():
            upcoming = reader.submit(next, batches, None)
            texts = [piece for piece in batch if piece is not None]
            encoded = iter(tokenizer.encode(texts))
            ids = np.fromiter(chain.from_iterable(separator if p is None else next(encoded) for p in batch), dtype)
            file.write(ids.data)
            counts += np.bincount(ids, minlength=len(counts))
            text_bytes += sum(len(text.encode(errors="replace")) for text in texts)
            advance(min(text_bytes, 0.99 * corpus.size_bytes), f"{counts.sum():,} tokens")
        if not counts.any():
            raise _empty(corpus)
    fractions = counts[counts > 0] / counts.sum()
    facts = {"text_bytes": text_bytes, "unigram_loss": float(-fractions @ np.log(fractions))}
    facts["joined_lines"] = corpus.counts["joined_lines"]
    write_json(path.with_suffix(".json"), with_checksum(facts, path))


def _sample(corpus: Corpus, max_chars: int) -> list[str]:
    """Sample every n-th piece of a corpus, doubling n whenever the sample outgrows `max_chars`."""
    sample: list[str] = []
    size, stride, read = 0, 1, 0
    with progress.track("Reading the corpus", corpus.size_bytes) as advance:
        for number, piece in enumerate(filter(None, corpus.pieces())):
            read += len(piece)
            if number % stride:
                continue
            sample.append(piece)
            size += len(piece)
            if size > max_chars:
                sample, stride = sample[::2], 2 * stride
                size = sum(map(len, sample))
            advance(min(read, 0.99 * corpus.size_bytes), "")
    if not sample:
        raise _empty(corpus)
    return sample


def _empty(corpus: Corpus) -> UsageError:
    return UsageError(
        f"The corpus ({', '.join((corpus.files + corpus.datasets)[:3])}) is empty. Name one with text in it."
    )

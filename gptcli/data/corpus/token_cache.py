"""A corpus is tokenised once, streaming, into a file that is then mapped into memory."""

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
_SAMPLE_CHARS_PER_ENTRY, _LEAST_SAMPLE_CHARS = 2_000, 8_000_000


@dataclass(frozen=True)
class Tokens:
    """Documents end to end. If the tokenizer has them, start-of-text begins each, and end-of-text parts them."""

    ids: np.ndarray
    text_bytes: int
    unigram_loss: float  # what a model scores that knows only how common each token is

    def cut_before(self, start_of_text: int | None) -> list[np.ndarray]:
        """Return the documents if each begins with that token, which is then given and never predicted."""
        if start_of_text is None:
            return [self.ids]
        return np.split(self.ids, np.flatnonzero(self.ids == start_of_text)[1:])


def learn_tokenizer(corpus: Corpus, vocab_size: int) -> Tokenizer:
    """Learn from a bounded sample, spread evenly over the corpus."""
    path = cache_folder("tokenizers") / f"{fingerprint([corpus.fingerprint, vocab_size, *corpus.code_pages])}.json"
    with _building(path):
        with suppress(Exception):  # which is what `tokenizers` raises for a damaged file
            return Tokenizer(*read_json(path))
        sample = _sample(corpus, max(_LEAST_SAMPLE_CHARS, _SAMPLE_CHARS_PER_ENTRY * vocab_size))
        with progress.track("Learning the tokenizer", None):
            tokenizer = Tokenizer.learn(map(well_formed, sample), vocab_size)
        write_json(path, tokenizer.arguments())
        return tokenizer


def tokenise(corpus: Corpus, tokenizer: Tokenizer) -> Tokens:
    key = fingerprint([corpus.fingerprint, tokenizer.fingerprint, *tokenizer.text_opening, *corpus.code_pages])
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
    """Let one process build an entry while others wait, and clear away what a killed one left."""
    with FileLock(path.with_suffix(".lock")):
        for leftover in path.parent.glob(f".*.partial.{path.stem}.*"):
            leftover.unlink()
        try:
            yield
        except OSError as error:
            raise RunError(
                f"Cannot write the token cache in {path.parent}: {error.strerror or error}. "
                "Free some space, or set GPTCLI_CACHE to another folder."
            ) from error


def _open(path: Path, dtype: np.dtype) -> Tokens | None:
    with suppress(OSError, ValueError, AttributeError):
        facts = read_json(path.with_suffix(".json"))  # written last, so it vouches for the tokens
        if facts == with_checksum(facts, path):
            return Tokens(np.memmap(path, dtype, "r"), facts["text_bytes"], facts["unigram_loss"])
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
    shares = counts[counts > 0] / counts.sum()
    facts = {"tokens": int(counts.sum()), "text_bytes": text_bytes, "unigram_loss": float(-shares @ np.log(shares))}
    write_json(path.with_suffix(".json"), with_checksum(facts, path))


def _sample(corpus: Corpus, most_chars: int) -> list[str]:
    """Keep every n-th piece, doubling n whenever the sample outgrows its bound."""
    sample: list[str] = []
    size, stride, read = 0, 1, 0
    with progress.track("Reading the corpus", corpus.size_bytes) as advance:
        for number, piece in enumerate(filter(None, corpus.pieces())):
            read += len(piece)
            if number % stride:
                continue
            sample.append(piece)
            size += len(piece)
            if size > most_chars:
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

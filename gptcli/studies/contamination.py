"""Refuse a study whose pretraining corpus holds the rows that it scores."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import numpy as np

from gptcli.data.corpus.sources import Corpus, find_corpus
from gptcli.data.tasks.duplicates import normalize
from gptcli.errors import UsageError
from gptcli.jobs.pretrain import PretrainPlan
from gptcli.settings import PretrainSettings
from gptcli.studies.cell import Cell
from gptcli.tables.cells import excerpt

_MIN_BYTES = 16  # of a normalised text that is looked for; any corpus holds shorter ones by chance
_BYTES_BEYOND_CHANCE = 40
_MAX_FRACTION = 0.02  # of the rows that may be found by chance or, in the paper's tasks, as quotations
_TABLE_BITS = 24


def refuse_contamination(cells: list[Cell]) -> None:
    """Search each corpus once for the scored rows of the cells that have still to run."""
    by_base: dict[Cell, list[Cell]] = defaultdict(list)
    for cell in cells:
        if cell.base and cell.plan and not cell.is_done and cell.arguments.get("pretrained") is not False:
            by_base[cell.base].append(cell)
    corpora = {base: corpus for base in by_base if (corpus := _corpus_of(base))}
    for key, corpus in {corpus.fingerprint: corpus for corpus in corpora.values()}.items():
        own = [cell for base in corpora if corpora[base].fingerprint == key for cell in by_base[base]]
        splits = {(c.task.name, s.name): (c.task, s) for c in own for s in c.scored.values() if s.name != "train"}
        texts = {t: normalize(t).encode() for _, s in splits.values() for e in s.examples for t in e.texts}
        found = find_in_corpus(corpus, [text for text in texts.values() if len(text) >= _MIN_BYTES])
        for task, split in splits.values():
            rows = [e.texts for e in split.examples if found.issuperset(map(texts.get, e.texts))]
            is_certain = not task.paper and any(len(texts[row[0]]) >= _BYTES_BEYOND_CHANCE for row in rows)
            if is_certain or len(rows) > max(_MAX_FRACTION * len(split.examples), 1):
                raise UsageError(
                    f"The pretraining corpus holds {len(rows):,} of the {len(split.examples):,} rows that are scored "
                    f"in {task.display_name}, such as {excerpt(rows[0][0])}. That would favour the pretrained models. "
                    "Take those rows out of the corpus, or score other rows."
                )


def _corpus_of(base: Cell) -> Corpus | None:
    """Return the text that a model is pretrained on, if gptcli does or did that and the files are at hand."""
    if isinstance(base.plan, PretrainPlan):
        return base.plan.corpus
    run = base.record
    if run and run.inputs.corpus and all(Path(source).exists() for source in run.inputs.corpus):
        settings = run.settings_as(PretrainSettings)
        return find_corpus(run.inputs.corpus, reading=settings.reading, text_column=settings.text_column, unwrap=False)
    return None


def find_in_corpus(corpus: Corpus, texts: Collection[bytes]) -> set[bytes]:
    """Return the normalised texts that the corpus holds. Only where a text's first bytes hash alike is it compared."""
    by_start, table, found = defaultdict[bytes, set[bytes]](set), np.zeros(1 << _TABLE_BITS, bool), set[bytes]()
    for text in texts:
        by_start[text[:_MIN_BYTES]].add(text)
        table[_window_hashes(text[:_MIN_BYTES])] = True
    window, overlap = b"", max(map(len, texts), default=0)
    for piece in filter(None, corpus.pieces()) if texts else ():
        window = window[-overlap:] + normalize(piece).encode()
        for start in np.flatnonzero(table[_window_hashes(window)]).tolist():
            found.update(t for t in by_start.get(window[start : start + _MIN_BYTES], ()) if window.startswith(t, start))
    return found


def _window_hashes(data: bytes) -> np.ndarray:
    """Hash the 16 bytes at every offset, read as two 64-bit numbers."""
    words: np.ndarray = np.ndarray(max(len(data) - 7, 0), np.uint64, data, strides=(1,))
    multiplier = np.uint64(0x9E3779B97F4A7C15)
    return (words[:-8] * multiplier + words[8:]) * multiplier >> np.uint64(64 - _TABLE_BITS)

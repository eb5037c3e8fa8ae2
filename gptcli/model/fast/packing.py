"""Token sequences to a flat batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from gptcli.model.fast.batch import FlatBatch, RowGroup

# A row joins a group while it fills this share of it. Higher wastes less attention, lower makes fewer calls.
_LEAST_FILL = 0.7
# CPU matrix kernels are compiled for each shape, so padded lengths are kept to a few.
_LENGTH_STEP = 16
_OWN_TOKENS_PER_SHARED = 1.3  # in a row. The square of its length, for each token of its own, is least near 1.


@dataclass(frozen=True)
class TokenTree:
    """Sequences merged so that every common prefix is stored once."""

    tokens: np.ndarray
    positions: np.ndarray
    visible_until: np.ndarray | None
    paths: list[np.ndarray]  # for each sequence, where its tokens are

    def __len__(self) -> int:
        return len(self.tokens)


def merge(sequences: Sequence[np.ndarray]) -> TokenTree:
    """Lay sequences out as a tree, depth first: [1 2 3] and [1 2 4 5] become [1 2 3 4 5], with 3 hidden from 4 5."""
    if len(sequences) == 1:
        places = np.arange(len(sequences[0]))
        return TokenTree(sequences[0], places, None, [places])
    capacity = sum(map(len, sequences))
    tokens, positions, visible_until = np.zeros((3, capacity), dtype=np.int64)
    paths = [np.arange(0)] * len(sequences)
    previous = path = np.arange(0)
    size = 0
    for number in sorted(range(len(sequences)), key=lambda number: sequences[number].tolist()):
        sequence = sequences[number]
        overlap = min(len(sequence), len(previous))
        shared = int(np.argmax(np.append(sequence[:overlap] != previous[:overlap], True)))
        path = np.concatenate([path[:shared], np.arange(size, size + len(sequence) - shared)])
        size += len(sequence) - shared
        tokens[path], positions[path], visible_until[path] = sequence, np.arange(len(sequence)), size
        paths[number], previous = path, sequence
    return TokenTree(tokens[:size], positions[:size], visible_until[:size], paths)


def pack(rows: Sequence[TokenTree], shared: int = 0) -> tuple[FlatBatch, list[np.ndarray]]:
    """Return the batch, and the places in it of every sequence's tokens, in the order given.

    All rows begin with the same `shared` tokens, such as a prompt's. The batch holds those once.
    """
    rows = _joined(rows, shared) if shared else rows
    groups: list[list[int]] = []
    for number in sorted(range(len(rows)), key=lambda number: -len(rows[number])):
        if groups and len(rows[number]) >= _LEAST_FILL * _round_up(len(rows[groups[-1][0]])) - _LENGTH_STEP:
            groups[-1].append(number)
        else:
            groups.append([number])
    shared = shared if len(rows) > 1 else 0
    needs_padding = shared > 0 or len({len(row) for row in rows}) > 1

    row_groups, slots, tokens, positions, repeats, places = [], [], [], [], [], {}
    flat_size = padded_size = 0
    for group in groups:
        length = _round_up(len(rows[group[0]])) if needs_padding else len(rows[group[0]])
        row_groups.append(_row_group([rows[number] for number in group], length))
        for number in group:
            row, known = rows[number], shared if flat_size else 0  # the first row brings the shared tokens
            places[number] = np.concatenate([np.arange(known), flat_size + np.arange(len(row) - known)])
            tokens.append(row.tokens[known:])
            positions.append(row.positions[known:])
            slots.append(padded_size + np.arange(known, len(row)))
            repeats.append(padded_size + np.arange(known))
            flat_size += len(row) - known
            padded_size += length

    batch = FlatBatch(
        tokens=as_indices(tokens),
        positions=as_indices(positions),
        groups=row_groups,
        slots=as_indices(slots) if needs_padding else None,
        padding=as_indices([np.delete(np.arange(padded_size), np.concatenate(slots))]) if needs_padding else None,
        repeats=as_indices(repeats).view(-1, shared) if shared else None,
    )
    return batch, [places[number][path] for number, row in enumerate(rows) for path in row.paths]


def _joined(rows: Sequence[TokenTree], shared: int) -> list[TokenTree]:
    """Attention goes over the shared tokens again in every row, so short rows are joined into trees of a few."""
    trees: list[list[np.ndarray]] = []
    used = 0
    for row in rows:
        if not trees or used + len(row) - shared > _OWN_TOKENS_PER_SHARED * shared:
            trees.append([])
            used = 0
        trees[-1] += [row.tokens[path] for path in row.paths]
        used += len(row) - shared
    return [merge(sequences) for sequences in trees]


def as_indices(arrays: Sequence[np.ndarray]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(arrays).astype(np.int64, copy=False))


def _round_up(length: int) -> int:
    return -(-length // _LENGTH_STEP) * _LENGTH_STEP


def _row_group(rows: list[TokenTree], length: int) -> RowGroup:
    if all(row.visible_until is None for row in rows):
        return RowGroup(len(rows), length)
    visible_until = np.full((len(rows), length), length)  # padding sees itself, so no query is left without a key
    for limits, row in zip(visible_until, rows, strict=True):
        if row.visible_until is not None:
            limits[: len(row)] = row.visible_until
    return RowGroup(len(rows), length, torch.from_numpy(visible_until))

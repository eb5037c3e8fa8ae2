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

    All rows begin with the same `shared` tokens, such as a prompt's. The batch holds those once, before the rest.
    """
    groups: list[list[int]] = []
    sizes = [len(row) - shared for row in rows]
    for number in sorted(range(len(rows)), key=lambda number: -sizes[number]):
        if groups and sizes[number] >= _LEAST_FILL * _round_up(sizes[groups[-1][0]]) - _LENGTH_STEP:
            groups[-1].append(number)
        else:
            groups.append([number])
    needs_padding = len(set(sizes)) > 1

    row_groups = [RowGroup(1, shared)] if shared else []
    tokens, positions, slots = [rows[0].tokens[:shared]], [rows[0].positions[:shared]], [np.arange(shared)]
    flat_size = padded_size = shared
    places = {}
    for group in groups:
        length = _round_up(sizes[group[0]]) if needs_padding else sizes[group[0]]
        row_groups.append(_row_group([rows[number] for number in group], length, shared))
        for number in group:
            own = np.arange(sizes[number])
            places[number] = np.concatenate([np.arange(shared), flat_size + own])
            tokens.append(rows[number].tokens[shared:])
            positions.append(rows[number].positions[shared:])
            slots.append(padded_size + own)
            flat_size += len(own)
            padded_size += length

    batch = FlatBatch(
        tokens=as_indices(tokens),
        positions=as_indices(positions),
        groups=row_groups,
        slots=as_indices(slots) if needs_padding else None,
        padding=as_indices([np.delete(np.arange(padded_size), np.concatenate(slots))]) if needs_padding else None,
    )
    return batch, [places[number][path] for number, row in enumerate(rows) for path in row.paths]


def as_indices(arrays: Sequence[np.ndarray]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(arrays).astype(np.int64, copy=False))


def _round_up(length: int) -> int:
    return -(-length // _LENGTH_STEP) * _LENGTH_STEP


def _row_group(rows: list[TokenTree], length: int, shared: int) -> RowGroup:
    if not shared and all(row.visible_until is None for row in rows):
        return RowGroup(len(rows), length)
    visible_until = np.full((len(rows), length), length)  # padding sees itself, so no query is left without a key
    for limits, row in zip(visible_until, rows, strict=True):
        if row.visible_until is not None:
            limits[: len(row) - shared] = row.visible_until[shared:] - shared
    return RowGroup(len(rows), length, torch.from_numpy(visible_until), shared)

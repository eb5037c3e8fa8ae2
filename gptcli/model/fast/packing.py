"""Pack token sequences into a flat batch, storing common prefixes once."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from gptcli.model.fast.batch import FlatBatch, RowGroup

# A row joins a group if it fills this fraction of its length. Higher wastes less work, lower makes fewer calls.
_MIN_FILL = 0.7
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
        indices = np.arange(len(sequences[0]))
        return TokenTree(sequences[0], indices, None, [indices])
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


def pack(trees: Sequence[TokenTree], shared: int = 0) -> tuple[FlatBatch, list[np.ndarray]]:
    """Return the batch, and the indices in it of every sequence's tokens, in the order given.

    All trees begin with the same `shared` tokens, such as a prompt's. The batch holds those once, before the rest.
    """
    sizes = [len(tree) - shared for tree in trees]
    is_padded = len(set(sizes)) > 1
    row_groups = [RowGroup(1, shared)] if shared else []
    tokens, positions, slots = [trees[0].tokens[:shared]], [trees[0].positions[:shared]], [np.arange(shared)]
    flat_size = padded_size = shared
    indices = {}
    for length, rows in _lay_out(sizes, _LENGTH_STEP if is_padded else 1, can_share_rows=shared > 0):
        row_groups.append(_row_group([[trees[number] for number in row] for row in rows], length, shared))
        for row in rows:
            row_start = flat_size
            for number in row:
                indices[number] = np.concatenate([np.arange(shared), flat_size + np.arange(sizes[number])])
                tokens.append(trees[number].tokens[shared:])
                positions.append(trees[number].positions[shared:])
                flat_size += sizes[number]
            slots.append(padded_size + np.arange(flat_size - row_start))
            padded_size += length

    batch = FlatBatch(as_indices(tokens), as_indices(positions), row_groups, as_indices(slots) if is_padded else None)
    return batch, [indices[number][path] for number, tree in enumerate(trees) for path in tree.paths]


def _lay_out(sizes: list[int], step: int, can_share_rows: bool) -> list[tuple[int, list[list[int]]]]:
    """Return each group's length and rows, as numbers of trees. Short trees may fill up the rows of long ones.

    That needs a mask, so it is done only after a shared prefix, which needs one anyway.
    """
    waiting = deque(sorted(range(len(sizes)), key=lambda number: -sizes[number]))
    groups: list[tuple[int, list[list[int]]]] = []
    while waiting:
        row = [waiting.popleft()]
        size = sizes[row[0]]
        if not groups or size < _MIN_FILL * groups[-1][0] - _LENGTH_STEP:
            groups.append((-(-size // step) * step, []))
        length, rows = groups[-1]
        while can_share_rows and waiting and size + sizes[waiting[-1]] <= length:
            size += sizes[waiting[-1]]
            row.append(waiting.pop())
        rows.append(row)
    return groups


def as_indices(arrays: Sequence[np.ndarray]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(arrays).astype(np.int64, copy=False))


def _row_group(rows: list[list[TokenTree]], length: int, shared: int) -> RowGroup:
    if not shared and all(tree.visible_until is None for row in rows for tree in row):
        return RowGroup(len(rows), length)
    visible_until = np.full((len(rows), length), length)  # padding sees itself, so no query is left without a key
    for limits, row in zip(visible_until, rows, strict=True):
        start = 0
        for tree in row:
            ends = len(tree) if tree.visible_until is None else tree.visible_until[shared:]
            limits[start : start + len(tree) - shared] = start + ends - shared
            start += len(tree) - shared
    return RowGroup(len(rows), length, torch.from_numpy(visible_until), shared)

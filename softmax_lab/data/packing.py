"""Packs short sequences into rows of one length, so that little of a batch is padding."""

import bisect
import collections
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Rows(NamedTuple):
    """Packed sequences, each array `[rows, length]`.

    Attributes:
        ids: The inputs, with −1 at padding.
        targets: The id to predict at each place, or −1 if none.
        segments: Each place's sequence, counted from 1 in its row. 0 pads.
    """

    ids: Any
    targets: Any
    segments: Any

    def target_count(self) -> Any:
        """How many places the loss is a mean over."""
        return (self.targets >= 0).sum()


class Sequences(NamedTuple):
    """Sequences end to end: number i is `ids[bounds[i] : bounds[i + 1]]`, with its targets."""

    ids: np.ndarray
    targets: np.ndarray
    bounds: np.ndarray

    @classmethod
    def of(cls, pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> "Sequences":
        """From each sequence's ids and targets."""
        ids, targets = (np.concatenate(own, dtype=np.int32) for own in zip(*pairs, strict=True))
        return cls(ids, targets, np.cumsum([0, *(len(own) for own, _ in pairs)]))


def pack(sequences: Sequences, length: int) -> Rows:
    """Rows that hold each sequence once. A row takes the longest that still fits, until none does.

    No sequence may be longer than a row.
    """
    sizes, waiting = np.diff(sequences.bounds), collections.defaultdict(list)
    # RandomState, unlike Generator, is promised to give the same order in every NumPy release.
    order = np.random.RandomState(0).permutation(len(sizes))
    for index, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        waiting[size].append(index)
    starts, numbers = np.zeros((2, len(sizes)), np.int64)
    left, rows = sorted(waiting), 0
    while left:
        used = number = 0
        while fitting := bisect.bisect(left, length - used):
            size, number = left[fitting - 1], number + 1
            index = waiting[size].pop()
            starts[index], numbers[index] = rows * length + used, number
            used += size
            if not waiting[size]:
                del left[fitting - 1]
        rows += 1
    places = np.repeat(starts - sequences.bounds[:-1], sizes) + np.arange(len(sequences.ids))
    packed = np.full((3, rows * length), [[-1], [-1], [0]], np.int32)
    for row, values in zip(packed, (*sequences[:2], np.repeat(numbers, sizes)), strict=True):
        row[places] = values
    return Rows(*packed.reshape(3, rows, length))


def shuffled(rows: Rows, places: np.ndarray, seed: int) -> Rows:
    """The rows at these places of an endless stream, which has each row once an epoch."""
    epochs, ranks = np.divmod(places, len(rows.ids))
    chosen = np.zeros_like(ranks)
    for epoch in np.unique(epochs).tolist():
        chosen[epochs == epoch] = _order(len(rows.ids), seed, epoch)[ranks[epochs == epoch]]
    return Rows(*(array[chosen] for array in rows))


@functools.lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(count)

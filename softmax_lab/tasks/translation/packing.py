"""Packs sentence pairs into rows of one length, so that one compiled step wastes little."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from softmax_lab.models.encoder_decoder import Packing

SHORTEST_ROW = 64
_OPEN_ROWS = 32

Ids = Any
"""`[rows, length]`, on the host or on a device."""
IdPair = tuple[np.ndarray, np.ndarray]
"""A source and a target, each ending in its `<eos>`."""


class PairRows(NamedTuple):
    """Packed pairs. `target` is −1 at padding, and `previous` is what the decoder reads."""

    source: Ids
    sources: Packing
    previous: Ids
    target: Ids
    targets: Packing

    def target_tokens(self) -> Any:
        """How many tokens the loss is a mean over."""
        return (self.target >= 0).sum()


def pack(pairs: Sequence[IdPair], *, multiple: int = 1) -> PairRows:
    """Puts each pair into the first recent row with room for it. Empty rows fill up `multiple`."""
    length = max(SHORTEST_ROW, *(len(side) for pair in pairs for side in pair))
    rows: list[list[IdPair]] = []
    room: list[tuple[int, int]] = []
    for index in np.random.default_rng(0).permutation(len(pairs)):
        m, n = map(len, pairs[index])
        recent = range(max(0, len(rows) - _OPEN_ROWS), len(rows))
        row = next((i for i in recent if room[i][0] >= m and room[i][1] >= n), len(rows))
        if row == len(rows):
            rows.append([])
            room.append((length, length))
        rows[row].append(pairs[index])
        room[row] = room[row][0] - m, room[row][1] - n
    rows += [[]] * (-len(rows) % multiple)
    source, sources = lay_out([[pair[0] for pair in row] for row in rows], length)
    target, targets = lay_out([[pair[1] for pair in row] for row in rows], length)
    # A translation starts from the `<eos>` that also ends it.
    previous, _ = lay_out([[np.roll(pair[1], 1) for pair in row] for row in rows], length)
    return PairRows(source, sources, previous, np.where(targets.segments > 0, target, -1), targets)


def lay_out(rows: Sequence[Sequence[np.ndarray]], length: int) -> tuple[np.ndarray, Packing]:
    """Each row's sentences one after another, padded with id 0."""
    ids, segments, positions = np.zeros((3, len(rows), length), np.int32)
    for row, sentences in enumerate(rows):
        start = 0
        for segment, sentence in enumerate(sentences, start=1):
            own = row, slice(start, start := start + len(sentence))
            ids[own], segments[own], positions[own] = sentence, segment, range(len(sentence))
    return ids, Packing(segments, positions)

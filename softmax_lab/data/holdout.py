"""Chooses the held-out examples by a hash of their content.

The order of the examples then does not matter, and copies of one stay together.
"""

import hashlib
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

Holdout = Literal["hash", "last"]


def content_hash(pieces: Iterable[str]) -> tuple[int, int]:
    """32 bits of a text's hash, which ignores white space and how accents are stored; its size."""
    digest, length = hashlib.sha256(), 0
    for piece in pieces:
        digest.update("".join(unicodedata.normalize("NFD", piece).split()).encode())
        length += len(piece)
    return int.from_bytes(digest.digest()[:4]), length


def by_hash(hashes: np.ndarray, held_out: Sequence[int], parts: int) -> np.ndarray:
    """Each example's split. A held-out split takes one of `parts` ranges of hashes, from the top.

    A range that would be empty is widened to the next hash. So there must be more distinct hashes
    than held-out splits.
    """
    found, distinct, upper = np.zeros(len(hashes), np.int8), np.unique(hashes), 2**32
    for number, split in enumerate(reversed(held_out), 1):
        lower = min(2**32 * (parts - number) // parts, distinct[distinct < upper].max())
        lower = max(lower, distinct[len(held_out) - number + 1])  # Each other split needs one too.
        found[(lower <= hashes) & (hashes < upper)], upper = split, lower
    return found


def in_order(count: int, held_out: Sequence[int], parts: int) -> np.ndarray:
    """Each example's split, where the held-out splits take the last ones."""
    part = max(count // parts, 1)
    return np.repeat([0, *held_out], [count - part * len(held_out), *[part] * len(held_out)])

"""What each query sees, and what is added to its scores: one record, made from the options."""

import dataclasses
import functools
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from softmax_lab.attention.mods import Mod
from softmax_lab.errors import require

Window = int | np.integer | Sequence[int | np.integer | None]
"""`(left, right)`, the keys seen on each side of a query. A side may be None, for no limit."""
Numbers = ArrayLike | Sequence[Any]

HIDING_BIAS = -1e9
MAX_POSITION = 2**30 - 1
"""A position plus a window then fits 32 bits."""
MIN_CAP, MAX_CAP = 1e-20, 1e20
"""Past these, z / cap would leave float32's range, and the weights have reached their limits."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Visibility:
    """Query i sees key j if first_i ≤ j < end_i, in its own segment, where the masks allow.

    Each array has the axes `[batch, heads, queries, keys]`, of length 1 where it does not vary.
    So a block of the record is a slice of each array. None stands for an option not in use.

    Attributes:
        batch_and_head: The index along each of those axes, for the two functions.
        left: The keys seen before a query's position, or None for all.
        right: Likewise after it; 0 under causality.
        offset: The first query's position, or None if it is not known when compiling.
        has_lengths: Whether `end` depends on `key_lengths`.
        cap: The bound that the normaliser `soft_cap` puts on the scores.
    """

    query_positions: Array
    key_positions: Array
    first: Array | None
    end: Array | None
    query_segments: Array | None
    key_segments: Array | None
    mask: Array | None
    bias: Array | None
    slopes: Array | None
    score_mod: Mod | None
    mask_mod: Mod | None
    batch_and_head: tuple[Array, Array] | None
    left: int | None = dataclasses.field(metadata={"static": True})
    right: int | None = dataclasses.field(metadata={"static": True})
    offset: int | None = dataclasses.field(metadata={"static": True})
    has_lengths: bool = dataclasses.field(metadata={"static": True})
    cap: float | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def hides_keys(self) -> bool:
        """Whether any option could hide a key."""
        options = (self.first, self.end, self.key_segments, self.mask, self.bias, self.mask_mod)
        return any(option is not None for option in options)

    @property
    def _indices(self) -> tuple[Array, ...]:
        assert self.batch_and_head
        return *self.batch_and_head, self.query_positions, self.key_positions

    def where(self) -> Bool[Array, "#batch #heads #queries keys"]:
        """Every pair at once, so call it on a block."""
        keys = self.key_positions
        conditions: list[Any] = [] if self.mask is None else [self.mask]
        if self.mask_mod is not None:
            conditions.append(self.mask_mod.on_pairs(*self._indices))
        if self.first is not None:
            conditions.append(keys >= self.first)
        if self.end is not None:
            conditions.append(keys < self.end)
        if self.key_segments is not None:
            conditions.append(self.key_segments == self.query_segments)
        if self.bias is not None:
            conditions.append(~(self.bias <= _hiding(self.bias.dtype)))
        return functools.reduce(jnp.logical_and, conditions, jnp.ones(keys.shape, bool))

    def with_real_queries(self, count: Any) -> "Visibility":
        """The same, for a kernel that has padded `count` queries by repeating the last one.

        A repeated query lies off the diagonals that `score_mod` is computed on, so it sees no key.
        """
        queries = self.query_positions.shape[2]
        if self.score_mod is None or queries == count:
            return self
        end = MAX_POSITION if self.end is None else self.end
        is_real = jnp.arange(queries).reshape(1, 1, queries, 1) < count
        return dataclasses.replace(self, end=jnp.where(is_real, end, 0).astype(jnp.int32))

    def modified(
        self, scores: Float[Array, "batch heads queries keys"], shift: Array | None
    ) -> Float[Array, "batch heads queries keys"]:
        """score_mod(scores) + (bias − shift) − slope · distance, under the cap if there is one.

        The last term is ALiBi (Press et al., 2022: https://arxiv.org/abs/2108.12409).
        """
        if self.score_mod is not None:
            # It may be NaN at a hidden pair, as ln(i − j) is, which must not reach q's gradient.
            scores = jnp.where(self.where(), scores, 0) if self.hides_keys else scores
            scores = self.score_mod.on_scores(scores, *self._indices)
        if self.bias is not None:
            bias = self.bias.astype(scores.dtype)
            scores += bias if shift is None else bias - shift
        if self.slopes is not None:
            distance = jnp.abs(self.query_positions - self.key_positions)
            scores -= self.slopes.astype(scores.dtype) * distance.astype(scores.dtype)
        if self.cap is None:
            return scores
        return capped(jnp.where(self.where(), scores, -jnp.inf), self.cap)


def capped(z: Array, cap: float) -> Array:
    """cap · tanh(z / cap), except that a hidden score stays −∞."""
    require(cap > 0, f"soft_cap's cap must be positive, not {cap}.")
    if cap > MAX_CAP:
        return z
    cap = max(cap, MIN_CAP)
    return jnp.where(z == -jnp.inf, -jnp.inf, cap * jnp.tanh(z / cap))


def from_options(
    shape: tuple[Any, ...],
    *,
    mask: Numbers | None = None,
    bias: Numbers | None = None,
    causal: bool = False,
    window: Window | None = None,
    segment_ids: Numbers | None = None,
    key_lengths: Numbers | None = None,
    query_offset: Numbers | None = None,
    alibi_slopes: Numbers | None = None,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
) -> Visibility:
    """Checks `attend`'s options against the scores' shape, `[batch, heads, queries, keys]`."""
    batch, heads, queries, keys = shape
    left, right = sides(window)
    right = 0 if causal else right
    start = keys - queries if query_offset is None else query_offset
    offset = int(start) if isinstance(start, numbers.Integral) else None
    positions = jnp.arange(queries, dtype=jnp.int32).reshape(1, 1, queries, 1)
    if offset is None:
        positions += _per_sequence("query_offset", start, batch)
    else:
        require(abs(offset) <= MAX_POSITION, f"query_offset must lie within ±{MAX_POSITION:,}.")
        positions += offset
    if offset is not None and not is_symbolic(queries, keys):  # Drop a limit that no query meets.
        left = None if left is None or left >= offset + queries - 1 else left
        right = None if right is None or offset + right >= keys - 1 else right

    end = None if right is None else positions + (right + 1)
    if key_lengths is not None:
        lengths = _per_sequence("key_lengths", key_lengths, batch)
        end = lengths if end is None else jnp.minimum(end, lengths)
    query_segments, key_segments = _segments(segment_ids, batch, queries, keys)
    mask_array = _pairwise("mask", mask, shape)
    require(
        mask_array is None or mask_array.dtype == jnp.bool_,
        "The mask must be boolean, True where a query sees a key. For 0s and 1s pass mask != 0.",
    )
    bias_array = _pairwise("bias", bias, shape)
    require(
        bias_array is None or bias_array.dtype != jnp.bool_,
        "The bias is added to the scores, so it must be numbers. Pass booleans as mask.",
    )
    indices = (jnp.arange(n, dtype=jnp.int32) for n in (batch, heads))
    batch_and_head = next(indices)[:, None, None, None], next(indices)[None, :, None, None]
    return Visibility(
        query_positions=positions,
        key_positions=jnp.arange(keys, dtype=jnp.int32).reshape(1, 1, 1, keys),
        first=None if left is None else positions - left,
        end=end,
        query_segments=query_segments,
        key_segments=key_segments,
        mask=mask_array,
        bias=bias_array,
        slopes=_slopes(alibi_slopes, heads),
        score_mod=score_mod,
        mask_mod=mask_mod,
        batch_and_head=batch_and_head if score_mod or mask_mod else None,
        left=left,
        right=right,
        offset=offset,
        has_lengths=key_lengths is not None,
    )


def sides(window: Window | None) -> tuple[int | None, int | None]:
    """A window's left and right side; one number stands for both."""
    both = window if isinstance(window, Sequence) else (window, window)
    require(
        len(both) == 2
        and all(n is None or (isinstance(n, int | np.integer) and n >= 0) for n in both),
        "window must be (left, right), the keys seen on each side of a query: "
        f"whole numbers from 0, or None for no limit. It is {window!r}.",
    )
    left, right = (None if n is None else min(int(n), MAX_POSITION) for n in both)
    return left, right


def is_symbolic(*sizes: Any) -> bool:
    """Whether any size is a symbol, as it can be in `jax.export`."""
    return any(jax.export.is_symbolic_dim(size) for size in sizes)


def _hiding(dtype: Any) -> Array:
    """A bias of this or less hides its key: −10⁹, as in additive masks, or the type's lowest."""
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.asarray(max(HIDING_BIAS, float(jnp.finfo(dtype).min)), dtype)
    return jnp.asarray(max(-(10**9), jnp.iinfo(dtype).min or -1))


def _integers(name: str, value: Any) -> Array:
    if isinstance(value, np.ndarray | np.integer | int):  # JAX would wrap these without a word.
        given = np.asarray(value)
        require(
            given.dtype.kind not in "iuO" or np.all((given >= -(2**31)) & (given < 2**31)),
            f"{name} must fit 32 bits.",
        )
    array = jnp.asarray(value)
    require(array.dtype.kind in "iu", f"{name} must be whole numbers, not {array.dtype}.")
    return array


def _per_sequence(name: str, value: Any, batch: Any) -> Array:
    array = _integers(name, value)
    require(
        array.shape in ((), (1,), (batch,)),
        f"{name} must be a number or have the shape [batch] = ({batch},), not {array.shape}.",
    )
    return array.astype(jnp.int32).reshape(array.size, 1, 1, 1)


def _segments(ids: Any, batch: Any, queries: Any, keys: Any) -> tuple[Array | None, Array | None]:
    if ids is None:
        return None, None
    is_pair = isinstance(ids, Sequence) and len(ids) == 2 and jnp.asarray(ids[0]).ndim == 2
    of_queries, of_keys = (_integers("segment_ids", x) for x in (ids if is_pair else (ids, ids)))
    require(
        of_queries.shape in ((batch, queries), (1, queries))
        and of_keys.shape in ((batch, keys), (1, keys)),
        "segment_ids must be [batch, length], or a pair of such arrays for queries and keys: "
        f"{batch, queries} and {batch, keys}. They are {of_queries.shape} and {of_keys.shape}.",
    )
    return of_queries[:, None, :, None], of_keys[:, None, None, :]


def _pairwise(name: str, value: Any, shape: tuple[Any, ...]) -> Array | None:
    if value is None:
        return None
    given = jnp.asarray(value)
    array = given.reshape((1,) * (4 - given.ndim) + given.shape)
    require(
        array.ndim == 4 and all(n in (1, m) for n, m in zip(array.shape, shape, strict=True)),
        f"The {name} must broadcast to [batch, heads, queries, keys] = {shape}; "
        f"its shape is {given.shape}.",
    )
    return array


def _slopes(value: Any, heads: Any) -> Array | None:
    if value is None:
        return None
    array = jnp.asarray(value)
    require(
        array.shape in ((), (1,), (heads,)),
        f"alibi_slopes must have one entry for each head of q, ({heads},), not {array.shape}.",
    )
    return array.reshape(1, array.size, 1, 1)

"""Chooses how a head predicts: by a shortcut of its own, or by a pass over all its words.

These functions see flat batches that the public methods of `Head` have checked.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from softmax_lab.heads.kernels import streaming
from softmax_lab.heads.kernels.routing import largest_in_batch
from softmax_lab.heads.kernels.sharding import varying_alike
from softmax_lab.heads.kernels.streaming import WordScorer
from softmax_lab.heads.prediction import drawing, ranking, selection, token_tiles
from softmax_lab.heads.prediction.exclusion import Exclusion

SEARCH_TOKENS = 64
"""Tokens in one pruned search, which takes as long as its hardest token needs."""
DESCENT_TOKENS = 2**12
"""Tokens that go down a hierarchy together."""
NUCLEUS_SCORES = 2**22
"""The scores that are held at once to sample with `top_p` alone, unless one token has more."""

Hidden = Float[Array, "tokens dim"]
PerToken = Float[Array, " tokens"]
Ids = Int[Array, " tokens"]


class Shortcuts(NamedTuple):
    """What a head can do faster than by a pass over its `sweeps`. What it cannot is None.

    Attributes:
        descend: `(head, params, hidden, key) -> ids`, drawn at temperature 1.
        search: `(head, params, hidden, k, exclusion) -> selection.Found`.
        candidates: `(head, params, hidden, count, mask) -> (log_probs, ids)`, among which are the
            best `count` words that the mask does not exclude.
    """

    descend: Callable[..., Array] | None = None
    search: Callable[..., selection.Found] | None = None
    candidates: Callable[..., selection.Best] | None = None


class TemperatureKind(enum.Enum):
    """The temperatures that may each be sampled in a way of their own."""

    ZERO = enum.auto()
    ONE = enum.auto()
    OTHER = enum.auto()


def kinds_of(head: Any, temperature: Any, k: int | None, top_p: Any) -> frozenset[TemperatureKind]:
    """The kinds of temperature that may occur, so that no other way need be compiled.

    The kinds that have no shortcut come together, so that one program serves them all.
    """
    if k is not None or not isinstance(temperature, np.ndarray) or not temperature.size:
        return frozenset(TemperatureKind)
    found = frozenset(kind for kind, rows in _by_kind(temperature).items() if rows.any())
    alike = frozenset(TemperatureKind) - _kinds_with_a_shortcut(head, top_p)
    return found | alike if found & alike else found


def top_k(head: Any, params: Any, hidden: Hidden, k: int, exclusion: Exclusion) -> selection.Best:
    """The exact log-probabilities and ids of the k likeliest words that are not excluded."""
    find = _streamed_top_k if head._prediction_shortcuts().search is None else _pruned_top_k
    return find(k, head, params, hidden, exclusion)


def sample(
    head: Any,
    params: Any,
    hidden: Hidden,
    key: PRNGKeyArray,
    temperature: PerToken,
    k: int | None,
    top_p: PerToken | None,
    kinds: frozenset[TemperatureKind],
) -> Ids:
    """One word for each token."""
    params, hidden, temperature, top_p = lax.stop_gradient((params, hidden, temperature, top_p))

    def among_best(k: int) -> Array:
        log_probs, ids = top_k(head, params, hidden, k, Exclusion())
        places = drawing.among_best(log_probs, key, temperature, top_p)
        return jnp.take_along_axis(ids, places[:, None], axis=1)[:, 0]

    def over_all_words() -> Array:
        if top_p is None:
            return _streamed_sample(head, params, hidden, key, temperature)
        return _nucleus_sample(head, params, hidden, key, temperature, top_p)

    if k is not None:
        return among_best(k)
    shortcuts = {
        TemperatureKind.ZERO: functools.partial(among_best, 1),
        TemperatureKind.ONE: functools.partial(_descend, head, params, hidden, key),
    }
    ways: dict[TemperatureKind, Callable[[], Array]] = dict.fromkeys(
        TemperatureKind, over_all_words
    )
    ways |= {kind: shortcuts[kind] for kind in _kinds_with_a_shortcut(head, top_p)}

    rows_by_way: dict[Callable[[], Array], Array] = {}
    for kind, rows in _by_kind(temperature).items():
        if kind in kinds:
            rows_by_way[ways[kind]] = rows | rows_by_way.get(ways[kind], False)
    if len(rows_by_way) == 1:
        return next(iter(rows_by_way))()
    ids, _ = varying_alike((jnp.zeros_like(temperature, jnp.int32), (params, hidden, key, top_p)))
    for way, rows in rows_by_way.items():
        ids = _where_needed(rows, way, ids)
    return ids


def ranks(head: Any, params: Any, hidden: Hidden, targets: Ids, exclusion: Exclusion) -> Ids:
    """Each target's place in `top_k`, or the vocabulary's size if it is excluded."""
    params, hidden = lax.stop_gradient((params, hidden))

    def score(scorers: list[WordScorer], _: Any, targets: Array, __: Any) -> Array:
        return ranking.target_scores(scorers, targets, head.vocab_size)[:, None]

    def count(scorers: list[WordScorer], _: Any, per_token: Any, device: Any) -> Array:
        targets, scores, lists = per_token
        own = exclusion._replace(lists=lists)
        return ranking.count_above(
            scorers, targets, scores, own, head.vocab_size, is_split=device is not None
        )[:, None]

    scores = head._search_vocabulary(score, params, hidden, targets).max(axis=1)
    counts = head._search_vocabulary(count, params, hidden, (targets, scores, exclusion.lists))
    is_excluded = exclusion.contains(targets[:, None])[:, 0]
    return jnp.where(is_excluded, head.vocab_size, counts.sum(axis=1, dtype=jnp.int32))


def _streamed_top_k(k: int, head: Any, params: Any, hidden: Hidden, exclusion: Exclusion) -> Any:
    # The best k that are not in a token's own list of m lie among its best k + m.
    count = k if exclusion.lists is None else min(k + exclusion.lists.shape[1], head.vocab_size)
    mask = exclusion.mask

    def best(scorers: list[WordScorer], tokens: Any, *_: Any) -> selection.Candidates:
        return selection.candidates(scorers, tokens, count, mask)

    if (shortcut := head._prediction_shortcuts().candidates) is not None:
        log_probs, ids = selection.top_k(shortcut(head, params, hidden, count, mask), k, exclusion)
    else:
        found = head._search_vocabulary(best, params, hidden, None)
        scores, ids = selection.top_k((found.scores, found.ids), k, exclusion)
        log_probs = scores if head.factorized else found.normalized(scores)
    return streaming.at_most_zero(log_probs), ids


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _pruned_top_k(k: int, head: Any, params: Any, hidden: Hidden, exclusion: Exclusion) -> Any:
    """The head's own search. Where that gives up, all words are scored for its tile of tokens."""

    def search(shared: Any, per_token: Any, _: Array) -> Any:
        (head, params, mask), (hidden, lists) = shared, per_token
        own = Exclusion(mask, lists)
        log_probs, ids, is_proved = head._prediction_shortcuts().search(
            head, params, hidden, k, own
        )
        found = streaming.at_most_zero(log_probs), ids
        if is_proved is None:
            return found
        streamed = functools.partial(_streamed_top_k, k, head, params, hidden, own)
        return _where_needed(~is_proved[:, None], streamed, found)

    shared, per_token = (head, params, exclusion.mask), (hidden, exclusion.lists)
    return token_tiles.on_each_device(search, shared, per_token, SEARCH_TOKENS, head._placement)


@_pruned_top_k.defjvp
def _pruned_top_k_jvp(k: int, primals: Any, tangents: Any) -> Any:
    """A loop whose length depends on the data has no gradient, but the pass over all words has."""
    return jax.jvp(functools.partial(_streamed_top_k, k), primals, tangents)


def _descend(head: Any, params: Any, hidden: Hidden, key: PRNGKeyArray) -> Ids:
    def descend(shared: Any, hidden: Array, number: Array) -> Array:
        head, params, key = shared
        own_key = jax.random.fold_in(key, number)
        return head._prediction_shortcuts().descend(head, params, hidden, own_key)

    shared = head, params, key
    return token_tiles.on_each_device(descend, shared, hidden, DESCENT_TOKENS, head._placement)


def _streamed_sample(
    head: Any, params: Any, hidden: Hidden, key: PRNGKeyArray, temperature: PerToken
) -> Ids:
    def draw(scorers: list[WordScorer], tokens: Any, temperature: Array, device: Any) -> Any:
        own_key = key if device is None else jax.random.fold_in(key, device)
        return drawing.draw(scorers, tokens, own_key, temperature)

    return drawing.winner(head._search_vocabulary(draw, params, hidden, temperature), temperature)


def _nucleus_sample(
    head: Any,
    params: Any,
    hidden: Hidden,
    key: PRNGKeyArray,
    temperature: PerToken,
    top_p: PerToken,
) -> Ids:
    """A nucleus may hold most of the words, so all scores are held, for a few tokens at a time."""

    def list_words(scorers: list[WordScorer], tokens: Any, *_: Any) -> Any:
        ids = streaming.all_ids(scorers)
        return streaming.in_order(scorers, tokens), jnp.broadcast_to(ids, (tokens, len(ids)))

    def draw(_: None, per_token: Any, number: Array) -> Array:
        hidden, temperature, top_p = per_token
        scores, ids = head._search_vocabulary(list_words, params, hidden, None)
        places = drawing.from_nucleus(scores, jax.random.fold_in(key, number), temperature, top_p)
        return jnp.take_along_axis(ids, places[:, None], axis=1)[:, 0]

    tile = max(1, NUCLEUS_SCORES // head.vocab_size)
    return token_tiles.in_tiles(draw, None, (hidden, temperature, top_p), tile)


def _by_kind(temperature: Any) -> dict[TemperatureKind, Any]:
    is_zero, is_one = temperature <= 0, temperature == 1
    return {
        TemperatureKind.ZERO: is_zero,
        TemperatureKind.ONE: is_one,
        TemperatureKind.OTHER: ~(is_zero | is_one),
    }


def _kinds_with_a_shortcut(head: Any, top_p: Any) -> set[TemperatureKind]:
    """A search finds the greedy word, and a descent draws from the distribution as it is."""
    shortcuts = head._prediction_shortcuts()
    ways = {
        TemperatureKind.ZERO: shortcuts.search,
        TemperatureKind.ONE: shortcuts.descend if top_p is None else None,
    }
    return {kind for kind, way in ways.items() if way is not None}


def _where_needed(rows: Array, compute: Callable[[], Any], otherwise: Any) -> Any:
    """`where(rows, compute(), otherwise)`, which computes nothing if no row needs it."""

    def update() -> Any:
        return jax.tree.map(functools.partial(jnp.where, rows), compute(), otherwise)

    return lax.cond(largest_in_batch(rows.sum(dtype=jnp.int32)) > 0, update, lambda: otherwise)

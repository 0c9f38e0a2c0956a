"""Reads only some classes of a two-level softmax: to draw a word, or to find the likeliest ones.

No word is likelier than its class. So once a search has k words, it can skip every class that is
less likely than the worst of them.

Classes differ in size, so each is cut into pieces of one length. A loop then takes a fixed number
of pieces at a time, whichever classes they belong to.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from softmax_lab import online_softmax
from softmax_lab.heads.kernels import routing, tiling
from softmax_lab.heads.kernels.blocks import LogitBlock, block_scores, centered
from softmax_lab.heads.kernels.sharding import varying_alike
from softmax_lab.heads.prediction import drawing, selection
from softmax_lab.heads.prediction.exclusion import Exclusion

FEWEST_WORDS = 2**13
"""In a smaller vocabulary, the rounds of a search take longer than to score every word."""
PIECE_ROWS = 32
ROUND_CLASSES = 32
ROUND_PIECES = 128
"""A token visits at most so many classes in one round and, unless one class has more, pieces."""
MOST_VISITED = 1 / 8
"""To score this share of the words for each token apart takes as long as all for all together."""
FEWEST_ROUNDS = 4
"""Only after so many rounds does the number of classes that remain tell what the search costs."""
HARMLESS_BIAS = 1024
"""To add a bias of up to this size costs a float32 product no digit that matters."""


def _pieces_in(sizes: Array) -> Array:
    return (sizes + PIECE_ROWS - 1) // PIECE_ROWS


def _over_pieces(
    counts: Int[Array, " tokens"],
    at_once: int,
    step: Callable[[Any, Array, Array, Array], Any],
    state: Any,
) -> Any:
    """Folds `step(state, owners, numbers, turn)` over each token's `counts` pieces, in order.

    A piece is named by the token that owns it and its number among that token's. The last turn is
    filled up with numbers past the last token's count.
    """
    ends = jnp.cumsum(counts)

    def turn(i: Array, state: Any) -> Any:
        places = i * at_once + jnp.arange(at_once)
        owners = jnp.minimum(jnp.sum(ends <= places[:, None], axis=1), ends.shape[0] - 1)
        return step(state, owners, places - (ends - counts)[owners], i)

    turns = (routing.largest_in_batch(ends[-1]) + at_once - 1) // at_once
    return lax.fori_loop(0, turns, turn, state)


def _piece_logits(
    words: LogitBlock, owners: Array, starts: Array, stops: Array
) -> Float[Array, "pieces rows"]:
    """The owners' logits of the pieces that begin at `starts`, with −∞ from the row `stops` on."""
    rows = starts[:, None] + jnp.arange(PIECE_ROWS)
    is_real = rows < stops[:, None]
    own = words._replace(features=words.features[owners])
    return jnp.where(is_real, block_scores(own, jnp.where(is_real, rows, 0)), -jnp.inf)


def _at_once(platform: tiling.Platform, words: LogitBlock, classes: int) -> int:
    """Pieces in one turn: no more than the whole table has."""
    return min(platform.class_pieces, words.rows // PIECE_ROWS + classes)


def _centered(words: LogitBlock, bounds: Array) -> LogitBlock:
    """`blocks.centered`, which reads every bias, unless a look at each class shows no need."""
    assert words.bias is not None
    largest = words.bias[bounds[:-1]].max().astype(words.features.dtype)
    shift = lax.cond(
        abs(largest) <= HARMLESS_BIAS,
        lambda: jnp.zeros_like(largest),
        lambda: centered([words])[0].bias_shift,
    )
    return words._replace(bias_shift=shift)


def sample(
    words: LogitBlock,
    bounds: Int[Array, " bounds"],
    classes: Int[Array, " tokens"],
    key: PRNGKeyArray,
) -> Int[Array, " tokens"]:
    """A row of each token's class: a piece by its mass, and then a row of that piece."""
    words, tokens = _centered(words, bounds), classes.shape[0]
    starts, stops = bounds[classes], bounds[classes + 1]
    piece_key, row_key = jax.random.split(key)

    def step(state: Any, owners: Array, numbers: Array, turn: Array) -> Any:
        old_peak, best, first_rows, kept_logits = state
        firsts = (starts[owners] + PIECE_ROWS * numbers).astype(starts.dtype)
        logits = _piece_logits(words, owners, firsts, stops[owners])
        # Masses are relative to the class's largest logit so far, which could swamp the noise.
        peak = old_peak.at[owners].max(online_softmax.peak_of(logits, axis=1))
        log_masses = jax.nn.logsumexp(logits - peak[owners, None], axis=1)
        noisy_masses = log_masses + drawing.gumbel(jax.random.fold_in(piece_key, turn), log_masses)
        best = (best + (old_peak - peak)).at[owners].max(noisy_masses)
        wins = (noisy_masses == best[owners]) & (noisy_masses > -jnp.inf)
        # Two pieces may tie, and then the row and the logits must come from the same one.
        places = jnp.where(wins, jnp.arange(len(noisy_masses)), -1)
        winners = jnp.full_like(best, -1, places.dtype).at[owners].max(places)
        return (
            peak,
            best,
            jnp.where(winners < 0, first_rows, firsts[winners]),
            jnp.where(winners[:, None] < 0, kept_logits, logits[winners]),
        )

    def on_platform(platform: tiling.Platform) -> Any:
        nothing = jnp.full((tokens, PIECE_ROWS), -jnp.inf, words.features.dtype)
        lowest = jnp.full(tokens, jnp.finfo(nothing.dtype).min, nothing.dtype)
        first, _ = varying_alike(((lowest, nothing[:, 0], starts, nothing), (words, key)))
        at_once = _at_once(platform, words, len(bounds))
        return _over_pieces(_pieces_in(stops - starts), at_once, step, first)

    *_, first_rows, logits = tiling.by_platform(on_platform)
    return first_rows + drawing.categorical(row_key, logits, jnp.ones(tokens, logits.dtype))


class _ClassFrontier(NamedTuple):
    """What each token has still to visit, with −∞ for the rest, and its best rows so far."""

    rounds: Any
    ceilings: Float[Array, "tokens classes"]
    best: Any
    met_nan: Array

    def needs(self, log_probs: Float[Array, "tokens n"]) -> Bool[Array, "tokens n"]:
        """Whether a class so likely could hold one of the best k words, or one that ties."""
        return (log_probs >= self.best[0].min(axis=1, keepdims=True)) & (log_probs > -jnp.inf)


def top_k(
    words: LogitBlock,
    bounds: Int[Array, " bounds"],
    largest_class: int,
    ids: Int[Array, " words"],
    class_log_probs: Float[Array, "tokens classes"],
    ceilings: Float[Array, "tokens classes"],
    k: int,
    exclusion: Exclusion,
) -> selection.Found:
    """The k likeliest words. In each round, every token visits its likeliest remaining classes.

    The first rounds take few classes, since the words that they find rule out most of the others.
    The search gives up where so many remain that it is faster to score every word for all tokens.
    It also does if it needs a class that has no room, so `largest_class` may be a guess.
    No word is likelier than its class's entry of `ceilings`, by which the classes are ranked.
    """
    words, (tokens, classes) = _centered(words, bounds), class_log_probs.shape
    sizes, most = jnp.diff(bounds), min(ROUND_CLASSES, classes)
    largest = -(-largest_class // PIECE_ROWS)
    room = max(largest, min(ROUND_PIECES, most * largest))
    token = jnp.arange(tokens)[:, None]

    def visit(old: _ClassFrontier, at_once: int) -> _ClassFrontier:
        log_probs, chosen = lax.top_k(old.ceilings, most)
        is_early = jnp.arange(most) < (k + 1) // 2 * 2.0**old.rounds
        fits = jnp.cumsum(_pieces_in(sizes[chosen]), axis=1) <= room
        # In the classes' own order, the first of the words that tie is met first.
        chosen = jnp.sort(jnp.where(old.needs(log_probs) & is_early & fits, chosen, classes))
        log_probs = class_log_probs.at[token, chosen].get(mode="fill", fill_value=-jnp.inf)
        starts, within = _within_classes(words, bounds, chosen, log_probs, room, at_once)
        is_nan = jnp.isnan(within)
        found = _best_rows(starts, jnp.where(is_nan, -jnp.inf, within), ids, k, exclusion)
        return _ClassFrontier(
            old.rounds + 1,
            old.ceilings.at[token, chosen].set(-jnp.inf, mode="drop"),
            selection.merged(old.best, found),
            old.met_nan | is_nan.any(axis=(1, 2)),
        )

    def goes_on(state: _ClassFrontier) -> Array:
        needed = jnp.where(state.needs(state.ceilings), sizes, 0)
        is_cheap = needed.sum(dtype=jnp.float32) <= words.rows * max(1, MOST_VISITED * tokens)
        has_room = (_pieces_in(sizes[state.ceilings.argmax(axis=1)]) <= room).all()
        is_early = state.rounds < FEWEST_ROUNDS
        return needed.any() & has_room & (is_cheap | is_early)

    def search(platform: tiling.Platform) -> selection.Found:
        is_nan = jnp.isnan(ceilings)
        nothing = jnp.full((tokens, k), -jnp.inf, class_log_probs.dtype)
        first = _ClassFrontier(
            jnp.int32(0),
            jnp.where(is_nan, -jnp.inf, ceilings),
            (nothing, jnp.zeros((tokens, k), jnp.int32)),
            is_nan.any(axis=1),
        )
        first, _ = varying_alike((first, (words, exclusion)))
        at_once = _at_once(platform, words, classes)
        last = lax.while_loop(goes_on, lambda state: visit(state, at_once), first)
        is_proved = ~last.needs(last.ceilings).any(axis=1)
        return selection.finished(last.best, ids, last.met_nan, is_proved)

    return tiling.by_platform(search)


def _within_classes(
    words: LogitBlock,
    bounds: Int[Array, " bounds"],
    classes: Int[Array, "tokens chosen"],
    class_log_probs: Float[Array, "tokens chosen"],
    room: int,
    at_once: int,
) -> tuple[Int[Array, "tokens room"], Float[Array, "tokens room rows"]]:
    """The first row of each piece of each token's own classes, and its words' log-probabilities.

    A class past the last is empty. Whatever room is left holds −∞.
    """
    (tokens, chosen), slots = classes.shape, jnp.arange(room)
    token = jnp.arange(tokens)[:, None]
    first_rows, last_rows = (bounds.at[classes + i].get(mode="clip") for i in (0, 1))
    counts = _pieces_in(last_rows - first_rows)
    ends = jnp.cumsum(counts, axis=1)
    which = jnp.minimum(jnp.sum(ends[:, :, None] <= slots, axis=1), chosen - 1)
    starts = (first_rows - PIECE_ROWS * (ends - counts))[token, which] + PIECE_ROWS * slots
    stops = last_rows[token, which]

    def score(logits: Array, owners: Array, numbers: Array, _: Array) -> Array:
        own = _piece_logits(words, owners, starts[owners, numbers], stops[owners, numbers])
        return logits.at[owners, numbers].set(own, mode="drop")

    nothing = jnp.full_like(class_log_probs, -jnp.inf, shape=(tokens, room, PIECE_ROWS))
    logits = _over_pieces(ends[:, -1], at_once, score, nothing)

    peaks = online_softmax.lowest(class_log_probs).at[token, which].max(logits.max(axis=2))
    gaps = logits - peaks[token, which][..., None]
    totals = jnp.zeros_like(peaks).at[token, which].add(jnp.exp(gaps).sum(axis=2))
    offsets = class_log_probs - online_softmax.log_total(totals)
    return starts.astype(jnp.int32), gaps + offsets[token, which][..., None]


def _best_rows(
    starts: Int[Array, "tokens pieces"],
    log_probs: Float[Array, "tokens pieces rows"],
    ids: Int[Array, " words"],
    k: int,
    exclusion: Exclusion,
) -> tuple[Array, Array]:
    """The log-probabilities and rows of the pieces that hold the best k words not excluded."""
    tokens, pieces = starts.shape
    rows = starts[..., None] + jnp.arange(PIECE_ROWS, dtype=starts.dtype)
    is_excluded = exclusion.contains(ids[rows.reshape(tokens, -1)]).reshape(rows.shape)
    log_probs = jnp.where(is_excluded, -jnp.inf, log_probs)
    best = jnp.arange(tokens)[:, None], lax.top_k(log_probs.max(axis=2), min(k, pieces))[1]
    return log_probs[best].reshape(tokens, -1), rows[best].reshape(tokens, -1)

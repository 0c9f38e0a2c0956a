"""Two-level hierarchical softmax (Goodman, 2001, https://arxiv.org/abs/cs/0108006).

`p(w) = p(class(w)) · p(w | class(w))`. About √V classes cost O(√V) a token: each class's rows lie
together, and a token is scored against its own class alone.
"""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from softmax_lab import chunks, online_softmax
from softmax_lab.chunks import Chunk, rows_of
from softmax_lab.heads import fused
from softmax_lab.heads.base import Head, Hidden, Key, Params
from softmax_lab.heads.initializers import init_table, log_table
from softmax_lab.heads.kernels import tiling
from softmax_lab.heads.kernels.blocks import BANNED, LogitBlock, block_scorer, centered
from softmax_lab.heads.kernels.routing import take
from softmax_lab.heads.kernels.sharding import varying_alike
from softmax_lab.heads.kernels.streaming import WordScorer, chunk_length
from softmax_lab.heads.prediction import class_search, drawing
from softmax_lab.heads.prediction.exclusion import Exclusion
from softmax_lab.heads.prediction.methods import Shortcuts
from softmax_lab.heads.prediction.selection import Found
from softmax_lab.heads.pytree import static
from softmax_lab.heads.tokens import Tokens, weighted_losses
from softmax_lab.heads.vocabulary.classes import assign
from softmax_lab.heads.vocabulary.counts import inverse, unigram

PerClass = Float[Array, "classes tokens"]


def class_based(
    counts: np.ndarray,
    dim: int,
    vectors: Any = None,
    *,
    classes: Any = "sqrt_frequency",
    num_classes: int | None = None,
    seed: int = 0,
) -> Head:
    """A softmax over about √V classes, then one within the target's class (Goodman, 2001)."""
    labels = assign(counts, classes, num_classes, vectors, seed)
    ids, shares = np.argsort(labels, kind="stable"), unigram(counts)
    class_shares = np.bincount(labels, shares)
    return ClassBased(
        vocab_size=len(counts),
        dim=dim,
        num_classes=len(class_shares),
        ids=jnp.asarray(ids, jnp.int32),
        rows=jnp.asarray(inverse(ids)),
        row_classes=jnp.asarray(labels[ids], jnp.int32),
        bounds=jnp.asarray(np.r_[0, np.cumsum(np.bincount(labels))], jnp.int32),
        initial_class_bias=log_table(class_shares),
        initial_word_bias=log_table((shares / class_shares[labels])[ids]),
    )


class ClassBased(Head):
    """Parameters `{"classes": …, "words": …}`, each an `"embedding"` and a `"bias"`.

    A class in which every word has a bias of −∞ gets no probability.

    Attributes:
        largest_class: The most words in a class, which bounds an accelerator's loops. It is not
            stored but read off `bounds`, and stays None if they are traced.
        ids: The word of each row. A class's rows lie together.
        rows: The row of each word.
        row_classes: The class of each row.
        bounds: Class c has the rows `bounds[c] … bounds[c + 1] - 1`.
    """

    num_classes: int = static()
    largest_class: int | None = dataclasses.field(
        default=None, metadata={"static": True, "stored": False}
    )
    ids: Array
    rows: Array
    row_classes: Array
    bounds: Array
    initial_class_bias: Array
    initial_word_bias: Array

    factorized: ClassVar[bool] = True

    def __post_init__(self) -> None:
        is_array = isinstance(self.bounds, jax.Array | np.ndarray)
        if self.largest_class is None and is_array and not isinstance(self.bounds, jax.core.Tracer):
            largest = np.diff(np.asarray(self.bounds)).max()
            object.__setattr__(self, "largest_class", int(largest))

    def init(self, key: PRNGKeyArray) -> dict[str, Any]:
        biases = {"classes": self.initial_class_bias, "words": self.initial_word_bias}
        return {
            level: {"embedding": init_table(own, len(bias), self.dim), "bias": jnp.array(bias)}
            for (level, bias), own in zip(biases.items(), jax.random.split(key), strict=True)
        }

    def batch_loss(self, params: Params, tokens: Tokens, key: Key) -> Array:
        hidden, targets, shares = tokens
        of_class = fused.total_loss(
            [self._of_class(params, hidden, targets)], shares, self._placement
        )
        return of_class - weighted_losses(shares, self._within_class(params, hidden, targets)).sum()

    def log_probs(self, params: Params, hidden: Hidden, targets: Array) -> Array:
        of_class = fused.statistics(self._of_class(params, hidden, targets), self._placement)
        return of_class.log_prob + self._within_class(params, hidden, targets)

    def scores(self, params: Params, hidden: Hidden, ids: Array) -> Array:
        repeated = jnp.repeat(hidden, ids.shape[1], axis=0)
        within_class = self._within_class(params, repeated, ids.ravel())
        classes = self.row_classes[self.rows[ids]]
        of_class = jnp.take_along_axis(self._class_log_probs(params, hidden), classes, axis=1)
        return of_class + within_class.reshape(ids.shape)

    def sweeps(self, params: Params, hidden: Hidden) -> list[WordScorer]:
        logits = block_scorer(centered([_block(params["words"], hidden)])[0], self.vocab_size)
        class_log_probs = self._class_log_probs(params, hidden)
        peaks, log_totals = class_normalizers(logits, self.row_classes, class_log_probs.T)
        offsets = class_log_probs.T - log_totals

        def log_probs(start: int | Array, count: int) -> Array:
            classes = rows_of(self.row_classes, start, count)
            return ((logits.scores(start, count).T - peaks[classes]) + offsets[classes]).T

        return [WordScorer(self.vocab_size, log_probs, self.ids, logits.chunk_words)]

    def _prediction_shortcuts(self) -> Shortcuts:
        search = ClassBased._search if self.vocab_size >= class_search.FEWEST_WORDS else None
        return Shortcuts(descend=ClassBased._descend, search=search)

    def _descend(self, params: Params, hidden: Hidden, key: PRNGKeyArray) -> Int[Array, " tokens"]:
        class_key, word_key = jax.random.split(key)
        (of_class,) = centered([self._class_block(params, hidden)])
        scorers = [block_scorer(of_class, self.num_classes)]
        classes = drawing.draw(scorers, hidden.shape[0], class_key, 1.0).ids[:, 0]
        words = _block(params["words"], hidden)
        return self.ids[class_search.sample(words, self.bounds, classes, word_key)]

    def _search(self, params: Params, hidden: Hidden, k: int, exclusion: Exclusion) -> Found:
        words = _block(params["words"], hidden)
        of_class = self._class_log_probs(params, hidden)
        # Frequency binning makes the last class about ln V times as large as the mean.
        guess = min(self.vocab_size, 16 * self.vocab_size // self.num_classes)
        largest = self.largest_class or guess

        def search(state: tuple[Array, Array, Found]) -> tuple[Array, Array, Found]:
            tries, ceilings, _ = state
            ceilings = jax.lax.cond(tries == 0, lambda: ceilings, best_of_each_class)
            own = words, self.bounds, largest, self.ids, of_class, ceilings
            return tries + 1, ceilings, class_search.top_k(*own, k, exclusion)

        def best_of_each_class() -> Array:
            """Where a class's probability is too loose a bound, one pass finds the tight one."""
            logits = block_scorer(centered([words])[0], self.vocab_size)
            best = of_class - class_normalizers(logits, self.row_classes, of_class.T)[1].T
            return jnp.where(of_class == -jnp.inf, of_class, best + 1e-4)  # It allows for rounding.

        def goes_on(state: tuple[Array, Array, Any]) -> Array:
            return (state[0] < 2) & ~state[2].is_proved.all()

        scores = jnp.zeros_like(of_class, shape=(hidden.shape[0], k))
        nothing = Found(scores, scores.astype(jnp.int32), scores[:, 0] > 0)
        first, _ = varying_alike(((jnp.int32(0), of_class, nothing), (words, exclusion)))
        return jax.lax.while_loop(goes_on, search, first)[2]

    def _of_class(self, params: Params, hidden: Hidden, targets: Array) -> fused.Softmax:
        """The softmax that gives `p(class(y))`."""
        classes = take(self.row_classes, take(self.rows, targets, fill=-1), fill=-1)
        return fused.Softmax([self._class_block(params, hidden)], classes)

    def _within_class(self, params: Params, hidden: Hidden, targets: Array) -> Array:
        """`log p(y | class(y))`."""
        rows = take(self.rows, targets, fill=-1)
        classes, words = self.row_classes[rows], _block(params["words"], hidden)
        spans = self.bounds[classes], self.bounds[classes + 1]
        return fused.within_classes(words, rows, spans, self.largest_class, self._placement)

    def _class_block(self, params: Params, hidden: Hidden) -> LogitBlock:
        block = _block(params["classes"], hidden)
        has_words = has_a_word(jnp.asarray(params["words"]["bias"]), self.bounds)
        return block._replace(
            bias=jnp.where(has_words, jnp.asarray(params["classes"]["bias"]), -jnp.inf)
        )

    def _class_log_probs(self, params: Params, hidden: Hidden) -> Float[Array, "tokens classes"]:
        logits = block_scorer(centered([self._class_block(params, hidden)])[0], self.num_classes)
        return jax.nn.log_softmax(logits.scores(0, self.num_classes))


def has_a_word(bias: Float[Array, " rows"], bounds: Array) -> Bool[Array, " classes"]:
    """Whether each class has a word that its bias does not ban."""
    bias = jax.lax.stop_gradient(bias)

    def count() -> Array:
        return jnp.diff(jnp.cumulative_sum(~(bias < BANNED), include_initial=True)[bounds]) > 0

    def on_platform(platform: tiling.Platform) -> Array:
        if platform.static_loops:
            return count()
        # On a CPU the running sum takes as long as a small batch's whole `log_prob`. A look at the
        # first and the last word of each class nearly always settles the matter.
        at_an_end = ~((bias[bounds[:-1]] < BANNED) & (bias[bounds[1:] - 1] < BANNED))
        return jax.lax.cond(at_an_end.all(), lambda: at_an_end, count)

    return tiling.by_platform(on_platform)


def class_normalizers(
    logits: WordScorer, row_classes: Int[Array, " words"], like: PerClass
) -> tuple[PerClass, PerClass]:
    """Each class's `log Z = peak + log_total` for each token, in one pass over the words."""

    def visit(state: tuple[Array, Array], chunk: Chunk) -> tuple[Array, Array]:
        peak, total = state
        scores, classes = logits.scores(chunk.start, chunk.length).T, chunk.take(row_classes)
        peak, decay = online_softmax.raised(
            peak, peak.at[classes].max(jax.lax.stop_gradient(scores))
        )
        terms = jnp.where(chunk.is_new[:, None], jnp.exp(scores - peak[classes]), 0)
        return peak, (decay * total).at[classes].add(terms)

    start = online_softmax.lowest(like), jnp.zeros_like(like)
    peak, total = chunks.fold(visit, start, logits.size, chunk_length(logits, like.shape[1]))
    return peak, online_softmax.log_total(total)


def _block(level: Params, hidden: Hidden) -> LogitBlock:
    return LogitBlock(hidden, jnp.asarray(level["embedding"]), jnp.asarray(level["bias"]))

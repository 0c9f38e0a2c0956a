"""Adaptive softmax (Grave et al., 2017, https://arxiv.org/abs/1609.04309).

A first softmax covers the frequent words and one entry for each tail cluster. Tail i projects h to
`floor(d / 4^i)` dimensions and has a softmax of its own. Only the tokens whose target is in a tail
are routed to it.
"""

import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from softmax_lab.errors import require
from softmax_lab.heads import fused
from softmax_lab.heads.base import Head, Hidden, Key, Params
from softmax_lab.heads.initializers import init_table
from softmax_lab.heads.kernels import routing
from softmax_lab.heads.kernels.blocks import LogitBlock, block_scorer, block_scores
from softmax_lab.heads.kernels.precision import linear, precise
from softmax_lab.heads.kernels.routing import take
from softmax_lab.heads.kernels.sharding import varying_alike
from softmax_lab.heads.kernels.streaming import WordScorer
from softmax_lab.heads.prediction import drawing, selection
from softmax_lab.heads.prediction.methods import Shortcuts
from softmax_lab.heads.pytree import static
from softmax_lab.heads.tokens import Tokens
from softmax_lab.heads.vocabulary import cutoffs as cutting
from softmax_lab.heads.vocabulary.counts import by_frequency, inverse, unigram


class Cluster(NamedTuple):
    """A softmax over the words of the frequency ranks `start … stop - 1`, and what needs it."""

    block: LogitBlock
    start: int
    stop: int
    share: float
    """About what share of the tokens."""


def sample_ranks(clusters: Sequence[Cluster], key: PRNGKeyArray) -> Int[Array, " tokens"]:
    """Draws from the first softmax and then, for the tokens that drew a tail, from that tail."""

    def draw(block: LogitBlock, key: PRNGKeyArray) -> Array:
        tokens = block.features.shape[0]
        return drawing.draw([block_scorer(block, block.rows)], tokens, key, 1.0).ids[:, 0]

    (first, *tails), (first_key, *tail_keys) = clusters, jax.random.split(key, len(clusters))
    ranks = rows = draw(first.block, first_key)
    for i, (tail, tail_key) in enumerate(zip(tails, tail_keys, strict=True)):

        def draw_tile(items: Array, ranks: Array, tail: Any = tail, key: Any = tail_key) -> Array:
            block = tail.block._replace(features=take(tail.block.features, items))
            drawn = draw(block, jax.random.fold_in(key, items[0]))
            return routing.put(ranks, items, tail.start + drawn)

        route = routing.where(rows == first.stop + i)
        ranks = routing.for_tiles(route, _tile(rows.shape[0], tail.share), draw_tile, ranks)
    return ranks


def _tile(tokens: Any, share: float) -> int:
    """About a quarter of the tokens that a tail expects, so that its last tile wastes little."""
    expected = int(share * tokens / 4) if isinstance(tokens, int) else 1
    return 1 if expected < 8 else min(expected // 8 * 8, 256)


def rows_in(clusters: Sequence[Cluster], ranks: Array) -> list[Array]:
    """Each word's row in the first softmax, then in each tail: -1 in the tails that lack it."""
    first, *tails = clusters
    first_rows, tail_rows = ranks, []
    for i, tail in enumerate(tails):
        inside = (tail.start <= ranks) & (ranks < tail.stop)
        first_rows = jnp.where(inside, first.stop + i, first_rows)
        tail_rows.append(jnp.where(inside, ranks - tail.start, -1))
    return [first_rows, *tail_rows]


def adaptive(
    counts: np.ndarray, dim: int, *, cutoffs: tuple[int, ...] | None = None, div_value: float = 4.0
) -> Head:
    """Frequent tokens in one small softmax, rare ones in narrower tails (Grave et al., 2017)."""
    require(div_value >= 1, f"div_value must be at least 1, not {div_value}.")
    if cutoffs is None:
        cutoffs = cutting.cheapest(counts, dim, div_value=div_value)
    tails = cutting.bands(cutoffs, len(counts))[1:]
    if not tails and div_value != 4:
        warnings.warn(
            f"adaptive's div_value={div_value} does nothing: the head has no tails. Give cutoffs.",
            stacklevel=2,
        )
    widths = cutting.tail_widths(dim, len(tails), div_value)
    require(
        all(widths),
        f"With dim {dim}, cutoffs {cutoffs} give tails of widths {widths}. "
        "Use fewer cutoffs or a smaller div_value.",
    )
    ids = by_frequency(counts)
    frequent, *rare = np.split(unigram(counts)[ids], cutoffs)
    tail_shares = [part.sum() for part in rare]
    logs = [np.log(part) for part in (np.r_[frequent, tail_shares], *rare)]
    return Adaptive(
        vocab_size=len(counts),
        dim=dim,
        cutoffs=cutoffs,
        widths=widths,
        shares=tuple(min(round(float(share), 2), 0.99) for share in tail_shares),
        ids=jnp.asarray(ids),
        ranks=jnp.asarray(inverse(ids)),
        initial_logits=jnp.asarray(np.concatenate([x - x.mean() for x in logs]), jnp.float32),
    )


class Adaptive(Head):
    """Parameters as in `torch.nn.AdaptiveLogSoftmaxWithLoss`, with rows by falling frequency.

    With k frequent words and J tails, they are `{"head": [k + J, d], "tail_1": {"projection":
    [width, d], "embedding": [words, width]}, …}`.

    Attributes:
        cutoffs: The frequency rank at which each tail begins.
        widths: The width of each tail's vectors.
        shares: About what share of the tokens each tail gets, to size its tiles.
        ids: The word of each frequency rank.
        ranks: The frequency rank of each word.
        initial_logits: The unigram distribution's, for the first softmax and then for each tail.
    """

    cutoffs: tuple[int, ...] = static()
    widths: tuple[int, ...] = static()
    shares: tuple[float, ...] = static()
    ids: Array
    ranks: Array
    initial_logits: Array

    factorized: ClassVar[bool] = True

    def init(self, key: PRNGKeyArray) -> dict[str, Any]:
        """There are no biases, so the unigram logits start along one direction u of the weights.

        A body then only has to learn h·u = 1. From plain random weights, each word learns its
        frequency alone, and a short run ends about a tenth higher in perplexity.
        """
        (_, frequent), *tails = cutting.bands(self.cutoffs, self.vocab_size)
        keys = iter(jax.random.split(key, 1 + 2 * len(tails)))
        u, first = jnp.full(self.dim, self.dim**-0.5), self.initial_logits[: frequent + len(tails)]
        table = init_table(next(keys), len(first), self.dim)
        params: dict[str, Any] = {"head": table + jnp.outer(first - table @ u, u)}
        for i, ((start, stop), width) in enumerate(zip(tails, self.widths, strict=True), 1):
            logits = self.initial_logits[start + len(tails) : stop + len(tails)]
            params[f"tail_{i}"] = {
                "projection": init_table(next(keys), width, self.dim).at[0].set(u),
                "embedding": init_table(next(keys), stop - start, width).at[:, 0].set(logits),
            }
        return params

    def batch_loss(self, params: Params, tokens: Tokens, key: Key) -> Array:
        clusters = self._clusters(params, tokens.hidden)
        rows = rows_in(clusters, take(self.ranks, tokens.targets, fill=-1))
        return fused.total_loss(_softmaxes(clusters, rows), tokens.shares, self._placement)

    def log_probs(self, params: Params, hidden: Hidden, targets: Array) -> Array:
        """`log p_0(w)` for a frequent word, and `log p_0(tail i) + log p_i(w)` in tail i."""
        clusters = self._clusters(params, hidden)
        rows = rows_in(clusters, take(self.ranks, targets, fill=-1))
        first, *tails = self._statistics(clusters, rows)
        return first.log_prob + sum(tail.log_prob for tail in tails)  # The other tails give 0.

    def scores(self, params: Params, hidden: Hidden, ids: Array) -> Array:
        """Normalises each cluster once for a token, however many of its ids lie there."""
        # The gradients through a logit and through its normaliser must meet in float32.
        clusters = self._clusters(jax.tree.map(lambda x: x.astype(precise(x)), params), hidden)
        rows = rows_in(clusters, self.ranks[ids])
        needed = [own.max(axis=1, initial=-1) for own in rows]
        normalizers = self._statistics(clusters, needed)
        scores = jnp.zeros(ids.shape, hidden.dtype)
        for cluster, own, normalizer in zip(clusters, rows, normalizers, strict=True):
            log_probs = _normalized(block_scores(cluster.block, jnp.maximum(own, 0)), normalizer)
            scores += jnp.where(own < 0, 0, log_probs)
        return scores

    def sweeps(self, params: Params, hidden: Hidden) -> list[WordScorer]:
        clusters = [cluster._replace(share=1.0) for cluster in self._clusters(params, hidden)]
        # Any target will do. Given a constant one, XLA compiles a slower loop for a CPU.
        targets = jax.lax.optimization_barrier(jnp.zeros(hidden.shape[0], jnp.int32))
        normalizers = self._statistics(clusters, [targets] * len(clusters))
        tail_logits = linear(hidden, params["head"][clusters[0].stop :])
        log_priors = jnp.pad(_normalized(tail_logits, normalizers[0]), [(0, 0), (1, 0)]).T
        return [
            block_scorer(block, stop - start, self.ids[start:stop])
            .shifted(-normalizer.peak)
            .shifted(log_prior - normalizer.log_total)
            for (block, start, stop, _), normalizer, log_prior in zip(
                clusters, normalizers, log_priors, strict=True
            )
        ]

    def _prediction_shortcuts(self) -> Shortcuts:
        return Shortcuts(descend=Adaptive._descend, candidates=Adaptive._candidates)

    def _candidates(
        self, params: Params, hidden: Hidden, count: int, mask: Array | None
    ) -> tuple[Array, Array]:
        """One pass over a cluster finds both its best words and its normaliser."""
        clusters, tokens = self._clusters(params, hidden), hidden.shape[0]
        scorers = [
            block_scorer(block, stop - start, self.ids[start:stop])
            for block, start, stop, _ in clusters
        ]
        first, *tails = (selection.candidates([own], tokens, count, mask) for own in scorers)
        # In the first softmax, each tail's entry counts as one more part of the vocabulary.
        entries = linear(hidden, params["head"][clusters[0].stop :])
        peaks = jax.lax.stop_gradient(entries)
        first = first._replace(
            peak=jnp.hstack([first.peak, peaks]),
            total=jnp.hstack([first.total, jnp.exp(entries - peaks)]),
        )
        log_probs, log_priors = [first.normalized(first.scores)], first.normalized(entries)
        for i, tail in enumerate(tails):
            log_probs.append(log_priors[:, i, None] + tail.normalized(tail.scores))
        return jnp.hstack(log_probs), jnp.hstack([own.ids for own in (first, *tails)])

    def _descend(self, params: Params, hidden: Hidden, key: PRNGKeyArray) -> Int[Array, " tokens"]:
        hidden, _ = varying_alike((hidden, key))
        return self.ids[sample_ranks(self._clusters(params, hidden), key)]

    def _statistics(self, clusters: list[Cluster], rows: list[Array]) -> list[fused.Statistics]:
        return [fused.statistics(own, self._placement) for own in _softmaxes(clusters, rows)]

    def _clusters(self, params: Params, hidden: Hidden) -> list[Cluster]:
        """The first softmax, then the tails."""
        frequent, *bands = cutting.bands(self.cutoffs, self.vocab_size)
        clusters = [Cluster(LogitBlock(hidden, jnp.asarray(params["head"])), *frequent, share=1.0)]
        for i, (band, share) in enumerate(zip(bands, self.shares, strict=True), 1):
            tail = {name: jnp.asarray(x) for name, x in params[f"tail_{i}"].items()}
            projected = linear(hidden, tail["projection"]).astype(hidden.dtype)
            clusters.append(Cluster(LogitBlock(projected, tail["embedding"]), *band, share=share))
        return clusters


def _softmaxes(clusters: Sequence[Cluster], rows: Sequence[Array]) -> list[fused.Softmax]:
    return [
        fused.Softmax([cluster.block], own, share=cluster.share)
        for cluster, own in zip(clusters, rows, strict=True)
    ]


def _normalized(logits: Float[Array, "tokens m"], normalizer: fused.Statistics) -> Array:
    return (logits - normalizer.peak[:, None]) - normalizer.log_total[:, None]

"""Differentiated softmax (Chen, Grangier and Auli, 2015, https://arxiv.org/abs/1512.04906).

Words fall into frequency blocks, and rarer blocks have narrower vectors. One softmax covers them
all: a word of block i has the logit `z_w = h_i·W_w + b_w`, where h_i is the block's own slice of h
or, as in Grave et al. (2017), a projection of all of h.
"""

import itertools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from softmax_lab.errors import require
from softmax_lab.heads import fused
from softmax_lab.heads.base import Head, Hidden, Key, Params
from softmax_lab.heads.initializers import init_table, log_table
from softmax_lab.heads.kernels.blocks import LogitBlock, block_scorer, block_scores, centered
from softmax_lab.heads.kernels.precision import linear
from softmax_lab.heads.kernels.routing import take
from softmax_lab.heads.kernels.streaming import WordScorer
from softmax_lab.heads.pytree import static
from softmax_lab.heads.tokens import Tokens
from softmax_lab.heads.vocabulary.counts import by_frequency, inverse, unigram
from softmax_lab.heads.vocabulary.cutoffs import FIRST_CUT, GROWTH, NARROWEST, bands


def differentiated(
    counts: np.ndarray,
    dim: int,
    *,
    cutoffs: tuple[int, ...] | None = None,
    widths: tuple[int, ...] | None = None,
    project: bool = False,
) -> Head:
    """One softmax in which rarer tokens have narrower vectors (Chen et al., 2015)."""
    size = len(counts)
    if cutoffs is None:
        cutoffs = default_cutoffs(size, dim, project) if widths is None else ()
    blocks = len(bands(cutoffs, size))
    widths = halving_widths(dim, blocks, project) if widths is None else widths
    require(
        len(widths) == blocks and min(widths) >= 1,
        f"cutoffs {cutoffs} make {blocks} blocks, so widths needs {blocks} entries of at least 1, "
        f"not {widths}.",
    )
    if project:
        require(max(widths) <= dim, f"Projected widths must be at most dim, {dim}: {widths}")
    else:
        require(sum(widths) == dim, f"Sliced widths must sum to dim, {dim}: {widths}")
    if project and widths == (dim,):
        warnings.warn(
            "differentiated's project=True does nothing: the head has one block. Give cutoffs.",
            stacklevel=2,
        )
    ids = by_frequency(counts)
    return Differentiated(
        vocab_size=size,
        dim=dim,
        cutoffs=cutoffs,
        widths=widths,
        project=project,
        ids=jnp.asarray(ids),
        ranks=jnp.asarray(inverse(ids)),
        initial_bias=log_table(unigram(counts)[ids]),
    )


def halving_widths(dim: int, blocks: int, project: bool) -> tuple[int, ...]:
    """Widths that halve from block to block: from `dim` if projected, else summing to `dim`.

    >>> halving_widths(70, 3, project=False), halving_widths(70, 3, project=True)
    ((40, 20, 10), (70, 35, 17))
    """
    if project:
        return tuple(dim >> i for i in range(blocks))
    rest = [dim * 2**i // (2**blocks - 1) for i in reversed(range(blocks - 1))]
    return (dim - sum(rest), *rest)


def default_cutoffs(size: int, dim: int, project: bool) -> tuple[int, ...]:
    """A block for each fourfold rise in rank, while a third of the words and some width remain."""
    cutoffs: list[int] = []
    while 1.5 * (cut := FIRST_CUT * GROWTH ** len(cutoffs)) <= size and (
        halving_widths(dim, len(cutoffs) + 2, project)[-1] >= NARROWEST
    ):
        cutoffs.append(cut)
    return tuple(cutoffs)


class Differentiated(Head):
    """Parameters `{"block_0": {"embedding": [k_0, w_0], "bias": [k_0]}, …}`, by falling frequency.

    A projected block that is narrower than h also has a `"projection"`, `[w, d]`.

    Attributes:
        cutoffs: The frequency rank at which each block after the first begins.
        widths: The width of each block's vectors.
        ids: The word of each frequency rank.
        ranks: The frequency rank of each word.
    """

    cutoffs: tuple[int, ...] = static()
    widths: tuple[int, ...] = static()
    project: bool = static()
    ids: Array
    ranks: Array
    initial_bias: Array

    def init(self, key: PRNGKeyArray) -> dict[str, Any]:
        params = {}
        for i, ((start, stop), width) in enumerate(zip(self._bands(), self.widths, strict=True)):
            table_key, projection_key = jax.random.split(jax.random.fold_in(key, i))
            block = {
                "embedding": init_table(table_key, stop - start, width),
                "bias": jnp.array(self.initial_bias[start:stop]),
            }
            if self.project and width < self.dim:
                block["projection"] = init_table(projection_key, width, self.dim)
            params[f"block_{i}"] = block
        return params

    def batch_loss(self, params: Params, tokens: Tokens, key: Key) -> Array:
        softmax = self._softmax(params, tokens.hidden, tokens.targets)
        return fused.total_loss([softmax], tokens.shares, self._placement)

    def log_probs(self, params: Params, hidden: Hidden, targets: Array) -> Array:
        return fused.statistics(self._softmax(params, hidden, targets), self._placement).log_prob

    def scores(self, params: Params, hidden: Hidden, ids: Array) -> Array:
        ranks, scores = self.ranks[ids], jnp.zeros(ids.shape, hidden.dtype)
        blocks = centered(self._blocks(params, hidden))
        for block, (start, stop) in zip(blocks, self._bands(), strict=True):
            logits = block_scores(block, jnp.clip(ranks, start, stop - 1) - start)
            scores = jnp.where(ranks >= start, logits, scores)
        return scores

    def sweeps(self, params: Params, hidden: Hidden) -> list[WordScorer]:
        blocks = centered(self._blocks(params, hidden))
        return [
            block_scorer(block, stop - start, self.ids[start:stop])
            for block, (start, stop) in zip(blocks, self._bands(), strict=True)
        ]

    def _softmax(self, params: Params, hidden: Hidden, targets: Array) -> fused.Softmax:
        return fused.Softmax(self._blocks(params, hidden), take(self.ranks, targets, fill=-1))

    def _bands(self) -> list[tuple[int, int]]:
        return bands(self.cutoffs, self.vocab_size)

    def _blocks(self, params: Params, hidden: Hidden) -> list[LogitBlock]:
        blocks = []
        for i, (start, stop) in enumerate(itertools.pairwise(np.cumsum([0, *self.widths]))):
            layer = {name: jnp.asarray(x) for name, x in params[f"block_{i}"].items()}
            if "projection" in layer:
                features = linear(hidden, layer["projection"]).astype(hidden.dtype)
            else:
                features = hidden if self.project else hidden[:, start:stop]
            blocks.append(LogitBlock(features, layer["embedding"], layer["bias"]))
        return blocks

"""Binary hierarchical softmax (Morin and Bengio, 2005).

Each of the V − 1 inner nodes has a logit `z_n = h·v_n + b_n`, and σ(z_n) is the probability of
turning right there. A word costs the O(log V) turns on its path.

https://proceedings.mlr.press/r5/morin05a.html; the Huffman tree is that of Mikolov et al. (2013),
https://arxiv.org/abs/1310.4546.
"""

import math
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from softmax_lab.chunks import rows_of
from softmax_lab.heads.base import Head, Hidden, Key, Params
from softmax_lab.heads.initializers import init_table, log_table
from softmax_lab.heads.kernels import row_products
from softmax_lab.heads.kernels.blocks import LogitBlock, products, rows_at
from softmax_lab.heads.kernels.precision import precise
from softmax_lab.heads.kernels.streaming import WordScorer
from softmax_lab.heads.prediction import tree_search
from softmax_lab.heads.prediction.exclusion import Exclusion
from softmax_lab.heads.prediction.methods import Shortcuts
from softmax_lab.heads.prediction.selection import Found
from softmax_lab.heads.pytree import static
from softmax_lab.heads.tokens import Tokens, weighted_losses
from softmax_lab.heads.vocabulary import clustering, trees
from softmax_lab.heads.vocabulary.counts import by_frequency, inverse, unigram

TOP_NODES = 128
"""So many of the busiest nodes are scored for all tokens by one matrix product."""


def path_log_prob(
    logits: Float[Array, "*words depth"], edges: Int[Array, "*words depth"]
) -> Float[Array, "*words"]:
    """`log p(w) = Σ_n log σ(±z_n)` over the nodes n on w's path (Mikolov et al., 2013, eq. 3).

    An edge is `2 · parent + is_right`, or -1 for padding. Two fair turns give a quarter:

    >>> float(jnp.exp(path_log_prob(jnp.zeros(3), jnp.array([4, 1, -1]))))
    0.25
    """
    return turn_log_prob(logits, edges).sum(axis=-1)


def turn_log_prob(logits: Array, edges: Array) -> Array:
    """`log σ(z)` for a right turn, `log σ(−z)` for a left one, and 0 for padding."""
    return jnp.where(edges < 0, 0, jax.nn.log_sigmoid(jnp.where(edges & 1, logits, -logits)))


def tree(
    counts: np.ndarray,
    dim: int,
    vectors: Any = None,
    *,
    kind: Literal["huffman", "balanced", "clustered"] = "huffman",
) -> Head:
    """About log V binary decisions on the way down a tree (Morin and Bengio, 2005)."""
    size = len(counts)
    vectors = clustering.check_vectors(vectors, size, kind == "clustered", "kind=clustered")
    if kind == "clustered":
        ids = clustering.bisect(vectors, np.random.default_rng(0))
    else:
        ids = by_frequency(counts)
    depths = trees.huffman_depths(counts) if kind == "huffman" else trees.balanced_depths(size)
    edges, masses = trees.link(depths, unigram(counts)[ids])
    nodes = by_frequency(masses[: size - 1])
    left, right = (
        masses[np.argsort(edges)[1:]].reshape(-1, 2).T
    )  # The mass of each node's children.
    top = min(TOP_NODES, size - 1)
    return Tree(
        vocab_size=size,
        dim=dim,
        depth=int(depths.max()),
        top=top,
        lower_levels=_level_sizes(edges, nodes[top:]),
        ids=jnp.asarray(ids, jnp.int32),
        leaves=jnp.asarray(size - 1 + inverse(ids)),
        edges=jnp.asarray(edges),
        node_rows=jnp.asarray(inverse(nodes)),
        initial_bias=log_table((right / left)[nodes]),
    )


class Tree(Head):
    """Parameters `{"nodes": [V - 1, d], "bias": [V - 1]}`, the busiest nodes first.

    Nodes are numbered as in `vocabulary.trees`. A bias of −∞ rules out a node's right subtree, and
    one of +∞ its left.

    Attributes:
        depth: The length of the longest path.
        top: The number of nodes that are scored for every token.
        lower_levels: The number of inner nodes at each depth, not counting the `top` ones.
        ids: The word at each leaf, from left to right.
        leaves: Each word's node.
        edges: Each node's edge to its parent, `2 · parent + is_right`, or -1 at the root.
        node_rows: Each inner node's row in the parameters.
        initial_bias: The log odds of a right turn under the unigram distribution.
    """

    depth: int = static()
    top: int = static()
    lower_levels: tuple[int, ...] = static()
    ids: Array
    leaves: Array
    edges: Array
    node_rows: Array
    initial_bias: Array

    factorized: ClassVar[bool] = True

    def init(self, key: PRNGKeyArray) -> dict[str, Any]:
        # Every decision on a path adds its noise to log p, so each gets a share of it.
        nodes = init_table(key, self.vocab_size - 1, self.dim) * self.depth**-0.5
        return {"nodes": nodes, "bias": jnp.array(self.initial_bias)}

    def log_probs(self, params: Params, hidden: Hidden, targets: Array) -> Array:
        return self.scores(params, hidden, targets[:, None])[:, 0]

    def scores(self, params: Params, hidden: Hidden, ids: Array) -> Array:
        edges, rows = self._paths(ids)
        logits = row_products.products(_nodes(params, hidden), rows, self._sizes(ids.size))
        return path_log_prob(logits.reshape(edges.shape), edges)

    def batch_grad(self, params: Params, tokens: Tokens, key: Key) -> tuple[Array, tuple[Any, Any]]:
        nodes = _nodes(params, tokens.hidden.astype(precise(tokens.hidden)))
        (edges, rows), sizes = self._paths(tokens.targets), self._sizes(tokens.targets.size)

        def loss(logits: Array) -> Array:
            return weighted_losses(tokens.shares, -path_log_prob(logits, edges)).sum()

        value, by_logits = jax.value_and_grad(loss)(row_products.products(nodes, rows, sizes))
        by_hidden, by_nodes, by_bias = row_products.sparse_gradients(nodes, rows, sizes, by_logits)
        return value, ({"nodes": by_nodes, "bias": by_bias}, by_hidden)

    def sweeps(self, params: Params, hidden: Hidden) -> list[WordScorer]:
        def scores(start: int | Array, count: int) -> Array:
            return self._run_of_leaves(params, hidden, start, count).T

        return [WordScorer(self.vocab_size, scores, self.ids)]

    def _prediction_shortcuts(self) -> Shortcuts:
        return Shortcuts(descend=Tree._descend, search=Tree._search)

    def _descend(self, params: Params, hidden: Hidden, key: PRNGKeyArray) -> Int[Array, " tokens"]:
        return self.ids[tree_search.sample(self._shape(), _nodes(params, hidden), key)]

    def _search(self, params: Params, hidden: Hidden, k: int, exclusion: Exclusion) -> Found:
        return tree_search.top_k(self._shape(), _nodes(params, hidden), k, exclusion)

    def _shape(self) -> tree_search.Shape:
        return tree_search.Shape(self.edges, self.node_rows, self.ids, self.depth)

    def _paths(self, ids: Int[Array, "*words"]) -> tuple[Array, Array]:
        """The words' edges `[tokens, ..., depth]`, and one list a token of their parents' rows."""
        edges = climb(self.edges, jnp.where(ids < 0, -1, self.leaves[ids]), self.depth)
        rows = jnp.where(edges < 0, -1, self.node_rows[edges >> 1])
        return edges, rows.reshape(ids.shape[0], -1)

    def _sizes(self, paths: Any) -> row_products.Sizes:
        """A path has one node a level, which bounds the number of distinct nodes."""
        distinct = self.top + sum(jax.core.min_dim(paths, nodes) for nodes in self.lower_levels)
        return row_products.Sizes(top=self.top, distinct=distinct)

    def _run_of_leaves(
        self, params: Params, hidden: Hidden, start: int | Array, count: int
    ) -> Float[Array, "leaves tokens"]:
        """log p of `count` adjacent leaves, with each node that they share scored once.

        Their paths hold only the nodes between them, and the ancestors of the first and the last.
        """
        between = start + jnp.arange(count - 1)
        leaves = self.vocab_size - 1 + start + jnp.arange(count)
        ends = leaves[jnp.array([0, -1])].astype(jnp.int32)
        ancestors = climb(self.edges, ends, self.depth).ravel() >> 1
        nodes = jnp.concatenate([between, jnp.maximum(ancestors, 0)])
        rows = self.node_rows[nodes]
        logits = products(rows_at(params["nodes"], rows), hidden) + params["bias"][rows, None]
        turns = jax.lax.optimization_barrier(
            tree_search.turns(logits, axis=1).reshape(2 * len(nodes), -1)
        )

        def step_up(edges: Array) -> tuple[Array, Array]:
            """The log-probability of each edge's turn, and its parent's place in `nodes`."""
            parents = edges >> 1
            is_between = (parents >= start) & (parents < start + count - 1)
            among_ancestors = count - 1 + jnp.argmax(parents[:, None] == ancestors, axis=1)
            places = jnp.where(is_between, parents - start, among_ancestors)
            return jnp.where(edges[:, None] < 0, 0, turns[2 * places + (edges & 1)]), places

        sums, above = step_up(self.edges[nodes])
        above = jnp.where(self.edges[nodes] < 0, jnp.arange(len(nodes)), above)  # The root stays.
        # Pointer jumping: each round makes the path that a node has summed three times as long.
        for _ in range(math.ceil(math.log(self.depth, 3))):
            second = above[above]
            sums, above = jax.lax.optimization_barrier(
                (sums + sums[above] + sums[second], above[second])
            )
        last_turns, parents = step_up(rows_of(self.edges, leaves[0], count))
        return last_turns + sums[parents]


def climb(edges: Int[Array, " nodes"], nodes: Array, depth: int) -> Int[Array, "... depth"]:
    """The edges from each node up to the root, padded with -1. A negative node has none."""

    def step(nodes: Array, _: None) -> tuple[Array, Array]:
        edge = jnp.where(nodes < 0, -1, edges[nodes])
        return edge >> 1, edge

    return jnp.moveaxis(jax.lax.scan(step, nodes, length=depth)[1], 0, -1)


def _nodes(params: Params, hidden: Hidden) -> LogitBlock:
    return LogitBlock(hidden, jnp.asarray(params["nodes"]), jnp.asarray(params["bias"]))


def _level_sizes(edges: np.ndarray, nodes: np.ndarray) -> tuple[int, ...]:
    """How many of these nodes lie at each depth that has any."""
    sizes = []
    while len(nodes):
        above = edges[nodes] >> 1
        sizes.append(int(np.sum(above < 0)))
        nodes = above[above >= 0]
    return tuple(filter(None, sizes))

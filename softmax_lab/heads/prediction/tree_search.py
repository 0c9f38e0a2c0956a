"""Walks down a binary tree: to draw a leaf, or to find the likeliest ones.

No leaf is likelier than a node above it. So once a search has k leaves, it can drop every node
that is less likely than the worst of them, and it is done when no node is left.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from softmax_lab.heads.kernels import routing, tiling
from softmax_lab.heads.kernels.blocks import LogitBlock, block_scores, shared_scores
from softmax_lab.heads.kernels.sharding import varying_alike
from softmax_lab.heads.prediction import drawing, selection
from softmax_lab.heads.prediction.exclusion import Exclusion

SHARED_LEVELS = 9
"""So many levels below the root are scored for all tokens by one matrix product."""
STEPS_TOGETHER = 64
"""The tokens of a batch search side by side for so many steps, which is enough for most."""
WIDTH_ALONE = 512
"""A token that needs more is then searched alone, so many nodes at a time."""
MOST_VISITED = 1 / 4
"""Such tokens share this part of the nodes. Past it, to score every word takes about as long."""

Child = Callable[[Array, Array], Array]
"""`(inner nodes, is_right) -> their children on that side`."""


class Shape(NamedTuple):
    """The tables of `tree.Tree` that say how its nodes are linked. Leaf j is node `V - 1 + j`."""

    edges: Array
    node_rows: Array
    ids: Array
    depth: int

    @property
    def first_leaf(self) -> int:
        """The number of inner nodes."""
        return self.node_rows.shape[0]

    def root(self) -> Int[Array, ""]:
        """The node above all others."""

        def up(_: Array, node: Array) -> Array:
            return jnp.where(self.edges[node] < 0, node, self.edges[node] >> 1)

        return lax.fori_loop(0, self.depth, up, jnp.zeros_like(self.edges[0]))

    def with_children(self, lookups: Any, function: Callable[[Child], Any]) -> Any:
        """`function(child)`, with the faster way to find about this many children.

        The tables lead only upwards. To invert them takes a pass over all nodes, which on a CPU is
        slower than a small batch's whole search.
        """

        def from_table() -> Any:
            nodes = jnp.arange(len(self.edges), dtype=jnp.int32)
            children = routing.put(jnp.zeros_like(self.edges), self.edges, nodes)
            return function(lambda parents, is_right: children[2 * parents + is_right])

        if not isinstance(lookups, int) or lookups * self.depth >= 4 * len(self.edges):
            return from_table()
        return tiling.by_platform(
            lambda platform: (
                from_table() if platform.static_loops else function(self._child_by_climbing)
            )
        )

    def _child_by_climbing(self, parents: Array, is_right: Array) -> Array:
        """Node i parts leaf i from leaf i + 1, so each of its children lies above one of those."""

        def up(_: Array, nodes: Array) -> Array:
            above = self.edges.at[nodes].get(mode="promise_in_bounds") >> 1
            return jnp.where(above == parents, nodes, above)

        leaves, _ = varying_alike((self.first_leaf + parents + is_right, self.edges))
        return lax.fori_loop(0, self.depth - 1, up, leaves, unroll=32)


def sample(shape: Shape, nodes: LogitBlock, key: PRNGKeyArray) -> Int[Array, " tokens"]:
    """A leaf for each token, reached by turning right with probability σ(z) at each node."""
    tokens = nodes.features.shape[0]
    like = jnp.zeros((2, shape.depth, tokens), nodes.features.dtype)
    noise = jnp.subtract(*drawing.gumbel(key, like))  # The difference is logistic.

    def walk(child: Child) -> Array:
        def turn(node: Array, noise: Array) -> tuple[Array, None]:
            is_inner = node < shape.first_leaf
            parent = jnp.where(is_inner, node, 0)
            logit = block_scores(nodes, shape.node_rows[parent][:, None])[:, 0]
            return jnp.where(is_inner, child(parent, logit + noise > 0), node), None

        start, _ = varying_alike((jnp.full(tokens, shape.root()), (nodes, noise)))
        return lax.scan(turn, start, noise)[0] - shape.first_leaf

    return shape.with_children(tokens * shape.depth, walk)


class _TreeFrontier(NamedTuple):
    """Each token's stack of nodes that are still to visit, in rows, and its best leaves so far."""

    steps: Any
    log_probs: Float[Array, "tokens rows width"]
    nodes: Int[Array, "tokens rows width"]
    row_peaks: Float[Array, "tokens rows"]
    best: Any
    met_nan: Array

    def live_rows(self) -> Array:
        """The rows with a node that could lead to one of the best k leaves, or tie with one."""
        threshold = self.best[0].min(axis=1, keepdims=True)
        return (self.row_peaks >= threshold) & (self.row_peaks > -jnp.inf)


def top_k(shape: Shape, nodes: LogitBlock, k: int, exclusion: Exclusion) -> selection.Found:
    """The k likeliest leaves. One hard token does not make the others take its many steps."""
    width = 8 if k < 4 else 16 if k <= 16 else 64
    budget = int(MOST_VISITED * shape.first_leaf / WIDTH_ALONE)
    found, _ = _search(shape, nodes, k, exclusion, width, STEPS_TOGETHER)
    if budget < shape.depth:
        return found

    def search_alone(state: tuple[Any, Array]) -> tuple[Any, Array]:
        found, steps_left = state
        token = jnp.argmin(found.is_proved)[None]
        own = exclusion._replace(lists=None if exclusion.lists is None else exclusion.lists[token])
        alone = nodes._replace(features=nodes.features[token])
        result, steps = _search(shape, alone, k, own, WIDTH_ALONE, steps_left)
        return jax.tree.map(lambda x, y: x.at[token].set(y), found, result), steps_left - steps

    def goes_on(state: tuple[Any, Array]) -> Array:
        unproved = jnp.sum(~state[0].is_proved)
        return (unproved > 0) & (unproved * shape.depth < state[1])

    return lax.while_loop(goes_on, search_alone, varying_alike((found, jnp.int32(budget))))[0]


def _search(
    shape: Shape, nodes: LogitBlock, k: int, exclusion: Exclusion, width: int, most_steps: Any
) -> tuple[selection.Found, Array]:
    """The best leaves and the steps taken, by a beam search that returns to what it set aside.

    A step takes the top row off each token's stack. It keeps the row's leaves if they are among the
    best, and pushes the inner nodes' children as two rows, with the likelier half on top. The first
    way down is thus a beam search, whose leaves rule out most of the stack. The idea is that of
    beam-stack search (Zhou and Hansen, 2005).
    """
    tokens = nodes.features.shape[0]
    levels = min(SHARED_LEVELS, shape.depth)
    width = min(2**levels, width)
    token = jnp.arange(tokens)[:, None]

    def search(child: Child) -> Any:
        def step(old: _TreeFrontier) -> _TreeFrontier:
            live = old.live_rows()
            top = jnp.max(jnp.where(live, jnp.arange(live.shape[1]), 0), axis=1, keepdims=True)
            log_probs, popped = old.log_probs[token, top][:, 0], old.nodes[token, top][:, 0]

            is_leaf, leaves = popped >= shape.first_leaf, jnp.maximum(popped - shape.first_leaf, 0)
            is_wanted = is_leaf & ~exclusion.contains(shape.ids[leaves])
            best = selection.merged(old.best, (jnp.where(is_wanted, log_probs, -jnp.inf), leaves))

            parents = jnp.where(is_leaf, 0, popped)
            both = turns(block_scores(nodes, shape.node_rows[parents]))
            is_open = (~is_leaf & (log_probs > -jnp.inf))[..., None]
            below = jnp.where(is_open, log_probs[..., None] + both, -jnp.inf).reshape(tokens, -1)
            below, met_nan = _without_nan(below)
            below, order = selection.falling(below)
            children = child(jnp.take_along_axis(parents, order // 2, axis=1), order % 2)

            rows = top + jnp.array([1, 0])
            below, children = (x.reshape(tokens, 2, width) for x in (below, children))
            return _TreeFrontier(
                old.steps + 1,
                old.log_probs.at[token, rows].set(below),
                old.nodes.at[token, rows].set(children),
                old.row_peaks.at[token, rows].set(below.max(axis=2)),
                best,
                old.met_nan | met_nan,
            )

        log_probs, frontier = _shared_levels(shape, nodes, child, levels)
        first = _first_state(log_probs, frontier, width, shape.depth - levels, k)
        first, _ = varying_alike((first, exclusion))
        last = lax.while_loop(
            lambda state: state.live_rows().any() & (state.steps < most_steps), step, first
        )
        is_proved = ~last.live_rows().any(axis=1)
        return selection.finished(last.best, shape.ids, last.met_nan, is_proved), last.steps

    return shape.with_children(tokens * 2 * width * shape.depth, search)


def _shared_levels(
    shape: Shape, nodes: LogitBlock, child: Child, levels: int
) -> tuple[Float[Array, "tokens frontier"], Int[Array, " frontier"]]:
    """The log-probabilities of the 2^levels nodes that lie so many levels down, and those nodes.

    A leaf above that level stands for its own two children, with all its probability on the left.
    The upper nodes are laid out as a heap, in which place i has the children 2i and 2i + 1.
    """
    places = jnp.arange(2 ** (levels + 1))

    def fill_level(_: Array, heap: Array) -> Array:
        parents = heap[places // 2]
        is_leaf = parents >= shape.first_leaf
        children = child(jnp.where(is_leaf, 0, parents), places % 2)
        return jnp.where(places < 2, heap, jnp.where(is_leaf, parents, children))

    heap = lax.fori_loop(0, levels, fill_level, jnp.full(len(places), shape.root()))
    upper, frontier = jnp.split(heap, 2)
    is_leaf = upper >= shape.first_leaf
    rows = shape.node_rows[jnp.where(is_leaf, 0, upper)]
    logits = shared_scores(nodes, rows)
    both = turns(jnp.where(is_leaf[:, None], -jnp.inf, logits), axis=1)
    log_probs = jnp.zeros_like(logits[:1])
    for level in range(levels):
        below = log_probs[:, None] + both[2**level : 2 ** (level + 1)]
        log_probs = below.reshape(2 ** (level + 1), -1)
    return log_probs.T, frontier


def _first_state(
    log_probs: Array, frontier: Array, width: int, levels_left: int, k: int
) -> _TreeFrontier:
    """The frontier in rows, then a row of its likeliest nodes, then room for a row a level."""
    tokens = log_probs.shape[0]
    log_probs, met_nan = _without_nan(log_probs)
    likeliest, places = (
        selection.falling(log_probs) if width == log_probs.shape[1] else lax.top_k(log_probs, width)
    )
    rest = log_probs.at[jnp.arange(tokens)[:, None], places].set(-jnp.inf)

    def stack(parts: list[Array], fill: Any) -> Array:
        rows = jnp.concatenate(parts, axis=1).reshape(tokens, -1, width)
        return jnp.pad(rows, [(0, 0), (0, levels_left + 1), (0, 0)], constant_values=fill)

    nodes = stack([jnp.broadcast_to(frontier, rest.shape), frontier[places]], 0)
    log_probs = stack([rest, likeliest], -jnp.inf)
    best = jnp.full((tokens, k), -jnp.inf, rest.dtype), jnp.zeros((tokens, k), jnp.int32)
    return _TreeFrontier(jnp.int32(0), log_probs, nodes, log_probs.max(axis=2), best, met_nan)


def turns(logits: Array, axis: int = -1) -> Array:
    """`log σ(−z)` and `log σ(z)`, along a new axis. They share `log(1 + exp(−|z|))`."""
    shared = jnp.log1p(jnp.exp(-jnp.abs(logits)))
    return jnp.stack([jnp.minimum(-logits, 0) - shared, jnp.minimum(logits, 0) - shared], axis)


def _without_nan(log_probs: Array) -> tuple[Array, Array]:
    is_nan = jnp.isnan(log_probs)
    return jnp.where(is_nan, -jnp.inf, log_probs), is_nan.any(axis=1)

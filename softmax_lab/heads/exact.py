"""The exact softmax of a linear layer, for a model that has its own embedding matrix.

In each function, the logits are `z = soft_cap · tanh((hidden·W + bias) / soft_cap) / temperature`.
They are made a tile at a time, unless all of them together are small. Products run in the type of
`hidden`, and sums in at least float32.
"""

from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from softmax_lab.errors import require
from softmax_lab.heads import fused, linear
from softmax_lab.heads.kernels import sharding
from softmax_lab.heads.linear import VocabAxis
from softmax_lab.heads.options import (
    Option,
    check_label_smoothing,
    check_z_loss,
)
from softmax_lab.heads.tokens import (
    Values,
    from_rows,
    to_rows,
)
from softmax_lab.ids import check_ids


class TokenStats(NamedTuple):
    """What the softmax says at each position. A masked one has 0, and an `argmax` of −1."""

    log_prob: Array
    """log p of each target."""
    log_z: Array
    """log Σ exp z."""
    entropy: Array
    """−Σ p log p, in nats."""
    argmax: Array
    """The likeliest word; the first of them, in a tie."""


def linear_cross_entropy(
    hidden: Annotated[Values, "*batch dim"],
    embedding: Annotated[Values, "vocab dim"],
    targets: Annotated[Values, "*batch"],
    bias: Annotated[Values, "vocab"] | None = None,
    weights: Annotated[Values, "*batch"] | None = None,
    *,
    reduction: str = "mean",
    soft_cap: Values | None = None,
    temperature: Values = 1.0,
    z_loss: Values = 0.0,
    label_smoothing: Values = 0.0,
    layout: str = "vd",
    vocab_size: Values | None = None,
    vocab_axis: VocabAxis = None,
    max_memory: Values | None = None,
) -> Float[Array, "..."]:
    """`−(1 − ε) log p(y) − ε mean_w log p(w) + z_loss · (log Z)²`, with ε the label smoothing.

    The numeric options may be traced, and have gradients.

    Args:
        hidden: `[..., d]`.
        embedding: `[V, d]`, or `[d, V]` if `layout="dv"`, as a Flax `Dense` kernel is.
        targets: `[...]`. A negative one masks its position, and one of V or more gives NaN.
        bias: `[V]`. An entry of −∞ bans its token, unless there is a soft cap.
        weights: `[...]`, of any sign. A weight of 0 masks its position, yet has a gradient.
        reduction: `"mean"` is `Σ w·loss / Σ |w|`, `"sum"` is `Σ w·loss`, `"none"` is `w·loss`.
        soft_cap: Bounds the logits, as in Gemma 2 (https://arxiv.org/abs/2408.00118).
        temperature: Divides the logits, after the cap.
        z_loss: Pulls log Z towards 0, as in PaLM (https://arxiv.org/abs/2204.02311).
        label_smoothing: Is spread over the tokens that are neither padding nor banned (Szegedy et
            al., 2016, https://arxiv.org/abs/1512.00567).
        layout: `"vd"` or `"dv"`. The matrix is never copied to transpose it.
        vocab_size: Rows from here on are padding.
        vocab_axis: The mesh axis that splits the V rows. By default it is the explicit axis in the
            matrix's type, or else an automatic axis named "vocab". Inside your own `shard_map` it
            has no default, and naming it says that `embedding` and `bias` are this device's rows.
        max_memory: A budget for the temporary buffers on each device, in bytes, and static under
            `jit`. The fastest schedule that fits is used, or else the leanest. None allows about
            one float32 copy of the matrix and one tile of logits. The result is the same.

    >>> import numpy as np
    >>> hidden, embedding = np.ones((2, 3), "f"), np.zeros((4, 3), "f")
    >>> loss = linear_cross_entropy(hidden, embedding, np.array([1, -100]))
    >>> print(f"{loss:.4f} is ln 4")
    1.3863 is ln 4
    """
    return _cross_entropy(
        hidden,
        embedding,
        targets,
        bias,
        weights,
        z_loss=check_z_loss(z_loss),
        label_smoothing=check_label_smoothing(label_smoothing),
        reduction=reduction,
        **linear.options(soft_cap, temperature, layout, vocab_size, vocab_axis, max_memory),
    )


def token_stats(
    hidden: Annotated[Values, "*batch dim"],
    embedding: Annotated[Values, "vocab dim"],
    targets: Annotated[Values, "*batch"] | Annotated[Values, "*batch k"],
    *,
    bias: Annotated[Values, "vocab"] | None = None,
    soft_cap: Values | None = None,
    temperature: Values = 1.0,
    layout: str = "vd",
    vocab_size: Values | None = None,
    vocab_axis: VocabAxis = None,
    max_memory: Values | None = None,
) -> TokenStats:
    """Each position's log p(target), log Z, entropy and likeliest token.

    `targets` is `[...]` or, for k tokens at each position, `[..., k]`. `log_prob` has that shape,
    and is 0 at a negative id. A position is masked if all its ids are negative. The three floats
    have gradients. The other arguments are those of `linear_cross_entropy`.

    >>> import numpy as np
    >>> stats = token_stats(np.ones((2, 1), "f"), np.log([[1], [3]], dtype="f"), np.array([0, -1]))
    >>> print(np.exp(stats.log_prob[0]).round(2), stats.argmax)
    0.25 [ 1 -1]
    """
    return _token_stats(
        hidden,
        embedding,
        targets,
        bias,
        **linear.options(soft_cap, temperature, layout, vocab_size, vocab_axis, max_memory),
    )


@linear.compiled
def _cross_entropy(
    hidden: Any,
    embedding: Any,
    targets: Any,
    bias: Any,
    weights: Any,
    *,
    reduction: str,
    z_loss: Option,
    label_smoothing: Option,
    placement: sharding.Placement,
    **layer: Any,
) -> Array:
    wanted = fused.ExtraSums(mean_log_prob=label_smoothing is not None)
    softmax, shares = linear.softmax_of(
        hidden, embedding, targets, bias, weights, reduction, wanted, placement, **layer
    )
    options = {"z_loss": z_loss, "label_smoothing": label_smoothing}
    return linear.reduced(
        softmax, shares, reduction, hidden, placement, fused.cross_entropy, options
    )


@linear.compiled
def _token_stats(
    hidden: Any,
    embedding: Any,
    targets: Any,
    bias: Any,
    *,
    placement: sharding.Placement,
    **layer: Any,
) -> TokenStats:
    ids, shape = check_ids(targets, "targets"), jnp.asarray(hidden).shape[:-1]
    require(
        ids.shape == shape or (ids.shape[:-1] == shape and ids.shape[-1] != 0),
        f"targets must have shape {shape}, or one more axis of k ids, not {ids.shape}.",
    )
    lists = ids[..., None] if ids.shape == shape else ids
    # A position's first id is its target, whose log-probability keeps all its digits near 0.
    first = jnp.take_along_axis(lists, jnp.argmax(lists >= 0, -1, keepdims=True), -1)[..., 0]
    wanted = fused.ExtraSums(entropy_and_argmax=True)
    softmax, _ = linear.softmax_of(
        hidden, embedding, first, bias, None, "none", wanted, placement, **layer
    )
    lists = to_rows(lists, shape)
    stats = fused.statistics(
        softmax.replace(listed=None if ids.shape == shape else lists), placement
    )

    log_prob = stats.log_prob[:, None]
    if stats.listed_log_probs is not None:
        log_prob = jnp.where(lists == softmax.targets[:, None], log_prob, stats.listed_log_probs)
    size = linear.all_rows(softmax.blocks[0], placement) if softmax.stop is None else softmax.stop
    log_prob = jnp.where(lists < 0, 0, log_prob) * jnp.where(lists >= size, jnp.nan, 1)
    rest = (from_rows(own, shape) for own in (stats.log_z, stats.entropy, stats.argmax))
    return TokenStats(from_rows(log_prob, shape).reshape(ids.shape), *rest)

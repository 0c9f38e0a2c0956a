"""The exact softmax of a linear layer, for a model that has its own embedding matrix.

In each function, the logits are `z = soft_cap · tanh((hidden·W + bias) / soft_cap) / temperature`.
They are made a tile at a time, unless all of them together are small. Products run in the type of
`hidden`, and sums in at least float32.
"""

import functools
import math
import numbers
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from softmax_lab.errors import require
from softmax_lab.heads import fused
from softmax_lab.heads.kernels import sharding
from softmax_lab.heads.kernels.blocks import LogitBlock, TableLayout
from softmax_lab.heads.options import (
    Option,
    check_beta,
    check_label_smoothing,
    check_max_memory,
    check_soft_cap,
    check_temperature,
    check_z_loss,
)
from softmax_lab.heads.tokens import (
    Values,
    check_hidden,
    flatten,
    from_rows,
    to_rows,
    weighted_losses,
)
from softmax_lab.ids import check_ids

VocabAxis = str | tuple[str, ...] | None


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
        soft_cap=check_soft_cap(soft_cap),
        temperature=check_temperature(temperature),
        z_loss=check_z_loss(z_loss),
        label_smoothing=check_label_smoothing(label_smoothing),
        reduction=reduction,
        layout=layout,
        vocab_axis=vocab_axis,
        max_memory=check_max_memory(max_memory),
        **_vocab_size(vocab_size),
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
        soft_cap=check_soft_cap(soft_cap),
        temperature=check_temperature(temperature),
        layout=layout,
        vocab_axis=vocab_axis,
        max_memory=check_max_memory(max_memory),
        **_vocab_size(vocab_size),
    )


def linear_kl(
    hidden: Annotated[Values, "*batch dim"],
    embedding: Annotated[Values, "vocab dim"],
    teacher_hidden: Annotated[Values, "*batch teacher_dim"],
    teacher_embedding: Annotated[Values, "vocab teacher_dim"],
    *,
    weights: Annotated[Values, "*batch"] | None = None,
    reduction: str = "mean",
    reverse: bool = False,
    temperature: Values = 1.0,
    bias: Annotated[Values, "vocab"] | None = None,
    soft_cap: Values | None = None,
    layout: str = "vd",
    teacher_bias: Annotated[Values, "vocab"] | None = None,
    teacher_soft_cap: Values | None = None,
    teacher_layout: str = "vd",
    vocab_size: Values | None = None,
    vocab_axis: VocabAxis = None,
    max_memory: Values | None = None,
) -> Float[Array, "..."]:
    """`KL(teacher ‖ student) = Σ_w q(w) (log q(w) − log p(w))` or, in `reverse`, the other way.

    This is the loss of distillation (Hinton et al., 2015, https://arxiv.org/abs/1503.02531). The
    teacher q is constant, and may have another width than the student p. `temperature` divides
    both sides' logits, and the loss has no factor T². The other arguments are those of
    `linear_cross_entropy`.
    """
    return _divergence(
        hidden,
        embedding,
        bias,
        weights,
        (teacher_hidden, teacher_embedding, teacher_bias),
        soft_cap=check_soft_cap(soft_cap),
        teacher_soft_cap=check_soft_cap(teacher_soft_cap, "teacher_soft_cap"),
        temperature=check_temperature(temperature),
        reduction=reduction,
        reverse=bool(reverse),
        layout=layout,
        teacher_layout=teacher_layout,
        vocab_axis=vocab_axis,
        max_memory=check_max_memory(max_memory),
        **_vocab_size(vocab_size),
    )


def linear_jsd(
    hidden: Annotated[Values, "*batch dim"],
    embedding: Annotated[Values, "vocab dim"],
    teacher_hidden: Annotated[Values, "*batch teacher_dim"],
    teacher_embedding: Annotated[Values, "vocab teacher_dim"],
    *,
    beta: Values = 0.5,
    weights: Annotated[Values, "*batch"] | None = None,
    reduction: str = "mean",
    temperature: Values = 1.0,
    bias: Annotated[Values, "vocab"] | None = None,
    soft_cap: Values | None = None,
    layout: str = "vd",
    teacher_bias: Annotated[Values, "vocab"] | None = None,
    teacher_soft_cap: Values | None = None,
    teacher_layout: str = "vd",
    vocab_size: Values | None = None,
    vocab_axis: VocabAxis = None,
    max_memory: Values | None = None,
) -> Float[Array, "..."]:
    """`β·KL(q ‖ m) + (1 − β)·KL(p ‖ m)`, where `m = β·q + (1 − β)·p` and `0 < β < 1`.

    This is the generalised Jensen–Shannon divergence of the teacher q and the student p (Agarwal et
    al., 2024, https://arxiv.org/abs/2306.13649). Divided by β, it tends to `KL(q ‖ p)` as β falls
    to 0. The teacher is constant, and the other arguments are those of `linear_kl`.

    >>> import numpy as np
    >>> hidden, student, teacher = np.ones((1, 1), "f"), [[50.0], [0.0]], [[0.0], [50.0]]
    >>> print(f"{linear_jsd(hidden, student, hidden, teacher):.4f} is ln 2")
    0.6931 is ln 2
    """
    return _divergence(
        hidden,
        embedding,
        bias,
        weights,
        (teacher_hidden, teacher_embedding, teacher_bias),
        soft_cap=check_soft_cap(soft_cap),
        teacher_soft_cap=check_soft_cap(teacher_soft_cap, "teacher_soft_cap"),
        temperature=check_temperature(temperature),
        reduction=reduction,
        beta=check_beta(beta),
        layout=layout,
        teacher_layout=teacher_layout,
        vocab_axis=vocab_axis,
        max_memory=check_max_memory(max_memory),
        **_vocab_size(vocab_size),
    )


_compiled = functools.partial(
    sharding.compiled,
    static_argnames=(
        "reduction",
        "reverse",
        "layout",
        "teacher_layout",
        "vocab_axis",
        "words",
        "max_memory",
    ),
)


@_compiled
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
    softmax, shares = _softmax(
        hidden, embedding, targets, bias, weights, reduction, wanted, placement, **layer
    )
    options = {"z_loss": z_loss, "label_smoothing": label_smoothing}
    return _reduced(softmax, shares, reduction, hidden, placement, fused.cross_entropy, options)


@_compiled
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
    softmax, _ = _softmax(hidden, embedding, first, bias, None, "none", wanted, placement, **layer)
    lists = to_rows(lists, shape)
    stats = fused.statistics(
        softmax.replace(listed=None if ids.shape == shape else lists), placement
    )

    log_prob = stats.log_prob[:, None]
    if stats.listed_log_probs is not None:
        log_prob = jnp.where(lists == softmax.targets[:, None], log_prob, stats.listed_log_probs)
    size = _rows(softmax.blocks[0], placement) if softmax.stop is None else softmax.stop
    log_prob = jnp.where(lists < 0, 0, log_prob) * jnp.where(lists >= size, jnp.nan, 1)
    rest = (from_rows(own, shape) for own in (stats.log_z, stats.entropy, stats.argmax))
    return TokenStats(from_rows(log_prob, shape).reshape(ids.shape), *rest)


@_compiled
def _divergence(
    hidden: Any,
    embedding: Any,
    bias: Any,
    weights: Any,
    teacher: tuple[Any, Any, Any],
    *,
    reduction: str,
    teacher_soft_cap: Option,
    teacher_layout: str,
    placement: sharding.Placement,
    reverse: bool = False,
    beta: Option = None,
    **layer: Any,
) -> Array:
    shape = jnp.asarray(hidden).shape[:-1]
    block = _block(*teacher, teacher_soft_cap, None, teacher_layout, "teacher_")
    require(
        block.features.shape[:-1] == shape,
        f"teacher_hidden must be {[*shape, block.width]}, not {block.features.shape}.",
    )
    # Any word will do as the target, which only marks the position as live. Where the teacher is
    # not finite it is no word, so that a weight of 0 masks the position even for its own gradient.
    targets = jnp.where(jnp.isfinite(block.features).all(axis=-1), 0, jnp.iinfo(jnp.int32).max)
    wanted = fused.ExtraSums(kl=beta is None, reverse=reverse)
    softmax, shares = _softmax(
        hidden, embedding, targets, bias, weights, reduction, wanted, placement, **layer
    )
    rows = block.rows, softmax.blocks[0].rows
    require(
        rows[0] == rows[1] or layer.get("words", math.inf) <= min(rows),
        f"The teacher's matrix has {rows[0]} tokens, and the student's {rows[1]}. If the rest are "
        "padding, give vocab_size as a whole number.",
    )
    features = jnp.where(softmax.targets[:, None] < 0, 0, to_rows(block.features, shape))
    softmax = softmax.replace(teacher=block._replace(features=features), beta=beta)
    return _reduced(softmax, shares, reduction, hidden, placement, _kl_or_jsd, {"beta": beta})


def _kl_or_jsd(stats: fused.Statistics, *, beta: Option) -> Array:
    if beta is None:
        return stats.kl
    return beta * stats.mixture.teacher + (1 - beta) * stats.mixture.student


def _softmax(
    hidden: Any,
    embedding: Any,
    targets: Any,
    bias: Any,
    weights: Any,
    reduction: str,
    wanted: fused.ExtraSums,
    placement: sharding.Placement,
    *,
    soft_cap: Option,
    temperature: Option,
    layout: str,
    vocab_axis: VocabAxis,
    max_memory: int | None,
    words: int | None = None,
    stop: Array | None = None,
) -> tuple[fused.Softmax, Array]:
    """The softmax of the flat batch, and each token's share of the loss."""
    require(
        reduction in ("mean", "sum", "none"),
        f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.",
    )
    block = _block(hidden, embedding, bias, soft_cap, temperature, layout)
    rows = _rows(block, placement)
    require(
        words is None or 1 <= words <= rows,
        f"vocab_size must be from 1 to the matrix's {rows} rows, not {words}.",
    )
    size = (words or rows) if stop is None else jnp.minimum(check_ids(stop, "vocab_size"), rows)
    require(jnp.ndim(size) == 0, f"vocab_size must be one number, not {jnp.shape(size)}.")
    features, ids, shares = flatten(
        block.features, targets, weights, vocab_size=size, dim=block.width, mean=reduction == "mean"
    )
    softmax = fused.Softmax(
        [block._replace(features=features)],
        ids,
        stop=None if stop is None and size == rows else size,
        wanted=wanted,
        max_memory=max_memory,
    )
    return softmax, shares


def _rows(block: LogitBlock, placement: sharding.Placement) -> int:
    """The rows of the whole table, of which the caller's own `shard_map` may show only a part."""
    return block.rows * jax.lax.axis_size(placement.manual_vocab)


def _block(
    hidden: Any,
    table: Any,
    bias: Any,
    cap: Option,
    temperature: Option,
    layout: str,
    prefix: str = "",
) -> LogitBlock:
    require(layout in ("vd", "dv"), f"{prefix}layout must be 'vd' or 'dv', not {layout!r}.")
    table, order = jnp.asarray(table), TableLayout[layout.upper()]
    require(
        table.ndim == 2 and table.shape[order.value],
        f"{prefix}embedding must be {'[V, d]' if layout == 'vd' else '[d, V]'}, not {table.shape}.",
    )
    rows, width = table.shape[order.value], table.shape[1 - order.value]
    if bias is not None:
        bias = jnp.asarray(bias)
        require(bias.shape == (rows,), f"{prefix}bias must have shape ({rows},), not {bias.shape}.")
    hidden = jnp.asarray(hidden)
    require(
        hidden.shape[-1:] != (rows,) or rows == width,
        f"{prefix}hidden is {rows} wide, but {prefix}embedding is {table.shape}. Is its "
        f"{prefix}layout {layout[::-1]!r}?",
    )
    hidden = check_hidden(hidden, width, f"{prefix}hidden")
    return LogitBlock(hidden, table, bias, cap, temperature, layout=order)


def _reduced(
    softmax: fused.Softmax,
    shares: Array,
    reduction: str,
    hidden: Any,
    placement: sharding.Placement,
    token_loss: fused.TokenLoss,
    options: dict[str, Option],
) -> Array:
    if reduction != "none":
        return fused.total_loss([softmax], shares, placement, token_loss, **options)
    losses = token_loss(fused.statistics(softmax, placement), **options)
    return from_rows(weighted_losses(shares, losses), jnp.asarray(hidden).shape[:-1])


def _vocab_size(value: Any) -> dict[str, Any]:
    """A whole number is static, and can then be checked against the table."""
    return {"words": int(value)} if isinstance(value, numbers.Integral) else {"stop": value}

"""Divergences between the softmaxes of two linear layers, with the logits that `exact` defines."""

import math
from typing import Annotated, Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from softmax_lab.errors import require
from softmax_lab.heads import fused, linear
from softmax_lab.heads.kernels import sharding
from softmax_lab.heads.linear import VocabAxis
from softmax_lab.heads.options import (
    Option,
    check_beta,
    check_soft_cap,
)
from softmax_lab.heads.tokens import (
    Values,
    to_rows,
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
        teacher_soft_cap=check_soft_cap(teacher_soft_cap, "teacher_soft_cap"),
        reduction=reduction,
        reverse=bool(reverse),
        teacher_layout=teacher_layout,
        **linear.options(soft_cap, temperature, layout, vocab_size, vocab_axis, max_memory),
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
        teacher_soft_cap=check_soft_cap(teacher_soft_cap, "teacher_soft_cap"),
        reduction=reduction,
        beta=check_beta(beta),
        teacher_layout=teacher_layout,
        **linear.options(soft_cap, temperature, layout, vocab_size, vocab_axis, max_memory),
    )


@linear.compiled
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
    block = linear.checked_block(*teacher, teacher_soft_cap, None, teacher_layout, "teacher_")
    require(
        block.features.shape[:-1] == shape,
        f"teacher_hidden must be {[*shape, block.width]}, not {block.features.shape}.",
    )
    # Any word will do as the target, which only marks the position as live. Where the teacher is
    # not finite it is no word, so that a weight of 0 masks the position even for its own gradient.
    targets = jnp.where(jnp.isfinite(block.features).all(axis=-1), 0, jnp.iinfo(jnp.int32).max)
    wanted = fused.ExtraSums(kl=beta is None, reverse=reverse)
    softmax, shares = linear.softmax_of(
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
    return linear.reduced(softmax, shares, reduction, hidden, placement, _kl_or_jsd, {"beta": beta})


def _kl_or_jsd(stats: fused.Statistics, *, beta: Option) -> Array:
    if beta is None:
        return stats.kl
    return beta * stats.mixture.teacher + (1 - beta) * stats.mixture.student

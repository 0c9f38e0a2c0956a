"""The options of a scaling or a normaliser that a layer learns, from the call string's values."""

import functools
import inspect
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from softmax_lab import attention
from softmax_lab.errors import require

Bound = functools.partial[Any]
"""A scaling or a normaliser with the arguments of its call string."""


def has_any(variant: Bound) -> bool:
    """Whether `learn_per_head` decides anything for this variant."""
    options = inspect.signature(variant).parameters.values()
    is_adaptive = variant.func is attention.adaptive_scalable
    return is_adaptive or any(option.annotation == attention.PerHead for option in options)


def with_learnt(
    layer: nn.Module,
    kind: str,
    variant: Bound,
    x: Float[Array, "batch queries width"],
    *,
    heads: int,
    learn_per_head: bool,
) -> Bound:
    """The variant with its learnt options, which are the layer's parameters `KIND_OPTION`.

    An option is learnt if it is annotated `attention.PerHead` and `learn_per_head` holds, or if
    the variant's own `learn_OPTION` is true.
    """
    options = inspect.signature(variant).parameters

    def start(name: str) -> Array:
        ones, value = jnp.ones(heads, jnp.float32), options[name].default
        return ones * attention.scalings.per_head(value, ones, axis=-1, name=f"The {kind}'s {name}")

    def is_learnt(name: str) -> bool:
        switch = options.get(f"learn_{name}")
        is_per_head = learn_per_head and options[name].annotation == attention.PerHead
        return is_per_head or (switch is not None and switch.default is True)

    def for_each_query(name: str) -> Float[Array, "batch queries heads"]:
        weight = layer.param(f"{kind}_{name}", nn.initializers.zeros, (heads, x.shape[-1]))
        return jnp.einsum("bqw,hw->bqh", x, weight)

    if variant.func is attention.adaptive_scalable and learn_per_head:
        require(
            np.min(options["beta"].default) >= 0 and np.max(np.abs(options["gamma"].default)) < 2,
            "To be learnt, adaptive_scalable needs beta ≥ 0 and gamma between −2 and 2. Change "
            "them, or freeze them with model.learn_per_head=False.",
        )
        # β = softplus(x·w_β + b) and γ = 2 tanh(x·w_γ + c) (Vasylenko et al., 2026). Each w starts
        # at 0, and the constants b and c give the call string's values. A β of 0 stays 0.
        beta, gamma = start("beta"), start("gamma")
        return functools.partial(
            variant,
            beta=jax.nn.softplus(for_each_query("beta") + beta + jnp.log(-jnp.expm1(-beta))),
            gamma=2 * jnp.tanh(for_each_query("gamma") + jnp.arctanh(gamma / 2)),
        )
    learnt = {
        name: layer.param(f"{kind}_{name}", lambda key, name=name: start(name))
        for name in filter(is_learnt, options)
    }
    return functools.partial(variant, **learnt)


def learnt_values(variants: dict[str, Bound]) -> dict[str, Float[Array, "... heads"]]:
    """The options that `with_learnt` gave these variants, by the name `KIND_OPTION`."""
    return {
        f"{kind}_{name}": value
        for kind, variant in variants.items()
        for name, value in variant.keywords.items()
        if isinstance(value, jax.Array)
    }

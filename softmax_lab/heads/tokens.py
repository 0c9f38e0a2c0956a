"""The rules of masking and precision, applied once so that no head has to."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from softmax_lab.errors import require
from softmax_lab.heads.kernels.precision import precise
from softmax_lab.ids import check_ids


@runtime_checkable
class HoldsArray(Protocol):
    """A box that JAX can see through, such as an `nnx.Param`."""

    def __jax_array__(self) -> Array: ...


Values = ArrayLike | HoldsArray | Sequence[Any]
"""What a caller may pass for an array. Public functions check its shape and type themselves."""


class Tokens(NamedTuple):
    """A flat batch, as a head's `batch_loss` and `batch_grad` receive it.

    A masked position has target −1, share 0 and a zero hidden state. Every other target lies in
    the vocabulary. The loss is `Σ share · loss`. Where the weights are being differentiated, a
    position of weight 0 keeps its target, since its loss is that weight's gradient.
    """

    hidden: Float[Array, "tokens dim"]
    targets: Int[Array, " tokens"]
    shares: Float[Array, " tokens"]
    """The weights over the sum of their magnitudes."""

    @property
    def weighted_targets(self) -> Int[Array, " tokens"]:
        """The targets, with −1 wherever the share is 0. Only these may affect what is sampled."""
        return jnp.where(self.shares != 0, self.targets, -1)


def flatten(
    hidden: Any, targets: Any, weights: Any, *, vocab_size: Any, dim: int, mean: bool = True
) -> Tokens:
    """Flattens and masks a batch. A target past the vocabulary gets a share of NaN.

    Unless `mean`, the shares are the weights themselves. So they are if all weights are zero.
    """
    hidden, targets = check_hidden(hidden, dim), check_ids(targets, "targets")
    shape = hidden.shape[:-1]
    require(targets.shape == shape, f"targets must have shape {shape}, not {targets.shape}.")
    weights = jnp.asarray(1 if weights is None else weights, precise(hidden))
    require(
        weights.ndim in (0, len(shape))
        and all(ours in (1, theirs) for ours, theirs in zip(weights.shape, shape, strict=False)),
        f"weights must have the shape of the batch, {shape}, not {weights.shape}.",
    )
    has_a_loss = (targets < vocab_size) & jnp.isfinite(hidden).all(axis=-1)
    live = (targets >= 0) & ((weights != 0) | (_is_differentiated(weights) & has_a_loss))
    shares = jnp.where(live, weights, 0)
    if mean:
        total = jnp.abs(shares).sum()
        shares /= jnp.where(total == 0, 1, total)
    shares *= jnp.where(live & (targets >= vocab_size), jnp.nan, 1)
    targets = jnp.where(live, jnp.minimum(targets, vocab_size - 1), -1)
    hidden = jnp.where(live[..., None], hidden, 0)
    return Tokens(to_rows(hidden, shape), to_rows(targets, shape), to_rows(shares, shape))


def weighted_losses(weights: Array, losses: Array) -> Array:
    """`weights · losses`, which is 0 where the weight is, even if the loss is not finite."""
    return weights * jnp.where((weights != 0) | jnp.isfinite(losses), losses, 0)


@jax.custom_jvp
def _is_differentiated(weights: Array) -> Array:
    """Whether a derivative in `weights` is being taken. JAX calls the rule below only then."""
    return jnp.array(False)


@_is_differentiated.defjvp
def _it_is(*_: Any) -> Any:
    return jnp.array(True), np.zeros((), jax.dtypes.float0)


def check_hidden(hidden: Any, dim: int, name: str = "hidden") -> Array:
    """`hidden` in the type to multiply in. float16 is widened: gradients would underflow in it."""
    hidden = jnp.asarray(hidden)
    require(hidden.shape[-1:] == (dim,), f"{name} must be [..., {dim}], not {hidden.shape}.")
    require(jnp.issubdtype(hidden.dtype, jnp.floating), f"{name} must be floats: {hidden.dtype}")
    return hidden if hidden.dtype == jnp.bfloat16 else hidden.astype(precise(hidden))


def id_lists(ids: Any, shape: tuple[Any, ...], name: str) -> Array:
    """One list of ids, or one for each position of the batch, as `[tokens, m]`."""
    ids = check_ids(ids, name)
    require(
        ids.ndim >= 1 and ids.shape[:-1] in (shape, ()),
        f"{name} must be [m] or a list for each hidden state, {[*shape, 'm']}, not {ids.shape}.",
    )
    return to_rows(jnp.broadcast_to(ids, (*shape, ids.shape[-1])), shape)


def for_each_row(values: Any, shape: tuple[Any, ...], name: str) -> Array:
    """One number, or one for each position of the batch, as `[tokens]`."""
    values = jnp.asarray(values)
    values = values.reshape(()) if values.size == 1 else values
    require(
        values.ndim in (0, len(shape))
        and all(ours in (1, theirs) for ours, theirs in zip(values.shape, shape, strict=False)),
        f"{name} must be one number or have the shape of the batch, {shape}, not {values.shape}.",
    )
    return to_rows(jnp.broadcast_to(values, shape), shape)


def to_rows(values: Array, batch_shape: tuple[Any, ...]) -> Array:
    """Merges the batch axes into one. An empty batch gets one row of zeros."""
    rest = values.shape[len(batch_shape) :]
    if 0 in batch_shape:
        return jnp.zeros((1, *rest), values.dtype)
    return lax.collapse(values, 0, len(batch_shape))


def from_rows(values: Array, batch_shape: tuple[Any, ...]) -> Array:
    """The inverse of `to_rows`."""
    return (values[:0] if 0 in batch_shape else values).reshape(*batch_shape, *values.shape[1:])

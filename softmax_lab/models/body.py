"""What a language model asks of its body."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer

from softmax_lab.errors import require
from softmax_lab.models import probes

Inputs = Float[Array, "batch length dim"]


class Recent(NamedTuple):
    """The inputs that a body without state has in view, and how many predict a token so far."""

    inputs: Inputs
    filled: Integer[Array, ""]


class Body(nn.Module):
    """A language model between its input layer and its head: a Flax module with a field `width`.

    Write `__call__(inputs, carry, *, train=False) -> (hidden, carry)`, where `inputs` is
    `[batch, history + length, input_dim]` and `hidden` is `[batch, length, output_dim]`. No output
    may depend on a later input. Dropout draws from the `"dropout"` stream. The embedding table
    stays outside, so that its gradient can be row-sparse.
    """

    @property
    def input_dim(self) -> int:
        """The width of an embedded token."""
        return self.width

    @property
    def output_dim(self) -> int:
        """The width of a hidden state."""
        return self.width

    @property
    def history(self) -> int:
        """How many tokens the body reads before the first position that it predicts from."""
        return 0

    @property
    def embedding_scale(self) -> float:
        """The standard deviation that the embedding table starts with."""
        return 0.1

    @nn.nowrap
    def initial_carry(self, batch_size: int) -> Any:
        """The state before the first window of a text. Each leaf leads with the batch axis."""
        return ()

    @nn.nowrap
    def decoding_carry(self, batch_size: int, context: int) -> Any:
        """The state for feeding `decode` token by token, after training on `context` tokens."""
        carry = self.initial_carry(batch_size)
        if jax.tree.leaves(carry):
            return carry
        return Recent(jnp.zeros((batch_size, self.history + context, self.input_dim)), jnp.int32(0))

    def decode(self, inputs: Inputs, carry: Any) -> tuple[Inputs, Any]:
        """The hidden state after one more token, given as the last of `history` + 1 inputs.

        A body without state reads its last `context` tokens again for each new one.
        """
        if not isinstance(carry, Recent):
            return self(inputs, carry, train=False)
        context = carry.inputs.shape[1] - self.history
        window = jnp.where(carry.filled < context, carry.inputs, jnp.roll(carry.inputs, -1, 1))
        last = jnp.minimum(carry.filled, context - 1)
        window = jax.lax.dynamic_update_slice_in_dim(window, inputs.astype(window.dtype), last, 1)
        hidden, _ = self(window, self.initial_carry(len(window)), train=False)
        return jax.lax.dynamic_slice_in_dim(hidden, last, 1, 1), Recent(window, last + 1)

    @nn.nowrap
    def infer(self, params: Any, inputs: Inputs, carry: Any) -> Any:
        """The call without dropout, compiled."""
        return _infer(self, params, inputs, carry)

    @nn.nowrap
    def diagnose(self, params: Any, inputs: Inputs) -> tuple[dict[str, Array], dict[str, Array]]:
        """Scalars and grey-scale images, by tag, that show the body at work on one window."""
        return {}, {}


@functools.partial(jax.jit, static_argnums=0)
def _infer(body: Body, params: Any, inputs: Inputs, carry: Any) -> Any:
    return body.apply({"params": params}, inputs, carry, train=False)


def require_inputs(body: Body, inputs: Inputs) -> None:
    """Refuses inputs of another shape than `Body` describes."""
    require(
        inputs.ndim == 3 and inputs.shape[1] > body.history and inputs.shape[2] == body.input_dim,
        f"The inputs must be [batch, at least {body.history + 1}, {body.input_dim}], "
        f"not {inputs.shape}.",
    )


def check_body(body: Any, context: int) -> None:
    """Refuses a user's body that breaks the contract, above all one that reads its own targets."""
    require(isinstance(body, Body), "A language model's constructor must return a Body.")
    length, history = min(context, 8), body.history
    shape = (2, history + length, body.input_dim)

    def init(key: Any) -> Any:
        return body.init(key, jnp.zeros(shape), body.initial_carry(2), train=False)

    variables = probes.random_variables(init)
    if variables is None:
        return
    carry = body.initial_carry(2)
    apply = jax.jit(lambda inputs: body.apply(variables, inputs, carry, train=False)[0])
    inputs, other = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    hidden, wanted = apply(inputs), (2, length, body.output_dim)
    require(
        jnp.shape(hidden) == wanted,
        f"For inputs of shape {shape}, the model must return ({wanted}, carry); "
        f"the first of its results is {jnp.shape(hidden)}.",
    )
    for kept in range(1, length):
        changed = np.concatenate([inputs[:, : history + kept], other[:, history + kept :]], 1)
        require(
            probes.agree(apply(changed)[:, :kept], hidden[:, :kept]),
            "The model's outputs depend on later tokens, so it would see the tokens that it "
            "predicts. Make it causal, as with padding='CAUSAL' or causal=True.",
        )

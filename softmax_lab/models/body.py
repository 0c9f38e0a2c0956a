"""What a language model asks of its body."""

from typing import Any

import flax.linen as nn
from jaxtyping import Array, Float

from softmax_lab.errors import require


class Body(nn.Module):
    """Turns embedded tokens into hidden vectors: `(inputs, carry, train=) -> (hidden, carry)`.

    `inputs` is `[batch, history + length, input_dim]`; `hidden` is `[batch, length, output_dim]`.
    The embedding table stays outside, so that its gradient can be row-sparse. Dropout draws from
    the `"dropout"` stream.
    """

    @property
    def input_dim(self) -> int:
        """The width of an embedded token."""
        raise NotImplementedError

    @property
    def output_dim(self) -> int:
        """The width of a hidden vector."""
        raise NotImplementedError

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
        """The state for feeding any number of tokens one by one, after training on `context`."""
        return self.initial_carry(batch_size)

    @nn.nowrap
    def diagnose(
        self, params: Any, inputs: Float[Array, "batch length dim"]
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """Scalars and grey-scale images, by tag, that show the body at work on one window."""
        return {}, {}


def check_options(name: str, *, dropout: float, **sizes: int) -> None:
    """Refuses a dropout rate outside [0, 1), or a size below 1."""
    require(0 <= dropout < 1, f"{name}'s dropout must be at least 0 and below 1, not {dropout}.")
    for key, size in sizes.items():
        require(size >= 1, f"{name}'s {key} must be at least 1, not {size}.")

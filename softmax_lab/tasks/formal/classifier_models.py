"""What `model` may name in a formal-language config: a network to train, or a construction.

Each is a Flax module `(symbols, lengths) -> logits`. Its constructor may take the `alphabet`, a
sequence of symbols, and the `lengths` of the strings that it will read, in rising order.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from softmax_lab.errors import require
from softmax_lab.formal.classifiers import Encoder, Perceptron, Recurrent
from softmax_lab.formal.constructions import CONSTRUCTIONS, Construction
from softmax_lab.models import CONTEXT, limits, probes
from softmax_lab.models.architecture import Architecture, with_options
from softmax_lab.models.lstm import LSTM
from softmax_lab.tasks.task import Params
from softmax_lab.variants import Registry

Alphabet = Sequence[str]


@with_options(width=16, heads=1, norm="post", positions="first", omit=["scale_embeddings"])
def transformer(
    architecture: Architecture, *, alphabet: Alphabet, lengths: Sequence[int]
) -> Encoder:
    """The encoder that Chiang and Cholak (2022) train. Its layers start as copies of each other."""
    _require_positions(architecture, lengths[-1])
    return Encoder(architecture, len(alphabet), start=_with_identical_layers)


@with_options(
    width=32,
    heads=2,
    ffn_width=64,
    positions="alibi(share=0.5)",
    dropout=0.1,
    causal=True,
    omit=["scale_embeddings"],
)
def causal_transformer(
    architecture: Architecture, *, alphabet: Alphabet, lengths: Sequence[int]
) -> Encoder:
    """A causal pre-norm transformer with dropout, read at the last symbol (Butoi et al., 2025).

    By default half of its heads favour near symbols, and the others know no positions.
    """
    _require_positions(architecture, lengths[-1])
    return Encoder(architecture, len(alphabet))


def lstm(
    *,
    width: int = 32,
    layers: int = 1,
    dropout: float = 0.0,
    alphabet: Alphabet,
    dtype: Any = jnp.float32,
    remat: bool = False,
) -> Recurrent:
    """An LSTM, read at the last symbol. Its weights start within ±1/√width, as PyTorch's do."""
    limits.require_size("lstm", width=width)
    limits.require_stack("lstm", layers, 8 * width**2)
    limits.require_dropout("lstm", dropout)
    body = LSTM(width, layers, dropout, init_scale=1 / math.sqrt(width), dtype=dtype, remat=remat)
    return Recurrent(body, len(alphabet))


def feed_forward(
    *,
    width: int = 64,
    layers: int = 1,
    alphabet: Alphabet,
    lengths: Sequence[int],
    dtype: Any = jnp.float32,
    remat: bool = False,
) -> Perceptron:
    """A ReLU network that reads bit strings of one fixed length."""
    limits.require_size("feed_forward", width=width)
    limits.require_stack("feed_forward", layers, width**2)
    network = Perceptron(lengths[0], width, layers, dtype=dtype, remat=remat)
    _require_bits("feed_forward", network, alphabet, lengths)
    return network


def _trainable(construct: Callable[..., Construction]) -> Callable[..., nn.Module]:
    """A construction's module as a model, with the hand-built weights to start from."""

    @functools.wraps(construct)
    def constructor(
        *, alphabet: Alphabet, lengths: Sequence[int], dtype: Any, remat: bool, **options: Any
    ) -> nn.Module:
        built = construct(**options)
        _require_bits(construct.__name__, built.module, alphabet, lengths)
        module = built.module.computing_in(dtype, remat)
        return module.clone(start=lambda _: jax.tree.map(jnp.float32, built.params))

    *context, _ = inspect.signature(constructor, follow_wrapped=False).parameters.values()
    options = inspect.signature(construct).parameters.values()
    constructor.__signature__ = inspect.Signature([*options, *context])  # type: ignore[attr-defined]
    return constructor


MODELS: Registry[nn.Module] = Registry(
    "model",
    {
        "transformer": transformer,
        "feed_forward": feed_forward,
        **{name: _trainable(CONSTRUCTIONS.function(name)) for name in CONSTRUCTIONS.names()},
        "causal_transformer": causal_transformer,
        "lstm": lstm,
    },
    context=(*CONTEXT, "alphabet", "lengths"),
)


def init(module: nn.Module, key: Any, length: int) -> dict[str, Any]:
    """The module's first variables, from a string of this length."""
    return dict(module.init(key, jnp.zeros((1, length), jnp.int32), np.array([length], np.int32)))


def check(module: Any, *, alphabet: Alphabet, length: int, padded: bool) -> None:
    """Refuses a user's classifier that breaks the contract, or that reads the padding."""
    probes.require_members(module)
    variables = probes.random_variables(lambda key: init(module, key, length))
    if variables is None:
        return
    apply = jax.jit(functools.partial(module.apply, variables))
    symbols = np.random.default_rng(0).integers(0, len(alphabet), (4, length + 5), np.int32)
    lengths = np.full(4, length, np.int32)
    logits = apply(symbols[:, :length], lengths)
    require(
        getattr(logits, "shape", None) == (4,),
        "A classifier must return one logit for each string, shaped [batch]; for 4 strings it "
        f"returns {jax.tree.map(jnp.shape, logits)}.",
    )
    require(
        not padded or probes.agree(apply(symbols, lengths), logits),
        "The strings differ in length, and the model's logits depend on their padding. Make it "
        "read only the first `lengths` symbols of each row.",
    )


def _require_positions(architecture: Architecture, longest: int) -> None:
    require(
        longest < architecture.max_positions or not architecture.has_position_table,
        f"Strings of length {longest} need model.max_positions={longest + 1}.",
    )


def _require_bits(name: str, module: Any, alphabet: Alphabet, lengths: Sequence[int]) -> None:
    require(
        alphabet == "01",
        f"model={name} reads bits, but the alphabet is {' '.join(alphabet)}. Choose transformer, "
        "causal_transformer or lstm.",
    )
    only = module.only_length
    require(
        only is None or set(lengths) == {only},
        f"This feed-forward network reads only strings of length {only}, but they run from "
        f"{lengths[0]} to {lengths[-1]}. Set train_length and test_length to its length, and "
        "min_train_length to None.",
    )


def _with_identical_layers(params: Params) -> Params:
    """PyTorch's encoder clones one layer, so the paper's runs start like this."""
    stack = params["transformer"]
    copies = {name: stack["layer_0"] for name in stack if name.startswith("layer_")}
    return params | {"transformer": stack | copies}

"""What `model` may name in a formal-language config: a network to train, or a construction."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp

from softmax_lab.errors import require
from softmax_lab.formal.classifiers import Encoder, Perceptron
from softmax_lab.formal.constructions import CONSTRUCTIONS, Construction
from softmax_lab.models.architecture import Architecture, Norm, Positions
from softmax_lab.tasks.length_generalization import configured
from softmax_lab.tasks.settings import AttentionSettings, Settings
from softmax_lab.tasks.task import Params
from softmax_lab.variants import Registry


@dataclasses.dataclass(frozen=True, kw_only=True)
class PaperTransformer(Architecture):
    """The encoder that Chiang and Cholak (2022) train. Its layers start as copies of each other."""

    width: int = 16
    layers: int = 2
    heads: int = 1
    norm: Norm = "post"
    positions: Positions = "first"


def feed_forward(*, width: int = 64, layers: int = 1) -> Perceptron:
    """A ReLU network that reads bit strings of one fixed length."""
    require(min(width, layers) >= 1, "feed_forward's width and layers must be at least 1.")
    return Perceptron(length=0, width=width, layers=layers)


MODELS: Registry[Architecture | Perceptron | Construction] = Registry(
    "model",
    {
        "transformer": PaperTransformer,
        "feed_forward": feed_forward,
        **{name: CONSTRUCTIONS.function(name) for name in CONSTRUCTIONS.names()},
    },
    context=("scaling", "normalizer", "dtype", "causal", "dropout"),
)


def build_model(
    settings: Settings, alphabet: str, lengths: Collection[int]
) -> tuple[Encoder | Perceptron, Callable[[Any], Params]]:
    """The classifier and its initialiser, checked against the strings that it will read."""
    model, dtype = MODELS.bind(settings.model)(), jnp.dtype(settings.dtype)
    if isinstance(model, Architecture):
        require(
            model.positions != "learnt" or max(lengths) < model.max_positions,
            f"Strings of length {max(lengths)} need model.max_positions={max(lengths) + 1}.",
        )
        encoder = Encoder(configured(model, settings), len(alphabet))
        return encoder, lambda key: _with_identical_layers(_draw(encoder, key, 1))

    require(
        settings.attention == AttentionSettings(),
        f"attention.* does not apply to model={settings.model!r}. Leave it unset; "
        "a hand-built transformer takes log_n=True.",
    )
    require(alphabet == "01", f"model={settings.model!r} reads bits: leave data.alphabet at 01.")
    if isinstance(model, Perceptron):
        network = _of_one_length(model.clone(length=min(lengths), dtype=dtype), lengths)
        return network, lambda key: _draw(network, key, network.length)

    module = model.module
    if isinstance(module, Encoder):
        module = Encoder(dataclasses.replace(module.architecture, dtype=dtype))
    else:
        module = _of_one_length(module.clone(dtype=dtype), lengths)
    return module, lambda key: jax.tree.map(jnp.float32, model.params)


def _of_one_length(network: Perceptron, lengths: Collection[int]) -> Perceptron:
    require(
        set(lengths) == {network.length},
        f"This feed-forward network reads only strings of length {network.length}, but they run "
        f"from {min(lengths)} to {max(lengths)}. Set train_length and test_length to its length.",
    )
    return network


def _draw(module: Encoder | Perceptron, key: Any, length: int) -> Params:
    return module.init(key, jnp.zeros((1, length), jnp.int32))["params"]


def _with_identical_layers(params: Params) -> Params:
    """PyTorch's encoder clones one layer, so the paper's runs start like this."""
    stack = params["transformer"]
    copies = {name: stack["layer_0"] for name in stack if name.startswith("layer_")}
    return params | {"transformer": stack | copies}

"""GPT-2 (Radford et al., 2019) as a case of our transformer."""

from typing import Any

import numpy as np

from softmax_lab.models.architecture import Architecture
from softmax_lab.models.pretrained.description import Config, Description
from softmax_lab.models.pretrained.tensors import Tensors

INPUT_TABLE = "wte.weight"
_ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
}


def describe(config: Config) -> Description:
    """Our options for this config. An absent key has the default of transformers' `GPT2Config`."""
    config.one_of("scale_attn_by_inverse_layer_idx", False)
    config.one_of("add_cross_attention", False)

    def size(key: str, alias: str, default: int) -> int:
        """As in transformers, the name that other families use wins over GPT-2's own."""
        return config.get(alias, int, config.get(key, int, default))

    context = size("n_positions", "max_position_embeddings", 1024)
    return Description(
        options={
            "width": size("n_embd", "hidden_size", 768),
            "layers": size("n_layer", "num_hidden_layers", 12),
            "heads": size("n_head", "num_attention_heads", 12),
            "ffn_width": config.get("n_inner", int, 0),
            "layer_norm_eps": config.get("layer_norm_epsilon", float, 1e-5),
            "positions": "learnt",
            "max_positions": context,
            "activation": _ACTIVATIONS[config.one_of("activation_function", *_ACTIVATIONS)],
            "scale_embeddings": False,
        },
        scaling="sqrt_d" if config.get("scale_attn_weights", bool, True) else "none",
        vocab_size=config.get("vocab_size", int, 50257),
        context=context,
        tied=config.get("tie_word_embeddings", bool, True),
    )


def layer(tensors: Tensors, a: Architecture, index: int) -> dict[str, Any]:
    """The parameters of one `Block`."""

    def linear(name: str, outputs: int, inputs: int) -> dict[str, np.ndarray]:
        # GPT-2 stores a matrix as [inputs, outputs], and we the other way round.
        weight = tensors.read(f"h.{index}.{name}.weight", inputs, outputs).T
        return {"weight": weight, "bias": tensors.read(f"h.{index}.{name}.bias", outputs)}

    joined = linear("attn.c_attn", 3 * a.width, a.width)  # Queries, keys and values, in this order.
    return {
        "attention_residual": {"norm": _norm(tensors, f"h.{index}.ln_1", a.width)},
        "attention": {
            "query": {name: array[: a.width] for name, array in joined.items()},
            "key_value": {name: array[a.width :] for name, array in joined.items()},
            "output": linear("attn.c_proj", a.width, a.width),
        },
        "feed_forward_residual": {"norm": _norm(tensors, f"h.{index}.ln_2", a.width)},
        "feed_forward": {
            "hidden": linear("mlp.c_fc", a.ffn_width, a.width),
            "output": linear("mlp.c_proj", a.width, a.ffn_width),
        },
    }


def outside_layers(tensors: Tensors, a: Architecture) -> dict[str, Any]:
    """The other parameters of the `Transformer`."""
    return {
        "positions": {"table": tensors.read("wpe.weight", a.max_positions, a.width)},
        "final_norm": _norm(tensors, "ln_f", a.width),
    }


def _norm(tensors: Tensors, name: str, width: int) -> dict[str, np.ndarray]:
    return {
        "scale": tensors.read(f"{name}.weight", width),
        "bias": tensors.read(f"{name}.bias", width),
    }

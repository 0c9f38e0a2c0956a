"""Llama (Touvron et al., 2023) and its relatives SmolLM2, Qwen2 and Qwen3, on our transformer.

All have RMSNorm, rotary positions, SwiGLU and grouped queries. Qwen2 adds biases to the queries,
keys and values, and Qwen3 norms the queries and keys instead.
"""

import math
from typing import Any

import numpy as np

from softmax_lab.errors import require
from softmax_lab.models.architecture import Architecture
from softmax_lab.models.pretrained.description import Config, Description
from softmax_lab.models.pretrained.tensors import Tensors
from softmax_lab.variants import Call

INPUT_TABLE = "embed_tokens.weight"


def describe(config: Config) -> Description:
    """Our options for this config. An absent key has the default of transformers' own class."""
    family = config.get("model_type", str)
    config.one_of("hidden_act", "silu", "swish")
    width, heads = config.get("hidden_size", int), config.get("num_attention_heads", int)
    require(heads >= 1, f"num_attention_heads must be at least 1, not {heads}.")
    head_dim = config.get("head_dim", int, 128 if family == "qwen3" else width // heads)
    context = config.get("max_position_embeddings", int, 2048 if family == "llama" else 32768)
    positions, scaling = _rotary(config, head_dim, context)
    has_biases = config.get("attention_bias", bool, False) | config.get("mlp_bias", bool, False)
    return Description(
        options={
            "width": width,
            "layers": config.get("num_hidden_layers", int),
            "heads": heads,
            "head_dim": head_dim,
            "kv_heads": config.get("num_key_value_heads", int, heads),
            "ffn_width": config.get("intermediate_size", int),
            "layer_norm_eps": config.get("rms_norm_eps", float, 1e-6),
            "positions": positions,
            "norm_type": "rms",
            "activation": "swiglu",
            "biases": "qkv" if family == "qwen2" else "all" if has_biases else "none",
            "qk_norm": family == "qwen3",
            "window": 0 if family == "llama" else _window(config),
            "scale_embeddings": False,
        },
        scaling=scaling,
        vocab_size=config.get("vocab_size", int),
        context=context,
        tied=config.get("tie_word_embeddings", bool, False),
    )


def _rotary(config: Config, head_dim: int, context: int) -> tuple[str, str]:
    """The call strings of the positions, and of the scaling that goes with them.

    Up to version 4, transformers wrote `rope_theta` and `rope_scaling`. It now writes both as
    `rope_parameters`.
    """
    given = config.get("rope_parameters", dict, {})
    given = config.get("rope_scaling", dict, None) or given
    require(
        not any(isinstance(value, dict) for value in given.values()),
        "rope_parameters that differ from layer to layer are not implemented.",
    )
    outer = {key: config.get(key, float, None) for key in ("rope_theta", "partial_rotary_factor")}
    rope = Config(outer | {"rope_type": given.get("type")} | given)
    rope.one_of("partial_rotary_factor", 1.0)
    kind = rope.one_of("rope_type", "default", "linear", "llama3", "yarn")
    trained = rope.get("original_max_position_embeddings", int, context)
    trained = config.get("original_max_position_embeddings", int, trained)
    stretch, scaling = Call("none"), Call("sqrt_d")
    if kind == "linear":
        stretch = Call(kind, {"factor": rope.get("factor", float)})
    elif kind == "llama3":
        band = {
            "slow": rope.get("low_freq_factor", float),
            "fast": rope.get("high_freq_factor", float),
        }
        stretch = Call(kind, {"factor": rope.get("factor", float), "train_length": trained, **band})
    elif kind == "yarn":
        rope.one_of("truncate", True)
        rope.one_of("mscale_all_dim", 0)
        factor = rope.get("factor", float)
        band = {"slow": rope.get("beta_slow", float, 1), "fast": rope.get("beta_fast", float, 32)}
        stretch = Call(kind, {"factor": factor, "train_length": trained, **band})
        scaling = Call("yarn", {"factor": factor})
        if (gain := rope.get("attention_factor", float, None)) is not None:
            # It multiplies both the queries and the keys.
            scaling = Call("fixed", {"scale": gain**2 / math.sqrt(head_dim)})
    base = rope.get("rope_theta", float, 10_000.0)
    return str(Call("rotary", {"base": base, "stretch": str(stretch)})), str(scaling)


def _window(config: Config) -> int:
    """The window of Qwen's layers, or 0 if they see all keys."""
    first, layers = config.get("max_window_layers", int, 28), config.get("num_hidden_layers", int)
    kinds = config.get("layer_types", list, [])
    unset = 0 if "sliding_window" in config.values else 4096  # Here null is not the default.
    window = config.get("sliding_window", int, unset)
    if not config.get("use_sliding_window", bool, False):
        return 0
    slides = {kind == "sliding_attention" for kind in kinds} or {first <= 0, first < layers}
    require(len(slides) == 1, "A sliding_window in only some of the layers is not implemented.")
    return window if slides == {True} else 0


def layer(tensors: Tensors, a: Architecture, index: int) -> dict[str, Any]:
    """The parameters of one `Block`."""

    def linear(name: str, outputs: int, inputs: int, *, has_bias: bool) -> dict[str, np.ndarray]:
        name = f"layers.{index}.{name}"
        params = {"weight": tensors.read(f"{name}.weight", outputs, inputs)}
        # A config may ask for biases in attention alone, or in the feed-forward networks alone.
        if a.biases == "all" and f"{name}.bias" not in tensors:
            return params | {"bias": np.zeros(outputs, np.float32)}
        return params | {"bias": tensors.read(f"{name}.bias", outputs)} if has_bias else params

    def norm(name: str, size: int) -> dict[str, np.ndarray]:
        return {"scale": tensors.read(f"layers.{index}.{name}.weight", size)}

    queries, keys = a.heads * a.head_dim, a.kv_heads * a.head_dim
    in_qkv, elsewhere = a.biases != "none", a.biases == "all"
    key = linear("self_attn.k_proj", keys, a.width, has_bias=in_qkv)
    value = linear("self_attn.v_proj", keys, a.width, has_bias=in_qkv)
    attention = {
        "query": linear("self_attn.q_proj", queries, a.width, has_bias=in_qkv),
        "key_value": {name: np.concatenate([key[name], value[name]]) for name in key},
        "output": linear("self_attn.o_proj", a.width, queries, has_bias=elsewhere),
    }
    if a.qk_norm:
        attention["query_norm"] = norm("self_attn.q_norm", a.head_dim)
        attention["key_norm"] = norm("self_attn.k_norm", a.head_dim)
    return {
        "attention_residual": {"norm": norm("input_layernorm", a.width)},
        "attention": attention,
        "feed_forward_residual": {"norm": norm("post_attention_layernorm", a.width)},
        "feed_forward": {
            "gate": linear("mlp.gate_proj", a.ffn_width, a.width, has_bias=elsewhere),
            "hidden": linear("mlp.up_proj", a.ffn_width, a.width, has_bias=elsewhere),
            "output": linear("mlp.down_proj", a.width, a.ffn_width, has_bias=elsewhere),
        },
    }


def outside_layers(tensors: Tensors, a: Architecture) -> dict[str, Any]:
    """The other parameters of the `Transformer`."""
    return {"final_norm": {"scale": tensors.read("norm.weight", a.width)}}

"""Llama (Touvron et al., 2023) and its relatives, on our transformer.

All have RMSNorm, rotary positions, a gated feed-forward network and grouped queries. Mistral adds a
sliding window, Qwen2 biases on the queries, keys and values, and Qwen3 a norm of the queries and
keys. Gemma 2 and 3 alternate windowed and global layers, and norm each sublayer's output too.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from softmax_lab.errors import require
from softmax_lab.models.architecture import Architecture
from softmax_lab.models.pretrained.description import Config, Description, Link
from softmax_lab.variants import Call

PREFIX, INPUT_TABLE = "model.", "embed_tokens.weight"
_GEMMA = {"head_dim": 256, "num_key_value_heads": 4, "tie_word_embeddings": True}
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8},
    "qwen2": {"max_position_embeddings": 32768},
    "qwen3": {"max_position_embeddings": 32768, "head_dim": 128},
    "gemma2": {"max_position_embeddings": 8192, **_GEMMA},
    "gemma3_text": {"max_position_embeddings": 131072, **_GEMMA},
}
"""By `model_type`, the values that transformers gives to absent keys, where the families differ."""
_LINEAR = {
    "attention/query": ["self_attn.q_proj"],
    "attention/key_value": ["self_attn.k_proj", "self_attn.v_proj"],
    "attention/output": ["self_attn.o_proj"],
    "feed_forward/gate": ["mlp.gate_proj"],
    "feed_forward/hidden": ["mlp.up_proj"],
    "feed_forward/output": ["mlp.down_proj"],
}
_NORMS = {
    "attention_residual/norm": "input_layernorm",
    "feed_forward_residual/norm": "post_attention_layernorm",
}
_SANDWICH_NORMS = {
    "attention_residual/norm": "input_layernorm",
    "attention_residual/output_norm": "post_attention_layernorm",
    "feed_forward_residual/norm": "pre_feedforward_layernorm",
    "feed_forward_residual/output_norm": "post_feedforward_layernorm",
}
_QK_NORMS = {"attention/query_norm": "self_attn.q_norm", "attention/key_norm": "self_attn.k_norm"}


def describe(config: Config) -> Description:
    """Our options for this config."""
    family = config.get("model_type", str)
    config = dataclasses.replace(config, values={**DEFAULTS[family], **config.values})
    width, heads = config.get("hidden_size", int), config.get("num_attention_heads", int)
    require(heads >= 1, f"num_attention_heads must be at least 1, not {heads}.")
    head_dim = config.get("head_dim", int, width // heads)
    context = config.get("max_position_embeddings", int)
    has_biases = config.get("attention_bias", bool, False) | config.get("mlp_bias", bool, False)
    options = {
        "width": width,
        "layers": config.get("num_hidden_layers", int),
        "heads": heads,
        "head_dim": head_dim,
        "kv_heads": config.get("num_key_value_heads", int, heads),
        "ffn_width": config.get("intermediate_size", int),
        "layer_norm_eps": config.get("rms_norm_eps", float, 1e-6),
        "norm_type": "rms",
        "biases": "qkv" if family == "qwen2" else "all" if has_biases else "none",
        "qk_norm": family in ("qwen3", "gemma3_text"),
        **_windows(config, family),
    }
    sizes = {
        "vocab_size": config.get("vocab_size", int),
        "context": context,
        "tied": config.get("tie_word_embeddings", bool, False),
    }
    if family.startswith("gemma"):
        return _gemma(config, options, sizes)
    config.one_of("hidden_act", "silu", "swish")
    positions, scaling = _rotary(config, config.get("rope_parameters", dict, {}), head_dim)
    options |= {"positions": positions, "activation": "swiglu", "scale_embeddings": False}
    return Description(options=options, scaling=scaling, **sizes)


def _gemma(config: Config, options: dict[str, Any], sizes: dict[str, Any]) -> Description:
    config.one_of("hidden_activation", "gelu_pytorch_tanh")
    config.get("hidden_act", str, None)  # transformers reads only the key above.
    given, is_second = config.get("rope_parameters", dict, {}), not options["qk_norm"]
    rotary = [_rotary(config, given, options["head_dim"])] if is_second else _two_bases(config)
    require(all(own == "sqrt_d" for _, own in rotary), "Gemma with YaRN is not implemented.")
    options |= {"positions": rotary[0][0], "norm": "sandwich", "activation": "geglu"}
    if not is_second and options.get("global_layers"):
        options["global_positions"] = rotary[1][0]
    scale = config.get("query_pre_attn_scalar", float, 256.0) ** -0.5
    # transformers does not apply this cap in Gemma 3, whose published configs have none.
    cap = config.nullable("attn_logit_softcapping", float, 50.0)
    return Description(
        options=options,
        scaling=str(Call("fixed", {"scale": scale})),
        normalizer=str(Call("soft_cap", {"cap": cap})) if cap and is_second else "softmax",
        soft_cap=config.nullable("final_logit_softcapping", float, 30.0 if is_second else None),
        **sizes,
    )


def _two_bases(config: Config) -> list[tuple[str, str]]:
    """`_rotary` of Gemma 3's windowed layers, and of its global ones."""
    given, head_dim = config.get("rope_parameters", dict, {}), config.get("head_dim", int)
    local = {"rope_theta": config.get("rope_local_base_freq", float, 1e4)}
    far = {"rope_theta": config.get("rope_theta", float, 1e6)} | given.get("full_attention", {})
    alone = Config({"max_position_embeddings": config.get("max_position_embeddings", int)})
    return [
        _rotary(alone, local | given.get("sliding_attention", {}), head_dim),
        _rotary(alone, far | config.get("rope_scaling", dict, {}), head_dim),
    ]


def _rotary(config: Config, given: dict[str, Any], head_dim: int) -> tuple[str, str]:
    """The call strings of the positions, and of the scaling that goes with them.

    Up to version 4, transformers wrote `rope_theta` and `rope_scaling`. It now writes both as
    `rope_parameters`.
    """
    context = config.get("max_position_embeddings", int)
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


def _windows(config: Config, family: str) -> dict[str, Any]:
    """The options `window` and `global_layers`."""
    if family == "llama":
        return {"window": 0}
    window = config.nullable("sliding_window", int, 4096) or 0
    if family == "mistral":
        return {"window": window}
    layers = range(config.get("num_hidden_layers", int))
    if family.startswith("qwen"):
        window *= config.get("use_sliding_window", bool, False)
        slides = [index >= config.get("max_window_layers", int, 28) for index in layers]
    else:
        period = 2 if family == "gemma2" else config.get("sliding_window_pattern", int, 6)
        slides = [(index + 1) % period > 0 for index in layers]
    kinds = config.get("layer_types", list, [])
    require(
        set(kinds) <= {"sliding_attention", "full_attention"} and len(kinds) in (0, len(layers)),
        "layer_types must give each layer as sliding_attention or full_attention.",
    )
    slides = [kind == "sliding_attention" for kind in kinds] or slides
    if not (window and any(slides)) and family.startswith("qwen"):
        return {"window": 0}
    return {"window": window, "global_layers": tuple(i for i in layers if not slides[i])}


def links(a: Architecture, family: str) -> Iterator[Link]:
    """Where a checkpoint keeps each parameter of the transformer."""
    offset = float(family.startswith("gemma"))
    norms = (_SANDWICH_NORMS if a.norm == "sandwich" else _NORMS) | (_QK_NORMS if a.qk_norm else {})
    yield Link(["final_norm/scale"], ["norm.weight"], offset=offset)
    for index in range(a.layers):
        ours, theirs = f"layer_{index}", f"layers.{index}"
        for path, name in norms.items():
            yield Link([f"{ours}/{path}/scale"], [f"{theirs}.{name}.weight"], offset=offset)
        for number, (path, names) in enumerate(_LINEAR.items()):
            yield Link([f"{ours}/{path}/weight"], [f"{theirs}.{name}.weight" for name in names])
            if a.biases == "all" or (a.biases == "qkv" and number < 2):
                # A config may ask for biases in attention alone, or outside it alone.
                biases = [f"{theirs}.{name}.bias" for name in names]
                yield Link([f"{ours}/{path}/bias"], biases, optional=a.biases == "all")

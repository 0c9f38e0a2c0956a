"""GPT-2 (Radford et al., 2019) as a case of our transformer."""

from collections.abc import Iterator

from softmax_lab.models.architecture import Architecture
from softmax_lab.models.pretrained.description import Config, Description, Link

PREFIX, INPUT_TABLE = "transformer.", "wte.weight"
_ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
}
_LINEAR = {
    "attn.c_attn": ["attention/query", "attention/key_value"],
    "attn.c_proj": ["attention/output"],
    "mlp.c_fc": ["feed_forward/hidden"],
    "mlp.c_proj": ["feed_forward/output"],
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


def links(a: Architecture, family: str) -> Iterator[Link]:
    """Where a checkpoint keeps each parameter of the transformer."""
    yield Link(["positions/table"], ["wpe.weight"])
    norms = {"final_norm": "ln_f"}
    for index in range(a.layers):
        ours, theirs = f"layer_{index}", f"h.{index}"
        norms[f"{ours}/attention_residual/norm"] = f"{theirs}.ln_1"
        norms[f"{ours}/feed_forward_residual/norm"] = f"{theirs}.ln_2"
        for name, parts in _LINEAR.items():
            for kind in ("weight", "bias"):
                paths = [f"{ours}/{part}/{kind}" for part in parts]
                yield Link(paths, [f"{theirs}.{name}.{kind}"], transposed=True)
    for path, name in norms.items():
        yield Link([f"{path}/scale"], [f"{name}.weight"])
        yield Link([f"{path}/bias"], [f"{name}.bias"])

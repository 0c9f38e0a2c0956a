"""Tiny public models in the files that transformers writes, and a float64 twin that reads those.

The twin follows each family's own names and layout, and shares no code with the package.
"""

import json

import numpy as np
from safetensors.numpy import save_file

from softmax_lab.data.tokenizers.byte_pairs import plain_bytes

VOCAB, WIDTH, HEADS, INNER, LAYERS, CONTEXT = 264, 16, 4, 24, 2, 32
END = plain_bytes().end
_LLAMA = {
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": 2,
    "intermediate_size": INNER,
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 1e-3,
    "rope_theta": 50.0,
}
_GEMMA = _LLAMA | {"head_dim": 8, "sliding_window": 5, "query_pre_attn_scalar": 3}
CONFIGS = {
    "gpt2": {"n_embd": WIDTH, "n_layer": LAYERS, "n_head": HEADS, "n_positions": CONTEXT},
    "llama": _LLAMA,
    "qwen2": _LLAMA | {"tie_word_embeddings": True},
    "qwen3": _LLAMA | {"head_dim": 8},
    "mistral": _LLAMA | {"sliding_window": 5},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA | {"sliding_window_pattern": 2, "rope_local_base_freq": 10.0},
}


def shapes(family):
    """Each tensor's shape, by its name in the checkpoint."""
    if family == "gpt2":
        linear = {"attn.c_attn": (WIDTH, 3 * WIDTH), "attn.c_proj": (WIDTH, WIDTH)}
        linear |= {"mlp.c_fc": (WIDTH, 4 * WIDTH), "mlp.c_proj": (4 * WIDTH, WIDTH)}
        layer = linear | {"ln_1": (WIDTH,), "ln_2": (WIDTH,)}
        weights = {f"h.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
        weights["ln_f"] = (WIDTH,)
        named = {f"{name}.bias": shape[-1:] for name, shape in weights.items()}
        weights |= {"wte": (VOCAB, WIDTH), "wpe": (CONTEXT, WIDTH)}
        named |= {f"{name}.weight": shape for name, shape in weights.items()}
        return {f"transformer.{name}": shape for name, shape in named.items()}
    dim = CONFIGS[family].get("head_dim", WIDTH // HEADS)
    rows = {"q": HEADS * dim, "k": 2 * dim, "v": 2 * dim}
    layer = {f"self_attn.{part}_proj.weight": (size, WIDTH) for part, size in rows.items()}
    layer["self_attn.o_proj.weight"] = WIDTH, HEADS * dim
    layer |= {f"mlp.{part}_proj.weight": (INNER, WIDTH) for part in ("gate", "up")}
    layer["mlp.down_proj.weight"] = WIDTH, INNER
    layer |= {f"{part}_layernorm.weight": (WIDTH,) for part in ("input", "post_attention")}
    if family == "qwen2":
        layer |= {f"self_attn.{part}_proj.bias": (size,) for part, size in rows.items()}
    if family.startswith("gemma"):
        layer |= {f"{part}_feedforward_layernorm.weight": (WIDTH,) for part in ("pre", "post")}
    if family in ("qwen3", "gemma3_text"):
        layer |= {f"self_attn.{part}_norm.weight": (dim,) for part in "qk"}
    named = {f"model.layers.{i}.{name}": s for i in range(LAYERS) for name, s in layer.items()}
    named |= {"model.embed_tokens.weight": (VOCAB, WIDTH), "model.norm.weight": (WIDTH,)}
    is_tied = family in ("qwen2", "gemma2", "gemma3_text")
    return named if is_tied else named | {"lm_head.weight": (VOCAB, WIDTH)}


def write(folder, family, *, shards=1, dtype=np.float32, **config):
    """Writes a model with random weights, and returns those in float64."""
    rng = np.random.default_rng(0)
    tensors = {
        name: (0.4 * rng.standard_normal(shape) + (len(shape) == 1) * 0.5).astype(dtype)
        for name, shape in shapes(family).items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    common = {"model_type": family, "vocab_size": VOCAB, "eos_token_id": END}
    (folder / "config.json").write_text(json.dumps(common | CONFIGS[family] | config))
    (folder / "tokenizer.json").write_text(json.dumps(plain_bytes().document))
    files = [f"model-{i}.safetensors" for i in range(shards)] if shards > 1 else []
    places = {name: files[i % shards] for i, name in enumerate(tensors) if files}
    for file in files:
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    if files:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    else:
        save_file(tensors, folder / "model.safetensors")
    return {name: tensor.astype(np.float64) for name, tensor in tensors.items()}


def logits(family, tensors, ids, gain=lambda keys: 1):
    """`[length, VOCAB]` for one sequence. `gain(keys seen)` multiplies attention's scores."""
    w = {name.removeprefix("transformer.").removeprefix("model."): t for name, t in tensors.items()}
    ids = np.asarray(ids)
    return _gpt2(w, ids, gain) if family == "gpt2" else _llama(w, ids, gain, family)


def _capped(x, cap):
    return cap * np.tanh(x / cap) if cap else x


def _gelu(y):
    return y * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))) / 2


def _attend(q, k, v, gain, window=CONTEXT**2, cap=None):
    """q is `[length, heads, dim]`. Neighbouring heads share one of the keys' and the values'."""
    k, v = (np.repeat(x, HEADS // x.shape[1], axis=1) for x in (k, v))
    scores = np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1])
    scores = _capped(scores * gain(np.arange(1, len(q) + 1)[:, None]), cap)
    weights = np.triu(np.tril(np.exp(scores - scores.max(-1, keepdims=True))), 1 - window)
    weights /= weights.sum(-1, keepdims=True)
    return np.einsum("hqk,khd->qhd", weights, v).reshape(len(q), -1)


def _gpt2(w, ids, gain):
    def linear(name, x):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][ids] + w["wpe.weight"][: len(ids)]
    for h in (f"h.{i}" for i in range(LAYERS)):
        qkv = linear(f"{h}.attn.c_attn", norm(f"{h}.ln_1", x)).reshape(len(ids), 3, HEADS, -1)
        x = x + linear(f"{h}.attn.c_proj", _attend(*qkv.swapaxes(0, 1), gain))
        y = linear(f"{h}.mlp.c_fc", norm(f"{h}.ln_2", x))
        x = x + linear(f"{h}.mlp.c_proj", _gelu(y))
    return norm("ln_f", x) @ w["wte.weight"].T


def _llama(w, ids, gain, family):
    config, is_gemma = CONFIGS[family], family.startswith("gemma")

    def linear(name, x):
        return x @ w[f"{name}_proj.weight"].T + w.get(f"{name}_proj.bias", 0)

    def norm(name, x):
        return (
            x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-3) * (w[f"{name}.weight"] + is_gemma)
        )

    def placed(name, x, base):
        x = norm(f"{name}_norm", x) if f"{name}_norm.weight" in w else x
        half = x.shape[-1] // 2
        angles = np.arange(len(x))[:, None, None] * base ** (-np.arange(half) / half)
        turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], -1)

    x = w["embed_tokens.weight"][ids] * (np.sqrt(WIDTH) if is_gemma else 1)
    for index in range(LAYERS):
        layer, is_global = f"layers.{index}", is_gemma and index == 1
        window = len(x) if is_global else config.get("sliding_window", len(x))
        base = 50.0 if is_global else config.get("rope_local_base_freq", 50.0)
        y, own = norm(f"{layer}.input_layernorm", x), f"{layer}.self_attn"
        q = placed(f"{own}.q", linear(f"{own}.q", y).reshape(len(x), HEADS, -1), base)
        k = placed(f"{own}.k", linear(f"{own}.k", y).reshape(len(x), 2, -1), base)
        v = linear(f"{own}.v", y).reshape(len(x), 2, -1)
        q = q * np.sqrt(q.shape[-1] / config.get("query_pre_attn_scalar", q.shape[-1]))
        y = linear(f"{own}.o", _attend(q, k, v, gain, window, config.get("attn_logit_softcapping")))
        x = x + (norm(f"{layer}.post_attention_layernorm", y) if is_gemma else y)
        y = norm(f"{layer}.{'pre_feedforward' if is_gemma else 'post_attention'}_layernorm", x)
        gate = linear(f"{layer}.mlp.gate", y)
        gate = _gelu(gate) if is_gemma else gate / (1 + np.exp(-gate))
        y = linear(f"{layer}.mlp.down", gate * linear(f"{layer}.mlp.up", y))
        x = x + (norm(f"{layer}.post_feedforward_layernorm", y) if is_gemma else y)
    products = norm("norm", x) @ w.get("lm_head.weight", w["embed_tokens.weight"]).T
    return _capped(products, config.get("final_logit_softcapping"))

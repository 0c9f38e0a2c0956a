"""Our logits match transformers' to 1e-3 for each family, as loaded and again as exported.

python -m experiments.checks.pretrained_logits
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import softmax_lab
from experiments import public_models
from experiments.sizes import size
from softmax_lab.data.tokenizers.byte_pairs import plain_bytes

TOLERANCE = 1e-3
COMMON = {"vocab_size": 300, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.2}
GPT2 = COMMON | {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}
LLAMA = COMMON | {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
GEMMA = LLAMA | {"head_dim": 16, "sliding_window": 7, "query_pre_attn_scalar": 12}
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 16}
BAND = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
RANDOM: dict[str, tuple[str, dict[str, Any]]] = {
    "GPT-2": ("gpt2", GPT2),
    "GPT-2, untied and unscaled": (
        "gpt2",
        GPT2 | {"tie_word_embeddings": False, "scale_attn_weights": False},
    ),
    "Llama": ("llama", LLAMA),
    "Llama with biases, linear": (
        "llama",
        LLAMA | {"attention_bias": True, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    ),
    "Llama 3.1": ("llama", LLAMA | {"rope_scaling": {"rope_type": "llama3"} | STRETCH | BAND}),
    "Qwen2, tied, with a window": (
        "qwen2",
        LLAMA
        | {"tie_word_embeddings": True, "use_sliding_window": True}
        | {"sliding_window": 7, "max_window_layers": 0},
    ),
    "Qwen3": ("qwen3", LLAMA | {"head_dim": 16}),
    "Qwen3 with YaRN": (
        "qwen3",
        LLAMA | {"head_dim": 16, "rope_scaling": {"rope_type": "yarn"} | STRETCH},
    ),
    "Qwen2, half with a window": (
        "qwen2",
        LLAMA | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    ),
    "Mistral": ("mistral", LLAMA | {"sliding_window": 7}),
    "Gemma 2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "Gemma 3": (
        "gemma3_text",
        GEMMA
        | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
}


def write_random(folder: str, family: str, options: dict[str, Any]) -> None:
    """Saves a model in several shards. Its gains and biases are random too, so that they count."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size="50KB")
    Path(folder, "tokenizer.json").write_text(json.dumps(plain_bytes().document))


def differences(source: str, length: int) -> list[float]:
    """The largest difference of any logit on two rows of real text, before and after an export."""
    model = softmax_lab.load_model(source)
    ids = model.encode(public_models.sotu("test")[:5000])[: 2 * length].reshape(2, length)
    ours = np.asarray(model.hidden(ids)) @ np.asarray(model.head_params["embedding"]).T
    if cap := model.head.soft_cap:
        ours = cap * np.tanh(ours / cap)
    found = []
    with tempfile.TemporaryDirectory() as exported, torch.inference_mode():
        model.save_pretrained(exported)
        for folder in (source, exported):
            peer: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
            found.append(float(np.abs(ours - peer(torch.tensor(ids).long()).logits.numpy()).max()))
    return found


def main() -> int:
    transformers.logging.disable_progress_bar()
    found = {}
    for name, (family, options) in RANDOM.items():
        with tempfile.TemporaryDirectory() as folder:
            write_random(folder, family, options)
            found[name] = differences(folder, 48)
    for name in size([public_models.DISTILGPT2, public_models.SMOLLM2], toy=[]):
        found[name] = differences(name, 128)
    for name, value in found.items():
        print(f"{name:32}{value[0]:.1e}  exported {value[1]:.1e}")
    return int(not all(max(value) <= TOLERANCE for value in found.values()))


if __name__ == "__main__":
    sys.exit(main())

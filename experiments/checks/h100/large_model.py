"""The step of a model of Llama 3 8B's shape, with its weights sharded over eight cards."""

import sys

from experiments import recording
from experiments.checks.h100 import cards
from experiments.checks.h100.steps import compiled
from softmax_lab.tasks.config import read_settings
from softmax_lab.training.plan import lower_step

CARD_MB = 80_000
CONFIG = {
    "task": "language_model",
    "model": "transformer(width=4096, layers=32, heads=32, kv_heads=8, ffn_width=14336, "
    "norm_type=rms, activation=swiglu, biases=none, scale_embeddings=False)",
    "head": "full",
    "data": {"source": "zipf(vocab_size=128256)"},
    **{"batch_size": 8, "context": 4096, "dtype": "bfloat16", "remat": True},
    **{"optimizer": "adam", "clip_norm": 1.0, "weight_shards": 8},
}


def main() -> None:
    step = lower_step(read_settings(CONFIG), cards.cards())
    program = compiled(step)
    state = program.arguments_mb
    total = state + program.temporary_mb
    kernel = "cuDNN" if "__cudnn$fmha" in program.text else "XLA"
    sizes = (f"{mb / 1000:.1f}" for mb in (state, program.temporary_mb, total, program.traffic_mb))
    header = ["Attention", "State, GB a card", "Temporary", "In all", "GB received a card"]
    recording.publish_table("h100_large_model", header, [[kernel, *sizes]])
    if total > CARD_MB:
        sys.exit("The step does not fit a card.")

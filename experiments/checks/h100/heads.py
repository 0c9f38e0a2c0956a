"""Every head's loss and gradients on one H100: its modelled time beside optax's, and its memory."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from experiments import recording
from experiments.checks.h100 import cards, time_model
from experiments.checks.h100.program import Program
from experiments.sizes import size
from experiments.speed import peers_jax
from softmax_lab import heads

TOKENS, WORDS, DIM = 8192, 200_000, 1024
MOST_MB = 2500
LEAST_SPEED = {"full": 1 / 1.05, "differentiated": 2, "class_based": 4, "adaptive": 10}
"""Modelled, over that of optax's full softmax."""
CHOOSING = ("full", "adaptive", "differentiated", "self_normalized", "infrequent_normalization")
"""These may synchronise with the host, to skip the tokens that a softmax lacks. No other may."""
NARROW = ("adaptive", "class_based", "tree", "sampled")
"""These are compiled with bfloat16 parameters too, whose gradients they sum in float32."""


def loss_and_grads(head: heads.Head, params: Any, hidden: Any, targets: Any, key: Any) -> Any:
    return jax.value_and_grad(head.loss, (0, 1))(params, hidden, targets, None, key)


def program(name: str, dtype: str) -> Program:
    """The head with its defaults and Zipf counts, on bfloat16 hidden states."""
    words = [f"w{rank}" for rank in range(WORDS)] if name in ("cnn", "char_lstm") else None
    head = heads.make(name, counts=1 / np.arange(1, WORDS + 1), dim=DIM, words=words)
    key = jax.random.key(0)
    params = jax.tree.map(lambda x: cards.array(x.shape, dtype), jax.eval_shape(head.init, key))
    batch = cards.array((TOKENS, DIM), jnp.bfloat16), cards.array((TOKENS,), jnp.int32)
    head, key = cards.on_one_card((head, key))
    return cards.with_cublas(loss_and_grads, head, params, *batch, key)


def with_optax() -> Program:
    """The full softmax of float32 parameters, multiplied in bfloat16."""

    def loss(hidden: Any, table: Any, *rest: Any) -> Any:
        return peers_jax.plain(hidden, table.astype(hidden.dtype), *rest)

    hidden, table = cards.array((TOKENS, DIM), jnp.bfloat16), cards.array((WORDS, DIM), "float32")
    rest = cards.array((TOKENS,), jnp.int32), cards.array((WORDS,), "float32")
    return cards.with_cublas(jax.value_and_grad(loss, (0, 1, 3)), hidden, table, *rest)


def main() -> None:
    cases = [(name, "float32") for name in size(heads.names(), toy=["full", "tree"])]
    cases += [(name, "bfloat16") for name in size(NARROW, toy=())]
    peer = with_optax()
    peer_ms = time_model.milliseconds(peer)
    rows = [
        ["optax on the logits", "float32", f"{peer_ms:.1f}", "", f"{peer.temporary_mb:,.0f}", 0]
    ]
    broken = []
    for name, dtype in cases:
        own = program(name, dtype)
        # Tails of their expected sizes take the least of adaptive's capacities.
        ms = time_model.milliseconds(own, branch=0 if name == "adaptive" else -1)
        speed, memory = peer_ms / ms, own.temporary_mb
        rows.append([f"`{name}`", dtype, f"{ms:.1f}", f"{speed:.1f}×", f"{memory:,.0f}", own.waits])
        if (
            (own.waits and name not in CHOOSING)
            or memory > MOST_MB
            or speed < LEAST_SPEED.get(name, 0)
        ):
            broken.append(f"{name} in {dtype}")
    header = ["Head", "Parameters", "Modelled ms", "Speed over optax", "Temporary MB", "Syncs"]
    recording.publish_table("h100_heads", header, rows)
    if broken:
        sys.exit(f"Past a bound: {', '.join(broken)}.")

"""A learnt relative bias through `score_mod`, beside plain `attend` and PyTorch's FlexAttention.

    python -m experiments.speed.score_mod

Causal attention in float32, with 8 heads of 64. FlexAttention has no backward pass on a CPU.
"""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn.attention import flex_attention

from experiments import recording
from experiments.sizes import size
from softmax_lab import attention

LENGTH, HEADS, DIM, REACH, ROUNDS = size(8192, toy=640), 8, 64, 128, 5


def with_bias(q: Any, k: Any, v: Any, table: Any) -> Any:
    def relative(z: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        return z + table[h, jnp.clip(i - j, 0, REACH)]

    return attention.attend(q, k, v, causal=True, score_mod=relative)


def plain(q: Any, k: Any, v: Any, table: Any) -> Any:
    return attention.attend(q, k, v, causal=True)


def flex(q: Any, k: Any, v: Any, table: Any) -> Callable[[], Any]:
    def relative(z: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        return z + bias[h, torch.clamp(i - j, 0, REACH)]

    bias, arrays = (
        torch.tensor(table),
        [torch.tensor(x).transpose(1, 2).contiguous() for x in (q, k, v)],
    )
    mask = flex_attention.create_block_mask(lambda b, h, i, j: i >= j, 1, 1, LENGTH, LENGTH, "cpu")
    compiled: Any = torch.compile(flex_attention.flex_attention)
    return lambda: compiled(*arrays, score_mod=relative, block_mask=mask).transpose(1, 2).numpy()


def main() -> None:
    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, 1, LENGTH, HEADS, DIM), np.float32)
    arrays = q, k, v, rng.standard_normal((HEADS, REACH + 1), np.float32)
    functions = {
        "`attend` and its gradients": jax.grad(lambda *x: (plain(*x) ** 2).sum(), (0, 1, 2)),
        "The same with the bias": jax.grad(lambda *x: (with_bias(*x) ** 2).sum(), (0, 1, 2, 3)),
        "Forward only, with the bias": with_bias,
    }
    programs: dict[str, Any] = {
        name: jax.jit(f).lower(*arrays).compile() for name, f in functions.items()
    }
    works: dict[str, Any] = {
        name: lambda own=own: jax.block_until_ready(own(*arrays)) for name, own in programs.items()
    }
    works["FlexAttention, forward only"] = flex(*arrays)
    *_, ours, theirs = (work() for work in works.values())
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    times: dict[str, list[float]] = {name: [] for name in works}
    for name, work in [*works.items()] * ROUNDS:
        start = time.perf_counter()
        work()
        times[name].append(time.perf_counter() - start)
    memory = {name: own.memory_analysis().temp_size_in_bytes for name, own in programs.items()}
    rows = [
        [
            name,
            f"{1e3 * np.median(own):,.0f}",
            f"{memory[name] / 1e6:,.0f}" if name in memory else "",
        ]
        for name, own in times.items()
    ]
    recording.publish_table("score_mod", ["Work", "Milliseconds", "Temporary MB"], rows)


if __name__ == "__main__":
    main()

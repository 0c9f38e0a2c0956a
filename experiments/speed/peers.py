"""Times the heads in turns with plain JAX and PyTorch.

    pip install ".[peers]"
    python -m experiments.speed.peers   # needs 10 GB of memory

A section times its contenders in rounds, with a large matrix product among them as the ceiling. It
reports each one's median, and ratios as the median over rounds, since a machine's speed drifts.
Every batch has 2,048 tokens with Zipf targets and shuffled ids, in float32. Both libraries use a
GPU if they see one.
"""

import functools
import os
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import jax
import numpy as np

from experiments import recording
from experiments.sizes import size
from experiments.speed import peers_jax
from experiments.speed.racing import Contenders, Ratios, device, race
from softmax_lab import heads, optim
from softmax_lab.studies import head_timing
from softmax_lab.studies.head_timing import Work

TOKENS, DIM = size((2048, 256), toy=(128, 64))
CUTOFFS = (2000, 10000, 50000)


class Problem:
    """A vocabulary and a batch."""

    def __init__(self, words: int, dim: int = DIM, tokens: int = TOKENS) -> None:
        self.counts, self.dim = (
            np.random.default_rng(0).permutation(1 / np.arange(1, words + 1)),
            dim,
        )
        self.batch = head_timing.random_batch(self.counts, tokens, dim)

    def head(self, spec: str) -> heads.Head:
        return heads.make(spec, counts=self.counts, dim=self.dim)

    def gradients(self, spec: str) -> Work:
        return head_timing.gradients(self.head(spec), *self.batch)

    def step(self, spec: str) -> Work:
        return head_timing.step(self.head(spec), *self.batch, optim.lazy_adam(1e-3))


def torch_peers() -> Any:
    """The PyTorch contenders, imported only for the sections that have one."""
    from experiments.speed import peers_torch

    if (jax.default_backend() == "cpu") != (peers_torch.DEVICE == "cpu"):
        sys.exit("Only one of JAX and PyTorch sees an accelerator, so times would not compare.")
    return peers_torch


def gradients(loss: peers_jax.Loss, *arrays: Any) -> Work:
    """`loss(hidden, table, targets, bias)`, with the gradients of its floats."""
    inputs = jax.device_put(arrays)
    program = jax.jit(jax.value_and_grad(loss, (0, 1, 3))).lower(*inputs).compile()
    temporary = program.memory_analysis()
    assert temporary is not None
    return Work(
        lambda: float(jax.block_until_ready(program(*inputs))[0]),
        temporary.temp_size_in_bytes,
        0,
        0,
    )


def loss_options(words: int) -> tuple[Contenders, Ratios]:
    """`linear_cross_entropy` with a cap, z-loss and smoothing, and with most tokens masked."""
    problem, options = Problem(words), {"soft_cap": 30.0, "z_loss": 1e-4, "label_smoothing": 0.1}
    (hidden, targets), params = problem.batch, problem.head("full").init(jax.random.key(0))
    few = np.where(np.random.default_rng(0).random(len(targets)) < 0.25, targets, -100)

    def timed(loss: peers_jax.Loss, targets: Any = targets, **options: Any) -> Work:
        arrays = hidden, params["embedding"], targets, params["bias"]
        return gradients(functools.partial(loss, **options), *arrays)

    contenders: Contenders = {
        "full": timed(heads.linear_cross_entropy),
        "masked": timed(heads.linear_cross_entropy, few),
        "options": timed(heads.linear_cross_entropy, **options),
        "plain JAX": timed(peers_jax.plain, **options),
    }
    ratios = {"full / masked": ("full", "masked"), "plain JAX / options": ("plain JAX", "options")}
    return contenders, ratios


def exact(words: int) -> tuple[Contenders, Ratios]:
    """Loss and gradients of the exact softmax."""
    problem = Problem(words)
    head = problem.head("full")
    params, (hidden, targets) = head.init(jax.random.key(0)), problem.batch
    ours = head_timing.gradients(head, *problem.batch, params)
    peers = torch_peers().exact(params, *problem.batch)
    arrays = hidden, params["embedding"], targets, params["bias"]
    ratios = {"torch / full": ("torch*", "full"), "plain JAX / full": ("plain JAX", "full")}
    return {"full": ours, "plain JAX": gradients(peers_jax.plain, *arrays)} | peers, ratios


def adaptive(words: int) -> tuple[Contenders, Ratios]:
    """Loss and gradients, with the same cutoffs and weights."""
    problem = Problem(words)
    head = problem.head(f"adaptive(cutoffs={CUTOFFS})")
    params = head.init(jax.random.key(0))
    contenders = {
        "adaptive": head_timing.gradients(head, *problem.batch, params),
        "torch": torch_peers().adaptive(head, params, *problem.batch),
    }
    return contenders, {"torch / adaptive": ("torch", "adaptive")}


def against_full(words: int) -> tuple[Contenders, Ratios]:
    """Loss and dense gradients of the fast heads, with their default arguments."""
    problem, names = (
        Problem(words),
        ["adaptive", "class_based", "tree", "sampled", "differentiated"],
    )
    contenders: Contenders = {name: problem.gradients(name) for name in ["full", *names]}
    return contenders, {f"full / {name}": ("full", name) for name in names}


def sampled_steps(small: int, large: int) -> tuple[Contenders, Ratios]:
    """Whole steps with lazy Adam, or with PyTorch's SparseAdam."""
    contenders: Contenders = {}
    for name, words in [("small", small), ("large", large)]:
        problem = Problem(words)
        contenders[f"sampled, {name}"] = problem.step("sampled")
        contenders[f"torch, {name}"] = torch_peers().sampled_step(
            problem.head("sampled"), *problem.batch
        )
    return contenders, {
        "torch / sampled, small": ("torch, small", "sampled, small"),
        "torch / sampled, large": ("torch, large", "sampled, large"),
    }


SMALL, LARGE, HUGE = size((10**4, 10**5, 10**6), toy=(2000, 60_000, 4000))
SECTIONS: dict[str, tuple[int, Callable[[], tuple[Contenders, Ratios]]]] = {
    "exact_1e4": (9, lambda: exact(SMALL)),
    "exact_1e5": (3, lambda: exact(LARGE)),
    "options": (3, lambda: loss_options(LARGE)),
    "adaptive": (21, lambda: adaptive(LARGE)),
    "heads": (3, lambda: against_full(LARGE)),
    "steps": (21, lambda: sampled_steps(SMALL, HUGE)),
}
"""Each section's rounds, and its contenders."""
ROWS = [
    ("Exact loss, V = 10⁴", "optax", "exact_1e4", "plain JAX / full"),
    ("Exact loss, V = 10⁴", "PyTorch", "exact_1e4", "torch / full"),
    ("Exact loss", "optax", "exact_1e5", "plain JAX / full"),
    ("Exact loss", "PyTorch", "exact_1e5", "torch / full"),
    ("With a cap, z-loss and smoothing", "optax", "options", "plain JAX / options"),
    ("With three quarters masked", "Ours, unmasked", "options", "full / masked"),
    ("`adaptive`", "PyTorch", "adaptive", "torch / adaptive"),
    *(
        (f"`{head}`", "`full`", "heads", f"full / {head}")
        for head in ("differentiated", "class_based", "adaptive", "sampled", "tree")
    ),
    ("A `sampled` step, V = 10⁴", "PyTorch", "steps", "torch / sampled, small"),
    ("A `sampled` step, V = 10⁶", "PyTorch", "steps", "torch / sampled, large"),
]
"""The work, its peer, and the section and ratio that compare the two."""


def cells(found: dict[str, Any], ratio: str) -> list[str]:
    ours = ratio.partition(" / ")[2]
    speed_up = "{:.3g}× ({:.3g} to {:.3g})".format(*found["ratios"][ratio])
    cost = f"{found['milliseconds'][ours][0]:,.0f}", f"{found['temporary_mb'][ours]:,.0f}"
    return [*cost, speed_up]


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs some too.
    jax.config.update("jax_default_matmul_precision", "highest")  # PyTorch's default: no TF32.
    results = {
        name: race(*build(), size(rounds, toy=1)) for name, (rounds, build) in SECTIONS.items()
    }
    machine = {"device": device(), "jax": jax.__version__, "torch": version("torch")}
    recording.save_results("peers", results | machine)
    rows = [[work, peer, *cells(results[name], ratio)] for work, peer, name, ratio in ROWS]
    header = ["Work", "Against", "Our ms", "Our temporary MB", "Speed-up (range)"]
    recording.publish_table("peers", header, rows)


if __name__ == "__main__":
    main()

"""Times the heads in turns with plain JAX, PyTorch and tokamax.

    pip install ".[peers]"
    python -m experiments.speed.peers [SECTION ...]     # needs 20 GB of memory

A section times its contenders in rounds, with a large matrix product among them as the ceiling. It
reports each one's median, and ratios as the median over rounds, since a machine's speed drifts.
Every batch has 2,048 tokens with Zipf targets and shuffled ids, in float32. Both libraries use a
GPU if they see one.
"""

import argparse
import functools
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np

from experiments.sizes import TOY, size
from experiments.speed import peers_jax
from experiments.speed.racing import Contenders, Ratios, device, race
from softmax_lab import heads, optim
from softmax_lab.cli.process import keep_freed_memory
from softmax_lab.studies import head_timing
from softmax_lab.studies.head_timing import Work

# `recording` is not imported, since that would tune malloc.
RESULTS = (Path(TOY) if TOY else Path(__file__).parents[2]) / "experiments/results/peers.json"
TOKENS, DIM = size((2048, 256), toy=(128, 64))
CUTOFFS = {
    10**4: (2000, 6000),
    10**5: (2000, 10000, 50000),
    8 * 10**5: (4000, 40000, 200000),
}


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


def against_tokamax(words: int) -> tuple[Contenders, Ratios]:
    """Loss and gradients with no bias, which tokamax lacks. Each gets its own layout."""
    problem = Problem(words)
    (hidden, targets), params = problem.batch, problem.head("full").init(jax.random.key(0))
    losses = peers_jax.tokamax_losses(
        size([(512, 1024), (1024, 2048), (2048, 2048)], toy=[(128, 128)])
    )
    table = params["embedding"]
    contenders: Contenders = {
        "full": gradients(heads.linear_cross_entropy, hidden, table, targets, None),
        **{name: gradients(loss, hidden, table.T, targets, None) for name, loss in losses.items()},
    }
    return contenders, {"tokamax / full": ("tokamax*", "full")}


def exact(words: int) -> tuple[Contenders, Ratios]:
    """Loss and gradients of the exact softmax. At 10^6 the unchunked peers would need 16 GB."""
    problem = Problem(words)
    head = problem.head("full")
    params, (hidden, targets) = head.init(jax.random.key(0)), problem.batch
    ours = head_timing.gradients(head, *problem.batch, params)
    peers = torch_peers().exact(params, *problem.batch, unchunked=words < 10**6)
    ratios = {"torch / full": ("torch*", "full")}
    if words < 10**6:
        peers["plain JAX"] = gradients(
            peers_jax.plain, hidden, params["embedding"], targets, params["bias"]
        )
        ratios["plain JAX / full"] = ("plain JAX", "full")
    return {"full": ours} | peers, ratios


def adaptive(words: int) -> tuple[Contenders, Ratios]:
    """Loss and gradients, with the same cutoffs and weights."""
    problem = Problem(words)
    head = problem.head(f"adaptive(cutoffs={CUTOFFS[words]})")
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


def sampled_steps(small: int, large: int, dim: int = DIM) -> tuple[Contenders, Ratios]:
    """Whole steps with lazy Adam, or with PyTorch's SparseAdam."""
    contenders: Contenders = {}
    for name, words in [("small", small), ("large", large)]:
        problem = Problem(words, dim)
        contenders[f"sampled, {name}"] = problem.step("sampled")
        contenders[f"torch, {name}"] = torch_peers().sampled_step(
            problem.head("sampled"), *problem.batch
        )
    return contenders, {
        "large / small": ("sampled, large", "sampled, small"),
        "torch / sampled, small": ("torch, small", "sampled, small"),
        "torch / sampled, large": ("torch, large", "sampled, large"),
    }


def steps(words: int, dim: int, slow: str, fast: str) -> tuple[Contenders, Ratios]:
    """Whole steps with lazy Adam."""
    problem = Problem(words, dim)
    return {name: problem.step(name) for name in (slow, fast)}, {f"{slow} / {fast}": (slow, fast)}


# For each section: its rounds, the peer library that it needs, and its contenders.
SECTIONS: dict[str, tuple[int, str, Callable[[], tuple[Contenders, Ratios]]]] = {
    "exact_1e4": (9, "torch", lambda: exact(10**4)),
    "exact_1e5": (3, "torch", lambda: exact(10**5)),
    "exact_1e6": (1, "torch", lambda: exact(10**6)),
    "options_1e5": (3, "", lambda: loss_options(size(10**5, toy=10**3))),
    "tokamax_1e5": (3, "tokamax", lambda: against_tokamax(size(10**5, toy=1024))),
    "adaptive_1e4": (21, "torch", lambda: adaptive(10**4)),
    "adaptive_1e5": (21, "torch", lambda: adaptive(10**5)),
    "adaptive_8e5": (7, "torch", lambda: adaptive(8 * 10**5)),
    "heads_1e5": (7, "", lambda: against_full(10**5)),
    "sampled_1e4_1e6": (31, "torch", lambda: sampled_steps(10**4, 10**6)),
    "sampled_1e4_1e7_d64": (31, "torch", lambda: sampled_steps(10**4, 10**7, 64)),
    "tree_1e6": (2, "", lambda: steps(10**6, DIM, "full", "tree")),
    "tree_1e7_d64": (21, "", lambda: steps(10**7, 64, "tree", "sampled")),
}
TOY_SECTIONS = ["exact_1e4", "options_1e5", "tokamax_1e5", "adaptive_1e4"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--default_allocator", action="store_true", help="leave malloc untuned")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"unknown sections: {', '.join(unknown)}")
    names = args.sections or size(list(SECTIONS), toy=TOY_SECTIONS)
    if len(names) > 1 and not TOY:  # A process for each, so that its memory is given back.
        flags = ["--default_allocator"] * args.default_allocator
        for name in names:
            subprocess.run([sys.executable, "-m", __spec__.name, name, *flags], check=True)
        return
    if not args.default_allocator:
        keep_freed_memory()  # As the command line does. It serves both libraries.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs some too.
    jax.config.update("jax_default_matmul_precision", "highest")  # PyTorch's default: no TF32.
    for name in names:
        rounds, peer, build = SECTIONS[name]
        if peer and importlib.util.find_spec(peer) is None:
            print(f"{name} is skipped, because {peer} is not installed.")
            continue
        result = race(*build(), size(rounds, toy=1))
        result |= {"device": device(), "jax": jax.__version__} | (
            {peer: version(peer)} if peer else {}
        )
        record(name + ", default allocator" * args.default_allocator, result)


def record(name: str, result: dict[str, Any]) -> None:
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    lines = (f"{json.dumps(k)}: {json.dumps(v)}" for k, v in (results | {name: result}).items())
    RESULTS.parent.mkdir(parents=True, exist_ok=True)
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    details = (f"  {key}: {value}" for key, value in result.items())
    print(f"{name} (median, least, most)", *details, sep="\n", flush=True)


if __name__ == "__main__":
    main()

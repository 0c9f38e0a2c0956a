"""Attention and its gradients for an H100: which calls get cuDNN, and what they cost."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, PartitionSpec

from experiments import recording
from experiments.checks.h100 import cards
from experiments.checks.h100.program import Program
from experiments.sizes import size
from softmax_lab import attention

LENGTH, HEADS, KEY_HEADS, DIM = size(8192, toy=640), 8, 2, 64
MAX_TEMPORARY_MB = 1500


class Case(NamedTuple):
    """A causal call. `options` may hold the shapes of integer arrays, which are then traced."""

    name: str
    gets_cudnn: bool
    options: dict[str, Any]
    length: int = LENGTH
    dtype: Any = jnp.bfloat16


CASES = [
    Case("Softmax with `log_n`", True, {"scaling": "log_n"}),
    Case("An odd length", True, {"causal": False}, LENGTH - 1),
    Case("A window and `key_lengths`", True, {"window": (255, 0), "key_lengths": [1]}),
    Case('`implementation="xla"`', False, {"implementation": "xla"}),
    Case("float32", False, {}, dtype=jnp.float32),
    Case("`segment_ids`", True, {"segment_ids": [1, LENGTH]}),
    Case("`alibi_slopes`", True, {"alibi_slopes": 0.5 ** np.arange(1, HEADS + 1)}),
    Case("`sink`", True, {"normalizer": "sink(logit=1)"}),
    Case("`score_mod`", False, {"score_mod": lambda z, b, h, i, j: z - jnp.log1p(abs(i - j))}),
    Case("`soft_cap` and a window", False, {"normalizer": "soft_cap", "window": (255, 0)}),
    Case("`entmax`", False, {"normalizer": "entmax"}),
    Case("`sparsemax`", False, {"normalizer": "sparsemax"}),
]


def gradients(q: Any, k: Any, v: Any, arrays: dict[str, Any], **options: Any) -> Any:
    causal: dict[str, Any] = {"causal": True}

    def loss(*qkv: Any) -> Any:
        output = attention.attend(*qkv, **causal | options | arrays)
        return jnp.sum(output.astype(jnp.float32) ** 2)

    return jax.grad(loss, (0, 1, 2))(q, k, v)


def on_one_card(case: Case) -> Program:
    q, k = (cards.array((1, case.length, n, DIM), case.dtype) for n in (HEADS, KEY_HEADS))
    shapes = {name: x for name, x in case.options.items() if isinstance(x, list)}
    arrays = {name: cards.array(tuple(shape), jnp.int32) for name, shape in shapes.items()}
    return cards.compiled(functools.partial(gradients, **case.options), q, k, k, arrays)


def on_eight_cards(kind: AxisType, **options: Any) -> Program:
    """Four cards split a batch of four, and two split the heads."""
    mesh = cards.mesh(kind, data=4, model=2)
    q, k = (
        cards.array((4, LENGTH, heads, DIM), jnp.bfloat16, mesh, "data", None, "model")
        for heads in (HEADS, KEY_HEADS)
    )
    arrays = {"key_lengths": cards.array((4,), jnp.int32, mesh, "data")}
    with jax.set_mesh(mesh):
        return cards.compiled(functools.partial(gradients, **options), q, k, k, arrays)


def without_a_mesh(of_q: tuple[Any, ...], of_k: tuple[Any, ...]) -> Program:
    """The arrays' splits are given to `jit` alone, so nothing is known of them while tracing."""
    mesh, shapes = cards.mesh(data=4, model=2), [(4, 1024, n, DIM) for n in (HEADS, KEY_HEADS)]
    q, k = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    by_q, by_k, whole = (jax.NamedSharding(mesh, PartitionSpec(*own)) for own in (of_q, of_k, ()))
    arrays = {"key_lengths": (4,), "segment_ids": (4, 1024)}
    types = {name: jax.ShapeDtypeStruct(shape, jnp.int32) for name, shape in arrays.items()}
    return cards.compiled(gradients, q, k, k, types, in_shardings=(by_q, by_k, by_k, whole))


def within_a_partial_shard_map() -> Program:
    """The caller maps over the batch's axis, and leaves that of the heads to XLA."""
    mesh, spec = cards.mesh(data=4, model=2), PartitionSpec("data")
    q = cards.array((4, 1024, HEADS, DIM), jnp.bfloat16, mesh, "data", None, "model")
    mapped = jax.shard_map(gradients, mesh=mesh, in_specs=spec, out_specs=spec, axis_names={"data"})
    return cards.compiled(mapped, q, q, q, {})


def splits() -> dict[str, Callable[[], Program]]:
    """Splits that JAX's own call of cuDNN refuses."""
    heads = ("data", None, "model")
    return {
        "no mesh, a split sequence": lambda: without_a_mesh(("data", "model"), ("data", "model")),
        "no mesh, only q's heads split": lambda: without_a_mesh(heads, ("data",)),
        "no mesh, all heads split": lambda: without_a_mesh(heads, heads),
        "a partial shard_map": within_a_partial_shard_map,
    }


def transforms() -> dict[str, Callable[..., Any]]:
    """What JAX's own call of cuDNN refuses. Each takes q, and keys that serve as values."""

    def call(q: Any, k: Any) -> Any:
        return attention.attend(q, k, k, causal=True, key_lengths=9, implementation="cudnn")

    def loss(q: Any, k: Any) -> Any:
        return call(q, k).astype(jnp.float32).sum()

    def two(q: Any) -> Any:
        return jnp.stack([q, 2 * q], 1)

    return {
        "vmap with shared keys": lambda q, k: jax.vmap(jax.grad(loss), (1, None))(two(q), k),
        "jacrev": jax.jacrev(lambda q, k: call(q, k)[0, 0, 0]),
        "second derivatives": jax.grad(lambda q, k: jnp.sum(jax.grad(loss)(q, k) ** 2)),
        "forward mode": lambda q, k: jax.jvp(call, (q, k), (q, k)),
    }


def main() -> None:
    rows, faults = [], []

    def record(name: str, gets_cudnn: bool, program: Program) -> None:
        has_cudnn = "__cudnn$fmha" in program.text
        rows.append([name, "yes" if has_cudnn else "no", f"{program.temporary_mb:,.0f}"])
        rows[-1] += [str(program.waits), f"{program.traffic_mb:,.0f}"]
        too_much = (
            program.waits or program.temporary_mb > MAX_TEMPORARY_MB or program.traffic_mb > 1
        )
        if has_cudnn != gets_cudnn or too_much:
            faults.append(name)

    for case in size(CASES, toy=CASES[:1]):
        record(case.name, case.gets_cudnn, on_one_card(case))
    for kind, implementation in size([(AxisType.Auto, None), (AxisType.Explicit, "xla")], toy=[]):
        name = f"Eight cards, {kind.name.lower()} axes, `implementation={implementation!r}`"
        record(name, implementation is None, on_eight_cards(kind, implementation=implementation))
    header = ["Call", "cuDNN", "Temporary MB", "Syncs", "Traffic, MB"]
    recording.publish_table("h100_attention", header, rows)

    q, k = (cards.array((2, 11, heads, 12), jnp.bfloat16) for heads in (HEADS, KEY_HEADS))
    for name, function in size(transforms(), toy={}).items():
        if "__cudnn$fmha" not in cards.compiled(function, q, k).text:
            faults.append(name)
    for name, compile_it in size(splits(), toy={}).items():
        if "__cudnn$fmha" not in compile_it().text:
            faults.append(name)
    if faults:
        raise SystemExit(f"Attention breaks its bounds for: {'; '.join(faults)}.")

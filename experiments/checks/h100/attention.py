"""Attention and its gradients for an H100: which calls get cuDNN, and what they cost."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, PartitionSpec

from experiments import recording
from experiments.checks.h100 import cards, time_model
from experiments.checks.h100.program import Program
from experiments.sizes import size
from softmax_lab import attention

BATCH, LENGTH, HEADS, KEY_HEADS, DIM = 2, size(4096, toy=640), 16, 4, 128
MAX_TEMPORARY_MB = 1500
AS_ON_HOPPER = mock.patch(
    "jax._src.cudnn.fused_attention_stablehlo.check_compute_capability", lambda of: float(of) <= 9
)
"""JAX asks the local device whether cuDNN takes heads wider than 128, and here there is none."""


class Case(NamedTuple):
    """A causal call. `options` may hold the shapes of arrays, which are then traced."""

    name: str
    gets_cudnn: bool
    options: dict[str, Any]
    length: int = LENGTH
    dtype: Any = jnp.bfloat16
    most_ms: float = math.inf


def relative_bias(table: Any) -> Callable[..., Any]:
    return lambda z, b, h, i, j: z + table[h, jnp.clip(i - j, 0, 128)]


CASES = [
    Case("Softmax", True, {}),
    Case("`log_n`", True, {"scaling": "log_n"}),
    Case("`segment_ids`", True, {"segment_ids": [BATCH, LENGTH]}, most_ms=1.5),
    Case("`alibi_slopes`", True, {"alibi_slopes": 0.5 ** np.arange(1, HEADS + 1)}, most_ms=1.5),
    Case("`sink`", True, {"normalizer": "sink(logit=1)"}, most_ms=1.5),
    Case("Not causal, with an odd length", True, {"causal": False}, LENGTH - 1),
    Case("`key_lengths`", True, {"key_lengths": [BATCH]}),
    Case('`implementation="xla"`', False, {"implementation": "xla"}),
    Case("float32", False, {}, dtype=jnp.float32),
    Case("A learnt relative bias, by `score_mod`", False, {"table": [HEADS, 129]}),
    Case("`soft_cap` and a window of 256", False, {"normalizer": "soft_cap", "window": (255, 0)}),
    Case("`entmax`", False, {"normalizer": "entmax"}, most_ms=25),
    Case("`sparsemax`", False, {"normalizer": "sparsemax"}),
]


def gradients(q: Any, k: Any, v: Any, arrays: dict[str, Any], **options: Any) -> Any:
    options = {"causal": True} | options | arrays
    table = options.pop("table", None)

    def loss(q: Any, k: Any, v: Any, table: Any) -> Any:
        score_mod = None if table is None else relative_bias(table)
        output = attention.attend(q, k, v, score_mod=score_mod, **options)
        return jnp.sum(output.astype(jnp.float32) ** 2)

    return jax.grad(loss, (0, 1, 2, 3))(q, k, v, table)


def on_one_card(case: Case) -> Program:
    q = cards.array((BATCH, case.length, HEADS, DIM), case.dtype)
    arrays = {
        name: cards.array(tuple(shape), jnp.float32 if name == "table" else jnp.int32)
        for name, shape in case.options.items()
        if isinstance(shape, list)
    }
    return cards.with_cublas(functools.partial(gradients, **case.options), q, q, q, arrays)


def on_eight_cards(kind: AxisType, **options: Any) -> Program:
    """Grouped queries in a window. Four cards split a batch of four, and two split the heads."""
    mesh = cards.mesh(kind, data=4, model=2)
    q, k = (
        cards.array((4, LENGTH, heads, DIM), jnp.bfloat16, mesh, "data", None, "model")
        for heads in (HEADS, KEY_HEADS)
    )
    arrays = {"key_lengths": cards.array((4,), jnp.int32, mesh, "data")}
    with jax.set_mesh(mesh):
        return cards.with_cublas(
            functools.partial(gradients, window=(255, 0), **options), q, k, k, arrays
        )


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


@AS_ON_HOPPER
def main() -> None:
    rows, faults = [], []

    def fails(gets_cudnn: bool, program: Program) -> bool:
        too_much = program.temporary_mb > MAX_TEMPORARY_MB or program.traffic_mb > 1
        return ("__cudnn$fmha" in program.text) != gets_cudnn or too_much or program.waits > 0

    for case in size(CASES, toy=CASES[:1]):
        program = on_one_card(case)
        milliseconds, has_cudnn = time_model.milliseconds(program), "__cudnn$fmha" in program.text
        cells = "yes" if has_cudnn else "no", f"{milliseconds:.2f}", f"{program.temporary_mb:,.0f}"
        rows.append([case.name, *cells])
        if fails(case.gets_cudnn, program) or milliseconds > case.most_ms:
            faults.append(case.name)
    header = ["Call", "cuDNN", "Modelled ms", "Temporary MB"]
    recording.publish_table("h100_attention", header, rows)
    for kind, implementation in size([(AxisType.Auto, None), (AxisType.Explicit, "xla")], toy=[]):
        if fails(implementation is None, on_eight_cards(kind, implementation=implementation)):
            faults.append(f"eight cards with {kind.name.lower()} axes")

    q, k = (cards.array((2, 11, heads, 12), jnp.bfloat16) for heads in (HEADS, KEY_HEADS))
    for name, function in size(transforms(), toy={}).items():
        if "__cudnn$fmha" not in cards.compiled(function, q, k).text:
            faults.append(name)
    for name, compile_it in size(splits(), toy={}).items():
        if "__cudnn$fmha" not in compile_it().text:
            faults.append(name)
    if faults:
        raise SystemExit(f"Attention breaks its bounds for: {'; '.join(faults)}.")

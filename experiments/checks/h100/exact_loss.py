"""The exact loss and its gradients beside optax's, on one H100 and on eight."""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AxisType

from experiments import recording
from experiments.checks.h100 import cards, time_model
from experiments.checks.h100.program import Program
from experiments.sizes import size
from experiments.speed import peers_jax
from softmax_lab import heads

GEMMA = TOKENS, WORDS, DIM = 8192, 256_000, 2304
OTHER_MODELS = {
    "Llama 3 8B": (16_384, 128_256, 4096),
    "Llama 3 8B, few tokens": (2048, 128_256, 4096),
    "Qwen 2.5 0.5B": (32_768, 151_936, 896),
    "GPT-2": (8192, 50_257, 768),
}
PRODUCT = 2 * TOKENS * WORDS * DIM
"""The operations in one product of the hidden states with the table."""
TABLE_MB = 2 * WORDS * DIM / 1e6
OPTIONS = {"soft_cap": 30.0, "z_loss": 1e-4, "label_smoothing": 0.1}
Loss = Callable[..., Any]


def on_one_card(
    loss: Loss, shape: tuple[int, int, int] = GEMMA, *, by: Any = (0, 1), layout: str = "vd"
) -> Program:
    """`loss(hidden, table, targets, bias)` in bfloat16, with the gradients of these arguments."""
    tokens, words, dim = shape
    return cards.with_cublas(
        jax.value_and_grad(loss, by),
        cards.array((tokens, dim), jnp.bfloat16),
        cards.array((words, dim) if layout == "vd" else (dim, words), jnp.bfloat16),
        cards.array((tokens,), jnp.int32),
        cards.array((words,), jnp.bfloat16) if 3 in by else None,
    )


def ours(**options: Any) -> Loss:
    return functools.partial(heads.linear_cross_entropy, **options)


def token_stats(hidden: Any, table: Any, targets: Any, _: None) -> Any:
    stats = heads.token_stats(hidden, table, targets)
    hits = stats.argmax == targets
    return jnp.sum(jnp.exp(stats.log_prob) + hits * stats.entropy + stats.log_z**2)


def top_64(hidden: Any, table: Any, targets: Any, _: None) -> Any:
    ids = targets[:, None] + jnp.arange(64)
    return jnp.exp(heads.token_stats(hidden, table, ids).log_prob).sum()


def divergence(function: Loss) -> Program:
    """From a teacher of the student's own size."""
    arrays = [cards.array((rows, DIM), jnp.bfloat16) for rows in (TOKENS, WORDS)]
    return cards.with_cublas(jax.value_and_grad(function, (0, 1)), *arrays, *arrays)


class Case(NamedTuple):
    """A row of the table, with its bounds on time over optax's and on temporary MB."""

    loss: Loss
    most_time: float
    most_mb: float = 2800
    by: tuple[int, ...] = (0, 1)
    peer: Loss = peers_jax.plain
    live: float = 1.0


ONE_CARD = {
    "`linear_cross_entropy`": Case(ours(), 1.05),
    "With a bias": Case(ours(), 1.05, by=(0, 1, 3)),
    "With a frozen embedding matrix": Case(ours(), 1.05, by=(0,)),
    "With a cap, z-loss and smoothing": Case(
        ours(**OPTIONS), 1.2, 3300, peer=functools.partial(peers_jax.plain, **OPTIONS)
    ),
    "With three quarters of the tokens masked": Case(ours(), 0.5, live=0.25),
    "With `max_memory=300_000_000`": Case(ours(max_memory=300_000_000), 1.45, 300),
    "`token_stats`": Case(token_stats, 1.45, 800),
    "`token_stats` of 64 targets a position": Case(top_64, 1.8, 1200),
}


def beside_optax(case: Case, shape: tuple[int, int, int] = GEMMA) -> tuple[list[Any], bool]:
    """A row's cells, and whether it keeps its bounds."""
    own, peer = (on_one_card(loss, shape, by=case.by) for loss in (case.loss, case.peer))
    ms, peer_ms = time_model.milliseconds(own, live=case.live), time_model.milliseconds(peer)
    cells: list[Any] = [f"{ms:.1f}", f"{peer_ms:.1f}", f"{ms / peer_ms:.2f}"]
    cells += [f"{own.temporary_mb:,.0f}", f"{peer.temporary_mb:,.0f}", own.waits]
    return cells, ms <= case.most_time * peer_ms and own.temporary_mb <= case.most_mb


def compile_seconds() -> list[float]:
    """The least time to trace and compile, with XLA's default options: ours, then optax's."""
    arrays = [cards.array((rows, DIM), jnp.bfloat16) for rows in (TOKENS, WORDS)]

    def seconds(loss: Loss) -> float:
        jax.clear_caches()
        start = time.perf_counter()
        jax.jit(gradients(loss)).lower(*arrays, cards.array((TOKENS,), jnp.int32)).compile()
        return time.perf_counter() - start

    rounds = [[seconds(ours()), seconds(peers_jax.plain)] for _ in range(size(5, toy=1))]
    return [min(times) for times in zip(*rounds, strict=True)]


def on_eight_cards(function: Callable[..., Any], kind: AxisType, axis: str = "model") -> Program:
    """`function(hidden, table, targets)`, with the table's rows split eight ways."""
    mesh = cards.mesh(kind, **{axis: 8})
    with jax.set_mesh(mesh):
        return cards.compiled(
            function,
            cards.array((TOKENS, DIM), jnp.bfloat16, mesh),
            cards.array((WORDS, DIM), jnp.bfloat16, mesh, axis),
            cards.array((TOKENS,), jnp.int32, mesh),
        )


def gradients(loss: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return jax.value_and_grad(functools.partial(loss, **options), (0, 1))


def predictions(hidden: Any, table: Any, targets: Any) -> Any:
    head, params = heads.make("full", counts=[1] * WORDS, dim=DIM), {"embedding": table}
    return head.log_prob(params, hidden, targets), head.top_k(params, hidden, 10)


EIGHT_CARDS: dict[str, Callable[[], Program]] = {
    "`linear_cross_entropy`, explicit axis": lambda: on_eight_cards(
        gradients(heads.linear_cross_entropy), AxisType.Explicit
    ),
    "`linear_cross_entropy`, automatic axis": lambda: on_eight_cards(
        gradients(heads.linear_cross_entropy, vocab_axis="model"), AxisType.Auto
    ),
    "`full`'s `log_prob` and `top_k`, explicit axis": lambda: on_eight_cards(
        predictions, AxisType.Explicit
    ),
    "optax on the logits, automatic axis": lambda: on_eight_cards(
        gradients(peers_jax.plain), AxisType.Auto
    ),
}


def draw(table: dict[str, list[Any]]) -> None:
    """The README's picture: time and memory beside optax's, from the rows of the first table."""
    default = table["`linear_cross_entropy`"]
    lean = table.get("With `max_memory=300_000_000`", default)
    names = ["optax", "softmax_lab", "softmax_lab,\nmax_memory=300 MB"]
    figure, panels = recording.panels(1, 2, sharey=True)
    figure.set_size_inches(8, 2.1)
    for axes, title, column in zip(
        panels, ("Time, ms (modelled)", "Temporary memory, MB (compiled)"), (0, 3), strict=True
    ):
        cells = [default[column + 1], default[column], lean[column]]
        values = [float(cell.replace(",", "")) for cell in cells]
        bars = axes.barh(names, values, color=["0.65", "C0", "C0"])
        axes.bar_label(bars, cells, padding=3)
        axes.set(title=title, xticks=[], xlim=(0, 1.2 * max(values)), ylim=(2.6, -0.6))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.grid(False)
    recording.save_figure("exact_loss", figure)


def main() -> None:
    header, broken = ["", "Modelled ms", "optax's", "Ratio", "Temporary MB", "optax's", "Syncs"], []

    def row(label: str, case: Case, shape: tuple[int, int, int] = GEMMA) -> list[Any]:
        cells, is_kept = beside_optax(case, shape)
        broken.extend([] if is_kept else [label])
        return [label, *cells]

    rows = [row(*entry) for entry in list(ONE_CARD.items())[: size(None, toy=1)]]
    for function in size((heads.linear_kl, heads.linear_jsd), toy=()):
        own = divergence(function)
        ms, memory = time_model.milliseconds(own), f"{own.temporary_mb:,.0f}"
        rows.append([f"`{function.__name__}`", f"{ms:.1f}", "", "", memory, "", own.waits])
    recording.publish_table("h100_loss", header, rows)
    draw({row[0]: row[1:] for row in rows})

    rows = [
        row(f"{name}: " + " × ".join(f"{n:,}" for n in shape), Case(ours(), 1.05), shape)
        for name, shape in size(OTHER_MODELS, toy={}).items()
    ]
    recording.publish_table("h100_shapes", header, rows)

    own_seconds, peer_seconds = compile_seconds()
    cells = [f"{own_seconds:.2f}", f"{peer_seconds:.2f}", f"{own_seconds / peer_seconds:.1f}"]
    recording.publish_table(
        "h100_compile", ["Seconds to trace and compile", "optax's", "Ratio"], [cells]
    )

    rows = []
    for label, build in list(EIGHT_CARDS.items())[: size(None, toy=1)]:
        program = build()
        rows.append(
            [label, f"{program.temporary_mb:,.0f}", f"{program.traffic_mb:,.0f}", program.waits]
        )
        if program.traffic_mb >= TABLE_MB / 8 and not label.startswith("optax"):
            broken.append(label)
    recording.publish_table("h100_split", ["", "Temporary MB", "Traffic, MB", "Syncs"], rows)
    if broken:
        sys.exit(f"Past a bound: {'; '.join(broken)}.")

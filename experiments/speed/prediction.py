"""Times prediction: the hierarchies against `full`, and `full` and `shortlist` against plain JAX.

    python -m experiments.speed.prediction [SECTION ...] [--prepare]

The contenders of a section run in turns, and a speed-up is the median over the rounds. Trained
heads and the pretrained models' hidden states are kept under runs/experiments/prediction.
`--prepare` makes only those, and times nothing.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from experiments import recording
from experiments.sizes import size
from experiments.speed import prediction_inputs as inputs
from experiments.speed.racing import device, race
from softmax_lab import heads

K, QUERIES, KEY = 10, 32, jax.random.key(0)
WEIGHTS = {
    "full": ("initial",),
    "adaptive": ("initial", "trained"),
    "class_based": ("initial", "trained", "flat"),
    "tree": ("initial", "trained", "flat"),
}
"""The flat weights are the initial ones for equal counts, which leave a search little to drop."""
BATCHES = size((1, 32, 1024), toy=(1, 32))
SHORTLIST_BATCHES = (1, 4, 32)

Call = Callable[[], float]
Results = dict[str, Any]


def waiting(function: Callable[..., Any], *arguments: Any, **options: Any) -> Call:
    """A call that waits for the function's result."""
    arguments = jax.device_put(arguments)

    def call() -> float:
        jax.block_until_ready(function(*arguments, **options))
        return 0.0

    return call


@jax.jit
def plain(table: jax.Array, hidden: jax.Array) -> Any:
    return jax.lax.top_k(hidden @ table.T, K)


def hierarchies() -> Results:
    """`top_k` and `sample` at a million words. `full`'s time hardly depends on its weights."""
    text, contenders, losses = inputs.Text.make(), {}, {}
    queries = text.contexts[:QUERIES]
    for name, kinds in WEIGHTS.items():
        for kind in kinds:
            counts = np.ones(len(text.counts)) if kind == "flat" else text.counts
            if kind != "trained":
                head = heads.make(name, counts=counts, dim=queries.shape[1])
            params = inputs.trained(name, text) if kind == "trained" else head.init(KEY)
            params = jax.device_put(params)
            contenders[f"{name}, {kind}, top_k"] = waiting(head.top_k, params, queries, k=K)
            contenders[f"{name}, {kind}, sample"] = waiting(head.sample, params, queries, KEY)
            if kind == "trained":
                losses[f"{name}, {kind}"] = text.loss(head, params)
    ratios = {name: (f"full, initial, {name.split()[-1]}", name) for name in contenders}
    return race(dict(contenders), ratios, size(5, toy=1)) | {"losses": losses}


def full() -> Results:
    """`full`'s `top_k` on distilgpt2's table. Plain JAX does not normalise its logits."""
    model, contenders = inputs.pretrained("distilgpt2"), {}
    head = heads.make("full", counts=np.ones(len(model.table)), dim=model.table.shape[1])
    params = {"embedding": model.table, "bias": None}
    for batch in BATCHES:
        contenders[f"plain {batch}"] = waiting(plain, model.table, model.held_out[:batch])
        contenders[f"full {batch}"] = waiting(head.top_k, params, model.held_out[:batch], k=K)
    ratios = {f"full {batch}": (f"plain {batch}", f"full {batch}") for batch in BATCHES}
    return race(dict(contenders), ratios, size(11, toy=1))


def shortlist() -> Results:
    """Each model's index with several numbers of candidates, on a few small batches."""
    contenders, ratios = {}, {}
    agreement: Results = {}
    for name in inputs.MODELS:
        model = inputs.pretrained(name)
        indexes = inputs.indexes(name)
        agreement |= {f"{name}, {index.candidates}": shares for index, shares in indexes}
        for batch in SHORTLIST_BATCHES:
            queries, peer = model.held_out[:batch], f"{name}, plain, {batch}"
            contenders[peer] = waiting(plain, model.table, queries)
            for index, _ in indexes:
                label = f"{name}, {index.candidates}, {batch}"
                contenders[label] = waiting(index.top_k, model.table, queries, k=K)
                ratios[label] = peer, label
    return race(dict(contenders), ratios, size(9, toy=1)) | {"agreement": agreement}


def prepare() -> None:
    text = inputs.Text.make()
    for name, kinds in WEIGHTS.items():
        if "trained" in kinds:
            inputs.trained(name, text)
    for name in inputs.MODELS:
        inputs.indexes(name)


def milliseconds(results: Results, name: str) -> str:
    return figure(results["milliseconds"][name][0])


def speed_up(results: Results, name: str) -> str:
    return figure(results["ratios"][name][0]) + "×"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}" if value >= 2 else f"{value:.2f}"


def publish_hierarchies(results: Results) -> None:
    cells = [functools.partial(cell, results) for cell in (milliseconds, speed_up)]
    rows = [
        [f"`{name}`", kind]
        + [cell(f"{name}, {kind}, {work}") for work in ("top_k", "sample") for cell in cells]
        for name, kinds in WEIGHTS.items()
        for kind in kinds
    ]
    header = ["Head", "Weights", "`top_k`, ms", "Speed-up", "`sample`, ms", "Speed-up"]
    recording.publish_table("prediction_hierarchies", header, rows)


def publish_full(results: Results) -> None:
    rows = []
    for batch in BATCHES:
        times = [milliseconds(results, f"{who} {batch}") for who in ("plain", "full")]
        rows.append([f"{batch:,}", *times, speed_up(results, f"full {batch}")])
    header = ["Queries", "Plain JAX, ms", "`full`, ms", "Speed-up"]
    recording.publish_table("prediction_full", header, rows)


def publish_shortlist(results: Results) -> None:
    rows = [
        [*label.split(", "), *(f"{100 * share:.2f}" for share in shares)]
        + [milliseconds(results, f"{label}, 1")]
        + [speed_up(results, f"{label}, {batch}") for batch in SHORTLIST_BATCHES]
        for label, shares in results["agreement"].items()
    ]
    header = ["Model", "Candidates", "Top-1 recall, %", "Top-10 recall, %", "One query, ms"]
    header += [f"Speed-up at {batch}" for batch in SHORTLIST_BATCHES]
    recording.publish_table("prediction_shortlist", header, rows)


SECTIONS = {
    "hierarchies": (hierarchies, publish_hierarchies),
    "full": (full, publish_full),
    "shortlist": (shortlist, publish_shortlist),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--prepare", action="store_true", help="make the inputs, and time nothing")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"unknown sections: {', '.join(unknown)}")
    if args.prepare:
        prepare()
        return
    for name in args.sections or SECTIONS:
        measure, publish = SECTIONS[name]
        results = measure() | {"device": device(), "jax": jax.__version__}
        for only_for_losses in ("temporary_mb", "first_loss"):
            del results[only_for_losses]
        recording.save_results(f"prediction_{name}", results)
        publish(results)


if __name__ == "__main__":
    main()

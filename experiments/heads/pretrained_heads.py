"""What a fast head costs in bits per byte on distilgpt2's frozen body, and what it saves.

    python -m experiments.heads.pretrained_heads [--tokens=65536] [--epochs=2]

The body is frozen, so its hidden states are computed once and every head is fitted to those. Each
head's learning rate is the best of three on the validation text. What has been computed is kept,
so a second run only takes the times again.

A few coordinates of GPT-2's hidden states are a hundred times larger than the rest, which slows
any fit. So fresh heads get each coordinate standardised. That is free in use, since it only changes
the gain and the bias of the final layer norm.
"""

import argparse
import functools
import json
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import softmax_lab
from experiments import public_models, recording
from experiments.sizes import size
from experiments.speed import racing
from softmax_lab import heads, optim
from softmax_lab.studies import head_timing

CONTEXT, BATCH = size((256, 1024), toy=(16, 64))
HELD_OUT = size({"valid": 2048, "test": 8192}, toy={"valid": 128, "test": 128})
FOLDER = recording.RUNS / "pretrained_heads"


class Fit(NamedTuple):
    """A head, the rates to try, whether it starts from the published matrix, and on what input."""

    spec: str
    rates: tuple[float, ...]
    from_published: bool = False
    standardized: bool = True


FRESH_RATES = (1e-3, 3e-3, 1e-2)
FITS = {
    "`sampled`, from the published matrix": Fit(
        "sampled", (3e-5, 1e-4, 3e-4), from_published=True, standardized=False
    ),
    "`sampled`": Fit("sampled", FRESH_RATES),
    "`adaptive`": Fit("adaptive", FRESH_RATES),
    "`class_based`": Fit("class_based", FRESH_RATES),
    "`tree`": Fit("tree", FRESH_RATES),
    "`tree`, not standardised": Fit("tree", (3e-4, 1e-3, 3e-3), standardized=False),
}


class Split(NamedTuple):
    """Hidden vectors, the token that follows each, and those tokens' length in UTF-8."""

    hidden: np.ndarray
    targets: np.ndarray
    bytes: int


def read(model: Any, split: str, tokens: int) -> Split:
    """Windows at even distances through a split, as the body sees them."""
    file = FOLDER / f"{split}_{tokens}.npz"
    if not file.exists():
        ids = model.encode(public_models.sotu(split))
        starts = np.linspace(0, len(ids) - CONTEXT - 1, tokens // CONTEXT).astype(int)
        windows = ids[starts[:, None] + np.arange(CONTEXT + 1)]
        hidden = [model.hidden(rows[:, :-1]) for rows in np.split(windows, tokens // BATCH)]
        length = sum(len(model.decode(row[1:]).encode()) for row in windows)
        FOLDER.mkdir(parents=True, exist_ok=True)
        vectors = np.concatenate(hidden).reshape(tokens, -1)
        np.savez(file, hidden=vectors, targets=windows[:, 1:].ravel(), bytes=length)
    return Split(**np.load(file))


def bits_per_byte(head: heads.Head, params: Any, split: Split) -> float:
    """From the exact probabilities, whatever the head's loss."""
    nats = -np.asarray(head.log_prob(params, split.hidden, split.targets), np.float64).sum()
    return float(nats / math.log(2) / split.bytes)


@functools.partial(jax.jit, donate_argnums=(1, 2))
def _step(head: Any, params: Any, state: Any, batch: Any, rate: float, step: int) -> Any:
    _, (grads, _) = head.value_and_sparse_grad(params, *batch, key=jax.random.key(step))
    updates, state = optim.lazy_adam(rate).update(grads, state)
    return optim.apply_updates(params, updates), state


def fitted(head: heads.Head, params: Any, train: Split, rate: float, epochs: int) -> Any:
    """Lazy Adam over shuffled tokens, with a rate that falls to zero along a cosine."""
    rng, params = np.random.default_rng(0), jax.tree.map(jnp.copy, params)
    order = np.concatenate([rng.permutation(len(train.targets)) for _ in range(epochs)])
    batches, state = order.reshape(-1, BATCH), optim.lazy_adam(rate).init(params)
    rates = np.asarray(optax.cosine_decay_schedule(rate, len(batches))(np.arange(len(batches))))
    for step, rows in enumerate(batches):
        batch = train.hidden[rows], train.targets[rows]
        params, state = jax.block_until_ready(_step(head, params, state, batch, rates[step], step))
    return params


def quality(fit: Fit, head: Any, start: Any, splits: dict[str, Split], epochs: int) -> Any:
    """The validation figure of each rate, and the test figure of the best."""
    if fit.standardized:
        mean, deviation = splits["train"].hidden.mean(0), splits["train"].hidden.std(0)
        splits = {k: s._replace(hidden=(s.hidden - mean) / deviation) for k, s in splits.items()}
    name = "_".join(map(str, (*fit, len(splits["train"].targets), epochs))) + ".json"
    if not (file := FOLDER / name).exists():
        valid, best = {}, None
        for rate in fit.rates:
            params = fitted(head, start, splits["train"], rate, epochs)
            valid[rate] = bits_per_byte(head, params, splits["valid"])
            best = params if valid[rate] == min(valid.values()) else best
        file.write_text(
            json.dumps({"valid": valid, "test": bits_per_byte(head, best, splits["test"])})
        )
    return json.loads(file.read_text())


def costs(head: heads.Head, params: Any, split: Split) -> dict[str, float]:
    """Milliseconds to train on a batch, to score one, and to draw one token."""
    hidden, targets = jax.device_put((split.hidden[:BATCH], split.targets[:BATCH]))
    one, key = hidden[:1], jax.random.key(0)
    works = {
        "train": head_timing.step(head, hidden, targets, optim.lazy_adam(1e-4)).run,
        "score": lambda: head.log_prob(params, hidden, targets).block_until_ready(),
        "draw": lambda: head.sample(params, one, key).block_until_ready(),
    }
    times = {name: 1e3 * head_timing.seconds(work, budget=0.3) for name, work in works.items()}
    return times | {"parameters": sum(leaf.size for leaf in jax.tree.leaves(params))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tokens", type=int, default=size(65_536, toy=256), help="to fit on")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()
    if args.tokens % BATCH:
        parser.error(f"--tokens must be a multiple of {BATCH}.")
    model = softmax_lab.load_model(public_models.source(public_models.DISTILGPT2))
    splits = {name: read(model, name, n) for name, n in (HELD_OUT | {"train": args.tokens}).items()}
    # As in a run of `lm_finetune`, classes, trees and proposals follow the whole training text.
    counts = np.bincount(model.encode(public_models.sotu("train")), minlength=model.head.vocab_size)

    published = model.head, model.head_params
    rows = {"`full`, as published": {"test": bits_per_byte(*published, splits["test"])}}
    contenders = [published]
    for name, fit in FITS.items():
        head = heads.make(fit.spec, counts=counts, dim=model.head.dim)
        start = model.head_params if fit.from_published else head.init(jax.random.key(0))
        rows[name] = {"head": head.spec} | quality(fit, head, start, splits, args.epochs)
        contenders.append((head, start))
    timed: dict[str, dict[str, float]] = {}
    for row, (head, params) in zip(rows.values(), contenders, strict=True):
        timed[head.spec] = timed.get(head.spec) or costs(head, params, splits["test"])
        row |= timed[head.spec]
    ids = splits["test"].targets[:BATCH].reshape(-1, CONTEXT)
    body = 1e3 * head_timing.seconds(lambda: model.hidden(ids).block_until_ready())
    facts = vars(args) | {"device": racing.device(), "body_milliseconds": body}
    recording.save_results("pretrained_heads", facts | rows)
    header = [
        "Head",
        "Bits per byte",
        "Parameters, millions",
        "Train, ms",
        "Score, ms",
        "Sample, ms",
    ]
    cells = {"train": ",.0f", "score": ".0f", "draw": ".1f"}
    table = [
        [name, f"{row['test']:.3f}", f"{row['parameters'] / 1e6:.1f}"]
        + [format(row[work], spec) for work, spec in cells.items()]
        for name, row in rows.items()
    ]
    recording.publish_table("pretrained_heads", header, table)


if __name__ == "__main__":
    main()

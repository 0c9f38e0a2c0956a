"""Hahn's lemma: in softmax attention, one changed symbol moves the output by O(1/n).

python -m experiments.formal.hahn_lemma

The lemma is the fifth of Hahn (2020), https://arxiv.org/abs/1906.06755. This flips the first bit of
random strings, which changes the label under both FIRST and PARITY, and measures the logit's move.
"""

import operator

import jax
import numpy as np

from experiments import recording
from experiments.sizes import size
from softmax_lab import formal
from softmax_lab.tasks.formal.classifier_models import MODELS
from softmax_lab.tasks.model_setup import build_model
from softmax_lab.training.resuming import open_run

LENGTHS = size([3, 30, 300, 3000], toy=[3, 4])
STRINGS, SEEDS = 2, 5
HAND_BUILT = {
    "Hand-built FIRST": "first",
    "Hand-built PARITY": "parity",
    "Hand-built FIRST, `log_n`": "first(log_n=True)",
    "Hand-built FIRST, layer norm with ε = 0": "first(layer_norm_eps=0, eta=0.01)",
}
LEARNT = {
    "Random weights, `sqrt_d`": {"attention.scaling": "sqrt_d", "learning_rate": 0, "steps": 1},
    "Trained on FIRST, `sqrt_d`": {"attention.scaling": "sqrt_d", "steps": 5000},
    "Trained on FIRST, `log_n`": {"attention.scaling": "log_n", "steps": 5000},
}


def moves(model: formal.Construction) -> list[float]:
    """At each length, the mean distance between the logits of 0w and 1w, in float64."""
    random = np.random.default_rng(0)
    tails = ["".join(random.choice(["0", "1"], n - 1)) for n in LENGTHS for _ in range(STRINGS)]
    # One length at a time, so that a short string is not padded to a long one's length.
    pairs = [model.logits(["0" + tail, "1" + tail]) for tail in tails]
    return np.abs(np.diff(pairs)).reshape(len(LENGTHS), STRINGS).mean(1).tolist()


def seeds(overrides: dict) -> list[formal.Construction]:
    """The replicas of a run of the config `first`, which trains at length 10."""
    name = "hahn_{}_{}".format(overrides["attention.scaling"], overrides["steps"])
    quick = {"replicas": SEEDS, "test_length": 10, "inspect_length": 0}
    summary = recording.train_formal(name, "first", overrides | quick)
    saved = open_run(recording.RUNS / name)
    module = build_model(MODELS, saved.settings, alphabet="01", lengths=LENGTHS)
    module = module.computing_in(np.float64, False)
    replicas = range(len(summary["replicas"]["valid/accuracy"]))
    params = (jax.tree.map(operator.itemgetter(index), saved.params) for index in replicas)
    return [formal.Construction(module, own) for own in params]


def main() -> None:
    built, learnt = list(HAND_BUILT.items()), list(LEARNT.items())
    results = {name: [moves(formal.construct(call))] for name, call in size(built, toy=built[:1])}
    results |= {name: list(map(moves, seeds(own))) for name, own in size(learnt, toy=learnt[:1])}
    recording.save_results("hahn_lemma", {"lengths": LENGTHS} | results)
    rows = []
    for name, found in results.items():
        exponents = np.diff(np.log(found))[:, -1] / np.diff(np.log(LENGTHS))[-1]
        medians = (f"{move:.2g}" for move in np.median(found, 0))
        rows.append([name, *medians, f"{round(np.median(exponents), 2) + 0:.2f}"])
    header = ["Model", *(f"Length {n:,}" for n in LENGTHS), "Exponent"]
    recording.publish_table("hahn_lemma", header, rows)


if __name__ == "__main__":
    main()

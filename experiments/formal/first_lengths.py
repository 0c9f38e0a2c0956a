"""FIRST trained on short strings and tested at length 1000, with and without ln n, for 20 seeds.

python -m experiments.formal.first_lengths                           # lengths 10 and 30
python -m experiments.formal.first_lengths --lengths 10 30 100 300   # all of the paper's, in hours
"""

import argparse

import numpy as np

from experiments import recording
from experiments.sizes import size

SCALINGS = ("sqrt_d", "log_n")
STEPS = size(100_000, toy=2)
REPLICATION = {
    "sqrt_d": {10: 0.513, 30: 0.733, 100: 0.889, 300: 0.974},
    "log_n": {10: 0.976, 30: 1.0, 100: 1.0, 300: 1.0},
}
"""The mean of 20 runs, from the logs of giacomocamposampiero/palindrome-transformer."""


def run(length: int, scaling: str) -> dict:
    overrides = {"train_length": length, "attention.scaling": scaling, "steps": STEPS}
    summary = recording.train_formal(
        f"first_{length}_{scaling}",
        "first",
        overrides | {"eval_every": STEPS, "checkpoint_every": 4000},
    )
    return {
        **{
            metric: summary["replicas"][metric]
            for metric in ("valid/accuracy", "test/accuracy", "test/bits")
        },
        "accuracy_by_length": summary["curves"]["test/accuracy_by_length"],
    }


def cells(accuracies: list[float]) -> list[str]:
    solved = sum(accuracy >= 0.99 for accuracy in accuracies)
    return [f"{np.mean(accuracies):.3f}", f"{min(accuracies):.2f}", str(solved)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual, known = size([10, 30], toy=[10]), list(REPLICATION["log_n"])
    parser.add_argument("--lengths", type=int, nargs="+", choices=known, default=usual)
    trained = parser.parse_args().lengths
    runs = {(n, scaling): run(n, scaling) for n in trained for scaling in SCALINGS}
    recording.save_results("first_lengths", {f"{n} {s}": found for (n, s), found in runs.items()})
    header = ["Train length", "Scaling", "Accuracy", "Worst seed", "Seeds solved"]
    rows = [
        [n, f"`{scaling}`", *cells(found["test/accuracy"]), f"{REPLICATION[scaling][n]:.3f}"]
        for (n, scaling), found in runs.items()
    ]
    recording.publish_table("first_lengths", [*header, "The replication's accuracy"], rows)

    figure, axes = recording.panels(1, len(trained), sharex=True, sharey=True)
    for panel, n in zip(axes, trained, strict=True):
        for scaling, color in zip(SCALINGS, ("C0", "C1"), strict=True):
            curve = runs[n, scaling]["accuracy_by_length"]
            lengths, seeds = [int(length) for length in curve], np.array(list(curve.values()))
            panel.plot(lengths, seeds, color=color, alpha=0.2, linewidth=0.8)
            panel.plot(lengths, seeds.mean(1), "o-", color=color, linewidth=2.2, label=scaling)
        panel.set(xscale="log", xlabel="test length", title=f"Trained at length {n}")
    axes[0].set_ylabel("accuracy (mean and each seed)")
    axes[-1].legend(loc="lower left")
    recording.save_figure("first_lengths", figure)


if __name__ == "__main__":
    main()

"""FIRST trained at length 10 and tested at 1000 under every scaling and normaliser, for 20 seeds.

python -m experiments.formal.first_variants
"""

import numpy as np

from experiments import recording
from experiments.sizes import size
from softmax_lab import attention

ARGUMENTS = {
    "clipped_log_n": ["clipped_log_n(train_length=11)"],  # CLS and ten bits.
    "cosine": ["cosine", "cosine(gain=2, log_n=True)"],
}


def run(key: str, variant: str) -> dict:
    name = "".join(character if character.isalnum() else "_" for character in variant).strip("_")
    overrides = {key: variant, "test_strings": 20, "steps": 5000}
    replicas = recording.train_formal(f"first_variant_{name}", "first", overrides)["replicas"]
    return {metric: replicas[metric] for metric in ("valid/accuracy", "test/accuracy")}


def main() -> None:
    scalings = [call for name in attention.scaling_names() for call in ARGUMENTS.get(name, [name])]
    # The config's model is an encoder, and stick-breaking needs causality.
    normalizers = [
        n for n in attention.normalizer_names() if n not in ("softmax", "stick_breaking")
    ]
    runs = {
        variant: run("attention.scaling", variant) for variant in size(scalings, toy=scalings[:1])
    }
    runs |= {
        variant: run("attention.normalizer", variant)
        for variant in size(normalizers, toy=normalizers[:1])
    }
    recording.save_results("first_variants", runs)

    figure, (panel,) = recording.panels(1, 1)
    figure.set_size_inches(7.4, 4.6)
    for row, (variant, found) in enumerate(runs.items()):
        seeds, color = found["test/accuracy"], "C0" if variant in scalings else "C2"
        panel.plot(seeds, row + np.linspace(-0.3, 0.3, len(seeds)), ".", color=color, alpha=0.5)
        panel.plot(np.mean(seeds), row, "k|", markersize=14, markeredgewidth=2)
    panel.set_yticks(range(len(runs)), list(runs))
    panel.invert_yaxis()
    panel.set_xlabel("accuracy at length 1000: each seed, and their mean")
    panel.set_title("Scalings with softmax (blue), normalisers with sqrt_d (green)", fontsize=10)
    recording.save_figure("first_variants", figure)


if __name__ == "__main__":
    main()

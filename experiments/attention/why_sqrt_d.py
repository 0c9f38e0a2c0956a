"""Why scores are divided by √d: on random vectors, and then in training with a wide head.

python -m experiments.attention.why_sqrt_d
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from experiments import recording
from experiments.sizes import size
from softmax_lab import attention, tasks
from softmax_lab.tasks.task import History
from softmax_lab.training.resuming import open_run

SCALINGS = size(["none", "sqrt_d", "mup"], toy=["sqrt_d"])
DIMS = size([4, 16, 64, 256, 1024, 4096], toy=[4, 16])
QUERIES, KEYS = 512, 64
PERCENTILES = np.arange(5, 100, 5)
WIDTH, SEEDS = size(256, toy=16), 5
TRAINING = {
    "model": f"transformer(width={WIDTH}, layers=1, heads=1, ffn_width=64, positions=learnt, "
    "max_positions=31)",
    "train_length": 30,
    "test_length": 30,
    "replicas": SEEDS,
    "steps": 600,
    "batch_size": 4,
    "log_every": 20,
}


def on_random_vectors(scaling: str) -> dict[str, list[float]]:
    """The mean of each diagnostic at each d, for entries drawn from N(0, 1)."""
    measure = jax.jit(lambda q, k: attention.diagnose(q, k, scaling=scaling))
    found = []
    for dim in DIMS:
        random = np.random.default_rng(dim)
        q, k = (random.standard_normal((8, n, 1, dim), np.float32) for n in (QUERIES // 8, KEYS))
        found.append(measure(q, k))
    return {name: [float(np.mean(at[name])) for at in found] for name in found[0]}


def gradient_norms(name: str) -> np.ndarray:
    """The norm of the query weights' gradient at initialisation, for 64 strings from each seed."""
    run = open_run(str(recording.RUNS / name))
    task = tasks.build(run.settings, History(run, open_run))

    def of_seed(key: Any) -> Any:
        params = task.init(key)

        def norm(key: Any) -> Any:
            batch = jax.tree.map(lambda leaf: leaf[:1], task.batch((), key, jnp.int32(0)))
            _, grads, _ = task.loss_and_grad((), params, (), batch, key)
            return optax.tree.norm(grads["transformer"]["layer_0"]["attention"]["query"])

        return jax.lax.map(norm, jax.random.split(key, 64))

    return np.ravel(jax.lax.map(of_seed, jax.random.split(jax.random.key(0), SEEDS)))


def in_training(scaling: str) -> dict[str, Any]:
    name = f"wide_head_{scaling}"
    overrides = TRAINING | {"attention.scaling": scaling}
    replicas = recording.train_formal(name, "first", overrides)["replicas"]
    return {
        "loss": recording.history(name, "train/loss"),
        "accuracy": replicas["test/accuracy"],
        "bits": replicas["test/bits"],
        "gradient_percentiles": np.percentile(gradient_norms(name), PERCENTILES),
    }


def main() -> None:
    vectors = {scaling: on_random_vectors(scaling) for scaling in SCALINGS}
    trained = {scaling: in_training(scaling) for scaling in SCALINGS}
    recording.save_results(
        "why_sqrt_d", {"dims": DIMS} | vectors | {f"trained {s}": r for s, r in trained.items()}
    )
    publish(vectors, trained)


def publish(vectors: dict[str, Any], trained: dict[str, Any]) -> None:
    names = ["score_variance", "score_range", "max_weight", "entropy", "softmax_jacobian_norm"]
    recording.publish_table(
        "random_vectors",
        [f"At d = {DIMS[-1]}", *names],
        [[f"`{s}`", *(f"{vectors[s][name][-1]:.3g}" for name in names)] for s in SCALINGS],
    )
    rows = []
    for scaling, run in trained.items():
        norms = np.take(run["gradient_percentiles"], np.searchsorted(PERCENTILES, [5, 50, 95]))
        accuracies = (f"{accuracy:.2f}" for accuracy in run["accuracy"])
        rows.append([f"`{scaling}`", *(f"{norm:.2g}" for norm in norms), *accuracies])
    gradients = ["Gradient norm, 5th percentile", "Median", "95th"]
    seeds = ["Accuracy, seed 0", *(f"Seed {seed}" for seed in range(1, SEEDS))]
    recording.publish_table("wide_head", ["Scaling", *gradients, *seeds], rows)

    figure, axes = recording.panels(2, 4)
    for scaling, run in trained.items():
        for panel, name in zip(axes, names, strict=False):
            panel.plot(DIMS, vectors[scaling][name], "o-", label=scaling)
            scale = "linear" if name in ("max_weight", "entropy") else "log"
            panel.set(xscale="log", yscale=scale, xlabel="d", title=name)
        axes[5].plot(PERCENTILES, run["gradient_percentiles"])
        axes[6].plot(list(map(int, run["loss"])), list(run["loss"].values()))
    axes[5].set(xlabel="percentile of strings", yscale="log", ylabel="norm at initialisation")
    axes[5].set_title(f"FIRST, d = {WIDTH}: query gradient")
    axes[6].set(xlabel="step", ylabel=f"nats, mean of {SEEDS} seeds", yscale="log")
    axes[6].set_title(f"FIRST, d = {WIDTH}: training loss")
    axes[7].axis("off")
    axes[7].legend(*axes[0].get_legend_handles_labels(), loc="center", title="scaling")
    recording.save_figure("why_sqrt_d", figure)


if __name__ == "__main__":
    main()

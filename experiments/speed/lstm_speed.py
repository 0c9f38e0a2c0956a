"""Times whole LSTM language models, and writes experiments/results/lstm_speed.json.

    python -m experiments.speed.lstm_speed step [--source=FOLDER]   # needs torch==2.13.0
    python -m experiments.speed.lstm_speed scaling   # needs 16 GB of memory, 7 GB of disk

`step` times the training step of lm_ptb in turns with the same step in PyTorch, set up five ways.
`scaling` trains with `sampled` and lazy Adam at V = 10^4 and at 10^6.
"""

import argparse
import functools
import importlib.metadata
import itertools
import json
import math
import os
import platform
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import softmax_lab
from experiments import recording
from experiments.sizes import TOY, size
from softmax_lab import tasks
from softmax_lab.tasks.config import read_settings
from softmax_lab.tasks.task import History
from softmax_lab.training.feed import Prefetcher
from softmax_lab.training.step import Trainer
from softmax_lab.training.trained import open_run

RESULTS = recording.RESULTS / "lstm_speed.json"
ROUNDS, STEPS_PER_ROUND, WARM_UP_STEPS = size(25, toy=1), 6, 3

Steps = Callable[[int], float]
"""Takes that many more steps, and returns the last one's loss."""


def our_steps(trainer: Trainer) -> tuple[Steps, dict[str, Any]]:
    """The very step that `train` runs, and a copy of the parameters that it starts from."""
    device = jnp.zeros(()).sharding
    feed, counter = Prefetcher(trainer, device, device), itertools.count()
    state = jax.jit(trainer.init)(feed.constant, None)
    advance = jax.jit(trainer.advance, donate_argnums=0)

    def steps(count: int) -> float:
        nonlocal state
        for step in itertools.islice(counter, count):
            state, tally = advance(state, feed.at(step), step, step + 1)
        return float(tally.loss_sum)

    return steps, jax.tree.map(np.array, state.params)


def torch_steps(
    trainer: Trainer, params: dict[str, Any], batches: np.ndarray, loss: Any, onednn: bool
) -> Steps:
    """The same model, weights and batches, with a sparse embedding and no needless pass."""
    import torch

    settings, params = trainer.settings, jax.tree.map(torch.tensor, params)
    table = torch.nn.Embedding.from_pretrained(params["input"]["embedding"], False, sparse=True)
    lstm = torch.nn.LSTM(table.embedding_dim, table.embedding_dim, num_layers=2)
    for layer in range(2):
        dense = params["body"][f"input_{layer}"]
        getattr(lstm, f"weight_ih_l{layer}").data.copy_(dense["kernel"].T)
        getattr(lstm, f"weight_hh_l{layer}").data.copy_(params["body"][f"recurrent_{layer}"].T)
        getattr(lstm, f"bias_ih_l{layer}").data.copy_(dense["bias"])
        getattr(lstm, f"bias_hh_l{layer}").requires_grad_(False).zero_()  # We have one bias.
    head = [params["head"][name].requires_grad_() for name in ("embedding", "bias")]
    weights = [*head, *(weight for weight in lstm.parameters() if weight.requires_grad)]
    windows, carry = iter(torch.tensor(batches).long().transpose(1, 2).contiguous()), None

    def steps(count: int) -> float:
        nonlocal carry
        torch.backends.mkldnn.enabled = onednn
        for ids in itertools.islice(windows, count):
            hidden, state = lstm(table(ids[:-1]), carry)
            value = loss(hidden.flatten(0, 1), *head, ids[1:].flatten())
            rows, *grads = torch.autograd.grad(value, [table.weight, *weights])
            with torch.no_grad():
                rows, carry = rows.coalesce(), tuple(part.detach() for part in state)
                flat = [grad.reshape(-1) for grad in (rows.values(), *grads)]
                norm = math.sqrt(sum(grad.dot(grad) for grad in flat))
                rate = settings.learning_rate * min(1, settings.clip_norm / norm)
                torch._foreach_add_(weights, grads, alpha=-rate)
                table.weight.add_(rows, alpha=-rate)
        return value.item()

    return steps


def torch_losses() -> dict[str, Any]:
    """PyTorch's ways to an exact loss."""
    import torch
    from torch.nn import functional

    def plain(hidden: Any, table: Any, bias: Any, targets: Any) -> Any:
        return functional.cross_entropy(functional.linear(hidden, table, bias), targets)

    def chunked(size: int, hidden: Any, table: Any, bias: Any, targets: Any) -> Any:
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=size, chunking_method=None)
        return functional.linear_cross_entropy(
            hidden, table, targets, linear_bias=bias, options=options
        )

    return {
        "cross_entropy": plain,
        "cross_entropy, compiled": torch.compile(plain, disable=bool(TOY)),
        **{f"linear_cross_entropy({n})": functools.partial(chunked, n) for n in (200, 400)},
    }


def time_step(source: str) -> dict[str, Any]:
    """Milliseconds a step, as the median over rounds."""
    import torch

    torch.set_flush_denormal(True)  # As XLA does.
    toy = recording.TOY_LANGUAGE_MODEL | {"model.layers": 2}
    overrides = {"data.source": source, "log_every": 1} | size({}, toy=toy)
    settings = read_settings(softmax_lab.load_config("lm_ptb", overrides))
    task = tasks.build(settings, History(None, open_run))
    trainer = Trainer(task, settings, settings.steps)
    ours, params = our_steps(trainer)
    numbers = np.arange(WARM_UP_STEPS + ROUNDS * (STEPS_PER_ROUND + 1))
    assert task.read
    draws = (task.batch((), jax.random.key(0), number) for number in jnp.asarray(numbers))
    batches = np.stack([task.read(jax.device_get(drawn)) for drawn in draws])
    contenders = {"softmax_lab": ours}
    peers = [(name, loss, True) for name, loss in torch_losses().items()]
    for name, loss, onednn in [*peers, (*peers[0][:2], False)]:
        label = f"torch, {name}, {'oneDNN' if onednn else 'native'} LSTM"
        contenders[label] = torch_steps(trainer, params, batches, loss, onednn)

    losses = {name: steps(WARM_UP_STEPS) for name, steps in contenders.items()}
    np.testing.assert_allclose(list(losses.values()), losses["softmax_lab"], rtol=1e-3)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _, (name, steps) in itertools.product(range(ROUNDS), contenders.items()):
        steps(1)  # The last contender's threads may still be spinning.
        start = time.perf_counter()
        steps(STEPS_PER_ROUND)
        times[name].append(1000 * (time.perf_counter() - start) / STEPS_PER_ROUND)
    medians = {name: round(statistics.median(values), 2) for name, values in times.items()}
    best = min((name for name in medians if name != "softmax_lab"), key=medians.__getitem__)
    ratios = np.divide(times[best], times["softmax_lab"])
    return {
        "tokens_per_step": task.tokens_per_step,
        "milliseconds": medians,
        "best_peer": best,
        "speed_up": round(medians[best] / medians["softmax_lab"], 2),
        "quartiles_of_rounds": np.quantile(ratios, [0.25, 0.75]).round(2).tolist(),
        "torch": torch.__version__,
    }


def time_scaling() -> dict[str, Any]:
    """Tokens a second of two whole runs, by their own records."""
    overrides = {
        "model": "lstm(width=256, layers=1)",
        "head": "sampled(num_samples=1024)",
        "optimizer": "lazy_adam",
        "learning_rate": 0.002,
        "batch_size": 64,
        "context": 32,
        "steps": 200,
    }
    rates, (small, large) = {}, size((10**4, 10**6), toy=(100, 200))
    for words in (small, large):
        source = recording.TOY_LANGUAGE_MODEL | {"data.source": f"zipf(vocab_size={words})"}
        config = softmax_lab.load_config("lm_quickstart", overrides | source)
        with tempfile.TemporaryDirectory() as workdir:
            softmax_lab.train(config, workdir)
            last = json.loads(Path(workdir, "metrics.jsonl").read_text().splitlines()[-1])
        rates[words] = round(last["step"] * config.batch_size * config.context / last["seconds"])
    ratio = round(rates[large] / rates[small], 2)
    return {"settings": overrides, "tokens_per_second": rates, "ratio": ratio}


def machine() -> dict[str, Any]:
    """What the figures were measured on."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return {
        "processor": model[1] if model else platform.processor(),
        "cores": os.cpu_count(),
        "jax": importlib.metadata.version("jax"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", nargs="?", choices=["step", "scaling"], help="default: both")
    parser.add_argument("--source", default="ptb", help="data.source for `step` (default: ptb)")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")  # Where the peer runs.
    for part in [args.part] if args.part else ["scaling", "step"]:
        result = (time_step(args.source) if part == "step" else time_scaling()) | machine()
        print(json.dumps(result, indent=2))
        earlier = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        RESULTS.parent.mkdir(parents=True, exist_ok=True)
        RESULTS.write_text(json.dumps(earlier | {part: result}, indent=2) + "\n")


if __name__ == "__main__":
    main()

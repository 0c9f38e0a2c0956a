"""The recommender's training speed beside a PyTorch SASRec, and how it grows with the catalogue.

    python -m experiments.speed.recommender EVENTS_FILE

PyTorch's model has our sizes, dropout, tied table, dense Adam and sampled loss. It reads rows of 50
that are padded on the right, 128 users at a time, and computes the loss only at real events.
"""

import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch

import softmax_lab
from experiments import recording
from experiments.sizes import TOY, size
from softmax_lab.data import events
from softmax_lab.tasks.config import read_settings
from softmax_lab.training.feed import Prefetcher
from softmax_lab.training.plan import make_plan
from softmax_lab.training.run_folder import RunFolder, read_rows

WIDTH, CONTEXT, USERS, SAMPLES, STEPS = 64, 50, 128, 1024, size(40, toy=2)
_PREPARE = """
import sys
from softmax_lab.tasks.config import read_settings
from softmax_lab.tasks import History, build
build(read_settings({"task": "next_item", "data": {"source": sys.argv[1]}}), History(None, None))
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def ours(**keys: Any) -> float:
    """Events per second, after the first steps."""
    keys |= {"steps": 3 * STEPS, "log_every": STEPS, "valid_users": 8}
    with tempfile.TemporaryDirectory() as folder:
        softmax_lab.train(softmax_lab.load_config("next_item", keys), folder)
        return read_rows(Path(folder, "metrics.jsonl"))[1]["train/tokens_per_second"]


def theirs(data: events.Histories) -> float:
    """Events per second, likewise."""
    table, positions = (torch.nn.Embedding(n, WIDTH) for n in (len(data.items), CONTEXT))
    layer = torch.nn.TransformerEncoderLayer(
        WIDTH, 1, WIDTH, 0.5, batch_first=True, norm_first=True
    )
    layer.self_attn.dropout = 0.0  # Ours has none on the attention weights.
    body = torch.nn.TransformerEncoder(layer, 2, torch.nn.LayerNorm(WIDTH), False)
    optimizer = torch.optim.Adam(
        torch.nn.ModuleList([table, positions, body]).parameters(), fused=True
    )
    q = torch.tensor(np.bincount(data.ids, minlength=len(data.items)) ** 0.75 + 1e-9).float()
    causal = torch.nn.Transformer.generate_square_subsequent_mask(CONTEXT)
    rows = np.full((len(data.bounds) - 1, CONTEXT + 1), -1)
    for row, (start, end) in zip(rows, itertools.pairwise(data.bounds), strict=True):
        own = data.ids[start : end - 2][-CONTEXT - 1 :]
        row[: len(own)] = own
    count, seconds = 0, 0.0
    for step in range(2 * STEPS):
        ids, start = (
            torch.tensor(rows[np.random.randint(len(rows), size=USERS)]),
            time.perf_counter(),
        )
        real, vectors = ids[:, 1:] >= 0, table(ids[:, :-1].clamp(0)) + positions.weight
        hidden, targets = body(vectors, causal, is_causal=True)[real], ids[:, 1:][real]
        samples = torch.multinomial(q, SAMPLES, replacement=True)
        others = hidden @ table(samples).T - torch.log(SAMPLES * q[samples] / q.sum())
        own = (hidden * table(targets)).sum(1, keepdim=True)
        optimizer.zero_grad()
        (torch.cat([own, others], 1).logsumexp(1) - own[:, 0]).mean().backward()
        optimizer.step()
        if step >= STEPS:
            count, seconds = count + len(targets), seconds + time.perf_counter() - start
    return count / seconds


def write(path: Path, users: int, items: int) -> str:
    """Generated events, in which every item occurs."""
    data = events.generated(users=users, items=items)
    data.ids[-items:] = np.arange(items)
    with path.open("w") as file:
        file.write("user,item,timestamp\n")
        file.writelines(f"{i // 10},{item},{i % 10}\n" for i, item in enumerate(data.ids.tolist()))
    return str(path)


def step_milliseconds(source: str) -> float:
    """A row-sparse step alone, since ranking a million items for every user takes far longer."""
    settings = read_settings(
        {"task": "next_item", "optimizer": "lazy_adam"}, {"data.source": source}
    )
    with tempfile.TemporaryDirectory() as folder:
        plan = make_plan(settings, RunFolder.at(folder))
    with Prefetcher(plan.trainer, *[plan.placement.sharding()] * 2) as feed:
        state, advance = (
            jax.jit(plan.trainer.init)(feed.constant, None),
            plan.step.lower().compile(),
        )
        times = []
        for step in np.arange(2 * STEPS, dtype=np.int32):
            start = time.perf_counter()
            state, _ = jax.block_until_ready(advance(state, feed.at(int(step)), step, step + 1))
            times.append(time.perf_counter() - start)
    return 1e3 * float(np.median(times))


def main() -> None:
    source = "" if TOY else sys.argv[1]
    speeds = (
        ours(**{"data.source": source}),
        theirs(events.load(events.EventSettings(source=source))),
    )
    users, items = size((10**6, 10**6), toy=(1000, 1000))
    with tempfile.TemporaryDirectory() as folder:
        small = write(Path(folder, "small.csv"), users // 100, items // 100)
        large, start = write(Path(folder, "large.csv"), users, items), time.perf_counter()
        peak = int(subprocess.check_output([sys.executable, "-c", _PREPARE, large])) / 1e6 * 1.024
        seconds, steps = time.perf_counter() - start, list(map(step_milliseconds, (small, large)))
    rows = [
        ["Events per second on Amazon Beauty: ours, PyTorch's", "{:,.0f}, {:,.0f}".format(*speeds)],
        ["Preparing 10⁷ events of 10⁶ items from a CSV file", f"{seconds:.0f} s, {peak:.2f} GB"],
        ["A step with `lazy_adam`, at 10⁴ and at 10⁶ items", "{:.1f} ms, {:.1f} ms".format(*steps)],
    ]
    recording.publish_table("recommender_speed", ["Work", "Measured"], rows)


if __name__ == "__main__":
    main()

"""Kills a training run with SIGKILL at 20 random moments, and checks where it ends.

    python -m experiments.checks.random_kills

The run saves every few steps, so many kills land in a save. The exit code is 1 unless its weights
and logged values are bit for bit those of an unbroken run, with each step logged once.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from experiments.sizes import size
from softmax_lab.training.resuming import open_run

KILLS = size(20, toy=1)
SETTINGS = {
    "model": "lstm(width=32, layers=1, dropout=0.1)",
    "head": "sampled(num_samples=32)",
    "batch_size": 8,
    "context": 16,
    "steps": size(600, toy=100),
    "log_every": 3,
    "eval_every": 25,
    "checkpoint_every": 10,
}


def start(workdir: Path) -> subprocess.Popen[bytes]:
    """Always the same command."""
    settings = SETTINGS | {"data.source": workdir.parent / "corpus.txt"}
    command = [sys.executable, "-m", "softmax_lab", "train", "--config=lm_quickstart"]
    command += [f"--workdir={workdir}", *(f"--config.{k}={v}" for k, v in settings.items())]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)


def kill_at_random(workdir: Path, chance: random.Random) -> bool:
    """Starts the run and kills it soon after its first write. Tells whether it was still going."""
    summary = workdir / "summary.json"

    def version() -> int:
        return summary.stat().st_mtime_ns if summary.exists() else 0

    before = version()
    with start(workdir) as process:
        while version() == before and process.poll() is None:
            time.sleep(0.002)
        time.sleep(chance.uniform(0, size(0.8, toy=0.1)))
        process.kill()
        process.communicate()
    return process.returncode == -9


def finish(workdir: Path) -> tuple[list[bytes], list[dict]]:
    """Runs to the end, and returns the weights and every logged value that is not a time."""
    with start(workdir) as process:
        errors = process.communicate()[1]
    if process.returncode:
        sys.exit(errors.decode())
    rows = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    weights = [leaf.tobytes() for leaf in jax.tree.leaves(open_run(workdir).params)]
    return weights, [{k: v for k, v in row.items() if "second" not in k} for row in rows]


def main() -> int:
    with tempfile.TemporaryDirectory() as temporary:
        root, chance = Path(temporary), random.Random(0)
        words = np.random.default_rng(0).zipf(1.2, (2000, 12)) % 1001
        (root / "corpus.txt").write_text("\n".join(" ".join(map(str, line)) for line in words))
        unbroken = finish(root / "unbroken")
        killed = in_a_save = 0
        for _ in range(KILLS):
            killed += kill_at_random(root / "killed", chance)
            in_a_save += (root / "killed" / "checkpoints" / "partial").exists()
        same = finish(root / "killed") == unbroken
    print(f"{killed} kills, {in_a_save} of them in a save. Same as the unbroken run: {same}.")
    return 0 if same and killed == KILLS else 1


if __name__ == "__main__":
    sys.exit(main())

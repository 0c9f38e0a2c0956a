"""Runs each script of the index at its toy size, to show that it still works.

    python -m experiments.checks.toy_runs [NAME ...]   # such as formal.scratchpad

All that the scripts write goes to a temporary folder. One that needs a peer which is not installed
is skipped. The exit code is 1 if any fails.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
OWN_TARGET = ("checks.toy_runs", "checks.h100")
WITHOUT_A_TOY_SIZE = ("checks.strided_perplexity", "speed.fine_tuning")
MISSING_PEER = re.compile(r"ModuleNotFoundError: No module named '(torch|entmax|transformers)'")


def indexed() -> list[str]:
    """The scripts in the tables of experiments/README.md."""
    index = (ROOT / "experiments" / "README.md").read_text("utf-8")
    return re.findall(r"^\| `(\w+\.[\w.]+)`", index, re.MULTILINE)


def run(name: str, folder: str) -> str:
    """What became of one script. Its output is shown only if it fails."""
    settings = {"SOFTMAX_LAB_TOY": folder, "SOFTMAX_LAB_CACHE": f"{folder}/cache"}
    finished = subprocess.run(
        [sys.executable, "-m", f"experiments.{name}"],
        cwd=ROOT,
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if not finished.returncode:
        return "passed"
    if missing := MISSING_PEER.search(finished.stdout):
        return f"skipped: needs {missing[1]}"
    print(finished.stdout)
    return "FAILED"


def main(names: list[str]) -> int:
    outcomes = []
    with tempfile.TemporaryDirectory(prefix="softmax_lab_toy_") as folder:
        for name in names or [
            name for name in indexed() if name not in OWN_TARGET + WITHOUT_A_TOY_SIZE
        ]:
            start = time.perf_counter()
            outcomes.append(run(name, folder))
            print(f"{name:36}{time.perf_counter() - start:5.0f} s  {outcomes[-1]}", flush=True)
    return int("FAILED" in outcomes)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

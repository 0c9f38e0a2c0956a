"""The suite compiles at XLA's lowest level. A few tests run again at the level that users get."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = {
    "heads/test_exact.py": "confident_tokens and cache_tiles",
    "attention/test_kernels.py": "bfloat16_gradients_of_confident_rows",
    "tasks/language_model/test_task.py": "a_run_learns_a_text",
}


@pytest.mark.slow
def test_the_loss_attention_and_a_training_hold_when_optimised():
    files = [Path(__file__).parent / name for name in TESTS]
    chosen = " or ".join(f"({words})" for words in TESTS.values())
    command = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", *files, "-k", chosen]
    found = subprocess.run(
        command, env=os.environ | {"XLA_FLAGS": ""}, capture_output=True, text=True
    )
    assert found.returncode == 0, found.stdout
    assert all(f"{name}::" in found.stdout for name in TESTS)

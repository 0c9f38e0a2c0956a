"""Settings that must be made before JAX starts, and that subprocesses inherit."""

import os
import tempfile

from jaxtyping import install_import_hook

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
# The suite's time is compile time, and its arrays are tiny.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")
_CACHE = tempfile.TemporaryDirectory(prefix="softmax_lab_tests_")
os.environ["SOFTMAX_LAB_CACHE"] = _CACHE.name

install_import_hook(
    ["softmax_lab.heads", "softmax_lab.attention", "softmax_lab.optim"], "beartype.beartype"
)


def pytest_unconfigure():
    _CACHE.cleanup()

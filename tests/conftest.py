"""Settings that must be made before JAX starts, and that subprocesses inherit.

The suite's arrays are tiny, so its time goes into compiling. `XLA_FLAGS= make test` compiles as a
user's program does, several times more slowly.
"""

import collections
import gc
import os
import tempfile

import pytest
from jaxtyping import install_import_hook

from tests import compiler, typechecker

_SCRATCH = tempfile.TemporaryDirectory(prefix="softmax_lab_tests_")
os.environ["SOFTMAX_LAB_CACHE"] = _SCRATCH.name
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")
os.environ.setdefault("XLA_FLAGS", compiler.QUICK_FLAGS)
# Each run starts with an empty cache. Its workers inherit the folder, so nothing compiles twice.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{_SCRATCH.name}/compiled")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

# Tracing makes millions of objects that live on in JAX's caches, and each collection walks them.
gc.set_threshold(100_000, 20, 100)

install_import_hook(
    ["softmax_lab.heads", "softmax_lab.attention", "softmax_lab.optim"],
    f"{typechecker.__name__}.check",
)


QUICK_TESTS = 2


def pytest_addoption(parser):
    purpose = f"run only one case of the first {QUICK_TESTS} tests of each file, unless marked slow"
    parser.addoption("--quick", action="store_true", help=purpose)
    parser.addoption("--all", action="store_true", help="run the exhaustive tests and all cases")


def _is_usual(item, seen):
    """Whether a test runs without `--all`. A thinned test runs a fixed, even share of its cases."""
    thinned, test = item.get_closest_marker("thinned"), (item.path, item.originalname)
    seen[test] += 1
    if thinned:
        # Multiples of the golden ratio fall in step with no axis of the parameters.
        return (seen[test] - 1) * 0.618034 % 1 < 1 / thinned.args[0]
    return not item.get_closest_marker("exhaustive")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Puts the tests that share the heads' programs first, where they stay with one worker.

    The cache spares a second worker the compiling, but not the tracing.
    """
    if not config.getoption("all"):
        seen = collections.Counter()
        items[:] = [item for item in items if _is_usual(item, seen)]
    if config.getoption("quick"):
        files = collections.defaultdict(dict)
        for item in items:
            if not item.get_closest_marker("slow"):
                files[item.path].setdefault(item.originalname, item)
        items[:] = [item for own in files.values() for item in [*own.values()][:QUICK_TESTS]]
    items.sort(key=lambda item: "small_tiles" not in item.fixturenames)


@pytest.fixture(autouse=True)
def _without_earlier_imports(monkeypatch):
    """A command's `--import` lasts for its process, which the tests share."""
    monkeypatch.setattr("softmax_lab.variants.IMPORTED", {})


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """Collects each test's garbage, so that later collections need not walk what it has left."""
    if nextitem and nextitem.path.parent != item.path.parent:
        import jax  # It reads the settings above as it is imported.

        # Folders share few programs, and each lowering that is kept slows down all later ones.
        jax.clear_caches()
        gc.unfreeze()
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    _SCRATCH.cleanup()

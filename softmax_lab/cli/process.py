"""What a command sets for its whole process: the allocator, JAX's cache, and how warnings look."""

import contextlib
import ctypes
import logging
import os
import platform
import sys
import warnings
from collections.abc import Callable, Iterator

import platformdirs

from softmax_lab.terminal import say

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.


def keep_freed_memory() -> None:
    """Tells glibc to reuse large blocks. Call it before JAX starts its threads.

    By default a block over 32 MB goes back to the kernel when it is freed, so each step pays a page
    fault for every 4 kB of XLA's temporaries. It holds for the whole process, so the commands call
    this and the library does not.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)  # Never.
        mallopt(_M_ARENA_MAX, 1)  # Other threads' arenas cannot hold a block over 64 MB.


def configure_libraries() -> None:
    """Turns JAX's compile cache on and its notices off, unless the user has chosen otherwise."""
    cache = platformdirs.user_cache_path("softmax_lab")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache / "compiled"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # With that cache JAX turns on XLA's own for a GPU, to which a failed write is fatal.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES", "none")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


_BACK_ENDS = "jax._src.xla_bridge"
"""The logger through which JAX says that it found an accelerator and goes on without it."""


@contextlib.contextmanager
def warnings_as_lines() -> Iterator[None]:
    """Within this context, each warning is shown once, and none is an error."""
    shown: set[str] = set()

    def show(message: object, *origin: object) -> None:
        line = " ".join(str(message).split())
        if line not in shown:
            shown.add(line)
            say(f"Warning: {line}")

    logger, handler = logging.getLogger(_BACK_ENDS), _BackEndHandler(show)
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        if "ignore" not in sys.warnoptions:
            warnings.simplefilter("always", UserWarning)
        # An entry that another run is still writing, or a cache that is read-only, only costs time.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
        warnings.showwarning = show  # type: ignore[assignment]
        stack.callback(setattr, logger, "propagate", logger.propagate)
        stack.callback(logger.setLevel, logger.level)
        stack.callback(logger.removeHandler, handler)
        logger.propagate = False
        logger.setLevel(logging.WARNING)
        logger.addHandler(handler)
        yield


class _BackEndHandler(logging.Handler):
    def __init__(self, show: Callable[[str], None]) -> None:
        super().__init__()
        self._show = show

    def emit(self, record: logging.LogRecord) -> None:
        if sys.modules["jax"].config.jax_platforms != "cpu":
            cause = f": {record.exc_info[1]}" if record.exc_info else ""
            self._show(
                f"{record.getMessage()}{cause}".rstrip(".")
                + ". JAX_PLATFORMS=cuda or tpu refuses to go on without the accelerator."
            )

"""Keeps a CPU step's temporary memory from one step to the next."""

import ctypes
import platform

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

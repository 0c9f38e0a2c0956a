import platform
import subprocess
import sys

import pytest

FAULTS = """
import resource, sys, threading
from softmax_lab.cli.process import keep_freed_memory
if sys.argv[1] == "keep":
    keep_freed_memory()
def step():
    thread = threading.Thread(target=lambda: b"x" * 80_000_000)
    thread.start()
    thread.join()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
step()
print(-step() + step())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc has mallopt.")
def test_a_large_block_is_reused_without_page_faults():
    default, kept = (
        int(subprocess.check_output([sys.executable, "-c", FAULTS, mode])) for mode in ("", "keep")
    )
    assert kept < default / 4

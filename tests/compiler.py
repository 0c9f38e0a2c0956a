"""How XLA compiles for the CPU in the tests."""

from importlib.metadata import version

# jaxlib 0.10 still has the code generator that came before its fusion emitters, which compiles in
# a third of the time. This option changes only the generator, so a program's buffers are a user's.
# `--xla_cpu_use_fusion_emitters=false` would also turn each scatter into a loop.
_OLD_EMITTERS = "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"

QUICK_FLAGS = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
) + (f" {_OLD_EMITTERS}" if version("jaxlib").startswith("0.10.") else "")

FOR_LONG_RUNS = {"xla_backend_optimization_level": 2}
"""Compiler options for the rare program that would take longer to run than to optimise."""

"""Trains a config. The same command resumes a run that was stopped."""

import argparse
import contextlib
import os
import shlex
import sys

from softmax_lab.cli import flags, hosts
from softmax_lab.errors import ExitCode
from softmax_lab.terminal import format_metrics, note_upper_bound, plain, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    flags.add_workdir(parser)
    hosts.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    hosts.join(args)
    from softmax_lab import load_config, train

    config = load_config(args.config, args.overrides)
    if config.get("replicas", 1) > 1 and config.devices != 1 and not args.coordinator:
        _split_cpu(config.replicas)
    summary = train(config, args.workdir)
    if not args.process_id:
        _show(summary, args.workdir)
    return ExitCode[summary["status"].upper()]


def _split_cpu(replicas: int) -> None:
    """Makes each core a device: on one device, the tiny steps of replicas would use one core."""
    import jax

    chosen = (
        "device_count" in os.environ.get("XLA_FLAGS", "") or "JAX_NUM_CPU_DEVICES" in os.environ
    )
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    if not chosen:
        with contextlib.suppress(RuntimeError):  # A file given to --import has started JAX.
            jax.config.update("jax_num_cpu_devices", min(replicas, cores))


def _show(summary: dict, workdir: str) -> None:
    step = summary["step"]
    if summary["status"] == "interrupted":
        say(f"Interrupted and saved at step {step}. Run the same command to resume.")
    elif summary["status"] == "diverged":
        say(
            f"The run diverged at step {step}: its loss or weights are not finite, or a score is "
            "NaN. Any earlier checkpoint is kept. Lower learning_rate or set clip_norm, in another "
            "workdir."
        )
    else:
        if diverged := summary.get("diverged_replicas"):
            say(f"Warning: the replicas {diverged} diverged, and are left out of the means.")
        note_upper_bound(summary)
        texts = [f"{name}: {text}" for name, text in summary["texts"].items()]
        tensorboard = shlex.join(["tensorboard", "--logdir", workdir])
        print(plain("\n\n".join([format_metrics(summary["metrics"]), *texts, tensorboard])))

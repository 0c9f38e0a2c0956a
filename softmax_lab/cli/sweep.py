"""Trains many settings of one config. The same command skips what finished and resumes the rest."""

import argparse
import collections
import shlex
from collections.abc import Iterable
from pathlib import Path

from softmax_lab.cli import flags
from softmax_lab.errors import ExitCode, InputError, require
from softmax_lab.terminal import plain, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    flags.add_workdir(parser, "the folder that gets a subfolder for each run")
    parser.add_argument(
        "--grid",
        action="append",
        default=[],
        metavar="'KEY=(A, B)'",
        help="an axis, crossed with the others and with the config's get_sweep(); may be repeated",
    )
    parser.add_argument(
        "--parallel", type=int, metavar="N", help="runs at once (default: 1; on Slurm, all)"
    )
    parser.add_argument("--slurm", action="store_true", help="submit the runs as a job array")
    parser.add_argument(
        "--sbatch", default="", metavar="OPTIONS", help="such as --sbatch='--gpus=1 --time=4:00:00'"
    )
    parser.add_argument("--dry_run", action="store_true", help="check and list the runs only")


def run(args: argparse.Namespace) -> int:
    require(args.parallel is None or 1 <= args.parallel <= 10_000, "--parallel is from 1 to 10000.")
    require(args.slurm or not args.sbatch, "--sbatch has no effect without --slurm. Add that.")
    import jax

    jax.config.update("jax_platforms", "cpu")  # Accelerators are left free for the points.
    from softmax_lab import variants
    from softmax_lab.studies import local_runner, slurm, sweep
    from softmax_lab.studies.points import read_points
    from softmax_lab.training.run_folder import RunFolder, locked

    workdir, parallel = RunFolder.at(args.workdir).path, args.parallel or 1
    imported = set(variants.USER_CODE)
    points = read_points(args.config, args.overrides, args.grid, workdir)
    # A point is trained from its settings, so it must import a config that registers variants.
    imports = [*args.imports, *([args.config] if variants.USER_CODE.keys() - imported else [])]
    options, command = _split(args.sbatch), sweep.train_command(imports)
    slots: list[dict[str, str]] = [{}]
    room = None
    if args.slurm and not args.dry_run:
        slurm.require_sbatch()
    elif not args.slurm:
        machine = local_runner.Machine.probe()
        slots, room = machine.slots(parallel), machine.room(parallel)

    say(f"Checking {len(points)} run{'s' * (len(points) > 1)}.")
    statuses = sweep.validate(points, workdir, room)
    pending = [point for point in points if statuses[point.name] == "pending"]
    names = [point.name for point in pending]
    script = slurm.job_script(names, workdir, command, parallel=args.parallel)
    if args.slurm:
        slurm.require_free(workdir)
    if args.dry_run:
        print("\n".join(f"{status:8}  {name}" for name, status in statuses.items()))
        if args.slurm and pending:
            print(plain(f"\n{script}"), end="")
        return ExitCode.FINISHED

    with locked(workdir):
        for point in pending:
            sweep.prepare(point, workdir)
        if args.slurm and pending:
            job = slurm.submit(script, workdir, options)
            print(plain(f"Submitted {len(pending)} of {len(points)} runs as the job array {job}."))
            return ExitCode.FINISHED
        say(f"Running {len(pending)}, skipping {len(points) - len(pending)}.")
        ends = local_runner.run_points([workdir / name for name in names], command, slots)
        statuses |= _follow(ends, len(names), sweep.LOG)
    counts = collections.Counter(statuses.values())
    print(", ".join(f"{count} {status}" for status, count in counts.items()) + ".")
    print(plain(shlex.join(["softmax-lab", "report", args.workdir])))
    print(plain(shlex.join(["tensorboard", "--logdir", args.workdir])))
    return ExitCode.FINISHED if set(counts) == {"finished"} else ExitCode.FAILED


def _split(options: str) -> list[str]:
    try:
        return shlex.split(options)
    except ValueError as error:
        raise InputError(f"Cannot read --sbatch={options!r}: {error}.") from error


def _follow(ends: Iterable[tuple[Path, int]], total: int, log: str) -> dict[str, str]:
    """Reports each point as it ends, and returns the statuses by name."""
    known = (ExitCode.FINISHED, ExitCode.DIVERGED, ExitCode.INTERRUPTED)
    statuses = {}
    for done, (folder, code) in enumerate(ends, 1):
        statuses[folder.name] = ExitCode(code).name.lower() if code in known else "failed"
        detail = "" if code in known else f" (exit code {code}; see {folder / log})"
        say(f"[{done}/{total}] {statuses[folder.name]}  {folder.name}{detail}")
    return statuses

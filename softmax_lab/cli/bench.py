"""Times how each head trains and predicts at a config's corpus and width, on this device."""

import argparse
from pathlib import Path

from softmax_lab.cli import flags
from softmax_lab.errors import local_path
from softmax_lab.terminal import plain

UNNAMED_PLOT = Path("bench.png")
"""Unlike a name that the user gives, this one steps aside for another program's file."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    parser.add_argument(
        "--head",
        dest="specs",
        action="append",
        default=[],
        metavar="CALL_STRING",
        help="time only this head, beside full; may be repeated",
    )
    parser.add_argument(
        "--counts", metavar="FILE", help="each id's frequency, one a line, in place of the corpus"
    )
    parser.add_argument(
        "--plot", metavar="FILE", default=UNNAMED_PLOT, help="where the plot goes (%(default)s)"
    )


def run(args: argparse.Namespace) -> int:
    from softmax_lab.studies.bench import bench, default_plot
    from softmax_lab.tasks.config import config_in, read_file, read_settings

    bench(
        read_settings(config_in(read_file(args.config), args.config), args.overrides),
        specs=args.specs,
        counts_file=args.counts,
        plot=default_plot() if args.plot is UNNAMED_PLOT else local_path(args.plot, "file"),
        show=lambda line: print(plain(line), flush=True),
    )
    return 0

"""Compares the runs under a folder, and writes tables (Markdown, LaTeX, CSV) and figures there."""

import argparse

from softmax_lab.errors import require
from softmax_lab.terminal import plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a sweep's folder, or any folder of runs")
    parser.add_argument(
        "--metric",
        metavar="NAME",
        action="append",
        default=[],
        help="a column of the tables, such as test/accuracy, 'valid/*' or test/accuracy@100 "
        "(may be repeated; default: the held-out scores and the speed)",
    )
    parser.add_argument(
        "--baseline",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="adds each row's differences, paired by seed, from the runs with this setting",
    )
    parser.add_argument(
        "--format", choices=("png", "pdf"), default="png", help="the figures' file format"
    )
    parser.add_argument(
        "--longest",
        action="store_true",
        help="write the longest length at which each variant is accurate on each task",
    )


def run(args: argparse.Namespace) -> int:
    from softmax_lab.studies.longest_report import write_longest
    from softmax_lab.studies.report import write_report

    if args.longest:
        require(not (args.metric or args.baseline), "--longest takes no --metric or --baseline.")
        shown = write_longest(args.folder, format=args.format)
    else:
        shown = write_report(
            args.folder, metrics=args.metric, baseline=args.baseline, format=args.format
        )
    print(plain(shown))
    return 0

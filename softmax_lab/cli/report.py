"""Compares the runs under a folder, and writes report.md, report.csv and figures there."""

import argparse

from softmax_lab.training.terminal import plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a sweep's folder, or any folder of runs")


def run(args: argparse.Namespace) -> int:
    from softmax_lab.studies.report import write_report

    print(plain(write_report(args.folder)))
    return 0

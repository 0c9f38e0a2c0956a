"""Scores a run's newest checkpoint on its own test data, or a language model on a text file."""

import argparse

from softmax_lab.cli import flags
from softmax_lab.errors import require
from softmax_lab.training.terminal import format_metrics, note_upper_bound, plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_workdir(parser)
    parser.add_argument("--text", metavar="FILE", help="score this file instead")
    parser.add_argument(
        "--encoding", help="that file's encoding (default: the run's data.encoding)"
    )


def run(args: argparse.Namespace) -> int:
    from softmax_lab.tasks.language_model import LanguageModel
    from softmax_lab.training.run import evaluate
    from softmax_lab.training.run_folder import RunFolder
    from softmax_lab.training.saved_run import open_run

    if args.text is None:
        require(args.encoding is None, "--encoding is that of --text. Give both, or neither.")
        metrics = evaluate(args.workdir)
    else:
        model = LanguageModel.from_run(open_run(args.workdir))
        metrics = model.evaluate_text(args.text, encoding=args.encoding)
    note_upper_bound(RunFolder.at(args.workdir).read("summary"))
    print(plain(format_metrics(metrics)))
    return 0

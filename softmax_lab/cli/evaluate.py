"""Scores a run on its own test data, or a language model on a text file."""

import argparse
import inspect
import math
from typing import Any

from softmax_lab.cli import flags
from softmax_lab.errors import ExitCode, require
from softmax_lab.terminal import format_metrics, note_upper_bound, plain, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_trained_model(parser)
    parser.add_argument("--text", metavar="FILE", help="score this file instead")
    parser.add_argument(
        "--encoding", help="that file's encoding (default: the run's data.encoding)"
    )
    parser.add_argument(
        "--stride", type=int, metavar="N", help="tokens between windows' starts (default: context)"
    )
    parser.add_argument("--json", action="store_true", help="print the metrics as one JSON object")


def run(args: argparse.Namespace) -> int:
    require(
        args.encoding is None or args.text is not None,
        "--encoding is that of --text. Give both, or neither.",
    )
    flags.require_one_model(args)
    from softmax_lab import trained
    from softmax_lab.training.run_folder import RunFolder, to_json

    if args.text is not None:
        metrics = _on_text(args)
    elif args.pretrained is not None:
        metrics = trained.evaluate_pretrained(args.pretrained, args.overrides, args.stride)
    else:
        metrics = trained.evaluate(args.workdir, args.overrides, args.checkpoint, args.stride)
    if args.workdir is not None:
        note_upper_bound(RunFolder.at(args.workdir).read("summary"))
    print(to_json(metrics) if args.json else plain(format_metrics(metrics)))
    if any(value is None or math.isnan(value) for value in metrics.values()):
        say("Some metrics are not numbers: the model has diverged.")
        return ExitCode.DIVERGED
    return ExitCode.FINISHED


def _on_text(args: argparse.Namespace) -> dict[str, Any]:
    from softmax_lab import tasks
    from softmax_lab.training.memory import explaining_memory

    # These say how to read the file, and so are no change to the model.
    options = {name: args.overrides.pop(f"data.{name}", None) for name in ("field", "format")}
    options |= {"encoding": args.encoding, "stride": args.stride}
    options = {name: value for name, value in options.items() if value is not None}
    saved = flags.trained_model(args)
    with explaining_memory(saved.settings):
        score = tasks.ability(saved, "evaluate_text", refusal="scores no text file")
        for name in options:
            flag = f"--{name}" if name in vars(args) else f"--config.data.{name}"
            require(
                name in inspect.signature(score).parameters,
                f"The task {saved.settings.task} takes no {flag}.",
            )
        return score(args.text, **options)

"""The sweep `sweep_length`: how far each variant of attention generalises, on six tasks.

python -m experiments.attention.length_study
"""

import dataclasses
import shutil
import statistics

import softmax_lab
from experiments import recording
from experiments.sizes import size
from softmax_lab.studies import longest
from softmax_lab.studies.groups import find_runs
from softmax_lab.studies.longest_report import write_longest
from softmax_lab.studies.points import read_points

FOLDER = recording.RUNS / "length_study"


def train() -> None:
    """Trains the points as `softmax-lab sweep` does, but in one process, which compiles less."""
    toy = {"steps": 2, "replicas": 2, "test_length": 16, "test_strings": 2}
    points = read_points("sweep_length", size({}, toy=toy), [])
    for point in size(points, toy=points[:2]):
        summary = softmax_lab.train(dataclasses.asdict(point.settings), FOLDER / point.name)
        if summary["status"] == "interrupted":
            raise SystemExit("Interrupted. Run the same command to resume.")


def train_copy() -> None:
    """The config `copy`, which is larger than the study's recipe for that task."""
    toy = {"steps": 2, "replicas": 2, "train_length": 2, "test_length": 4, "test_strings": 2}
    config = softmax_lab.load_config("copy", size({}, toy=toy | {"model.layers": 1}))
    curve = softmax_lab.train(config, recording.RUNS / "copy")["curves"][longest.CURVE]
    recording.save_results("copy", curve)
    means = [f"{statistics.mean(seeds):.2f}" for seeds in curve.values()]
    worst = [f"{min(seeds):.2f}" for seeds in curve.values()]
    header = ["Symbols", *map(str, curve)]
    recording.publish_table("copy", header, [["Mean", *means], ["Worst seed", *worst]])


def publish() -> None:
    cells = longest.cells(find_runs(FOLDER)[0])
    recording.save_results(
        "length_study",
        {f"{cell.task}: {cell.variant}": cell.accuracies for cell in cells},
    )
    header, *rows = longest.table(cells)
    recording.publish_table("length_study", header, rows)
    write_longest(FOLDER)
    recording.FIGURES.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(FOLDER / "longest.png", recording.FIGURES / "length_study.png")


if __name__ == "__main__":
    train_copy()
    train()
    publish()

"""The sweep `sweep_length`: how long an input each variant of attention holds on, on six tasks.

python -m experiments.attention.length_study
"""

import dataclasses
import shutil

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
    toy = {"steps": 2, "replicas": 3, "test_length": 16, "test_strings": 2}
    points = read_points("sweep_length", size({}, toy=toy), [])
    for point in size(points, toy=points[:2]):
        summary = softmax_lab.train(dataclasses.asdict(point.settings), FOLDER / point.name)
        if summary["status"] == "interrupted":
            raise SystemExit("Interrupted. Run the same command to resume.")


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
    train()
    publish()

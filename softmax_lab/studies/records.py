"""A folder of runs as plain records, for analysis in Python."""

import math
import os
from typing import Any

from softmax_lab.studies.groups import find_runs, with_common_columns
from softmax_lab.training.run_folder import RunFolder


def read_runs(folder: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """A flat dict for each run and seed under a folder, fit for `pandas.DataFrame`.

    A dict holds `run` (the folder's name), `seed`, `replica`, `status` and `step`; every setting,
    with a key for each argument of a variant, such as `head.num_samples`; the final metrics; and
    each point of a final curve, such as `test/accuracy@128`. A run that trains several seeds at
    once gives a dict for each replica. A missing score is NaN.

    Raises:
        ValueError: If the folder holds no run.
    """
    records = []
    for run in with_common_columns(find_runs(RunFolder.at(folder).path)[0]):
        for replica in range(run.columns.get("replicas") or 1):
            is_lost = replica in run.summary.get("diverged_replicas", ())
            status = "diverged" if is_lost else run.summary["status"]
            record = {"run": run.name, "seed": run.seed, "replica": replica, "status": status}
            record |= {"step": run.summary["step"], **run.columns}
            for metric, value in run.scores().items():
                score = run.by_replica(value).get(replica) if isinstance(value, list) else value
                record[metric] = math.nan if score is None else score
            records.append(record)
    return records

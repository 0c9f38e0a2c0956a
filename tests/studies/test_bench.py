import itertools
import re
from pathlib import Path

import numpy as np
import pytest
from matplotlib import image
from matplotlib.figure import Figure

from softmax_lab import heads
from softmax_lab.cli import main
from softmax_lab.heads.vocabulary.cutoffs import CostModel
from softmax_lab.studies import bench, cost_fit, figures, head_timing
from softmax_lab.training.memory import DeviceMemory


def test_bench_prints_each_head_and_cutoffs_that_can_be_pasted(tmp_path, capsys, monkeypatch):
    seconds = head_timing.seconds
    monkeypatch.setattr(head_timing, "seconds", lambda run, **_: seconds(run, budget=0))
    (tmp_path / "counts.txt").write_bytes("\ufeff5\r\n0\r\n 3 \r\n\r\n1".encode())
    flags = ["--config=lm_quickstart", "--config.model=lstm(width=4)", "--config.batch_size=1"]
    flags += ["--config.context=4", "--head=tree", f"--counts={tmp_path}/counts.txt"]
    assert main.execute(main.parse(["bench", *flags, f"--plot={tmp_path}/plot.png"])) == 0
    printed = capsys.readouterr().out
    assert re.search(r"^full +[\d.]+ +[\d.]+ +20 +1.0×$", printed, re.M)
    assert re.search(r"^tree +[\d.]+ +[\d.]+ +15 +[\d.]+×$", printed, re.M)
    assert re.search(
        r"best 4 words.*\n\nhead +top_k ms.*\nfull +[\d.]+ +1.0× +[\d.]+ +1.0×\ntree ", printed
    )
    assert heads.make(re.search("head='(.*)'", printed)[1], counts=np.ones(4), dim=4).cutoffs == ()
    assert image.imread(tmp_path / "plot.png").std() > 0
    assert figures.is_free_for_a_figure(tmp_path / "plot.png")


@pytest.mark.parametrize("content", [b"", b"the 5\nof 3\n", b"1\n-2\n", "1\n2".encode("utf-16")])
def test_a_file_that_is_not_counts_is_refused(tmp_path, content):
    (tmp_path / "counts.txt").write_bytes(content)
    with pytest.raises(ValueError, match=r"--counts needs.*counts\.txt"):
        bench.read_counts(str(tmp_path / "counts.txt"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config.batch_size=1e9"], "input with its gradient takes"),
        (["--config.context=1e30"], "context=1e+30 is too large"),
        (["--config.model=feed_forward(width=1e5,order=2)", "--config.context=1"], "state of head"),
        (["--config=first"], "formal_language has no head"),
        (["--plot=scheme:/bucket/a.png"], "is a URL"),
    ],
)
def test_bench_refuses_what_it_cannot_time_before_it_times_anything(
    tmp_path, capsys, monkeypatch, flags, message
):
    monkeypatch.setattr(DeviceMemory, "here", lambda: DeviceMemory(1, 10**8))
    monkeypatch.chdir(tmp_path)
    Path("counts.txt").write_text("1\n" * 1000)
    common = ["--config=lm_quickstart", "--counts=counts.txt", "--head=full"]
    assert main.execute(main.parse(["bench", *common, *flags])) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert not printed.out


def test_the_default_plot_replaces_only_an_earlier_plot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Figure(figsize=(1, 1)).savefig("bench.png")
    Figure(figsize=(1, 1)).savefig("bench-2.png", metadata=figures.SIGNATURE)
    assert bench.default_plot() == Path("bench-2.png")


def test_the_fit_recovers_a_known_cost_model():
    model = CostModel(fixed=3e-5, per_product=1e-12, softmax_width=40.0, floor=512 * 64)
    sizes = [
        (*shape, w) for shape, w in itertools.product([(16, 16), (512, 64), (8192, 99)], (8, 99))
    ]
    times = [model.seconds(*size) for size in sizes]
    assert tuple(cost_fit.fit(sizes, times)) == pytest.approx(tuple(model), rel=1e-4)

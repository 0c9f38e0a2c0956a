import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from softmax_lab import random_search
from softmax_lab.errors import InputError
from softmax_lab.studies.points import folder_name, read_points
from tests import toy_task


def names(config=toy_task.__file__, overrides=None, grids=()):
    return [point.name for point in read_points(str(config), overrides or {}, grids)]


def with_sweep(folder, expression):
    source = f"def get_config(): return {{'task': 'toy'}}\ndef get_sweep(): return {expression}"
    (folder / "mine.py").write_text(source)
    return folder / "mine.py"


def test_grids_are_crossed_and_reach_arguments():
    grids = ["seed=(0, 1)", "model.width=(2, 5)"]
    points = read_points(toy_task.__file__, {"steps": "3"}, grids)
    assert {p.name: (p.settings.model, p.settings.seed, p.settings.steps) for p in points} == {
        f"model.width={width},seed={seed}": (f"table(width={width})", seed, 3)
        for width in (2, 5)
        for seed in (0, 1)
    }


def test_names_ignore_the_order_of_flags_and_the_spelling_of_numbers():
    first = names(grids=["seed=(0,)", "learning_rate=(1, 1.0, 1e-2)"])
    assert first == names(grids=["learning_rate=(1.0, 0.01)", "seed=0"])
    assert first == ["learning_rate=1.0,seed=0", "learning_rate=0.01,seed=0"]


def test_get_sweep_gives_lists_and_grids_and_flags_replace_its_axes(tmp_path):
    config = with_sweep(tmp_path, "[{'optimizer': 'sgd', 'seed': range(2)}, {'steps': [3]}]")
    assert names(config) == ["optimizer=sgd,seed=0", "optimizer=sgd,seed=1", "steps=3"]
    assert names(config, {"seed": "1"}) == ["optimizer=sgd,seed=1", "steps=3"]
    assert names(config, grids=["seed=(7,)"]) == ["optimizer=sgd,seed=7", "steps=3,seed=7"]


@pytest.mark.parametrize(
    ("grids", "message"),
    [
        ([], "nothing to sweep"),
        (["seed"], "Cannot read --grid"),
        (["seed=()"], "no values"),
        (["data.source=(a.txt, b.txt)"], "double quotes"),
        (["seed=(1,)", "seed=(2,)"], "twice"),
        (["steps=(1, 2)"], "both --grid and --config.steps"),
        (["seed=(0, -1)"], "In the run seed=-1: seed must be at least 0"),
    ],
)
def test_a_bad_grid_is_refused(grids, message):
    with pytest.raises(InputError, match=message):
        names(overrides={"steps": 3}, grids=grids)


@pytest.mark.parametrize(
    "expression",
    ["{'seed': range(10**9), 'steps': range(10**9)}", "iter(dict, None)", "[]", "[1]", "None"],
)
def test_an_endless_or_senseless_sweep_is_refused(tmp_path, expression):
    with pytest.raises(InputError):
        names(with_sweep(tmp_path, expression))


def test_an_unseeded_sweep_is_refused_since_it_could_never_be_resumed(tmp_path):
    config = with_sweep(tmp_path, "{'learning_rate': __import__('random').random()}")
    with pytest.raises(InputError, match="other runs each time"):
        names(config)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("aA_/ .,=$é\n", max_size=3) | st.text(), min_size=2, unique=True))
def test_names_are_safe_and_distinct_whatever_the_values_hold(values):
    values += ["x" * 300, "x" * 301]
    found = [folder_name({"key": value}) for value in values]
    assert len({name.lower() for name in found}) == len(set(values))
    assert all(re.fullmatch(r"key=[a-z0-9_.+~-]{0,130}", name) for name in found)


SPACE = {"a": "log_uniform(low=1e-4, high=1)", "b": "uniform(low=2, high=5)", "c": range(4)}


def test_random_search_draws_from_its_distributions():
    points = random_search(SPACE, count=2000)
    a, b, c = (np.array([point[key] for point in points]) for key in "abc")
    assert stats.kstest(a, stats.loguniform(1e-4, 1).cdf).pvalue > 0.01
    assert stats.kstest(b, stats.uniform(2, 3).cdf).pvalue > 0.01
    assert stats.chisquare(np.bincount(c, minlength=4)).pvalue > 0.01
    assert abs(stats.spearmanr(a, b).statistic) < 0.1


def test_a_longer_random_search_keeps_the_earlier_points():
    assert random_search(SPACE, count=9)[:3] == random_search(SPACE, count=3)
    assert random_search(SPACE, count=3, seed=1) != random_search(SPACE, count=3)

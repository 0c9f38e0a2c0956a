import json

import pytest
from ml_collections import ConfigDict

import softmax_lab
from softmax_lab.errors import InputError
from softmax_lab.tasks.config import read_settings
from tests import toy_task


def test_a_partial_config_is_merged_over_the_defaults():
    settings = read_settings(ConfigDict({"task": "toy", "data": {"rows": 5}}))
    assert (settings.data.rows, settings.data.source, settings.steps) == (5, "toy", 12)


def test_the_default_config_takes_a_float_for_an_int():
    config = softmax_lab.default_config("toy")
    config.steps = 1e3
    assert repr(read_settings(config).steps) == "1000"


def test_text_overrides_take_the_type_of_their_key():
    config = toy_task.config(
        steps="1e4", learning_rate="2", freeze_offset="True", data__source="12"
    )
    found = (config.steps, config.learning_rate, config.freeze_offset, config.data.source)
    assert repr(found) == "(10000, 2.0, True, '12')"


def test_an_argument_is_set_whichever_side_of_its_call_string_it_is_given():
    config = toy_task.config(model__width="5", model="table(scale=2.0)")
    assert config.model == "table(scale=2.0, width=5)"


def test_a_runs_config_json_loads_as_the_same_config(tmp_path):
    config = toy_task.config(model__width=5, data__source=tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config.to_dict()))
    assert softmax_lab.load_config(tmp_path / "config.json") == config


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"step": 3}, "Unknown config key 'step'. Did you mean 'steps'"),
        ({"data": "x"}, "Unknown config key 'data'"),
        ({"steps.x": 3}, "Unknown config key 'steps.x'"),
        ({"steps": "0"}, "steps must be at least 1"),
        ({"steps": "ten"}, "whole number"),
        ({"steps": ""}, "whole number"),
        ({"learning_rate": "nan"}, "finite number"),
        ({"freeze_offset": "Flase"}, "True or False"),
        ({"dtype": "float8"}, "Choose from: bfloat16, float32"),
        ({"task": "toys"}, "Did you mean 'toy'"),
    ],
)
def test_a_bad_override_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        softmax_lab.load_config(toy_task.__file__, overrides)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def get_config():\n    return 1 / 0", "line 2: ZeroDivisionError"),
        ("def get_config(:", "SyntaxError"),
        ("x = 1", "must define a function get_config"),
        ("def get_config():\n    pass", "not NoneType"),
        ("def get_config():\n    return {}", "names no task"),
        ("def get_config():\n    return {'task': 'toy', 'sede': 1}", "Did you mean 'seed'"),
        ("def get_config():\n    return {'task': 'toy', 'model': len}", "must be a name"),
    ],
)
def test_a_broken_config_file_is_the_users_mistake(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(InputError, match=message):
        softmax_lab.load_config(tmp_path / "mine.py")


def test_an_unknown_config_names_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'parity'"):
        softmax_lab.load_config("parrity")
    with pytest.raises(InputError, match="no config file"):
        softmax_lab.load_config("missing.py")

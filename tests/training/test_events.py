import io

import markdown
import numpy as np
from PIL import Image
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata
from tensorboard.util.tensor_util import make_ndarray

from tests.toy_task import record, train


def read(workdir):
    events = EventAccumulator(str(workdir))
    events.Reload()
    return events


def session(workdir):
    content = read(workdir).PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    return metadata.parse_session_start_info_plugin_data(content)


def test_tensorboard_reads_the_same_losses_as_metrics_jsonl(unbroken):
    shown = {e.step: make_ndarray(e.tensor_proto) for e in read(unbroken).Tensors("train/loss")}
    rows = record(unbroken)[1]
    assert shown == {r["step"]: np.float32(r["train/loss"]) for r in rows if "train/loss" in r}


def test_pictures_arrive_and_text_stays_text(unbroken):
    events = read(unbroken)
    png = make_ndarray(events.Tensors("rows")[0].tensor_proto)[-1]
    np.testing.assert_array_equal(Image.open(io.BytesIO(png)), 255 * np.eye(3))
    page = markdown.markdown(events.Tensors("sample")[0].tensor_proto.string_val[0].decode())
    assert "&lt;b&gt;*plain*&lt;/b&gt;" in page


def test_seeds_share_a_row_of_hparams_and_arguments_are_numeric_columns(unbroken, tmp_path):
    train(tmp_path / "seed", seed=1)
    train(tmp_path / "wide", model__width=5)
    first, seed, wide = map(session, (unbroken, tmp_path / "seed", tmp_path / "wide"))
    assert first.group_name == seed.group_name != wide.group_name
    assert wide.hparams["model.width"].number_value == 5
    assert wide.hparams["model"].string_value == "table"
    assert record(tmp_path / "seed")[0] != record(unbroken)[0]


def test_hparams_show_the_steps_of_the_latest_launch(finished):
    train(finished, steps=16)
    assert session(finished).hparams["steps"].number_value == 16
    assert [event.step for event in read(finished).Tensors("train/loss")] == list(range(2, 17, 2))

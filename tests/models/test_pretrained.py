import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from safetensors.numpy import load_file, save_file

from softmax_lab import load_model
from softmax_lab.errors import InputError
from tests import tiny_models
from tests.toy_task import edit

IDS = np.random.default_rng(0).integers(0, 256, (1, 13))


def logits(model, ids=IDS):
    return np.asarray(model.hidden(ids))[0] @ np.asarray(model.head_params["embedding"]).T


@pytest.mark.parametrize(
    ("family", "files"),
    [
        ("gpt2", {}),
        ("llama", {"shards": 3}),
        ("qwen2", {"dtype": jnp.bfloat16}),
        ("qwen3", {"dtype": np.float16}),
        ("mistral", {}),
        ("gemma2", {}),
        ("gemma3_text", {}),
    ],
)
def test_logits_match_the_familys_own_equations(tmp_path, family, files):
    tensors = tiny_models.write(tmp_path, family, **files)
    expected = tiny_models.logits(family, tensors, IDS[0])
    model = load_model(tmp_path)
    found = model.head.log_softmax(model.head_params, model.hidden(IDS))[0]
    np.testing.assert_allclose(found, scipy.special.log_softmax(expected, -1), atol=1e-4)


def test_a_scaling_with_learnt_options_can_replace_the_published_one(tmp_path):
    tensors = tiny_models.write(tmp_path, "llama")
    model = load_model(tmp_path, {"attention.scaling": "ssmax(s=0.5)"})
    expected = tiny_models.logits("llama", tensors, IDS[0], lambda keys: 0.5 * np.log(keys))
    np.testing.assert_allclose(logits(model), expected, atol=1e-4)


def test_stretching_the_angles_keeps_their_published_base(tmp_path):
    tiny_models.write(tmp_path, "llama")
    for override in (
        {"model.positions": "rotary(stretch=linear(factor=2))"},
        {"model.positions.stretch": "linear(factor=2)"},
    ):
        assert "rotary(base=50.0, stretch=linear(factor=2" in repr(load_model(tmp_path, override))


def test_padding_on_the_right_and_jit_change_no_hidden_vector(tmp_path):
    tiny_models.write(tmp_path, "llama")
    model, padded = load_model(tmp_path), np.where(np.arange(13) < 5, IDS, -1)
    whole = np.asarray(model.hidden(IDS))
    np.testing.assert_allclose(np.asarray(model.hidden(padded))[:, :5], whole[:, :5], atol=1e-5)
    np.testing.assert_allclose(jax.jit(model.hidden)(IDS), whole, atol=1e-5)
    for ids in (IDS[0], IDS * 1.0, IDS + 264, jnp.asarray(IDS + 264), IDS[:, :0], [[1], [1, 2]]):
        with pytest.raises(InputError, match=r"(?i)ids"):
            model.hidden(ids)


def test_rows_that_a_mesh_splits_stay_split(tmp_path):
    tiny_models.write(tmp_path, "llama")
    model, rows = load_model(tmp_path), np.concatenate([IDS, IDS[:, ::-1]])
    expected = np.asarray(model.hidden(IDS))
    with jax.set_mesh(jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Explicit,))):
        hidden = model.hidden(jax.device_put(rows, jax.P("batch")))
    assert hidden.sharding.spec[0] == "batch"
    np.testing.assert_allclose(np.asarray(hidden)[:1], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("llama", {"model_type": "mixtral"}, "model_type=mixtral is not implemented"),
        ("llama", {"hidden_act": "relu2"}, "hidden_act=relu2"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type=dynamic"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "no language model"),
        ("llama", {"num_hidden_layers": 1}, "layers.1.* has no place"),
        ("llama", {"num_hidden_layers": 3}, "lack layers.2"),
        ("llama", {"intermediate_size": 8}, "has the shape"),
        ("gemma2", {"layer_types": ["chunked_attention"] * 2}, "layer_types"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, family, config, message):
    tiny_models.write(tmp_path, family, **config)
    with pytest.raises(InputError, match=message):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"head": "tree"}, "head cannot be changed"),
        ({"model.width": 32}, "do not fit"),
        (["context=8"], "must be a dict"),
        ({"context": 33}, "as many learnt positions"),
        ({"attention.scalin": "log_n"}, "Did you mean 'attention.scaling'"),
    ],
)
def test_an_override_that_the_weights_cannot_serve_is_refused(tmp_path, overrides, message):
    tiny_models.write(tmp_path, "gpt2")
    with pytest.raises(InputError, match=message):
        load_model(tmp_path, overrides)


def test_each_missing_or_damaged_file_is_named(tmp_path):
    def refused(message):
        with pytest.raises(InputError, match=message):
            load_model(tmp_path)

    tiny_models.write(tmp_path, "llama", shards=2)
    shard, index = tmp_path / "model-0.safetensors", tmp_path / "model.safetensors.index.json"
    save_file({name: np.int8(tensor) for name, tensor in load_file(shard).items()}, shard)
    refused("Quantised")
    shard.write_text("version https://git-lfs.github.com/spec/v1")
    refused("git lfs pull")
    edit(index, weight_map={"lm_head.weight": "../elsewhere.safetensors"})
    refused("not beside it")
    index.rename(tmp_path / "pytorch_model.bin")
    refused("Only safetensors")
    (tmp_path / "tokenizer.json").unlink()
    refused("no tokenizer.json")
    (tmp_path / "config.json").write_text(json.dumps([]))
    refused("no JSON object")
    (tmp_path / "config.json").unlink()
    refused("neither a run nor a model")


def test_without_a_network_the_message_says_how_to_bring_the_model(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match="hf download someone/model"):
        load_model("someone/model")

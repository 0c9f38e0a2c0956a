"""Every file of a public model's folder that can change an id or a logit is followed."""

import json

import huggingface_hub
import numpy as np
import pytest

import softmax_lab
from softmax_lab.data import sources
from softmax_lab.data.corpus import encode
from softmax_lab.data.settings import DataSettings
from softmax_lab.data.tokenizers.subwords import added_token
from softmax_lab.errors import InputError
from softmax_lab.models.pretrained import Pretrained
from softmax_lab.tasks import build
from softmax_lab.tasks.config import read_settings
from softmax_lab.tasks.language_model import LanguageModel, pretrained
from softmax_lab.tasks.language_model.public_tokenizer import tokenizer_of
from softmax_lab.tasks.task import History
from softmax_lab.training.resuming import open_run
from tests import tiny_models
from tests.tiny_models import END
from tests.toy_task import edit

START = END + 1
OPENS = {
    "type": "TemplateProcessing",
    "single": [
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}],
    "special_tokens": {"<s>": {"id": "<s>", "ids": [START], "tokens": ["<s>"]}},
}


def add_tokens(folder, *words, **entries):
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    added += [added_token(word, START + i) for i, word in enumerate(words)]
    edit(folder / "tokenizer.json", added_tokens=added, **entries)


def tokenizer(folder, **config):
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tokenizer_of(Pretrained.at(folder))


def tuning(folder, **overrides):
    (folder / "text.txt").write_text("one two three " * 40)
    sizes = {"context": 8, "batch_size": 2, "devices": 1, "data.source": str(folder / "text.txt")}
    return softmax_lab.load_config("lm_finetune", {"pretrained": str(folder)} | sizes | overrides)


def test_each_document_and_window_opens_with_the_models_token(tmp_path):
    tensors = tiny_models.write(tmp_path, "llama")
    add_tokens(tmp_path, "<s>", post_processor=OPENS)
    (tmp_path / "a.jsonl").write_text('{"text": "abcde"}\n{"text": "fg"}\n')
    ids, _ = encode(
        sources.reader_of_file(tmp_path / "a.jsonl", DataSettings()), tokenizer(tmp_path)
    )
    assert ids.tolist() == [START, *b"abcde", END, START, *b"fg", END]

    def nats(*window):
        logits = tiny_models.logits("llama", tensors, [START, *window[:-1]])
        return np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(window)), window]

    windows = nats(*b"abc"), nats(*b"de", END), nats(*b"fg", END)
    found = LanguageModel.from_run(pretrained.as_run(tmp_path)).evaluate_text(
        tmp_path / "a.jsonl", context=4
    )
    assert found["text/tokens"] == 9
    assert found["text/perplexity"] == pytest.approx(np.exp(np.mean(windows)), rel=1e-4)

    task = build(read_settings(tuning(tmp_path)), History(None, open_run))
    assert task.read(np.uint32([[0, 5], [0, 99]]))[:, 0].tolist() == [START, START]


def test_an_end_id_that_is_an_ordinary_word_gives_way_to_the_tokenisers(tmp_path):
    tiny_models.write(tmp_path, "llama", eos_token_id=2)
    add_tokens(tmp_path, "<stop>")
    assert tokenizer(tmp_path, eos_token={"content": "<stop>"}).end == START
    edit(tmp_path / "config.json", eos_token_id=END)
    assert tokenizer(tmp_path, eos_token="<stop>").end == END


def test_a_token_past_the_models_rows_is_refused_only_in_a_text(tmp_path):
    tiny_models.write(tmp_path, "llama", vocab_size=START)
    own = tokenizer(tmp_path, pad_token="<pad>")
    assert (len(own), own.encode("a").tolist()) == (START, [97])
    with pytest.raises(InputError, match="<pad>, for which the model has no row"):
        own.encode("a<pad>")


def test_tokens_that_only_the_config_lists_are_tokens(tmp_path):
    tiny_models.write(tmp_path, "llama")
    listed = {str(START): {"content": "<tool>", "special": False}}
    assert tokenizer(tmp_path, added_tokens_decoder=listed).encode("a<tool>").tolist() == [
        97,
        START,
    ]


@pytest.mark.parametrize(
    ("config", "ids"),  # These are transformers 5.27's.
    [
        ({}, [4, 5, 0, 2]),
        ({"legacy": True}, [4, 5, 0, 4]),
        ({"add_prefix_space": False}, [2, 5, 0, 2]),
    ],
)
def test_llamas_config_says_where_a_space_is_added(tmp_path, config, ids):
    tiny_models.write(tmp_path, "llama", eos_token_id=0)
    vocabulary = {word: i for i, word in enumerate(["</s>", "▁", "a", "b", "▁a", "▁b"])}
    model = {"type": "BPE", "vocab": vocabulary, "merges": ["▁ a", "▁ b"]}
    steps = {"normalizer": {"type": "Prepend", "prepend": "▁"}, "pre_tokenizer": None}
    edit(tmp_path / "tokenizer.json", model=model, added_tokens=[added_token("</s>", 0)], **steps)
    own = tokenizer(tmp_path, tokenizer_class="LlamaTokenizerFast", **config)
    assert own.encode("a b</s>a").tolist() == ids


def test_a_key_is_followed_known_to_be_harmless_or_refused(tmp_path):
    tiny_models.write(tmp_path, "gpt2", num_attention_heads=2, n_ctx=7, summary_type="cls_index")
    assert Pretrained.at(tmp_path).description.options["heads"] == 2
    for key, value in {"pruned_heads": {"0": [1]}, "is_causal": False, "logit_scale": 2}.items():
        tiny_models.write(tmp_path, "gpt2", **{key: value})
        with pytest.raises(InputError, match=f"{key}=.* not implemented"):
            Pretrained.at(tmp_path)


@pytest.mark.parametrize(("family", "head"), [("gpt2", set()), ("llama", {"embedding"})])
@pytest.mark.thinned(2)
def test_fine_tuning_keeps_the_published_output_layer(tmp_path, family, head):
    tiny_models.write(tmp_path, family)
    for steps in (1, 2):
        softmax_lab.train(tuning(tmp_path, steps=steps, schedule="constant"), tmp_path / "run")
    assert set(open_run(tmp_path / "run").params.get("head", {})) == head
    assert softmax_lab.load_model(tmp_path / "run").generate("one", length=2)


def test_padding_on_either_side_changes_no_vector(tmp_path):
    tiny_models.write(tmp_path, "gpt2")
    model = softmax_lab.load_model(tmp_path)
    hidden = np.asarray(model.hidden([[-1, -1, 5, 6, 7], [5, 6, 7, -1, -1]]))
    np.testing.assert_allclose(hidden[0, 2:], hidden[1, :3], atol=1e-6)


def test_a_download_that_breaks_off_gets_a_message(monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("peer closed connection")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", broken)
    with pytest.raises(InputError, match=r"broke off .*peer closed"):
        Pretrained.at("someone/model")

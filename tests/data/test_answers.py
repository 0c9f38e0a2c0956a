"""Fine-tuning rows: which tokens count, how they are packed, and what is refused."""

import csv
import json

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from softmax_lab.data import answers, packing, sources
from softmax_lab.data.settings import DataSettings
from softmax_lab.data.tokenizers.byte_pairs import plain_bytes
from softmax_lab.errors import InputError

BYTES = plain_bytes()
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
ROLES = ["system", "user", "assistant", "user", "assistant", "user"]
TALK = [{"role": role, "content": f"é{i}"} for i, role in enumerate(ROLES)]


def read(path, template=TEMPLATE):
    """Each example's text, and that of its answers."""
    config = {"chat_template": template, "eos_token": {"content": "|"}}
    reader = sources.reader_of_file(path, DataSettings())
    found = answers.of_file(reader, answers.TextEncoder(BYTES, [], config))
    return [(BYTES.decode(ids), BYTES.decode(ids[is_answer])) for ids, is_answer in found]


def saved(folder, *rows):
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "a.jsonl"


def test_only_what_follows_the_generation_prompt_counts_in_every_format(tmp_path):
    parquet.write_table(pyarrow.Table.from_pylist([{"messages": TALK}]), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([["id", "messages"], [1, json.dumps(TALK)]])
    for path in (saved(tmp_path, {"messages": TALK}), tmp_path / "a.parquet", tmp_path / "a.csv"):
        assert read(path) == [("s:é0|u:é1|a:é2|u:é3|a:é4|", "é2|é4|")]


def test_a_completion_counts_with_its_end_token(tmp_path):
    rows = [{"prompt": "2+2=", "completion": "4"}, {"prompt": TALK[:4], "completion": TALK[4:5]}]
    assert [answer for _, answer in read(saved(tmp_path, *rows))] == ["4<|endoftext|>", "é4|"]


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each_answer(tmp_path):
    thinking = TEMPLATE.replace("{{ m.c", "{{ '?' if loop.last and m.role == 'assistant' }}{{ m.c")
    assert read(saved(tmp_path, {"messages": TALK}), thinking) == [
        ("s:é0|u:é1|a:?é2|", "?é2|"),
        ("s:é0|u:é1|a:é2|u:é3|a:?é4|", "?é4|"),
    ]


def test_a_template_has_the_variables_and_filters_of_transformers(tmp_path):
    template = (
        "{{ tools | tojson }}{{ strftime_now('%Y') | length }}\n{% for m in messages %}\n"
        "  {% if m.role == 'system' %}{% continue %}{% endif %}"
        "{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}"
    )
    path = saved(tmp_path, {"messages": TALK[:3], "tools": [{"name": "<é>"}]})
    assert read(path, template) == [('[{"name": "<é>"}]4\né1é2', "é2")]


@pytest.mark.parametrize(
    ("messages", "template", "message"),
    [
        ([{"role": "gpt", "content": "a"}], TEMPLATE, "line 2: The role 'gpt' is unknown"),
        ([{"from": "human"}], TEMPLATE, "line 2: messages must be a list"),
        ([{"role": "user", "content": 7}], TEMPLATE, "line 2: The content .* is 7"),
        (TALK[:2], TEMPLATE, "line 2: .* no answer"),
        (TALK, None, "no chat template"),
        (TALK, "{{ raise_exception('Roles must alternate') }}", "line 1: .*must alternate"),
        (TALK, "{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_bad_row_or_template_is_refused_with_its_cause(tmp_path, messages, template, message):
    with pytest.raises(InputError, match=message):
        read(saved(tmp_path, {"messages": TALK}, {"messages": messages}), template)


def test_a_text_column_is_read_as_text_unless_the_field_says_otherwise(tmp_path):
    path = saved(tmp_path, {"text": "a", "messages": TALK})
    for field, expected in {"text": [], "messages": ["messages"]}.items():
        assert answers.fields(sources.reader_of_file(path, DataSettings(field=field))) == expected


@pytest.mark.parametrize("seed", range(3))
def test_packing_keeps_each_sequence_whole_and_an_epoch_has_each_row_once(seed):
    sizes = np.random.default_rng(seed).integers(1, 17, 200)
    pairs = [(100 * i + np.arange(size), np.full(size, i)) for i, size in enumerate(sizes)]
    rows = packing.pack(packing.Sequences.of(pairs), 16)
    found = [ids[own == n] for ids, _, own in zip(*rows, strict=True) for n in set(own) - {0}]
    assert sorted(map(list, found)) == [list(ids) for ids, _ in pairs]
    assert np.array_equal(rows.targets, rows.ids // 100) and (rows.ids >= 0).mean() > 0.9
    epochs = packing.shuffled(rows, np.arange(2 * len(rows.ids)), seed).ids[:, 0].reshape(2, -1)
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(rows.ids[:, 0])
    assert list(epochs[0]) != list(epochs[1])

"""Events as people save them, the leave-one-out protocol, and recommending."""

import datetime
import json

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import softmax_lab
from softmax_lab.data import events
from softmax_lab.errors import InputError
from softmax_lab.trained import evaluate
from softmax_lab.training.run_folder import read_rows

EVENTS = [("b", "7", 3), ("a", "007", 2), ("a", "x", 1), ("b", "x", 3), ("a", "7", 10)]


def lines(form):
    return "".join(form.format(*event) for event in EVENTS)


def read(path, **keys):
    data = events.load(events.EventSettings(source=str(path), **keys))
    return [[data.items[i] for i in own] for own in np.split(data.ids, data.bounds[1:-1])]


@pytest.mark.parametrize(
    ("name", "text", "keys"),
    [
        ("a.txt", lines("{} {}  {}\n"), {}),
        ("a.txt", lines("{}\t{}\t2024-01-{:02} 09:30\r\n"), {}),
        ("a.txt", "timestamp item user\n" + lines("{2} {1} {0}\n"), {}),
        ("a.csv", lines("{},{},{}\n"), {"format": "text"}),
        (
            "a.csv",
            "userId,movieId,rating,timestamp\n" + lines("{},{},4.5,{}\n"),
            {"item_field": "movieId"},
        ),
        (
            "a.csv",
            "\ufeffMy events;;\r\nUser_ID;Item;Timestamp\r\n" + lines('{};"{}";{}.0\r\n') + ";;",
            {},
        ),
        ("a.jsonl", lines('{{"user": "{}", "item_id": "{}", "at": {}}}\n'), {"time_field": "at"}),
    ],
)
def test_events_are_ordered_by_time_and_then_by_the_file(tmp_path, name, text, keys):
    (tmp_path / name).write_bytes(text.encode())
    assert read(tmp_path / name, **keys) == [["x", "007", "7"], ["7", "x"]]


def test_parquet_may_hold_numbers_and_dates(tmp_path):
    days = [datetime.date(2024, 1, day) for day in (2, 1)]
    table = pyarrow.table({"user": [1, 1], "item": [5, 6], "timestamp": days})
    parquet.write_table(table, tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [["6", "5"]]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "user,movie\na,b\n", "no columns named 'item'.*data.item_field"),
        ("a.csv", "user,item,date\na,b,1\n", "data.time_field"),
        ("a.csv", "user,item\na,b\n ,c\n", "line 3: The user is"),
        ("a.csv", "user,item,timestamp\na,b,1/2/2024\n", "line 2: The time '1/2/2024'"),
        ("a.txt", "a b 1\na c 2024-01-01\n", "line 2: It has another kind of time"),
        ("a.txt", "a b\na c 1\n", "line 2: .* has 3 cells"),
        ("a.txt", "a b 5 881250949\n", "line 1: The time"),
    ],
)
def test_bad_events_are_refused_with_their_line(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Some users return to an item, one has a history longer than the context, and one is short."""
    folder, data = tmp_path_factory.mktemp("items"), events.generated(users=150, items=30, length=7)
    histories = [[data.items[i] for i in own] for own in data.ids.reshape(150, 7)]
    histories[0] += [*histories[1], "only_held_out"]
    rows = [*enumerate(histories), ("short", ["item3", "item4"])]
    (folder / "a.txt").write_text("".join(f"{user} {x}\n" for user, own in rows for x in own))
    keys = {"data.source": str(folder / "a.txt"), "context": 8, "head": "sampled(num_samples=16)"}
    keys |= {"model": "transformer(width=16, layers=1, dropout=0)", "optimizer": "lazy_adam"}
    keys |= {"steps": 200, "eval_every": 25, "learning_rate": 0.03, "schedule": "constant"}
    config = softmax_lab.load_config("next_item", keys | {"devices": 2})
    return folder / "run", softmax_lab.train(config, folder / "run"), histories


def test_the_test_metrics_are_those_of_the_best_weights_by_the_protocol(trained):
    run, summary, histories = trained
    metrics, model = summary["metrics"], softmax_lab.load_model(run)
    logged = [row.get("valid/ndcg_at_10", 0) for row in read_rows(run / "metrics.jsonl")]
    assert summary["best"]["step"] < 200
    assert metrics["valid/ndcg_at_10"] == summary["best"]["valid/ndcg_at_10"] == max(logged)
    assert evaluate(run)["test/ndcg_at_10"] == pytest.approx(metrics["test/ndcg_at_10"])

    training = [x for own in histories for x in own[:-2]] + ["item3", "item4"]
    counts = np.array([training.count(item) for item in model.items])
    assert json.loads((run / "catalogue.json").read_text())["counts"] == counts.tolist()
    ids = [np.array([model.items.index(x) for x in own]) for own in histories]
    scores = np.zeros((len(ids), len(counts)))
    for rows, _, hidden in model.batches([own[:-1] for own in ids]):
        scores[rows] = model.head.log_softmax(model.head_params, hidden)[: len(rows)]
    for prefix, table in {"": scores, "popularity_": np.tile(counts, (len(ids), 1))}.items():
        ranks = np.array(
            [
                [x for x in np.argsort(-row, kind="stable") if x == own[-1] or x not in own].index(
                    own[-1]
                )
                for row, own in zip(table, ids, strict=True)
            ]
        )
        assert metrics[f"test/{prefix}hit_rate_at_10"] == pytest.approx(np.mean(ranks < 10))
        ndcg = np.mean((ranks < 10) / np.log2(ranks + 2))
        assert metrics[f"test/{prefix}ndcg_at_10"] == pytest.approx(ndcg)
    assert metrics["test/ndcg_at_10"] > 1.5 * metrics["test/popularity_ndcg_at_10"]


def test_recommend_gives_unseen_items_and_skips_unknown_ones(trained):
    model, history = softmax_lab.load_model(trained[0]), trained[2][0]
    known, unknown, empty, lost = model.recommend([history, ["?", *history], [], ["?"]], 5)
    assert known == unknown and len(known) == 5 and not set(known) & set(history)
    assert empty == lost == [model.items[index] for index in model.by_popularity[:5]]
    (rest,) = model.recommend([history], 99)
    assert rest[:5] == known and sorted(rest) == sorted(set(model.items) - set(history))
    with pytest.raises(InputError, match="list of histories"):
        model.recommend(["item1"])

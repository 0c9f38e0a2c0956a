"""What sharper attention does to SmolLM2 past its 8,192 trained positions, without retraining.

    python -m experiments.attention.pretrained_length [--length=12288] [--documents=1]

A document is a stretch of the State of the Union addresses, with five-digit keys planted in it.
Some are asked for just before position 8,192, and the others at the end. So one pass gives the
perplexity and the keys found, both within the trained positions and past them. A key counts as
found if each of its digits is the likeliest token, which is when greedy decoding would write it.

Twice the length takes nearly four times as long. A pass that has finished is not run again.
"""

import argparse
import json
from typing import Any, NamedTuple

import numpy as np

import softmax_lab
from experiments import public_models, recording
from experiments.sizes import size

TRAINED = size(8192, toy=1536)
BAND = TRAINED // 8
OWNERS = (
    *("falcon", "otter", "badger", "camel", "dolphin", "eagle", "ferret", "giraffe", "heron"),
    *("jaguar", "koala", "lemur", "moose", "newt", "ostrich", "panda", "rabbit", "salmon"),
    *("tiger", "turtle", "walrus", "zebra", "beaver", "cobra"),
)
EARLY_KEYS, LATE_KEYS = size((8, 16), toy=(2, 2))


def conditions(length: int) -> dict[str, dict[str, str]]:
    """The overrides of each row of the table. All but the first have YaRN's stretched angles."""
    factor = length / TRAINED
    stretched = {"model.positions.stretch": f"yarn(factor={factor}, train_length={TRAINED})"}
    clipped = f"clipped_log_n(train_length={TRAINED})"
    return {
        "As published": {},
        "Stretched": stretched,
        "Stretched, `clipped_log_n`": stretched | {"attention.scaling": clipped},
        "Stretched, `yarn`": stretched | {"attention.scaling": f"yarn(factor={factor})"},
        "Stretched, `adaptive_temperature`": stretched
        | {"attention.normalizer": "adaptive_temperature"},
    }


class Document(NamedTuple):
    """Its ids, which of them are the corpus's own, and the places of each asked key's digits."""

    ids: np.ndarray
    is_text: np.ndarray
    answers: list[np.ndarray]


def document(model: Any, length: int, seed: int) -> Document:
    """The `seed`-th stretch of the test text, with keys at even depths."""
    rng = np.random.default_rng(seed)
    corpus = model.encode(public_models.sotu("test"))
    ids = corpus.take(seed * length + np.arange(length), mode="wrap")
    is_text, answers = np.ones(length, bool), []
    owners = iter(rng.permutation(OWNERS))

    def write(place: int, lead: np.ndarray, key: np.ndarray) -> np.ndarray:
        sentence = np.concatenate([lead, key, model.encode(".\n")])
        places = place + np.arange(len(sentence))
        assert is_text[places].all(), "Two sentences overlap. Choose another length."
        ids[places], is_text[places] = sentence, False
        return places[len(lead) : len(lead) + len(key)]

    groups = []
    for count, end in ((EARLY_KEYS, TRAINED), (LATE_KEYS, length)):
        leads = [model.encode(f"\nThe pass key of the {next(owners)} is ") for _ in range(count)]
        keys = [model.encode(str(key)) for key in rng.integers(10_000, 100_000, count)]
        room = max(len(lead) for lead in leads) + 7
        start = place = end - count * room
        for index in rng.permutation(count):  # Asked in another order than they are planted.
            answers.append(write(place, leads[index], keys[index]))
            place = answers[-1][-1] + 1 + len(model.encode(".\n"))
        groups.append((leads, keys, start, room))
    for leads, keys, start, room in groups:
        for index, (lead, key) in enumerate(zip(leads, keys, strict=True)):
            place = int((index + 0.5) / len(keys) * (start - room))
            while not is_text[place : place + room].all():
                place -= 1
            write(place, lead, key)
    return Document(ids, is_text, answers)


def read(overrides: dict[str, str], length: int, seed: int) -> dict[str, Any]:
    """One pass over one document: the text's −log p by position, and that of each key."""
    model = softmax_lab.load_model(public_models.source(public_models.SMOLLM2), overrides)
    ids, is_text, answers = document(model, length, seed)
    hidden = np.roll(np.asarray(model.hidden(ids[None]))[0], 1, axis=0)  # Row t predicts ids[t].
    nats = -np.asarray(model.head.log_prob(model.head_params, hidden, ids), np.float64)
    is_text[0] = False
    asked = np.concatenate(answers)
    likeliest = np.asarray(model.head.top_k(model.head_params, hidden[asked], 1)[1])[:, 0]
    return {
        "nats": np.where(is_text, nats, np.nan).tolist(),
        "key_nats": [float(nats[places].sum()) for places in answers],
        "found": [bool((likeliest == ids[asked])[np.isin(asked, own)].all()) for own in answers],
    }


def remembered(name: str, overrides: dict[str, str], length: int, seed: int) -> dict[str, Any]:
    """`read`, or what it gave before."""
    stem = "".join(filter(str.isalnum, name))
    file = recording.RUNS / "pretrained_length" / f"{stem}_{length}_{seed}.json"
    if not file.exists():
        found = read(overrides, length, seed)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(found))
    return json.loads(file.read_text())


def summarized(passes: list[dict[str, Any]], baseline: list[dict[str, Any]]) -> dict[str, Any]:
    """One row's figures. Its change is paired with the baseline's, in blocks of 256 tokens."""
    nats, key_nats, found = (np.array([own[key] for own in passes]) for key in passes[0])
    change = (nats - np.array([own["nats"] for own in baseline]))[:, TRAINED:].reshape(-1, 256)
    blocks = np.nanmean(change[np.isfinite(change).sum(1) > 128], axis=1)
    return {
        "within": np.exp(np.nanmean(nats[:, :TRAINED])),
        "past": np.exp(np.nanmean(nats[:, TRAINED:])),
        "last": np.exp(np.nanmean(nats[:, -BAND:])),
        "change_past": np.nanmean(change),
        "change_past_error": blocks.std(ddof=1) / np.sqrt(len(blocks)),
        "by_position": np.exp(np.nanmean(nats.reshape(len(nats), -1, BAND // 2), axis=(0, 2))),
        "found_within": found[:, :EARLY_KEYS].sum(),
        "found_past": found[:, EARLY_KEYS:].sum(),
        "key_nats_past": key_nats[:, EARLY_KEYS:].mean(),
        "key_nats": key_nats,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--length", type=int, default=size(12_288, toy=2304))
    parser.add_argument("--documents", type=int, default=1)
    args = parser.parse_args()
    if args.length <= TRAINED or args.length % BAND:
        parser.error(f"--length must be a multiple of {BAND} above {TRAINED}.")
    passes = {
        name: [remembered(name, overrides, args.length, seed) for seed in range(args.documents)]
        for name, overrides in conditions(args.length).items()
    }
    rows = {name: summarized(own, passes["Stretched"]) for name, own in passes.items()}
    recording.save_results("pretrained_length", vars(args) | rows)
    header = ["", "Perplexity within", "Perplexity past", f"Perplexity, last {BAND:,}"]
    header += [f"Passkeys within, of {EARLY_KEYS * args.documents}"]
    header += [f"Passkeys past, of {LATE_KEYS * args.documents}", "Nats per passkey, past"]
    cells = {"within": ".2f", "past": ".2f", "last": ".2f"}
    cells |= {"found_within": "d", "found_past": "d", "key_nats_past": ".2f"}
    table = [[name, *(format(row[k], f) for k, f in cells.items())] for name, row in rows.items()]
    recording.publish_table("pretrained_length", header, table)


if __name__ == "__main__":
    main()

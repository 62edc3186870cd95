"""`select(order_by=...)` beside Python's stable sort."""

import random

import pytest
from helpers import prepared, texts_of, write_jsonl

import tokenloom as tl
from tokenloom.selecting import repeats as select_repeats
from tokenloom.selecting import steps as select_steps

rng = random.Random(0)
RECORDS = [
    {"text": f"<{n}>" + "x" * rng.randrange(9), "id": n, "score": rng.choice([None, 0.0, 2.5, 3.0]), "lang": lang}
    for n, lang in enumerate(rng.choices(["en", "de", "Zu"], k=120))
]
BY_TEXT = {record["text"]: record for record in RECORDS}


def records_of(dataset):
    return [BY_TEXT[text] for text in texts_of(dataset)]


def best_first(record):
    return record["score"] is None, -(record["score"] or 0)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("ordering") / "data", RECORDS, keep="id,score,lang", shard_size="1kB")


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(select_steps, "BLOCK_DOCUMENTS", 64)
    monkeypatch.setattr(select_repeats, "_COPIES_AT_ONCE", 100)


@pytest.mark.parametrize(
    ("order_by", "key"),
    [
        ("Score DESC", best_first),
        ("score nulls first, lang", lambda r: (r["score"] is not None, r["score"] or 0, r["lang"])),
        ("score / score desc, num_tokens desc -- NaN is null", lambda r: (not r["score"], -len(r["text"]))),
        ("percentile(score) desc", best_first),
        ("lang::enum('en', 'Zu', 'de')", lambda r: ["en", "Zu", "de"].index(r["lang"])),
    ],
)
def test_keys_sort_as_in_sql_and_ties_keep_their_order(data, order_by, key):
    assert records_of(tl.select(data, order_by=order_by)) == sorted(RECORDS, key=key)


def test_it_sorts_what_the_other_steps_leave_and_joined_columns_follow(data, tmp_path, cli):
    late = write_jsonl(tmp_path / "late.jsonl", [{"id": n, "key_0": n % 4} for n in range(120)])
    steps = {"where": "id > 9", "repeat": "1 + id % 3 / 2", "tokens": 900, "join": late, "on": "id"}
    flags = [word for name, value in steps.items() for word in (f"--{name}", value)]
    cli("select", data, *flags, "--order-by", "key_0 desc", "--out", tmp_path / "sorted")
    expected = sorted(records_of(tl.select(data, **steps)), key=lambda record: -(record["id"] % 4))
    assert records_of(tmp_path / "sorted") == expected and len({each["id"] for each in expected}) < len(expected)
    assert tl.load(tmp_path / "sorted").table(["key_0"])[0].to_pylist() == [each["id"] % 4 for each in expected]
    assert "--order-by 'key_0 desc'" in cli("info", tmp_path / "sorted").out
    assert not texts_of(tl.select(data, where="false", order_by="id"))


@pytest.mark.parametrize("packing", ["concat", "in_order"])
def test_each_source_of_a_blend_is_a_curriculum_of_its_own(data, packing):
    halves = [{"type": "slice", "begin": at, "end": at + 0.5, "dataset": tl.load(data)} for at in (0, 0.5)]
    curriculum = tl.select({"type": "blended", "datasets": halves, "weights": [3, 1]}, order_by="score desc")
    expected = [sorted(half, key=best_first) for half in (RECORDS[:60], RECORDS[60:])]
    assert records_of(curriculum) == expected[0] + expected[1]
    samples = curriculum.samples(32, shuffle=False, packing=packing)
    seen = [[], []]
    for index in range(16):
        tokens = samples[index]
        ids = [
            int(part.partition(b">")[0])
            for part in bytes(tokens[tokens < 256].tolist()).split(b"<")[1:]
            if b">" in part
        ]
        seen[ids[0] >= 60] += ids
    assert len(seen[0]) > 2 * len(seen[1]) > 0
    for ids, half in zip(seen, expected, strict=True):
        places = [[each["id"] for each in half].index(number) for number in ids]
        assert places == (list(range(len(ids))) if packing == "in_order" else sorted(places)) and places[0] == 0


@pytest.mark.parametrize(
    ("order_by", "message"),
    [
        ("scor desc", 'Did you mean "score"'),
        ("1", "names no column"),
        ("'score' desc", "names no column"),
        ("score limit 3", "only keys"),
        ("score; select 1", "only keys"),
        ("lang collate nocase", r"lower\(x\)"),
        ("random()", "differs from run to run"),
        ("score down", "syntax error"),
        ("", "syntax error"),
    ],
)
def test_what_would_not_sort_as_written_is_an_error(data, order_by, message):
    with pytest.raises(tl.TokenloomError, match=message):
        tl.select(data, order_by=order_by)

import numpy as np
import pytest
from helpers import some_texts, texts_of, write_jsonl

import tokenloom as tl
from tokenloom import storage

TEXTS = some_texts(40)


def test_a_selection_is_made_replaced_and_sampled_in_a_bucket(bucket, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": text, "id": n} for n, text in enumerate(TEXTS)])
    tl.prepare(source, f"{bucket.url}/data", tokenizer="bytes", keep="id")
    storage.write_bytes(
        f"{bucket.url}/scores.csv", b"id,score\n" + b"".join(b"%d,%d\n" % (n, n % 4) for n in range(40))
    )
    data = tl.load(f"{bucket.url}/data")
    tl.select(data.select([0, 1]), f"{bucket.url}/good")
    with pytest.raises(tl.TokenloomError, match="`overwrite=True`"):
        tl.select(data, f"{bucket.url}/good")
    tl.select(
        f"{bucket.url}/data",
        f"{bucket.url}/good",
        where="score = 0",
        join=f"{bucket.url}/scores.csv",
        on="id",
        overwrite=True,
    )
    good = tl.load(f"{bucket.url}/good")
    assert texts_of(good) == TEXTS[::4] and good.table()["score"].to_pylist() == [0] * 10
    assert np.array_equal(good.samples(16)[:], data.select(range(0, 40, 4)).samples(16)[:])
    assert tl.verify(good)["selections"] == 1 and len(storage.list_folder(f"{bucket.url}/good")) == 4


def test_edits_are_stored_and_read_in_a_bucket(bucket):
    data = f"{bucket.url}/data"
    tl.prepare(TEXTS, data, tokenizer="bytes")
    edits = {"replace": [(tl.find(data, "a"), "AA")], "mask": tl.find(data, "b"), "group_by": "document % 3"}
    tl.select(data, f"{bucket.url}/edited", **edits)
    stored, in_memory = (
        next(iter(tl.Loader(each.samples(16), 32))).targets
        for each in (tl.load(f"{bucket.url}/edited"), tl.select(data, **edits))
    )
    assert np.array_equal(stored, in_memory) and {ord("A"), -100} < set(stored.flat) and ord("a") not in stored

"""Searches that read a bucket and keep their work in it. The oracle is the same search on disk."""

from helpers import prepared, some_texts

import tokenloom as tl
from tokenloom.scanning import scan


def test_parts_search_a_bucket(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "UNIT_TOKENS", 25_000)
    texts = some_texts(30, longest=200)
    data = prepared(tmp_path / "data", texts + texts[::4] + [text + "!" for text in texts[1::4]], shard_size=3000)
    remote, out = tl.load(bucket.upload(data, "data")), f"{bucket.url}/copies"
    assert tl.duplicates(remote, out=out, part="1/2") is None
    copies = tl.duplicates(remote, out=out, part="0/2")
    assert copies.table() == tl.load(out).table() == tl.duplicates(data).table()
    assert tl.duplicates(remote, out=out).report["near"] > 0
    assert not bucket.client.list_objects_v2(Bucket=bucket.name, Prefix="copies/.tokenloom/")["KeyCount"]
    assert tl.find(remote, "abc").table() == tl.find(data, "abc").table()
    assert tl.leaks(remote, [texts[:5]], words=4).table() == tl.leaks(data, [texts[:5]], words=4).table()

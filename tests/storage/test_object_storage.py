"""Preparing to and training from a bucket."""

import collections
import errno
import itertools
import multiprocessing
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import contents, prepared, some_texts, texts_of, write_jsonl

import tokenloom as tl
from benchmarks.proxy import FAULTS
from tokenloom import storage
from tokenloom.datasets.dataset import node_of
from tokenloom.inputs.options import ReadOptions
from tokenloom.inputs.resolve import resolve_inputs
from tokenloom.storage import remote, s3
from tokenloom.storage.page_cache import PageCache

TEXTS = some_texts(300)
SMALL = {"tokenizer": "bytes", "shard_size": 8000}


def batches(path, steps=1, rank=0, seq_len=32, **options):
    samples = tl.load(path, **options).samples(seq_len=seq_len, seed=1)
    with tl.Loader(samples, 8, rank=rank, world_size=2, prefetch=0) as loader:
        taken = itertools.islice(loader, steps)
        return [[each.input_ids.tolist(), each.targets.tolist(), each.position_ids.tolist()] for each in taken]


def test_a_bucket_gets_the_bytes_that_a_disk_does(bucket, proxy, tmp_path):
    bucket.put("in/a b+é%20.jsonl", write_jsonl(tmp_path / "a.jsonl", TEXTS[:200]).read_bytes())
    bucket.put("in/deeper/", b"")  # a console's stand-in for a folder
    bucket.put(
        "in/deeper/b.jsonl.gz", pa.compress(write_jsonl(tmp_path / "b", TEXTS[200:250]).read_bytes(), "gzip", True)
    )
    pq.write_table(pa.table({"text": TEXTS[250:]}), tmp_path / "c", row_group_size=10)
    bucket.put("in/z.parquet", (tmp_path / "c").read_bytes())
    for out in (tmp_path / "out", f"{bucket.url}/out"):
        tl.prepare(f"{bucket.url}/in/", out, **SMALL)
    assert bucket.contents("out") == contents(tmp_path / "out")
    deleted = [each for each in proxy.requests if each.startswith("DELETE")]
    assert all("/.tokenloom/writers" in each for each in deleted)  # the writer's empty note, so nothing was renamed
    assert texts_of(tmp_path / "out") == TEXTS
    assert batches(f"{bucket.url}/out") == batches(tmp_path / "out")

    proxy.requests.clear()
    assert tl.prepare(f"{bucket.url}/in", f"{bucket.url}/out", **SMALL).documents == len(TEXTS)
    assert not [each for each in proxy.requests if each.startswith("PUT")]


def test_a_format_whose_header_is_filled_in_last(bucket, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", TEXTS[:50])
    for out in (tmp_path / "out", f"{bucket.url}/out"):
        tl.prepare(source, out, tokenizer="bytes", format="fast-llm")
    assert bucket.contents("out") == contents(tmp_path / "out")
    assert batches(f"{bucket.url}/out") == batches(tmp_path / "out")


def test_commands_take_urls(bucket, cli, tmp_path):
    local = prepared(tmp_path / "web", TEXTS, shard_size=8000)
    url = bucket.upload(local, "tree/web")
    assert cli("discover", f"{bucket.url}/tree", "--out", f"{bucket.url}/configs/blend.yaml").code == 0
    assert batches(f"{bucket.url}/configs/blend.yaml") == batches(local)
    assert tl.info(url)["tokens"] == tl.load(local).num_tokens
    assert cli("verify", url).code == 0
    shard = "train-000001-00000.bin"
    bucket.put(f"tree/web/{shard}", (local / shard).read_bytes()[::-1])
    outcome = cli("verify", url)
    assert outcome.code and shard in outcome.out + outcome.err


def test_a_changed_object_is_noticed_and_overwrite_replaces_only_ours(bucket, tmp_path):
    source, out = bucket.put("in.jsonl", b'{"text": "old"}\n'), f"{bucket.url}/out"
    tl.prepare(source, out, tokenizer="bytes")
    bucket.put("in.jsonl", b'{"text": "new"}\n')
    bucket.put("out/notes.txt", b"mine")
    with pytest.raises(tl.TokenloomError, match=r"in\.jsonl has changed"):
        tl.prepare(source, out, tokenizer="bytes")
    tl.prepare(source, out, tokenizer="bytes", overwrite=True)
    assert texts_of(out) == ["new"] and bucket.contents("out")["notes.txt"] == b"mine"


def test_planning_pages_through_the_listing_and_asks_for_no_file(bucket, proxy):
    keys = [f"in/{number:04}.txt" for number in range(bucket.page_size + 10)] + ["in/x/a.txt", "in/y/a.txt"]
    for key in keys:
        bucket.put(key, key.encode())
    sources = resolve_inputs(f"{bucket.url}/in", ReadOptions()).inputs
    assert [(each.name, each.size) for each in sources] == [(f"{bucket.url}/{key}", len(key)) for key in keys]
    assert len(proxy.requests) < 15 and sum("continuation-token" in each for each in proxy.requests) == 1
    assert not sources[0].has_changed()  # the listing's ETag is the object's


def test_parts_in_a_bucket_read_only_their_own_receipts(bucket, proxy, tmp_path):
    source, out = write_jsonl(tmp_path / "in.jsonl", TEXTS), f"{bucket.url}/out"
    options = SMALL | {"shard_size": 3500}
    with ThreadPoolExecutor(2) as pool:
        assert not any(pool.map(lambda n: tl.prepare(source, out, part=f"{n}/4", **options).finished, range(2)))
    proxy.requests.clear()
    assert not tl.prepare(source, out, part="2/4", **options).finished
    receipts = re.findall(r"/\.tokenloom/(\d{6})-", "\n".join(proxy.requests))
    assert {int(unit) % 4 for unit in receipts} == {2}
    assert tl.info(out)["missing_units"] == [3]
    assert tl.prepare(source, out, part="3/4", **options).finished
    tl.prepare(source, tmp_path / "out", **options)
    assert bucket.contents("out") == contents(tmp_path / "out")


@pytest.mark.parametrize("fault", FAULTS)
def test_every_request_may_fail_once(bucket, proxy, tmp_path, fault):
    bucket.put("in/a.jsonl", write_jsonl(tmp_path / "a.jsonl", TEXTS[:50]).read_bytes())
    tl.prepare(f"{bucket.url}/in", tmp_path / "out", tokenizer="bytes")
    seen = collections.Counter()

    def spoil(request):
        seen[request := request.partition("?X-Amz")[0]] += 1
        return fault if seen[request] == 1 else None

    proxy.fault = spoil
    tl.prepare(f"{bucket.url}/in", f"{bucket.url}/out", tokenizer="bytes")
    assert bucket.contents("out") == contents(tmp_path / "out")
    seen.clear()
    assert batches(f"{bucket.url}/out", 1) == batches(tmp_path / "out", 1)


def test_a_large_upload_repeats_only_the_part_that_failed(bucket, proxy, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)  # the least that S3 takes
    data, faults = np.random.default_rng(0).bytes(11 << 20), iter(["503", "unanswered"])
    proxy.fault = lambda request: next(faults, None) if "partNumber=2" in request else None
    storage.write_bytes(f"{bucket.url}/out/a", data)
    assert [sum(f"partNumber={number}" in each for each in proxy.requests) for number in (1, 2, 3)] == [1, 3, 1]
    faults = iter(["unanswered"])
    proxy.fault = lambda request: next(faults, None) if request.startswith("POST") and "uploadId" in request else None
    storage.write_bytes(f"{bucket.url}/out/a", data)
    proxy.fault = lambda request: "503" if "partNumber=3" in request else None
    with pytest.raises(tl.TokenloomError, match="tried 6 times"):
        storage.write_bytes(f"{bucket.url}/out/b", data)
    assert bucket.contents("out") == {"a": data}
    assert not bucket.client.list_multipart_uploads(Bucket=bucket.name).get("Uploads")
    with storage.open_stream(f"{bucket.url}/out/a") as stream:
        proxy.requests.clear()
        assert stream.read() == data and len(proxy.requests) == 1


def test_retries_end_and_the_run_can_be_resumed(bucket, proxy, tmp_path):
    source, out = write_jsonl(tmp_path / "in.jsonl", TEXTS), f"{bucket.url}/out"
    doomed = f"PUT /{bucket.name}/out/train-000001-00000.idx"
    proxy.fault = lambda request: "503" if request == doomed else None
    with pytest.raises(tl.TokenloomError, match=r"train-000001-00000\.idx: .*tried 6 times"):
        tl.prepare(source, out, **SMALL)
    assert proxy.requests.count(doomed) == 6
    with pytest.raises(tl.TokenloomError, match="unfinished"):
        tl.load(out)
    proxy.fault = lambda request: None
    tl.prepare(source, out, **SMALL)
    tl.prepare(source, tmp_path / "out", **SMALL)
    assert bucket.contents("out") == contents(tmp_path / "out")


def test_lasting_faults_are_not_retried(bucket, proxy, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", TEXTS)
    with pytest.raises(tl.TokenloomError, match=r"s3://not-there/out.*No such bucket"):
        tl.prepare(source, "s3://not-there/out", **SMALL)
    with pytest.raises(tl.TokenloomError, match="Invalid bucket name") as raised:
        tl.prepare("s3://a bucket/in.jsonl", tmp_path / "out", **SMALL)
    assert "tried" not in str(raised.value)
    with pytest.raises(tl.TokenloomError, match="Cannot use nonsense://"):
        tl.load("nonsense://a/b")
    proxy.requests.clear()
    proxy.fault = lambda request: "403"
    with pytest.raises(tl.TokenloomError, match=f"{bucket.url}/a.*credentials"):
        storage.read_bytes(f"{bucket.url}/a")
    assert len(proxy.requests) == 2  # the second with the credentials read afresh


@pytest.fixture
def large(bucket, tmp_path):
    """A shard of 4 MB, on disk and in the bucket."""
    rng = np.random.default_rng(0)
    local = prepared(tmp_path / "large", [rng.bytes(5000).hex() for _ in range(200)])
    return local, bucket.upload(local, "large")


def test_training_reads_ranges_side_by_side(large, proxy):
    local, url = large
    before, together = proxy.bytes_returned, threading.Barrier(4, timeout=120)
    read = remote.RemoteStore.read

    def wait_for_the_others(store, path, *where):
        if path.endswith(".bin"):
            together.wait()
        return read(store, path, *where)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(remote.RemoteStore, "read", wait_for_the_others)
        assert batches(url) == batches(local)
    assert proxy.bytes_returned - before < 100_000


def test_reads_go_through_the_driver_where_signed_urls_are_refused(large, proxy):
    local, url = large
    proxy.fault = lambda request: "403" if "X-Amz-Signature" in request else None
    assert batches(url) == batches(local)
    assert sum("X-Amz-Signature" in each for each in proxy.requests) == 1


def test_ranks_share_a_bounded_cache(large, proxy, tmp_path):
    local, url = large
    tl.load(url)  # the ranks are forked from a process that has connections open
    cache = tmp_path / "pages"

    def rank(number):
        assert batches(url, 3, number, cache_dir=cache, cache_size="1MB") == batches(local, 3, number)

    ranks = [multiprocessing.get_context("fork").Process(target=rank, args=[number]) for number in range(2)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
    assert [each.exitcode for each in ranks] == [0, 0]
    assert 0 < sum(map(len, contents(cache).values())) <= 1_000_100


def test_a_cache_spares_requests_and_never_serves_wrong_bytes(large, bucket, proxy, tmp_path):
    local, url = large
    cache = tmp_path / "pages"
    assert batches(url, cache_dir=cache) == batches(local)
    proxy.requests.clear()
    assert batches(url, cache_dir=cache) == batches(local)
    assert not [each for each in proxy.requests if each.startswith("GET") and ".bin" in each]
    for page in cache.glob("*-page"):
        page.write_bytes(page.read_bytes()[:-2] + b"\1\1")
    assert batches(url, cache_dir=cache) == batches(local)
    shard = local / "train-000000-00000.bin"
    shard.write_bytes(np.fromfile(shard, np.uint16)[::-1].tobytes())
    bucket.upload(local, "large")
    assert batches(url, cache_dir=cache) == batches(local)


def test_the_cache_drops_what_was_read_longest_ago(tmp_path):
    cache = PageCache(str(tmp_path), 3500)
    (tmp_path / "mine.txt").write_text("kept")
    for age, key in enumerate("abc"):
        cache.put(key, key.encode() * 1000)
        os.utime(cache._path(key), (age, age))
    cache.get("a")
    cache.put("d", b"d" * 1000)
    assert [key for key in "abcd" if cache.get(key)] == ["a", "c", "d"]
    assert (tmp_path / "mine.txt").exists()


def test_plain_reads_give_the_same_batches_without_a_map(tmp_path, monkeypatch):
    local = prepared(tmp_path / "web", TEXTS, shard_size=5000)
    mapped = batches(local, 20)
    monkeypatch.setattr("mmap.mmap", None)
    assert batches(local, 20, mmap=False) == mapped


def test_a_cache_needs_no_locks(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", refuse)
    cache = PageCache(str(tmp_path), 20_000)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: cache.put(str(number), bytes([number]) * 1000), range(100)))
    cache.put("last", b"page")
    assert cache.get("last") == b"page" and 10_000 < sum(map(len, contents(tmp_path).values())) <= 20_100


@pytest.mark.parametrize("way", ["signed", "through the driver", "cached"])
@pytest.mark.parametrize("new", ["bbbb", "b"])
def test_a_replaced_object_gives_the_old_data_or_an_error(bucket, proxy, tmp_path, way, new):
    url = bucket.put("a.npy", b"aaaa")
    dataset = tl.load(url, dtype="uint8", cache_dir=tmp_path if way == "cached" else None)
    proxy.fault = lambda request: "403" if "X-Amz" in request and way == "through the driver" else None
    tokens = node_of(dataset).shards[0].tokens
    with storage.open_stream(url) as stream:
        bucket.put("a.npy", new.encode())
        for read in (lambda: tokens.slice(2, 4), stream.read):
            with pytest.raises((tl.TokenloomError, OSError), match="replaced or changed after it was opened"):
                read()
    assert bytes(tl.load(url, dtype="uint8", cache_dir=tmp_path).document(0).tolist()) == new.encode()


def test_no_key_is_lost_to_doubled_slashes_or_a_folder_of_its_name(bucket, tmp_path):
    keys = ["in/a.txt", "in//a.txt", "in///b.txt", "in//x//c.txt", "in/d.txt", "in/d.txt/e.txt", "in/f/g.txt"]
    for key in keys:
        bucket.put(key, key.encode())
    bucket.put("in/f", b"")  # Hadoop's stand-in for a folder
    tl.prepare(f"{bucket.url}/in", tmp_path / "all", tokenizer="bytes")
    assert sorted(texts_of(tmp_path / "all")) == sorted(keys)
    tl.prepare(f"{bucket.url}/in/*a.txt", tmp_path / "some", tokenizer="bytes")
    assert texts_of(tmp_path / "some") == ["in//a.txt", "in/a.txt"]


def test_discover_names_a_shard_that_no_config_could(bucket, tmp_path):
    bucket.upload(prepared(tmp_path / "web", TEXTS[:5]), "tree/web")
    bucket.put("tree//b.npy", b"abcd")
    with pytest.raises(tl.TokenloomError, match=r"tree//b\.npy.*doubled slash"):
        tl.discover(f"{bucket.url}/tree", dtype="uint8")

"""Ray against the local engine, and planning, preparing and training on an S3 server (SeaweedFS) on loopback."""

import contextlib
import http.client
import json
import os
import random
import shutil
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tokenloom as tl
from benchmarks.harness import GPT2, ROOT, Bench, Row, measure_function
from benchmarks.proxy import Proxy, client_environment, free_port
from tokenloom.datasets.dataset import node_of

WEED = os.environ.get("WEED", str(ROOT / ".venv-seaweedfs/bin/weed"))
DELAY = 0.03
FILES = 100_000
SEQ_LEN, BATCH = 2048, 32
GOAL_TOKENS, GOAL_CORES, SHARD_BYTES = 15e12, 1000, 256e6


@contextlib.contextmanager
def seaweedfs(folder: Path) -> Iterator[int]:
    """The port of an S3 server with one bucket, "bench"."""
    folder.mkdir()
    ports = {
        f"-{name}.port{kind}": free_port() for name in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    options = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.peers=none", "-dir=."]
    options += ["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.iam=false", "-filer.saveToFilerLimit=1024"]
    options += ["-master.volumeSizeLimitMB=1000", "-volume.max=32", "-filer.localSocket=f", "-s3.localSocket=s"]
    options += [f"{flag}={port}" for flag, port in ports.items()]
    keys = [{"accessKey": "dummy", "secretKey": "dummy"}]
    users = [{"name": "bench", "credentials": keys}, {"name": "anonymous"}]  # unsigned requests fill it sooner
    (folder / "s3.json").write_text(json.dumps({"identities": [user | {"actions": ["Admin"]} for user in users]}))
    with (folder / "log").open("w") as log:
        environment = {"HOME": str(folder), "AWS_EC2_METADATA_DISABLED": "true"}
        server = subprocess.Popen([WEED, "server", *options], cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        # The bucket, and then an object of several chunks: SeaweedFS drops such uploads until it has made its volumes.
        waiting, deadline = [{"": b""}, {"first": bytes(64 << 20)}], time.monotonic() + 180
        while waiting:
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"SeaweedFS did not start:\n{(folder / 'log').read_text()[-3000:]}")
            time.sleep(0.2)
            with contextlib.suppress(OSError):
                _put(ports["-s3.port"], waiting[0])
                del waiting[0]
        yield ports["-s3.port"]
    finally:
        server.kill()
        server.wait()
        for port in ports.values():
            for left in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                left.unlink()


def _put(port: int, files: dict[str, bytes | Path]) -> None:
    """With a type of their own, or SeaweedFS would gzip them, and inflate 8 MB for each range that is read."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, blocksize=1 << 20)) as connection:
        for key, body in files.items():
            size = body.stat().st_size if isinstance(body, Path) else len(body)
            with body.open("rb") if isinstance(body, Path) else contextlib.nullcontext(body) as content:
                headers = {"Content-Length": str(size), "Content-Type": "application/x-raw"}
                connection.request("PUT", f"/bench/{key}".rstrip("/"), content, headers)
            response = connection.getresponse()
            if (answer := response.read()) and response.status != 200:
                raise OSError(answer)


def _warm_up() -> int:
    import tokenloom.preparation.prepare  # noqa: F401

    time.sleep(0.5)  # so that each call gets a worker of its own
    return os.getpid()


def prepare(source: str, out: str, engine: str, workers: int) -> dict:
    """Start-up is the imports, and for Ray its processes too. Loading the tokenizer counts as work."""
    from tests.local_ray import local_ray

    shutil.rmtree(out, ignore_errors=True)
    launched = time.perf_counter()
    with local_ray(workers) if engine == "ray" else contextlib.nullcontext() as ray:
        if ray:
            ray.get([ray.remote(_warm_up).remote() for _ in range(workers)])
        start = time.perf_counter()
        summary = tl.prepare(source, out, tokenizer=GPT2, engine=engine, workers=workers)
        seconds = time.perf_counter() - start
    return {"seconds": seconds, "start_up": start - launched, "tokens": summary.tokens}


def plan(folder: str) -> dict:
    from tokenloom.inputs.resolve import resolve_inputs
    from tokenloom.preparation.planning import Preparation
    from tokenloom.recipes import recipe_for
    from tokenloom.settings import Settings

    start = time.perf_counter()
    settings = Settings(folder, "out")
    preparation = Preparation.of(settings, recipe_for(settings))
    units = preparation.plan(resolve_inputs(folder, preparation.options).inputs)
    return {"seconds": time.perf_counter() - start, "files": sum(len(unit.ranges) for unit in units)}


def list_with_s3fs(folder: str) -> dict:
    import s3fs

    start = time.perf_counter()
    files = s3fs.S3FileSystem().find(folder, detail=True)
    return {"seconds": time.perf_counter() - start, "files": len(files)}


def open_folder(folder: str) -> dict:
    return {"shards": len(node_of(tl.load(folder)).shards)}


def train(folder: str, steps: int) -> dict:
    """Seconds per row, from the loader's first request on: nothing has been read ahead for free."""
    samples = tl.load(folder).samples(seq_len=SEQ_LEN, num_samples=steps * BATCH)
    start = time.perf_counter()
    rows = sum(len(batch.input_ids) for batch in tl.Loader(samples, BATCH))
    return {"seconds": (time.perf_counter() - start) / rows}


def read_one_at_a_time(shard: str, rows: int) -> dict:
    import s3fs

    bucket, length = s3fs.S3FileSystem(), 2 * (SEQ_LEN + 1)
    offsets = random.Random(0).sample(range(bucket.size(shard) - length), rows)
    start = time.perf_counter()
    for offset in offsets:
        bucket.cat_file(shard, start=offset, end=offset + length)
    return {"seconds": (time.perf_counter() - start) / rows}


def _ray(bench: Bench) -> Row:
    source, cores = bench.corpus / "mixed.jsonl", len(os.sched_getaffinity(0))
    ray, local = bench.medians(
        lambda: measure_function(prepare, source, bench.scratch / "ray", "ray", cores),
        lambda: measure_function(prepare, source, bench.scratch / "local", "local", cores),
        repeats=1,
    )
    manifests = {(bench.scratch / engine / "tokenloom.json").read_bytes() for engine in ("ray", "local")}
    assert len(manifests) == 1, "the engines wrote different shards"
    return Row(
        "Prepare 1 GB on Ray, after start-up",
        f"{ray.seconds:.1f} s",
        f"the local engine, {local.seconds:.1f} s",
        local.seconds / ray.seconds,
        1 / 1.3,
        note=f"start-up takes {ray.extra['start_up']:.1f} s",
    )


def _planning(bench: Bench, port: int, proxy: Proxy) -> list[Row]:
    names = [f"many/{'tenth' if number < FILES // 10 else 'rest'}/{number:06}.jsonl" for number in range(FILES)]
    record = b'{"text": "a"}\n'
    for name in names:
        (bench.scratch / name).parent.mkdir(parents=True, exist_ok=True)
        (bench.scratch / name).write_bytes(record)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda first: _put(port, dict.fromkeys(names[first::4], record)), range(4)))
    rows, env = [], client_environment(proxy.port)
    for place, folder in (("on disk", bench.scratch / "many"), ("in a bucket, 30 ms a request", "s3://bench/many")):
        tenth = measure_function(plan, f"{folder}/tenth", env=env)
        proxy.requests.clear()
        whole = measure_function(plan, folder, env=env)
        assert whole.extra["files"] == FILES
        row = Row(f"Plan {FILES:,} files {place}", f"{whole.seconds:.1f} s", "", peak_mb=whole.peak_mb)
        row.note = f"a tenth of them: {tenth.seconds:.1f} s, {tenth.peak_mb:,.0f} MB"
        if proxy.requests:
            row.note += f"; {len(proxy.requests)} requests"
            peer = measure_function(list_with_s3fs, folder, env=env)
            row.peer, row.speedup = f"s3fs, only listing them, {peer.seconds:.1f} s", peer.seconds / whole.seconds
        rows.append(row)
    return rows


def _preparing(bench: Bench, port: int, proxy: Proxy) -> list[Row]:
    """One core, from bucket to bucket, on two work units of the default size; and what follows from that."""
    source, env = bench.scratch / "text.jsonl", client_environment(proxy.port)
    with (bench.corpus / "mixed.jsonl").open("rb") as whole, source.open("wb") as head:
        while head.tell() < 2 * SHARD_BYTES * 0.99:  # not `bench.head`: our peak memory would count as our children's
            head.write(whole.readline())
    _put(port, {"text.jsonl": source})
    proxy.requests.clear()
    remote = measure_function(prepare, "s3://bench/text.jsonl", "s3://bench/out", "local", 1, env=env)
    requests = len(proxy.requests)
    local = measure_function(prepare, source, bench.scratch / "one", "local", 1)
    proxy.requests.clear()
    shards = measure_function(open_folder, "s3://bench/out", env=env).extra["shards"]
    to_open = sum("/train-" in request for request in proxy.requests) / shards

    size, tokens = source.stat().st_size, remote.extra["tokens"]
    scale = GOAL_TOKENS / tokens
    seconds = scale * remote.seconds / GOAL_CORES
    return [
        Row(
            f"Prepare {size / 1e6:.0f} MB from bucket to bucket, one worker, 30 ms a request",
            f"{tokens / remote.seconds / 1e6:.1f} M tokens/s",
            f"on disk, {tokens / local.seconds / 1e6:.1f} M tokens/s",
            local.seconds / remote.seconds,
            peak_mb=remote.peak_mb,
            note=f"{size / tokens:.1f} bytes a token; {requests / shards:.0f} requests to make a shard, "
            f"{to_open:.0f} to open it",
        ),
        Row(
            f"Estimate, not measured: {GOAL_TOKENS / 1e12:.0f} trillion tokens on {GOAL_CORES:,} cores",
            f"{seconds / 60:.0f} min",
            "",
            note=f"the row above, scaled: {scale * size / 1e12:.0f} TB in {scale * shards:,.0f} shards, if the store "
            f"gives {scale * size / seconds / 1e9:.0f} GB/s, takes {2 * GOAL_TOKENS / seconds / 1e9:.0f} GB/s "
            f"and answers {scale * requests / seconds:,.0f} requests/s",
        ),
    ]


def _training(bench: Bench, port: int, proxy: Proxy) -> Row:
    _put(port, {f"train/{path.name}": path for path in (bench.scratch / "one").iterdir() if path.is_file()})
    env = client_environment(proxy.port)
    ours, peer = bench.medians(
        lambda: measure_function(train, "s3://bench/train", 128, env=env),
        lambda: measure_function(read_one_at_a_time, "s3://bench/train/train-000000-00000.bin", 64, env=env),
        repeats=1,
    )
    return Row(
        f"Load shuffled rows of {SEQ_LEN:,} tokens from a bucket, 30 ms a request",
        f"{1 / ours.seconds:,.0f} rows/s",
        f"s3fs, one read at a time, {1 / peer.seconds:,.0f} rows/s",
        peer.seconds / ours.seconds,
        10,
        ours.peak_mb,
    )


def run(bench: Bench) -> list[Row]:
    rows = [_ray(bench)]
    with seaweedfs(bench.scratch / "seaweedfs") as port, Proxy(port, DELAY) as proxy:
        return [*rows, *_preparing(bench, port, proxy), _training(bench, port, proxy), *_planning(bench, port, proxy)]

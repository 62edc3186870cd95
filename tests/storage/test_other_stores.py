"""Stores that are not S3: web servers, and drivers that take a host from the URL."""

import hashlib
import http.server
import re
import threading

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from helpers import texts_of

import tokenloom as tl
from tokenloom import storage

BODY = b'{"text": "one"}\n{"text": "two"}\n'


class Hosted(MemoryFileSystem):
    """As the drivers for HDFS and Azure do, it leaves the host out of its paths and is told it when it is made."""

    protocol = "hosted"

    def __init__(self, host="the default host", **options):
        super().__init__(**options)
        self.store = {"/data/a.txt": fsspec.implementations.memory.MemoryFile(self, "/data/a.txt", host.encode())}

    @staticmethod
    def _get_kwargs_from_urls(url):
        return {"host": url.split("/")[2]}

    @classmethod
    def _strip_protocol(cls, path):
        return re.sub(r"^hosted://[^/]*", "", path)


def test_the_host_of_a_url_reaches_its_driver(tmp_path):
    fsspec.register_implementation("hosted", Hosted, clobber=True)
    tl.prepare(["hosted://one:8020/data", "hosted://box@two/data/a.txt"], tmp_path, tokenizer="bytes")
    assert texts_of(tmp_path) == ["one:8020", "box@two"]


def test_a_replaced_file_is_an_error_with_any_driver():
    memory = fsspec.filesystem("memory")
    memory.pipe_file("/replaced/a.npy", b"aaaa")
    dataset = tl.load("memory://replaced/a.npy", dtype="uint8")
    assert dataset.document(0).tolist() == [97] * 4
    memory.pipe_file("/replaced/a.npy", b"bbbb")
    with pytest.raises(tl.TokenloomError, match="replaced or changed"):
        dataset.document(0)
    memory.rm("/replaced", recursive=True)


class Site(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path[1:].partition(".")[0]
        if name == "missing" or not self.path.endswith((".jsonl", ".npy")):
            return self.send_error(404)
        if name == "busy" and next(self.server.faults, None):
            return self.send_error(503)
        if name == "limited" and next(self.server.faults, None):
            self.send_response(429)
            self.send_header("Retry-After", "50")
            return self.end_headers()
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")) if name != "whole" else None
        body = self.server.body[int(wanted[1]) : int(wanted[2]) + 1] if wanted else self.server.body
        self.send_response(206 if wanted else 200)
        if self.server.version_header:
            self.send_header(self.server.version_header, hashlib.md5(self.server.body).hexdigest())
        if name != "unmeasured":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def web_server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.faults, server.body, server.version_header = iter([True] * 4), BODY, None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def site(web_server):
    return f"http://127.0.0.1:{web_server.server_port}"


@pytest.mark.parametrize("header", ["ETag", "Last-Modified", "Content-MD5", "Digest", None])
def test_a_change_that_keeps_the_size_is_noticed(web_server, site, tmp_path, header):
    web_server.version_header, url = header, f"{site}/a.jsonl"
    assert (storage.stat(url) == storage.stat(url)) == bool(header)
    for _ in range(2):
        assert tl.prepare(url, tmp_path, tokenizer="bytes").documents == 2
    web_server.body = BODY.replace(b"two", b"new")
    with pytest.raises(tl.TokenloomError, match=r"a\.jsonl has changed"):
        tl.prepare(url, tmp_path, tokenizer="bytes")
    tl.prepare(url, tmp_path, tokenizer="bytes", overwrite=True)
    assert texts_of(tmp_path) == ["one", "new"]


@pytest.mark.parametrize("header", ["Last-Modified", None])
def test_neither_cache_serves_what_a_site_had_before(web_server, site, tmp_path, header):
    web_server.version_header = header
    text = {"type": "text", "source": f"{site}/a.jsonl", "tokenizer": "bytes"}
    for word in ("two", "new"):
        web_server.body = BODY.replace(b"two", word.encode())
        assert texts_of(text) == ["one", word]
        shard = tl.load(f"{site}/a.npy", dtype="uint8", cache_dir=tmp_path)
        assert bytes(shard.document(0).tolist()) == web_server.body


def test_parts_agree_on_a_file_that_has_no_version(site, tmp_path):
    finished = [tl.prepare(f"{site}/a.jsonl", tmp_path, tokenizer="bytes", part=f"{n}/2").finished for n in (1, 0)]
    assert finished == [False, True] and texts_of(tmp_path) == ["one", "two"]


def test_a_site_is_left_alone_for_as_long_as_it_asks(site, clock):
    with pytest.warns(tl.TokenloomWarning, match="rate limit.*50 seconds"):
        assert storage.read_bytes(f"{site}/limited.jsonl") == BODY
    assert clock.slept == pytest.approx(2 * 50, abs=0.01)  # each look-up is a HEAD and then a GET


def test_a_busy_site_is_not_taken_for_a_missing_file(site, tmp_path):
    tl.prepare(f"{site}/busy.jsonl", tmp_path, tokenizer="bytes")
    assert texts_of(tmp_path) == ["one", "two"] and not storage.exists(f"{site}/missing.jsonl")


@pytest.mark.parametrize(("name", "cause"), [("unmeasured", "tell its size"), ("whole", "answer requests for ranges")])
def test_a_site_that_cannot_be_read_in_ranges_says_so(site, name, cause):
    with pytest.raises(tl.TokenloomError, match=f"its server does not {cause}. Download the file first"):
        storage.read_ends(f"{site}/{name}.jsonl", 4)

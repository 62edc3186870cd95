"""Stores that are not S3: web servers, and drivers that take a host from the URL."""

import http.server
import re
import threading

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from helpers import texts_of

import tokenloom as tl
from tokenloom import storage
from tokenloom.storage import retries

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
        if name == "missing" or (name == "busy" and next(self.server.faults, None)):
            return self.send_error(404 if name == "missing" else 503)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")) if name != "whole" else None
        body = BODY[int(wanted[1]) : int(wanted[2]) + 1] if wanted else BODY
        self.send_response(206 if wanted else 200)
        if name != "unmeasured":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(retries, "RETRY_DELAYS", (0,) * 5)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.faults = iter([True] * 4)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_busy_site_is_not_taken_for_a_missing_file(site, tmp_path):
    tl.prepare(f"{site}/busy.jsonl", tmp_path, tokenizer="bytes")
    assert texts_of(tmp_path) == ["one", "two"] and not storage.exists(f"{site}/missing.jsonl")


@pytest.mark.parametrize(("name", "cause"), [("unmeasured", "tell its size"), ("whole", "answer requests for ranges")])
def test_a_site_that_cannot_be_read_in_ranges_says_so(site, name, cause):
    with pytest.raises(tl.TokenloomError, match=f"its server does not {cause}. Download the file first"):
        storage.read_ends(f"{site}/{name}.jsonl", 4)

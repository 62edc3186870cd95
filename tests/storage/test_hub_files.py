"""`hf://datasets/org/name/path`, against a small hub on loopback that the real `huggingface_hub` talks to."""

import io
import itertools
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet
import pytest
from helpers import texts_of
from huggingface_hub import constants, file_download

import tokenloom as tl
from tokenloom import storage
from tokenloom.inputs.hub import pinned_files
from tokenloom.settings import HubSettings
from tokenloom.storage import files

COMMIT = "c" * 40
NAME = "hf://datasets/org/name"


def parquet_of(texts):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pa.table({"text": texts}), sink)
    return sink.getvalue()


FILES = {"en/0.parquet": parquet_of(["a", "b"]), "en/1.parquet": parquet_of(["c"]), "fr/0.parquet": parquet_of(["d"])}

ENTRIES = [{"type": "directory", "path": name, "oid": name} for name in ("en", "fr")]
ENTRIES += [{"type": "file", "path": name, "size": len(FILES[name]), "oid": name} for name in FILES]


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append((path, self.headers["Range"]))
        if self.server.spoiled in path and (fault := next(self.server.faults, None)):
            self.answer(fault[0], b"", fault[1])
        elif re.fullmatch(f"/api/datasets/org/name(/revision/(main|{COMMIT}))?", path):
            self.answer(200, json.dumps({"id": "org/name", "sha": COMMIT}).encode())
        elif found := re.fullmatch(f"/api/datasets/org/name/tree/{COMMIT}/?(en|fr|)", path):
            listed = [each for each in ENTRIES if os.path.dirname(each["path"]) == found[1]]
            self.answer(200, json.dumps(listed).encode())
        elif content := FILES.get(path.removeprefix(f"/datasets/org/name/resolve/{COMMIT}/")):
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            self.answer(206, content[first : last + 1])
        else:
            self.answer(404, b"")

    def do_POST(self):
        """Older versions of huggingface_hub ask for some paths' details so."""
        asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        self.answer(200, json.dumps([each for each in ENTRIES if each["path"] in asked]).encode())

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.send_header("Content-Length", len(body))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.spoiled, server.faults = [], "", iter([])
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        for module in (constants, file_download):  # older versions hold a copy in the second
            template = address + "/{repo_id}/resolve/{revision}/{filename}"
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        files._remote.cache_clear()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
        files._remote.cache_clear()


def test_a_glob_of_files_on_the_hub(hub, tmp_path):
    for out, path in [("glob", "en/*.parquet"), ("file", "fr/0.parquet"), ("deep", "**/0.parquet"), ("folder", "en")]:
        tl.prepare(f"{NAME}/{path}", tmp_path / out, tokenizer="bytes")
    found = {out: "".join(texts_of(tmp_path / out)) for out in ("glob", "file", "deep", "folder")}
    assert found == {"glob": "abc", "file": "d", "deep": "abd", "folder": "abc"}
    last = tl.load(tmp_path / "glob").samples(4, shuffle=False).locate(0)[-1]
    assert (last.source, last.row) == (f"hf://datasets/org/name@{COMMIT}/en/1.parquet", 1)


def test_no_more_is_fetched_than_is_read(hub):
    content = FILES["en/0.parquet"]
    assert storage.read_ends(f"{NAME}@{COMMIT}/en/0.parquet", 10, 8) == (len(content), content[:10], content[-8:])
    asked = [wanted for path, wanted in hub.requests if "/resolve/" in path]
    assert asked == ["bytes=0-9", f"bytes={len(content) - 8}-{len(content) - 1}"]


@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_repository_is_refused_at_once(hub, clock, tmp_path, status):
    hub.spoiled, hub.faults = "/resolve/", itertools.repeat((status, {"X-Error-Code": "GatedRepo"}))
    with pytest.raises(tl.TokenloomError, match=r"hf auth login.*accept its terms") as raised:
        tl.prepare(f"{NAME}/en/0.parquet", tmp_path, tokenizer="bytes")
    assert clock.slept < 1 and "OUTAGE" not in str(raised.value)


@pytest.mark.parametrize("spoiled", ["/revision/main", "/resolve/"])
@pytest.mark.parametrize("headers", [{"RateLimit": '"api";r=0;t=199'}, {"Retry-After": "200"}])
def test_a_rate_limit_is_waited_out_as_the_hub_says(hub, clock, spoiled, headers):
    hub.spoiled, hub.faults = spoiled, iter([(429, headers)])
    with pytest.warns(tl.TokenloomWarning, match="rate limit is reached, and it asks for a wait of 200 seconds"):
        assert storage.read_bytes(pinned_files(f"{NAME}/en/0.parquet", HubSettings())) == FILES["en/0.parquet"]
    assert clock.slept == pytest.approx(200, abs=0.01) and sum(spoiled in path for path, _ in hub.requests) == 2


def test_a_rate_limit_longer_than_our_patience_is_told_at_once(hub, clock):
    hub.faults = iter([(429, {"Retry-After": "3600"})])
    with pytest.raises(tl.TokenloomError, match=r"rate limit.*3,600 seconds.*TOKENLOOM_OUTAGE_SECONDS") as raised:
        pinned_files(f"{NAME}/en/0.parquet", HubSettings())
    assert not clock.slept and "Check the name" not in str(raised.value)


@pytest.mark.parametrize("status", [404, 503])
def test_the_last_known_commit_is_used_only_on_request(hub, monkeypatch, status):
    pinned = pinned_files(f"{NAME}/en/0.parquet", HubSettings())
    hub.faults = itertools.repeat((status, {}))
    with pytest.raises(tl.TokenloomError, match=f'`revision="{COMMIT}"`, or set HF_HUB_OFFLINE=1'):
        pinned_files(f"{NAME}/en/0.parquet", HubSettings())
    assert pinned_files(f"{NAME}/en/0.parquet", HubSettings(revision=COMMIT)) == pinned
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert pinned_files(f"{NAME}/en/0.parquet", HubSettings()) == pinned


def test_a_name_that_the_hub_does_not_know(hub, clock):
    with pytest.raises(tl.TokenloomError, match=r"no such dataset or revision.*Check the name"):
        pinned_files("hf://datasets/org/other/a.parquet", HubSettings())
    assert not clock.slept


def test_which_names_are_files():
    choice = HubSettings(revision=COMMIT)
    for name in ("hf://org/name", "hf://datasets/org/name", "hf://datasets/org/name@feature/x", "hf://./a/b/c"):
        assert pinned_files(name, choice) is None
    for name in ("hf://org/name/a/*", "hf://datasets/org/name@refs/convert/parquet/a/*"):
        assert pinned_files(name, choice) == f"hf://datasets/org/name@{COMMIT}/a/*"
    with pytest.raises(tl.TokenloomError, match="Leave out `config` and `split`"):
        pinned_files("hf://datasets/org/name/a/*", HubSettings(split="train"))

"""`hf://datasets/org/name/path`, against a small hub on loopback that the real `huggingface_hub` talks to."""

import io
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet
import pytest
from helpers import texts_of

import tokenloom as tl
from tokenloom.inputs.hub import pinned_files
from tokenloom.settings import HubSettings

COMMIT = "c" * 40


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
        if re.fullmatch(f"/api/datasets/org/name(/revision/(main|{COMMIT}))?", path):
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

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def test_a_glob_of_files_on_the_hub(tmp_path):
    script = f"""
import tokenloom as tl
for out, path in [("glob", "en/*.parquet"), ("file", "fr/0.parquet"), ("deep", "**/0.parquet"), ("folder", "en")]:
    tl.prepare("hf://datasets/org/name/" + path, {str(tmp_path)!r} + "/" + out, tokenizer="bytes")
"""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        local = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        local |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "no_proxy": "127.0.0.1"}
        subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | local, timeout=120)
        server.shutdown()
    found = {out: "".join(texts_of(tmp_path / out)) for out in ("glob", "file", "deep", "folder")}
    assert found == {"glob": "abc", "file": "d", "deep": "abd", "folder": "abc"}
    last = tl.load(tmp_path / "glob").samples(4, shuffle=False).locate(0)[-1]
    assert (last.source, last.row) == (f"hf://datasets/org/name@{COMMIT}/en/1.parquet", 1)


def test_which_names_are_files():
    choice = HubSettings(revision=COMMIT)
    for name in ("hf://org/name", "hf://datasets/org/name", "hf://datasets/org/name@feature/x", "hf://./a/b/c"):
        assert pinned_files(name, choice) is None
    for name in ("hf://org/name/a/*", "hf://datasets/org/name@refs/convert/parquet/a/*"):
        assert pinned_files(name, choice) == f"hf://datasets/org/name@{COMMIT}/a/*"
    with pytest.raises(tl.TokenloomError, match="Leave out --config and --split"):
        pinned_files("hf://datasets/org/name/a/*", HubSettings(split="train"))

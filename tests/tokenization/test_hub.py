"""Tokenizers from a hub that runs here, on loopback."""

import hashlib
import http.server
import json
import threading
import urllib.parse
from importlib.metadata import version
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download, hf_api
from huggingface_hub.utils import _http
from tokenizers import Tokenizer, models

import tokenloom as tl
from tokenloom.shards.folder import MANIFEST
from tokenloom.tokenization.tokenizer_files import load_tokenizer

IS_OLD_CLIENT = version("huggingface_hub").startswith("0.")
NAME = "org/model"
WHOLE = {
    "tokenizer.json": Tokenizer(models.WordLevel({"a": 0, "<end>": 1, "<turn>": 2}, "a")).to_str(),
    "tokenizer_config.json": '{"eos_token": "<turn>", "chat_template": "old"}',
    "config.json": '{"eos_token_id": 1, "model_type": "llama"}',
    "chat_template.jinja": "new",
    "additional_chat_templates/tool_use.jinja": "tools",
    "model.safetensors": "never wanted",
}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        hub.requests.append(path)
        name = "/".join(path.split("/")[5:])
        status, body = 200, hub.files.get(name)
        if hub.failing and hub.failing in path:
            status, body = hub.status, "busy"
        elif "/tree/" in path:
            listed = [{"type": "file", "path": file, "size": len(text), "oid": "0"} for file, text in hub.files.items()]
            body = json.dumps(listed)
        elif path.startswith("/api/"):
            body = json.dumps({"id": NAME, "sha": hub.commit, "siblings": [{"rfilename": each} for each in hub.files]})
        elif body is None:
            status, body = 404, ""
        self.send_response(status)
        self.send_header("X-Repo-Commit", hub.commit)
        self.send_header("ETag", hashlib.sha1(body.encode()).hexdigest())
        self.send_header("Content-Length", str(len(body.encode())))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.commit, server.failing, server.requests = dict(WHOLE), "a" * 40, "", []
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        for module in (constants, file_download):  # older versions hold a copy in the second
            template = address + "/{repo_id}/resolve/{revision}/{filename}"
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(_http.time, "sleep", lambda _: None)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def is_whole(tokenizer):
    return tokenizer.marker("eos") == 2 and tokenizer.chat_templates == {"default": "new", "tool_use": "tools"}


def fill_partly(*names):
    return [Path(huggingface_hub.hf_hub_download(NAME, name)) for name in names]


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("failing", ["tokenizer_config.json", "chat_template.jinja", "/api/"])
@pytest.mark.parametrize("cached", [(), ("tokenizer.json", "config.json")])
def test_a_busy_hub_is_an_error_and_not_an_absent_file(hub, status, failing, cached):
    fill_partly(*cached)
    hub.failing, hub.status = failing, status
    with pytest.raises(tl.TokenloomError, match=r"Cannot fetch.*try again later"):
        load_tokenizer(NAME)
    hub.failing = ""
    assert is_whole(load_tokenizer(NAME))


def test_a_partly_filled_cache_gives_the_same_tokenizer_as_an_empty_one(hub, tmp_path, monkeypatch):
    whole = load_tokenizer(NAME)
    assert is_whole(whole) and not any("safetensors" in path for path in hub.requests)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "other"))
    _, config = fill_partly("tokenizer.json", "tokenizer_config.json")
    assert load_tokenizer(NAME).digest == whole.digest
    config.unlink()
    assert load_tokenizer(NAME).digest == whole.digest


@pytest.mark.skipif(IS_OLD_CLIENT, reason="it keeps no list of files")
def test_a_whole_cache_needs_no_network_and_changes_only_when_the_client_updates_it(hub, tmp_path, monkeypatch):
    first = load_tokenizer(NAME)
    hub.commit, hub.files["chat_template.jinja"], hub.requests = "b" * 40, "newer", []
    assert load_tokenizer(NAME).digest == first.digest
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path / "fresh"))
    assert load_tokenizer(NAME).digest == first.digest and hub.requests == []
    fill_partly("tokenizer.json")
    assert load_tokenizer(NAME).chat_templates["default"] == "newer"
    assert load_tokenizer(f"{NAME}@{'a' * 40}").digest == first.digest


@pytest.mark.skipif(IS_OLD_CLIENT, reason="it cannot go offline once it has made a request")
def test_offline_a_cache_that_may_be_partial_is_used_only_by_its_folder(hub, monkeypatch):
    _, config = fill_partly("tokenizer.json", "tokenizer_config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(tl.TokenloomError, match=rf"chat_template\.jinja.*giving {config.parent} as the tokenizer"):
        load_tokenizer(NAME)
    assert load_tokenizer(config.parent).marker("eos") == 2


def test_a_repository_without_a_definition(hub):
    del hub.files["tokenizer.json"]
    with pytest.raises(tl.TokenloomError, match=r"no tokenizer\.json.*save_pretrained"):
        load_tokenizer(NAME)


@pytest.mark.parametrize(("seen", "resumes"), [("tokenizer_config.json", True), ("config.json", False)])
def test_a_folder_made_from_a_partial_cache_goes_on_if_its_markers_were_right(hub, tmp_path, seen, resumes):
    (partial := tmp_path / "partial").mkdir()
    for name in ("tokenizer.json", seen):
        (partial / name).write_text(WHOLE[name])
    tl.prepare(["a\n"], out=tmp_path / "out", tokenizer=partial)
    (tmp_path / "out" / MANIFEST).unlink()
    assert (load_tokenizer(partial).digest in load_tokenizer(NAME).former_digests) == resumes
    if resumes:
        assert tl.prepare(["a\n"], out=tmp_path / "out", tokenizer=NAME).finished
    else:
        with pytest.raises(tl.TokenloomError, match='"tokenizer" differs'):
            tl.prepare(["a\n"], out=tmp_path / "out", tokenizer=NAME)

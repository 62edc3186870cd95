"""What `prompts` reads and what it writes."""

import contextlib
import gzip
import http.server
import json
import os
import random
import shlex
import tempfile
import threading
import time

import pytest
from families import GPT2, PROSE, ROBERTA, reference_of, tokenizer_of
from helpers import prepared, write_jsonl

import tokenloom as tl
from tokenloom.prompting import corpora
from tokenloom.storage.files import LocalStore

pytestmark = pytest.mark.filterwarnings("error::tokenloom.TokenloomWarning")

TEXT = PROSE.replace("License", "Licença 許可證")


def make(inputs, out=None, **options):
    return tl.prompts(inputs, out, **{"tokenizer": "bytes", "num_prompts": 30, "input_len": 120} | options)


@pytest.fixture
def book(tmp_path):
    (tmp_path / "book.txt").write_bytes(TEXT.encode())
    return tmp_path / "book.txt"


@pytest.fixture
def template(tmp_path):
    (tmp_path / "chat.jinja").write_text("The user has said: {{ messages[0].content }} Reply:")
    return tmp_path / "chat.jinja"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("windows.TXT", TEXT.replace("\n", "\r\n").encode("utf-8-sig")),
        ("wide.txt", TEXT.encode("utf-16")),
        ("packed.txt.gz", gzip.compress(TEXT.encode())),
        ("no-suffix", TEXT.encode()),
        ("one.jsonl", json.dumps({"text": TEXT}).encode()),
        ("one.json", json.dumps({"text": TEXT, "type": "book"}).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_same_text_gives_the_same_prompts(book, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert make(tmp_path / name).texts == make(book).texts


def test_documents_are_joined_by_a_blank_line(tmp_path):
    words = [f"doc{n} " * 5 for n in range(500)]
    write_jsonl(tmp_path / "in/a.jsonl", [{"body": each} for each in words[:250]])
    write_jsonl(tmp_path / "in/b.jsonl", [{"body": each} for each in words[250:]])
    made = make(tmp_path / "in", text_field="body")
    assert all(prompt in "\n\n".join(words) and "\n\n" in prompt for prompt in made.texts)
    assert made.texts == make(words).texts


def test_a_file_read_in_place_gives_the_same(book, tmp_path, monkeypatch):
    (other := tmp_path / "other.txt").write_bytes(TEXT[::-1].encode("utf-8-sig"))
    copied = [make(inputs, num_prompts=200).texts for inputs in (book, [book, other])]
    monkeypatch.setattr(corpora, "IN_PLACE_BYTES", 0)
    assert [make(inputs, num_prompts=200).texts for inputs in (book, [book, other])] == copied
    book.write_bytes(TEXT.replace("\n", "\r\n").encode())
    assert all(prompt in TEXT for prompt in make(book).texts)
    book.write_bytes(b"caf\xe9 au lait " * 100)
    with pytest.raises(tl.TokenloomError, match=r"book.txt, byte [\d,]+: .* `encoding"):
        make(book)


def test_little_of_a_large_file_is_read(tmp_path, monkeypatch):
    (path := tmp_path / "large.txt").write_bytes(TEXT.encode() * 1000)
    sizes, read = [], LocalStore.read
    monkeypatch.setattr(LocalStore, "read", lambda *arguments: sizes.append(arguments[3]) or read(*arguments))
    monkeypatch.delattr(LocalStore, "open")
    assert len(make(path)) == 30 and 0 < sum(sizes) < 100_000


def test_unpacking_stops_at_the_limit(tmp_path):
    used = [TEXT] * (100_000 // (len(TEXT.encode()) + 2) + 1)  # the last of them passes the limit
    path = write_jsonl(tmp_path / "long.jsonl", [*used, "UNREAD " * 10**5])
    with pytest.warns(tl.TokenloomWarning, match="only the first .* `max_size`"):
        limited = make(path, max_size="100kB")
    assert limited.texts == make(write_jsonl(tmp_path / "short.jsonl", used)).texts


@pytest.mark.parametrize("content", [b"", b" \r\n\n", b"\xef\xbb\xbf"])
def test_an_empty_file(book, tmp_path, content):
    book.write_bytes(content)
    with pytest.raises(tl.TokenloomError, match=r"book\.txt is empty"):
        make(book, tmp_path / "out.jsonl")
    assert os.listdir(tmp_path) == ["book.txt"]


def test_the_input_is_never_overwritten(book):
    with pytest.raises(tl.TokenloomError, match="both an input and `out`"):
        make(book, book)


def test_a_blend_keeps_its_shares_and_loses_its_markers(tmp_path):
    rng = random.Random(0)
    documents = {
        name: ["".join(rng.choices(alphabet, k=rng.randrange(1, 300))) for _ in range(200)]
        for name, alphabet in {"prose": "abc é鬱", "code": "{}();= "}.items()
    }
    for name, texts in documents.items():
        prepared(tmp_path / name, texts, tokenizer=tokenizer_of(ROBERTA), shard_size="10kB")
    members = [{"type": "file", "path": str(tmp_path / name)} for name in documents]
    config = {"type": "blended", "datasets": members, "weights": [0.7, 0.3]}
    made = make(config, tokenizer=tokenizer_of(GPT2), num_prompts=100)
    assert made.summary()["sources"] == {"prose": 70, "code": 30}
    for prompt, source in zip(made.texts, made.sources, strict=True):
        assert prompt in "\n\n".join([*documents[source], ""]) and len(reference_of(GPT2).encode(prompt)) == 120
    for name in ("mix.yaml", "mix.json"):
        (tmp_path / name).write_text(json.dumps(config))
        assert make(tmp_path / name).texts == make(tl.load(config)).texts
    assert set(make(tmp_path / "code").sources) == {"code"}
    with pytest.raises(tl.TokenloomError, match="must be the only input"):
        make([tmp_path / "code", tmp_path / "prose"])


class Site(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name, body = self.path[1:].partition("?")[0], TEXT.encode()
        self.send_response({"missing": 404, "moved": 302}.get(name, 200))
        self.send_header("Location", "/book")
        if name not in ("endless", "slow"):
            body = {"book.jsonl.gz": gzip.compress(json.dumps({"text": TEXT}).encode()), "empty": b""}.get(name, body)
            self.send_header("Content-Length", str(len(body) + (name == "cut")))
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(body)
            while name in ("endless", "slow"):
                self.wfile.write(body)
                time.sleep(0.05 * (name == "slow"))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("name", ["book", "moved", "book.jsonl.gz?download=true", "bók.txt"])
def test_a_url(site, book, name):
    made = make(f"{site}/{name}")
    assert made.texts == make(book).texts and made.sources[0] == f"{site}/{name}"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("missing", {}, "the server answered 404"),
        ("book", {"max_size": 1000}, "over the limit of 1,000 bytes"),
        ("endless", {"max_size": "1MB"}, "over the limit"),
        ("slow", {"timeout": 0.2}, "not downloaded within 0.2 seconds"),
        ("cut", {}, "the download broke off"),
        ("empty", {}, "is empty"),
    ],
)
def test_a_bad_url(site, name, options, message):
    with pytest.raises(tl.TokenloomError, match=f"^{site}/{name}:? {message}"):
        make(f"{site}/{name}", **options)


def test_a_url_among_texts_is_text(site):
    texts = [f"{site}/missing", f"{site}/missing is gone", "mix.yaml", TEXT]
    assert all(prompt in "\n\n".join([*texts, ""]) for prompt in make(texts).texts)


def test_a_text_without_blanks_is_not_a_path():
    text = "".join(f"第{n}章。" for n in range(500))
    assert all(prompt in text for prompt in make([text]).texts)


def test_nothing_is_left_open_or_behind(book, tmp_path, monkeypatch):
    folder, bad = prepared(tmp_path / "data", [TEXT]), write_jsonl(tmp_path / "bad.jsonl", [TEXT, {}])
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    make(book)
    before = set(os.listdir("/dev/fd"))
    make(book, tmp_path / "out.jsonl"), make(folder)
    with pytest.raises(tl.TokenloomError, match="line 2") as held:
        make(bad)
    assert held.value and set(os.listdir("/dev/fd")) <= before and not os.listdir(scratch)


def written(book, format, **options):
    path = book.with_name("out.jsonl")
    made = make(book, path, format=format, range_ratio=0.5, **options)
    return made, [json.loads(line) for line in path.read_text("ascii").splitlines()]


@pytest.mark.parametrize(
    ("format", "keys"),
    [
        ("vllm", {"prompt": "texts", "output_tokens": "output_lens"}),
        ("aiperf", {"text": "texts", "output_length": "output_lens"}),
        ("guidellm", {"prompt": "texts", "prompt_tokens_count": "input_lens", "output_tokens_count": "output_lens"}),
    ],
)
def test_flat_formats(book, format, keys):
    made, records = written(book, format)
    assert records == [{key: getattr(made, name)[n] for key, name in keys.items()} for n in range(30)]
    assert made.command.startswith(format) and "out.jsonl" in made.command


def test_token_ids_are_those_of_the_server(book):
    made, records = written(book, "ids", tokenizer=tokenizer_of(ROBERTA))
    assert [each["prompt_token_ids"] for each in records] == [reference_of(ROBERTA).encode(t).ids for t in made.texts]


def test_openai_batches(book, template):
    made, records = written(book, "openai", model="served")
    body = {"model": "served", "prompt": made.texts[1], "max_tokens": made.output_lens[1]}
    assert records[1] == {"custom_id": "prompt-1", "method": "POST", "url": "/v1/completions", "body": body}
    made, records = written(book, "openai", chat_template=template)
    messages = [{"role": "user", "content": made.texts[1]}]
    assert records[1]["url"] == "/v1/chat/completions"
    assert records[1]["body"] == {"model": "bytes", "messages": messages, "max_completion_tokens": made.output_lens[1]}


def test_sglang_finds_the_output_length_in_the_answer(book, tmp_path):
    made = make(book, tmp_path / "out.json", format="sglang", tokenizer=tokenizer_of(ROBERTA), range_ratio=0.5)
    turns = [each["conversations"] for each in json.loads((tmp_path / "out.json").read_text())]
    assert [question["value"] for question, _ in turns] == made.texts
    assert [len(reference_of(ROBERTA).encode(answer["value"])) for _, answer in turns] == made.output_lens
    with pytest.raises(tl.TokenloomError, match="SGLang drops"):
        make(book, tmp_path / "out.json", format="sglang", output_len=1)


def test_the_command_line_takes_the_flags_of_vllm(cli, book, template, tmp_path):
    out = tmp_path / "my prompts.jsonl"
    flags = ["--tokenizer", "bytes", "--num-prompts", 9, "--input-len", 99, "--output-len", 7, "--seed", 3]
    flags += ["--chat-template", template]
    outcome = cli("prompts", "--input", book, "--output", out, *flags)
    assert outcome.code == 0 and "Shared-prefix rate: 14.4%" in outcome.out  # the template's first block, 8 times
    command = " ".join(shlex.split(outcome.out.splitlines()[-1]))
    assert command.startswith("vllm bench serve --model bytes --backend openai-chat --endpoint /v1/chat/completions")
    assert f"--dataset-path {out} --num-prompts 9 --custom-output-len -1 --skip-chat-template" in command
    first = out.read_bytes()
    summary = json.loads(cli("prompts", book, "--out", out, *flags, "--json").out)
    assert out.read_bytes() == first and (summary["input_len"]["total"], summary["output_len"]["max"]) == (891, 7)
    assert "No input" in cli("prompts", "--out", out, *flags).err
    assert "ends in .jsonl" in cli("prompts", book, "--out", tmp_path / "out.txt", "--tokenizer", "bytes").err

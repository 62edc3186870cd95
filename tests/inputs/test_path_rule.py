"""What is taken for a path, and what for a text."""

import fsspec
import pytest
from helpers import texts_of, write_jsonl

import tokenloom as tl


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "my data/a.jsonl", ["from a file"])
    write_jsonl(tmp_path / "web/a.jsonl", ["from the web"])
    memory = fsspec.filesystem("memory")
    memory.pipe_file("/rule/my data.jsonl", b'{"text": "from a file"}')
    yield
    memory.rm("/rule", recursive=True)


def by_prepare(given):
    return texts_of(tl.prepare(given, "out", tokenizer="bytes", overwrite=True).out)


def by_load_chunks(given):
    tl.cache(clear=True)
    tl.load_chunks(given, tokenizer="bytes", n_ctx=1)
    return texts_of(tl.cache()[0]["path"])


@pytest.mark.parametrize("read", [by_prepare, by_load_chunks])
class TestInPython:
    @pytest.mark.parametrize("name", ["my data/*.jsonl", "my data/*", "my d?ta", "memory://rule/my data.jsonl"])
    def test_a_url_or_a_glob_that_matches_is_a_path(self, read, name):
        assert read([name]) == ["from a file"]

    @pytest.mark.parametrize(
        "names", [["web", "cdoe"], ["my dtaa/*.jsonl"], ["web", "my dtaa"], ["my dtaa/a.jsonl"], ["my data/*.jsnl"]]
    )
    def test_a_slip_in_typing_one_is_an_error(self, read, names):
        with pytest.raises(tl.TokenloomError, match=r"no such file|no file matches"):
            read(names)

    @pytest.mark.parametrize("texts", [["Is it so?", "***", "*/"], ["memory is short", "see notes.txt"]])
    def test_sentences_are_texts(self, read, texts):
        assert read(texts) == texts


@pytest.mark.parametrize("names", [["web", "cdoe"], ["wbe", "cdoe"], ["two words"]])
def test_configs_and_the_command_line_take_paths_only(names, tmp_path, cli):
    with pytest.raises(tl.TokenloomError, match="no such file"):
        tl.load({"type": "text", "source": names, "tokenizer": "bytes"})
    (tmp_path / "chunks.yaml").write_text(f"{{source: {names}, tokenizer: bytes, n_ctx: 1}}")
    with pytest.raises(tl.TokenloomError, match="no such file"):
        tl.load_chunks(tl.ChunkConfig.from_yaml("chunks.yaml"))
    assert "no such file" in cli("prepare", *names, "--out", "out", "--tokenizer", "bytes").err
    assert "no such file" in cli("prompts", *names, "--out", "out.jsonl", "--tokenizer", "bytes").err

"""What the cache keeps of a tokenizer."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from families import PROSE, encode, reference_ids, tokenizer_of

import tokenloom as tl
from tokenloom.tokenization import definition, derived, library
from tokenloom.tokenization.encoders import encoder_for
from tokenloom.tokenization.fast_path import pipelines
from tokenloom.tokenization.tokenizer_files import from_definition

TEXTS = [PROSE[:3000], "it's   1 中文\r\n"]


def use(name):
    """All that is derived, by a tokenizer that has nothing in memory."""
    known = tokenizer_of(name)
    tokenizer = from_definition(name, known.definition, known.config)
    encoder, spelling = encoder_for(tokenizer), tokenizer.token_bytes
    assert encode(encoder, TEXTS) == reference_ids(name, TEXTS) and encoder.description.startswith("gigatoken")
    facts = tokenizer.fingerprint, tokenizer.vocab_size, tokenizer.frame, tokenizer.pipeline
    return tokenizer, (*facts, spelling.data.tobytes(), spelling.offsets.tolist(), spelling.decoding)


def entries():
    return sorted(Path(derived.folder()).iterdir())


@pytest.mark.parametrize("name", ["qwen2", "mistral"])
def test_the_second_use_parses_no_vocabulary(name, monkeypatch):
    first = use(name)[1]
    monkeypatch.setattr(definition, "_cut_out_model", None)
    tokenizer, second = use(name)
    assert second == first and "model" not in vars(tokenizer.parsed)


def test_a_damaged_or_foreign_entry_is_made_again():
    expected = use("qwen2")[1]
    whole = {path: path.read_bytes() for path in entries()}
    contents = list(whole.values())
    for spoil in (
        lambda content: content[: len(content) // 2],
        lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
        lambda content: contents[contents.index(content) - 1],  # sound, but the answer to another question
        lambda content: b"",
    ):
        for path, content in whole.items():
            path.write_bytes(spoil(content))
        assert use("qwen2")[1] == expected
        assert {path: path.read_bytes() for path in entries()} == whole


@pytest.mark.parametrize("change", ["our code", "tokenizers"])
def test_another_version_makes_its_own_plan(change, monkeypatch):
    use("qwen2")
    planned, plan = [], pipelines._plan
    monkeypatch.setattr(pipelines, "_plan", lambda *arguments: planned.append(1) or plan(*arguments))
    if change == "our code":
        monkeypatch.setattr(derived, "_hash_of_our_code", lambda: "other")
    else:
        monkeypatch.setattr(library.installed(), "__version__", library.installed().__version__ + ".post1")
    use("qwen2"), use("qwen2")
    assert planned == [1]


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_a_cache_that_takes_nothing_changes_nothing(code, monkeypatch):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", refuse)
        without = use("qwen2")[1]
    assert entries() == [] and use("qwen2")[1] == without


def test_writers_at_once_leave_one_whole_entry_which_clearing_removes():
    answer = list(range(20_000))
    with ThreadPoolExecutor(4) as pool:
        assert all(each == answer for each in pool.map(lambda _: derived.remembered(["q"], lambda: answer), range(8)))
    assert len(entries()) == 1 and derived.remembered(["q"], list) == answer
    tl.cache(clear=True)
    assert derived.remembered(["q"], list) == []

import itertools
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import datasets
import huggingface_hub
import numpy as np
import pytest
from families import BERT, GPT2, ROBERTA, reference_ids, reference_of, tokenizer_of
from helpers import EOS, prepared, some_texts, stream_of, texts_of, write_jsonl

import tokenloom as tl
from tokenloom.preparation import worker

TEXTS = some_texts(100)
OTHER = some_texts(30, tag="v")


def texts_in(source, **settings):
    """With chunks of one token, the inputs are the whole stream but its last EOS."""
    ids = tl.load_chunks(source, **{"tokenizer": "bytes", "n_ctx": 1} | settings).input_ids.ravel().tolist()
    return [bytes(part).decode() for is_eos, part in itertools.groupby(ids, EOS.__eq__) if not is_eos]


@pytest.fixture
def repository(tmp_path):
    """A dataset repository with two configs, laid out as on the hub."""
    for config, split, texts in [("en", "train", TEXTS), ("en", "dev", OTHER), ("fr", "train", OTHER[:5])]:
        write_jsonl(tmp_path / f"repo/{config}/{split}.jsonl", texts)
    (tmp_path / "repo/README.md").write_text("""---
configs:
- {config_name: en, default: true, data_files: [{split: train, path: en/train*}, {split: dev, path: en/dev*}]}
- {config_name: fr, data_files: [{split: train, path: fr/train*}]}
---
""")
    return tmp_path / "repo"


@pytest.fixture
def hub(repository, monkeypatch):
    """Stands in for the hub's two calls; the real `datasets` then reads the local repository."""
    state, real = SimpleNamespace(sha="a" * 40, loads=[]), datasets.load_dataset

    def load_dataset(name, config, revision, **options):
        state.loads.append((name, revision))
        return real(str(repository), config, **options)

    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", lambda self, name, **options: state)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return state


@pytest.mark.parametrize("name", [GPT2, ROBERTA])
def test_chunks_are_the_naive_loops(name):
    texts, eos = ["quotes <|endoftext|> and </s>", *TEXTS], tokenizer_of(name).marker("eos")
    stream = [token for ids in reference_ids(name, texts) for token in (*ids, eos)]
    chunks = tl.load_chunks(texts, tokenizer=tokenizer_of(name), n_ctx=16)
    size = (len(stream) - 1) // 16 * 16
    assert (
        chunks.input_ids.ravel().tolist() == stream[:size] and chunks.targets.ravel().tolist() == stream[1 : size + 1]
    )
    assert stream.count(eos) == len(texts) and chunks.decode(0).startswith(texts[0])


def test_every_kind_of_source(tmp_path, repository):
    table = datasets.Dataset.from_dict({"text": TEXTS, "other": range(100)})
    table.save_to_disk(tmp_path / "saved", num_shards=3)
    datasets.DatasetDict({"train": table, "validation": table.select(range(7))}).save_to_disk(tmp_path / "splits")
    file = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    shuffled = table.select(range(99, -1, -1)).select(range(99, -1, -1)).with_format("numpy")
    sources = [TEXTS, table, shuffled, table.to_iterable_dataset(), file, [str(file)], f"hf://{repository}"]
    for number, source in enumerate([*sources, tmp_path / "saved", tmp_path / "splits"]):
        assert texts_in(source) == TEXTS
        assert texts_in(source, n_documents=5, portion="last") == TEXTS[-5:]
        tl.prepare(source, tmp_path / f"out{number}", tokenizer="bytes")
        assert texts_of(tmp_path / f"out{number}") == TEXTS
    assert texts_in(iter(TEXTS), fraction=0.5) == TEXTS[:50]
    assert texts_in(tmp_path / "splits", split="validation") == TEXTS[:7]
    assert texts_in(repository, split="dev") == OTHER and texts_in(repository, config="fr") == OTHER[:5]
    for source in (repository, tmp_path / "splits", file):
        with pytest.raises(tl.TokenloomError, match="`split`"):
            texts_in(source, split="nope")
    with pytest.raises(tl.TokenloomError, match=r'no field "body" \(found: text, other\)'):
        texts_in(table, text_field="body")
    with pytest.raises(tl.TokenloomError, match="no such file"):
        texts_in([str(tmp_path / "typo.jsonl")])


def test_texts_are_not_taken_for_paths_nor_paths_for_texts(tmp_path, cli):
    for texts in (["and/or", "either/or"], ["数据", "集"], ["notes.txt", "two\nlines"]):
        assert texts_in(texts) == texts
    tl.prepare(["a.txt", "数据" * 200], tmp_path / "out", tokenizer="bytes")
    assert texts_of(tmp_path / "out") == ["a.txt", "数据" * 200]
    assert "no such file" in cli("prepare", "my data", "--out", tmp_path / "never", "--tokenizer", "bytes").err


def test_frames_transforms_and_sets_of_paths(tmp_path):
    table = datasets.Dataset.from_dict({"id": [1, 2], "text": ["a", "b"]})
    assert texts_in(table.to_pandas()) == ["a", "b"]
    assert texts_in(table.with_transform(lambda rows: {"text": [text.upper() for text in rows["text"]]})) == ["A", "B"]
    name = str(write_jsonl(tmp_path / "a.jsonl", ["inside"]))
    assert texts_in({name}) == texts_in(iter([name])) == texts_in(np.array([name])) == ["inside"]


def test_hub_names_are_pinned_to_a_commit_and_served_offline(hub, monkeypatch, tmp_path, cli):
    assert texts_in("org/data", split="dev") == texts_in("hf://org/data", split="dev") == OTHER
    assert hub.loads == [("org/data", "a" * 40)]
    hub.sha = "b" * 40
    texts_in("org/data", split="dev")
    assert hub.loads[1:] == [("org/data", "b" * 40)]
    assert (
        cli(
            "prepare", "hf://org/data@" + "c" * 40, "--config", "fr", "--out", tmp_path / "o", "--tokenizer", "bytes"
        ).code
        == 0
    )
    assert hub.loads[2:] == [("org/data", "c" * 40)] and texts_of(tmp_path / "o") == OTHER[:5]
    call = f"tl.load_chunks('org/data', split='dev', tokenizer={GPT2!r}, n_ctx=8)"
    expected = eval(call).decode(0)
    script = f"""
import sys, tokenloom as tl
assert {call}.decode(0) == {expected!r}
assert not {{"datasets", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(tl.TokenloomError, match="cannot be fetched"):
        texts_in("org/unseen")


def test_the_first_documents_are_all_that_is_read(tmp_path):
    taken = []
    endless = (taken.append(n) or {"text": f"document {n}"} for n in itertools.count())
    assert texts_in(endless, n_documents=50) == [f"document {n}" for n in range(50)] and len(taken) == 50
    file = write_jsonl(tmp_path / "a.jsonl", ["a", "", "b", {"text": None}, "c"])
    assert texts_in(file, n_documents=2) == ["a", "b"]
    with pytest.raises(tl.TokenloomError, match=r"a.jsonl, line 4"):
        texts_in(file, n_documents=3)
    with pytest.warns(tl.TokenloomWarning, match="1 bad records"):
        chunks = tl.load_chunks(file, tokenizer="bytes", n_ctx=5, n_documents=3, on_error="skip")
    assert [(piece.source, piece.row) for piece in chunks.locate(0)] == [(str(file), row) for row in (1, 3, 5)]


def test_fractions_and_portions():
    assert texts_in(TEXTS, fraction=0.29) == TEXTS[:29]
    assert texts_in(some_texts(2000), fraction=0.001) == some_texts(2)
    chosen = texts_in(TEXTS, n_documents=20, portion="random")
    assert len(set(chosen)) == 20 and chosen == [text for text in TEXTS if text in chosen] != TEXTS[:20]
    assert texts_in(TEXTS, n_documents=20, portion="random", seed=5) == chosen
    assert texts_in(TEXTS, n_documents=20, portion="random", portion_seed=5) != chosen


def test_draws_by_seed_tokenize_nothing_again(tmp_path, monkeypatch):
    file = write_jsonl(tmp_path / "a.jsonl", TEXTS)

    def draw(source, **settings):
        return tl.load_chunks(source, **{"tokenizer": "bytes", "n_ctx": 32} | settings).input_ids.tolist()

    for source in (file, TEXTS):
        every = draw(source)
        with monkeypatch.context() as patch:
            patch.setattr(worker, "_UnitWriter", None)
            assert sorted(draw(source, n_samples=len(every))) == sorted(every)
            assert draw(source, n_samples=30)[:10] == draw(source, n_samples=10) != draw(source, n_samples=10, seed=1)
            assert len(draw(source, n_ctx=8)) > len(every)
    changed = [text.replace("a", "z") for text in TEXTS]
    assert texts_in(write_jsonl(file, changed)) == texts_in(changed) == changed


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_documents": 5, "fraction": 0.5}, "only one"),
        ({"n_documents": 101}, "has 100 documents"),
        ({"n_documents": 101, "portion": "last"}, "has 100 documents"),
        ({"fraction": 0.001}, "less than one"),
        ({"n_samples": 1000}, f"make {(len(stream_of(TEXTS)) - 1) // 8} chunks.* About 2\\d\\d documents"),
        ({"max_n_ctx": 4}, "limit of 4"),
        ({"n_sample": 1}, 'n_sample: unknown key. Did you mean "n_samples"'),
        ({"n_ctx": 0}, "n_ctx: .*greater than 0"),
        ({"tokenizer": BERT}, "eos.token"),
        ({"tokenizer": None}, "A tokenizer is needed"),
    ],
)
def test_faults(settings, message):
    with pytest.raises(tl.TokenloomError, match=message):
        tl.load_chunks(TEXTS, **{"tokenizer": "bytes", "n_ctx": 8} | settings)


def test_ready_ids_are_used_as_they_are():
    table = datasets.Dataset.from_dict({"input_ids": [[1, 2, 70_000], [4, 5]]})
    assert tl.load_chunks(table, ids_field="input_ids", n_ctx=2).targets.tolist() == [[2, 70_000], [4, 5]]
    with pytest.raises(tl.TokenloomError, match="row 1: the id 70000 is outside"):
        tl.load_chunks(table, ids_field="input_ids", n_ctx=2, tokenizer="bytes")


def test_the_result_in_torch_and_datasets():
    from torch.utils.data import DataLoader

    chunks = tl.load_chunks(TEXTS, tokenizer="bytes", n_ctx=8, n_samples=6)
    inputs, targets = next(iter(DataLoader(chunks, batch_size=6)))
    assert np.array_equal(inputs, chunks.input_ids) and np.array_equal(targets, chunks.targets)
    assert chunks.to_dataset()[2] == {"input_ids": chunks[2][0].tolist(), "targets": chunks[2][1].tolist()}


def test_yaml_and_text_nodes_share_the_cache(tmp_path, cli):
    write_jsonl(tmp_path / "raw/a.jsonl", TEXTS)
    prepared(tmp_path / "shards", OTHER)
    (tmp_path / "chunks.yaml").write_text("source: raw/a.jsonl\ntokenizer: bytes\nn_ctx: 1\nn_documents: 1e1\nbos:\n")
    assert texts_in(tl.ChunkConfig.from_yaml(tmp_path / "chunks.yaml")) == TEXTS[:10]
    text = {"type": "text", "source": "raw/*.jsonl", "tokenizer": "bytes", "n_documents": 10}
    config = {"type": "blended", "weights": [1, 1], "datasets": [text, {"type": "file", "path": "shards"}]}
    (tmp_path / "mix.yaml").write_text(json.dumps(config))
    assert texts_of(tmp_path / "mix.yaml") == TEXTS[:10] + OTHER
    assert [entry["documents"] for entry in tl.cache()] == [10] and "a.jsonl" in cli("cache").out
    assert cli("cache", "--clear").code == 0 and tl.cache() == []


def test_several_processes_ask_at_once(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", some_texts(20_000))
    script = f"import tokenloom as tl; print(tl.load_chunks({str(file)!r}, tokenizer='bytes', n_ctx=8, n_samples=3)[2])"
    processes = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(3)]
    assert len({process.communicate()[0] for process in processes}) == 1
    assert [process.returncode for process in processes] == [0, 0, 0] and len(tl.cache()) == 1


@pytest.mark.parametrize("name", [GPT2, ROBERTA])
def test_every_row_can_start_with_bos(name):
    tokenizer = tokenizer_of(name)
    stream = [token for ids in reference_ids(name, TEXTS) for token in (*ids, tokenizer.marker("eos"))]
    chunks = tl.load_chunks(TEXTS, tokenizer=tokenizer, n_ctx=16, bos="row")
    starts = range(0, len(stream) - 15, 15)
    assert chunks.input_ids.tolist() == [[tokenizer.marker("bos"), *stream[n : n + 15]] for n in starts]
    assert chunks.targets.tolist() == [stream[n : n + 16] for n in starts]
    assert chunks.locate(1, 0).document is None and chunks.locate(1)[0].position == 1
    assert [chunks.locate(1, n).id for n in range(16)] == chunks.input_ids[1].tolist()


@pytest.mark.parametrize("name", [GPT2, "llama2"])
def test_a_tokens_characters_are_the_references_offsets(tmp_path, name):
    texts = ["A naïve café 語 😀 at last.", "Second one,\nof two lines", "and more to fill"]
    file, tokenizer = write_jsonl(tmp_path / "a.jsonl", texts), tokenizer_of(name)
    chunks = tl.load_chunks(file, tokenizer=tokenizer, n_ctx=4, bos=True)
    places = [chunks.locate(index, position, context=5) for index in range(len(chunks)) for position in range(4)]
    assert [place.id for place in places] == chunks.input_ids.ravel().tolist()
    for number, text in enumerate(texts[:2]):
        bos, *own, eos = [place for place in places if place.document == number]
        offsets = reference_of(name).encode(text, add_special_tokens=False).offsets
        assert [place.characters[1] for place in own[1:]] == [end for _, end in offsets[1:]]
        assert (bos.characters, eos.characters, eos.row) == ((0, 0), (len(text), len(text)), number + 1)
        for place in own:
            begin, end = place.characters
            assert place.text == text[begin:end] and place.context == text[max(begin - 5, 0) : end + 5]
    assert {place.text for place in places if place.characters[0] == texts[0].index("😀") and not place.document} == {
        "😀"
    }


def test_decoding_ids():
    import torch

    chunks = tl.load_chunks(["hello world"], tokenizer="bytes", n_ctx=5)
    for ids in (0, -2, chunks.input_ids[0], list(b"hello"), torch.tensor([*b"hello", -100]), torch.tensor(0)):
        assert chunks.decode(ids) == "hello"
    for wrong, message in [(104, r"pass \[104\]"), ([9999], "not an id of bytes"), ("a", "a list of ids")]:
        with pytest.raises(tl.TokenloomError, match=message):
            chunks.decode(wrong)
    with pytest.raises(tl.TokenloomError, match="5 positions"):
        chunks.locate(0, 5)


def test_prepared_folders_and_selections(tmp_path):
    folder = prepared(tmp_path / "data", TEXTS, shard_size=1000)
    for settings in (
        {},
        {"n_documents": 7},
        {"fraction": 0.2, "portion": "random"},
        {"fraction": 0.1, "portion": "last"},
    ):
        assert texts_in(folder, tokenizer=None, **settings) == texts_in(TEXTS, **settings)
    tl.select(folder, tmp_path / "stored", where="document % 3 = 0")
    assert texts_in(tmp_path / "stored", split="train[:4]") == TEXTS[:12:3]
    selection = tl.load(folder).select([9, 3])
    assert texts_in(selection) == [TEXTS[9], TEXTS[3]]
    chunks = tl.load_chunks(selection, n_ctx=4, bos="row")
    assert chunks.input_ids[0, 0] == EOS and (chunks.locate(0, 1).document, chunks.locate(0, 1).row) == (0, 10)
    for settings, message in [({"tokenizer": GPT2}, "was tokenized with bytes"), ({"eos": False}, "`eos` says how")]:
        with pytest.raises(tl.TokenloomError, match=message):
            texts_in(folder, **settings)


@pytest.mark.parametrize("part", ["[:10%]", "[25%:-25%]", "[3:9]", "[-4:]", "[0:50%]"])
def test_split_slices_are_those_of_datasets(tmp_path, repository, part):
    (instruction,) = datasets.ReadInstruction.from_spec("dev" + part).to_absolute({"dev": len(OTHER)})
    expected, file = OTHER[instruction.from_ : instruction.to], repository / "en/dev.jsonl"
    assert texts_in(repository, split="dev" + part) == expected
    for source in (file, OTHER, prepared(tmp_path / "data", OTHER)):
        assert texts_in(source, split="train" + part) == expected
    assert texts_in(file, split=part, n_documents=2, portion="last") == expected[-2:]


def test_a_slice_counts_every_row_and_reads_no_further(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"text": None}, "", "a", "b", {"text": None}])
    assert texts_in(file, split="train[1:4]") == ["a", "b"]
    with pytest.raises(tl.TokenloomError, match=r"a.jsonl, line 5"):
        texts_in(file, split="train[2:]")
    assert texts_in(({"text": str(n)} for n in itertools.count()), split="[2:4]") == ["2", "3"]
    for split in ("train[:1.5%]", "train[5:10%]", "train[:200%]", "train[:5]+test"):
        with pytest.raises(tl.TokenloomError, match="Write one slice"):
            texts_in(file, split=split)


@pytest.mark.parametrize("split", ["train[5:5]", "train[1000:]", "train[:0%]"])
def test_an_empty_slice_is_named(tmp_path, split):
    for source in (TEXTS, prepared(tmp_path / "data", TEXTS)):
        with pytest.raises(tl.TokenloomError, match="slice holds nothing"):
            tl.load_chunks(source, tokenizer="bytes", n_ctx=4, split=split)


def test_flags_that_datasets_ignores_stop_the_run(tmp_path, repository):
    with pytest.raises(tl.TokenloomError, match=r'ignores `document_per`.*`allow="ignored-flags"`'):
        tl.prepare(repository, tmp_path / "out", tokenizer="bytes", split="dev", document_per="paragraph")

"""`convert` of selections, columns and samples, and to the formats that are plain files."""

import datetime
import json
import shutil
import struct

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from families import GPT2, HARD_TEXT
from helpers import documents_of, prepared, some_texts, stream_of, texts_of

import tokenloom as tl
from tokenloom.arrays import digest
from tokenloom.conversion.converted import AllDocuments
from tokenloom.datasets.dataset import node_of

RECORDS = [{"text": text, "score": n % 5, "blank": None} for n, text in enumerate(some_texts(200))]


@pytest.fixture
def web(tmp_path):
    return prepared(tmp_path / "web", RECORDS, keep="score,blank", shard_size="3kB")


@pytest.fixture
def answers(tmp_path):
    records = [{"q": f"{n} + {n} = ", "a": str(2 * n)} for n in range(50)]
    return prepared(tmp_path / "answers", records, prompt_field="q", completion_field="a")


def llmc_tokens(path):
    """As llm.c documents its files."""
    data = path.read_bytes()
    magic, version, count = struct.unpack("<3i", data[:12])
    tokens = np.frombuffer(data, {(20240520, 1): "<u2", (20240801, 7): "<u4"}[magic, version], offset=1024)
    assert len(tokens) == count and not any(data[12:1024])
    return tokens.tolist()


@pytest.mark.parametrize("largest", [500, 70_000])
def test_llmc_files_hold_every_token_in_order(tmp_path, largest):
    documents = [[n, largest, n + 1] for n in range(300)]
    tl.prepare([{"ids": ids} for ids in documents], tmp_path / "ids", ids_field="ids")
    summary = tl.convert(tmp_path / "ids", tmp_path / "out", format="llm.c", shard_size="1kB")
    files = sorted((tmp_path / "out").glob("[!.]*"))
    assert [each.name for each in files] == [f"train-{n:05d}-of-00004.bin" for n in range(4)]
    assert [token for each in files for token in llmc_tokens(each)] == np.ravel(documents).tolist()
    assert (summary.tokens, summary.splits["train"]["shards"]) == (900, 4)


def test_llmc_is_narrow_where_it_can_be_and_refuses_masks(tmp_path, web, answers):
    tl.convert(web, tmp_path / "out", format="llm.c")
    (file,) = (tmp_path / "out").glob("*.bin")
    assert file.stat().st_size == 1024 + 2 * tl.load(web).num_tokens
    assert tl.load(file).document(0).tolist() == llmc_tokens(file)
    with pytest.raises(tl.TokenloomError, match="loss masks"):
        tl.convert(answers, tmp_path / "masked", format="llm.c")


def lines_in(folder):
    return [json.loads(line) for path in sorted(folder.glob("*.jsonl")) for line in path.read_bytes().splitlines()]


def test_jsonl_gives_back_the_text_and_prepares_to_the_same_tokens(tmp_path):
    texts = [text for text in HARD_TEXT if text]
    data = prepared(tmp_path / "data", [{"text": t, "n": n} for n, t in enumerate(texts)], tokenizer=GPT2, keep="n")
    scored = tl.score(tl.load(data).select(range(len(texts) - 1, -1, -1)), lambda batch: list(map(len, batch)))
    assert tl.convert(scored, tmp_path / "out", format="jsonl", shard_size="4kB").splits["train"]["shards"] > 1
    rows = [(row["n"], row["text"], row["score"]) for row in lines_in(tmp_path / "out")]
    assert rows == [(n, text, len(text)) for n, text in enumerate(texts)][::-1]
    tl.prepare(tmp_path / "out", tmp_path / "again", tokenizer=GPT2)
    assert documents_of(tl.load(tmp_path / "again")) == documents_of(scored)
    max((tmp_path / "out").rglob("*-last.json")).unlink()  # as a kill leaves it
    with pytest.raises(tl.TokenloomError, match="is unfinished"):
        tl.prepare(tmp_path / "out", tmp_path / "partly", tokenizer=GPT2)


def test_jsonl_spells_values_that_json_lacks(tmp_path):
    values = {"day": datetime.date(2020, 1, 2), "raw": b"\xff\x00", "nan": float("nan"), "inf": float("inf")}
    table = pa.Table.from_pylist([{"text": "a", **values}]).append_column("at", pa.array([1], pa.timestamp("ns")))
    pq.write_table(table, tmp_path / "a.parquet")
    tl.prepare(tmp_path / "a.parquet", tmp_path / "data", tokenizer="bytes", keep=[*values, "at"])
    tl.convert(tmp_path / "data", tmp_path / "out", format="jsonl")
    (row,) = lines_in(tmp_path / "out")
    assert [row[name] for name in [*values, "at"]] == [
        "2020-01-02",
        "_wA=",
        None,
        "Infinity",
        "1970-01-01 00:00:00.000000001",
    ]


def test_jsonl_refuses_what_it_would_lose(tmp_path, web, answers):
    pairs = [{"chosen": "a", "rejected": "b", "prompt": "c"}]
    pairs = prepared(tmp_path / "pairs", pairs, prompt_field="prompt", chosen_field="chosen", rejected_field="rejected")
    for data, options in [(answers, {}), (pairs, {}), (web, {"tokens": 100, "seq_len": 10})]:
        with pytest.raises(tl.TokenloomError, match='format="parquet"'):
            tl.convert(data, tmp_path / "out", format="jsonl", **options)
    assert not (tmp_path / "out").exists()


def test_jsonl_of_conversations_and_of_a_weighted_blend_has_a_way_on(tmp_path, web, answers):
    with pytest.raises(tl.TokenloomError, match='allow="ignored-masks"'):
        tl.convert(answers, tmp_path / "out", format="jsonl")
    summary = tl.convert(answers, tmp_path / "out", format="jsonl", allow="ignored-masks")
    assert [row["text"] for row in lines_in(tmp_path / "out")] == [f"{n} + {n} = {2 * n}" for n in range(50)]
    assert "decoded" in summary.encoder and summary.splits["train"]["trained_tokens"] == summary.tokens
    members = [{"type": "file", "path": str(each)} for each in (web, prepared(tmp_path / "small", ["a"]))]
    blend = {"type": "blended", "datasets": members, "weights": [1, 1]}
    with pytest.raises(tl.TokenloomError, match='allow="ignored-weights"') as refusal:
        tl.convert(blend, tmp_path / "blend", format="jsonl")
    assert "seq_len" not in str(refusal.value)
    assert tl.convert(blend, tmp_path / "blend", format="jsonl", allow="ignored-weights").documents == 201
    with pytest.raises(tl.TokenloomError, match="tokenloom score --name"):
        tl.convert(tl.score(web, lambda texts: texts, name="text"), tmp_path / "clash", format="jsonl")


def test_parquet_of_a_selection_has_its_columns(tmp_path, web, answers):
    chosen = [150, 3, 3, 77]
    tl.convert(tl.load(web).select(chosen), tmp_path / "out", format="parquet", shard_size=100)
    rows = datasets.load_dataset(str(tmp_path / "out"), split="train", cache_dir=str(tmp_path / "cache")).to_list()
    assert [(bytes(row["input_ids"][:-1]).decode(), row["score"], row["source_row"]) for row in rows] == [
        (RECORDS[n]["text"], n % 5, n + 1) for n in chosen
    ]
    summary = tl.convert(answers, tmp_path / "masked", format="parquet")
    masks = pq.read_table(tmp_path / "masked")["loss_mask"].to_pylist()
    assert masks == [tl.load(answers).loss_mask(n).tolist() for n in range(50)]
    assert summary.splits["train"]["trained_tokens"] == sum(map(sum, masks))


@pytest.mark.parametrize("chosen", [None, [199, 0, 0, *range(50, 150, 3)]])
def test_shards_keep_the_columns(tmp_path, web, chosen):
    dataset = tl.load(web) if chosen is None else tl.load(web).select(chosen)
    tl.convert(dataset, tmp_path / "out", format="fast-llm", shard_size="1kB")
    converted = tl.load(tmp_path / "out")
    assert documents_of(converted) == documents_of(dataset)
    assert (
        converted.table().select(["score", "blank"]).to_pylist()
        == dataset.table().select(["score", "blank"]).to_pylist()
    )


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_tokens_writes_a_runs_samples_in_order(tmp_path, web, cli, packing):
    code = prepared(tmp_path / "code", some_texts(40, tag="c"))
    (tmp_path / "mix.yaml").write_text(
        f"{{type: blended, weights: [1, 2], datasets: [{{type: file, path: {web}}}, {{type: file, path: {code}}}]}}"
    )
    run = ["convert", tmp_path / "mix.yaml", "--tokens", "10k", "--seq-len", 32, "--packing", packing]
    assert cli(*run, "--seed", 5, "--out", tmp_path / "out", "--shard-size", "4kB").code == 0
    samples = tl.load(tmp_path / "mix.yaml").samples(32, seed=5, num_samples=313, packing=packing)
    converted, batch = tl.load(tmp_path / "out"), next(iter(tl.Loader(samples, 313)))
    assert documents_of(converted) == samples[:].tolist()
    assert [converted.loss_mask(n)[1:].tolist() for n in range(313)] == (batch.targets >= 0).tolist()
    assert converted.table()["source"].to_pylist() == [samples.source_names[n] for n in batch.sources]
    assert "--overwrite" in cli(*run, "--seed", 6, "--out", tmp_path / "out", "--shard-size", "4kB").err
    assert "both --tokens and --seq-len" in cli(*run[:4], "--out", tmp_path / "other").err


def test_a_blend_is_written_document_by_document_only_if_that_keeps_its_mix(tmp_path, cli):
    texts = {"long": ["a" * 29] * 3, "short": ["b" * 9]}  # 90 and 10 tokens
    members = [{"type": "file", "path": str(prepared(tmp_path / name, each))} for name, each in texts.items()]
    blend, out = {"type": "blended", "datasets": members, "weights": [9, 1]}, tmp_path / "out"
    staged = {"join": False, "stages": [{"from_tokens": 64, "weights": [1, 1]}]}
    for weighted in ({"weights": [1, 1]}, {"weights": [1, 0]}, staged):
        with pytest.raises(tl.TokenloomError, match=r'"long".*90.*`tokens` and `seq_len`.*`allow="ignored-weights"`'):
            tl.convert(blend | weighted, out)
    assert not out.exists()
    tl.convert(blend, out)
    twice = {"datasets": [*members, members[1]], "weights": [9, 1, 1], "join": False}
    assert tl.convert(blend | twice, tmp_path / "twice").tokens == 110
    (tmp_path / "even.json").write_text(json.dumps(blend | {"weights": [1, 1]}))
    assert cli("convert", tmp_path / "even.json", "--out", tmp_path / "even", "--allow", "ignored-weights").code == 0
    assert texts_of(out) == texts_of(tmp_path / "even") == texts["long"] + texts["short"]


def test_an_export_goes_on_and_never_mixes(tmp_path, web):
    out, options = tmp_path / "out", {"format": "llm.c", "shard_size": "2kB"}
    tl.convert(web, out, **options)
    kept, lost, *_ = sorted(out.glob("*.bin"))
    content, written = lost.read_bytes(), kept.stat().st_mtime_ns
    lost.unlink()
    tl.convert(web, out, **options)
    assert (lost.read_bytes(), kept.stat().st_mtime_ns) == (content, written)
    with pytest.raises(tl.TokenloomError, match="`overwrite=True`"):
        tl.convert(web, out, format="llm.c")
    tl.convert(web, out, format="llm.c", overwrite=True)
    (only,) = out.glob("*.bin")
    shutil.rmtree(out / ".tokenloom")
    with pytest.raises(tl.TokenloomError, match=f"{only.name} is in the way"):
        tl.convert(web, out, format="llm.c", overwrite=True)


def test_no_llmc_file_is_too_small_for_a_batch(tmp_path):
    lengths = [10, 700, 100, 100, 100, 100, 100, 5]
    tl.prepare([{"ids": [7] * length} for length in lengths], tmp_path / "ids", ids_field="ids")
    tl.convert(tmp_path / "ids", tmp_path / "out", format="llm.c", shard_size=2000)
    assert [len(llmc_tokens(each)) for each in sorted((tmp_path / "out").glob("*.bin"))] == [710, 505]


def test_an_export_of_version_1_that_was_killed_is_not_discovered(tmp_path, web):
    out = tmp_path / "out"
    tl.convert(web, out, format="llm.c", shard_size="2kB")
    shutil.rmtree(out / ".tokenloom")
    (out / ".tokenloom-export-train.json").write_text('{"version": 1, "plan": "0"}')
    tl.discover(out, tmp_path / "whole.yaml")
    max(out.glob("*.bin")).unlink()
    with pytest.raises(tl.TokenloomError, match="unfinished"):
        tl.discover(out, tmp_path / "part.yaml")


def test_an_old_export_of_the_unedited_documents_does_not_pass_for_the_edited_ones(tmp_path):
    data, out = tl.load(prepared(tmp_path / "data", ["a SECRET", "b"])), tmp_path / "out"
    plain, edited = data.select([0, 1]), tl.select(data, cut=tl.find(data, "SECRET"))
    tl.convert(plain, out, format="parquet", shard_size=1000)
    shutil.rmtree(out / ".tokenloom")
    key = digest([AllDocuments(node_of(plain)).version_in_old_plans, "parquet", 1000])
    (out / ".tokenloom-export-train.json").write_text(json.dumps({"version": 1, "plan": key}))
    with pytest.raises(tl.TokenloomError, match="overwrite"):
        tl.convert(edited, out, format="parquet", shard_size=1000)
    assert tl.convert(plain, out, format="parquet", shard_size=1000).tokens == plain.num_tokens


def test_whatever_reads_documents_leaves_out_the_excluded(tmp_path):
    texts = [f"{word} {n} " * 9 for n in range(30) for word in ("kept", "SECRET")]
    data = tl.load(prepared(tmp_path / "data", texts))
    stages = [{"from_tokens": "1M", "exclude": [data.select(range(1, 60, 2))]}]
    steered = tl.load({"type": "file", "path": data, "stages": stages})
    tl.convert(steered, tmp_path / "shards")
    tl.convert(steered, tmp_path / "table", format="parquet")
    assert texts_of(tmp_path / "shards") == texts[::2]
    assert [bytes(ids[:-1]).decode() for ids in pq.read_table(tmp_path / "table")["input_ids"].to_pylist()] == texts[
        ::2
    ]
    chunks = tl.load_chunks(steered, n_ctx=20).input_ids.ravel().tolist()
    assert chunks == stream_of(texts[::2])[: len(chunks)] != []
    tl.prompts(steered, tmp_path / "prompts.jsonl", tokenizer="bytes", num_prompts=20, input_len=50, output_len=1)
    assert "kept" in (written := (tmp_path / "prompts.jsonl").read_text()) and "SECRET" not in written


def test_other_splits_are_named_and_the_advice_works(tmp_path, cli):
    both = prepared(tmp_path / "both", RECORDS, splits="train=3,validation=1")
    command = ["convert", both, "--out", tmp_path / "out", "--format", "llm.c"]
    assert "--split validation" in cli(*command).err
    assert cli(*command, "--split", "validation").err == ""
    (file,) = (tmp_path / "out").glob("validation-*")
    assert len(llmc_tokens(file)) == tl.load(both, split="validation").num_tokens


def test_a_run_with_shuffled_documents_and_long_windows_is_written_as_drawn(tmp_path, web, cli):
    flags = "--tokens", 3200, "--seq-len", 32, "--max-seq-len", 64, "--shuffle-documents"
    assert cli("convert", web, *flags, "--out", tmp_path / "out").code == 0
    samples = tl.load(web).samples(32, num_samples=100, max_seq_len=64, shuffle="documents")
    assert documents_of(tl.load(tmp_path / "out")) == samples[:].tolist()


@pytest.mark.parametrize(("largest", "reader"), [(None, "C trainers and train_gpt2.py"), (70_000, "train_llama3.py")])
def test_the_summary_names_the_trainers_of_llmc_that_read_the_files(tmp_path, largest, reader):
    options = {"tokenizer": None, "ids_field": "ids"} if largest else {"tokenizer": "bytes"}
    tl.prepare([{"text": "abc", "ids": [1, largest]}], tmp_path / "data", **options)
    assert reader in tl.convert(tmp_path / "data", tmp_path / "out", format="llm.c").read_by

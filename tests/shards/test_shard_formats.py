"""Other tools' files, against what those tools' own readers returned for them."""

import gzip
import itertools
import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from families import EXPECTED, INTEROP
from helpers import documents_of, prepared, some_texts, texts_of
from hypothesis import given
from hypothesis import strategies as st

import tokenloom as tl

FAST_LLM = ("fast_llm_2025", "fast_llm_current")
pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")


@pytest.mark.parametrize("name", EXPECTED["megatron"]["datasets"])
def test_megatron(name, tmp_path):
    expected = EXPECTED["megatron"]["datasets"][name]
    bounds, sequences = expected["document_indices"], expected["sequences"]
    documents = [[t for each in sequences[a:b] for t in each] for a, b in itertools.pairwise(bounds)]
    for suffix in (".bin", ".idx"):
        shutil.copy(INTEROP / "megatron" / (name + suffix), tmp_path / f"web.v1.5_text{suffix}")
    for path in (INTEROP / "megatron" / name, *(tmp_path / f"web.v1.5_text{end}" for end in ("", ".bin", ".idx"))):
        assert documents_of(tl.load(path)) == documents
    assert tl.verify(INTEROP / "megatron" / name) == {"shards": 1, "shards_with_checksums": 0}


def expected_spans(document):
    spans = {key: value for key, value in document.items() if key.endswith("_spans")}
    for key, value in document.items():
        if key.endswith("_inclusive"):
            name = key.removesuffix("_inclusive").removesuffix("s") + "s"
            spans[name] = [[first, last + 1] for first, last in (value if "spans" in key else [value])]
    return {name: list(map(tuple, pairs)) for name, pairs in spans.items()}


@pytest.mark.parametrize(("tool", "name"), [(tool, name) for tool in FAST_LLM for name in EXPECTED[tool]["shards"]])
def test_fast_llm_shards(tool, name):
    dataset, expected = tl.load(INTEROP / tool / name), EXPECTED[tool]["shards"][name]["documents"]
    assert documents_of(dataset) == [document["tokens"] for document in expected]
    for index, document in enumerate(expected):
        spans = expected_spans(document)
        assert dataset.spans(index) == spans
        masked = {place for begin, end in spans.get("loss_masking_spans", []) for place in range(begin, end)}
        assert set(np.flatnonzero(~dataset.loss_mask(index))) == masked


def flattened(resolved, share=1.0):
    """Each leaf's ranges, with its share of the whole."""
    if "ranges" in resolved:
        return [(resolved["ranges"], share)]
    pairs = zip(resolved["blend"], resolved["weights"], strict=True)
    return [leaf for child, weight in pairs for leaf in flattened(child, share * weight)]


def check_resolved(dataset, tool, resolved):
    leaves = flattened(resolved)
    shards = EXPECTED[tool]["shards"]
    documents = [[d["tokens"] for name, a, b in ranges for d in shards[name]["documents"][a:b]] for ranges, _ in leaves]
    assert documents_of(dataset) == [document for leaf in documents for document in leaf]
    # A joined source gives its members shares by their tokens, so compare the weight that each token gets.
    sizes = [sum(map(len, leaf)) for leaf in documents]
    theirs = np.repeat([share / size for (_, share), size in zip(leaves, sizes, strict=True)], sizes)
    planned = tl.plan(dataset, seq_len=1, packing="concat")
    sizes = [source["tokens"] for source in planned["sources"]]
    assert np.allclose(np.repeat(np.divide(planned["stages"][0]["shares"], sizes), sizes), theirs)


@pytest.mark.parametrize(("tool", "name"), [(tool, name) for tool in FAST_LLM for name in EXPECTED[tool]["configs"]])
def test_fast_llm_configs(tool, name, tmp_path):
    expected, path = EXPECTED[tool]["configs"][name], INTEROP / tool / name
    if "/data/corpus" in path.read_text():
        (path := tmp_path / "a.yaml").write_text(
            (INTEROP / tool / name).read_text().replace("/data/corpus", str(INTEROP / tool))
        )
    if "phases" not in expected:
        check_resolved(tl.load(path), tool, expected["resolved"])
        return
    legacy = {"type": "legacy", "format": "file", "path": [path], "split": expected["split"]}
    for split, phase in expected["phases"].items():
        with pytest.warns(tl.TokenloomWarning, match="deprecated"):
            check_resolved(tl.load(legacy, split=split), tool, phase["resolved"])
    with pytest.warns(tl.TokenloomWarning, match="deprecated"):
        assert tl.load(path).num_documents == 60


@pytest.mark.parametrize("name", EXPECTED["datatrove"]["files"])
def test_datatrove(name, tmp_path):
    expected, dataset = EXPECTED["datatrove"]["files"][name], tl.load(INTEROP / "datatrove" / name)
    assert documents_of(dataset) == expected["documents"]
    if "loss" in expected:
        assert [dataset.loss_mask(n).tolist() for n in range(dataset.num_documents)] == expected["loss"]
    shutil.copy(INTEROP / "datatrove" / name, tmp_path / "a.ds")
    with pytest.raises(tl.TokenloomError, match="does not record its token width"):
        tl.load(tmp_path / "a.ds")
    bare = tl.load(tmp_path / "a.ds", dtype=f"uint{8 * expected['token_size']}")
    assert documents_of(bare) == [[token for document in expected["documents"] for token in document]]
    shutil.copy(INTEROP / "datatrove" / f"{name}.index", tmp_path / "a.ds.index")
    assert documents_of(tl.load(tmp_path / "a.ds")) == expected["documents"]


@pytest.mark.parametrize(("magic", "version", "dtype"), [(20240520, 1, "<u2"), (20240801, 7, "<u4")])
def test_llmc(tmp_path, magic, version, dtype):
    content = struct.pack("<256i", magic, version, 3, *[0] * 253) + np.array([50256, 1, 2], dtype).tobytes()
    (tmp_path / "a.bin").write_bytes(content)
    assert documents_of(tl.load(tmp_path / "a.bin")) == [[50256, 1, 2]]
    (tmp_path / "a.bin").write_bytes(content[:-4])
    with pytest.raises(tl.TokenloomError, match="cut off"):
        tl.load(tmp_path / "a.bin")


def test_olmo_and_dolma(tmp_path):
    np.arange(70_000, 70_005, dtype="<u4").tofile(tmp_path / "a.npy")
    with pytest.raises(tl.TokenloomError, match='`dtype="uint32"`'):
        tl.load(tmp_path / "a.npy")
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"0,2,id,src,1\r\n2,5,id,src,2\r\n\r\n"))
    (tmp_path / "mask").write_bytes(bytes([1, 1, 0, 1, 1]))
    node = {"type": "memmap", "path": tmp_path / "a.npy", "dtype": "uint32", "loss_mask_path": tmp_path / "mask"}
    assert documents_of(tl.load(node)) == [[70_000, 70_001], [70_002, 70_003, 70_004]]
    assert tl.load(node).loss_mask(1).tolist() == [False, True, True]
    with pytest.raises(tl.TokenloomError, match="read as uint16"):
        tl.load(tmp_path / "a.npy", dtype="uint16")
    np.save(tmp_path / "real.npy", np.arange(4, dtype=">i2"))
    assert documents_of(tl.load(tmp_path / "real.npy")) == [[0, 1, 2, 3]]
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    with pytest.raises(tl.TokenloomError, match="not a row of token ids"):
        tl.load(tmp_path / "pickled.npy")


def table_of_contents(path):
    data = Path(path).read_bytes()
    at = int.from_bytes(data[25:33], "big")
    return data[:at], json.loads(data[at + 4 :])


def test_images_are_refused_by_name(tmp_path):
    body, contents = table_of_contents(INTEROP / "fast_llm_current/spans/shard_0_0.fast_llm_dataset")
    table = json.dumps(contents | {"image_patches": {"type": "patch"}}).encode()
    (tmp_path / "a.fast_llm_dataset").write_bytes(body + len(table).to_bytes(4, "big") + table)
    with pytest.raises(tl.TokenloomError, match="image_patches"):
        tl.load(tmp_path / "a.fast_llm_dataset")


DAMAGEABLE = [
    "megatron/sentences_text_document.idx",
    "fast_llm_2025/v3_spans/shard_0_0.idx",
    "fast_llm_2025/v3_preference/shard_0_0.idx",
    "fast_llm_current/spans/shard_0_0.fast_llm_dataset",
    "datatrove/loss/00000_unshuffled.ds.index",
    "datatrove/loss/00000_unshuffled.ds.metadata",
]


@pytest.mark.parametrize("name", DAMAGEABLE)
def test_damage_gives_an_error_or_data_and_never_a_crash(name, tmp_path):
    target = shutil.copytree((INTEROP / name).parent, tmp_path / "copy") / Path(name).name
    original, path = target.read_bytes(), str(target).removesuffix(".index").removesuffix(".metadata")
    refusals = []

    @given(
        st.integers(0, 60) | st.integers(0, len(original)), st.sampled_from([b"\xff", b"\x7f" * 8, b"\0", b"9", None])
    )
    def check(place, patch):
        target.write_bytes(original[:place] + (patch + original[place + len(patch) :] if patch else b""))
        try:
            dataset = tl.load(path)
            assert sum(len(dataset.loss_mask(n)) for n in range(dataset.num_documents)) == dataset.num_tokens
            samples = dataset.samples(8, packing="concat")
            assert next(iter(tl.Loader(samples, 4, prefetch=0))).position_ids.shape == (4, 8)
        except tl.TokenloomError as error:
            refusals.append(str(error))

    check()
    assert refusals and all("copy/" in message for message in refusals)


@pytest.mark.parametrize("name", ["uint16", "preference", "int16"])
def test_we_write_the_bytes_that_fast_llm_wrote(name, tmp_path):
    original = INTEROP / "fast_llm_current" / name / "shard_0_0.fast_llm_dataset"
    tl.convert(original, tmp_path, format="fast-llm")
    (ours,) = tmp_path.glob("*.fast_llm_dataset")
    body, contents = table_of_contents(original)
    assert table_of_contents(ours) == (body, {k: v for k, v in contents.items() if v != {"type": "none"}})


@pytest.mark.parametrize("format", ["megatron", "fast-llm"])
def test_convert_keeps_documents_and_masks(format, tmp_path, cli):
    names = [
        "megatron/sentences_text_document",
        "datatrove/loss/00000_unshuffled.ds",
        "fast_llm_2025/v3_spans/shard_0_0",
    ]
    config = {"type": "concatenated", "datasets": [{"type": "memmap", "path": str(INTEROP / name)} for name in names]}
    (tmp_path / "all.json").write_text(json.dumps(config))
    assert (
        cli("convert", tmp_path / "all.json", "--out", tmp_path / "out", "--format", format, "--shard-size", 2000).code
        == 0
    )
    before, after = tl.load(config), tl.load(tmp_path / "out")
    assert documents_of(after) == documents_of(before) and tl.verify(tmp_path / "out")["shards"] > 1
    assert all(np.array_equal(after.loss_mask(n), before.loss_mask(n)) for n in range(before.num_documents))


def test_convert_keeps_the_tokenizer_and_the_spans(tmp_path):
    texts = some_texts(20)
    tl.convert(prepared(tmp_path / "a", texts), tmp_path / "b", format="fast-llm")
    converted = tl.load(tmp_path / "b")
    assert texts_of(tmp_path / "b") == texts and converted.decode(converted.document(3)) == texts[3] + "<eos>"
    tl.convert(INTEROP / "fast_llm_current/preference", tmp_path / "c", format="megatron")
    before, after = tl.load(INTEROP / "fast_llm_current/preference"), tl.load(tmp_path / "c")
    assert [after.spans(n) for n in range(4)] == [before.spans(n) for n in range(4)]
    assert after.spans(3) == {"chosen_spans": [(5, 7)], "rejected_spans": [(12, 14)]}

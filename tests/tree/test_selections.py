import json
import os
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pytest
import xxhash
from families import DATA, INTEROP
from helpers import EOS, contents, documents_of, prepared, some_texts, texts_of

import tokenloom as tl
from tokenloom import storage
from tokenloom.datasets.dataset import node_of
from tokenloom.jobs.job import run_job
from tokenloom.jobs.ledger import SELECTION
from tokenloom.loading.selection_files import SelectionRecord
from tokenloom.scanning.recording import step_of
from tokenloom.scanning.selection_job import SelectionJob, ledger_for
from tokenloom.settings import RunSettings
from tokenloom.settings.curation import SelectSettings
from tokenloom.tree import evidence

WEB, CODE = some_texts(60, tag="web"), some_texts(30, tag="code")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("parents")
    prepared(root / "web", WEB, shard_size="1kB")
    prepared(root / "code", CODE)
    return root


def store(parent, out, documents, overwrite=False, **columns):
    """Writes them a few at a time."""

    def choose(writer, scratch):
        for first in range(0, len(documents), 3):
            rows = {name: values[first : first + 3] for name, values in columns.items()}
            writer.add(documents[first : first + 3], pa.table(rows) if rows else None)
        return {"by": "test"}

    folder = out and storage.absolute(out)
    with ledger_for(folder) as ledger:
        node = node_of(tl.load(parent))
        job = SelectionJob(node, folder, ledger, step_of("select", SelectSettings(parent), node), "key", choose)
        return run_job(job, RunSettings(), overwrite)


def blend(members, weights, **more):
    return {"type": "blended", "datasets": members, "weights": weights, **more}


def same_samples(one, other, **options):
    rows = [tl.load(each).samples(16, seed=3, num_samples=200, **options)[:] for each in (one, other)]
    return np.array_equal(*rows)


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_stored_and_in_memory_are_the_same_dataset(root, tmp_path, packing):
    chosen = [5, 0, 59, 5, *range(10, 50, 2)]
    returned, in_memory = store(root / "web", tmp_path / "good", chosen), tl.load(root / "web").select(chosen)
    assert texts_of(tmp_path / "good") == texts_of(in_memory) == [WEB[n] for n in chosen]
    for same in (returned, tl.load(tmp_path / "good", mmap=False), pickle.loads(pickle.dumps(returned))):
        assert same_samples(same, in_memory, packing=packing)
    assert SelectionRecord.read(str(tmp_path / "good")).notes == {"by": "test"}
    for piece in returned.samples(16, packing=packing).locate(1):
        assert (piece.dataset, piece.source) == ("good", str(root / "web.jsonl")) and piece.row - 1 in chosen


def test_indices_as_numpy_takes_them(root):
    web = tl.load(root / "web")
    assert texts_of(web.select(np.arange(60) % 20 == 0)) == WEB[::20]
    assert texts_of(web.select(range(-2, 1))) == [*WEB[-2:], WEB[0]]
    for wrong in ([60], [0.5], [True]):
        with pytest.raises(tl.TokenloomError, match="60"):
            web.select(wrong)


def test_evidence_is_kept_through_selections_slices_and_blends(root, tmp_path, monkeypatch):
    monkeypatch.setattr(evidence, "_GROUP_ROWS", 4)
    chosen = list(range(0, 60, 3))
    first = store(root / "web", tmp_path / "first", chosen, why=[[str(n)] for n in chosen])
    second = store(first, tmp_path / "second", [19, 1, 1, 8], rank=[1, 2, 3, 4])
    assert tl.load(tmp_path / "second").table().to_pydict() == {
        "document": [0, 1, 2, 3],
        "num_tokens": [len(WEB[n].encode()) + 1 for n in (57, 3, 3, 24)],
        "source_file": [str(root / "web.jsonl")] * 4,
        "source_name": ["web.jsonl"] * 4,
        "source_row": [58, 4, 4, 25],
        "member": ["web"] * 4,
        "trained_tokens": [len(WEB[n].encode()) + 1 for n in (57, 3, 3, 24)],
        "parent_document": [19, 1, 1, 8],
        "rank": [1, 2, 3, 4],
        "why": [["57"], ["3"], ["3"], ["24"]],
    }
    members = [{"type": "slice", "begin": 0.5, "dataset": second}, tl.load(root / "code").select([7])]
    table = tl.load(blend(members, [1, 1])).table(["rank", "source_row"])
    assert table.to_pydict() == {"rank": [3, 4, None], "source_row": [4, 25, 8]}
    with pytest.raises(tl.TokenloomError, match='Did you mean "rank"'):
        second.table(["rnak"])


def test_a_weighted_blend_keeps_its_weights_and_stages(root, tmp_path):
    web, code = tl.load(root / "web"), tl.load(root / "code")
    stages = [{"from_tokens": 800, "weights": [1, 5]}]
    whole = tl.load(blend([web, {"type": "sampled", "sampling": {"seed": 9}, "dataset": code}], [3, 1], stages=stages))
    reseeded = {"type": "sampled", "sampling": {"seed": 9}, "dataset": code.select(range(10))}
    expected = blend([web.select(range(40, 60)), reseeded], [3, 1], stages=stages)
    store(whole, tmp_path / "some", range(40, 70))
    assert same_samples(tmp_path / "some", expected) and same_samples(whole.select(range(40, 70)), expected)
    assert tl.load(tmp_path / "some").table()["parent_document"].to_pylist() == list(range(40, 70))
    with pytest.raises(tl.TokenloomError, match="Sort the indices"):
        whole.select([70, 1])


def test_a_moved_tree_loads_whatever_the_parent_was(root, tmp_path):
    tree = shutil.copytree(root, tmp_path / "tree")
    shutil.copytree(INTEROP / "megatron", tree / "megatron")
    np.arange(50, dtype=np.uint16).tofile(tree / "bare.bin")
    (tree / "mix.yaml").write_text(
        "{type: concatenated, datasets: [{type: file, path: code}, {type: file, path: web}]}"
    )
    web = tl.load(tree / "web")
    parents = [
        tree / "mix.yaml",
        tree / "megatron/uint16_text_document",
        tl.load(tree / "bare.bin", dtype="uint16"),
        [2, web.select([9, 8, 7]).select([2, 1]), 1, tree / "code/train-000000-00000"],
        {"type": "slice", "begin": 0.5, "dataset": web},
        {"type": "random", "name": "noise", "vocab_size": 9, "num_tokens": 500},
    ]
    expected = [documents_of(store(each, tree / f"selections/{n}", [0, 0])) for n, each in enumerate(parents)]
    assert expected == [[tl.load(each).document(0).tolist()] * 2 for each in parents]
    (tree / "mix.yaml").unlink()
    moved = tree.rename(tmp_path / "moved")
    assert [documents_of(tl.load(moved / f"selections/{n}")) for n in range(len(parents))] == expected
    with pytest.raises(tl.TokenloomError, match="together with its parent"):
        tl.load((moved / "selections/0").rename(tmp_path / "alone"))


def test_a_changed_parent_is_refused(tmp_path):
    store(prepared(tmp_path / "data", WEB), tmp_path / "good", [1, 2])
    prepared(tmp_path / "data", WEB[::-1], overwrite=True)
    with pytest.raises(tl.TokenloomError, match=r'its parent "data" has changed.*again, overwriting it'):
        tl.load(tmp_path / "good")
    assert texts_of(store(tmp_path / "data", tmp_path / "good", [0], overwrite=True)) == WEB[-1:]


def test_an_empty_selection_is_stored_and_only_sampling_it_fails(root, tmp_path):
    store(root / "web", tmp_path / "none", [])
    none = tl.load(tmp_path / "none")
    assert (none.num_documents, none.num_tokens, len(none.table())) == (0, 0, 0)
    assert store(none, tmp_path / "still none", []).num_documents == 0
    assert texts_of(blend([none, tl.load(root / "code")], None)) == CODE
    with pytest.raises(tl.TokenloomError, match='"none" has'):
        none.samples(4)


@pytest.mark.parametrize("failing", range(4))
def test_a_failed_write_leaves_what_was_there(root, tmp_path, monkeypatch, failing):
    store(root / "web", tmp_path / "old", [1, 2])
    before, replace = contents(tmp_path / "old"), os.replace
    for out in (tmp_path / "old", tmp_path / "new"):
        calls = iter(range(9))

        def fail_once(source, target, calls=calls):
            if next(calls) == failing:
                raise OSError(28, "No space left on device")
            replace(source, target)

        monkeypatch.setattr(os, "replace", fail_once)
        with pytest.raises(tl.TokenloomError, match="No space"):
            store(root / "web", out, [3, 4, 5, 6], overwrite=True, why=list("abcd"))
    assert contents(tmp_path / "old") == before and not (tmp_path / "new").exists()


def test_only_a_folder_of_its_own_is_written(root, tmp_path):
    good = store(tl.load(root / "web").select([3, 4]), tmp_path / "good", [1])
    refusals = [(root / "code", "of its own"), (root / "web.jsonl", "is a file"), (tmp_path / "good", "rest on")]
    for out, message in refusals:
        with pytest.raises(tl.TokenloomError, match=message):
            store(good, out, [0], overwrite=True)
    with pytest.raises(tl.TokenloomError, match="pass `overwrite=True`"):
        store(root / "web", tmp_path / "good", [0])
    (tmp_path / "good" / SELECTION).unlink()  # as after a kill
    with pytest.raises(tl.TokenloomError, match="unfinished selection"):
        tl.load(tmp_path / "good")
    assert texts_of(store(root / "web", tmp_path / "good", [0])) == WEB[:1]
    assert sorted(os.listdir(tmp_path / "good")) == ["selection-1.documents", "selection-1.tokens", SELECTION]


def test_damage_and_later_versions_are_named(root, tmp_path):
    store(root / "web", tmp_path / "good", [1, 2])
    record = json.loads((tmp_path / "good" / SELECTION).read_text())
    (tmp_path / "good/selection-1.tokens").write_bytes(b"\0" * 16)
    for change, message in [({}, "16 bytes instead of 24"), ({"notes": {}}, "checksum"), ({"version": 3}, "Upgrade")]:
        (tmp_path / "good" / SELECTION).write_text(json.dumps(record | change))
        with pytest.raises(tl.TokenloomError, match=message):
            tl.load(tmp_path / "good")


def test_a_selection_does_not_pass_for_another_split(tmp_path):
    data = prepared(tmp_path / "data", WEB, splits="train=1,test=1")
    store(data, tmp_path / "trained", [0])
    store(tl.load(data, split="test"), tmp_path / "held", [0])
    assert texts_of(tmp_path / "held", split="test") == texts_of(tmp_path / "held") == texts_of(data, split="test")[:1]
    with pytest.raises(tl.TokenloomError, match="has no splits"):
        tl.load(tmp_path / "trained", split="test")


def test_version_1_opens_whole():
    """It rests on a weighted blend with a stage, an exclusion, and a member that was only in memory."""
    formats = DATA / "formats"
    selection = tl.load(formats / "selection-v1")
    first, second = texts_of(formats / "v1/megatron"), texts_of(formats / "v1/fast-llm")
    assert texts_of(selection) == [first[3], first[0], first[3], second[4], second[9]]
    assert selection.table()["why"].to_pylist() == list("abcde") and tl.verify(selection)["selections"] == 3
    rows = selection.samples(16, seed=1, num_samples=60, packing="best_fit")[:]
    assert xxhash.xxh3_64_hexdigest(rows.astype("<i8").tobytes()) == "e700e09002f56ae9"


def test_version_2_opens_whole():
    """It rests on what a search in memory found in the sample of version 1."""
    selection = tl.load(DATA / "formats/selection-v2")
    assert texts_of(selection) == [texts_of(DATA / "formats/v1/megatron")[3]]
    assert selection.table()["why"].to_pylist() == ["c"] and tl.verify(selection)["selections"] == 5


def test_a_run_on_masked_documents_goes_on_with_another_world_size(tmp_path):
    records = [{"q": f"{n}?", "a": "!" * (1 + n % 5)} for n in range(40)]
    store(
        prepared(tmp_path / "data", records, prompt_field="q", completion_field="a"), tmp_path / "odd", range(1, 40, 2)
    )

    def loader(**ranks):
        return tl.Loader(tl.load(tmp_path / "odd").samples(12, packing="best_fit", num_samples=40), 4, **ranks)

    unbroken, stopped, resumed = [batch.targets for batch in loader()], loader(rank=0, world_size=2), loader()
    next(iter(stopped))
    resumed.load_state_dict(stopped.state_dict())
    assert np.array_equal([batch.targets for batch in resumed], unbroken[1:])
    assert set(np.unique(unbroken)) == {-100, ord("!"), EOS}


def test_columns_of_members_share_a_type_or_are_named_as_clashing(tmp_path):
    values = {"whole": 1, "fraction": 0.5, "text": "high"}
    whole, fraction, text = (
        tl.load(prepared(tmp_path / name, [{"text": name, "score": value}], keep="score"))
        for name, value in values.items()
    )
    assert tl.load([whole, fraction]).table()["score"].to_pylist() == [1.0, 0.5]
    with pytest.raises(tl.TokenloomError, match=r'"score" is int64 in .*whole.* and string in .*text'):
        tl.load([whole, text]).table()
    assert tl.load([whole, text]).table(["num_tokens"]).to_pydict() == {"num_tokens": [6, 5]}


def test_a_state_loads_whether_or_not_the_path_has_a_link_in_it(tmp_path):
    """A selection reaches its parent by the real path, so through a link their shards are opened twice."""
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    tl.select(prepared(tmp_path / "real/data", ["some text", "more of it"]), tmp_path / "real/again")
    (tmp_path / "real/both.yaml").write_text(
        "type: concatenated\ndatasets: [{type: file, path: data}, {type: file, path: again}]"
    )
    first, second = (tl.Loader(tl.load(tmp_path / top / "both.yaml").samples(4), 1) for top in ("real", "link"))
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert next(iter(second)).input_ids.tolist() == next(batches).input_ids.tolist()

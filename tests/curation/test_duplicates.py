"""`duplicates`, against Jaccard's similarity of Python sets."""

import json
import random
import shutil

import numpy as np
import pytest
from helpers import documents_of, prepared, some_texts
from hypothesis import given
from hypothesis import strategies as st

import tokenloom as tl
from tokenloom.curation import duplicates, minhash, near_copies, stored_tokens
from tokenloom.documents import Documents


def jaccard(one, other):
    one, other = ({tuple(ids[at : at + 5]) for at in range(len(ids) - 4)} for ids in (one, other))
    return len(one & other) / len(one | other) if one or other else 0


def verdicts_of(found):
    return {row["parent_document"]: (row["duplicate_of"], row["similarity"]) for row in found.table().to_pylist()}


def of_ids(folder, documents):
    tl.prepare([{"ids": ids} for ids in documents], folder, ids_field="ids")
    return tl.load(folder)


def random_ids(rng, count):
    return rng.choices(range(50_000), k=count)


def check_verdicts(documents, verdicts, threshold):
    for document, (staying, similarity) in verdicts.items():
        assert staying < document and staying not in verdicts
        is_same = documents[document] == documents[staying]
        assert similarity == (1 if is_same else jaccard(documents[document], documents[staying])) >= threshold


@pytest.mark.parametrize("length", [23, 42, 200, 1500])
def test_recall_at_a_similarity_of_nine_tenths(length):
    rng, changed = np.random.default_rng(length), (length - 4) // 19
    originals = rng.integers(50_000, size=(2000, length))
    copies = np.concatenate([originals[:, :-changed], 50_000 + originals[:, -changed:]], axis=1)
    assert 0.9 <= jaccard(originals[0].tolist(), copies[0].tolist()) < 0.905
    signer = minhash.Signer("<u4", 0.8)
    ours, theirs = (signer(Documents.from_lists(list(each)))["bands"] for each in (originals, copies))
    assert (ours == theirs).any(axis=1).mean() > 0.995
    assert not np.isin(ours[:1000], ours[1000:]).any()


@given(st.lists(st.lists(st.integers(0, 3), max_size=30), min_size=1, max_size=6), st.integers(1, 20))
def test_a_signature_depends_on_its_document_alone(lists, piece):
    signer = minhash.Signer("<u2", 0.8)
    alone = [signer(Documents.from_lists([ids]))[["hash", "bands"]][0] for ids in lists]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(minhash, "_CACHED_TOKENS", piece)
        assert list(signer(Documents.from_lists(lists))[["hash", "bands"]]) == alone


@pytest.mark.parametrize("threshold", [0.5, 0.8, 0.95])
def test_each_is_checked_against_one_that_stays_and_no_close_pair_remains(threshold, tmp_path, monkeypatch):
    rng, documents = random.Random(0), []
    for _ in range(12):  # families that drift, so that their ends have nothing in common
        ids = random_ids(rng, rng.randrange(60, 200))
        for _ in range(15):
            step = rng.choice([0, 1, 3, 9])
            documents.append(ids := ids[step:] + random_ids(rng, step))
    documents = sorted([*documents, [1], [1, 2], [1], [2, 1], [1, 2]], key=lambda _: rng.random())
    data = of_ids(tmp_path / "data", documents)
    verdicts = verdicts_of(tl.duplicates(data, threshold=threshold))
    check_verdicts(documents, verdicts, threshold)
    staying = [ids for number, ids in enumerate(documents) if number not in verdicts]
    assert len(set(map(tuple, staying))) == len(staying) and [2, 1] in staying
    assert max(jaccard(one, other) for n, one in enumerate(staying) for other in staying[:n]) < (1 + threshold) / 2

    monkeypatch.setattr(duplicates, "_BLOCK_ROWS", 50)
    monkeypatch.setattr(near_copies, "BATCH_TOKENS", 300)
    monkeypatch.setattr(stored_tokens, "BATCH_TOKENS", 3000)
    assert verdicts_of(tl.duplicates(data, threshold=threshold, workers=3)) == verdicts
    firsts = {number: documents.index(ids) for number, ids in enumerate(documents)}
    assert verdicts_of(tl.duplicates(data, exact=True)) == {n: (first, 1) for n, first in firsts.items() if first < n}


def test_a_shared_template_makes_no_copies_hides_none_and_costs_linear_work(tmp_path, monkeypatch):
    rng, compared = random.Random(0), []
    template, similarity = random_ids(rng, 160), near_copies.similarity
    pages = [template + random_ids(rng, 40) for _ in range(600)]
    documents = pages + [page[:-10] + random_ids(rng, 10) for page in pages]
    monkeypatch.setattr(near_copies, "similarity", lambda *pair: compared.append(1) or similarity(*pair))
    verdicts = verdicts_of(tl.duplicates(of_ids(tmp_path / "data", documents)))
    check_verdicts(documents, verdicts, 0.8)
    assert min(verdicts) >= 600 and len(verdicts) >= 594 and len(compared) < 30 * len(documents)


def test_many_copies_of_one_page_need_one_comparison_each_at_most(tmp_path, monkeypatch):
    page, similarity, compared = list(range(100)), near_copies.similarity, []
    monkeypatch.setattr(near_copies, "similarity", lambda *pair: compared.append(1) or similarity(*pair))
    data = of_ids(tmp_path / "data", [page] * 3000 + [[*page, 100 + number] for number in range(1000)])
    found = tl.duplicates(data)
    assert set(found.table()["duplicate_of"].to_pylist()) == {0}
    assert (found.report["exact"], found.report["near"], len(compared)) == (2999, 1000, 1000)


@pytest.mark.parametrize("order", [("a", "b"), ("b", "a")])
def test_of_two_identical_shards_the_first_in_the_config_stays(order, tmp_path, cli):
    shutil.copytree(prepared(tmp_path / "a", some_texts(20, longest=3)), tmp_path / "b")
    members = [{"type": "file", "path": name} for name in order]
    (tmp_path / "mix.yaml").write_text(json.dumps({"type": "concatenated", "datasets": members}))
    shown = cli("duplicates", tmp_path / "mix.yaml", "--out", tmp_path / "copies").out
    assert "20 of 40 documents" in shown and "Stays: document 0" in shown
    assert verdicts_of(tl.load(tmp_path / "copies")) == {20 + number: (number, 1) for number in range(20)}
    assert cli(*shown.splitlines()[-1].split()[1:]).code == 0
    rest = tl.load(tmp_path / "copies-removed")
    assert documents_of(rest) == documents_of(tl.load(tmp_path / "a"))
    assert rest.samples(8).locate(0)[0].shard.startswith(str(tmp_path / order[0]))


def test_a_document_that_is_only_listed_twice_is_no_copy(tmp_path):
    found = tl.duplicates(tl.load(prepared(tmp_path / "data", ["one", "two", "one"])).select([0, 1, 0, 2]))
    assert verdicts_of(found) == {3: (0, 1)} and found.report["repeats"] == 1


def test_the_width_in_which_ids_are_stored_does_not_matter(tmp_path):
    for dtype in ("uint16", "uint32"):
        np.save(tmp_path / f"{dtype}.npy", np.arange(50, dtype=dtype))
    members = [{"type": "memmap", "path": str(path)} for path in sorted(tmp_path.glob("*.npy"))]
    assert verdicts_of(tl.duplicates({"type": "concatenated", "datasets": members}, exact=True)) == {1: (0, 1)}


def test_equal_hashes_are_not_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(minhash.Signer, "_hashes", lambda self, documents: 0)
    data = prepared(tmp_path / "data", ["one", "two", "one", "three"])
    assert verdicts_of(tl.duplicates(data, exact=True)) == {2: (0, 1)}


@pytest.mark.parametrize("options", [{"threshold": 80}, {"threshold": float("nan")}, {"threshold": 0.9, "exact": True}])
def test_a_bad_threshold(options, tmp_path):
    with pytest.raises(tl.TokenloomError, match="threshold"):
        tl.duplicates(prepared(tmp_path / "data", ["a"]), **options)

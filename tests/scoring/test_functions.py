"""`tl.score` with the user's function."""

import itertools
import os
import random
import signal
import threading

import numpy as np
import pyarrow as pa
import pytest
from helpers import contents, prepared, some_texts

import tokenloom as tl
from tokenloom.scanning import scan
from tokenloom.storage import waiting

TEXTS = some_texts(200)
LENGTHS = list(map(len, TEXTS))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return prepared(
        tmp_path_factory.mktemp("scoring") / "data", [{"text": each, "url": each[:3]} for each in TEXTS], keep="url"
    )


@pytest.fixture(autouse=True)
def _many_units(monkeypatch):
    monkeypatch.setattr(scan, "UNIT_TOKENS", 11_000)


def lengths(texts):
    return list(map(len, texts))


def column(dataset, name="score"):
    return dataset.table([name])[0].to_pylist()


def test_scoring_again_keeps_the_earlier_columns_and_selects_by_both(data, tmp_path):
    first = tl.score(data, lengths)
    both = tl.score(
        first, lambda texts: {"head": [t[:2] for t in texts], "words": [t.split() for t in texts]}, tmp_path
    )
    for scored in (both, tl.load(tmp_path)):
        assert (column(scored), column(scored, "url")) == (LENGTHS, [text[:3] for text in TEXTS])
        assert column(scored, "words") == [text.split() for text in TEXTS]
    chosen = tl.select(tmp_path, where="score > 30 AND head = '10'")
    assert chosen.texts(range(chosen.num_documents)) == [t for t in TEXTS if len(t) > 30 and t[:2] == "10"] != []
    for name in ("score", "URL", "num_tokens"):
        with pytest.raises(tl.TokenloomError, match=f'column "{name.lower()}" already. Pass another name'):
            tl.score(first, lengths, name=name)
    assert column(tl.score(both, lambda texts: {"head": lengths(texts)}, name="new"), "new_head") == LENGTHS


def test_tokens_and_batch_size(data):
    sizes = []
    scored = tl.score(data, lambda rows: sizes.append(len(rows)) or rows, takes="tokens", batch_size=7)
    assert column(scored) == [list(text.encode()) for text in TEXTS]
    assert max(sizes) == 7 and sum(sizes) == len(TEXTS)


@pytest.mark.parametrize(
    ("value", "container", "expected"),
    [
        (lambda n: n / 2, lambda values: np.array(values, np.float16), None),
        (lambda n: 2**64 - 1 - n, lambda values: np.array(values, np.uint64), None),
        (
            lambda n: {"a": 1} if n < 2 else {"a": None, "b": n},
            list,
            lambda n: {"a": 1, "b": None} if n < 2 else {"a": None, "b": n},
        ),
        (lambda n: {}, list, lambda n: None),
        (lambda n: {"a": [{}]} if n > 101 else {}, list, lambda n: {"a": [None]} if n > 101 else None),
        (lambda n: n % 2 == 0, np.array, None),
        (lambda n: [n, 0.5], np.array, None),
        (lambda n: str(n), pa.array, None),
        (lambda n: np.float32(n), tuple, None),
        (lambda n: {"label": "a", "p": n}, list, None),
        (lambda n: None if n < 70 else n if n < 150 else n + 0.5, list, None),
        (lambda n: [] if n < 150 else [[0, n]], list, None),
        (lambda n: float("nan") if n % 2 else 1.0, list, lambda n: None if n % 2 else 1.0),
    ],
)
def test_kinds_of_values(data, tmp_path, value, container, expected):
    def function(texts):
        return container([value(int(text.partition(":")[0])) for text in texts])

    for _ in range(2):  # the second time, the function is found to be the same
        assert column(tl.score(data, function, tmp_path, batch_size=4)) == list(map(expected or value, range(200)))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda texts: 1 / 0, r"raised ZeroDivisionError: division by zero \(.*test_functions.py, line \d+\)"),
        (lambda texts: [1, 2], 'returned 2 values of "score" for 1 documents'),
        (lambda texts: None, "not a value for each"),
        (lambda texts: "a", "not a value for each"),
        (lambda texts: np.array(1.0), "not a value for each"),
        (lambda texts: ["high"], "as string, and as int64 before"),
        (lambda texts: [object()], "do not fit a column"),
        (lambda texts: {"other": [1]}, r"the columns \['other'\], and \['score'\] before"),
        (lambda texts: {1: [1]}, "cannot name columns"),
    ],
)
def test_a_fault_names_the_document_and_keeps_the_work(data, tmp_path, result, message):
    def faulty(texts):
        return result(texts) if texts == [TEXTS[150]] else lengths(texts)

    with pytest.raises(tl.TokenloomError, match=rf"document 150 \(.*data.jsonl, line 151\), the function .*{message}"):
        tl.score(data, faulty, tmp_path, batch_size=1)
    seen = []
    mended = tl.score(
        data, lambda texts: seen.extend(texts) or lengths(texts), tmp_path, batch_size=1, allow="changed-function"
    )
    assert column(mended) == LENGTHS and 50 < len(seen) < 75


@pytest.mark.parametrize("part", [None, "0/2"])
def test_a_change_that_shows_in_one_document_never_gives_old_values(data, tmp_path, part):
    def but_for_one(texts):
        return [0 if text == TEXTS[7] else len(text) for text in texts]

    tl.score(data, lengths, tmp_path / "old", part=part)
    with pytest.raises(tl.TokenloomError, match=r"values of another function.*overwrite=True"):
        tl.score(data, but_for_one, tmp_path / "old", batch_size=1)
    tl.score(data, lengths, tmp_path / "old")
    assert column(tl.score(data, but_for_one, reuse=tmp_path / "old", batch_size=1)) == but_for_one(TEXTS)


def test_a_file_that_the_function_reads_is_checked_by_its_values(data, tmp_path):
    def scaled(texts):
        return [len((tmp_path / "weights").read_text()) * len(text) for text in texts]

    (tmp_path / "weights").write_text("1")
    tl.score(data, scaled, tmp_path / "old")
    (tmp_path / "weights").write_text("22")
    with pytest.warns(tl.TokenloomWarning, match="all documents are scored again"):
        assert column(tl.score(data, scaled, reuse=tmp_path / "old")) == [2 * each for each in LENGTHS]


@pytest.mark.parametrize("part", [None, "0/2"])
def test_a_changed_function_is_noticed_and_both_remedies_work(data, tmp_path, part):
    def doubled(texts):
        return [2 * len(text) for text in texts]

    tl.score(data, lengths, tmp_path, part=part)
    with pytest.raises(tl.TokenloomError, match=r"now gives .* for document 0, .*overwrite=True.*changed-function"):
        tl.score(data, doubled, tmp_path, part=part and "1/2")
    kept = column(tl.score(data, doubled, tmp_path, allow="changed-function"))
    assert {value // length for value, length in zip(kept, LENGTHS, strict=True)} == ({1, 2} if part else {1})
    assert column(tl.score(data, doubled, tmp_path, overwrite=True)) == doubled(TEXTS)


def test_the_last_digits_may_vary(data, tmp_path):
    def noisy(texts):
        return [len(text) * (1 + random.random() * 1e-5) for text in texts]

    assert column(tl.score(data, noisy, tmp_path)) == column(tl.score(data, noisy, tmp_path))


def test_a_class_is_built_once_for_each_worker_and_the_files_are_the_same(data, tmp_path):
    class Model:
        def __init__(self):
            with open(tmp_path / "built", "a") as file:
                file.write(f"{os.getpid()}\n")

        def __call__(self, texts):
            return [len(text) / 3 for text in texts]

    tl.score(data, Model, tmp_path / "one")
    assert (tmp_path / "built").read_text().split() == [str(os.getpid())]
    tl.score(data, Model, tmp_path / "two", workers=2)
    builders = (tmp_path / "built").read_text().split()
    assert len(builders) == len(set(builders)) > 1
    assert contents(tmp_path / "one") == contents(tmp_path / "two")


def test_a_function_that_cannot_be_sent_to_workers(data):
    lock = threading.Lock()
    with pytest.raises(tl.TokenloomError, match=r"cannot be sent .*lock.* Pass a class"):
        tl.score(data, lambda texts: [lock.locked()] * len(texts), workers=2)


def test_a_blend_keeps_its_weights_and_exclusions(data, tmp_path):
    other = prepared(tmp_path / "other", some_texts(20, tag="b"))
    tl.find(data, "1", out=tmp_path / "ones")
    stages = [{"from_tokens": 0, "exclude": [str(tmp_path / "ones")]}]
    members = [{"type": "file", "path": str(each)} for each in (data, other)]
    blend = tl.load({"type": "blended", "datasets": members, "weights": [1, 1], "stages": stages})
    scored = tl.score(blend, lengths, tmp_path / "out")
    assert column(scored) == LENGTHS + lengths(some_texts(20, tag="b"))
    ours, theirs = (each.samples(32, shuffle=False, num_samples=40) for each in (tl.load(tmp_path / "out"), blend))
    assert all(np.array_equal(ours[n], theirs[n]) for n in range(40))


def test_no_documents(data, tmp_path):
    assert tl.score(tl.load(data).select([]), lengths, tmp_path / "a").num_documents == 0
    assert column(tl.score(tl.load(data).select([]), out=tmp_path / "b", stats=True), "token_prior") == []


def test_an_array_with_one_column_gives_numbers_and_a_list_is_told_to_pick(data):
    assert column(tl.score(data, lambda texts: np.array(lengths(texts))[:, None])) == LENGTHS
    listed = tl.score(data, lambda texts: [[len(text)] for text in texts])
    with pytest.raises(tl.TokenloomError, match=r"the first is score\[1\]"):
        tl.select(listed, where="percentile(score) >= 0.5")
    assert 0 < tl.select(listed, where="percentile(score[1]) >= 0.5").num_documents < len(TEXTS)


def test_keys_that_differ_only_in_case_are_the_functions_fault(data):
    with pytest.raises(tl.TokenloomError, match=r"keys \['a', 'A'\].*Mend it"):
        tl.score(data, lambda texts: {"a": texts, "A": texts}, name="new")


def test_ctrl_c_does_not_wait_for_the_rest_of_a_batch(data):
    calls = itertools.count()

    def interrupted(texts):
        if next(calls) == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            waiting._this_thread.abandoned.wait(60)
        return [0] * len(texts)

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        with pytest.raises(KeyboardInterrupt):
            tl.score(data, interrupted, batch_size=1)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert next(calls) == 1


def test_reused_values_keep_their_types(data, tmp_path):
    def columns(texts):
        return {"time": pa.array(map(len, texts), pa.timestamp("s")), "sizes": [[len(text)] for text in texts]}

    fresh = tl.score(data, columns, tmp_path / "fresh")
    reused = tl.score(data, columns, tmp_path / "reused", reuse=tmp_path / "fresh")
    assert reused.report == fresh.report
    assert reused.table() == fresh.table()

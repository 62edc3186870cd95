"""A scan in stages, which finds the documents that are as long as an earlier one. The oracle is a set of lengths."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from helpers import contents, prepared, some_texts

import tokenloom as tl
from tokenloom.arrays import firsts_in, scramble
from tokenloom.scanning import scan, spool, stages
from tokenloom.scanning.stages import Exchange, Stage, partition_of
from tokenloom.settings.curation import ScanSettings
from tokenloom.storage import waiting

ROW = np.dtype([("document", "<i8"), ("length", "<u8")])
TEXTS = some_texts(40, longest=20) * 2


def lengths(documents):
    return np.array(list(enumerate(documents.lengths)), ROW)


def search(data, together=False, **settings):
    job = replace(scan.Scan.of(ScanSettings(data, **settings)), parts_run_together=together)
    by_length, by_document = Exchange("by length", ROW, 3), Exchange("by document", ROW, job.num_units)
    found = Exchange("found", ROW, 1)

    def deal(unit):
        rows = unit.rows()
        assert rows["document"].tolist() == list(unit.documents)
        unit.send(by_length, rows, partition_of(scramble(rows["length"]), 3))

    def group(unit):
        rows = unit.read(by_length)
        rows = rows[np.argsort(rows["length"], kind="stable")]
        for half in np.array_split(rows[~firsts_in(rows["length"])], 2):
            unit.send(by_document, half, unit.unit_of(half["document"]))

    def collect(unit):
        unit.send(found, np.sort(unit.read(by_document)))

    def conclude(scanned):
        for rows in scanned.pieces(found):
            scanned.writer.add(rows["document"])
        return {}

    grouping = [Stage(job.num_units, deal, [by_length]), Stage(3, group, [by_document])]
    return job.run("duplicates", [], lengths, conclude, stages=[*grouping, Stage(job.num_units, collect, [found])])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("stages") / "data", TEXTS)


@pytest.fixture
def units_run(monkeypatch):
    monkeypatch.setattr(scan, "UNIT_TOKENS", 12_000)
    numbers, run_unit = [], scan._Work.__call__
    monkeypatch.setattr(scan._Work, "__call__", lambda *given: numbers.append(given[1].number) or run_unit(*given))
    return numbers


def test_a_unit_that_is_no_longer_wanted_ends_when_it_next_sends(tmp_path):
    exchange, abandoned, sent = Exchange("rows", ROW, 1), threading.Event(), []

    def run(unit):
        for number in range(3):
            unit.send(exchange, np.zeros(1, ROW))
            sent.append(number)
            abandoned.set()  # as Ctrl-C does

    unit = stages.StageUnit(None, Stage(1, run, [exchange]), 0, None, list)
    with ThreadPoolExecutor(1, initializer=waiting.stop_waiting_when, initargs=[abandoned]) as pool:
        assert isinstance(pool.submit(unit.run, str(tmp_path / "sent")).exception(), waiting.Abandoned)
    assert sent == [0]
    assert not list(tmp_path.iterdir())


def check(found):
    sizes = [len(text.encode()) for text in TEXTS]
    expected = [number for number, size in enumerate(sizes) if size in sizes[:number]]
    assert found.table()["parent_document"].to_pylist() == expected


def test_parts_give_the_same_files_in_turn_or_together_and_run_each_unit_once(data, units_run, tmp_path):
    check(search(data, out=tmp_path / "whole"))
    units = sorted(units_run)
    assert units == list(range(11))
    assert search(data, out=tmp_path / "in turn", part="1/2") is None
    check(search(data, out=tmp_path / "in turn", part="0/2"))
    with ThreadPoolExecutor(5) as pool:  # more parts than any stage has units
        parts = [pool.submit(search, data, True, out=tmp_path / "together", part=f"{each}/5") for each in range(5)]
    assert any(part.result() for part in parts) and sorted(units_run) == sorted(units * 3)
    check(search(data, out=tmp_path / "together"))
    assert contents(tmp_path / "whole") == contents(tmp_path / "in turn") == contents(tmp_path / "together")


def test_rows_keep_their_order_through_relays_and_temporary_files(data, units_run, monkeypatch):
    monkeypatch.setattr(stages, "_RELAYED_FROM", 3)
    monkeypatch.setattr(spool, "_HELD_BYTES", 40)
    check(search(data))
    assert len(units_run) == 11 + 4 + 4


def stop_at(unit, data, out, monkeypatch):
    run_unit = scan._Work.__call__
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(scan._Work, "__call__", lambda *given: 1 / 0 if given[1].number == unit else run_unit(*given))
        search(data, out=out, workers=1)


@pytest.mark.parametrize("unit", [2, 4, 6, 10])
def test_it_goes_on_from_any_stage(unit, data, units_run, tmp_path, monkeypatch):
    stop_at(unit, data, tmp_path, monkeypatch)
    with pytest.raises(tl.TokenloomError, match=f"{unit} of 11 work units"):
        tl.load(tmp_path)
    check(search(data, out=tmp_path, workers=1))
    assert units_run == list(range(11))


def test_a_changed_byte_is_noticed_and_the_advice_mends_it(data, units_run, tmp_path, monkeypatch):
    stop_at(4, data, tmp_path, monkeypatch)
    (path,) = tmp_path.rglob("*-1.sent")
    whole = path.read_bytes()
    for place in itertools.chain(range(7, 32, 8), [len(whole) - 1]):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 64]) + whole[place + 1 :])
        with pytest.raises(tl.TokenloomError, match=f"{path.name}: damaged.*Delete it"):
            search(data, out=tmp_path, workers=1)
    path.unlink()
    check(search(data, out=tmp_path))

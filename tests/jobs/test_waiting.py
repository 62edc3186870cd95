"""A part that runs together with others must not wait in silence for one that has failed."""

import pytest
from helpers import prepared, some_texts

import tokenloom as tl
from tokenloom.jobs import job
from tokenloom.rebuilding import rebuild
from tokenloom.scanning import scan


def test_a_part_says_once_which_others_it_waits_for(tmp_path, monkeypatch):
    data = prepared(tmp_path / "data", some_texts(20))
    pauses = [None] * 3
    monkeypatch.setattr(scan, "UNIT_TOKENS", 200)
    monkeypatch.setattr(job, "_SILENT_SECONDS", 0)
    monkeypatch.setattr(job, "pause", lambda seconds: pauses.pop())  # the fourth ends the wait
    with pytest.warns(tl.TokenloomWarning, match=r"other parts: 0/3, 2/3\.") as warned, pytest.raises(IndexError):
        tl.duplicates(data, exact=True, out=tmp_path / "out", part="1/3", together=True)
    assert len(warned) == 1


def test_a_part_of_a_rebuild_says_once_that_it_waits_for_the_one_that_selects(tmp_path, monkeypatch):
    tl.select(prepared(tmp_path / "data", some_texts(3)), tmp_path / "all")
    pauses = [None] * 3
    monkeypatch.setattr(job, "_SILENT_SECONDS", 0)
    monkeypatch.setattr(rebuild, "pause", lambda seconds: pauses.pop())
    with pytest.warns(tl.TokenloomWarning, match="waiting for part 0/3") as warned, pytest.raises(IndexError):
        tl.rebuild(tmp_path / "all", tmp_path / "out", part="1/3", together=True)
    assert len(warned) == 1

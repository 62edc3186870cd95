"""A remote file that is read straight on asks ahead. The oracle is the same reads of `io.BytesIO`."""

import io
import os
import threading
from unittest import mock

import fsspec
from hypothesis import given
from hypothesis import strategies as st

from tokenloom import storage
from tokenloom.storage import remote

CONTENT, PATH = os.urandom(500), "memory://ahead/file"
READS = st.tuples(st.sampled_from(["read", "readline"]), st.integers(-1, 70))


@given(st.lists(READS | READS | READS | st.tuples(st.just("seek"), st.integers(0, 520)), max_size=40))
def test_any_reads_and_seeks_give_the_files_bytes(calls):
    fsspec.filesystem("memory").pipe(PATH, CONTENT)
    expected = io.BytesIO(CONTENT)
    with mock.patch.object(remote, "_STREAM_BUFFER", 16), storage.open_stream(PATH) as file:
        for name, number in calls:
            assert getattr(file, name)(number) == getattr(expected, name)(number)


def test_the_next_stretch_is_asked_for_before_it_is_read(monkeypatch):
    fsspec.filesystem("memory").pipe(PATH, CONTENT)
    asked, read = threading.Event(), remote.RemoteStore.read

    def watched(store, path, offset, *more):
        if offset >= 64:
            asked.set()
        return read(store, path, offset, *more)

    monkeypatch.setattr(remote, "_STREAM_BUFFER", 16)
    monkeypatch.setattr(remote.RemoteStore, "read", watched)
    with storage.open_stream(PATH) as file:
        assert b"".join(file.read(8) for _ in range(6)) == CONTENT[:48]
        assert asked.wait(60)

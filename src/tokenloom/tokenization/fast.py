"""gigatoken, behind our own interface. Nothing else imports it, and its file readers are never used."""

import os
import queue
import threading
from typing import Any

import awkward as ak
import gigatoken
import numpy as np

from tokenloom.arrays import Array, Int64s, text_buffers
from tokenloom.documents import Documents

# Its word cache has no bound, so it is rebuilt when the process has grown this much per thread.
_GROWTH_BYTES = 192 << 20
_CHECK_EVERY_BYTES = 8 << 20
# Building an instance holds the GIL for as long as this much text takes, so a short job makes do with fewer.
_BYTES_PER_INSTANCE = 40 << 20


def _resident_bytes(text_bytes: int) -> int:
    try:
        with open("/proc/self/statm") as status:
            return int(status.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return text_bytes  # where memory cannot be read, take the text seen as its measure


class _Instance:
    def __init__(self, definition: str) -> None:
        self._definition = definition
        self.renew()

    def renew(self) -> None:
        self._tokenizer: Any = None  # freed first, so that its memory is not taken for the new one's
        self._tokenizer = gigatoken.Tokenizer.from_json(self._definition)
        self._text_bytes = self._checked_at = 0
        self._resident_at_start = _resident_bytes(0)

    def encode(self, data: Array, offsets: Int64s) -> Documents:
        characters = ak.contents.NumpyArray(data, parameters={"__array__": "char"})
        strings = ak.contents.ListOffsetArray(ak.index.Index64(offsets), characters, parameters={"__array__": "string"})
        layout = self._tokenizer.encode_batch(ak.Array(strings), parallel=False).layout
        self._text_bytes += len(data)
        return Documents(np.asarray(layout.content.data), np.asarray(layout.offsets.data, np.int64))

    def has_outgrown(self, limit: int) -> bool:
        if self._text_bytes - self._checked_at < _CHECK_EVERY_BYTES:
            return False
        self._checked_at = self._text_bytes
        return _resident_bytes(self._text_bytes) - self._resident_at_start > limit


class FastEncoder:
    """Each call borrows an instance of its own, so threads scale and no thread pool can hang after a fork."""

    def __init__(self, definition: str) -> None:
        self._definition = definition
        self._idle: queue.LifoQueue[_Instance] = queue.LifoQueue()
        self._idle.put(_Instance(definition))
        self._count, self._text_bytes = 1, 0
        self._lock = threading.Lock()

    def encode(self, texts: Any) -> Documents:
        data, offsets = text_buffers(texts)
        with self._lock:
            self._text_bytes += len(data)
            wants_another = self._idle.empty() and self._text_bytes > self._count * _BYTES_PER_INSTANCE
            self._count += wants_another
        instance = _Instance(self._definition) if wants_another else self._idle.get()
        try:
            if instance.has_outgrown(_GROWTH_BYTES * self._count):
                instance.renew()
            return instance.encode(data, offsets)
        finally:
            self._idle.put(instance)

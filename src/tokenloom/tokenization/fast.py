"""gigatoken, behind our own interface. Nothing else imports it, and its file readers are never used."""

import os
import threading
from typing import Any

import awkward as ak
import gigatoken
import numpy as np

from tokenloom.arrays import text_buffers
from tokenloom.documents import Documents

# Its word cache has no bound, so it is rebuilt when the process has grown this much per thread.
_GROWTH_BYTES = 192 << 20
_CHECK_EVERY_BYTES = 8 << 20


def _resident_bytes(text_bytes: int) -> int:
    try:
        with open("/proc/self/statm") as status:
            return int(status.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return text_bytes  # where memory cannot be read, take the text seen as its measure


class _Instance:
    def __init__(self, definition: str) -> None:
        self.tokenizer = gigatoken.Tokenizer.from_json(definition)
        self.text_bytes = self.checked_at = 0
        self.resident_at_start = _resident_bytes(0)

    def has_outgrown(self, limit: int) -> bool:
        if self.text_bytes - self.checked_at < _CHECK_EVERY_BYTES:
            return False
        self.checked_at = self.text_bytes
        return _resident_bytes(self.text_bytes) - self.resident_at_start > limit


class FastEncoder:
    """Each call borrows an instance of its own, so threads scale and no thread pool can hang after a fork."""

    def __init__(self, definition: str) -> None:
        self._definition = definition
        self._idle = [_Instance(definition)]
        self._count = 1
        self._lock = threading.Lock()

    def encode(self, texts: Any) -> Documents:
        data, offsets = text_buffers(texts)
        with self._lock:
            instance = self._idle.pop() if self._idle else None
            self._count += instance is None
        if instance is None or instance.has_outgrown(_GROWTH_BYTES * self._count):
            del instance
            instance = _Instance(self._definition)
        characters = ak.contents.NumpyArray(data, parameters={"__array__": "char"})
        strings = ak.contents.ListOffsetArray(ak.index.Index64(offsets), characters, parameters={"__array__": "string"})
        layout = instance.tokenizer.encode_batch(ak.Array(strings), parallel=False).layout
        instance.text_bytes += len(data)
        self._idle.append(instance)
        return Documents(np.asarray(layout.content.data), np.asarray(layout.offsets.data, np.int64))

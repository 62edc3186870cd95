"""What is worked out from a tokenizer is kept in the cache, so that the next process need not parse its vocabulary.

An entry is a line with a checksum, and then JSON. The checksum also covers what was asked, of which tokenizer, and by
which code. So an entry that is damaged, or that is not ours, is simply worked out again.
"""

import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable
from typing import Any

import xxhash

from tokenloom import storage
from tokenloom._version import __version__
from tokenloom.errors import TokenloomError


def folder() -> str:
    return f"{storage.cache_folder()}/tokenizers"


def remembered(question: list[object], work_out: Callable[[], Any]) -> Any:
    """The answer as JSON holds it. `question` has the tokenizer's hash, and the version of any library used."""
    key = xxhash.xxh3_128_hexdigest(json.dumps([question, __version__, sys.version, _hash_of_our_code()]).encode())
    path = f"{folder()}/{key}"
    with contextlib.suppress(TokenloomError):
        checksum, _, answer = storage.read_bytes(path).partition(b"\n")
        if checksum == _checksum(key, answer):
            return json.loads(answer)
    answer = storage.json_bytes(work_out(), indent=None)
    with contextlib.suppress(TokenloomError):  # the cache may be read-only, or full
        storage.write_bytes(path, b"\n".join([_checksum(key, answer), answer]))
    return json.loads(answer)


def _checksum(key: str, answer: bytes) -> bytes:
    return xxhash.xxh3_128_hexdigest(key.encode() + answer).encode()


@functools.cache
def _hash_of_our_code() -> str:
    """A checkout changes while its version stays."""
    tree = os.walk(os.path.dirname(__file__))
    paths = sorted(f"{place}/{name}" for place, _, names in tree for name in names if name.endswith(".py"))
    return xxhash.xxh3_128_hexdigest(b"".join(map(storage.read_bytes, paths)))

"""Uniform random ids in place of a shard, for testing a training loop without data."""

from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Array, Int64s, digest, scramble
from tokenloom.errors import TokenloomError
from tokenloom.lazy import lazy
from tokenloom.shards.base import INT32, ContentKey, Shard
from tokenloom.storage.random_access import Access, StoredArray, StoredFile

_DOCUMENT_TOKENS = 1 << 16


@dataclass(eq=False)
class _RandomTokens(StoredArray):
    vocab_size: int | None
    key: int

    def slice(self, begin: int, end: int) -> Array:
        if self.vocab_size is None:
            raise TokenloomError('A "random" dataset needs the range of its ids. Add "vocab_size" to its config entry.')
        noise = scramble(np.arange(begin, end, dtype=np.uint64) + np.uint64(self.key))
        return (noise % np.uint64(self.vocab_size)).astype(self.dtype)


class RandomShard(Shard):
    format = "random"

    def __init__(self, name: str, num_tokens: int, vocab_size: int | None) -> None:
        self.path = self.stem = f"<random ids: {name}>"
        no_file = StoredFile(self.path, 0, Access(mmap=False))
        self.tokens = _RandomTokens(no_file, 0, INT32, num_tokens, vocab_size, int(digest(name), 16))
        self.num_documents = -(-num_tokens // _DOCUMENT_TOKENS)
        self._settings = [name, num_tokens, vocab_size]

    @lazy
    def fingerprint(self) -> str:
        return digest(self._settings)

    @lazy
    def content_key(self) -> ContentKey:
        return ContentKey(self.fingerprint)

    def _read_offsets(self, documents: Int64s) -> Int64s:
        return documents * _DOCUMENT_TOKENS

"""A character vocabulary as a tokenizer, so that character models get shards, blends and the loader."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pyarrow.compute as pc

from tokenloom.arrays import Array, digest, offsets_of
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError
from tokenloom.lazy import lazy
from tokenloom.tokenization.base import Encoded, Encoder, Tokenizer
from tokenloom.tokenization.token_bytes import Decoding, TokenBytes
from tokenloom.tokenization.vocabulary.lookup import Lookup
from tokenloom.tokenization.vocabulary.stored import IdTable, from_json, to_json
from tokenloom.tokenization.vocabulary.units import first_unknown

_CHARACTER_OR_MARKER = re.compile(r".|<.+>", re.DOTALL)


class CharacterTokenizer(Tokenizer, Encoder):
    """A newline ends a document, as it does for flair, so the ids need no embedding row beyond the vocabulary's."""

    description = "built in"

    @classmethod
    def of(cls, name: str, table: IdTable) -> Self:
        words = [item for item in table.ids if not _CHARACTER_OR_MARKER.fullmatch(item)]
        if 2 * len(words) >= len(table.ids) > 0:
            raise TokenloomError(
                f"{name} holds words, such as {words[0]!r:.40}, and a tokenizer needs characters. "
                "Build one of characters, as `tokenloom vocab` does by default, or read the text with tl.TextDataset."
            )
        return cls(name, to_json(table).decode(), {"eos_token": "\n"})

    @lazy
    def _lookup(self) -> Lookup:
        return Lookup(from_json(self.name, self.definition))

    def _fingerprint_below(self, vocab_size: int) -> str:
        ids, unknown_id = self._lookup.table
        kept = {item: number for item, number in ids.items() if number < vocab_size}
        return digest(IdTable(kept, unknown_id if unknown_id is not None and unknown_id < vocab_size else None))

    @property
    def vocab_size(self) -> int:
        return self._lookup.size

    @lazy
    def token_bytes(self) -> TokenBytes:
        by_id = {number: item.encode(errors="surrogatepass") for item, number in self._lookup.table.ids.items()}
        return TokenBytes.of(by_id, self.vocab_size, Decoding.JOINED)

    def token_id(self, token: str) -> int | None:
        return self._lookup.table.ids.get(token)

    def encode(self, texts: Any) -> Encoded:
        ids, unknowns = self._lookup.ids_of(texts, split_on_char=True)
        documents = Documents(ids, offsets_of(np.from_dlpack(pc.utf8_length(texts))))
        if not unknowns or self._lookup.table.unknown_id is not None:
            return Encoded(documents, Counter(unknown_characters=unknowns.total()))
        found = (first_unknown(text, unknowns, split_on_char=True) for text in texts.to_pylist())
        refused = {index: fault for index, fault in enumerate(found) if fault}
        return Encoded(documents.take(np.delete(np.arange(len(texts)), list(refused))), refused=refused)

    def decode(self, ids: Sequence[int] | Array) -> str:
        return self._lookup.decode(ids, split_on_char=True)

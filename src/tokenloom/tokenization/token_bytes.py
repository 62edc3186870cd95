"""The bytes that each id stands for, so that tokens can be measured, searched and placed without decoding them."""

import base64
import enum
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from tokenloom.arrays import Array, Bools, Int64s, offsets_of, text_buffers
from tokenloom.documents import Documents


class Decoding(enum.Enum):
    """How `Tokenizer.decode` of a text's ids compares with their bytes, back to back."""

    JOINED = enum.auto()  # they are the same: byte-level BPE, bytes and characters
    JOINED_BUT_FOR_LEADING_SPACES = enum.auto()  # decoding drops spaces at the start: SentencePiece and WordPiece
    OTHER = enum.auto()  # the bytes are only close to it: call `decode` where the text matters


@dataclass(frozen=True, eq=False)
class TokenBytes:
    """In mid-text, id k stands for `data[offsets[k]:offsets[k + 1]]`, which may be a part of a character.

    A special token stands for its own text, and an id that the vocabulary skips for nothing.
    """

    data: Array
    offsets: Int64s
    decoding: Decoding

    @classmethod
    def of(cls, by_id: Mapping[int, bytes], vocab_size: int, decoding: Decoding) -> Self:
        tokens = [by_id.get(number, b"") for number in range(vocab_size)]
        return cls(np.frombuffer(b"".join(tokens), np.uint8), offsets_of(list(map(len, tokens))), decoding)

    def as_plain_data(self) -> list[str]:
        arrays = self.data, self.lengths.astype("<u4")
        return [*(base64.b64encode(each.tobytes()).decode() for each in arrays), self.decoding.name]

    @classmethod
    def from_plain_data(cls, plain: list[str]) -> Self:
        data, lengths = map(base64.b64decode, plain[:2])
        return cls(np.frombuffer(data, np.uint8), offsets_of(np.frombuffer(lengths, "<u4")), Decoding[plain[2]])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, number: int) -> bytes:
        return self.data[self.offsets[number] : self.offsets[number + 1]].tobytes()

    @cached_property
    def lengths(self) -> Int64s:
        return np.diff(self.offsets)

    @cached_property
    def is_partial(self) -> Bools:
        """Which ids hold a part of a character, and so are not UTF-8 by themselves."""
        is_partial = np.diff(offsets_of(self.data >= 0x80)[self.offsets]) > 0
        beyond_ascii = (self[number] for number in np.flatnonzero(is_partial).tolist())
        is_partial[is_partial] = [token.decode(errors="ignore").encode() != token for token in beyond_ascii]
        return is_partial

    def spell(self, documents: Documents) -> Any:
        """The bytes of each document's tokens, back to back, as an Arrow `large_binary` array."""
        from tokenloom.arrow_buffers import as_arrow, strings_over  # it loads Arrow

        tokens = strings_over(self.data, self.offsets).take(as_arrow(documents.tokens))
        data, offsets = text_buffers(tokens)
        return strings_over(data, offsets[documents.offsets]).view("large_binary")

    def is_lossless(self, documents: Documents, texts: Any) -> Bools:
        """Which documents spell their text byte for byte. In those, running sums of `lengths` are exact offsets.

        It depends on the text as much as on the tokenizer: Qwen changes text that is not in NFC, SmolLM2 drops a few
        bytes, and SentencePiece puts a space in front. `texts` is an Arrow `large_string` array.
        """
        import pyarrow.compute as pc

        from tokenloom.arrow_buffers import as_flags

        if not len(texts):
            return np.zeros(0, np.bool_)
        return as_flags(pc.equal(self.spell(documents), texts.view("large_binary")))

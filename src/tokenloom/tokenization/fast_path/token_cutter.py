"""Cut texts at the added tokens that gigatoken cannot match, and join the encoded pieces again."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenloom.arrays import Array, Bools, Int64s, offsets_of
from tokenloom.arrow_buffers import holds, strings_of
from tokenloom.documents import Documents
from tokenloom.tokenization.base import longest_of
from tokenloom.tokenization.code_points import any_of
from tokenloom.tokenization.definition import Json

# What `lstrip` and `rstrip` remove: Unicode's White_Space, which is less than `str.strip` would.
_WHITE_SPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))


@dataclass
class Pieces:
    """Text k is `texts[bounds[k]:bounds[k + 1]]`, with one of `tokens` before each piece but the first."""

    texts: Any
    bounds: Int64s
    tokens: Array

    @property
    def follows_token(self) -> Bools:
        follows = np.ones(len(self.texts), np.bool_)
        follows[self.bounds[:-1]] = False
        return follows

    def joined(self, encoded: Documents) -> Documents:
        """A document per text, from one per piece."""
        ids = np.insert(encoded.tokens, encoded.offsets[:-1][self.follows_token], self.tokens)
        return Documents(ids, encoded.offsets[self.bounds] + self.bounds - np.arange(len(self.bounds)))

    def any_per_text(self, flags: Bools) -> Bools:
        return np.logical_or.reduceat(flags, self.bounds[:-1])


class TokenCutter:
    """Cuts texts at their added tokens, as the reference does first, so that gigatoken sees only what lies between.

    Every conversation holds special tokens. Where gigatoken cannot match those itself (Llama 2, Mistral, Phi-3), all of
    them would otherwise go to the reference. It serves the tokens that are matched before the text is normalized.
    """

    def __init__(self, tokens: list[Json], unmatched: list[str]) -> None:
        self._ids = {token["content"]: token["id"] for token in tokens}
        self._stripping_left = {token["content"] for token in tokens if token["lstrip"]}
        self._stripping_right = {token["content"] for token in tokens if token["rstrip"]}
        self._pattern = re.compile(f"({longest_of(self._ids).pattern})")
        self._unmatched_pattern = any_of(unmatched)

    @classmethod
    def of(cls, added_tokens: list[Json], literals: list[str]) -> "TokenCutter | None":
        """None if gigatoken matches all the tokens, or if their rules are more than this class knows."""
        tokens = [token for token in added_tokens if not token["normalized"]]
        texts = [token["content"] for token in tokens]
        unmatched = sorted(set(texts) & set(literals))
        strips = any(token["lstrip"] or token["rstrip"] for token in tokens)
        if not unmatched or any(token["single_word"] for token in tokens):
            return None
        if strips and any(text != text.strip() for text in texts):
            return None
        return cls(tokens, unmatched)

    def is_needed(self, texts: Any) -> bool:
        return bool(holds(texts, self._unmatched_pattern).any())

    def cut(self, texts: Any) -> Pieces:
        pieces: list[str] = []
        tokens: list[str] = []
        counts = []
        for text in texts.to_pylist():
            parts = self._pattern.split(text)  # piece, token, piece, ...
            if self._stripping_left or self._stripping_right:
                self._strip(parts)
            pieces += parts[::2]
            tokens += parts[1::2]
            counts.append(len(parts) // 2 + 1)
        return Pieces(strings_of(pieces), offsets_of(counts), np.array([self._ids[each] for each in tokens], np.int64))

    def _strip(self, parts: list[str]) -> None:
        for place in range(1, len(parts), 2):
            if parts[place] in self._stripping_left:
                parts[place - 1] = parts[place - 1].rstrip(_WHITE_SPACE)
            if parts[place] in self._stripping_right:
                parts[place + 1] = parts[place + 1].lstrip(_WHITE_SPACE)

"""Find the texts that hold any of some literals or characters, at close to the speed of reading them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenloom.arrays import Bools, text_buffers
from tokenloom.arrow_buffers import as_arrow, holds
from tokenloom.tokenization.code_points import Ranges, character_class


def any_of(literals: Sequence[str]) -> str:
    """An RE2 pattern."""
    return "|".join("".join(f"\\x{{{ord(character):X}}}" for character in literal) for literal in literals)


class Screen:
    def __init__(self, literals: Sequence[str], ranges: Ranges) -> None:
        self._ascii_pattern = any_of([literal for literal in literals if literal.isascii()])
        others = [literal for literal in literals if not literal.isascii()]
        self._other_pattern = "|".join(filter(None, [character_class(ranges) if ranges else "", any_of(others)]))
        wide = others + [chr(first) for first, _ in ranges]
        self._lowest_lead_byte = min((max(text.encode()) for text in wide), default=0xFF)

    def catches(self, texts: Any) -> Bools:
        """`texts` is an Arrow `large_string` array."""
        caught = holds(texts, self._ascii_pattern)
        data, offsets = text_buffers(texts)
        # Most documents hold no byte high enough to start a listed character, and that is quick to see.
        filled = np.flatnonzero(np.diff(offsets))
        suspects = filled[np.maximum.reduceat(data, offsets[filled]) >= self._lowest_lead_byte]
        if len(suspects):
            suspected = texts if len(suspects) == len(texts) else texts.take(as_arrow(suspects))
            caught[suspects] |= holds(suspected, self._other_pattern)
        return caught

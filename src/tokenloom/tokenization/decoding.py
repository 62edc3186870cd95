"""Decode many documents at once, to just what `Tokenizer.decode` gives for each.

The bytes of their tokens are gathered by one Arrow `take`. The tokenizer itself is asked only where that could differ.
"""

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Array, Bools, Int64s, offsets_of, text_buffers
from tokenloom.arrow_buffers import as_arrow, strings_of, strings_over, trimmed_runs, which_invalid
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.token_bytes import Decoding


def decode_all(tokenizer: Tokenizer, documents: Documents) -> pa.Array:
    """A `large_string` for each document."""
    return decode_with_exceptions(tokenizer, documents)[0]


def decode_with_exceptions(tokenizer: Tokenizer, documents: Documents) -> tuple[pa.Array, Bools]:
    """The texts, and which of them may differ from their tokens' bytes by more than the start of the first token."""
    spelling = tokenizer.token_bytes
    check_ids(documents.tokens, len(spelling), tokenizer.name)
    if spelling.decoding is Decoding.OTHER:
        return _one_by_one(tokenizer, documents, np.arange(len(documents))), np.ones(len(documents), np.bool_)
    data, offsets = text_buffers(spelling.spell(documents))
    doubtful = np.zeros(len(documents), np.bool_)
    if spelling.decoding is Decoding.JOINED_BUT_FOR_LEADING_SPACES:
        dropped = dropped_at_the_start(tokenizer, documents)
        doubtful = dropped < 0
        data, offsets = trimmed_runs(data, offsets, np.maximum(dropped, 0), np.zeros_like(dropped))
    texts = strings_over(data, offsets)
    doubtful |= which_invalid(texts)  # each decoder has its own way to mark half a character
    if not doubtful.any():
        return texts, doubtful
    places = np.where(doubtful, len(texts) + offsets_of(doubtful)[:-1], np.arange(len(texts)))
    both = pa.concat_arrays([texts, _one_by_one(tokenizer, documents, np.flatnonzero(doubtful))])
    return both.take(as_arrow(places)), doubtful


def _one_by_one(tokenizer: Tokenizer, documents: Documents, indices: Int64s) -> pa.Array:
    return strings_of([tokenizer.decode(documents[index]) for index in indices.tolist()])


def dropped_at_the_start(tokenizer: Tokenizer, documents: Documents) -> Int64s:
    """How many of its first token's bytes each document loses; -1 where that token changes in another way."""

    def dropped(token: int) -> int:
        in_mid_text = tokenizer.token_bytes[token]
        if len(in_mid_text) == 1 and not in_mid_text.isascii():  # a part of a character, which is no space
            return 0
        at_the_start = tokenizer.decode([token]).encode()
        return len(in_mid_text) - len(at_the_start) if in_mid_text and in_mid_text.endswith(at_the_start) else -1

    counts, is_filled = np.zeros(len(documents), np.int64), documents.is_filled()
    if tokenizer.token_bytes.decoding is Decoding.JOINED:
        return counts
    firsts, which = np.unique(documents.tokens[documents.offsets[:-1][is_filled]], return_inverse=True)
    counts[is_filled] = np.array(list(map(dropped, firsts.tolist())), np.int64)[which]
    return counts


def check_ids(tokens: Array, vocab_size: int, tokenizer_name: str) -> None:
    """Refuse tokens that a tokenizer cannot have made, before they are looked up in its tables."""
    if len(tokens) and (tokens.max() >= vocab_size or (tokens.dtype.kind == "i" and tokens.min() < 0)):
        wrong = tokens.max() if tokens.max() >= vocab_size else tokens.min()
        raise TokenloomError(
            f"The data holds the id {wrong:,}, but {tokenizer_name} has only {vocab_size:,} ids. "
            "Check `tokenizer`, and `dtype` if you gave it."
        )

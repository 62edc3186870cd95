"""Documents as they were before `prepare` put its markers round them: as tokens, and as text."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Bools, Int64s, groups, offsets_of
from tokenloom.corpus.stream import Stream
from tokenloom.documents import Documents
from tokenloom.shards.base import Shard
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.decoding import decode_all

_BLOCK_TOKENS = 1 << 20


def texts_of(stream: Stream, numbers: Int64s, tokenizer: Tokenizer) -> Iterator[pa.Array]:
    """The texts of these documents, in this order and a bounded number at a time."""
    stretches = offsets_of(stream.lengths_of(numbers))[:-1] // _BLOCK_TOKENS
    for _, block in groups(stretches):
        yield decode_all(tokenizer, bare_documents(stream, numbers[block], tokenizer))


def bare_documents(stream: Stream, numbers: Int64s, tokenizer: Tokenizer | None) -> Documents:
    """The tokens of these documents, without their markers. There must be at least one."""
    documents = stream.take(numbers)
    return documents.trimmed(*marker_counts(stream, numbers, documents, tokenizer))


def marker_counts(
    stream: Stream, numbers: Int64s, documents: Documents, tokenizer: Tokenizer | None
) -> tuple[Int64s, Int64s]:
    """How many tokens at the start of each document are markers, and how many at its end."""
    return marker_counts_in(stream.shards, stream.locate(numbers)[0], documents, tokenizer)


def marker_counts_in(
    shards: list[Shard], places: Int64s, documents: Documents, tokenizer: Tokenizer | None
) -> tuple[Int64s, Int64s]:
    """`marker_counts`, for documents that come from the shards at these places."""
    before, after = np.zeros((2, len(documents)), np.int64)
    for place, at in groups(places):
        opening, closing = (markers_of(shards[place], kind, tokenizer) for kind in ("bos", "eos"))
        begins, ends = documents.offsets[at], documents.offsets[at + 1]
        # Where one token serves as both, a document of that token alone has only its end.
        after[at] = len(closing) * _holds(documents, closing, ends - len(closing), ends - begins)
        before[at] = len(opening) * _holds(documents, opening, begins, ends - begins - after[at])
    return before, after


def markers_of(shard: Shard, kind: str, tokenizer: Tokenizer | None) -> list[int]:
    """Its "bos" or "eos" ids. Another tool's shard does not record them, and is taken to have the tokenizer's."""
    if shard.description and shard.description.markers:
        return shard.description.markers.get(kind, [])
    if tokenizer is None:
        return []
    framing, marker = tokenizer.frame[kind == "eos"], tokenizer.marker(kind)
    return list(framing) or ([] if marker is None else [marker])


def _holds(documents: Documents, ids: Sequence[int], starts: Int64s, room: Int64s) -> Bools:
    found = room >= len(ids)
    for step, marker in enumerate(ids):
        found[found] = documents.tokens[starts[found] + step] == marker
    return found

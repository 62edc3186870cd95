"""Read the tokens of many documents, and nothing else of them, without keeping any of it in memory afterwards.

Every page that is read through a memory map counts against the process for as long as the map lasts. A scan reads
each page of the corpus once, so it uses plain calls.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from tokenloom.arrays import Array, Int64s, groups, offsets_of
from tokenloom.arrow_buffers import as_arrow
from tokenloom.corpus.stream import Stream
from tokenloom.documents import Documents
from tokenloom.shards.base import Shard
from tokenloom.storage import overlapped
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.tokenizer_files import TokenizerLike, load_tokenizer
from tokenloom.tree.node import Node
from tokenloom.tree.recorded_tokenizers import tokenizers_of

BATCH_TOKENS = 1 << 21
_DOCUMENT_COST = 128  # in tokens: what the work on a document holds, however short it is
_GAP_TOKENS, _REMOTE_GAP_TOKENS = 1 << 13, 1 << 18  # reading across such a gap costs less than another read
_MAPPED_TOKENS = 1 << 25  # a shard without an index is one document, which need not fit in memory


def batches_of(lengths: Int64s, tokens: int | None = None) -> Iterator[slice]:
    """Divide documents of these lengths into batches of about `tokens`. A longer document is a batch alone."""
    tokens = tokens or BATCH_TOKENS
    stretch = offsets_of(lengths + _DOCUMENT_COST)[:-1] // tokens
    is_first = (np.diff(stretch, prepend=-1) > 0) | (lengths > tokens)
    return itertools.starmap(slice, itertools.pairwise([*np.flatnonzero(is_first).tolist(), len(lengths)]))


def tokens_of(stream: Stream, documents: Int64s) -> Documents:
    """These documents of the stream, in this order, without masks and spans. There must be at least one."""
    places, numbers = stream.locate(documents)
    order = np.lexsort((numbers, places))
    gap = _REMOTE_GAP_TOKENS if stream.is_remote else _GAP_TOKENS

    def reads_in(group: tuple[int, Int64s]) -> list[tuple[Shard, Int64s, Int64s]]:
        shard, wanted = stream.shards[group[0]], numbers[order[group[1]]]
        begins, ends = shard.offsets(np.stack([wanted, wanted + 1]))
        is_far = (begins[1:] - ends[:-1] > gap) | (np.diff((begins - begins[0]) // (2 * BATCH_TOKENS)) > 0)
        cuts = [0, *(np.flatnonzero(is_far) + 1).tolist(), len(wanted)]
        return [(shard, begins[low:high], ends[low:high]) for low, high in itertools.pairwise(cuts)]

    reads = itertools.chain(*overlapped(reads_in, groups(places[order]), stream.is_remote))
    parts = overlapped(lambda read: _read(*read), reads, stream.is_remote)
    tokens = parts[0][0] if len(parts) == 1 else np.concatenate([tokens for tokens, _ in parts])
    return Documents(tokens, offsets_of(np.concatenate([lengths for _, lengths in parts]))).take(np.argsort(order))


def _read(shard: Shard, begins: Int64s, ends: Int64s) -> tuple[Array, Int64s]:
    """The tokens and lengths of documents that lie near one another, in one read."""
    first, end = int(begins[0]), int(ends[-1])
    if not shard.tokens.file.size:  # random ids, which are in no file
        tokens = shard.tokens.slice(first, end)
    elif end - first > _MAPPED_TOKENS and shard.tokens.view is not None:
        tokens = shard.tokens.view[first:end]
    else:
        stored, width = shard.tokens, shard.tokens.dtype.itemsize
        tokens = np.frombuffer(stored.file.read(stored.offset + first * width, (end - first) * width), stored.dtype)
    if len(begins) > 1 and not np.array_equal(begins[1:], ends[:-1]):
        runs = zip((begins - first).tolist(), (ends - first).tolist(), strict=True)
        tokens = np.concatenate([tokens[low:high] for low, high in runs])
    return tokens, ends - begins


def looked_up(table: Array, ids: Array) -> Array:
    """`table[ids]` for ids that are in range, at twice the speed: NumPy would widen them first."""
    taken = pc.take(as_arrow(table.view(f"u{table.itemsize}")), as_arrow(ids), boundscheck=False)
    return np.frombuffer(taken.buffers()[1], table.dtype, len(ids))


def known_tokenizer(node: Node, given: TokenizerLike | None) -> Tokenizer | None:
    """The one that was given, or else the one that the shards record, if they do."""
    if given is not None:
        return load_tokenizer(given)
    return node.tokenizer if tokenizers_of(node.shards) else None


def decoded_between(tokenizer: Tokenizer | None, tokens: Array, begin: int, end: int) -> str:
    """Some of a document's text, less the characters that its ends cut through. Without a tokenizer, the ids."""
    ids = tokens[max(begin, 0) : end]
    return tokenizer.decode(ids).strip("\ufffd") if tokenizer else ",".join(map(str, ids.tolist()))

"""What scans share in handling stored tokens: batches of bounded size, look-ups by id, and the way back to text."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from tokenloom.arrays import Array, Int64s, offsets_of
from tokenloom.shards.base import Shard
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.tokenizer_files import TokenizerLike
from tokenloom.tree.node import Node
from tokenloom.tree.recorded_tokenizers import fitting_tokenizer, tokenizers_of

BATCH_TOKENS = 1 << 21
_DOCUMENT_COST = 128  # in tokens: what the work on a document holds, however short it is


def batches_of(lengths: Int64s, tokens: int | None = None) -> Iterator[slice]:
    """Divide documents of these lengths into batches of about `tokens`. A longer document is a batch alone."""
    tokens = tokens or BATCH_TOKENS
    stretch = offsets_of(lengths + _DOCUMENT_COST)[:-1] // tokens
    is_first = (np.diff(stretch, prepend=-1) > 0) | (lengths > tokens)
    return itertools.starmap(slice, itertools.pairwise([*np.flatnonzero(is_first).tolist(), len(lengths)]))


def known_tokenizer(node: Node, given: TokenizerLike | None) -> Tokenizer | None:
    """The one that was given, or else the one that the shards record, if they do."""
    if given is not None:
        return fitting_tokenizer(given, node.shards)
    return node.tokenizer if tokenizers_of(node.shards) else None


def recorded_markers(shards: Iterable[Shard]) -> set[int]:
    """All ids that any of the shards says were put round its documents."""
    described = (shard.description for shard in shards if shard.description)
    return {marker for each in described for ids in each.markers.values() for marker in ids}


def decoded_between(tokenizer: Tokenizer | None, tokens: Array, begin: int, end: int) -> str:
    """Some of a document's text, less the characters that its ends cut through. Without a tokenizer, the ids."""
    ids = tokens[max(begin, 0) : end]
    return tokenizer.decode(ids).strip("\ufffd") if tokenizer else ",".join(map(str, ids.tolist()))

"""Whether a selection can be taken out of a dataset. It names documents by shard, so it misses those of new shards."""

from collections.abc import Iterator

import numpy as np
import xxhash

from tokenloom import storage
from tokenloom.arrays import numbers_in_blocks
from tokenloom.corpus.stream import Stream
from tokenloom.shards.base import Shard
from tokenloom.shards.origins import origins_of
from tokenloom.storage import overlapped
from tokenloom.tree.node import Node

_BLOCK_DOCUMENTS = 1 << 18
_OPENING_TOKENS = 1024


def why_not_subtractable(selection: Node, dataset: Node) -> str | None:
    """A sentence that names the source which the selection would miss, if there is one."""
    overlapped(lambda shard: shard.identity, [*selection.shards, *dataset.shards], dataset.stream.is_remote)
    gone, new = _only_in(selection, dataset), _only_in(dataset, selection)
    if len(gone) == len(selection.shards):
        return f'"{selection.name}" has no shard in common with "{dataset.name}", so it would remove nothing.'
    if not gone or not new:
        return None
    # Where shards end may have changed, and so may the split of a document. So a folder counts as a whole.
    used = _folders_used(selection)
    signs = {sign: shard for shard in gone if storage.parent(shard.stem) in used for sign in _signs(shard)}
    for shard in new if signs else ():
        if earlier := next((signs[sign] for sign in _signs(shard) if sign in signs), None):
            return (
                f"{storage.parent(shard.stem)} holds the data of {storage.parent(earlier.stem)}, prepared again. "
                f'"{selection.name}" was found in the earlier shards, so its documents would stay in the new ones.'
            )
    return None


def _only_in(one: Node, other: Node) -> list[Shard]:
    theirs = {shard.identity for shard in other.shards}
    return [shard for shard in one.shards if shard.identity not in theirs]


def _folders_used(selection: Node) -> set[str]:
    places = set[int]()
    for documents in numbers_in_blocks(selection.num_documents, _BLOCK_DOCUMENTS):
        places.update(np.unique(selection.stream.locate(documents)[0]).tolist())
    return {storage.parent(selection.shards[place].stem) for place in places}


def _signs(shard: Shard) -> Iterator[object]:
    """What two preparations of the same data may have in common: the place, the first document, or an input file."""
    yield shard.stem
    if shard.num_tokens:
        stream, first = Stream.of(shard), np.array([0])
        opening = stream.take_parts(first, first, np.minimum(stream.lengths_of(first), _OPENING_TOKENS))
        yield xxhash.xxh3_64_intdigest(opening.tokens.astype(np.int64).tobytes())
    if shard.description and (origins := origins_of(shard)):
        names, _, _ = origins.take(np.zeros(0, np.int64))
        files = (name for name in names if "/" in name)  # records in memory all go by one name
        yield from ((name, shard.description.split) for name in files)

"""Taking documents out of a dataset: those that its stages exclude, and whether a selection can be taken out at all.

A run turns excluded documents into padding. Exports, prompts and chunks have no steps, so they leave them out.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np
import xxhash

from tokenloom import storage
from tokenloom.arrays import Bools, numbers_in_blocks
from tokenloom.corpus.document_set import overlap_test
from tokenloom.corpus.stream import Stream
from tokenloom.shards.base import Shard
from tokenloom.shards.origins import origins_of
from tokenloom.storage import overlapped
from tokenloom.tree.node import Node
from tokenloom.tree.selected import selected_in_memory

_BLOCK_DOCUMENTS = 1 << 18
_OPENING_TOKENS = 1024


def excluded_documents(node: Node) -> Bools:
    """For each document, whether any of the dataset's stages excludes it."""
    is_excluded = np.zeros(node.num_documents, np.bool_)
    for _, excluded in node.exclusions:
        matches = overlap_test(node.stream, excluded.stream)
        for block in numbers_in_blocks(node.num_documents, _BLOCK_DOCUMENTS):
            is_excluded[block] |= matches(block)
    return is_excluded


def without_excluded(node: Node) -> Node:
    """The same dataset, less every document that any of its stages excludes."""
    if not node.exclusions:
        return node
    is_excluded = excluded_documents(node)
    if is_excluded.any():
        node = selected_in_memory(node, np.flatnonzero(~is_excluded), node.name)
    return dataclasses.replace(node, exclusions=[])


def why_not_subtractable(selection: Node, dataset: Node) -> str | None:
    """Why the selection would miss documents of the dataset, as it does those of new shards. None if it would not."""
    overlapped(lambda shard: shard.content_key, [*selection.shards, *dataset.shards], dataset.stream.is_remote)
    gone, new = _only_in(selection, dataset), _only_in(dataset, selection)
    if not have_a_shard_in_common(selection, dataset):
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


def have_a_shard_in_common(one: Node, other: Node) -> bool:
    return len(_only_in(one, other)) < len(one.shards)


def has_part_of_a_folder(selection: Node, dataset: Node) -> bool:
    """Whether it lacks a shard of the dataset though it has another from that folder, such as one of another split."""
    folders = {storage.parent(shard.stem) for shard in selection.shards}
    return any(storage.parent(shard.stem) in folders for shard in _only_in(dataset, selection))


def _only_in(one: Node, other: Node) -> list[Shard]:
    theirs = {shard.content_key for shard in other.shards}
    return [shard for shard in one.shards if shard.content_key not in theirs]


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

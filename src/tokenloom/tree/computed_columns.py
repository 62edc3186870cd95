"""What the tree and the masks say of each document: its member of a blend, and how many of its tokens take loss."""

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Int64s, groups, offsets_of
from tokenloom.corpus.stream import Stream
from tokenloom.order.runs import Runs
from tokenloom.shards.base import Shard
from tokenloom.tree.names import Name, unique_names
from tokenloom.tree.node import Node
from tokenloom.tree.selected import parent_documents

_MASK_TOKENS = 1 << 22  # so much of a mask is held at a time


def members_of(node: Node, documents: Int64s) -> tuple[list[str], Int64s]:
    """The names of the members of `blend_of`, and each document's place among them. A plain dataset is its own."""
    blend, numbers = _in_blend(node, documents)
    members = blend.members if len(blend.members) > 1 else [blend]
    bounds = offsets_of([member.num_documents for member in members])
    return unique_names(list(map(_lasting_name, members))), bounds.searchsorted(numbers, "right") - 1


def blend_of(node: Node) -> Node:
    """The outermost blend, seen through selections, slices and wrappers; or else the dataset under those."""
    return _in_blend(node, np.zeros(0, np.int64))[0]


def _in_blend(node: Node, documents: Int64s) -> tuple[Node, Int64s]:
    if node.selection:
        return _in_blend(node.selection.parent, parent_documents(node.selection, documents))
    if node.sliced:
        return _in_blend(node.sliced[0], documents + node.sliced[1])
    if len(node.members) == 1 and (node.interleaved or node.members[0].full_name):
        return _in_blend(node.members[0], documents)
    return node, documents


def _lasting_name(node: Node) -> Name:
    """A member's name that stays the same in a stored selection, which spells the path of a bare shard anew."""
    is_bare_shard = not node.full_name and "path" in node.entry
    return node.naming._replace(short=storage.name(node.entry["path"])) if is_bare_shard else node.naming


def trained_tokens(stream: Stream, documents: Int64s) -> Int64s:
    """For each document, the tokens that its loss mask leaves in. Only masks are read."""
    if not stream.has_loss_mask:
        return stream.lengths_of(documents)
    runs, places = stream.in_shards(stream.runs_of(documents), documents)
    trained = np.zeros(len(documents), np.int64)
    for place, at in groups(places):
        _add_trained(trained, stream.run_shards[place], runs.pick(at[runs.length[at] > 0]))
    return trained


def _add_trained(trained: Int64s, shard: Shard, runs: Runs) -> None:
    if not shard.has_loss_mask:
        np.add.at(trained, runs.row, runs.length)
        return
    runs, stretches = runs.cut(lambda tokens: tokens // _MASK_TOKENS, lambda numbers: numbers * _MASK_TOKENS)
    for _, at in groups(stretches):
        begins, ends = runs.start[at], runs.start[at] + runs.length[at]
        first = int(begins.min())
        before = offsets_of(shard.loss_mask(first, int(ends.max())))
        np.add.at(trained, runs.row[at], before[ends - first] - before[begins - first])

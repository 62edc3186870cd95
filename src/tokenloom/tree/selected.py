"""A selection as a node: its parent's tree, with a list of documents in the place of each source.

Each list numbers the documents of its own source. So a source gives the same samples whether it was selected from
alone or inside a blend, and whether its list is stored or in memory.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from tokenloom.arrays import Int64s, groups, offsets_of
from tokenloom.corpus.document_list import ArrayInMemory
from tokenloom.corpus.stream import Stream
from tokenloom.errors import TokenloomError
from tokenloom.tree.names import Name
from tokenloom.tree.node import Node, Selection


class SourceSorter:
    """Deals documents of a parent, as they come, to its sources."""

    def __init__(self, parent: Node) -> None:
        self.sources = parent.sources()
        self._name = parent.name
        self._bounds = offsets_of([source.num_documents for source in self.sources])
        self._latest = 0

    def deal(self, documents: Int64s) -> Iterator[tuple[int, Int64s]]:
        """Each source that has any of them, with their numbers in it."""
        places = self._bounds.searchsorted(documents, "right") - 1
        if (np.diff(places, prepend=self._latest) < 0).any():
            raise TokenloomError(
                f'"{self._name}" is a weighted blend, so a selection of it lists one source after the other. '
                "Sort the indices, or select from one member."
            )
        for self._latest, chosen in groups(places):
            yield self._latest, documents[chosen] - self._bounds[self._latest]


def selected_node(selection: Selection, streams: list[Stream], name: Name) -> Node:
    """The node of a selection. `streams` holds what is left of each source of the parent."""
    remaining = iter(streams)

    def rebuilt(node: Node) -> Node:
        if node.interleaved:
            return Node.of(node.name, list(map(rebuilt, node.members)), {}, node.interleaved)
        return Node(node.name, next(remaining), full_name=f"{name.full}/{node.naming.full.lstrip('/')}")

    top = rebuilt(selection.parent).named(name, replace=True)
    return dataclasses.replace(top, selection=selection, exclusions=selection.parent.exclusions)


def selected_in_memory(
    parent: Node, documents: Int64s, name: str | None = None, lengths: Int64s | None = None, **known: Any
) -> Node:
    """A selection that is not stored. `known` are fields of `Selection`, and `lengths` are those after its edits."""
    sorter = SourceSorter(parent)
    dealt = dict(sorter.deal(documents))
    lists = [dealt.get(place, documents[:0]) for place in range(len(sorter.sources))]
    selection, streams, before, tokens = Selection(parent, list(map(ArrayInMemory, lists)), **known), [], 0, 0
    for source, chosen in zip(sorter.sources, lists, strict=True):
        own = None if lengths is None else lengths[before : before + len(chosen)]
        streams.append(source.stream.select(chosen, own, selection.edits, tokens))
        before, tokens = before + len(chosen), tokens + streams[-1].num_tokens
    naming = Name(name, name) if name else parent.naming.with_suffix(" (selection)")
    return selected_node(selection, streams, naming)


def parent_documents(selection: Selection, documents: Int64s) -> Int64s:
    """The number in the parent of each of a selection's documents."""
    bounds = offsets_of([each.count for each in selection.lists])
    firsts = offsets_of([source.num_documents for source in selection.parent.sources()])
    numbers = np.empty_like(documents)
    for place, chosen in groups(bounds.searchsorted(documents, "right") - 1):
        numbers[chosen] = firsts[place] + selection.lists[place].take(documents[chosen] - bounds[place])
    return numbers

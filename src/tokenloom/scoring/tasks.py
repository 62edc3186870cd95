"""What there is to learn: which documents are drawn as examples, and what their labels mean."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenloom.arrays import Array, Int64s, groups, scramble
from tokenloom.arrow_buffers import as_arrow, as_flags, as_numbers, in_one_chunk
from tokenloom.corpus.stream import Stream
from tokenloom.errors import TokenloomError
from tokenloom.order.permutation import key_of, permute
from tokenloom.scoring.linear_model import Kind
from tokenloom.tree.exclusions import excluded_documents
from tokenloom.tree.node import Node
from tokenloom.tree.table import DocumentTable, nan_as_null

MOST_DOCUMENTS = 200_000
MOST_CLASSES = 256

_SAMPLE_PER_GOOD, _LEAST_SAMPLE = 2, 1000  # documents of the data. Few, since the model half remembers each


class Drawn(NamedTuple):
    """Documents of one dataset, in the order in which they are wanted."""

    stream: Stream
    numbers: Int64s
    labels: Array  # floats for numbers, and integers for classes
    gives_way: bool = False  # if so, one that is a copy of another source's document is left out


@dataclass(frozen=True)
class Task:
    """A label is a number, or else a place in `classes`. Of two classes, a probability is that of the second."""

    kind: Kind
    subject: str  # for messages
    sources: list[Drawn]
    classes: list[str]
    frequencies: list[int]  # of each class among the documents that will be scored, as far as that is known


def likeness(good: Node, other: Node, other_is_data: bool) -> Task:
    """To tell `good` from `other`. The two count as equally likely, whatever their sizes."""

    def drawn(node: Node, count: int, label: int, gives_way: bool) -> Drawn:
        if not node.num_documents:
            raise TokenloomError(f'"{node.name}" has no documents to learn from.')
        count = min(count, node.num_documents, MOST_DOCUMENTS // 2)
        numbers = permute(np.arange(count), node.num_documents, key_of("examples", label))
        return Drawn(node.stream, numbers, np.full(count, label), gives_way)

    count = max(_SAMPLE_PER_GOOD * good.num_documents, _LEAST_SAMPLE) if other_is_data else other.num_documents
    sources = [drawn(good, good.num_documents, 1, False), drawn(other, count, 0, other_is_data)]
    names = [other.name, good.name] if other.name != good.name else ["unlike", "like"]
    return Task("probability", f'"{names[1]}" from "{names[0]}"', sources, names, [1, 1])


def kind_of(node: Node, column: str) -> Kind:
    stored = DocumentTable(node).schema_of([column])[0].type
    kind = stored.value_type if pa.types.is_dictionary(stored) else stored
    if pa.types.is_boolean(kind):
        return "probability"
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return "class"
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind):
        return "number"
    raise TokenloomError(
        f'The column "{column}" is {kind}. `learn` takes one of numbers, booleans or names of classes.'
    )


def from_column(node: Node, column: str) -> Task:
    """A random sample of the documents that have a value. Classes take turns in it, so that rare ones are not lost."""
    kind = kind_of(node, column)
    places = {"false": 0, "true": 1} if kind == "probability" else {}
    frequencies = Counter[int]()
    numbers, labels = np.zeros(0, np.int64), np.zeros(0, np.float64 if kind == "number" else np.int64)
    for found, values in _labelled(node, column, kind):
        new = as_numbers(values) if kind == "number" else _places_of(values, places, column)
        if kind != "number":
            frequencies.update(dict(enumerate(np.bincount(new).tolist())))
        numbers, labels = np.append(numbers, found), np.append(labels, new)
        order = _in_turns(numbers, np.zeros_like(numbers) if kind == "number" else labels)[:MOST_DOCUMENTS]
        numbers, labels = numbers[order], labels[order]
    if not len(numbers):
        raise TokenloomError(f'No document of "{node.name}" has a value in "{column}", so there is nothing to learn.')
    source = Drawn(node.stream, numbers, labels)
    return Task(kind, f'"{column}"', [source], list(places), [frequencies[place] for place in places.values()])


def _labelled(node: Node, column: str, kind: Kind) -> Iterator[tuple[Int64s, pa.Array]]:
    """A block at a time, the documents that have a value and are not excluded, and their values."""
    is_excluded = excluded_documents(node) if node.exclusions else None
    first = 0
    for block in DocumentTable(node).blocks([column]):
        values = block.column(0).cast(pa.float64() if kind == "number" else pa.large_string(), safe=False)
        values = in_one_chunk(nan_as_null(values))
        # An empty cell of a CSV file is no class.
        is_value = pc.is_finite(values) if kind == "number" else pc.binary_length(values).cast(pa.bool_())
        is_wanted = as_flags(pc.and_kleene(values.is_valid(), is_value))
        if is_excluded is not None:
            is_wanted &= ~is_excluded[first : first + len(block)]
        if is_wanted.any():
            yield first + np.flatnonzero(is_wanted), values.take(as_arrow(np.flatnonzero(is_wanted)))
        first += len(block)


def _places_of(names: pa.Array, places: dict[str, int], column: str) -> Int64s:
    """New names are added to `places`."""
    encoded = names.dictionary_encode()
    known = [places.setdefault(name, len(places)) for name in encoded.dictionary[: MOST_CLASSES + 1].to_pylist()]
    if len(places) > MOST_CLASSES:
        raise TokenloomError(
            f'The column "{column}" has more than {MOST_CLASSES} different texts, which is too many for classes. '
            "Learn a column with fewer, or store it as numbers if that is what they are."
        )
    return np.array(known, np.int64).take(as_numbers(encoded.indices))


def _in_turns(numbers: Int64s, classes: Array) -> Int64s:
    """An order with one of each class, then another of each, and so on; within a class it is random."""
    shuffled = np.argsort(scramble(numbers.astype(np.uint64) + np.uint64(key_of("examples"))))
    turns = np.empty(len(numbers), np.int64)
    for _, at in groups(classes[shuffled]):
        turns[at] = np.arange(len(at))
    return shuffled[np.argsort(turns, kind="stable")]

"""What there is to learn: which documents a model learns from and is tested on, and what their labels mean.

Their number and length are bounded, so learning takes the same time and memory however large the data is.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenloom import storage
from tokenloom.arrays import Array, Bools, Int64s, distinct, groups, offsets_of, scramble
from tokenloom.arrow_buffers import as_arrow, as_flags, take_runs
from tokenloom.corpus.stream import Stream
from tokenloom.deduplication.minhash import NO_BAND, bands_of, shingles_of
from tokenloom.deduplication.signatures import has_prompts
from tokenloom.deduplication.word_hashes import IdsAsWords
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError
from tokenloom.order.permutation import key_of, permute
from tokenloom.scanning.stored_tokens import batches_of, recorded_markers
from tokenloom.scoring.linear_model import Ignored, Kind
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.decoding import check_ids
from tokenloom.tree.exclusions import excluded_documents
from tokenloom.tree.node import Node
from tokenloom.tree.table import DocumentTable, as_numbers, nan_as_null

MOST_DOCUMENTS, MOST_TOKENS = 200_000, 1 << 24

_WINDOWS = range(2048, 255, -128)  # of a long document, so many tokens are learned from
_HELD_OUT_ONE_IN = 5
_SIMILARITY_OF_COPIES = 0.7
_TEMPLATE_SHARE = 0.6  # what more than this share of a folder's conversations have is their template
_TEMPLATE_DOCUMENTS = 256  # so many of each folder are looked at
_FEWEST_FOR_A_TEMPLATE = 3

MOST_CLASSES = 256

_SAMPLE_PER_GOOD, _LEAST_SAMPLE = 2, 1000  # documents of the data. Few, since the model half remembers each


class Drawn(NamedTuple):
    """Documents of one dataset, in the order in which they are wanted."""

    stream: Stream
    numbers: Int64s
    labels: Array  # floats for numbers, and integers for classes
    yields: bool = False  # a copy of a document that has another label is left out


@dataclass(frozen=True)
class Examples:
    content: Documents  # without what is ignored
    labels: Array
    is_held_out: Bools
    ignored: Ignored
    labels_of_copies: Array  # that were left out


def examples_of(sources: Sequence[Drawn], tokenizer: Tokenizer) -> Examples:
    """No example is empty, and copies, even near ones, are never on both sides of the split."""
    sources, window = _within_bounds(sources)
    ignored = _ignored(sources, tokenizer)
    parts = [ignored.taken_from(each) for source in sources for each in _windows(source, window, tokenizer)]
    content, labels = Documents.join(parts), np.concatenate([source.labels for source in sources])
    families = _families(parts)
    del parts

    yields = np.concatenate([np.full(len(source.numbers), source.yields) for source in sources])
    is_wanted = content.is_filled() & ~(yields & np.isin(families, families[~yields]))
    wanted = np.flatnonzero(is_wanted)
    kept = np.sort(wanted[np.unique(np.stack([families, labels])[:, wanted], axis=1, return_index=True)[1]])
    labels_of_copies = labels[np.setdiff1d(np.flatnonzero(content.is_filled()), kept, assume_unique=True)]
    content, labels = content.take(kept), labels[kept]
    if len(kept):
        content = _of_like_lengths(content, labels > labels.mean() if labels.dtype.kind == "f" else labels)
    return Examples(content, labels, _held_out(families[kept], labels), ignored, labels_of_copies)


def _within_bounds(sources: Sequence[Drawn]) -> tuple[list[Drawn], int]:
    """Many short windows teach more than a few long ones, so documents are left out only at the shortest."""
    lengths, allowed = [source.stream.lengths_of(source.numbers) for source in sources], MOST_TOKENS // len(sources)
    fitting = (each for each in _WINDOWS if np.minimum(np.concatenate(lengths), each).sum() <= MOST_TOKENS)
    window = next(fitting, None)
    kept = []
    for source, its_lengths in zip(sources, lengths, strict=True):
        count = None if window else np.minimum(its_lengths, _WINDOWS[-1]).cumsum().searchsorted(allowed, "right")
        order = np.argsort(source.numbers[:count])  # as they lie in the files
        kept.append(source._replace(numbers=source.numbers[order], labels=source.labels[order]))
    return kept, window or _WINDOWS[-1]


def _windows(source: Drawn, window: int, tokenizer: Tokenizer) -> list[Documents]:
    begins, ends = source.stream.offsets(np.stack([source.numbers, source.numbers + 1]))
    wanted, windows = np.minimum(ends - begins, window), []
    for batch in batches_of(wanted):
        starts, lengths = _shortened(begins[batch], ends[batch], wanted[batch])
        runs = source.stream.take_parts(source.numbers[batch].repeat(3), starts, starts + lengths)
        check_ids(runs.tokens, tokenizer.vocab_size, tokenizer.name)
        windows.append(Documents(runs.tokens, offsets_of(wanted[batch])))
    return windows


def _shortened(begins: Int64s, ends: Int64s, wanted: Int64s) -> tuple[Int64s, Int64s]:
    """The starts and lengths of three runs for each document: its beginning, its middle and its end.

    So it begins and ends as a short document does, and its copies are shortened alike.
    """
    edge = np.minimum(wanted // 8 + 2, wanted // 2)
    middle = wanted - 2 * edge
    starts = np.stack([begins, (begins + ends - middle) // 2, ends - edge], axis=1)
    return starts.ravel(), np.stack([edge, middle, edge], axis=1).ravel()


def _of_like_lengths(content: Documents, kinds: Array) -> Documents:
    """Shortened, so that each kind has the same spread of lengths: at each rank, the lower median of all kinds.

    Otherwise a model could tell length by how large a share of a document its first and last words are.
    """
    wanted = content.lengths
    by_length = [at[np.argsort(wanted[at], kind="stable")] for _, at in groups(kinds)]
    ascending = [wanted[at] for at in by_length]
    for at in by_length:
        ranks = (np.arange(len(at)) + 0.5) / len(at)
        of_all = np.sort([each[(ranks * len(each)).astype(np.int64)] for each in ascending], axis=0)
        wanted[at] = np.minimum(wanted[at], of_all[(len(of_all) - 1) // 2])
    starts, lengths = _shortened(content.offsets[:-1], content.offsets[1:], wanted)
    runs_and_gaps = np.append(np.stack([starts, starts + lengths], axis=1), len(content.tokens))
    return Documents(take_runs(content.tokens, runs_and_gaps, 2 * np.arange(len(starts))), offsets_of(wanted))


def _ignored(sources: Sequence[Drawn], tokenizer: Tokenizer) -> Ignored:
    markers = recorded_markers(shard for source in sources for shard in source.stream.shards)
    spelled = tokenizer.token_bytes
    line_break = next((each for each in np.flatnonzero(spelled.lengths == 1).tolist() if spelled[each] == b"\n"), None)
    ignored = Ignored(sorted({*markers, *tokenizer.special_tokens.values()}), tokenizer.vocab_size, [], line_break)
    template = {each for source in sources for each in _template_of(source, ignored)}
    return dataclasses.replace(ignored, template=sorted(template))


def _template_of(source: Drawn, ignored: Ignored) -> list[int]:
    """What most conversations of a folder have outside their answers: roles, and a standing system prompt."""
    shards = source.stream.shards
    folders = [storage.parent(shard.path) if has_prompts(shard) or shard.holds_prompts else "" for shard in shards]
    names, folder_of_shard = np.unique(folders, return_inverse=True)
    template = []
    for folder, at in groups(folder_of_shard[source.stream.locate(source.numbers)[0]]):
        if not names[folder] or len(at) < _FEWEST_FOR_A_TEMPLATE:
            continue
        numbers = source.numbers[at[:: len(at) // _TEMPLATE_DOCUMENTS + 1]]
        of_each = []
        for batch in batches_of(source.stream.lengths_of(numbers)):
            documents = source.stream.take(numbers[batch], masks=True)
            triples = Documents(ignored.triples_in(documents), documents.offsets)
            # Where all tokens take loss, nothing tells a template from an answer but that it is shared.
            is_trained = Documents(documents.trained, documents.offsets)
            for index in range(len(documents)):
                of_each.append(distinct(triples[index][is_trained[index].all() | ~is_trained[index]]))
        hashes, counts = np.unique(np.concatenate(of_each), return_counts=True)
        template += hashes[counts > _TEMPLATE_SHARE * len(numbers)].tolist()
    return template


def _families(parts: list[Documents]) -> Int64s:
    """A number for each document, which it shares with its copies and theirs: those that share a band of MinHash."""
    from scipy.sparse import coo_array, csgraph

    bands = np.concatenate(
        [bands_of(shingles_of(IdsAsWords()(part)), len(part), _SIMILARITY_OF_COPIES) for part in parts]
    )
    owners = np.nonzero(bands != NO_BAND)[0]
    _, firsts, which = np.unique(bands[bands != NO_BAND], return_index=True, return_inverse=True)
    links = coo_array((np.ones(len(owners), np.bool_), (owners, owners[firsts[which]])), (len(bands), len(bands)))
    families: Int64s = csgraph.connected_components(links, directed=False)[1]
    return families


def _held_out(families: Int64s, labels: Array) -> Bools:
    """Whole families, evenly from every label."""
    names, firsts = np.unique(families, return_index=True)
    order = np.lexsort((scramble(firsts.astype(np.uint64)), labels[firsts]))
    return np.isin(families, names[order[_HELD_OUT_ONE_IN // 2 :: _HELD_OUT_ONE_IN]])


@dataclass(frozen=True)
class Task:
    """A label is a number, or else a place in `classes`. Of two classes, a probability is that of the second."""

    kind: Kind
    subject: str  # for messages
    sources: list[Drawn]
    classes: list[str]
    frequencies: list[int]  # of each class among the documents that will be scored, as far as that is known


def likeness(good: Node, other: Node, other_is_data: bool) -> Task:
    """The two count as equally likely, whatever their sizes."""

    def drawn(node: Node, count: int, label: int, yields: bool) -> Drawn:
        if not node.num_documents:
            raise TokenloomError(f'"{node.name}" has no documents to learn from.')
        count = min(count, node.num_documents, MOST_DOCUMENTS // 2)
        numbers = permute(np.arange(count), node.num_documents, key_of("examples", label))
        return Drawn(node.stream, numbers, np.full(count, label), yields)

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
        values = pa.concat_arrays(nan_as_null(values).chunks)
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

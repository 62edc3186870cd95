"""From drawn documents to the examples that a model learns from, and those that it is tested on.

Their number and length are bounded, so learning takes the same time and memory however large the data is.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Array, Bools, Int64s, distinct, groups, offsets_of, scramble
from tokenloom.arrow_buffers import take_runs
from tokenloom.deduplication.minhash import NO_BAND, bands_of, shingles_of
from tokenloom.deduplication.signatures import has_prompts
from tokenloom.deduplication.word_hashes import IdsAsWords
from tokenloom.documents import Documents
from tokenloom.scanning.stored_tokens import batches_of, recorded_markers
from tokenloom.scoring.linear_model import Ignored
from tokenloom.scoring.tasks import Drawn
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.decoding import check_ids

MOST_TOKENS = 1 << 24

_WINDOWS = range(2048, 255, -128)  # of a long document, so many tokens are learned from
_HELD_OUT_ONE_IN = 5
_SIMILARITY_OF_COPIES = 0.7
_TEMPLATE_SHARE = 0.6  # what more than this share of a folder's conversations have is their template
_TEMPLATE_DOCUMENTS = 256  # so many of each folder are looked at
_FEWEST_FOR_A_TEMPLATE = 3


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

    gives_way = np.concatenate([np.full(len(source.numbers), source.gives_way) for source in sources])
    is_wanted = content.is_filled() & ~(gives_way & np.isin(families, families[~gives_way]))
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

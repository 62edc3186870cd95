"""Two documents that are alike because they are one, or come from one record. Neither is a copy of the other."""

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Bools, Int64s, distinct, groups
from tokenloom.corpus.stream import Stream
from tokenloom.shards.description import UNKNOWN_ROW
from tokenloom.shards.origins import origins_of


def file_numbers(stream: Stream) -> Int64s:
    """For each shard, a number that it shares with those that are the very same file."""
    numbers: dict[object, int] = {}
    files = (storage.file_id(shard.tokens.file.path) for shard in stream.shards)
    return np.array([numbers.setdefault(file, len(numbers)) for file in files], np.int64)


def are_one_stored(stream: Stream, files: Int64s, documents: Int64s, others: Int64s) -> Bools:
    """A config or a selection may list one stored document twice. Subtracting the repeat would leave no copy.

    The same holds of two joined documents that have a part in common.
    """
    if stream.has_parts:
        ours, theirs = (_stored_parts(stream, files, each) for each in (documents, others))
        return np.isin(np.arange(len(documents)), [pair for pair, _, _ in ours & theirs])
    (shards, numbers), (other_shards, other_numbers) = stream.locate(documents), stream.locate(others)
    are_one: Bools = (files[shards] == files[other_shards]) & (numbers == other_numbers)
    return are_one


def _stored_parts(stream: Stream, files: Int64s, documents: Int64s) -> set[tuple[int, int, int]]:
    parts = stream.parts_of(documents)
    return set(zip(parts.owner.tolist(), files[parts.place].tolist(), parts.number.tolist(), strict=True))


def are_in_a_repeated_part(stream: Stream, files: Int64s, documents: Int64s, tokens: Int64s) -> Bools:
    """Whether two tokens lie in two listings of one stored document. A column of the arguments is such a pair.

    `tokens` count from the start of their document.
    """
    listed = distinct(documents.ravel())
    parts = stream.parts_of(listed)
    starts = stream.offsets(listed)[parts.owner] + parts.begin
    ours, theirs = starts.searchsorted(stream.offsets(documents) + tokens, "right") - 1
    is_one_file = files[parts.place[ours]] == files[parts.place[theirs]]
    are_in: Bools = (ours != theirs) & is_one_file & (parts.number[ours] == parts.number[theirs])
    return are_in


def are_of_one_record(stream: Stream, documents: Int64s, others: Int64s) -> Bools:
    """Such documents are always in one shard."""
    (places, numbers), (other_places, other_numbers) = stream.locate(documents), stream.locate(others)
    are_one: Bools = places == other_places
    together = np.flatnonzero(are_one)
    for place, at in groups(places[together]):
        pairs, origins = together[at], origins_of(stream.shards[place])
        if origins is None:
            are_one[pairs] = False
            continue
        _, inputs, rows = origins.take(numbers[pairs])
        _, other_inputs, other_rows = origins.take(other_numbers[pairs])
        are_one[pairs] = (inputs == other_inputs) & (rows == other_rows) & (rows != UNKNOWN_ROW)
    return are_one

"""The answers that KTO's data marks as bad. Any training but KTO would learn them like the good ones."""

import functools
from collections.abc import Iterable, Iterator

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Bools, Int64s, groups
from tokenloom.corpus.stream import Mix, Stream
from tokenloom.hazards import Allowed, Hazard
from tokenloom.shards import folder
from tokenloom.shards.base import Shard
from tokenloom.shards.columns import FALSE_VERDICTS, VERDICTS, column_schema, has_columns, read_columns

_HAZARD = "bad-answers"
_SPELLINGS = {*FALSE_VERDICTS, "true", "1", "1.0"}
_BLOCK_DOCUMENTS = 1 << 20


def check_no_bad_answers(name: str, stream: Stream, blocks: Iterable[Int64s], allowed: Allowed) -> None:
    """`blocks` are the documents that will be trained on. They are not asked for unless a shard has bad answers."""
    column, bad = ("", {}) if _HAZARD in allowed else _bad_answers(stream)
    count = 0
    for documents in blocks if bad else ():
        places, numbers = stream.locate(documents)
        count += sum(int(bad[place][numbers[at]].sum()) for place, at in groups(places) if place in bad)
    if count:
        schema = column_schema(stream.shards[max(bad)])
        is_boolean = any(each.name.lower() == column and str(each.type) == "bool" for each in schema)
        cause = (
            f'"{name}" has {count:,} answers whose {column} is false, which in KTO data marks a bad one, and they '
            f'would be trained on like the good ones. Use to_dataset("kto"), or first keep the good ones: '
            f"tokenloom select --where {column}{'' if is_boolean else '::boolean'}."
        )
        allowed.check([Hazard(_HAZARD, cause)])


def check_run_draws_no_bad_answers(mix: Mix, allowed: Allowed) -> None:
    """An exclusion counts if it holds by the time that the source is first drawn on."""
    for number, source in enumerate(mix.sources):
        if starts := [start for start, weights in mix.stages if weights[number]]:
            shut_out = [excluded for start, excluded in mix.exclusions if start <= starts[0]]
            check_no_bad_answers(source.name, source.stream, _included(source.stream, shut_out), allowed)


def _included(stream: Stream, shut_out: list[Stream]) -> Iterator[Int64s]:
    tests = list(map(stream.matches, shut_out))
    for first in range(0, stream.num_documents, _BLOCK_DOCUMENTS):
        documents = np.arange(first, min(first + _BLOCK_DOCUMENTS, stream.num_documents))
        for is_shut_out in tests:
            documents = documents[~is_shut_out(documents)]
        yield documents


def _bad_answers(stream: Stream) -> tuple[str, dict[int, Bools]]:
    """The column that says so, and by the place of each shard that has any, which of its documents they are."""
    by_folder: dict[str, list[int]] = {}
    for place, shard in enumerate(stream.shards):
        if shard.has_loss_mask and has_columns(shard) and not (shard.holds_pairs or shard.holds_prompts):
            by_folder.setdefault(storage.parent(shard.path), []).append(place)
    found: dict[int, Bools] = {}
    named = ""
    for path, places in by_folder.items():
        for column in _verdict_columns(path):
            shards = [stream.shards[place] for place in places]
            flags = storage.overlapped(functools.partial(_false_in, column), shards, stream.is_remote)
            if any(each is None for each in flags):  # a label with other values too is a class, such as a topic
                continue
            for place, each in zip(places, flags, strict=True):
                if each is not None and each.any():
                    found[place], named = each | found.get(place, False), column
    return named, found


def _verdict_columns(path: str) -> list[str]:
    """Those that the folder may have. Its manifest tells, which spares all other data the loading of Arrow."""
    manifest = folder.read_manifest(path)
    kept = [column.lower() for column, *_ in manifest["settings"].get("keep", ())] if manifest else VERDICTS
    return [name for name in VERDICTS if name in kept]


def _false_in(column: str, shard: Shard) -> Bools | None:
    """For each document, whether the column is false. None if it holds anything but true and false."""
    import pyarrow as pa
    import pyarrow.compute as pc

    from tokenloom.arrow_buffers import as_flags, strings_of

    table = read_columns(shard, [column])
    if not table.num_columns:
        return np.zeros(shard.num_documents, np.bool_)
    try:
        words = pc.utf8_lower(pa.concat_arrays(table.column(0).chunks).cast(pa.large_string()))
    except pa.ArrowException:  # lists, objects and bytes
        return None
    if not _SPELLINGS.issuperset(words.unique().drop_null().to_pylist()):
        return None
    return as_flags(pc.is_in(words, strings_of([word.encode() for word in FALSE_VERDICTS])))

"""Settings and data that cannot give what the user means, refused with their remedy."""

import functools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Bools, Int64s, groups, numbers_in_blocks
from tokenloom.corpus.document_set import overlap_test
from tokenloom.corpus.mix import Mix, Source
from tokenloom.corpus.stream import Stream
from tokenloom.errors import TokenloomError, check_choice, check_integer
from tokenloom.hazards import Allowed, Hazard
from tokenloom.sampling.packed import Packed, documents_in, widths_of
from tokenloom.sampling.packed_in_groups import PackedInGroups
from tokenloom.shards import folder
from tokenloom.shards.base import Shard
from tokenloom.shards.columns import FALSE_VERDICTS, TRUE_VERDICTS, VERDICTS, has_columns, read_columns
from tokenloom.spelling import option

PACKINGS = ("concat", "best_fit", "in_order")
OVERLONG = ("split", "truncate", "drop")
DOCUMENT_SHUFFLES = ("documents", "equal_lengths")
MAX_TOKENS_AT_ONCE = 1 << 31  # `cu_seqlens` is int32

_BLOCK_DOCUMENTS = 1 << 16
_SPLIT = option("overlong", "split")

_BAD_ANSWERS = "bad-answers"
_VERDICT_SPELLINGS = {*FALSE_VERDICTS, *TRUE_VERDICTS}


def checked_length(name: str, value: object) -> int:
    length = check_integer(name, value, 1)
    if length >= MAX_TOKENS_AT_ONCE:
        raise TokenloomError(f"{option(name)} is {length:,}; the limit is 2^31.")
    return length


def checked_max_seq_len(value: object, seq_len: int) -> int:
    longest = checked_length("max_seq_len", value)
    if longest % seq_len:
        raise TokenloomError(
            f"`seq_len` {seq_len:,} does not divide `max_seq_len` {longest:,}. "
            "Set `max_seq_len` to a multiple of every `seq_len` that the run will have."
        )
    return longest


def checked_multiple(value: object, seq_len: int) -> int:
    multiple = checked_length("pad_documents_to", value)
    if seq_len % multiple:
        raise TokenloomError(f"`seq_len` {seq_len:,} must be a multiple of `pad_documents_to` {multiple:,}.")
    return multiple


def checked_shuffle(shuffle: bool | str, packing: str | None) -> bool | str:
    if not isinstance(shuffle, str):
        return bool(shuffle)
    if shuffle not in DOCUMENT_SHUFFLES:
        raise TokenloomError(f'`shuffle` must be True, False, "documents" or "equal_lengths"; got {shuffle!r}.')
    if packing == "in_order":
        raise TokenloomError(
            f'`packing="in_order"` keeps the order of documents, which `shuffle="{shuffle}"` would change. '
            "Pass `shuffle=True` to shuffle the rows, or `shuffle=False`."
        )
    return shuffle


def packing_of(source: Source, packing: str | None) -> str:
    """With none given, a source is packed whole if a cut could part an answer from its prompt."""
    if packing is not None:
        check_choice("packing", packing, PACKINGS)
        return packing
    return "best_fit" if holds_answers(source.stream) else "concat"


def holds_answers(stream: Stream) -> bool:
    """Whether any of its documents has a loss mask, or is a preference pair."""
    return any(map(len, _blocks_of(stream, _has_answers)))


def check_has_targets(source: Source) -> None:
    if any(map(len, _blocks_of(source.stream, lambda shard: shard.holds_prompts))):
        raise TokenloomError(
            f'"{source.name}" holds prompts without answers, so its samples would have no target. '
            'For reinforcement learning use dataset.to_dataset("prompts"); in a blend, give it weight 0.'
        )


def check_whole_documents(sources: list[Source], packings: list[str], overlong: str | None, multiple: int) -> None:
    """Refuse settings for whole documents where they would do nothing."""
    remedy = 'applies to whole documents. Pass `packing="best_fit"` too.'
    if overlong is not None:
        check_choice("overlong", overlong, OVERLONG)
        if overlong != "split" and set(packings) == {"concat"}:
            raise TokenloomError(f'`overlong="{overlong}"` {remedy}')
    for source, packing in zip(sources, packings, strict=True):
        if packing == "concat" and source.overlong not in (None, "split"):
            raise TokenloomError(f'`overlong="{source.overlong}"` of "{source.name}" {remedy}')
        if packing == "concat" and multiple > 1:
            raise TokenloomError(f'"{source.name}" is concatenated, and `pad_documents_to` {remedy}')


def check_pairs_stay_whole(
    source: Source, packing: str, overlong: str | None, seq_len: int, window: int, multiple: int
) -> None:
    """Half of a preference pair teaches nothing, so whatever would cut one is an error."""
    count, long, longest = _count_long(source.stream, lambda shard: shard.holds_pairs, seq_len, multiple)
    if not count:
        return
    holds = f'"{source.name}" holds preference pairs'
    if packing == "concat":
        raise TokenloomError(f'{holds}, which `packing="concat"` would cut apart. Pass `packing="best_fit"`.')
    if window != seq_len:
        raise TokenloomError(
            f"{holds}, which a `seq_len` below `max_seq_len` would cut apart. Leave `max_seq_len` out."
        )
    if overlong != "drop" and long:
        raise TokenloomError(
            f"{holds}, which are never cut, and {long:,} of {count:,} are longer than `seq_len` {seq_len:,}. "
            f"Raise `seq_len` to {longest:,}, or {_choosing(source, 'drop')} to leave them out."
        )


def check_masked_documents_fit(
    source: Source, length_name: str, length: int, multiple: int, packing: str | None
) -> None:
    """Refuse masked documents that are longer than a row, in a packed source for which no `overlong` was chosen."""
    count, long, longest = _count_long(source.stream, lambda shard: shard.has_loss_mask, length, multiple)
    if long:
        raise TokenloomError(
            f'"{source.name}" has loss masks, and {long:,} of {count:,} such documents are longer than `{length_name}` '
            f"{length:,}. Split, their answers would be trained on without their prompts. Raise `{length_name}` to "
            f'{longest:,}, or pass `overlong="drop"` to leave them out, `overlong="truncate"` to keep their starts, or '
            f'`overlong="split"` to split them all the same.{_resuming(packing, _SPLIT)}'
        )


def check_parts_cut_no_masks(
    source: Source,
    packed: Packed | PackedInGroups,
    seq_len: int,
    window: int,
    packing: str | None,
    overlong: str | None,
) -> None:
    """Refuse a `seq_len` below `max_seq_len` that cuts masked documents, unless `overlong` is "split"."""
    has_mask = [shard.has_loss_mask for shard in source.stream.shards]
    blocks = packed.cut_by(seq_len) if any(has_mask) else ()
    if cut := sum(len(documents_in(source.stream, has_mask, documents)) for documents in blocks):
        resuming = _resuming(packing, _SPLIT if overlong is None else option("seq_len", window))
        raise TokenloomError(
            f'"{source.name}" has loss masks, and a `seq_len` of {seq_len:,} below `max_seq_len` {window:,} cuts '
            f"{cut:,} such documents, whose answers would be trained on without their prompts. Raise `seq_len` to "
            f"{window:,}, leave `max_seq_len` out of a new run, or {_choosing(source, 'split')} to cut them all the "
            f"same.{resuming}"
        )


def check_documents_can_trade(packs: list[Packed | PackedInGroups], sources: list[Source], packing: str | None) -> None:
    """By best fit, a document can trade places only with one of its own length."""
    stuck = sum(packed.num_without_a_partner for packed in packs)
    total = sum(source.stream.num_documents for source in sources)
    if 2 * stuck > total:
        raise TokenloomError(
            f'`shuffle="documents"` cannot mix these documents: packed by best fit, only those of equal length trade '
            f"places, and {stuck:,} of {total:,} have a length that no other has. Pass `shuffle=True` for the same "
            'rows in a fresh order, or `shuffle="equal_lengths"` to trade those that can.'
            + _resuming(packing, '`shuffle="equal_lengths"`')
        )


def too_short(source: Source, packing: str, length_name: str, length: int) -> TokenloomError:
    """The error for a source that has no row to give."""
    tokens = source.stream.num_tokens
    if not source.stream.num_documents:
        return TokenloomError(f'"{source.name}" has no documents to sample. Add data, or give it weight 0 in a blend.')
    if packing == "concat":
        fault = f"has {tokens:,} tokens, and one sample of `{length_name}` {length:,} needs {length + 1:,}"
    else:
        fault = f"has {tokens:,} tokens, and no document that fits `{length_name}` {length:,}"
    return TokenloomError(f'"{source.name}" {fault}. Change `{length_name}`, add data, or give it weight 0.')


def _choosing(source: Source, overlong: str) -> str:
    """How to choose this `overlong`: in the config if the source has its own, which wins over the argument."""
    return f"set overlong: {overlong} on it in the config" if source.overlong else f'pass `overlong="{overlong}"`'


def _resuming(packing: str | None, if_packed: str) -> str:
    """Advice for a run that 0.2 began, which concatenated unless a `packing` was given. It ends an error message."""
    argument = '`packing="concat"`' if packing is None else if_packed
    return f" A run that version 0.2 began with these arguments goes on with {argument}."


def _has_answers(shard: Shard) -> bool:
    return shard.has_loss_mask or shard.holds_pairs


def _blocks_of(stream: Stream, is_wanted: Callable[[Shard], bool]) -> Iterator[Int64s]:
    """The documents that lie in wanted shards. A selection has all of its parent's shards, but may not use them."""
    wanted = list(map(is_wanted, stream.shards))
    for documents in numbers_in_blocks(stream.num_documents if any(wanted) else 0, _BLOCK_DOCUMENTS):
        yield documents[documents_in(stream, wanted, documents)]


def _count_long(stream: Stream, is_wanted: Callable[[Shard], bool], length: int, multiple: int) -> tuple[int, int, int]:
    """Of the documents in wanted shards: how many there are, how many need more than `length`, and the most."""
    count = long = longest = 0
    for documents in _blocks_of(stream, is_wanted):
        widths = widths_of(stream, documents, multiple)
        count, long = count + len(widths), long + int(np.count_nonzero(widths > length))
        longest = int(widths.max(initial=longest))
    return count, long, longest


def check_no_bad_answers(name: str, stream: Stream, blocks: Iterable[Int64s], allowed: Allowed) -> None:
    """KTO's data marks some answers as bad. Any training but KTO would learn them like the good ones.

    `blocks` are the documents that will be trained on. They are not asked for unless a shard has bad answers.
    """
    column, bad = ("", {}) if _BAD_ANSWERS in allowed else _bad_answers(stream)
    count = 0
    for documents in blocks if bad else ():
        *_, places, numbers = stream.parts_of(documents)
        count += sum(int(bad[place][numbers[at]].sum()) for place, at in groups(places) if place in bad)
    if count:
        cause = (
            f'"{name}" has {count:,} answers whose {column} is false, which in KTO data marks a bad one, and they '
            f'would be trained on like the good ones. Use to_dataset("kto"), or first keep the good ones: '
            f'tokenloom select --where "{column}::boolean is not false".'  # data without labels stays
        )
        allowed.check([Hazard(_BAD_ANSWERS, cause)])


def check_run_draws_no_bad_answers(mix: Mix, allowed: Allowed) -> None:
    """`check_no_bad_answers` for each source, less what is excluded by the time that it is first drawn on."""
    for number, source in enumerate(mix.sources):
        if starts := [start for start, weights in mix.stages if weights[number]]:
            shut_out = [excluded for start, excluded in mix.exclusions if start <= starts[0]]
            check_no_bad_answers(source.name, source.stream, _included(source.stream, shut_out), allowed)


def _included(stream: Stream, shut_out: list[Stream]) -> Iterator[Int64s]:
    tests = [overlap_test(stream, each) for each in shut_out]
    for documents in numbers_in_blocks(stream.num_documents, _BLOCK_DOCUMENTS):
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
    """The folder's columns that may mark bad answers. Its manifest tells, so other data need not load Arrow."""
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
    if not _VERDICT_SPELLINGS.issuperset(words.unique().drop_null().to_pylist()):
        return None
    return as_flags(pc.is_in(words, strings_of([word.encode() for word in FALSE_VERDICTS])))

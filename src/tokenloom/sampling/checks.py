"""Settings that cannot give what the user means, refused or warned of with their remedy."""

import numpy as np

from tokenloom.arrays import Int64s
from tokenloom.errors import TokenloomError, check_choice, check_integer, warn
from tokenloom.sampling.stream import Source, Stream

PACKINGS = ("concat", "best_fit")
OVERLONG = ("split", "truncate", "drop")
MAX_TOKENS_AT_ONCE = 1 << 31  # `cu_seqlens` is int32

_BLOCK_DOCUMENTS = 1 << 16


def checked_length(name: str, value: object) -> int:
    length = check_integer(name, value, 1)
    if length >= MAX_TOKENS_AT_ONCE:
        raise TokenloomError(f"{name} is {length:,}; the limit is 2^31.")
    return length


def checked_max_seq_len(value: object, seq_len: int) -> int:
    longest = checked_length("max_seq_len", value)
    if longest % seq_len:
        raise TokenloomError(
            f"seq_len {seq_len:,} does not divide max_seq_len {longest:,}. "
            "Set max_seq_len to a multiple of every seq_len that the run will have."
        )
    return longest


def checked_shuffle(shuffle: bool | str) -> bool | str:
    if isinstance(shuffle, str) and shuffle != "documents":
        raise TokenloomError(f'shuffle must be True, False or "documents"; got {shuffle!r}.')
    return shuffle if isinstance(shuffle, str) else bool(shuffle)


def check_packing(packing: str, overlong: str, sources: list[Source]) -> None:
    check_choice("packing", packing, PACKINGS)
    choices = [("", overlong), *((f' of "{each.name}"', each.overlong) for each in sources if each.overlong)]
    for whose, choice in choices:
        check_choice("overlong", choice, OVERLONG)
        if choice != "split" and packing == "concat":
            raise TokenloomError(f'overlong="{choice}"{whose} applies to whole documents. Pass packing="best_fit" too.')


def check_pairs_stay_whole(source: Source, packing: str, overlong: str, seq_len: int, window: int) -> None:
    """Half of a preference pair teaches nothing, so whatever would cut one is an error."""
    lengths = _pair_lengths(source.stream)
    if not len(lengths):
        return
    holds = f'"{source.name}" holds preference pairs'
    if packing == "concat":
        raise TokenloomError(f'{holds}, which packing="concat" would cut apart. Pass packing="best_fit".')
    if window != seq_len:
        raise TokenloomError(f"{holds}, which a seq_len below max_seq_len would cut apart. Leave max_seq_len out.")
    if overlong != "drop" and (long := int(np.count_nonzero(lengths > seq_len))):
        dropping = "set overlong: drop on it in the config" if source.overlong else 'pass overlong="drop"'
        raise TokenloomError(
            f"{holds}, which are never cut, and {long:,} of {len(lengths):,} are longer than seq_len {seq_len:,}. "
            f"Raise seq_len to {int(lengths.max()):,}, or {dropping} to leave them out."
        )


def _pair_lengths(stream: Stream) -> Int64s:
    holds_pairs = np.array([shard.holds_pairs for shard in stream.shards], np.bool_)
    lengths = [np.zeros(0, np.int64)]
    for first in range(0, stream.num_documents if holds_pairs.any() else 0, _BLOCK_DOCUMENTS):
        documents = np.arange(first, min(first + _BLOCK_DOCUMENTS, stream.num_documents))
        lengths.append(stream.lengths_of(documents[holds_pairs[stream.locate(documents)[0]]]))
    return np.concatenate(lengths)


def warn_of_cut_masks(sources: list[Source], packing: str, seq_len: int, window: int) -> None:
    masked = (each.name for each in sources if any(shard.has_loss_mask for shard in each.stream.shards))
    if (packing == "concat" or window != seq_len) and (name := next(masked, None)) is not None:
        cause = 'packing="concat"' if packing == "concat" else "a seq_len below max_seq_len"
        remedy = 'Pass packing="best_fit"' if packing == "concat" else "Leave max_seq_len out"
        warn(
            f'"{name}" has loss masks, and {cause} cuts its documents wherever a row ends, so some answers are '
            f"trained on without their prompts. {remedy} to keep documents whole."
        )


def too_short(source: Source, packing: str, length_name: str, length: int) -> TokenloomError:
    """The error for a source that has no row to give."""
    tokens = source.stream.num_tokens
    if not source.stream.num_documents:
        return TokenloomError(f'"{source.name}" has no documents to sample. Add data, or give it weight 0 in a blend.')
    if packing == "concat":
        fault = f"has {tokens:,} tokens, and one sample of {length_name} {length:,} needs {length + 1:,}"
    else:
        fault = f"has {tokens:,} tokens, and no document that fits {length_name} {length:,}"
    return TokenloomError(f'"{source.name}" {fault}. Change {length_name}, add data, or give it weight 0.')

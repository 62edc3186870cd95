"""Megatron's `--data-path`: a weight and a prefix for each shard."""

from collections.abc import Iterator, Sequence
from fractions import Fraction

from tokenloom.corpus.stream import Stream
from tokenloom.errors import TokenloomError, and_more, warn
from tokenloom.shards.base import Shard

_TOO_MANY_DATASETS = 32_767  # Megatron numbers the datasets of a blend in 16 bits

NEEDS_CONVERTING = "Megatron cannot read all of these shards whole. Run `tokenloom convert` on them first."


def data_path_of(weighted: Sequence[tuple[Fraction | float, Stream]]) -> list[str]:
    """The list for a blend of streams. Each one's weight is spread over its shards by their tokens."""
    shares = [
        (float(weight) * shard.num_tokens / stream.num_tokens, shard)
        for weight, stream in weighted
        if weight
        for shard in _whole_shards(stream)
    ]
    shards = [shard for _, shard in shares]
    if any(shard.has_loss_mask for shard in shards):
        raise TokenloomError(" ".join(cautions_of(shards)))
    for caution in cautions_of(shards):
        warn(caution)
    return [word for share, shard in shares for word in entry_of(share, shard.path)]


def entry_of(share: float, prefix: str) -> tuple[str, str]:
    return f"{share:.9g}", prefix


def cautions_of(shards: Sequence[Shard]) -> list[str]:
    """What Megatron would do otherwise than tokenloom, if it were given these shards."""
    cautions = []
    if masked := [shard.path for shard in shards if shard.has_loss_mask]:
        cautions.append(
            f"Megatron would ignore the loss mask of {masked[0]}{and_more(1, len(masked))}, and train on every token. "
            "Give it a tokenloom.integrations.megatron.MegatronDataset, or leave the masked data out."
        )
    if len(shards) >= _TOO_MANY_DATASETS:
        cautions.append(
            f"Megatron refuses a blend of {_TOO_MANY_DATASETS:,} datasets or more, and this has {len(shards):,}. "
            "Make fewer with `tokenloom convert --shard-size 4GB`, or a larger size."
        )
    return cautions


def _whole_shards(stream: Stream) -> Iterator[Shard]:
    if stream.is_edited:
        raise TokenloomError(NEEDS_CONVERTING)
    for stretch in stream.stretches():
        shard = stretch.shard
        if not shard.suits_megatron or stretch.end_document - stretch.first_document != shard.num_documents:
            raise TokenloomError(NEEDS_CONVERTING)
        if shard.num_tokens:
            yield shard

"""Settings that say what is written, and where the work runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tokenloom.settings.declare import setting
from tokenloom.shards.formats import WRITTEN_FORMATS


@dataclass(frozen=True, kw_only=True)
class OutputSettings:
    """What is written."""

    splits: str | Mapping[str, float] | None = setting(
        None, help="Such as train=0.99,validation=0.01.", metavar="SHARES"
    )
    split_by: str | None = setting(
        None, help="Assign --splits by this field, so that equal values stay together.", metavar="FIELD"
    )
    keep: str | Sequence[str] | None = setting(
        None,
        help="Store these fields as columns, such as url,score,lang=meta.language.",
        metavar="FIELDS",
        flag_type=list[str] | None,
    )
    seed: int = setting(0, help="Of the hash that assigns --splits.", metavar="N")
    on_error: str = setting("fail", help="What a bad record does.", metavar="fail|skip")
    shard_size: int | str = setting("256MB", help="Bytes of input per shard.", metavar="SIZE")
    format: str = setting("megatron", help="The shards' format.", metavar="|".join(WRITTEN_FORMATS))
    overwrite: bool = setting(False, help="Replace what an earlier run wrote in the folder.")


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """Where the work runs. None of this changes a byte of the result."""

    workers: int | None = setting(None, help="[default: one per core]", metavar="N", flag_type=int | None)
    engine: str = setting("local", help="Where the work runs.", metavar="local|ray")
    ray_address: str | None = setting(None, help="The Ray cluster to join.", metavar="ADDRESS")
    part: str | None = setting(None, help="Run one share; auto asks Slurm or torchrun.", metavar="I/N|auto")
    progress: bool = setting(False, help="Show a progress bar on a terminal.", python_only=True)

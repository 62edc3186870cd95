"""Settings that say what is written, and where the work runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tokenloom.settings.declare import setting
from tokenloom.shards.formats import WRITTEN_FORMATS


@dataclass(frozen=True, kw_only=True)
class OutputSettings:
    """What is written."""

    splits: str | Mapping[str, float] | None = setting(
        None, help="Divide the documents by a hash of their text: train=0.99,validation=0.01.", metavar="SHARES"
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
    seed: int = setting(0, help="The seed of the hash that assigns --splits.", metavar="N")
    on_error: str = setting(
        "fail", help="Whether a bad record ends the run, or is left out and listed.", metavar="fail|skip"
    )
    shard_size: int | str = setting("256MB", help="Bytes of input per shard.", metavar="SIZE")
    format: str = setting("megatron", help="The shards' format.", metavar="|".join(WRITTEN_FORMATS))
    overwrite: bool = setting(False, help="Replace what an earlier run wrote in the folder.")


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """Where the work runs, which changes no byte of the result."""

    workers: int | None = setting(
        None, help="How many cores to use.  [default: all]", metavar="N", flag_type=int | None
    )
    engine: str = setting("local", help="This machine's cores, or a Ray cluster.", metavar="local|ray")
    ray_address: str | None = setting(None, help="The Ray cluster to join.", metavar="ADDRESS")
    part: str | None = setting(
        None, help="Run only the I-th of N shares; auto asks Slurm or torchrun.", metavar="I/N|auto"
    )
    progress: bool = setting(False, help="Show a progress bar on a terminal.", python_only=True)

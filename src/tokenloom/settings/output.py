"""Settings that say what is written, and where the work runs."""

from collections.abc import Mapping, Sequence

from tokenloom.settings.declare import about, declared, setting
from tokenloom.shards.formats import WRITTEN_FORMATS

OUT_FOLDER = about("The folder to write: a path or a URL.", "DIR")


@declared
class OutputSettings:
    """What is written."""

    splits: str | Mapping[str, float] | None = setting(
        None, "Divide the documents by a hash of their text: train=0.99,validation=0.01.", "SHARES"
    )
    split_by: str | None = setting(None, "Assign `splits` by this field, so that equal values stay together.", "FIELD")
    keep: str | Sequence[str] | None = setting(
        None, "Store these fields as columns, such as url,score,lang=meta.language.", "FIELDS", repeatable=True
    )
    seed: int = setting(0, "The seed of the hash that assigns `splits`.", "N")
    on_error: str = setting(
        "fail", "Whether a bad record ends the run, or is left out and listed.", choices=("fail", "skip")
    )
    shard_size: int | str = setting("256MB", "Bytes of input per shard.", "SIZE")
    format: str = setting("megatron", "The shards' format.", choices=tuple(WRITTEN_FORMATS))
    overwrite: bool = setting(False, "Replace what an earlier run wrote in the folder.")


@declared
class RunSettings:
    """Where the work runs, which changes no byte of the result."""

    workers: int | None = setting(None, "How many cores to use.  [default: all that there is memory for]", "N")
    engine: str = setting("local", "This machine's cores, or a Ray cluster.", choices=("local", "ray"))
    ray_address: str | None = setting(None, "The Ray cluster to join.", "ADDRESS")
    part: str | None = setting(None, "Run only the I-th of N shares; auto asks Slurm or torchrun.", "I/N|auto")
    progress: bool = setting(False, "Show a progress bar on a terminal.", has_flag=False)

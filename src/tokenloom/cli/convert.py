"""`tokenloom convert`."""

import tokenloom as tl
from tokenloom.cli import options
from tokenloom.cli.prepare import print_summary
from tokenloom.settings import Settings


def convert(
    path: options.DatasetPath,
    out: options.OutFolder,
    format: options.Format = Settings.format,
    split: options.Split = None,
    dtype: options.Dtype = None,
    shard_size: options.ShardSize = str(Settings.shard_size),
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Write any dataset again in Megatron's or Fast-LLM's format."""
    print_summary(tl.convert(**options.passed_on(locals(), "json"), progress=True), json)

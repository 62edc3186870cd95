"""`tokenloom convert`."""

from typing import Annotated

import tokenloom as tl
from tokenloom.cli import options, run_options
from tokenloom.cli.declare import Option
from tokenloom.cli.prepare import print_summary
from tokenloom.settings import Settings


def convert(
    path: options.DatasetPath,
    out: options.OutFolder,
    format: Annotated[str, Option(help="Of the files.", metavar="megatron|fast-llm|llm.c|parquet")] = Settings.format,
    split: options.Split = None,
    dtype: options.Dtype = None,
    shard_size: options.ShardSize = str(Settings.shard_size),
    overwrite: options.Overwrite = False,
    tokens: Annotated[
        str | None, Option(help="Write the samples that a run of this length draws, such as 10B.", metavar="COUNT")
    ] = None,
    seq_len: Annotated[int | None, Option(help="Input tokens per sample, with --tokens.", metavar="N")] = None,
    seed: run_options.Seed = 0,
    shuffle: run_options.Shuffle = True,
    shuffle_documents: run_options.ShuffleDocuments = False,
    packing: run_options.Packing = None,
    overlong: options.Overlong = None,
    max_seq_len: run_options.MaxSeqLen = None,
    json: options.Json = False,
) -> None:
    """Write any dataset again in another format, or a run's samples in training order."""
    arguments = options.passed_on(locals(), "json", "shuffle_documents")
    arguments["shuffle"] = run_options.shuffle_of(shuffle, shuffle_documents)
    print_summary(tl.convert(**arguments, progress=True), json)

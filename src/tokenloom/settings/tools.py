"""The settings of the commands that describe, check, gather and convert tokens."""

from collections.abc import Sequence
from dataclasses import field

from tokenloom.settings.datasets import DATASET, DECODER, Loadable, OpenSettings, Sampling, TokenCount, TrainingSettings
from tokenloom.settings.declare import about, declared, like, setting
from tokenloom.settings.output import OUT_FOLDER, OutputSettings, RunSettings
from tokenloom.settings.tokens import TokenizerLike
from tokenloom.storage import PathLike


@declared
class InfoSettings(OpenSettings):
    """Of `info`."""

    path: Loadable = field(kw_only=False, metadata=DATASET)
    by: str | Sequence[str] | None = setting(
        None,
        "Count the documents and tokens of each value of this column, or of each range of its numbers.",
        "COLUMN,...",
        in_python='They are listed under "by". With several columns, as in "lang,score", each row has the value or '
        'range of each column under "of".',
        if_repeated="Join columns with commas.",
    )
    plot: PathLike | None = setting(
        None, "An image file in which to draw the tokens by the columns of `by`, or else by length.", "FILE.png"
    )


@declared
class ReportSettings(OpenSettings):
    """Of `report`."""

    data: Loadable = field(kw_only=False, metadata=DATASET)
    out: PathLike = field(kw_only=False, metadata=about("The web page to write.", "FILE.html"))
    columns: str | Sequence[str] | None = setting(
        None,
        "The columns to show.  [default: all that are stored, and source_name]",
        "COLUMN,...",
        if_repeated="Join columns with commas.",
    )
    examples: int = setting(
        3, "How many documents to quote at low, middle and high values of each column of numbers.", "N"
    )
    tokenizer: TokenizerLike | None = field(default=None, metadata=DECODER)


@declared
class VerifySettings:
    """Of `verify`."""

    path: Loadable = field(kw_only=False, metadata=DATASET)
    dtype: str | None = like(OpenSettings, "dtype")


@declared
class ShowSettings(TrainingSettings, OpenSettings):
    """Of `show`."""

    path: Loadable = field(kw_only=False, metadata=DATASET)
    document: int | None = setting(
        None, "Show this document, counted from 0, in place of a step. Its columns include a selection's evidence.", "N"
    )
    step: int = setting(0, "The step to show, counted from 0.", "N")
    mark_tokens: bool = setting(
        False, "Show where each token ends.", in_python='Each stretch gets its "ids", and as "tokens" the text of each.'
    )
    tokenizer: TokenizerLike | None = field(default=None, metadata=DECODER)
    seq_len: int | None = like(TrainingSettings, "seq_len", flag_default=2048)


@declared
class PlanSettings(Sampling, OpenSettings):
    """Of `plan`."""

    path: Loadable = field(kw_only=False, metadata=DATASET)
    tokens: TokenCount | None = setting(None, "The length of the run, such as 1.4T.  [default: one pass]", "COUNT")
    seq_len: int = setting(2048, "The input tokens of a sample.", "N")
    plot: PathLike | None = setting(None, "An image file in which to draw shares and epochs over the run.", "FILE.png")
    data_path: bool = setting(
        False, "Give only the blend as Megatron's --data-path list.", in_python='Its words are under "data_path".'
    )


@declared
class ConvertSettings(Sampling, OpenSettings):
    """Of `convert`."""

    path: Loadable = field(kw_only=False, metadata=DATASET)
    out: PathLike = field(kw_only=False, metadata=OUT_FOLDER)
    format: str = setting(
        OutputSettings.format,
        '"megatron" or "fast-llm" for a prepared folder; "llm.c", "parquet" or "jsonl" (the text) for plain files.',
        choices=("megatron", "fast-llm", "llm.c", "parquet", "jsonl"),
    )
    shard_size: int | str = like(OutputSettings, "shard_size", help="Bytes of tokens per file.")
    overwrite: bool = like(OutputSettings, "overwrite")
    progress: bool = like(RunSettings, "progress")
    tokens: TokenCount | None = setting(
        None,
        "Write the samples that a run of this length draws, such as 10B, in training order, each as one document.",
        "COUNT",
    )
    seq_len: int | None = setting(None, "The input tokens of each of those samples, which has one token more.", "N")
    allow: str | Sequence[str] | None = like(
        Sampling,
        "allow",
        help='Go on despite a hazard: "ignored-weights" writes each document of a weighted blend once, '
        '"ignored-masks" writes the text of conversations as jsonl, and '
        '"bad-answers" draws answers whose label is false.',
    )


@declared
class DiscoverSettings:
    """Of `discover`."""

    path: PathLike = field(kw_only=False, metadata=about("The top of the tree.", "DIR"))
    out: PathLike | None = field(
        default=None, kw_only=False, metadata=about("The config to write. Without it, nothing is written.", "FILE")
    )
    split: str = setting("train", 'Whose shards to take; "all" takes every one.', "NAME")
    ignore: Sequence[str] = setting(
        (), "Leave out what this glob matches, by its name or its path from the top.", "GLOB", repeatable=True
    )
    dtype: str | None = like(OpenSettings, "dtype")
    on_error: str = like(
        OutputSettings, "on_error", help="Whether what is unreadable or unfinished ends the search, or is left out."
    )
    temperature: float = setting(1.0, "Weigh the top-level folders by their tokens to the power of 1 over this.", "T")
    max_epochs: float | None = setting(None, "Cap each top-level folder at so many epochs in a run of `tokens`.", "N")
    tokens: TokenCount | None = setting(None, "The length of the run, such as 1.4T.", "COUNT")

"""The settings of the commands whose result is a selection."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenloom.errors import TokenloomError
from tokenloom.settings.datasets import (
    DATASET,
    DECODER,
    SHUFFLE_DOCUMENTS,
    Loadable,
    LoadedDataset,
    OpenSettings,
    StateLike,
    TokenCount,
    TrainingSettings,
)
from tokenloom.settings.declare import Switch, about, declared, like, setting
from tokenloom.settings.inputs import FileSettings, ReadSettings
from tokenloom.settings.output import RunSettings
from tokenloom.settings.tokens import TokenizerLike, TokenSettings
from tokenloom.storage import PathLike, Paths


@declared
class ScanSettings(OpenSettings, RunSettings):
    """What is searched, and where the result goes."""

    data: Loadable = field(kw_only=False, metadata=DATASET)
    out: PathLike | None = setting(
        None, "Store what is found as a selection here. The search then resumes if killed.", "DIR"
    )
    overwrite: bool = setting(False, "Replace a selection that is in `out`.")
    tokenizer: TokenizerLike | None = field(default=None, metadata=DECODER)
    reuse: PathLike | None = setting(
        None,
        "An earlier result of this command. Documents that it scanned are not scanned again.",
        "DIR",
        is_recorded=False,
    )
    keep_work: bool = setting(True, "Keep in `out` what a later run can reuse.", is_recorded=False)


def _replacements(typed: list[str]) -> list[tuple[str, str]]:
    if wrong := [each for each in typed if "=" not in each[1:]]:
        raise TokenloomError(f'`replace`: write the selection, "=" and the new text, like "{wrong[0]}=<EMAIL>".')
    return [(selection, text) for selection, _, text in (each.partition("=") for each in typed)]


@declared
class SelectSettings(OpenSettings):
    """Of `select`."""

    data: Loadable = field(kw_only=False, metadata=DATASET)
    out: PathLike | None = field(
        default=None,
        kw_only=False,
        metadata=about("The folder to store the selection in.", "DIR", in_python="Without one it stays in memory."),
    )
    where: str | None = setting(
        None,
        'Keep the documents for which this SQL expression over their columns holds, such as "score >= 3".',
        "SQL",
        in_python="`Dataset.table` has the columns.",
        if_repeated='Join conditions with "and".',
    )
    repeat: str | float | None = setting(
        None,
        "How often to list each document: a number or an SQL expression. 1.5 lists half of them twice.",
        "SQL",
        if_repeated="Join factors with *.",
    )
    without: Loadable | Sequence[Loadable] | None = setting(
        None, "A selection whose documents are left out, with all their repeats.", "SELECTION", repeatable=True
    )
    cut: Loadable | Sequence[Loadable] | None = setting(
        None, "A selection whose spans are cut out of the documents.", "SELECTION", repeatable=True
    )
    replace: Sequence[tuple[Loadable, str]] | None = setting(
        None,
        "A selection, and the text that takes the place of each of its spans.",
        "SELECTION=TEXT",
        in_python='Each is a pair, as in `[(hits, "<EMAIL>")]`.',
        repeatable=True,
        parse=_replacements,
    )
    mask: Loadable | Sequence[Loadable] | None = setting(
        None, "A selection whose spans stay in the documents, but take no loss.", "SELECTION", repeatable=True
    )
    join: PathLike | None = setting(
        None,
        "A Parquet, CSV or JSON Lines file with further columns, or a folder or glob of them.",
        "FILE",
        if_repeated="For more columns, select again from the result: it keeps those that were joined.",
    )
    on: str | Sequence[str] | None = setting(
        None,
        "The columns by which the rows of `join` are matched to documents; id=doc_id if the file names one otherwise.  "
        "[default: line by line with the input]",
        "COLUMN,...",
        if_repeated="Join columns with commas.",
    )
    state: StateLike | None = like(
        TrainingSettings,
        "state",
        help="A loader's state in a JSON file. It adds the column seen: how often its run has trained on a document.",
    )
    run: Loadable | None = setting(
        None, "The dataset or config that the run of `state` trains on.  [default: the data]", "PATH", stays=True
    )
    tokens: TokenCount | None = setting(None, "Keep a random subset of this size, such as 10B.", "COUNT")
    order_by: str | None = setting(
        None,
        'Sort the documents, as SQL\'s ORDER BY does: "score desc, num_tokens". Ties keep their order.',
        "SQL",
        if_repeated="Join keys with commas.",
    )
    group_by: str | None = setting(
        None,
        "Join the documents for which this SQL expression is equal into one, in their order. A null joins nothing.",
        "SQL",
        if_repeated="Join keys with commas.",
    )
    tokenizer: TokenizerLike | None = setting(
        None, "For editing shards that do not record their tokenizer.", "TOKENIZER"
    )
    seed: int = setting(0, "Picks the subset, and the documents that a fractional `repeat` rounds up.", "N")
    overwrite: bool = like(ScanSettings, "overwrite")


def _runs_of_ids(typed: list[str]) -> list[list[int]]:
    runs = [re.split(r"[\s,]+", text.strip("[] ")) for text in typed]
    for text, words in zip(typed, runs, strict=True):
        if not all(word.isdecimal() and len(word) < 19 for word in words):
            raise TokenloomError(f"`ids`: cannot read {text!r}. Write the ids with commas between them, like 464,3290.")
    return [list(map(int, words)) for words in runs]


@declared
class FindSettings(ScanSettings, TrainingSettings):
    """Of `find`."""

    phrases: str | Sequence[str] = field(
        default=(),
        kw_only=False,
        metadata=about(
            "The text to find. Case and spacing count, as far as the tokenizer keeps them.",
            "PHRASE...",
            repeatable=True,
        ),
    )
    regex: str | Sequence[str] = setting(
        (), "A regular expression to find in the text, in RE2's syntax.", "PATTERN", repeatable=True
    )
    ignore_case: bool = setting(False, "Let capitals and small letters match each other, in phrases and patterns.")
    ids: Sequence[int] | Sequence[Sequence[int]] = setting(
        (),
        "A run of token ids to find. Only these match the markers round a document, such as EOS.",
        "464,3290",
        repeatable=True,
        parse=_runs_of_ids,
    )
    tokens: TokenCount | None = setting(
        None, "The length of the run.  [default: the state's, or else up to the end of the current pass]", "COUNT"
    )
    # With a --shuffle, "documents" after it would be taken for a phrase.
    shuffle: bool | str = like(
        TrainingSettings,
        "shuffle",
        has_flag=False,
        switches=[Switch("no_shuffle", False, "Keep the rows of each epoch in order."), SHUFFLE_DOCUMENTS],
    )


@declared
class DuplicatesSettings(ScanSettings):
    """Of `duplicates`."""

    on: str = setting(
        "all",
        'What must be alike in data with a loss mask: the "prompt", what is "trained" on, or "all" of it. Text that '
        "many such documents share, such as a system prompt, does not count.",
        choices=("all", "prompt", "trained"),
    )
    exact: bool = setting(False, "Find only documents with the same tokens and the same loss mask.")
    threshold: float = setting(
        0.8,
        "The least Jaccard similarity of two documents' sets of word 5-grams that makes one a copy. Case and spacing "
        "are ignored. Without a tokenizer, ids are compared in place of words.",
        "SHARE",
    )
    key: str | None = setting(
        None,
        "Compare this SQL expression, such as url, in place of the text. A document whose key is null is no copy.",
        "SQL",
        if_repeated="Join the parts of a key with commas.",
    )
    best: str | None = setting(
        None,
        "Keep the copy for which this SQL expression is highest, such as score.  [default: keep the first]",
        "SQL",
        if_repeated="Join values with commas: the later ones break ties.",
    )
    together: bool = setting(
        False,
        "With `part`: all parts run at the same time, so they wait for one another and share every stage. Otherwise "
        "the last part to end the first stage runs the others alone.",
        is_recorded=False,
    )
    passages: bool = setting(
        False, "Find runs of whole lines that occurred earlier, in any document, as spans that `select` can cut."
    )
    min_tokens: int = setting(50, "The length of the shortest run of lines that counts as a passage.", "N")


@declared
class LeaksSettings(ScanSettings, FileSettings):
    """Of `leaks`."""

    against: Any = field(
        kw_only=False,
        metadata=about(
            "A benchmark: files, a folder, a Hugging Face dataset, or tokenized data.",
            "FILE",
            in_python="Texts or records in memory are one too.",
            repeatable=True,
            parse=Paths,
            stays=True,
        ),
    )
    fields: str | Sequence[str] | None = setting(
        None,
        "The fields of a record that make up its item. Any one that is long enough makes a leak, and a benchmark need "
        "not have them all.  [default: text]",
        "question,answer",
        repeatable=True,
        parse=",".join,
    )
    threshold: float = setting(0.5, "The share of a field's words that a document must hold.", "SHARE")
    words: int = setting(13, "How many in a row make a match. In scripts without spaces, each character is one.", "N")
    min_words: int = setting(
        8, "A shorter field is matched whole, if it has so many. An item with fewer is counted, not judged.", "N"
    )
    common: int = setting(
        5, "Text that so many items of a benchmark have, such as an instruction, does not count.", "N"
    )
    against_split: str | None = setting(
        None, "Which split of a prepared folder, a config or a Hugging Face dataset in `against`.", "NAME"
    )
    against_config: str | None = setting(None, "Which config of a Hugging Face dataset in `against`.", "NAME")
    document_per: str | None = like(
        ReadSettings,
        "document_per",
        default=None,
        help="What an item of plain text is. A file of several lines needs it.",
    )
    separator: str | None = like(ReadSettings, "separator")


@dataclass(frozen=True, eq=False, repr=False)
class _Scored:
    """These come before `out` in a call."""

    data: Loadable = field(metadata=DATASET)
    function: Callable[..., Any] | None = setting(
        None,
        "Takes a list of texts, and returns a sequence with a value for each, or a dict of such sequences. A class is "
        "built once for each worker, and then called. It runs in this process unless it is given several `workers`.",
        has_flag=False,
    )


@declared
class ExampleSettings:
    """Examples to learn from."""

    text_field: str = like(TokenSettings, "text_field", help="The field or column of the text in raw examples.")
    like: Any = setting(
        None, "Score how likely a document is to be one of these: a dataset, or raw text.", "GOOD", stays=True
    )
    unlike: Any = setting(None, "What `like` is told from.  [default: a sample of the data]", "BAD", stays=True)


@declared
class ScoreSettings(ScanSettings, ExampleSettings, _Scored):
    """Of `score`."""

    out: PathLike | None = field(
        default=None,
        kw_only=False,
        metadata=about("The folder to store the result in. The run then resumes after a kill or an exception.", "DIR"),
    )
    name: str = setting(
        "score",
        'The name of the new column. Several have names of their own, and any other than "score" goes in front.',
        "NAME",
    )
    learn: str | None = setting(
        None, "Learn this column from the documents that have a value: numbers, booleans or classes.", "COLUMN"
    )
    model: PathLike | LoadedDataset | None = setting(
        None, "Apply the model of an earlier result of `like` or `learn`.", "SCORED", stays=True
    )
    stats: bool = setting(False, "Add bytes_per_token, letter_share, repeated_share and token_prior.")
    takes: str = setting(
        "texts",
        'What the function is given for a document: "texts", or "tokens" for an array of ids without markers.',
        has_flag=False,
    )
    batch_size: int = setting(64, "The most documents that the function is given at once.", has_flag=False)
    allow: str | Sequence[str] | None = setting(
        None,
        '"changed-function" keeps the values that are in `out`, though the function has changed since.',
        has_flag=False,
        is_recorded=False,
    )


@declared
class RebuildSettings(RunSettings):
    """Of `rebuild`."""

    path: PathLike | LoadedDataset = field(kw_only=False, metadata=about("The selection to make again.", "DIR"))
    out: PathLike = field(
        kw_only=False, metadata=about("The folder for the new one. It also gets the results along the way.", "NEW")
    )
    on: Loadable | None = setting(None, "Take this dataset in place of the one that the steps start from.", "DATA")
    dry_run: bool = setting(False, "Only print the plan.")
    functions: Mapping[str, Callable[..., Any]] | None = setting(
        None, "The functions that `score` was given, each by its own name or by that of its column.", has_flag=False
    )
    allow: str | Sequence[str] | None = like(ScoreSettings, "allow")
    reuse: bool = setting(True, "Take over the work that the earlier steps did on the same shards.")
    keep_work: bool = like(ScanSettings, "keep_work", help="Keep in `out` what a later rebuild can reuse.")
    together: bool = setting(False, "With `part`: all parts run at the same time, so they wait for one another.")
    overwrite: bool = setting(False, "Run every step afresh, and replace what is in `out`.")

"""What a run reports."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from tokenloom.errors import TokenloomError, warn
from tokenloom.hazards import Allowed
from tokenloom.preparation.planning import Preparation
from tokenloom.shards import folder


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What `prepare` or `convert` did. Always, `records == documents + skipped`.

    Attributes:
        out: the folder that was written.
        finished: False after a part, while other parts are still to do. The counts are then this part's.
        records: how many were read. With `train_on="each"`, each trained turn of a conversation counts as one.
        further_turns: how many of those are not the first of their conversation.
        documents, tokens: how many were written, in all splits.
        skipped: the empty records and the bad ones.
        empty: records that have no tokens.
        bad: records that could not be used. `skipped.jsonl` lists them.
        quoting_special_tokens: documents whose text spells a special token.
        unknown_characters: those that a character vocabulary turned into `<unk>`.
        splits: for each, its `documents`, `tokens`, `trained_tokens` and `shards`.
        encoder: which implementation tokenized, and why.
        markers: the tokens put before (`bos`) and after (`eos`) each document.
        left_out: files that were not taken for input, and why.
        read_by: for a format that only some of a program's trainers read, which those are.
    """

    out: str
    finished: bool
    records: int
    documents: int
    tokens: int
    skipped: int
    empty: int
    bad: int
    quoting_special_tokens: int
    unknown_characters: int = 0
    further_turns: int = 0
    splits: dict[str, dict[str, int]]
    encoder: str
    markers: dict[str, list[str]] = field(default_factory=dict)
    left_out: dict[str, str]
    read_by: str = ""


def tell_of_records(preparation: Preparation, counts: Counter[str]) -> None:
    """Warn of what was counted in the records, or stop if this run does not allow it. No tokenizer is built."""
    Allowed(preparation.options.allow).check_stored(preparation.out, counts)
    if counts["bad"] and not preparation.skip_bad:
        raise TokenloomError(
            f"{preparation.out} was prepared without {counts['bad']:,} bad records, listed in its {folder.SKIPPED}. "
            'Pass `on_error="skip"` to accept that.'
        )
    for notice in preparation.recipe.notices(counts):
        warn(notice)


def summarize(preparation: Preparation, summed: dict[str, Any], finished: bool, left_out: dict[str, str]) -> Summary:
    counts = Counter(summed["counts"])
    tell_of_records(preparation, counts)
    if doubt := preparation.recipe.doubt_about_markers(counts):
        warn(doubt)
    return Summary(
        out=preparation.out,
        finished=finished,
        documents=sum(split["documents"] for split in summed["splits"].values()),
        tokens=sum(split["tokens"] for split in summed["splits"].values()),
        skipped=counts["empty"] + counts["bad"],
        **{key: counts[key] for key in ("records", "empty", "bad", "quoting_special_tokens", "unknown_characters")},
        further_turns=counts["further_turns"],
        splits=summed["splits"],
        encoder=summed["encoder"],
        markers=preparation.recipe.marker_texts,
        left_out=left_out,
        read_by="",
    )

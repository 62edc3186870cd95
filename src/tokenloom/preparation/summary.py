"""What a run reports."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from tokenloom.errors import TokenloomError, warn
from tokenloom.preparation.job import Job
from tokenloom.shards import folder


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What `prepare` did. Always, `records == documents + skipped`."""

    out: str
    finished: bool  # False after a part, while other parts are still to do; the counts are then this part's
    records: int
    documents: int
    tokens: int
    skipped: int  # the empty and the bad
    empty: int
    bad: int  # listed in `skipped.jsonl`
    quoting_special_tokens: int
    unknown_characters: int = 0  # those that a character vocabulary turned into <unk>
    splits: dict[str, dict[str, int]]  # documents, tokens, trained_tokens, shards
    encoder: str  # which implementation tokenized, and why
    markers: dict[str, list[str]] = field(default_factory=dict)  # the tokens put before ("bos") and after ("eos") each
    left_out: dict[str, str]  # files that were not taken for input, and why


def summarize(job: Job, summed: dict[str, Any], finished: bool, left_out: dict[str, str]) -> Summary:
    counts = Counter(summed["counts"])
    if counts["bad"] and not job.skip_bad:
        raise TokenloomError(
            f"{job.out} was prepared without {counts['bad']:,} bad records, listed in its {folder.SKIPPED}. "
            "Pass --on-error skip to accept that."
        )
    for notice in job.recipe.notices(counts):
        warn(notice)
    return Summary(
        out=job.out,
        finished=finished,
        documents=sum(split["documents"] for split in summed["splits"].values()),
        tokens=sum(split["tokens"] for split in summed["splits"].values()),
        skipped=counts["empty"] + counts["bad"],
        **{key: counts[key] for key in ("records", "empty", "bad", "quoting_special_tokens", "unknown_characters")},
        splits=summed["splits"],
        encoder=summed["encoder"],
        markers=job.recipe.marker_texts,
        left_out=left_out,
    )

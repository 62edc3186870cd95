"""The last step, once every unit has its receipts: the configs, the list of skips, and then the manifest."""

from collections import Counter
from typing import Any

from tokenloom import storage
from tokenloom.config.blend_file import Tree, config_bytes
from tokenloom.errors import TokenloomError, warn
from tokenloom.preparation.job import Job, Summary, Unit
from tokenloom.preparation.output_folder import foreign_file, plan_key
from tokenloom.preparation.receipts import Receipt
from tokenloom.shards import folder
from tokenloom.shards.description import DESCRIPTION
from tokenloom.shards.formats import fast_llm
from tokenloom.shards.writer import write_checksummed


def totals(job: Job, receipts: list[Receipt]) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    splits = {name: Counter(documents=0, tokens=0, trained_tokens=0, shards=0) for name in job.splits}
    for receipt in receipts:
        counts.update(receipt.counts, bad=len(receipt.bad))
        for shard in receipt.shards:
            splits[shard["split"]].update(shard["counts"], shards=1)
    return {
        "counts": dict(sorted(counts.items())),
        "splits": {name: dict(split) for name, split in splits.items()},
        "encoder": "; ".join(dict.fromkeys(receipt.encoder for receipt in receipts)),
    }


def finish(job: Job, units: list[Unit], receipts: list[Receipt]) -> dict[str, Any]:
    """Returns the manifest. Any number of parts may do this at once: they all write the same bytes."""
    summed = totals(job, receipts)
    rows_before = _rows_before(units, receipts)
    skipped = [
        {"file": bad["source"], bad["row_word"]: bad["row"] + rows_before.get(str(bad["after_unit"]), 0)}
        | {"reason": bad["reason"]}
        for receipt in receipts
        for bad in receipt.bad
    ]
    _refuse_empty(summed, skipped)
    shards = [shard for receipt in receipts for shard in receipt.shards]
    suffix = fast_llm.SUFFIX * (job.format == "fast-llm")
    contents = {folder.TOKENIZER: job.recipe.definition.encode()} if job.recipe.definition else {}
    if skipped:
        contents[folder.SKIPPED] = b"".join(storage.json_bytes(each, indent=None) for each in skipped)
    for split in job.splits:
        own = [(shard["counts"], shard["name"]) for shard in shards if shard["split"] == split]
        trees = [Tree(counts["tokens"], counts["documents"], f"{job.out}/{name}{suffix}") for counts, name in own]
        contents[f"{split}.yaml"] = config_bytes(Tree.blend(trees), f"{job.out}/{split}.yaml")
    for name, content in contents.items():
        if storage.exists(f"{job.out}/{name}") and storage.read_bytes(f"{job.out}/{name}") != content:
            raise foreign_file(f"{job.out}/{name}")
    files = {name: write_checksummed(f"{job.out}/{name}", content) for name, content in contents.items()}
    manifest = {"plan": plan_key(units), "units": len(units), "settings": job.settings, **summed}
    manifest["rows_before"] = rows_before
    manifest["shards"] = {shard["name"]: shard["fingerprint"] for shard in shards}
    manifest["files"] = files | {shard["name"] + DESCRIPTION: shard["files"][DESCRIPTION] for shard in shards}
    folder.write_manifest(job.out, manifest)
    return manifest


def _rows_before(units: list[Unit], receipts: list[Receipt]) -> dict[str, int]:
    """For each unit that starts in mid-file, the lines that the units before it read there."""
    lines = {receipt.unit: receipt.cursor.rows for receipt in receipts}
    before: dict[str, int] = {}
    for unit in units:
        if unit.pieces[0].start:
            before[str(unit.number)] = before.get(str(unit.number - 1), 0) + lines[unit.number - 1]
    return before


def _refuse_empty(summed: dict[str, Any], skipped: list[dict[str, Any]]) -> None:
    counts = Counter(summed["counts"])
    documents = sum(split["documents"] for split in summed["splits"].values())
    if not documents:
        first = " The first: {}, line or row {}: {}".format(*skipped[0].values()) if skipped else ""
        raise TokenloomError(
            f"No documents: of {counts['records']:,} records, {counts['empty']:,} are empty and {counts['bad']:,} "
            f"are bad. Check the inputs and --text-field.{first}"
        )
    for name, split in summed["splits"].items():
        if not split["documents"]:
            raise TokenloomError(
                f'The split "{name}" got none of the {documents:,} documents. Give it a larger share in --splits or '
                "add data, and pass --overwrite."
            )


def summarize(job: Job, summed: dict[str, Any], finished: bool, left_out: dict[str, str]) -> Summary:
    counts = Counter(summed["counts"])
    if counts["bad"] and not job.skip_bad:
        raise TokenloomError(
            f"{job.out} was prepared without {counts['bad']:,} bad records, listed in its {folder.SKIPPED}. "
            "Pass --on-error skip to accept that."
        )
    if counts["audit_mismatches"]:
        warn("The audit found a wrong id from gigatoken, so that work was redone with tokenizers. Please report it.")
    if counts["yielding_special_ids"]:
        warn(
            f"{counts['yielding_special_ids']:,} documents quote a special token that this tokenizer's ordinary "
            "vocabulary also holds, so they have its id in mid-text, as they do with tokenizers itself."
        )
    if counts["unknown_characters"]:
        warn(f"{counts['unknown_characters']:,} characters are not in the vocabulary, and became <unk>.")
    if partly := counts["partly_rendered"]:
        warn(f"The chat template leaves out a message or a tool call in {partly:,} conversations. Check it with show.")
    if counts["without_tools"] and counts["without_tools"] == counts["records"] - counts["empty"] - counts["bad"]:
        warn("No conversation has tools. Check --tools-field.")
    return Summary(
        out=job.out,
        finished=finished,
        documents=sum(split["documents"] for split in summed["splits"].values()),
        tokens=sum(split["tokens"] for split in summed["splits"].values()),
        skipped=counts["empty"] + counts["bad"],
        **{key: counts[key] for key in ("records", "empty", "bad", "quoting_special_tokens", "unknown_characters")},
        splits=summed["splits"],
        encoder=summed["encoder"],
        left_out=left_out,
    )

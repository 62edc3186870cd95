"""The last step, once every unit has its receipts: the configs, the list of skips, and then the manifest."""

from collections import Counter
from typing import Any

from tokenloom import storage
from tokenloom.config.blend_file import ShardTree, config_bytes
from tokenloom.errors import TokenloomError
from tokenloom.preparation.job import Job, Unit
from tokenloom.preparation.output_folder import foreign_file, plan_key
from tokenloom.preparation.receipts import Receipt
from tokenloom.shards import folder
from tokenloom.shards.description import DESCRIPTION
from tokenloom.shards.writer import layout_of, write_checksummed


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
    suffix = layout_of(job.format).named_by
    contents = {folder.TOKENIZER: job.recipe.definition.encode()} if job.recipe.definition else {}
    if skipped:
        contents[folder.SKIPPED] = b"".join(storage.json_bytes(each, indent=None) for each in skipped)
    for split in job.splits:
        own = [(shard["counts"], shard["name"]) for shard in shards if shard["split"] == split]
        trees = [ShardTree(counts["tokens"], counts["documents"], f"{job.out}/{name}{suffix}") for counts, name in own]
        contents[f"{split}.yaml"] = config_bytes(ShardTree.blend(trees), f"{job.out}/{split}.yaml")
    for name, content in contents.items():
        if storage.exists(f"{job.out}/{name}") and storage.read_bytes(f"{job.out}/{name}") != content:
            raise foreign_file(f"{job.out}/{name}")
    files = {name: write_checksummed(f"{job.out}/{name}", content) for name, content in contents.items()}
    manifest = {"plan": plan_key(units), "units": len(units), "settings": job.recorded, **summed}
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
        if unit.ranges[0].start:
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

"""The last step, once every unit has its receipts: the configs, the list of skips, and then the manifest."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import xxhash

from tokenloom import storage
from tokenloom.config.blend_file import ShardTree, config_bytes
from tokenloom.errors import TokenloomError
from tokenloom.inputs.base import Input
from tokenloom.jobs.job import foreign_file
from tokenloom.jobs.ledger import Plan
from tokenloom.preparation.advice import command_for
from tokenloom.preparation.column_check import check_columns, check_named_fields
from tokenloom.preparation.job import Job, Unit
from tokenloom.preparation.receipts import ShardReceipt
from tokenloom.preparation.skips import skipped_records
from tokenloom.shards import folder
from tokenloom.shards.description import DESCRIPTION
from tokenloom.shards.origins import named_input
from tokenloom.shards.writer import layout_of


def totals(job: Job, receipts: list[ShardReceipt]) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    splits = {name: Counter(documents=0, tokens=0, trained_tokens=0, shards=0) for name in job.splits}
    for receipt in receipts:
        counts.update(receipt.counts, bad=receipt.num_bad)
        for shard in receipt.shards:
            splits[shard["split"]].update(shard["counts"], shards=1)
    return {
        "counts": dict(sorted(counts.items())),
        "splits": {name: dict(split) for name, split in splits.items()},
        "encoder": "; ".join(dict.fromkeys(receipt.encoder for receipt in receipts if receipt.encoder)),
    }


def finish(
    job: Job, plan: Plan, units: list[Unit], receipts: list[ShardReceipt], named: storage.Paths
) -> dict[str, Any]:
    """Returns the manifest. Any number of parts may do this at once: they all write the same bytes."""
    summed = totals(job, receipts)
    rows_before = _rows_before(units, receipts)
    first_input = units[0].ranges[0].input
    _refuse_empty(job, first_input, summed, skipped_records(job.out, receipts, rows_before))
    shards = [shard for receipt in receipts for shard in receipt.shards]
    check_columns(job, first_input, shards, rows_before)
    check_named_fields(job, first_input, Counter(summed["counts"]))
    suffix = layout_of(job.format).named_by
    contents: dict[str, Iterable[bytes]] = {}
    if job.recipe.definition:
        contents[folder.TOKENIZER] = [job.recipe.definition.encode()]
    if summed["counts"]["bad"]:
        skipped = skipped_records(job.out, receipts, rows_before)
        contents[folder.SKIPPED] = (storage.json_bytes(each, indent=None) for each in skipped)
    for split in job.splits:
        own = [(shard["counts"], shard["name"]) for shard in shards if shard["split"] == split]
        trees = [ShardTree(counts["tokens"], counts["documents"], f"{job.out}/{name}{suffix}") for counts, name in own]
        contents[f"{split}.yaml"] = [config_bytes(ShardTree.blend(trees), f"{job.out}/{split}.yaml")]
    files = {name: _write(f"{job.out}/{name}", content) for name, content in contents.items()}
    manifest = {"plan": plan.key, "units": plan.units, "settings": plan.settings, **summed}
    manifest["rows_before"], manifest["named_input"] = rows_before, named_input(named)
    manifest["shards"] = {shard["name"]: shard["fingerprint"] for shard in shards}
    manifest["files"] = files | {shard["name"] + DESCRIPTION: shard["files"][DESCRIPTION] for shard in shards}
    folder.write_manifest(job.out, manifest)
    return manifest


def _write(path: str, content: Iterable[bytes]) -> dict[str, Any]:
    """Its size and checksum. A file that is already there must hold the same."""
    with storage.NewFile(path) as file:
        for piece in content:
            file.write(piece)
        if storage.exists(path) and checksum_of(path) != file.checksum:
            raise foreign_file(path)
    return {"size": file.size, "xxh3": file.checksum}


def checksum_of(path: str) -> str:
    content = xxhash.xxh3_64()
    with storage.open_stream(path) as file:
        while piece := file.read(1 << 20):
            content.update(piece)
    return content.hexdigest()


def _rows_before(units: list[Unit], receipts: list[ShardReceipt]) -> dict[str, int]:
    """For each unit that starts in mid-file, the lines that the units before it read there."""
    lines = {receipt.unit: receipt.cursor.rows for receipt in receipts}
    before: dict[str, int] = {}
    for unit in units:
        if unit.ranges[0].start:
            before[str(unit.number)] = before.get(str(unit.number - 1), 0) + lines[unit.number - 1]
    return before


def _refuse_empty(job: Job, input: Input, summed: dict[str, Any], skipped: Iterator[dict[str, Any]]) -> None:
    counts = Counter(summed["counts"])
    documents = sum(split["documents"] for split in summed["splits"].values())
    if not documents:
        bad = next(skipped, None)
        first = " The first: {}, line or row {}: {}".format(*bad.values()) if bad else ""
        command = command_for(job, input, overwrite=True) if bad else ""
        raise TokenloomError(
            f"No documents: of {counts['records']:,} records, {counts['empty']:,} are empty and {counts['bad']:,} "
            f"are bad. {command or 'Check the inputs and `text_field`, and pass `overwrite=True`.' + first}"
        )
    for name, split in summed["splits"].items():
        if not split["documents"]:
            raise TokenloomError(
                f'The split "{name}" got none of the {documents:,} documents. Give it a larger share in `splits` or '
                "add data, and pass `overwrite=True`."
            )

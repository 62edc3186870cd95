"""The last step, once every unit has its receipts: the configs, the list of skips, and then the manifest.

Before it come the checks that no single record can fail: that each field is there at all, and has one type in all
shards. A run also makes those at its start that it can.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from tokenloom import storage
from tokenloom.config.blend_file import ShardTree, config_bytes
from tokenloom.errors import TokenloomError, suggest
from tokenloom.hazards import Allowed, Hazard
from tokenloom.inputs.base import Input, first_records
from tokenloom.inputs.options import Field
from tokenloom.inputs.records import field_names
from tokenloom.inputs.stored_values import common_type
from tokenloom.jobs.job import foreign_file
from tokenloom.jobs.ledger import Plan
from tokenloom.preparation.advice import command_for
from tokenloom.preparation.kept_columns import schema_of, type_clash
from tokenloom.preparation.planning import Preparation, Unit
from tokenloom.preparation.receipts import ShardReceipt, skipped_lines
from tokenloom.shards import folder
from tokenloom.shards.base import OpenOptions
from tokenloom.shards.columns import read_columns
from tokenloom.shards.description import DESCRIPTION, ORIGINS, Origins
from tokenloom.shards.lookup import open_shard
from tokenloom.shards.origins import named_input
from tokenloom.shards.writer import layout_of
from tokenloom.spelling import option

_AGAIN = "Then run it again with `overwrite=True`."


def totals(preparation: Preparation, receipts: list[ShardReceipt]) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    splits = {name: Counter(documents=0, tokens=0, trained_tokens=0, shards=0) for name in preparation.splits}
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
    preparation: Preparation, plan: Plan, units: list[Unit], receipts: list[ShardReceipt], named: storage.Paths
) -> dict[str, Any]:
    """Returns the manifest. Any number of parts may do this at once: they all write the same bytes."""
    summed = totals(preparation, receipts)
    rows_before = _rows_before(units, receipts)
    first_input = units[0].ranges[0].input
    _refuse_empty(preparation, first_input, summed, skipped_lines(preparation.out, receipts, rows_before))
    shards = [shard for receipt in receipts for shard in receipt.shards]
    _check_columns(preparation, first_input, shards, rows_before)
    _check_named_fields(preparation, first_input, Counter(summed["counts"]))
    suffix = layout_of(preparation.format).named_by
    contents: dict[str, Iterable[bytes]] = {}
    if preparation.recipe.definition:
        contents[folder.TOKENIZER] = [preparation.recipe.definition.encode()]
    if summed["counts"]["bad"]:
        contents[folder.SKIPPED] = skipped_lines(preparation.out, receipts, rows_before)
    for split in preparation.splits:
        own = [(shard["counts"], shard["name"]) for shard in shards if shard["split"] == split]
        trees = [
            ShardTree(counts["tokens"], counts["documents"], f"{preparation.out}/{name}{suffix}")
            for counts, name in own
        ]
        contents[f"{split}.yaml"] = [config_bytes(ShardTree.blend(trees), f"{preparation.out}/{split}.yaml")]
    files = {name: _write(f"{preparation.out}/{name}", content) for name, content in contents.items()}
    manifest = {"plan": plan.key, "units": plan.units, "settings": plan.settings, **summed}
    manifest["rows_before"], manifest["named_input"] = rows_before, named_input(named)
    manifest["shards"] = {shard["name"]: shard["fingerprint"] for shard in shards}
    manifest["files"] = files | {shard["name"] + DESCRIPTION: shard["files"][DESCRIPTION] for shard in shards}
    folder.write_manifest(preparation.out, manifest)
    return manifest


def _write(path: str, content: Iterable[bytes]) -> dict[str, Any]:
    """Write a file, and return its size and checksum. One that is already there must hold the same."""
    with storage.NewFile(path) as file:
        for piece in content:
            file.write(piece)
        if storage.is_file(path) and storage.checksum_of(path) != file.checksum:
            raise foreign_file(path)
    return {"size": file.size, "xxh3": file.checksum}


def _rows_before(units: list[Unit], receipts: list[ShardReceipt]) -> dict[str, int]:
    """For each unit that starts in mid-file, the lines that the units before it read there."""
    lines = {receipt.unit: receipt.cursor.rows for receipt in receipts}
    before: dict[str, int] = {}
    for unit in units:
        if unit.ranges[0].start:
            before[str(unit.number)] = before.get(str(unit.number - 1), 0) + lines[unit.number - 1]
    return before


def _refuse_empty(preparation: Preparation, input: Input, summed: dict[str, Any], skipped: Iterator[bytes]) -> None:
    counts = Counter(summed["counts"])
    documents = sum(split["documents"] for split in summed["splits"].values())
    if not documents:
        bad = json.loads(next(skipped, b"{}").partition(b"\n")[0])
        first = " The first: {}, line or row {}: {}".format(*bad.values()) if bad else ""
        command = command_for(preparation, input, overwrite=True) if bad else ""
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


def _check_columns(
    preparation: Preparation, first: Input, shards: Iterable[dict[str, Any]], rows_before: dict[str, int]
) -> None:
    """Refuse a kept field that no record has, or whose type differs between the `shards` that receipts list."""
    kinds = {field: pa.null() for field in preparation.kept}
    for shard in shards if preparation.kept else ():
        for field, found in zip(preparation.kept, schema_of(shard["columns"]).types, strict=True):
            if (wider := common_type([kinds[field], found])) is None:
                raise _clash(preparation, shard["name"], field, kinds[field], rows_before)
            kinds[field] = wider
    if absent := absent_fields(preparation, first, [field for field, kind in kinds.items() if kind == pa.null()]):
        raise TokenloomError(f"`keep`: no record has {absent} {_AGAIN}")


def check_folder_fields(preparation: Preparation, units: list[Unit], receipts: list[ShardReceipt]) -> None:
    """Earlier releases stored null for a field that a folder's name gives. Their shards must not join ours."""
    for receipt in receipts if preparation.kept else ():
        ranges = units[receipt.unit].ranges
        for shard in receipt.shards:
            for field, kind in zip(preparation.kept, schema_of(shard["columns"]).types, strict=True):
                if kind == pa.null() and all(field.name in each.input.folder_fields for each in ranges):
                    raise TokenloomError(
                        f'{preparation.out} was begun by a release that did not read "{field.name}" from the names of '
                        "folders. Pass `overwrite=True`."
                    )


def _check_named_fields(preparation: Preparation, first: Input, counts: Counter[str]) -> None:
    """Stop for an optional field that no record has, which is likely misspelled. One that is always empty passes."""
    Allowed(preparation.options.allow).check(
        Hazard("idle-settings", f"{option(field.setting)}: no record has {absent} {_AGAIN}")
        for field in preparation.recipe.unfilled_fields(counts)
        if (absent := absent_fields(preparation, first, [field]))
    )


def check_split_field(preparation: Preparation, input: Input) -> None:
    """Refuse a `split_by` that the first records lack, before the run reports each of them as a bad record."""
    if not preparation.split_by or preparation.skip_bad or not input.size:  # to look into an iterator would use it up
        return
    if first_records(input, preparation.options) and (
        absent := absent_fields(preparation, input, [preparation.split_by])
    ):
        raise TokenloomError(f"`split_by`: the first records of {input.name} lack {absent}")


def absent_fields(preparation: Preparation, input: Input, fields: Iterable[Field]) -> str:
    """A message's end about the first of these fields that the input's first records lack. Empty if they lack none."""
    fields = list(fields)
    records = first_records(input, preparation.options) if fields else []
    names = list(dict.fromkeys(name for record in records for name in field_names(record)))
    names += input.folder_fields
    for field in fields:
        if not any(name == field.name or name.startswith(f"{field.name}.") for name in names):
            nested = [f' Did you mean "{name}"?' for name in names if name.endswith(f".{field.name}")]
            remedy = nested[0] if nested else suggest(field.name, names) or " Mend its name, or leave it out."
            return f'the field "{field.name}" (found: {", ".join(name[:40] for name in names[:12]) or "none"}).{remedy}'
    return ""


def _clash(
    preparation: Preparation, name: str, field: Field, earlier: pa.DataType, rows_before: dict[str, int]
) -> TokenloomError:
    shard = open_shard(f"{preparation.out}/{name}{layout_of(preparation.format).named_by}", OpenOptions())
    clash = type_clash(field, read_columns(shard, [field.role]).column(0).combine_chunks(), earlier)
    origin = Origins(shard.stem + ORIGINS, rows_before)[clash.index]
    return TokenloomError(f"{origin.file}, {origin.row_word} {origin.row}: {clash} {_AGAIN}")

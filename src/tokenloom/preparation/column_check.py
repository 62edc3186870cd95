"""What no single record can show about stored fields: that each is there at all, and has one type in all shards."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from tokenloom.errors import TokenloomError, suggest
from tokenloom.hazards import Allowed, Hazard
from tokenloom.inputs.base import Input, first_records
from tokenloom.inputs.options import Field
from tokenloom.inputs.records import field_names
from tokenloom.inputs.stored_values import common_type
from tokenloom.preparation.job import Job, Unit
from tokenloom.preparation.kept_columns import schema_of, type_clash
from tokenloom.preparation.receipts import ShardReceipt
from tokenloom.shards.base import OpenOptions
from tokenloom.shards.columns import read_columns
from tokenloom.shards.description import ORIGINS, Origins
from tokenloom.shards.lookup import open_shard
from tokenloom.shards.writer import layout_of
from tokenloom.spelling import option

_AGAIN = "Then run it again with `overwrite=True`."


def check_columns(job: Job, first: Input, shards: Iterable[dict[str, Any]], rows_before: dict[str, int]) -> None:
    """`shards` are as the receipts list them."""
    kinds = {field: pa.null() for field in job.kept}
    for shard in shards if job.kept else ():
        for field, found in zip(job.kept, schema_of(shard["columns"]).types, strict=True):
            if (wider := common_type([kinds[field], found])) is None:
                raise _clash(job, shard["name"], field, kinds[field], rows_before)
            kinds[field] = wider
    if absent := absent_fields(job, first, [field for field, kind in kinds.items() if kind == pa.null()]):
        raise TokenloomError(f"`keep`: no record has {absent} {_AGAIN}")


def check_folder_fields(job: Job, units: list[Unit], receipts: list[ShardReceipt]) -> None:
    """Earlier releases stored null for a field that a folder's name gives. Their shards must not join ours."""
    for receipt in receipts if job.kept else ():
        ranges = units[receipt.unit].ranges
        for shard in receipt.shards:
            for field, kind in zip(job.kept, schema_of(shard["columns"]).types, strict=True):
                if kind == pa.null() and all(field.name in each.input.folder_fields for each in ranges):
                    raise TokenloomError(
                        f'{job.out} was begun by a release that did not read "{field.name}" from the names of '
                        "folders. Pass `overwrite=True`."
                    )


def check_named_fields(job: Job, first: Input, counts: Counter[str]) -> None:
    """A field that every record leaves empty does no harm. One that none has is likely misspelled."""
    Allowed(job.options.allow).check(
        Hazard("idle-settings", f"{option(field.setting)}: no record has {absent} {_AGAIN}")
        for field in job.recipe.unfilled_fields(counts)
        if (absent := absent_fields(job, first, [field]))
    )


def check_split_field(job: Job, input: Input) -> None:
    """Before the run, since each record would only be told that it lacks the field, and could be skipped."""
    if not job.split_by or job.skip_bad or not input.size:  # to look into an iterator would use it up
        return
    if first_records(input, job.options) and (absent := absent_fields(job, input, [job.split_by])):
        raise TokenloomError(f"`split_by`: the first records of {input.name} lack {absent}")


def absent_fields(job: Job, input: Input, fields: Iterable[Field]) -> str:
    """A message's end about the first of these fields that the input's first records lack. Empty if they lack none."""
    fields = list(fields)
    records = first_records(input, job.options) if fields else []
    names = list(dict.fromkeys(name for record in records for name in field_names(record)))
    names += input.folder_fields
    for field in fields:
        if not any(name == field.name or name.startswith(f"{field.name}.") for name in names):
            nested = [f' Did you mean "{name}"?' for name in names if name.endswith(f".{field.name}")]
            remedy = nested[0] if nested else suggest(field.name, names) or " Mend its name, or leave it out."
            return f'the field "{field.name}" (found: {", ".join(name[:40] for name in names[:12]) or "none"}).{remedy}'
    return ""


def _clash(job: Job, name: str, field: Field, earlier: pa.DataType, rows_before: dict[str, int]) -> TokenloomError:
    shard = open_shard(f"{job.out}/{name}{layout_of(job.format).named_by}", OpenOptions())
    clash = type_clash(field, read_columns(shard, [field.role]).column(0).combine_chunks(), earlier)
    origin = Origins(shard.stem + ORIGINS, rows_before)[clash.index]
    return TokenloomError(f"{origin.file}, {origin.row_word} {origin.row}: {clash} {_AGAIN}")

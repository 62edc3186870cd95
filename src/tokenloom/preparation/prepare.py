"""`prepare` of raw text, and its job: which files are its own, when it is finished, and what it checks."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from tokenloom import storage
from tokenloom.arrays import digest
from tokenloom.errors import TokenloomError, warn
from tokenloom.hazards import Allowed
from tokenloom.inputs.base import first_records
from tokenloom.inputs.file_search import FoundInputs
from tokenloom.inputs.in_memory import InMemoryInput
from tokenloom.inputs.options import TEXT
from tokenloom.inputs.resolve import resolve_inputs
from tokenloom.jobs.job import Job, foreign_file, run_job, share_of
from tokenloom.jobs.ledger import MANIFEST, SELECTION, WORK, Ledger, Plan
from tokenloom.preparation.advice import command_for_shape, command_line
from tokenloom.preparation.manifest import (
    absent_fields,
    check_folder_fields,
    check_split_field,
    finish,
    totals,
)
from tokenloom.preparation.planning import Preparation, Unit
from tokenloom.preparation.receipts import SKIP_LOG, ShardReceipt
from tokenloom.preparation.recorded_inputs import as_recorded, how_inputs_differ, record_inputs
from tokenloom.preparation.summary import Summary, summarize
from tokenloom.preparation.worker import NeedsOtherFlags, UnitWork, check_again
from tokenloom.recipes import recipe_for
from tokenloom.settings import Settings
from tokenloom.shards import folder
from tokenloom.shards.description import DESCRIPTION, OUR_NAME, Description
from tokenloom.shards.writer import written_suffixes

_BYTES_FOR_PROCESSES = 16 << 20  # each takes about a second to start
_SHARD_FILE = re.compile(f"{OUR_NAME.pattern}({'|'.join(map(re.escape, written_suffixes()))})")


def prepare_text(settings: Settings) -> Summary:
    found = resolve_inputs(settings.inputs, settings, settings, output=storage.absolute(settings.out))
    recipe = recipe_for(settings, lambda: command_for_shape(settings, found.inputs[0]))
    preparation = dataclasses.replace(Preparation.of(settings, recipe), command=command_line(settings))
    # Hashing what is in memory lets a second call tell whether it is the same.
    found.inputs = [
        input.pinned(preparation.options) if isinstance(input, InMemoryInput) and input.is_sized else input
        for input in found.inputs
    ]
    try:
        return run_preparation(preparation, found, settings)
    except NeedsOtherFlags as error:
        if settings.overwrite or not Ledger(preparation.out, ShardReceipt).names():
            raise
        raise TokenloomError(
            f"{error}\nSome work is done already, so a change in how records are read needs `overwrite=True` too."
        ) from None


def run_preparation(preparation: Preparation, found: FoundInputs, settings: Settings, wait: bool = False) -> Summary:
    """`wait` queues behind another run in the same folder, instead of refusing."""
    run = PrepareJob(preparation, found, settings.overwrite)
    earlier = (
        None
        if settings.overwrite or not storage.is_folder(preparation.out)
        else run.ledger.plan() or run.finished_plan()
    )
    if earlier and earlier.last_file == MANIFEST and earlier.key != run.plan.key:
        preparation = dataclasses.replace(preparation, recipe=preparation.recipe.as_recorded(earlier.settings))
        run = PrepareJob(
            preparation, dataclasses.replace(found, inputs=as_recorded(preparation, found.inputs)), overwrite=False
        )
        for unit in run.doubted_units(share_of(run.units, settings)):
            check_again(preparation, unit)
    if manifest := run_job(run, settings, settings.overwrite, wait):
        return summarize(preparation, manifest, True, found.left_out)
    own = run.ledger.complete(share_of(run.units, settings), run.ledger.names())
    return summarize(preparation, totals(preparation, list(itertools.chain(*own.values()))), False, found.left_out)


class PrepareJob(Job[Unit, ShardReceipt, dict[str, Any]]):
    """Its result is the manifest."""

    units: list[Unit]

    def __init__(self, preparation: Preparation, found: FoundInputs, overwrite: bool) -> None:
        self._preparation, self._found, self._overwrite = preparation, found, overwrite
        self.units, self.ledger = preparation.plan(found.inputs), Ledger(preparation.out, ShardReceipt)
        self.plan = Plan(digest([unit.key for unit in self.units]), len(self.units), preparation.recorded)

    def work(self) -> UnitWork:
        return UnitWork(self._preparation)

    def wants_processes(self, size: int) -> bool:
        if size <= _BYTES_FOR_PROCESSES:
            return False
        # Only a record tells whether a prompt is a string or a conversation. Reading one may use up an iterator.
        recipe, input = self._preparation.recipe, self._found.inputs[0]
        records = (
            first_records(input, self._preparation.options) if input.size and recipe.fields[0].role != TEXT else []
        )
        return recipe.holds_the_gil_on(records[0]) if records else recipe.holds_the_gil

    def result(self, share: Sequence[Unit]) -> dict[str, Any] | None:
        out = self.ledger.out
        manifest = folder.read_manifest(out)
        if manifest is None or manifest["plan"] != self.plan.key:
            return None
        if not manifest["files"].keys() <= storage.list_folder(out).keys():
            return None
        if names := self.ledger.names():
            return manifest if len(self.ledger.complete(share, names)) == len(share) else None
        # A copy may have no receipts. Then the descriptions say which files there should be.
        whole = storage.overlapped(_is_whole, [f"{out}/{name}" for name in manifest["shards"]], storage.is_url(out))
        return manifest if all(whole) else None

    def finished_plan(self) -> Plan | None:
        manifest = folder.read_manifest(self.ledger.out)
        return Plan(manifest["plan"], manifest["units"], manifest["settings"]) if manifest else None

    def doubted_units(self, share: Sequence[Unit]) -> Sequence[Unit]:
        """Those from which a release with other rules for messages has stored conversations."""
        if not self._preparation.recipe.doubts_earlier_work:
            return []
        if manifest := self.result(share):
            return share if manifest["counts"].get("conversations") else []
        receipts = self.ledger.receipts(self.ledger.names())
        keys = {receipt.key for receipt in receipts if receipt.counts.get("conversations")}
        return [unit for unit in share if unit.key in keys]

    def describe(self, earlier: Plan) -> str:
        for key in self.plan.settings | earlier.settings:
            if (then := earlier.settings.get(key)) != (now := self.plan.settings.get(key)):
                detail = "" if key in ("tokenizer", "chat_template") else f": it was {then}, and is now {now}"
                return f'a run whose setting "{key}" differs{detail}'
        return f"a run whose {how_inputs_differ(self.ledger.out, self._found.inputs)}"

    def check(self) -> None:
        _ = self._preparation.recipe.facts  # this builds the tokenizer
        check_split_field(self._preparation, self._found.inputs[0])

    def leftovers(self, names: Collection[str], earlier: Plan | None) -> list[Collection[str]]:
        out, splits = self.ledger.out, self._preparation.splits
        if SELECTION in names:
            raise TokenloomError(f"{out} holds a selection, in whose place the shards would load. Pick another `out`.")
        manifest = folder.read_manifest(out)
        shards = _shard_files(names, earlier.settings.get("splits", ())) if earlier else set()
        results = _unchanged_results(out, names, manifest) if manifest else set()
        to_come = {folder.TOKENIZER, folder.SKIPPED, *(f"{split}.yaml" for split in splits)}
        if earlier and earlier.key == self.plan.key and not (self._overwrite and manifest):
            to_come = set()  # this run's last step may have been cut short; it compares their content itself
        if foreign := (_shard_files(names, splits) | to_come & set(names)) - shards - results:
            raise foreign_file(f"{out}/{min(foreign)}")
        logs = {f"{WORK}/{name}" for name in storage.list_folder(self.ledger.folder) if name.endswith(SKIP_LOG)}
        configs = {name for name in results if name.endswith(".yaml")}  # without which nothing loads
        return [configs, results - configs, [MANIFEST] if manifest else [], shards | logs]

    def claimed(self) -> None:
        record_inputs(self.ledger.out, self._found.inputs)

    def begin(self, missing: Sequence[Unit], done: list[ShardReceipt]) -> None:
        """What would stop the run at its end is checked now, before hours are spent."""
        preparation, first = self._preparation, self._found.inputs[0]
        Allowed(preparation.options.allow).check_stored(preparation.out, totals(preparation, done)["counts"])
        check_folder_fields(preparation, self.units, done)
        if missing and storage.is_file(f"{preparation.out}/{MANIFEST}"):  # a finished folder that has lost a shard
            storage.remove(f"{preparation.out}/{MANIFEST}")
        if len(missing) > 1 and (absent := absent_fields(preparation, first, preparation.kept)):
            warn(f"`keep`: the first records of {first.name} lack {absent}")

    def to_redo(self, done: dict[int, list[ShardReceipt]]) -> set[int]:
        """The audit checks only some documents. So once it has failed anywhere, nothing from the fast path can stay."""
        if not any(receipt.is_by_reference for chain in done.values() for receipt in chain):
            return set()
        self._preparation = self._preparation.by_reference()
        return {number for number, chain in done.items() if not all(receipt.is_by_reference for receipt in chain)}

    def finish(self, receipts: list[ShardReceipt]) -> dict[str, Any]:
        return finish(self._preparation, self.plan, self.units, receipts, self._found.named)


def _is_whole(stem: str) -> bool:
    files = Description.read(stem + DESCRIPTION).files
    return all((entry := storage.stat(stem + suffix)) and entry.size == files[suffix]["size"] for suffix in files)


def _shard_files(names: Iterable[str], splits: Collection[str]) -> set[str]:
    return {name for name in names if (match := _SHARD_FILE.fullmatch(name)) and match["split"] in splits}


def _unchanged_results(out: str, names: Collection[str], manifest: dict[str, Any]) -> set[str]:
    """The configs and the like that a finished run wrote, unless someone has edited them since."""
    written = {name: facts["xxh3"] for name, facts in manifest["files"].items() if not _SHARD_FILE.fullmatch(name)}
    return {name for name in written if name in names and storage.checksum_of(f"{out}/{name}") == written[name]}

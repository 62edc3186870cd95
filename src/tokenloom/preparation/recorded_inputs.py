"""What a folder has recorded of its inputs, and whether they are still the same.

A plan holds each input's version, which also changes with a `chmod` or a copy. Such an input goes on under the version
that the folder knows it by, once reading it again has given the checksums in the receipts.
"""

import contextlib
import functools
import itertools
from typing import Any

from tokenloom import storage
from tokenloom.arrays import digest
from tokenloom.errors import TokenloomError
from tokenloom.inputs.base import Input
from tokenloom.jobs.ledger import MAKE_IT_ANEW, MANIFEST, WORK, Ledger
from tokenloom.preparation.planning import Preparation, Unit
from tokenloom.preparation.receipts import ShardReceipt
from tokenloom.preparation.tasks import unit_blocks

_VERSION = 1
_INPUTS = f"{WORK}/inputs.json"
_CHECKED = f"{WORK}/same-content.json"  # so that each change costs one reading


def record_inputs(out: str, inputs: list[Input]) -> None:
    listed = [[input.name, input.size, input.version] for input in inputs]
    storage.write_json(f"{out}/{_INPUTS}", {"version": _VERSION, "inputs": listed}, indent=None)


def recorded_inputs(out: str) -> dict[str, list[Any]]:
    """The size and version of each input of the folder's run, by name."""
    if not storage.exists(f"{out}/{_INPUTS}"):
        return {}
    remedy = "Delete it: it serves only to tell which input has changed."
    listed = storage.read_json(f"{out}/{_INPUTS}", _VERSION, {"inputs": [[(str, int)]]}, remedy)["inputs"]
    return {each[0]: each[1:] for each in listed if len(each) == 3}


def how_inputs_differ(out: str, inputs: list[Input]) -> str:
    if not (before := recorded_inputs(out)):
        return "inputs differ"
    now = {input.name: [input.size, input.version] for input in inputs}
    for name in [*now, *before]:
        if before.get(name) != now.get(name):
            change = "is new" if name not in before else "is gone" if name not in now else "has changed"
            return f"inputs differ: {name} {change}"
    return "inputs came in another order"


def as_recorded(preparation: Preparation, inputs: list[Input]) -> list[Input]:
    recorded = recorded_inputs(preparation.out)
    doubtful = {
        input.name: earlier
        for input in inputs
        for size, version in [recorded.get(input.name, (None, ""))]
        if size == input.size and version != input.version and (earlier := input.as_version(version))
    }
    if not doubtful:
        return inputs
    path = f"{preparation.out}/{_CHECKED}"
    checked = {}
    if storage.exists(path):
        checked = storage.read_json(path, _VERSION, {"inputs": {str: [str]}}, MAKE_IT_ANEW)["inputs"]
    versions = {each.name: [doubtful[each.name].version, each.version] for each in inputs if each.name in doubtful}
    if unchecked := {name for name, pair in versions.items() if checked.get(name) != pair}:
        for name in _changed(
            preparation, preparation.plan([doubtful.get(input.name, input) for input in inputs]), unchecked
        ):
            del doubtful[name], versions[name]
        with contextlib.suppress(TokenloomError):  # the folder may be read-only
            storage.write_json(path, {"version": _VERSION, "inputs": versions}, indent=None)
    return [doubtful.get(input.name, input) for input in inputs]


def _changed(preparation: Preparation, units: list[Unit], names: set[str]) -> set[str]:
    """Those of the named inputs that cannot be shown to give what was committed from them."""
    ledger = Ledger(preparation.out, ShardReceipt)
    receipts = ledger.receipts(ledger.names())
    chains = {number: list(chain) for number, chain in itertools.groupby(receipts, lambda receipt: receipt.unit)}
    is_finished = storage.exists(f"{preparation.out}/{MANIFEST}")

    def changed_in(unit: Unit) -> set[str]:
        own, chain = names & {each.input.name for each in unit.ranges}, chains.get(unit.number, [])
        if own and ((is_finished and not (chain and chain[-1].last)) or not _reads_the_same(preparation, unit, chain)):
            return own
        return set()

    return functools.reduce(set.union, storage.overlapped(changed_in, units, len(units) > 1), set())


def _reads_the_same(preparation: Preparation, unit: Unit, chain: list[ShardReceipt]) -> bool:
    if not all(receipt.read and receipt.key == unit.key for receipt in chain):
        return False
    blocks = unit_blocks(preparation, unit)
    for receipt in chain:
        checksums = []
        for placed in blocks:
            checksums.append(placed.raw.checksum)
            place = placed.range_number, placed.block_number + 1
            if not receipt.last and place >= (receipt.cursor.range_number, receipt.cursor.blocks):
                break
        if digest(checksums) != receipt.read:
            return False
    return True

"""The stages that find documents with the same tokens, or the same key.

1. Each unit of the scan finds the copies among its own documents, and deals the others out by their hashes. So a
   partition gets one row from each unit at most for a document, however many copies that has. Where not just the first
   copy stays, one unit ranks all documents before that.
2. Each partition of the hashes tells which documents have the hash of one with a lower rank: their original.
3. Each unit of the scan compares the tokens of its copies with their originals', and reports them in order.
"""

import numpy as np

from tokenloom.arrays import Array, Int64s, firsts_in
from tokenloom.deduplication.copy_rules import CopyRules
from tokenloom.deduplication.recurring import rows_that_may_recur
from tokenloom.deduplication.same_document import are_of_one_record, are_one_stored, file_numbers
from tokenloom.deduplication.signatures import Compared
from tokenloom.scanning.rows import rows_with
from tokenloom.scanning.stages import Exchange, Stage, StageUnit, partition_of
from tokenloom.scanning.stored_tokens import batches_of

_HASHED = np.dtype([("document", "<i8"), ("rank", "<i8"), ("low", "<u8"), ("high", "<u8")])
COPY = np.dtype([("document", "<i8"), ("original", "<i8")])
FOUND = np.dtype([("document", "<i8"), ("duplicate_of", "<i8"), ("similarity", "<f8"), ("kind", "u1")])
KINDS = ("exact", "near", "repeats")
EXACT, NEAR, REPEAT = range(len(KINDS))


class ExactStages:
    """The last stage sends the copies to `found`. Other exchanges have a partition for each of the scan's `units`."""

    def __init__(self, rules: CopyRules, compared: Compared, units: int) -> None:
        self.stream, self.compared, self.units = rules.node.stream, compared, units
        self._rules, self._files = rules, file_numbers(self.stream)
        self._ranks = Exchange("ranks", np.dtype("<i8"), units)
        self._hashed = Exchange("hashed", _HASHED, units)
        self._own_copies, self._copies = Exchange("own copies", COPY, 1), Exchange("copies", COPY, units)
        self.found = Exchange("found", FOUND, 1)

    def stages(self) -> list[Stage]:
        return [*self.grouping(), Stage(self.units, self._report_copies, [self.found])]

    def grouping(self) -> list[Stage]:
        """The last two of these stages deal and group the hashes. Any later one can call `suspects`."""
        ranking = [Stage(self.units, _only_scan, []), Stage(1, self._rank, [self._ranks])]
        grouping = [
            Stage(self.units, self._deal, [self._own_copies, self._hashed]),
            Stage(self.units, self._group, [self._copies]),
        ]
        return grouping if self._rules.first_stays else ranking + grouping

    def _rank(self, unit: StageUnit) -> None:
        for documents, ranks in self._rules.ranks():
            unit.send(self._ranks, ranks, unit.unit_of(documents))

    def ranks_of(self, unit: StageUnit, documents: Int64s) -> Int64s:
        """The ranks of some of the unit's documents. Of copies, the one with the lowest stays."""
        return documents if self._rules.first_stays else unit.read(self._ranks)[documents - unit.documents.start]

    def _deal(self, unit: StageUnit) -> None:
        if self._rules.key is None:
            rows = unit.rows()
            documents, hashes = rows["document"], rows["hash"]
        else:
            documents, hashes = self._rules.hashed_keys(np.arange(unit.documents.start, unit.documents.stop))
        hashed = rows_with(_HASHED, documents, self.ranks_of(unit, documents), *hashes.T)
        places, copies = _copies_among(hashed)
        unit.send(self._own_copies, copies)
        hashed = np.delete(hashed, places)
        unit.send(self._hashed, hashed, partition_of(hashed["low"], self.units))

    def _group(self, unit: StageUnit) -> None:
        _, copies = _copies_among(unit.read(self._hashed))
        unit.send(self._copies, copies, unit.unit_of(copies["document"]))

    def suspects(self, unit: StageUnit) -> Array:
        """Those of the unit's documents that have the hash of an original, in order."""
        own, dealt = unit.read_own(self._own_copies), unit.read(self._copies)
        own["original"] = followed(unit, dealt["document"], dealt["original"], own["original"])
        return in_order(np.concatenate([own, dealt]))

    def confirmed(self, suspects: Array) -> Array:
        """The suspects that have their originals' tokens too."""
        is_equal = np.ones(len(suspects), np.bool_)
        for batch in batches_of(self.stream.lengths_of(suspects["document"])):
            ours, theirs = (
                self.compared.tokens(self.stream.whole(suspects[name][batch])).joined()
                for name in ("document", "original")
            )
            if not (np.array_equal(ours.offsets, theirs.offsets) and np.array_equal(ours.tokens, theirs.tokens)):
                is_equal[batch] = [np.array_equal(ours[each], theirs[each]) for each in range(len(ours))]
        return suspects[is_equal]

    def _report_copies(self, unit: StageUnit) -> None:
        copies = self.confirmed(self.suspects(unit)) if self._rules.key is None else self.suspects(unit)
        self.report(unit, rows_with(FOUND, copies["document"], copies["original"], 1, EXACT))

    def report(self, unit: StageUnit, found: Array) -> None:
        """Send on all the copies among the unit's documents, with those marked that are only listed twice."""
        found = in_order(found)
        pairs = found["document"], found["duplicate_of"]
        found["kind"][are_one_stored(self.stream, self._files, *pairs)] = REPEAT
        if self._rules.key is not None and self.compared.is_masked:
            # The turns of one conversation all have its key.
            found = found[(found["kind"] == REPEAT) | ~are_of_one_record(self.stream, *pairs)]
        unit.send(self.found, found)


def _only_scan(unit: StageUnit) -> None:
    """The first stage cannot deal anything out before the ranks are known."""


def in_order(rows: Array) -> Array:
    return rows.take(np.argsort(rows["document"]))


def followed(unit: StageUnit, sources: Int64s, targets: Int64s, documents: Int64s) -> Int64s:
    """These documents of the unit, with each that is among the `sources` replaced by its target."""
    first = unit.documents.start
    table = np.arange(first, unit.documents.stop)
    table[sources - first] = targets
    return table[documents - first]


def _copies_among(rows: Array) -> tuple[Int64s, Array]:
    """The places of the rows that have the hash of one with a lower rank, and those rows as copies of the lowest."""
    places = rows_that_may_recur(rows["low"])
    places = places[np.lexsort([rows[name][places] for name in ("rank", "high", "low")])]
    rows = rows.take(places)
    is_first = firsts_in(rows["low"], rows["high"])
    originals = rows["document"][is_first][np.cumsum(is_first) - 1]
    return places[~is_first], rows_with(COPY, rows["document"][~is_first], originals[~is_first])

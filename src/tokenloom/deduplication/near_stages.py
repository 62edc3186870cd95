"""The stages that find near copies among the documents that are no exact copies.

A bucket is the documents that share a band. Whether a document stays depends on the earlier ones in its buckets, and so
on theirs. So all documents that buckets link, however indirectly, form a family, and one unit decides a whole family.

While the exact copies are grouped, each unit learns which of its bands recur (`recurring.py`). Then the stages are,
with what each has a unit for:

1. Documents: deal out a row for their share of each bucket. So no partition gets all the documents of a large one.
2. Bands: add up the shares.
3. Documents: link each to the first of each of its buckets.
4. One unit: join the links into families (`families.py`).
5. Documents: deal them out by family.
6. Families: compare (`near_copies.py`).
7. Documents: put the exact copies of a near copy down to the document that stays.
8. Documents: report in order.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tokenloom.arrays import Array, distinct, firsts_in, numbers_in_blocks, ranges, scramble
from tokenloom.deduplication.copy_rules import TIERS
from tokenloom.deduplication.exact_stages import COPY, EXACT, FOUND, NEAR, ExactStages, followed, in_order
from tokenloom.deduplication.families import LINK, families
from tokenloom.deduplication.minhash import NO_BAND
from tokenloom.deduplication.near_copies import CANDIDATE, NEAR_COPY, NearCopies, mapped
from tokenloom.deduplication.recurring import Recurring
from tokenloom.deduplication.signatures import MANY
from tokenloom.scanning.rows import rows_with
from tokenloom.scanning.spool import Spool
from tokenloom.scanning.stages import Exchange, Stage, StageUnit, as_one, joined_rows, partition_of
from tokenloom.storage.files import naming_failures

_BANDED = np.dtype([("document", "<i8"), ("band", "<u8")])
_BUCKET = np.dtype([("band", "<u8"), ("size", "<i8"), ("first", "<i8"), ("name", "<u8")])
_CROWDED = np.dtype([("size", "<i8"), ("band", "<u8"), ("document", "<i8")])

_BLOCK_DOCUMENTS = 1 << 16


class NearStages:
    def __init__(self, exact: ExactStages, threshold: float) -> None:
        self._exact, self._threshold, self._stream, self._units = exact, threshold, exact.stream, exact.units
        self._copies = Exchange("copies by original", COPY, exact.units)
        self._bands, self._banded = Recurring("bands", exact.units, exact.units), Exchange("banded", _BANDED, 1)
        self._shares = Exchange("shares of buckets", _BUCKET, exact.units)
        self._buckets = Exchange("buckets", _BUCKET, exact.units)
        self._links, self._crowded = Exchange("links", LINK, 1), Exchange("crowded", _CROWDED, 1)
        self._heads = Exchange("heads of families", LINK, exact.units)
        self._shared = Exchange("shared shingles", np.dtype("<u8"), 1)
        self._candidates = Exchange("candidates", CANDIDATE, exact.units)
        self._near = Exchange("near", NEAR_COPY, exact.units)
        self._settled = Exchange("settled", FOUND, exact.units)

    def stages(self) -> list[Stage]:
        *ranking, dealing, grouping = self._exact.grouping()
        return [
            *ranking,
            as_one(dealing, Stage(self._units, self._deal_bands, [self._bands.dealt])),
            as_one(grouping, self._bands.stage),
            Stage(self._units, self._deal_shares, [self._copies, self._banded, self._shares]),
            Stage(self._units, self._add_shares, [self._buckets]),
            Stage(self._units, self._link, [self._links, self._crowded]),
            Stage(1, self._join_families, [self._heads, self._shared]),
            Stage(self._units, self._deal_candidates, [self._candidates]),
            Stage(self._units, self._compare, [self._near]),
            Stage(self._units, self._settle, [self._settled]),
            Stage(self._units, self._report, [self._exact.found]),
        ]

    def _deal_bands(self, unit: StageUnit) -> None:
        self._bands.deal(unit, unit.rows()["bands"])

    def _deal_shares(self, unit: StageUnit) -> None:
        suspects = self._exact.suspects(unit)
        copies = self._exact.confirmed(suspects)
        unit.send(self._copies, copies, unit.unit_of(copies["original"]))
        documents, bands = unit.rows()["document"], unit.rows()["bands"]
        recurs = self._bands.may_recur(unit, bands)
        recurs[documents.searchsorted(suspects["document"])] = False
        rows, columns = np.divmod(np.flatnonzero(recurs), bands.shape[1])
        banded = rows_with(_BANDED, documents[rows], bands[rows, columns])
        banded = banded.compress(banded["band"] != NO_BAND)
        banded = banded.take(np.argsort(banded["band"]))
        unit.send(self._banded, banded)
        # A bucket is named after its documents. Two near copies share many bands, and those then count as one bucket.
        names = scramble(banded["document"].astype(np.uint64) + np.uint64(1))
        shares = _added(banded["band"], np.ones(len(banded), np.int64), banded["document"], names)
        unit.send(self._shares, shares, partition_of(shares["band"], self._units))

    def _add_shares(self, unit: StageUnit) -> None:
        shares = unit.read(self._shares)
        shares = shares.take(np.argsort(shares["band"]))
        buckets = _added(shares["band"], shares["size"], shares["first"], shares["name"])
        buckets = buckets.take(np.cumsum(firsts_in(shares["band"])) - 1)
        is_shared = buckets["size"] > 1
        unit.send(self._buckets, buckets.compress(is_shared), unit.unit_of(shares["first"].compress(is_shared)))

    def _members(self, unit: StageUnit) -> tuple[Array, Array]:
        """The unit's documents, once for each band that they share with another, and beside each that band's bucket."""
        banded, buckets = unit.read_own(self._banded), unit.read(self._buckets)  # both in the order of the bands
        begins, ends = (banded["band"].searchsorted(buckets["band"], side) for side in ("left", "right"))
        return banded["document"][ranges(begins, ends - begins)], buckets.repeat(ends - begins)

    def _link(self, unit: StageUnit) -> None:
        documents, buckets = self._members(unit)
        links = rows_with(LINK, documents, buckets["first"]).compress(documents != buckets["first"])
        links = links.take(np.lexsort([links["earlier"], links["document"]]))
        unit.send(self._links, links.compress(firsts_in(links["document"], links["earlier"])))
        if self._exact.compared.is_masked:
            crowded = rows_with(_CROWDED, buckets["size"], buckets["band"], documents)[buckets["size"] >= MANY]
            largest_first = crowded[np.lexsort([crowded["band"], crowded["size"], crowded["document"]])[::-1]]
            unit.send(self._crowded, largest_first[firsts_in(largest_first["document"])])

    def _join_families(self, unit: StageUnit) -> None:
        for heads in families(unit.pieces(self._links), self._stream.num_documents):
            unit.send(self._heads, heads, unit.unit_of(heads["document"]))
        # Documents in a large bucket may owe their likeness to a template that was too rare for the sample to show.
        compared = self._exact.compared
        with _scratch_folder() as folder:
            by_template = mapped(f"{folder}/crowded", unit.pieces(self._crowded), _CROWDED)
            by_template.sort()
            for block in numbers_in_blocks(len(by_template), _BLOCK_DOCUMENTS):
                compared = compared.without_shared(self._stream, by_template["document"][block])
        unit.send(self._shared, compared.shared)

    def _deal_candidates(self, unit: StageUnit) -> None:
        (documents, buckets), heads = self._members(unit), unit.read(self._heads)
        order = np.lexsort([buckets["name"], documents])
        documents, names = documents[order], buckets["name"][order]
        firsts = np.flatnonzero(firsts_in(documents, names))
        documents, names, bands = documents[firsts], names[firsts], np.diff(firsts, append=len(order))
        candidates = rows_with(CANDIDATE, documents, self._exact.ranks_of(unit, documents), names, bands)
        families = followed(unit, heads["document"], heads["earlier"], documents).astype(np.uint64)
        unit.send(self._candidates, candidates, partition_of(scramble(families), self._units))

    def _compare(self, unit: StageUnit) -> None:
        """A family may be of any size, so its rows are sorted by rank through a spool, and read a range at a time."""
        num_ranges, ranks_per_range = TIERS * self._units, self._stream.num_documents // self._units + 1
        with contextlib.closing(Spool(num_ranges)) as by_rank:
            count = 0
            for rows in unit.pieces(self._candidates):
                by_rank.add(rows, rows["rank"] // ranks_per_range)
                count += int(np.count_nonzero(firsts_in(rows["document"])))
            if not count:
                return

            def in_ranges() -> Iterator[Array]:
                return (joined_rows(by_rank.pieces(number), CANDIDATE) for number in range(num_ranges))

            compared = replace(self._exact.compared, shared=unit.read(self._shared))
            with _scratch_folder() as folder, open(f"{folder}/parts", "w+b") as file:
                buckets = mapped(f"{folder}/buckets", (distinct(rows["bucket"]) for rows in in_ranges()), np.uint64)
                buckets.sort()
                finder = NearCopies(self._stream, compared, self._threshold, count, buckets, file)
                for rows in in_ranges():
                    for copies in finder.among(rows.take(np.argsort(rows["rank"]))):
                        unit.send(self._near, copies, unit.unit_of(copies["document"]))

    def _settle(self, unit: StageUnit) -> None:
        near = in_order(unit.read(self._near))
        found = rows_with(FOUND, near["document"], near["duplicate_of"], near["similarity"], NEAR)
        unit.send(self._settled, found, unit.number)
        for copies in unit.pieces(self._copies):
            settled = rows_with(FOUND, copies["document"], copies["original"], 1, EXACT)
            of_near = np.isin(copies["original"], near["document"])
            settled[of_near] = found[near["document"].searchsorted(copies["original"][of_near])]
            settled["document"] = copies["document"]
            unit.send(self._settled, settled, unit.unit_of(copies["document"]))

    def _report(self, unit: StageUnit) -> None:
        self._exact.report(unit, unit.read(self._settled))


def _added(bands: Array, sizes: Array, firsts: Array, names: Array) -> Array:
    """A row for each of these ascending bands, from the columns of its shares."""
    begins = np.flatnonzero(firsts_in(bands))
    totals = np.add.reduceat(sizes, begins), np.minimum.reduceat(firsts, begins), np.add.reduceat(names, begins)
    return rows_with(_BUCKET, bands[begins], *totals)


@contextlib.contextmanager
def _scratch_folder() -> Iterator[str]:
    with (
        naming_failures(tempfile.gettempdir()),
        tempfile.TemporaryDirectory(prefix="tokenloom-", ignore_cleanup_errors=True) as folder,
    ):
        yield folder

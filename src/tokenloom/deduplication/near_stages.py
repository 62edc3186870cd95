"""The stages that find near copies among the documents that are no exact copies.

A bucket is the documents that share a band. Whether a document stays depends on the earlier ones in its buckets, and so
on theirs. So all documents that buckets link, however indirectly, form a family, and one unit decides a whole family.

After the exact copies have been grouped, the stages are, with what each has a unit for:

1. Documents: deal out their bands.
2. Bands: find the buckets.
3. Documents: link each to the first of each of its buckets.
4. One unit: join the links into families. It holds 16 bytes for each document that is in a bucket.
5. Documents: deal them out by family.
6. Families: compare (`near_copies.py`).
7. Documents: put the exact copies of a near copy down to the document that stays.
8. Documents: report in order.
"""

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import BinaryIO

import numpy as np
import numpy.typing as npt

from tokenloom.arrays import Array, Int64s, distinct, firsts_in, numbers_in_blocks, scramble
from tokenloom.deduplication.copy_rules import TIERS
from tokenloom.deduplication.exact_stages import COPY, EXACT, FOUND, NEAR, ExactStages, in_order, may_recur
from tokenloom.deduplication.minhash import NO_BAND
from tokenloom.deduplication.near_copies import CANDIDATE, NEAR_COPY, NearCopies
from tokenloom.deduplication.signatures import MANY
from tokenloom.scanning.rows import rows_with
from tokenloom.scanning.spool import Spool
from tokenloom.scanning.stages import Exchange, Stage, StageUnit, joined_rows, partition_of
from tokenloom.storage.files import naming_failures

_BANDED = np.dtype([("document", "<i8"), ("band", "<u8")])
_MEMBER = np.dtype([("document", "<i8"), ("band", "<u8"), ("size", "<i8"), ("first", "<i8"), ("bucket", "<u8")])
_LINK = np.dtype([("document", "<i8"), ("other", "<i8")])

_BLOCK_DOCUMENTS = 1 << 16


class NearStages:
    def __init__(self, exact: ExactStages, threshold: float) -> None:
        self._exact, self._threshold, self._stream, self._units = exact, threshold, exact.stream, exact.units
        self._copies = Exchange("copies by original", COPY, exact.units)
        self._banded = Exchange("banded", _BANDED, exact.units)
        self._members = Exchange("members", _MEMBER, exact.units)
        self._links, self._crowded = Exchange("links", _LINK, 1), Exchange("crowded", _MEMBER, 1)
        self._heads = Exchange("heads of families", _LINK, exact.units)
        self._shared = Exchange("shared shingles", np.dtype("<u8"), 1)
        self._candidates = Exchange("candidates", CANDIDATE, exact.units)
        self._near = Exchange("near", NEAR_COPY, exact.units)
        self._settled = Exchange("settled", FOUND, exact.units)

    def stages(self) -> list[Stage]:
        return [
            *self._exact.grouping(),
            Stage(self._units, self._deal_bands, [self._copies, self._banded]),
            Stage(self._units, self._find_buckets, [self._members]),
            Stage(self._units, self._link, [self._links, self._crowded]),
            Stage(1, self._join_families, [self._heads, self._shared]),
            Stage(self._units, self._deal_candidates, [self._candidates]),
            Stage(self._units, self._compare, [self._near]),
            Stage(self._units, self._settle, [self._settled]),
            Stage(self._units, self._report, [self._exact.found]),
        ]

    def _deal_bands(self, unit: StageUnit) -> None:
        suspects = self._exact.suspects(unit)
        copies = self._exact.confirmed(suspects)
        unit.send(self._copies, copies, unit.unit_of(copies["original"]))
        signed = unit.rows()
        originals = np.flatnonzero(~np.isin(signed["document"], suspects["document"]))
        for block in numbers_in_blocks(len(originals), _BLOCK_DOCUMENTS // 4):
            rows = signed.take(originals[block])
            banded = rows_with(_BANDED, rows["document"].repeat(rows["bands"].shape[1]), rows["bands"].ravel())
            banded = banded.compress(banded["band"] != NO_BAND)
            unit.send(self._banded, banded, partition_of(banded["band"], self._units))

    def _find_buckets(self, unit: StageUnit) -> None:
        rows = unit.read(self._banded)
        rows = rows.compress(may_recur(rows["band"]))
        rows = rows.take(np.argsort(rows["band"]))
        documents, firsts = rows["document"], np.flatnonzero(firsts_in(rows["band"]))
        sizes = np.diff(firsts, append=len(rows))
        # A bucket is named after its documents. Two near copies share many bands, and those then count as one bucket.
        names = np.add.reduceat(scramble(documents.astype(np.uint64) + np.uint64(1)), firsts)
        of_buckets = (each.repeat(sizes) for each in (sizes, np.minimum.reduceat(documents, firsts), names))
        members = rows_with(_MEMBER, documents, rows["band"], *of_buckets)
        members = members.compress(members["size"] > 1)
        unit.send(self._members, members, unit.unit_of(members["document"]))

    def _link(self, unit: StageUnit) -> None:
        members = unit.read(self._members)
        links = members.take(np.lexsort([members["first"], members["document"]]))
        links = links.compress(firsts_in(links["document"], links["first"]) & (links["document"] != links["first"]))
        unit.send(self._links, rows_with(_LINK, links["document"], links["first"]))
        if self._exact.compared.is_masked:
            crowded = members[members["size"] >= MANY]
            largest_first = crowded[np.lexsort([crowded["band"], crowded["size"], crowded["document"]])[::-1]]
            unit.send(self._crowded, largest_first[firsts_in(largest_first["document"])])

    def _join_families(self, unit: StageUnit) -> None:
        for documents, heads in families(lambda: unit.pieces(self._links)):
            unit.send(self._heads, rows_with(_LINK, documents, heads), unit.unit_of(documents))
        # Documents in a large bucket may owe their likeness to a template that was too rare for the sample to show.
        crowded, compared = unit.read(self._crowded), self._exact.compared
        by_template = crowded["document"][np.lexsort([crowded["document"], crowded["band"], crowded["size"]])]
        for block in numbers_in_blocks(len(by_template), _BLOCK_DOCUMENTS):
            compared = compared.without_shared(self._stream, by_template[block])
        unit.send(self._shared, compared.shared)

    def _deal_candidates(self, unit: StageUnit) -> None:
        members, heads = unit.read(self._members), unit.read(self._heads)
        members = members.take(np.lexsort([members["bucket"], members["document"]]))
        firsts = np.flatnonzero(firsts_in(members["document"], members["bucket"]))
        documents, buckets = members["document"][firsts], members["bucket"][firsts]
        bands = np.diff(firsts, append=len(members))
        candidates = rows_with(CANDIDATE, documents, self._exact.ranks_of(unit, documents), buckets, bands)
        families = heads["other"][heads["document"].searchsorted(documents)].astype(np.uint64)
        unit.send(self._candidates, candidates, partition_of(scramble(families), self._units))

    def _compare(self, unit: StageUnit) -> None:
        """A family may be of any size, so its rows are sorted by rank through a spool, and read a range at a time."""
        ranges, ranks_per_range = TIERS * self._units, self._stream.num_documents // self._units + 1
        with contextlib.closing(Spool(ranges)) as by_rank:

            def spooled(name: str) -> Iterator[Array]:
                return (np.frombuffer(rows, CANDIDATE)[name] for each in range(ranges) for rows in by_rank.pieces(each))

            for rows in unit.pieces(self._candidates):
                by_rank.add(rows, rows["rank"] // ranks_per_range)
            documents, buckets = (distinct_of_all(spooled(name), CANDIDATE[name]) for name in ("document", "bucket"))
            if not len(documents):
                return
            compared = replace(self._exact.compared, shared=unit.read(self._shared))
            with _scratch_file() as file:
                finder = NearCopies(self._stream, compared, self._threshold, documents, buckets, file)
                for rows in (joined_rows(by_rank.pieces(number), CANDIDATE) for number in range(ranges)):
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


@contextlib.contextmanager
def _scratch_file() -> Iterator[BinaryIO]:
    """A temporary file in a folder of its own, so that others can be put beside it."""
    with (
        naming_failures(tempfile.gettempdir()),
        tempfile.TemporaryDirectory(prefix="tokenloom-", ignore_cleanup_errors=True) as folder,
        open(f"{folder}/parts", "w+b") as file,
    ):
        yield file


def distinct_of_all(blocks: Iterable[Array], dtype: npt.DTypeLike) -> Array:
    """`distinct` of values that are too many to hold before their repeats are dropped."""
    known, new, count = np.zeros(0, dtype), [], 0
    for block in blocks:
        new.append(block.copy())
        count += len(block)
        if count > len(known) // 4 + _BLOCK_DOCUMENTS:
            known, new, count = np.concatenate([known, *new]), [], 0
            known.sort()
            known = known[firsts_in(known)]
    return distinct(np.concatenate([known, *new])) if new else known


def families(links: Callable[[], Iterable[Array]]) -> Iterator[tuple[Int64s, Int64s]]:
    """Blocks of all the documents that are linked, in order, each with the lowest that its links lead to.

    `links` gives them in blocks, and is called twice.
    """
    documents = distinct_of_all((block[name] for block in links() for name in ("document", "other")), np.int64)
    parents = np.arange(len(documents))  # a forest in which each has a lower place than its children

    def roots_of(places: Int64s) -> Int64s:
        while not np.array_equal(roots := parents[places], above := parents[roots]):
            parents[places] = above
        return roots

    for block in links():
        ends = np.stack([documents.searchsorted(block["document"]), documents.searchsorted(block["other"])])
        while ends.size:
            ends = roots_of(ends)
            ends = ends[:, ends[0] != ends[1]]
            np.minimum.at(parents, ends.max(axis=0), ends.min(axis=0))
    for places in numbers_in_blocks(len(documents), _BLOCK_DOCUMENTS):
        yield documents[places], documents[roots_of(places)]

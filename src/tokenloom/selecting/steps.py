"""The steps of `select` on one split, from all its documents to the written list. `select.py` sets their order."""

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from tokenloom.arrow_buffers import as_arrow, as_flags, as_numbers
from tokenloom.corpus.document_set import overlap_test
from tokenloom.errors import TokenloomError
from tokenloom.order.permutation import key_of, subkeys
from tokenloom.queries import sql
from tokenloom.queries.expression import Expression, Rankings, sort_keys
from tokenloom.scanning.selection_writer import SelectionWriter
from tokenloom.selecting.asked import Asked
from tokenloom.selecting.clusters import (
    COPIES,
    COUNTS_COPIES,
    KEPT_BEST,
    Clusters,
    DroppedPages,
    best_of,
    is_counted,
    searched_for,
)
from tokenloom.selecting.ordering import IN_GROUP, Listed, ordered
from tokenloom.selecting.repeats import Chosen, Spool, subset, whole_copies
from tokenloom.selecting.run_so_far import SEEN, RunSoFar
from tokenloom.selecting.tally import Tally
from tokenloom.settings.curation import SelectSettings
from tokenloom.shards.columns import spelled_as
from tokenloom.tree.exclusions import has_part_of_a_folder, have_a_shard_in_common
from tokenloom.tree.node import Node
from tokenloom.tree.table import BLOCK_DOCUMENTS, DocumentTable

if TYPE_CHECKING:  # a selection without edits needs no tokenizer
    from tokenloom.selecting.editing import Editor

MAX_REPEAT = 10_000
_SQL_MEMORY = "1GB"  # past it, joins and sorts spill to disk


class Steps:
    """Each step takes blocks of chosen documents, and passes on what it leaves of them."""

    def __init__(
        self,
        node: Node,
        settings: SelectSettings,
        join_keys: list[str],
        tally: Tally,
        rankings: Rankings,
        stack: contextlib.ExitStack,
    ) -> None:
        self._node, self._settings, self._stack, self.table = node, settings, stack, DocumentTable(node)
        self._tally, self._rankings = tally, rankings
        self._unreached: list[str] = []
        given = settings.where, settings.repeat, settings.order_by, settings.group_by, settings.join
        needs_sql = any(each is not None for each in given)
        self._connection: Any = stack.enter_context(sql.connect(memory_limit=_SQL_MEMORY)) if needs_sql else None
        self._joined = None
        if settings.join is not None:
            from tokenloom.queries.join import JoinedColumns  # it loads the readers of all inputs

            self._joined = JoinedColumns(self._connection, settings.join, join_keys, self.table, node)
        self._clusters: Clusters | None = None
        self._kept_best: str | None = None
        self._dropped_pages: DroppedPages | None = None
        self._editor: Editor | None = None
        self.has_parts = node.stream.has_parts

    def count_seen(self, run: RunSoFar) -> None:
        """Add the column `seen`."""
        if self._joined and spelled_as([SEEN], self._joined.names):
            raise TokenloomError(f'Both `state` and the file of `join` give a column "{SEEN}". Rename the file\'s.')
        self.table.added[SEEN] = run.seen.in_stream(self._node.stream)

    def count_copies(self, others: list[Node], scratch: str) -> None:
        """Add the column `copies` if any of these is a result of `duplicates`, unless the user has one of that name."""
        if found := [(other, searched) for other in others if (searched := searched_for(other))]:
            self._clusters = Clusters(self._node, found, scratch)
            self._kept_best = best_of(others)
            stored = [] if is_counted(self._node) else self.table.names
            if not spelled_as([COPIES], [*stored, *(self._joined.names if self._joined else [])]):
                self.table.added[COPIES] = self._clusters.sizes

    def noting_copies(self, blocks: Iterable[Chosen]) -> Iterator[Chosen]:
        """Drops nothing. It notes which documents passed the filter, to count the pages that are lost."""
        for block in blocks:
            if self._clusters:
                self._clusters.see_passing(block.documents)
            yield block

    def notes(self) -> dict[str, Any]:
        """What is stored with the selection. It has no "key", so `select` runs again even where its result is there."""
        notes = {
            "unmatched_documents": self._joined and self._joined.unmatched,
            "lost_pages": self._clusters and self._clusters.count_lost(),
            "dropped_with_copies": (self._dropped_pages and self._dropped_pages.count()) or None,
            "unreached": self._unreached or None,
            KEPT_BEST: self._kept_best,
            COUNTS_COPIES: COPIES in self.table.added or None,
        }
        notes |= self._editor.notes() if self._editor else {}
        return self._tally.summary() | {name: value for name, value in notes.items() if value is not None}

    def all_documents(self, seed: int) -> Iterator[Chosen]:
        before = 0
        for number, source in enumerate(self._node.sources()):
            key = key_of("select", seed, source.stream.fingerprint)
            for first in range(0, source.num_documents, BLOCK_DOCUMENTS):
                end = min(first + BLOCK_DOCUMENTS, source.num_documents)
                numbers, lengths = np.arange(first, end), source.stream.slice(first, end).document_lengths()
                yield Chosen(number, before + numbers, lengths, np.ones_like(numbers), subkeys(key, numbers))
            before += source.num_documents

    def edit(self, blocks: Iterable[Chosen], edits: list[Asked], scratch: str) -> Iterator[Chosen]:
        from tokenloom.selecting.editing import Editor

        joins = self._settings.group_by is not None
        self._editor = Editor(self._node, edits, self._settings.tokenizer, joins, scratch)
        self.table.measured = edited = self._editor.edited
        changed, emptied = (self._tally.cause(name, always_shown=False) for name in ("edits", "nothing left"))

        def step(block: Chosen) -> Chosen:
            lengths = edited.lengths_of(block.documents)
            block, lengths = emptied.apply(block, lengths > 0), lengths[lengths > 0]
            changed.tokens += int((lengths - block.lengths).sum())
            return block._replace(lengths=lengths)

        return _stepped(step, blocks)

    def where(self, blocks: Iterable[Chosen], text: str) -> Iterator[Chosen]:
        expression = self._expression("where", text, pa.bool_())
        false, null = self._tally.cause("--where"), self._tally.cause("--where is null", always_shown=False)
        self._dropped_pages = dropped_pages = DroppedPages(self._node, text)

        def step(block: Chosen) -> Chosen:
            values = expression.evaluate(block.documents)
            is_true, is_known = as_flags(values), as_flags(values.is_valid())
            dropped_pages.see(block.documents[~(is_true & is_known)])
            return false.apply(null.apply(block, is_known), is_true[is_known])

        return _stepped(step, blocks)

    def is_reached_by(self, asked: Asked) -> bool:
        """Whether it was found in data that has any shard of this held-out split. The notes say if it missed some."""
        is_reached = have_a_shard_in_common(asked.found, self._node)
        if is_reached and not has_part_of_a_folder(asked.found, self._node):
            return True
        if asked.option in ("cut", "replace"):
            raise TokenloomError(
                f'it was not searched for "{asked.found.name}", so it would still hold that text. '
                'Search again with `split="all"`.'
            )
        self._unreached.append(asked.found.name)
        return is_reached

    def without(self, blocks: Iterable[Chosen], asked: Asked) -> Iterator[Chosen]:
        asked.check_reaches(self._node)
        holds, cause = overlap_test(self._node.stream, asked.found.stream), self._tally.cause(asked.flag)
        return _stepped(lambda block: cause.apply(block, ~holds(block.documents)), blocks)

    def repeat(self, blocks: Iterable[Chosen], text: str) -> Iterator[Chosen]:
        expression = self._expression("repeat", text, pa.float64())
        dropped, added = self._tally.cause("--repeat below 1", always_shown=False), self._tally.cause("--repeat")

        def step(block: Chosen) -> Chosen:
            values = expression.evaluate(block.documents)
            repeats = as_numbers(values)
            is_fit = as_flags(values.is_valid()) & (repeats >= 0) & (repeats <= MAX_REPEAT)
            if not is_fit.all():
                place = int(np.argmin(is_fit))
                value = values[place].as_py()
                remedy = f"coalesce({text}, 1)" if value is None else f"least(greatest({text}, 0), {MAX_REPEAT})"
                raise TokenloomError(
                    f"`repeat` gives {'null' if value is None else value} for document {block.documents[place]:,}, "
                    f"and must give 0 to {MAX_REPEAT:,}. Say what such documents get, as in: {remedy}"
                )
            copies = whole_copies(repeats, block.keys)
            return added.apply(dropped.apply(block, copies > 0), copies[copies > 0])

        return _stepped(step, blocks)

    def subset(self, blocks: Iterable[Chosen], tokens: int) -> Iterator[Chosen]:
        cause = self._tally.cause("--tokens")
        for block, copies in subset(self._spool(blocks), tokens):
            yield cause.apply(block, copies)

    def write(self, blocks: Iterable[Chosen], writer: SelectionWriter) -> None:
        order_by, group_by = self._settings.order_by, self._settings.group_by
        group = None if group_by is None else self._expression("group_by", str(group_by), None)
        grouped = self._tally.cause("--group-by", always_shown=group is not None)

        def add(listed: Listed) -> None:
            if self._editor:
                self._editor.choose(listed.documents, listed.lengths)
            firsts = np.flatnonzero(listed.lengths != IN_GROUP)
            grouped.documents -= len(listed.documents) - len(firsts)
            documents = listed.documents[firsts]
            joined = None if listed.joined is None else listed.joined.take(as_arrow(firsts))
            if self._joined and joined is None:
                joined = self._joined.rows(documents)
            columns = {} if joined is None else {name: joined[name] for name in joined.column_names}
            columns |= {name: as_arrow(values(documents)) for name, values in self.table.added.items()}
            writer.add(documents, pa.table(columns) if columns else None, listed.lengths[firsts])

        keys = []
        if order_by is not None:
            keys = sort_keys(self._connection, self.table, str(order_by), self._joined, self._rankings)
        add(Listed(*np.zeros((2, 0), np.int64)))  # so that an empty selection has its columns too
        blocks = map(self._tally.keep, blocks)
        spool = self._spool(blocks) if self._settings.repeat is not None or keys or group else None
        if spool and (spool.has_copies or keys or group):
            final = ordered(spool, self._connection, keys, group, is_joined=self._joined is not None)
        else:
            final = (Listed(block.documents, block.lengths) for block in spool or blocks)
        for listed in final:
            add(listed)
        if self._editor and (edits := self._editor.finish()):
            writer.keep_edits(edits)

    def _spool(self, blocks: Iterable[Chosen]) -> Spool:
        return Spool(self._stack.enter_context(tempfile.TemporaryFile()), blocks)

    def _expression(self, name: str, text: str, result: pa.DataType | None) -> Expression:
        return Expression(self._connection, self.table, name, text, result, self._joined, self._rankings)


def _stepped(step: Callable[[Chosen], Chosen], blocks: Iterable[Chosen]) -> Iterator[Chosen]:
    return (step(block) for block in blocks if len(block.documents))

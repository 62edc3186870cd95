"""`tl.select`: one pass over the table of documents, a block at a time. Only edits read any token."""

import contextlib
import functools
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from tokenloom import storage
from tokenloom.arrays import Array, offsets_of
from tokenloom.arrow_buffers import as_arrow, as_flags
from tokenloom.datasets.dataset import Dataset
from tokenloom.errors import TokenloomError, check_integer, warn
from tokenloom.jobs.job import run_job
from tokenloom.loading.held_out import HeldOut, held_out_of, refuse_all_splits, same_split_of
from tokenloom.loading.load import load, load_node
from tokenloom.order.permutation import key_of, subkeys
from tokenloom.quantities import parse_count
from tokenloom.queries import sql
from tokenloom.queries.expression import Expression, Rankings, mentioned_columns, sort_keys
from tokenloom.scanning.recording import step_of
from tokenloom.scanning.selection_job import SelectionJob, ledger_for, plan_key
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
from tokenloom.selecting.run_so_far import SEEN, RunSoFar, warn_of_stored_seen
from tokenloom.settings import RunSettings
from tokenloom.settings.curation import SelectSettings
from tokenloom.settings.datasets import Loadable
from tokenloom.settings.declare import takes_arguments_of
from tokenloom.shards.columns import spelled_as
from tokenloom.tree.exclusions import have_a_shard_in_common
from tokenloom.tree.node import Node
from tokenloom.tree.table import BLOCK_DOCUMENTS, DocumentTable, as_numbers

if TYPE_CHECKING:  # a selection without edits needs no tokenizer
    from tokenloom.selecting.editing import Editor

MAX_REPEAT = 10_000
_PERCENTILE_BOUND = re.compile(r"percentile\s*\(.*?\)\s*(?:[<>]=?|between)\s*(\d+\.?\d*)", re.IGNORECASE)
_SQL_MEMORY = "1GB"  # past it, joins and sorts spill to disk


@takes_arguments_of(SelectSettings)
def select(settings: SelectSettings) -> Dataset:
    """Choose, edit, repeat and subsample documents, without a copy of their tokens. `tl.info` tells what each step did.

    The steps are the edits (`cut`, `replace` and `mask`), `where`, `without`, `repeat`, `tokens`, `order_by` and
    `group_by`, in this order. A weighted blend keeps its weights. Where `without` is a result of `duplicates`, the
    column `copies` counts each document and the copies that it had. With `out` and no `split`, the held-out splits take
    the same steps, but for `repeat` and `tokens`.
    """
    where, repeat, without, join, on = settings.where, settings.repeat, settings.without, settings.join, settings.on
    if join is None and on is not None:
        raise TokenloomError("`join` and `on` go together: `on` names the column that the file and the dataset share.")
    if settings.state is None and settings.run is not None:
        raise TokenloomError("`run` and `state` go together: `run` names what the run of `state` trains on.")
    seed, out = check_integer("seed", settings.seed), settings.out
    budget = None if settings.tokens is None else parse_count("`tokens`", settings.tokens)
    if budget == 0:
        raise TokenloomError("`tokens` must be above 0.")
    # A pass over a mapped index would leave all of it in this process's memory.
    node = load_node(settings.data, **settings.opening, mmap=out is None)
    named = [*_edits_asked(settings), *(("without", each, "") for each in _as_list(without))]
    loaded = [load_node(given, mmap=False) for _, given, _ in named]
    keys = [key.strip() for key in on.split(",")] if isinstance(on, str) else list(on or ())
    run = None if settings.state is None else RunSoFar(settings, node)
    step = step_of("select", settings, node)
    tally = _Tally(node)
    refuse_all_splits(settings.split, node)
    held_out = held_out_of(settings.data, node, settings.split, settings.dtype, mmap=False) if out else HeldOut()
    uses_sql = any(text is not None for text in (where, repeat, settings.order_by, settings.group_by))
    rankings: Rankings = {}

    def take_steps(steps: _Steps, split: str | None, scratch: str, writer: SelectionWriter) -> dict[str, Any]:
        """`repeat` and `tokens` say how much to train on, so they pass over a held-out `split`."""
        asked = [
            Asked(option, same_split_of(given, found, split) if split else found, text)
            for (option, given, text), found in zip(named, loaded, strict=True)
        ]
        if run:
            steps.count_seen(run)
        steps.count_copies([each.found for each in asked if each.option == "without"], scratch)
        asked = [each for each in asked if not split or steps.is_reached_by(each)]
        # To take one part out of a joined document is an edit too.
        edits = [each for each in asked if each.option != "without" or steps.has_parts]
        blocks = steps.all_documents(seed)
        if edits or settings.group_by is not None:
            blocks = steps.edit(blocks, edits, settings, scratch)
        if where is not None:
            blocks = steps.where(blocks, str(where))
        blocks = steps.noting_copies(blocks)
        for each in asked:
            if each not in edits:
                blocks = steps.without(blocks, each)
        if repeat is not None and not split:
            blocks = steps.repeat(blocks, str(repeat))
        if budget is not None and not split:
            blocks = steps.subset(blocks, budget)
        steps.write(blocks, writer, settings)
        if steps.has_read_origins:
            writer.rests_on_origins()
        # No key: that would take the selection for finished, whatever has become of the joined files.
        return steps.tally.summary() | steps.notes()

    def choose_held_out(split: str, scratch: str, writer: SelectionWriter) -> dict[str, Any]:
        _refuse_numbers([str(where or ""), *(key.partition("=")[0] for key in keys)])
        part = held_out.splits[split]
        with contextlib.ExitStack() as stack:
            steps = _Steps(part, _Tally(part), stack, uses_sql, rankings, join, keys)
            return take_steps(steps, split, tempfile.mkdtemp(dir=scratch), writer)

    def choose(writer: SelectionWriter, scratch: str) -> dict[str, Any]:
        with contextlib.ExitStack() as stack:
            notes = take_steps(_Steps(node, tally, stack, uses_sql, rankings, join, keys), None, scratch, writer)
            missing = dict(held_out.missing)
            for split, part in held_out.splits.items():
                try:
                    writer.add_split(split, part, functools.partial(choose_held_out, split, scratch))
                except TokenloomError as error:  # such as a column that only the training split has
                    if isinstance(error.__cause__, OSError):  # a full disk says nothing of the split
                        raise
                    missing[split] = str(error)
            writer.leave_out_splits(missing)
        return notes | ({"run": run.notes} if run else {})

    folder = None if out is None else storage.absolute(out)
    key = plan_key(node, "select", step.key)
    with ledger_for(folder) as ledger:
        selection = run_job(SelectionJob(node, folder, ledger, step, key, choose), RunSettings(), settings.overwrite)
    assert selection is not None
    tally.warn_of_surprises(budget, run)
    warn_of_stored_seen(node, settings)
    tally.warn_of_percents(str(where or ""))
    return selection if out is None or isinstance(settings.data, Dataset) else load(out)


def _as_list(given: Any) -> list[Loadable]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def _edits_asked(settings: SelectSettings) -> Iterator[tuple[str, Loadable, str]]:
    """Each one's option, selection and new text."""
    yield from (("cut", each, "") for each in _as_list(settings.cut))
    for pair in _as_list(settings.replace):
        if not (isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[1], str)):
            raise TokenloomError('`replace` takes a list of pairs of a selection and a text, like [(hits, "<EMAIL>")].')
        if pair[1] != pair[1].encode(errors="replace").decode():
            raise TokenloomError(f"`replace`: the text {pair[1]!a} is not valid Unicode.")
        yield "replace", pair[0], pair[1]
    yield from (("mask", each, "") for each in _as_list(settings.mask))


def _refuse_numbers(texts: list[str]) -> None:
    if columns := mentioned_columns(" ".join(texts), ["document", "parent_document"]):
        raise TokenloomError(
            f"its documents were chosen by the column {columns[0]}, which each split counts by itself."
        )


@dataclass
class _Cause:
    name: str  # stored with the selection, as the command's flags spell it
    always_shown: bool
    documents: int = 0  # the change, so negative for what was dropped
    tokens: int = 0

    def apply(self, block: Chosen, copies: Array) -> Chosen:
        """`copies` is the new number for each document, or whether it stays."""
        copies = np.where(copies, block.copies, 0) if copies.dtype == np.bool_ else copies
        change = copies - block.copies
        if not change.any():
            return block
        self.documents += int(change.sum())
        self.tokens += int(change @ block.lengths)
        return block.with_copies(copies)


class _Tally:
    """What each step took away or added, and what is left of each source."""

    def __init__(self, node: Node) -> None:
        self._node, self._sources = node, node.sources()
        self._causes: list[_Cause] = []
        self._tokens = [0] * len(self._sources)

    def cause(self, name: str, always_shown: bool = True) -> _Cause:
        self._causes.append(_Cause(name, always_shown))
        return self._causes[-1]

    def keep(self, block: Chosen) -> Chosen:
        self._tokens[block.source] += int(block.copies @ block.lengths)
        return block

    def summary(self) -> dict[str, Any]:
        shown = [each for each in self._causes if each.always_shown or each.documents or each.tokens]
        steps = [{"cause": each.name, "documents": each.documents, "tokens": each.tokens} for each in shown]
        return {"steps": steps}

    def warn_of_percents(self, where: str) -> None:
        """Only if the filter passed all or nothing, since it may have scaled the percentile itself."""
        bounds = [bound for bound in map(float, _PERCENTILE_BOUND.findall(where)) if bound > 1]
        dropped, unknown = (
            -sum(each.documents for each in self._causes if each.name == name)
            for name in ("--where", "--where is null")
        )
        if bounds and dropped in (0, self._node.num_documents - unknown):
            warn(
                f"`where` keeps {'no' if dropped else 'every'} document. A percentile goes from 0 to 1, "
                f"so write {bounds[0] / 100:g} for {bounds[0]:g}%."
            )

    def warn_of_surprises(self, budget: int | None, run: RunSoFar | None) -> None:
        if budget is not None and sum(self._tokens) < budget:
            warn(f"`tokens` asks for {budget:,}, but there are only {sum(self._tokens):,}, so all of them are kept.")
        mix = self._node.mix()
        starts = offsets_of([source.num_documents for source in self._sources])
        is_left = {int(start) for start, tokens in zip(starts, self._tokens, strict=False) if tokens}
        current = max(start for start, _ in mix.stages if start <= (run.tokens if run else 0))
        to_come = [shares for start, shares in mix.stages if start >= current]
        drawn = [source for n, source in enumerate(mix.sources) if any(shares[n] for shares in to_come)]
        emptied = [source.name for source in drawn if not is_left.issuperset(source.first_documents)]
        if emptied and any(self._tokens):
            remedy = "give that weight 0 in the blend, and select again"
            if run:  # whose weights so far cannot change
                remedy = "select from each other source by itself, with the blend as `run`"
            warn(
                f"Nothing is left of {', '.join(emptied)}, so this selection can be subtracted but not sampled. "
                f"To train on it, {remedy}."
            )


class _Steps:
    """Each step takes blocks of chosen documents, and passes on what it leaves of them."""

    def __init__(
        self,
        node: Node,
        tally: _Tally,
        stack: contextlib.ExitStack,
        uses_sql: bool,
        rankings: Rankings,
        join: storage.PathLike | None,
        keys: list[str],
    ) -> None:
        self._node, self._stack, self.table = node, stack, DocumentTable(node)
        self.tally, self._rankings = tally, rankings
        self._unreached: list[str] = []
        needs_sql = uses_sql or join is not None
        self._connection: Any = stack.enter_context(sql.connect(memory_limit=_SQL_MEMORY)) if needs_sql else None
        self._joined = None
        if join is not None:
            from tokenloom.queries.join import JoinedColumns  # it loads the readers of all inputs

            self._joined = JoinedColumns(self._connection, join, keys, self.table, node)
        self._join_has_read_origins = self.table.has_read_origins
        self._clusters: Clusters | None = None
        self._kept_best: str | None = None
        self._dropped_pages: DroppedPages | None = None
        self._editor: Editor | None = None
        self.has_parts = node.stream.has_parts

    @property
    def has_read_origins(self) -> bool:
        return self._join_has_read_origins or self.table.has_read_origins

    def count_seen(self, run: RunSoFar) -> None:
        if self._joined and spelled_as([SEEN], self._joined.names):
            raise TokenloomError(f'Both `state` and the file of `join` give a column "{SEEN}". Rename the file\'s.')
        self.table.added[SEEN] = run.seen.in_stream(self._node.stream)

    def count_copies(self, others: list[Node], scratch: str) -> None:
        """A user's own column of that name takes the place of `copies`."""
        if found := [(other, searched) for other in others if (searched := searched_for(other))]:
            self._clusters = Clusters(self._node, found, scratch)
            self._kept_best = best_of(others)
            users = [
                *([] if is_counted(self._node) else self.table.names),
                *(self._joined.names if self._joined else []),
            ]
            if not spelled_as([COPIES], users):
                self.table.added[COPIES] = self._clusters.sizes

    def noting_copies(self, blocks: Iterable[Chosen]) -> Iterator[Chosen]:
        for block in blocks:
            if self._clusters:
                self._clusters.see_passing(block.documents)
            yield block

    def notes(self) -> dict[str, Any]:
        notes = {
            "unmatched_documents": self._joined and self._joined.unmatched,
            "lost_pages": self._clusters and self._clusters.count_lost(),
            "dropped_with_copies": (self._dropped_pages and self._dropped_pages.count()) or None,
            "unreached": self._unreached or None,
            KEPT_BEST: self._kept_best,
            COUNTS_COPIES: COPIES in self.table.added or None,
        }
        notes |= self._editor.notes() if self._editor else {}
        return {name: value for name, value in notes.items() if value is not None}

    def all_documents(self, seed: int) -> Iterator[Chosen]:
        before = 0
        for number, source in enumerate(self._node.sources()):
            key = key_of("select", seed, source.stream.fingerprint)
            for first in range(0, source.num_documents, BLOCK_DOCUMENTS):
                end = min(first + BLOCK_DOCUMENTS, source.num_documents)
                numbers, lengths = np.arange(first, end), source.stream.slice(first, end).document_lengths()
                yield Chosen(number, before + numbers, lengths, np.ones_like(numbers), subkeys(key, numbers))
            before += source.num_documents

    def edit(
        self, blocks: Iterable[Chosen], edits: list[Asked], settings: SelectSettings, scratch: str
    ) -> Iterator[Chosen]:
        from tokenloom.selecting.editing import Editor

        self._editor = Editor(self._node, edits, settings.tokenizer, settings.group_by is not None, scratch)
        self.table.measured = edited = self._editor.edited
        changed, emptied = (self.tally.cause(name, always_shown=False) for name in ("edits", "nothing left"))

        def step(block: Chosen) -> Chosen:
            lengths = edited.lengths_of(block.documents)
            block, lengths = emptied.apply(block, lengths > 0), lengths[lengths > 0]
            changed.tokens += int((lengths - block.lengths).sum())
            return block._replace(lengths=lengths)

        return _stepped(step, blocks)

    def where(self, blocks: Iterable[Chosen], text: str) -> Iterator[Chosen]:
        expression = self._expression("where", text, pa.bool_())
        false, null = self.tally.cause("--where"), self.tally.cause("--where is null", always_shown=False)
        self._dropped_pages = dropped_pages = DroppedPages(self._node, text)

        def step(block: Chosen) -> Chosen:
            values = expression.evaluate(block.documents)
            is_true, is_known = as_flags(values), as_flags(values.is_valid())
            dropped_pages.see(block.documents[~(is_true & is_known)])
            return false.apply(null.apply(block, is_known), is_true[is_known])

        return _stepped(step, blocks)

    def is_reached_by(self, asked: Asked) -> bool:
        """Whether it was found in data that has any shard of this held-out split. If not, the notes say so."""
        if have_a_shard_in_common(asked.found, self._node):
            return True
        if asked.option in ("cut", "replace"):
            raise TokenloomError(
                f'it was not searched for "{asked.found.name}", so it would still hold that text. '
                'Search again with `split="all"`.'
            )
        self._unreached.append(asked.found.name)
        return False

    def without(self, blocks: Iterable[Chosen], asked: Asked) -> Iterator[Chosen]:
        asked.check_reaches(self._node)
        holds, cause = self._node.stream.matches(asked.found.stream), self.tally.cause(asked.flag)
        return _stepped(lambda block: cause.apply(block, ~holds(block.documents)), blocks)

    def repeat(self, blocks: Iterable[Chosen], text: str) -> Iterator[Chosen]:
        expression = self._expression("repeat", text, pa.float64())
        dropped, added = self.tally.cause("--repeat below 1", always_shown=False), self.tally.cause("--repeat")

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
        cause = self.tally.cause("--tokens")
        for block, copies in subset(self._spool(blocks), tokens):
            yield cause.apply(block, copies)

    def write(self, blocks: Iterable[Chosen], writer: SelectionWriter, settings: SelectSettings) -> None:
        order_by, group_by = settings.order_by, settings.group_by
        group = None if group_by is None else self._expression("group_by", str(group_by), None)
        grouped = self.tally.cause("--group-by", always_shown=group is not None)

        def add(listed: Listed) -> None:
            if self._editor:
                self._editor.choose(listed.documents, listed.lengths)
            firsts = np.flatnonzero(listed.lengths != IN_GROUP)
            grouped.documents -= len(listed.documents) - len(firsts)
            documents, joined = (
                listed.documents[firsts],
                None if listed.joined is None else listed.joined.take(as_arrow(firsts)),
            )
            if self._joined and joined is None:
                joined = self._joined.rows(documents)
            columns = {} if joined is None else {name: joined[name] for name in joined.column_names}
            columns |= {name: as_arrow(values(documents)) for name, values in self.table.added.items()}
            writer.add(documents, pa.table(columns) if columns else None, listed.lengths[firsts])

        keys = (
            []
            if order_by is None
            else sort_keys(self._connection, self.table, str(order_by), self._joined, self._rankings)
        )
        add(Listed(*np.zeros((2, 0), np.int64)))  # so that an empty selection has its columns too
        blocks = map(self.tally.keep, blocks)
        spool = self._spool(blocks) if settings.repeat is not None or keys or group else None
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

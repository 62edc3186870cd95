"""`tl.select`: one pass over the table of documents, a block at a time. Only edits read any token."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from tokenloom import storage
from tokenloom.datasets.dataset import Dataset
from tokenloom.errors import TokenloomError, check_integer
from tokenloom.jobs.job import run_job
from tokenloom.loading.held_out import HeldOut, held_out_of, refuse_all_splits, same_split_of
from tokenloom.loading.load import load, load_node
from tokenloom.quantities import parse_count
from tokenloom.queries.expression import Rankings, mentioned_columns
from tokenloom.scanning.recording import step_of
from tokenloom.scanning.selection_job import SelectionJob, ledger_for, plan_key
from tokenloom.scanning.selection_writer import SelectionWriter
from tokenloom.selecting.asked import Asked
from tokenloom.selecting.run_so_far import RunSoFar, warn_of_stored_seen
from tokenloom.selecting.steps import Steps
from tokenloom.selecting.tally import Tally
from tokenloom.settings import RunSettings
from tokenloom.settings.curation import SelectSettings
from tokenloom.settings.datasets import Loadable
from tokenloom.settings.declare import takes_arguments_of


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
    keys = _keys_in(on)
    run = None if settings.state is None else RunSoFar(settings, node)
    step = step_of("select", settings, node)
    tally = Tally(node)
    refuse_all_splits(settings.split, node)
    held_out = held_out_of(settings.data, node, settings.split, settings.dtype, mmap=False) if out else HeldOut()
    rankings: Rankings = {}  # shared, so that a held-out split is cut at the training split's percentiles

    def take_steps(steps: Steps, split: str | None, scratch: str, writer: SelectionWriter) -> dict[str, Any]:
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
            blocks = steps.edit(blocks, edits, scratch)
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
        steps.write(blocks, writer)
        if steps.table.has_read_origins:
            writer.rests_on_origins()
        return steps.notes()

    def choose_held_out(split: str, scratch: str, writer: SelectionWriter) -> dict[str, Any]:
        if column := numbering_used(where, on):
            raise TokenloomError(
                f"its documents were chosen by the column {column}, which each split counts by itself."
            )
        part = held_out.splits[split]
        with contextlib.ExitStack() as stack:
            steps = Steps(part, settings, keys, Tally(part), rankings, stack)
            return take_steps(steps, split, tempfile.mkdtemp(dir=scratch), writer)

    def choose(writer: SelectionWriter, scratch: str) -> dict[str, Any]:
        with contextlib.ExitStack() as stack:
            notes = take_steps(Steps(node, settings, keys, tally, rankings, stack), None, scratch, writer)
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


def _keys_in(on: str | Sequence[str] | None) -> list[str]:
    return [key.strip() for key in on.split(",")] if isinstance(on, str) else list(on or ())


def numbering_used(where: str | None, on: str | Sequence[str] | None) -> str | None:
    """A column of document numbers by which these arguments choose. In other data, those mean other documents."""
    texts = [str(where or ""), *(key.partition("=")[0] for key in _keys_in(on))]
    return next(iter(mentioned_columns(" ".join(texts), ["document", "parent_document"])), None)

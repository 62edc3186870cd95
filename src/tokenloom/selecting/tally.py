"""What each step of `select` removed or added: for the summary, and for warnings about a surprising result."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenloom.arrays import Array, offsets_of
from tokenloom.errors import warn
from tokenloom.selecting.repeats import Chosen
from tokenloom.selecting.run_so_far import RunSoFar
from tokenloom.tree.node import Node

_PERCENTILE_BOUND = re.compile(r"percentile\s*\(.*?\)\s*(?:[<>]=?|between)\s*(\d+\.?\d*)", re.IGNORECASE)


@dataclass
class Cause:
    """One line of the summary: a reason for which documents were dropped or added, with the totals."""

    name: str  # stored with the selection, as the command's flags spell it
    always_shown: bool
    documents: int = 0  # the change, so negative for what was dropped
    tokens: int = 0

    def apply(self, block: Chosen, copies: Array) -> Chosen:
        """The block after this cause, which is counted. `copies` is each document's new number, or whether it stays."""
        copies = np.where(copies, block.copies, 0) if copies.dtype == np.bool_ else copies
        change = copies - block.copies
        if not change.any():
            return block
        self.documents += int(change.sum())
        self.tokens += int(change @ block.lengths)
        return block.with_copies(copies)


class Tally:
    """What each step took away or added, and what is left of each source."""

    def __init__(self, node: Node) -> None:
        self._node, self._sources = node, node.sources()
        self._causes: list[Cause] = []
        self._tokens = [0] * len(self._sources)

    def cause(self, name: str, always_shown: bool = True) -> Cause:
        self._causes.append(Cause(name, always_shown))
        return self._causes[-1]

    def keep(self, block: Chosen) -> Chosen:
        self._tokens[block.source] += int(block.copies @ block.lengths)
        return block

    def summary(self) -> dict[str, Any]:
        shown = [each for each in self._causes if each.always_shown or each.documents or each.tokens]
        steps = [{"cause": each.name, "documents": each.documents, "tokens": each.tokens} for each in shown]
        return {"steps": steps}

    def warn_of_percents(self, where: str) -> None:
        """Warn of `percentile(x) > 70`, but only if it passed all or nothing, as the filter may scale it itself."""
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

"""What each step of `select` took away or added, and what is left of each source."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenloom.arrays import Array, offsets_of
from tokenloom.errors import warn
from tokenloom.selecting.copies import Chosen
from tokenloom.tree.node import Node


@dataclass
class Cause:
    name: str  # stored with the selection, as the flags of its `made_by` command spell it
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


class Tally:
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
        shown = [each for each in self._causes if each.always_shown or each.documents]
        steps = [{"cause": each.name, "documents": each.documents, "tokens": each.tokens} for each in shown]
        return {"steps": steps}

    def warn_of_surprises(self, budget: int | None) -> None:
        if budget is not None and sum(self._tokens) < budget:
            warn(f"`tokens` asks for {budget:,}, but there are only {sum(self._tokens):,}, so all of them are kept.")
        mix = self._node.mix()
        starts = offsets_of([source.num_documents for source in self._sources])
        is_left = {int(start) for start, tokens in zip(starts, self._tokens, strict=False) if tokens}
        drawn = [source for n, source in enumerate(mix.sources) if any(shares[n] for _, shares in mix.stages)]
        emptied = [source.name for source in drawn if not is_left.issuperset(source.first_documents)]
        if emptied and any(self._tokens):
            warn(
                f"Nothing is left of {', '.join(emptied)}, so this selection can be subtracted but not sampled. "
                "To train on it, give that weight 0 in the blend, and select again."
            )

"""From lengths to texts: the prompts, the prefixes that they share, and answers for the tools that want them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tokenloom.arrays import Array, Int64s, scramble
from tokenloom.order.interleaving import Interleaving
from tokenloom.order.permutation import key_of, permute
from tokenloom.prompting.corpora import Corpus, Weighted
from tokenloom.prompting.formats import PromptRecord
from tokenloom.prompting.places import OPENING_TOKENS, Fitted, PlacePicker, Request, warn_of_wrapping
from tokenloom.prompting.server import Server
from tokenloom.prompting.shared_prefixes import Branch, levels_of


class Workload(NamedTuple):
    records: list[PromptRecord]
    sources: list[str]
    shared_prefix_rate: float
    disputed: int  # prompts that the rival counts differently


@dataclass(frozen=True)
class Cutter:
    server: Server
    rival: Server | None
    corpora: Weighted
    seed: int
    distinct: bool
    prefix_len: int
    num_prefixes: int
    tree: Branch | None  # in place of those two

    def cut(self, input_lens: Int64s, output_lens: Int64s, keep_ids: bool, answering: Server | None) -> Workload:
        count, cut, blocks = len(input_lens), {}, []
        for number, request, (text, ids) in self._along(self.tree) if self.tree else self._apart(input_lens):
            cut[number] = text, ids if keep_ids else None, request.corpus, request.is_disputed
            blocks.append(_block_hashes(ids))
        texts, all_ids, corpora, disputes = zip(*(cut[number] for number in range(count)), strict=True)
        answers = self._answers(answering, corpora, output_lens) if answering else [None] * count
        records = list(map(PromptRecord, texts, input_lens.tolist(), output_lens.tolist(), all_ids, answers))
        hashes = np.sort(np.concatenate(blocks))
        reused = OPENING_TOKENS * int(np.count_nonzero(hashes[1:] == hashes[:-1]))
        return Workload(records, [each.name for each in corpora], reused / int(input_lens.sum()), sum(disputes))

    def _apart(self, input_lens: Int64s) -> Iterator[tuple[int, Request, Fitted]]:
        """Prompts that share nothing but the prefixes that were asked for."""
        count = len(input_lens)
        requests = list(map(Request, self._corpora_for(count), input_lens.tolist(), self._prefixes(count)))
        for number, fitted in self._picker("prompt").draw(requests):
            yield number, requests[number], fitted
        warn_of_wrapping(requests, "prompt")

    def _along(self, root: Branch) -> Iterator[tuple[int, Request, Fitted]]:
        """Prompts that share what the tree says. Each branch is cut once, and goes on from its parent's text."""
        levels = list(levels_of(root))
        corpora = iter(self._corpora_for(sum(map(len, levels))))
        above: dict[Branch, Fitted] = {}
        wrapping: list[Request] = []
        for depth, level in enumerate(levels):
            requests = [
                Request(
                    next(corpora),
                    self.server.overhead + branch.end,
                    above.get(parent),
                    is_prefix=bool(branch.children),
                    siblings=parent,
                )
                for parent, branch in level
            ]
            above = {}
            picker = PlacePicker(self.server, key_of(self.seed, "branch", depth), "prompt", self.distinct, self.rival)
            for place, fitted in picker.draw(requests):
                branch = level[place][1]
                if branch.children:
                    above[branch] = Fitted(fitted.text, fitted.ids[: self.server.lead + branch.end])
                yield from ((number, requests[place], fitted) for number in branch.requests)
            wrapping += [Request(each.corpus, each.length, wraps=each.wraps) for each in requests]
        warn_of_wrapping(wrapping, "run")

    def _answers(self, server: Server, corpora: Iterable[Corpus], lengths: Int64s) -> list[str | None]:
        requests = list(map(Request, corpora, lengths.tolist()))
        picker = PlacePicker(server, key_of(self.seed, "answer"), "answer", distinct=False)
        texts = {number: fitted.text for number, fitted in picker.draw(requests)}
        warn_of_wrapping(requests, "answer")
        return [texts[number] for number in range(len(requests))]

    def _picker(self, what: str) -> PlacePicker:
        return PlacePicker(self.server, key_of(self.seed, what), what, self.distinct, self.rival)

    def _corpora_for(self, count: int) -> list[Corpus]:
        chosen, _ = Interleaving([weight for _, weight in self.corpora]).locate(np.arange(count))
        return [self.corpora[number][0] for number in chosen]

    def _prefixes(self, count: int) -> list[Fitted | None]:
        """The prefix of each prompt. They are dealt out evenly, in shuffled order."""
        if not self.prefix_len:
            return [None] * count
        length, shared = self.server.overhead + self.prefix_len, self.server.lead + self.prefix_len
        requests = [Request(corpus, length, is_prefix=True) for corpus in self._corpora_for(self.num_prefixes)]
        prefixes = {n: Fitted(text, ids[:shared]) for n, (text, ids) in self._picker("prefix").draw(requests)}
        warn_of_wrapping(requests, "prefix")
        dealt = permute(np.arange(count), count, key_of(self.seed, "dealing")) % self.num_prefixes
        return [prefixes[number] for number in dealt.tolist()]


def _block_hashes(ids: Array) -> Array:
    """For each whole block, a hash of all the ids up to its end: equal where a cache could reuse the block."""
    placed = (np.arange(1, len(ids) + 1, dtype=np.uint64) << 32) | ids.astype(np.uint64)
    return np.cumsum(scramble(placed))[OPENING_TOKENS - 1 :: OPENING_TOKENS].copy()

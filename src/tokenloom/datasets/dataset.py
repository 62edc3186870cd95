"""One class for every node of the tree. A node is a single stream of tokens, or it interleaves its members."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Array, Bools, Int64s, true_spans
from tokenloom.errors import TokenloomError
from tokenloom.lazy import PicklesLightly, lazy
from tokenloom.sampling.samples import Order, Samples, checked_indices
from tokenloom.sampling.stream import Mix, Source, Stream
from tokenloom.shards import folder
from tokenloom.shards.base import MASKED, Shard
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.tokenizer_files import from_definition, load_tokenizer

Stages = list[tuple[int, list[Fraction]]]

_JOIN_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Interleaved:
    """How a node that is not one stream draws on its members."""

    members: list["Dataset"]
    stages: Stages
    overrides: dict[str, Any] = dataclasses.field(default_factory=dict)  # fields of `Source`


class Dataset(PicklesLightly):
    """Tokenized documents, and the way to sample them. Made by `tl.load`."""

    def __init__(self, name: str, stream: Stream, interleaved: Interleaved | None = None) -> None:
        self.name = name
        self._stream, self._interleaved = stream, interleaved

    @property
    def num_documents(self) -> int:
        return self._stream.num_documents

    @property
    def num_tokens(self) -> int:
        return self._stream.num_tokens

    def document(self, index: int) -> Int64s:
        """A document's token ids, markers included. A blend's documents follow the config's order."""
        shard, _, begin, end = self._find(index)
        return shard.tokens.slice(begin, end).astype(np.int64)

    def loss_mask(self, index: int) -> Bools:
        """For each token of a document: True where loss is taken."""
        shard, _, begin, end = self._find(index)
        return shard.loss_mask(begin, end)

    def spans(self, index: int) -> dict[str, list[tuple[int, int]]]:
        """A document's stored `[begin, end)` token ranges: loss_masking_spans, chosen_spans, rejected_spans."""
        shard, document, begin, end = self._find(index)
        spans = {name: shard.spans(name, document) for name in shard.span_names}
        if shard.has_loss_mask and MASKED not in spans:
            spans[MASKED] = true_spans(~shard.loss_mask(begin, end))
        return {name: list(map(tuple, pairs.tolist())) for name, pairs in spans.items()}

    def decode(self, ids: Sequence[int] | Array) -> str:
        """Text, by the tokenizer that the data was prepared with. Negative ids (masked targets) are left out."""
        array = np.asarray(ids, np.int64)
        return self._tokenizer.decode(array[array >= 0])

    def samples(
        self,
        seq_len: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        num_samples: int | None = None,
        packing: str = "concat",
        overlong: str = "split",
    ) -> Samples:
        """Training samples of `seq_len + 1` tokens.

        Args:
            num_samples: how many, over as many epochs as that takes; one pass by default.
            packing: "concat" cuts the joined documents into windows; "best_fit" packs whole documents and pads.
            overlong: what "best_fit" does to a document longer than a row: "split", "truncate" or "drop".
        """
        return Samples(Order(self._mix(), seq_len, seed, shuffle, packing, overlong), num_samples)

    def __repr__(self) -> str:
        return f"<Dataset {self.name!r}: {self.num_documents:,} documents, {self.num_tokens:,} tokens>"

    def _find(self, index: int) -> tuple[Shard, int, int, int]:
        shard, document = self._stream.find(int(checked_indices([index], self.num_documents, "documents")[0]))
        begin, end = shard.offset_range(document, document + 1).tolist()
        return shard, document, begin, end

    @lazy
    def _tokenizer(self) -> Tokenizer:
        described = tokenizers_of([segment.shard for segment in self._stream.segments])
        if not described:
            raise TokenloomError(f'"{self.name}" does not record its tokenizer. Decode with your own (--tokenizer).')
        shard, facts = described[0]
        copy = f"{storage.parent(shard.path)}/{folder.TOKENIZER}"
        if storage.exists(copy):
            return from_definition(facts["name"], storage.read_bytes(copy).decode())
        tokenizer = load_tokenizer(facts["name"])
        if tokenizer.fingerprint != facts["fingerprint"]:
            raise TokenloomError(f"{facts['name']} has changed since {shard.path} was prepared. Restore {copy}.")
        return tokenizer

    def _mix(self) -> Mix:
        """The tree flattened to its sources. One that is listed twice is one source, so it does not repeat itself."""
        starts = sorted(set(self._stage_starts()))
        sources: dict[object, tuple[Source, list[Fraction]]] = {}
        for source, weights in self._flatten(starts):
            places = tuple((_identity(each.shard), *each[1:3]) for each in source.stream.segments)
            key = places, source.seed, source.first_shuffled_epoch
            first, earlier = sources.get(key, (source, [Fraction(0)] * len(starts)))
            sources[key] = first, [one + other for one, other in zip(earlier, weights, strict=True)]
        stages = [(start, [weights[n] for _, weights in sources.values()]) for n, start in enumerate(starts)]
        return Mix([source for source, _ in sources.values()], stages)

    def _stage_starts(self) -> Iterator[int]:
        yield 0
        if self._interleaved:
            yield from (start for start, _ in self._interleaved.stages)
            for member in self._interleaved.members:
                yield from member._stage_starts()

    def _flatten(self, starts: list[int]) -> Iterator[tuple[Source, list[Fraction]]]:
        """Each source, with its share of this node from each of the starts on."""
        if self._interleaved is None:
            yield Source(self.name, self._stream), [Fraction(1)] * len(starts)
            return
        stages = self._interleaved.stages
        current = [next(weights for first, weights in reversed(stages) if first <= start) for start in starts]
        for number, member in enumerate(self._interleaved.members):
            for source, shares in member._flatten(starts):
                unset = {
                    key: value for key, value in self._interleaved.overrides.items() if getattr(source, key) is None
                }
                scaled = [share * weights[number] for share, weights in zip(shares, current, strict=True)]
                yield dataclasses.replace(source, **unset), scaled


def _identity(shard: Shard) -> object:
    """Only our own fingerprints cover the whole content. Two shards of another tool are one if their file is."""
    return shard.description.fingerprint if shard.description else storage.identity(shard.tokens.file.path)


def tokenizers_of(shards: list[Shard]) -> list[tuple[Shard, dict[str, Any]]]:
    """Each distinct recorded tokenizer, with the first shard that has it."""
    found: dict[str, tuple[Shard, dict[str, Any]]] = {}
    for shard in shards:
        if shard.description and (facts := shard.description.tokenizer):
            found.setdefault(facts["fingerprint"], (shard, facts))
    return list(found.values())


def check_one_tokenizer(shards: list[Shard]) -> None:
    """Only what a shard records can be checked: ours their tokenizer's content, datatrove's its name."""
    named = {shard.tokenizer_name: shard for shard in shards if shard.tokenizer_name}
    for found in (
        [(shard, facts["name"]) for shard, facts in tokenizers_of(shards)],
        [(s, n) for n, s in named.items()],
    ):
        if len(found) > 1:
            raise TokenloomError(
                f"{found[0][0].path} was tokenized with {found[0][1]}, and {found[1][0].path} with a different "
                f"tokenizer, {found[1][1]}. Their ids mean different things: prepare them with the same one."
            )


def concatenation(name: str, members: list[Dataset]) -> Dataset:
    return Dataset(name, Stream([segment for member in members for segment in member._stream.segments]))


def blend(name: str, members: list[Dataset], stages: Stages, may_join: bool) -> Dataset:
    """`stages` holds each one's first token and weights."""
    whole = concatenation(name, members)
    shares = [(start, [weight / total for weight in weights]) for start, weights in stages for total in [sum(weights)]]
    if may_join and not any(member._interleaved for member in members) and _follow_tokens(shares[0][1], members):
        if len(stages) == 1 or len(members) == 1:
            return whole
        raise TokenloomError(
            "its weights are in proportion to its members' tokens, so they are one joined source, which stages cannot "
            'reweight. For a new run add "join: false". To go on with a run, make this blend one member of a new one.'
        )
    return Dataset(name, whole._stream, Interleaved(members, shares))


def _follow_tokens(shares: list[Fraction], members: list[Dataset]) -> bool:
    sizes = [member.num_tokens for member in members]
    total = sum(sizes)
    return all(
        bool(share) == bool(size) and math.isclose(share, size / total, rel_tol=0, abs_tol=_JOIN_TOLERANCE)
        for share, size in zip(shares, sizes, strict=True)
    )

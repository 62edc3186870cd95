"""One class for every node of the tree. A node is a single stream of tokens, or it interleaves its members."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from tokenloom import storage
from tokenloom.errors import TokenloomError
from tokenloom.lazy import PicklesLightly, lazy
from tokenloom.sampling.stream import Mix, Source, Stream
from tokenloom.shards import folder
from tokenloom.shards.base import Shard
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.tokenizer_files import from_definition, load_tokenizer, read_tokenizer_file

Stages = list[tuple[int, list[Fraction]]]

_JOIN_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Interleaved:
    """How a node that is not one stream draws on its members."""

    members: list["Node"]
    stages: Stages
    overrides: dict[str, Any] = dataclasses.field(default_factory=dict)  # fields of `Source`


@dataclass(eq=False)
class Node(PicklesLightly):
    name: str
    stream: Stream  # all of its documents, in the order of the config
    interleaved: Interleaved | None = None

    @property
    def num_documents(self) -> int:
        return self.stream.num_documents

    @property
    def num_tokens(self) -> int:
        return self.stream.num_tokens

    @property
    def shards(self) -> list[Shard]:
        return self.stream.shards

    @lazy
    def tokenizer(self) -> Tokenizer:
        described = tokenizers_of(self.shards)
        if not described:
            raise TokenloomError(f'"{self.name}" does not record its tokenizer. Decode with your own (--tokenizer).')
        shard, facts = described[0]
        copy = f"{storage.parent(shard.path)}/{folder.TOKENIZER}"
        if storage.exists(copy):
            return from_definition(facts["name"], read_tokenizer_file(copy))
        tokenizer = load_tokenizer(facts["name"])
        if tokenizer.fingerprint != facts["fingerprint"]:
            raise TokenloomError(f"{facts['name']} has changed since {shard.path} was prepared. Restore {copy}.")
        return tokenizer

    def mix(self) -> Mix:
        """The tree flattened to its sources. One that is listed twice is one source, so it does not repeat itself."""
        starts = sorted(set(self._stage_starts()))
        sources: dict[object, tuple[Source, list[Fraction]]] = {}
        for source, weights in self._flatten(starts):
            key = source.stream.identity, source.seed, source.first_shuffled_epoch
            first, earlier = sources.get(key, (source, [Fraction(0)] * len(starts)))
            sources[key] = first, [one + other for one, other in zip(earlier, weights, strict=True)]
        stages = [(start, [weights[n] for _, weights in sources.values()]) for n, start in enumerate(starts)]
        return Mix([source for source, _ in sources.values()], stages)

    def _stage_starts(self) -> Iterator[int]:
        yield 0
        if self.interleaved:
            yield from (start for start, _ in self.interleaved.stages)
            for member in self.interleaved.members:
                yield from member._stage_starts()

    def _flatten(self, starts: list[int]) -> Iterator[tuple[Source, list[Fraction]]]:
        """Each source, with its share of this node from each of the starts on."""
        if self.interleaved is None:
            yield Source(self.name, self.stream), [Fraction(1)] * len(starts)
            return
        stages = self.interleaved.stages
        current = [next(weights for first, weights in reversed(stages) if first <= start) for start in starts]
        for number, member in enumerate(self.interleaved.members):
            for source, shares in member._flatten(starts):
                unset = {
                    key: value for key, value in self.interleaved.overrides.items() if getattr(source, key) is None
                }
                scaled = [share * weights[number] for share, weights in zip(shares, current, strict=True)]
                yield dataclasses.replace(source, **unset), scaled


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


def concatenation(name: str, members: list[Node]) -> Node:
    return Node(name, Stream([segment for member in members for segment in member.stream.segments]))


def blend(name: str, members: list[Node], stages: Stages, may_join: bool) -> Node:
    """`stages` holds each one's first token and weights."""
    whole = concatenation(name, members)
    shares = [(start, [weight / total for weight in weights]) for start, weights in stages for total in [sum(weights)]]
    if may_join and not any(member.interleaved for member in members) and _follow_tokens(shares[0][1], members):
        if len(stages) == 1 or len(members) == 1:
            return whole
        raise TokenloomError(
            "its weights are in proportion to its members' tokens, so they are one joined source, which stages cannot "
            'reweight. For a new run add "join: false". To go on with a run, make this blend one member of a new one.'
        )
    return Node(name, whole.stream, Interleaved(members, shares))


def _follow_tokens(shares: list[Fraction], members: list[Node]) -> bool:
    sizes = [member.num_tokens for member in members]
    total = sum(sizes)
    return all(
        bool(share) == bool(size) and math.isclose(share, size / total, rel_tol=0, abs_tol=_JOIN_TOLERANCE)
        for share, size in zip(shares, sizes, strict=True)
    )

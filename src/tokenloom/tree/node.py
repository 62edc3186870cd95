"""One class for every node of the tree. A node is a single stream of tokens, or it interleaves its members."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

from tokenloom.arrays import Int64s
from tokenloom.corpus.document_list import ArrayInMemory
from tokenloom.corpus.edits import Edits
from tokenloom.corpus.identity import Identity, overrides_of
from tokenloom.corpus.mix import Mix, Source
from tokenloom.corpus.stream import Stream
from tokenloom.errors import TokenloomError
from tokenloom.lazy import PicklesLightly, lazy
from tokenloom.shards.base import Shard
from tokenloom.storage.random_access import StoredArray
from tokenloom.tree.evidence import Evidence
from tokenloom.tree.names import Name, is_training, longer_names, unique_names
from tokenloom.tree.recorded_tokenizers import recorded_tokenizer, text_bytes_per_id, tokenizers_of
from tokenloom.tree.steps import Step

if TYPE_CHECKING:  # training needs no tokenizer
    from tokenloom.tokenization.base import Tokenizer

Stages = list[tuple[int, list[Fraction]]]

_JOIN_TOLERANCE = 1e-9


class Location(str):
    """An absolute path or a URL in a node's `entry`."""


@dataclass(frozen=True)
class Interleaved:
    """How a node that is not one stream draws on its members."""

    stages: Stages
    overrides: dict[str, Any] = field(default_factory=dict)  # fields of `Source`


@dataclass(frozen=True, eq=False)
class Selection:
    """What a selection knows beyond its stream."""

    parent: "Node"
    lists: list[StoredArray | ArrayInMemory]  # for each source of the parent, the numbers of its chosen documents
    evidence: Evidence | None = None
    notes: dict[str, Any] = field(default_factory=dict)  # plain data from whatever made it
    folder: str | None = None  # where it is stored
    model: bytes | None = None  # that gave its scores. A stored selection leaves it in its file
    edits: Edits | None = None  # what its documents are made of, if they are not just the parent's
    step: Step | None = None  # that made it. A list of numbers has none
    splits: dict[str, dict[str, Any]] = field(default_factory=dict)  # held-out ones, as its record lists them

    @property
    def command(self) -> str:
        """That made it, if one did. Version 1 has it in its notes, with some of its flags."""
        return self.step.command if self.step else str(self.notes.get("made_by", "")).partition(" ")[0]


class Member(NamedTuple):
    """A part of a joined source."""

    name: str
    stream: Stream
    copies: int  # how often the source lists it


@dataclass(eq=False)
class Node(PicklesLightly):
    name: str
    stream: Stream  # all of its documents, in the order of the config
    # The config entry that builds it again, with nodes for its members. A selection in memory has none.
    entry: dict[str, Any] = field(default_factory=dict)
    members: list["Node"] = field(default_factory=list)  # their streams, back to back, are its own
    interleaved: Interleaved | None = None
    exclusions: list[tuple[int, "Node"]] = field(default_factory=list)  # by first token; its members' too
    sliced: tuple["Node", int] | None = None  # the whole, and the number there of its first document
    selection: Selection | None = None
    full_name: str = ""  # see `Name`; empty unless a config, a file or a folder gave it its name

    @classmethod
    def of(cls, name: str, members: list["Node"], entry: dict[str, Any], interleaved: Interleaved | None) -> "Node":
        stream = Stream.join(member.stream for member in members)
        exclusions = list(dict.fromkeys(each for member in members for each in member.exclusions))
        return cls(name, stream, entry, members, interleaved, exclusions)

    @property
    def num_documents(self) -> int:
        return self.stream.num_documents

    @property
    def num_tokens(self) -> int:
        return self.stream.num_tokens

    @property
    def shards(self) -> list[Shard]:
        return self.stream.shards

    @property
    def naming(self) -> Name:
        description = self.shards[0].description
        split = description.split if description and not is_training(description.split) else ""
        return Name(self.name, self.full_name or self.entry.get("path", self.name), split)

    @property
    def identity(self) -> Identity:
        evidence = (each.selection.evidence for each in self.selections() if each.selection)
        return Identity(self.mix(), [each.checksum if each else "" for each in evidence])

    @lazy
    def tokenizer(self) -> "Tokenizer":
        described = tokenizers_of(self.shards)
        if not described:
            raise TokenloomError(
                f'"{self.name}" does not record its tokenizer. Pass `tokenizer`, or decode the ids yourself.'
            )
        return recorded_tokenizer(*described[0])

    @lazy
    def token_bytes(self) -> Int64s:
        return text_bytes_per_id(self.tokenizer, self.shards)

    def named(self, name: Name, replace: bool = False) -> "Node":
        """Its documents keep the labels that tell them apart. With `replace`, one that they all share gives way."""
        renamed = dataclasses.replace(self, name=name.short, full_name=name.full)
        if not self.interleaved:
            renamed.stream = self.stream.named(name.short, replace)
        elif replace and len(self.members) == 1:
            renamed.members = [self.members[0].named(name, replace)]
            renamed.stream = renamed.members[0].stream
        return renamed

    def selections(self) -> Iterator["Node"]:
        """The selections that its documents come through: itself, its members, their parents, and so on."""
        if self.selection:
            yield self
            yield from self.selection.parent.selections()
        for inner in [self.sliced[0]] if self.sliced else self.members:
            yield from inner.selections()

    def sources(self) -> list["Node"]:
        """The single streams under it, in order, and each as often as it is listed."""
        if not self.interleaved:
            return [self]
        return [source for member in self.members for source in member.sources()]

    def mix(self) -> Mix:
        """The tree flattened to its sources. One that is listed twice is one source, so it does not repeat itself."""
        starts = sorted(set(self._stage_starts()))
        merged = self._merged_sources(starts)
        names = unique_names([node.naming for node, _, _ in merged])
        labels = longer_names(part.naming for node, _, _ in merged for part in _parts(node) if part.full_name)
        sources = [
            dataclasses.replace(source, name=name, stream=_relabelled(node, labels) if labels else source.stream)
            for name, (node, source, _) in zip(names, merged, strict=True)
        ]
        stages = [(start, [shares[n] for _, _, shares in merged]) for n, start in enumerate(starts)]
        exclusions = sorted(((start, node.stream) for start, node in self.exclusions), key=lambda each: each[0])
        return Mix(sources, stages, self.stream, exclusions)

    def joined_members(self) -> list[list[Member]]:
        """For each source of `mix`, the datasets that it joins. A prepared folder, or a shard, joins none."""
        members = []
        for node, _, _ in self._merged_sources([0]):
            copies: dict[object, list[Node]] = {}
            for part in _parts(node):
                copies.setdefault(part.stream.content_key, []).append(part)
            groups = [each for each in copies.values() if each != [node]]
            names = unique_names([each[0].naming for each in groups])
            members.append([Member(name, each[0].stream, len(each)) for name, each in zip(names, groups, strict=True)])
        return members

    def _merged_sources(self, starts: list[int]) -> list[tuple["Node", Source, list[Fraction]]]:
        merged: dict[object, tuple[Node, Source, list[Fraction]]] = {}
        before = 0
        for node, overrides, shares in self._flatten(starts):
            source = Source(node.name, node.stream, **overrides, first_documents=())
            key = source.stream.content_key, *overrides_of(source)
            first, source, earlier = merged.get(key, (node, source, [Fraction(0)] * len(starts)))
            source = dataclasses.replace(source, first_documents=(*source.first_documents, before))
            merged[key] = first, source, [one + other for one, other in zip(earlier, shares, strict=True)]
            before += node.num_documents
        return list(merged.values())

    def _stage_starts(self) -> Iterator[int]:
        yield 0
        if self.interleaved:
            yield from (start for start, _ in self.interleaved.stages)
            for member in self.members:
                yield from member._stage_starts()

    def _flatten(self, starts: list[int]) -> Iterator[tuple["Node", dict[str, Any], list[Fraction]]]:
        """Each source, with its overrides and its share of this node from each of the starts on."""
        if self.interleaved is None:
            yield self, {}, [Fraction(1)] * len(starts)
            return
        stages = self.interleaved.stages
        current = [next(weights for first, weights in reversed(stages) if first <= start) for start in starts]
        for number, member in enumerate(self.members):
            for source, inner, shares in member._flatten(starts):
                scaled = [share * weights[number] for share, weights in zip(shares, current, strict=True)]
                yield source, self.interleaved.overrides | inner, scaled


def _parts(node: Node, is_top: bool = True) -> list[Node]:
    """The innermost datasets that a joined node holds. The plain shards of a folder are not told apart."""
    is_plain_shards = not any(member.full_name or member.members for member in node.members)
    if not node.members or (
        is_plain_shards and node.full_name and not is_top and len(node.shards) >= len(node.members)
    ):
        return [node]
    return [part for member in node.members for part in _parts(member, is_top=False)]


def _relabelled(node: Node, labels: dict[Name, str]) -> Stream:
    if node.naming in labels:
        return node.stream.named(labels[node.naming], replace=True)
    if not any(member.full_name or member.members for member in node.members):
        return node.stream
    return Stream.join(_relabelled(member, labels) for member in node.members).named(node.name)


def overriding(node: Node, entry: dict[str, Any], **overrides: Any) -> Node:
    """`overrides` are fields of `Source`. They hold for each source inside that has none of its own."""
    given = {key: value for key, value in overrides.items() if value is not None}
    wrapped = Node.of(node.name, [node], entry, Interleaved([(0, [Fraction(1)])], given))
    wrapped.full_name = node.naming.full
    return wrapped


def blend(name: str, members: list[Node], stages: Stages, may_join: bool, entry: dict[str, Any]) -> Node:
    """`stages` holds each one's first token and weights."""
    shares = [(start, [weight / total for weight in weights]) for start, weights in stages for total in [sum(weights)]]
    if may_join and not any(member.interleaved for member in members) and _follow_tokens(shares[0][1], members):
        if len(stages) == 1 or len(members) == 1:
            return Node.of(name, members, entry, None)
        raise TokenloomError(
            "its weights are in proportion to its members' tokens, so they are one joined source, which stages cannot "
            'reweight. For a new run add "join: false". To go on with a run, make this blend one member of a new one.'
        )
    return Node.of(name, members, entry, Interleaved(shares))


def _follow_tokens(shares: list[Fraction], members: list[Node]) -> bool:
    sizes = [member.num_tokens for member in members]
    total = sum(sizes)
    return all(
        bool(share) == bool(size) and math.isclose(share, size / total, rel_tol=0, abs_tol=_JOIN_TOLERANCE)
        for share, size in zip(shares, sizes, strict=True)
    )

"""Is this the same data? Whatever is derived from a dataset records the answer, or the parts of it that it rests on.

A fingerprint is something else. It keys shuffles, so what it covers can never change; an identity covers everything.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction

from tokenloom import storage
from tokenloom.arrays import digest
from tokenloom.corpus.mix import Mix, Source
from tokenloom.corpus.stream import Stream
from tokenloom.shards.base import Shard, sampled_checksum
from tokenloom.shards.columns import COLUMNS
from tokenloom.shards.description import ORIGINS

# The parts of an identity, and what a message calls them. All but the last are the same wherever the data lies.
PARTS = {
    "documents": "documents",
    "sampling": "weights, stages or sampling settings",
    "columns": "columns",
    "origins": "source files or rows",
    "exclusions": "exclusions",
    "names": "names",
    "files": "files",
}


@dataclasses.dataclass(frozen=True)
class Identity:
    """A digest for each of the `PARTS`, which is worked out only when it is asked for."""

    mix: Mix
    evidence: list[str]  # the checksum of the columns of each selection that the documents come through

    @property
    def key(self) -> str:
        """One digest of all parts, for work that is resumed or reused."""
        return digest(self.parts(PARTS))

    def parts(self, names: Iterable[str]) -> dict[str, str]:
        return {name: digest(getattr(self, f"_{name}")()) for name in names}

    def changes_since(self, recorded: Mapping[str, str]) -> list[str]:
        """In words, those of the recorded parts that differ."""
        return [PARTS[name] for name, now in self.parts(recorded).items() if now != recorded[name]]

    def _documents(self) -> object:
        return _documents_of(self.mix.documents)

    def _sampling(self) -> object:
        return [[start, stage_identity(self.mix.sources, weights)] for start, weights in self.mix.stages]

    def _columns(self) -> object:
        return [self._checksums(COLUMNS), self.evidence]

    def _origins(self) -> object:
        return self._checksums(ORIGINS)

    def _exclusions(self) -> object:
        return [[start, _documents_of(stream)] for start, stream in self.mix.exclusions]

    def _names(self) -> object:
        return [[source.name, [segment.label for segment in source.stream.segments]] for source in self.mix.sources]

    def _files(self) -> object:
        stream = self.mix.documents
        return storage.overlapped(_files_of, stream.shards, stream.is_remote)

    def _checksums(self, suffix: str) -> list[object]:
        return [shard.description and shard.description.files.get(suffix) for shard in self.mix.documents.shards]


def stage_identity(sources: Sequence[Source], weights: Sequence[Fraction]) -> str:
    """The "sampling" part for one stage alone, since a run's later stages may change while it goes on."""
    drawn = [(source, weight) for source, weight in zip(sources, weights, strict=True) if weight]
    return digest([[_documents_of(source.stream), overrides_of(source), str(weight)] for source, weight in drawn])


def shard_identity(shard: Shard) -> object:
    """All that can change its documents, as plain JSON data."""
    return [shard.fingerprint, _beyond_the_fingerprint(shard), _files_of(shard)]


def overrides_of(source: Source) -> list[str]:
    """All that a config can set for one source: every field of it but those that say what and where it is."""
    fields = (each.name for each in dataclasses.fields(source))
    return [str(getattr(source, name)) for name in fields if name not in ("name", "stream", "first_documents")]


def _documents_of(stream: Stream) -> object:
    """Its fingerprint, and what that leaves out: some facts of each shard, and any edits.

    Equal ones count once, since it depends on the paths whether they are one file or several.
    """
    fingerprint = stream.fingerprint  # this fetches those of the shards side by side
    of_shards = zip(
        stream.shards, storage.overlapped(_beyond_the_fingerprint, stream.shards, stream.is_remote), strict=True
    )
    distinct = {digest([shard.fingerprint, facts]): facts for shard, facts in of_shards}
    return [fingerprint, list(distinct.values()), *dict.fromkeys(edits.checksum for edits in stream.edits)]


def _beyond_the_fingerprint(shard: Shard) -> object:
    description = shard.description
    tokenizer = description and description.tokenizer and description.tokenizer | {"name": None}  # it may be a path
    mask = shard.named_mask and sampled_checksum(shard.named_mask)
    return [tokenizer, description and description.markers, shard.kind, shard.has_loss_mask, mask]


def _files_of(shard: Shard) -> object:
    """Our own description holds the checksums of its files. Of any other file, only its version tells of an edit."""
    others = [] if shard.description else [file.path for file in shard.stored_files]
    entries = map(storage.stat, others + ([shard.named_mask.file.path] if shard.named_mask else []))
    return [shard.description_checksum, [entry and entry.version for entry in entries]]

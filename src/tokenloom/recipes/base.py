"""What every recipe offers, and what those that use a tokenizer share."""

import copy
import functools
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from tokenloom.arrays import Int64s
from tokenloom.documents import Documents
from tokenloom.errors import RecordError, TokenloomError
from tokenloom.hazards import Allowed, Hazard
from tokenloom.inputs.blocks import Block, ValueColumn
from tokenloom.inputs.options import Field
from tokenloom.lazy import PicklesLightly, lazy
from tokenloom.recipes.shapes import settings_for, split_off_unused
from tokenloom.recipes.values import Values
from tokenloom.settings import Settings
from tokenloom.shards.writer import TokenFacts
from tokenloom.tokenization.base import NO_FRAME, Encoder, Frame, Tokenizer
from tokenloom.tokenization.encoders import encoder_for
from tokenloom.tokenization.tokenizer_files import load_tokenizer

T = TypeVar("T")

_STARTING = threading.Lock()
_CAUSES_TOLD = 3


@dataclass
class Tokenized:
    documents: Documents
    records: Int64s  # for each document, the index of its record in the block
    refused: dict[int, RecordError] = field(default_factory=dict)  # by such an index
    counts: Counter[str] = field(default_factory=Counter)
    contents: Callable[[], list[Any]] = list  # a buffer per document, whose hash picks its split
    columns: dict[Field, list[str | None]] = field(default_factory=dict)  # the recipe's own, by record


class Recipe(PicklesLightly, ABC):
    """It travels to the workers, and does its slow setting up there, on first use."""

    fields: tuple[Field, ...]  # what it wants of each record
    columns: tuple[Field, ...] = ()  # those that it works out itself, and that are stored like the kept ones
    recorded: dict[str, Any]  # all else that decides its output, as a folder's plan records it
    definition: str | None = None  # of the tokenizer, to be kept beside the shards
    holds_the_gil = False  # if `tokenize` is mostly Python, only processes use every core

    @property
    @abstractmethod
    def description(self) -> str:
        """Which implementation tokenizes, and why."""

    @property
    @abstractmethod
    def facts(self) -> TokenFacts: ...

    @abstractmethod
    def tokenize(self, block: Block) -> Tokenized:
        """May be called from any thread."""

    def tokenize_first(self, block: Block) -> Tokenized:
        """The same for the first block of a unit, with any checks that are too slow for all."""
        return self.tokenize(block)

    def notices(self, counts: Counter[str]) -> Iterator[str]:
        """What the user should be warned of, given the sum of all that `tokenize` counted."""
        return iter(())

    def unfilled_fields(self, counts: Counter[str]) -> Iterator[Field]:
        """The optional fields that settings name and that no record filled, given that sum for the whole input."""
        return iter(())

    def doubt_about_markers(self, counts: Counter[str]) -> str | None:
        """A warning, if the tokenizer's files disagree on a marker that was used."""
        return None

    def advise(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that read a whole `record` which this recipe could not, if it has a well-known shape."""
        return {}

    def holds_the_gil_on(self, record: Mapping[str, Any]) -> bool:
        """`holds_the_gil`, for an input that starts with this whole record."""
        return self.holds_the_gil

    def by_reference(self) -> Self:
        """The same recipe, which leaves the fast path alone."""
        return self

    def as_recorded(self, earlier: Mapping[str, Any]) -> Self:
        """The same recipe, recorded as an `earlier` plan has it, where that is only another way to say the same."""
        return self

    @property
    def doubts_earlier_work(self) -> bool:
        """Whether the plan that `as_recorded` took up is of a release that read some records wrongly."""
        return False

    def hazards_in(self, block: Block) -> dict[int, Hazard]:
        """If `doubts_earlier_work`: the hazards that are not allowed, by the record's index. It tokenizes nothing."""
        return {}

    @property
    def marker_texts(self) -> dict[str, list[str]]:
        """The tokens that are put before ("bos") and after ("eos") each document."""
        return {}


class _AskedMarkers(NamedTuple):
    """The markers that the user asked for. None leaves one to the recipe."""

    bos: bool | None
    eos: bool | None
    eos_token: str | None


class TokenizerRecipe(Recipe):
    needs: ClassVar[tuple[str, ...]] = ()  # the record settings that choose this recipe,
    accepts: ClassVar[tuple[str, ...]] = ()  # and the others that it understands
    adds_markers = True  # unless told otherwise

    def __init__(self, settings: Settings) -> None:
        tokenizer = None if settings.tokenizer is None else load_tokenizer(settings.tokenizer)
        if tokenizer and settings.as_transformers:
            from tokenloom.tokenization.as_transformers import rebuilt_by_transformers

            tokenizer = rebuilt_by_transformers(tokenizer) or tokenizer
        self._tokenizer, self._is_as_transformers = tokenizer, settings.as_transformers
        self._asked = _AskedMarkers(settings.bos, settings.eos, settings.eos_token)
        self._parse_special = settings.parse_special_tokens
        self._allowed = Allowed(settings.allow)
        self._may_be_fast = True
        self.fields = self._fields(settings)
        self.definition = tokenizer.definition if tokenizer else None
        self.recorded = {"tokenizer": tokenizer.digest if tokenizer else None, **self._asked._asdict()}
        self.recorded["parse_special_tokens"] = self._parse_special
        self.recorded |= tokenizer.recorded_library if tokenizer else {}

    @abstractmethod
    def _fields(self, settings: Settings) -> tuple[Field, ...]: ...

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise TokenloomError("A tokenizer is needed. Pass `tokenizer`: a hub name, a folder, a file or bytes.")
        return self._tokenizer

    def by_reference(self) -> Self:
        careful = copy.copy(self)  # as a pickle would, it leaves the encoders behind
        careful._may_be_fast = False
        return careful

    def as_recorded(self, earlier: Mapping[str, Any]) -> Self:
        if self._tokenizer is None or earlier.get("tokenizer") not in self._tokenizer.former_digests:
            return self
        same = copy.copy(self)
        same.recorded = self.recorded | {"tokenizer": earlier["tokenizer"]}
        return same

    def advise(self, record: Mapping[str, Any]) -> dict[str, Any]:
        advised = settings_for(record)
        given = {(f"{field.role}_field", field.name) for field in self.fields if not field.is_extra}
        named = {(name, value.partition(",")[0]) for name, value in advised.items() if name != "chat"}
        return {} if named <= given else advised

    @property
    def marker_texts(self) -> dict[str, list[str]]:
        markers = self.facts.markers
        if not (self.adds_markers or any(markers.values())):
            return {}
        return {side: [self.tokenizer.token_text(each) for each in ids] for side, ids in markers.items()}

    def notices(self, counts: Counter[str]) -> Iterator[str]:
        if counts["audit_mismatches"]:
            yield (
                "The audit found a wrong id from gigatoken, so that work was redone with tokenizers. Please report it."
            )
        if counts["yielding_special_ids"]:
            yield (
                f"{counts['yielding_special_ids']:,} documents quote a special token that this tokenizer's ordinary "
                "vocabulary also holds, so they have its id in mid-text, as they do with tokenizers itself."
            )
        if counts["unknown_characters"]:
            yield f"{counts['unknown_characters']:,} characters are not in the vocabulary, and became <unk>."

    def doubt_about_markers(self, counts: Counter[str]) -> str | None:
        wants_eos = self.adds_markers and not counts["conversations"] if self._asked.eos is None else self._asked.eos
        return self.tokenizer.doubt_about_eos() if wants_eos and self._asked.eos_token is None else None

    @lazy
    def facts(self) -> TokenFacts:
        return self._work_out_facts()

    def _work_out_facts(self) -> TokenFacts:
        asked = self._asked
        if self._tokenizer is None and not (self.adds_markers or asked.bos or asked.eos):
            return TokenFacts("int32", None, {"bos": [], "eos": []})
        tokenizer = self.tokenizer
        eos_id = tokenizer.marker("eos", asked.eos_token)
        bos = list(tokenizer.frame[0]) if asked.bos or (asked.bos is None and self.adds_markers) else []
        if asked.bos and not bos:
            if (bos_id := tokenizer.marker("bos")) is None:
                raise TokenloomError(f"{tokenizer.name} has no BOS token. Leave `bos` out.")
            bos = [bos_id]
        wants_eos = asked.eos or (asked.eos is None and self.adds_markers)
        if wants_eos and eos_id is None:
            raise TokenloomError(
                f"{tokenizer.name} does not say which token ends a document. Pass `eos_token` "
                f"(its special tokens: {', '.join(list(tokenizer.special_tokens)[:8]) or 'none'}), or `eos=False`."
            )
        eos = [eos_id] if wants_eos and eos_id is not None else []
        size = tokenizer.vocab_size
        described = {"name": tokenizer.name, "fingerprint": tokenizer.fingerprint, "vocab_size": size, "eos_id": eos_id}
        return TokenFacts("uint16" if size <= 1 << 16 else "int32", described, {"bos": bos, "eos": eos})

    def _each_record(
        self, block: Block, convert: Callable[[Values], T], counts: Counter[str]
    ) -> tuple[list[T], Int64s, dict[int, RecordError]]:
        """What `convert` makes of each record's fields, which records it took, and why the others were refused."""
        results, records, refused = [], [], {}
        block, unused = split_off_unused(block)
        columns = {role: block.column(role, ValueColumn).values for role in block.columns}
        for index, row in enumerate(zip(*columns.values(), strict=True)):
            values = Values(zip(columns, row, strict=True))
            try:
                result = convert(values)
                if values.hazards or index in unused:
                    lost = (each.hazard for each in unused.get(index, ()) if each.is_lost_from(values))
                    self._check_hazards((*lost, *values.hazards), counts)
            except RecordError as error:
                refused[index] = error
            else:
                results.append(result)
                records.append(index)
        return results, np.array(records, np.int64), refused

    def _check_hazards(self, hazards: tuple[Hazard, ...], counts: Counter[str]) -> None:
        """Count a record's hazards, or raise one that is not allowed, with the causes that share its name."""
        for name in dict.fromkeys(hazard.name for hazard in hazards):
            causes = dict.fromkeys(hazard.reason for hazard in hazards if hazard.name == name)
            try:
                self._allowed.check_record(Hazard(name, " Also, ".join(list(causes)[:_CAUSES_TOLD])), counts)
            except Hazard as hazard:
                if name != "images":
                    raise
                # No option can serve an image, so the record is merely bad, and may be skipped.
                raise RecordError(f'{hazard.reason} To store its text alone, pass `allow="images"`.') from None

    @lazy
    def _built(self) -> dict[Hashable, Any]:
        return {}

    def _build_once(self, key: Hashable, build: Callable[[], T]) -> T:
        """Build it once, however many threads ask: an encoder is slow to build, and must remember a failed audit."""
        with _STARTING:
            if key not in self._built:
                self._built[key] = build()
        built: T = self._built[key]
        return built

    def _encoder(self, parse_special_tokens: bool, frame: Frame = NO_FRAME) -> Encoder:
        build = functools.partial(encoder_for, self.tokenizer, parse_special_tokens, frame, self._may_be_fast)
        return self._build_once((parse_special_tokens, frame), build)


def without_empty(tokenized: Tokenized) -> Tokenized:
    """Without the documents that have no tokens, which are counted."""
    filled = np.flatnonzero(tokenized.documents.is_filled())
    tokenized.counts["empty"] += len(tokenized.documents) - len(filled)

    def contents() -> list[Any]:
        every = tokenized.contents()
        return [every[index] for index in filled.tolist()]

    documents = tokenized.documents.take(filled)
    return Tokenized(documents, tokenized.records[filled], tokenized.refused, tokenized.counts, contents)

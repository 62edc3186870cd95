"""What every tokenizer and encoder offers."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import xxhash

from tokenloom.arrays import Array, Int64s, digest
from tokenloom.documents import Documents
from tokenloom.errors import RecordError, TokenloomError
from tokenloom.tokenization.token_bytes import TokenBytes


class AuditMismatch(Exception):
    """The fast path gave other ids than the reference. The encoder has given it up; redo the unfinished work."""


@dataclass
class Encoded:
    documents: Documents
    counts: Counter[str] = field(default_factory=Counter)  # documents of note, by kind, for the summary
    refused: dict[int, RecordError] = field(default_factory=dict)  # by index; these texts are not in `documents`


class Encoder(ABC):
    """Encodes blocks of text, from any thread, without adding markers."""

    description: str  # which implementation runs, and why

    @abstractmethod
    def encode(self, texts: Any) -> Encoded:
        """`texts` is an Arrow `large_string` array of valid UTF-8."""


class Tokenizer(ABC):
    """A definition and its configuration. Cheap to make and to pickle: it is parsed when first used."""

    def __init__(self, name: str, definition: str, config: dict[str, Any] | None = None) -> None:
        self.name, self.definition, self.config = name, definition, config or {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.definition, self.config)

    @cached_property
    def digest(self) -> str:
        """Changes with anything that could change an id."""
        return digest([xxhash.xxh3_64_hexdigest(self.definition.encode()), self.config])

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same, however their files are laid out."""
        return self._fingerprint_below(self.vocab_size)

    @abstractmethod
    def _fingerprint_below(self, vocab_size: int) -> str:
        """The fingerprint that it would have without the ids from `vocab_size` on."""

    @property
    @abstractmethod
    def vocab_size(self) -> int:
        """The highest id plus one."""

    def extends(self, fingerprint: str, vocab_size: int) -> bool:
        """Whether it is the tokenizer that shards record so, or only appends tokens to that one."""
        return vocab_size <= self.vocab_size and self._fingerprint_below(vocab_size) == fingerprint

    @property
    @abstractmethod
    def token_bytes(self) -> TokenBytes:
        """The bytes that each id stands for. They are worked out once."""

    @abstractmethod
    def token_id(self, token: str) -> int | None: ...

    @abstractmethod
    def decode(self, ids: Sequence[int] | Array) -> str:
        """Special tokens are shown."""

    def encode_with_offsets(self, texts: list[str], controls: list[list[int]] | None) -> list[tuple[Array, Int64s]]:
        """Each text's ids, and the `[begin, end)` characters of each id.

        `controls` lists, per text, the places where a special token starts and is meant as one. None means all do.
        The texts must not hold the noncharacters U+FDD0 to U+FDEF, which serve as marks here.
        """
        raise TokenloomError(f"{self.name} cannot say where its tokens lie, which loss masks need. Use another one.")

    @property
    def special_tokens(self) -> dict[str, int]:
        return {}

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self.special_tokens, key=len, reverse=True))) or "(?!)")

    @property
    def frame(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ids that the tokenizer itself would put before and after a text."""
        return (), ()

    def marker(self, kind: str, token: str | None = None) -> int | None:
        """The id of `token` if one is given, or else of the configured "bos" or "eos". Never a guess."""
        named = token or self.config.get(f"{kind}_token")
        if named is None:
            number = self.config.get(f"{kind}_token_id")
            return number if isinstance(number, int) and 0 <= number < self.vocab_size else None
        found = self.token_id(named) if isinstance(named, str) else None
        if found is None and token:
            raise TokenloomError(f'--{kind}-token: "{token}" is not a token of {self.name}. Give the text of one.')
        return found

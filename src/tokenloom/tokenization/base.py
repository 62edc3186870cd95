"""What every tokenizer and encoder offers, and the simplest of them: `bytes`."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tokenloom.arrays import Array, digest, offsets_of, text_buffers
from tokenloom.documents import Documents
from tokenloom.errors import RecordError, TokenloomError
from tokenloom.spelling import option
from tokenloom.tokenization.definition import BYTES_DEFINITION
from tokenloom.tokenization.folder import Background
from tokenloom.tokenization.token_bytes import Decoding, TokenBytes


class AuditMismatch(Exception):
    """The fast path gave other ids than the reference. The encoder has given it up; redo the unfinished work."""


@dataclass
class Encoded:
    documents: Documents
    counts: Counter[str] = field(default_factory=Counter)  # documents of note, by kind, for the summary
    refused: dict[int, RecordError] = field(default_factory=dict)  # by index; these texts are not in `documents`


class Frame(NamedTuple):
    """The markers to put round each document, and the type to store its ids in. An empty document stays empty."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    dtype: Any = None  # None for any that holds the ids

    @property
    def size(self) -> int:
        return len(self.before) + len(self.after)

    def around(self, bare: Documents) -> Documents:
        if not self.size:
            return Documents(bare.tokens.astype(self.dtype or bare.tokens.dtype, copy=False), bare.offsets)
        is_filled = bare.is_filled()
        framed = bare.take(np.flatnonzero(is_filled)).framed(self.before, self.after, self.dtype or np.uint32)
        return Documents(framed.tokens, offsets_of(np.where(is_filled, bare.lengths + self.size, 0)))


NO_FRAME = Frame()


def longest_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern for any of the tokens, which takes the longest where several start at one place."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class Encoder(ABC):
    """Encodes blocks of text, from any thread."""

    description: str  # which implementation runs, and why

    @abstractmethod
    def encode(self, texts: Any) -> Encoded:
        """`texts` is an Arrow `large_string` array of valid UTF-8."""


class Tokenizer(ABC):
    """A definition and its configuration. Cheap to make and to pickle: it is parsed when first used."""

    def __init__(
        self, name: str, definition: str, config: dict[str, Any] | None = None, background: Background | None = None
    ) -> None:
        self.name, self.definition, self.config = name, definition, config or {}
        self.background = background or Background()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.definition, self.config, self.background)

    @cached_property
    def digest(self) -> str:
        """Changes with anything that could change an id."""
        return self._digest_with(self.config)

    def _digest_with(self, config: dict[str, Any]) -> str:
        return digest([xxhash.xxh3_64_hexdigest(self.definition.encode()), config])

    @cached_property
    def former_digests(self) -> frozenset[str]:
        """Other digests under which folders may record this tokenizer, with the same ids and markers.

        Version 0.1 read fewer files, and of those only the ones that the hub's cache happened to hold.
        """

        def has_our_markers(config: dict[str, Any]) -> bool:
            agrees = all(self._configured(kind, config) in (None, self.marker(kind)) for kind in ("bos", "eos"))
            return agrees and self._configured_opening(config) == self._configured_opening(self.config)

        return frozenset(map(self._digest_with, filter(has_our_markers, self.background.former_configs)))

    @property
    def recorded_library(self) -> dict[str, str]:
        """What a folder's plan must record, if the ids may depend on the installed version of a library."""
        return {}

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
        if vocab_size == self.vocab_size:
            return self.fingerprint == fingerprint
        return vocab_size < self.vocab_size and self._fingerprint_below(vocab_size) == fingerprint

    @property
    @abstractmethod
    def token_bytes(self) -> TokenBytes:
        """The bytes that each id stands for. They are worked out once."""

    @abstractmethod
    def token_id(self, token: str) -> int | None: ...

    def token_text(self, number: int) -> str:
        """One token, as people name it."""
        return self.decode([number])

    @abstractmethod
    def decode(self, ids: Sequence[int] | Array) -> str:
        """Special tokens are shown."""

    @property
    def special_tokens(self) -> dict[str, int]:
        return {}

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return longest_of(self.special_tokens)

    @property
    def frame(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ids that the tokenizer itself would put before and after a text."""
        return (), ()

    def marker(self, kind: str, token: str | None = None) -> int | None:
        """The id of `token` if one is given, or else of the configured "bos" or "eos". Never a guess."""
        if not token:
            return self._configured(kind, self.config)
        if (found := self.token_id(token)) is None:
            raise TokenloomError(f'`{kind}_token`: "{token}" is not a token of {self.name}. Give the text of one.')
        return found

    def _configured(self, kind: str, config: dict[str, Any]) -> int | None:
        named, number = config.get(f"{kind}_token"), config.get(f"{kind}_token_id")
        if named is not None:
            return self.token_id(named) if isinstance(named, str) else None
        return number if isinstance(number, int) and 0 <= number < self.vocab_size else None

    def _configured_opening(self, config: dict[str, Any]) -> int | None:
        """BOS, if the config asks for it before each text."""
        return self._configured("bos", config) if config.get("add_bos_token") is True else None

    def doubt_about_eos(self) -> str | None:
        """A warning, if the model's config ends a text with another token than the tokenizer's config does."""
        ours = self.marker("eos")
        theirs = [number for number in self.background.model_eos_ids if 0 <= number < self.vocab_size]
        if ours is None or not theirs or ours in theirs:
            return None
        used, other = self.token_text(ours), self.token_text(theirs[0])
        return (
            f"Documents end with {used} (id {ours}), which the tokenizer's config names, but config.json names "
            f"{other} (id {theirs[0]}). Pass {option('eos_token', used)} or {option('eos_token', other)}."
        )

    @property
    def chat_templates(self) -> dict[str, str]:
        """By name. The usual one is "default"."""
        configured = self.config.get("chat_template")
        if isinstance(configured, list):
            return {each["name"]: each["template"] for each in configured}
        return {"default": str(configured)} if configured else {}


class ByteTokenizer(Tokenizer, Encoder):
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a document. It needs no download."""

    DEFINITION = BYTES_DEFINITION
    description = "built in"
    vocab_size = 257

    def _fingerprint_below(self, vocab_size: int) -> str:
        return "bytes"

    @cached_property
    def token_bytes(self) -> TokenBytes:
        by_id = {byte: bytes([byte]) for byte in range(256)} | {256: b"<eos>"}
        return TokenBytes.of(by_id, self.vocab_size, Decoding.JOINED)

    def token_id(self, token: str) -> int | None:
        return 256 if token == "<eos>" else ord(token) if len(token) == 1 and token.isascii() else None

    def encode(self, texts: Any) -> Encoded:
        return Encoded(Documents(*text_buffers(texts)))

    def decode(self, ids: Sequence[int] | Array) -> str:
        return b"".join(bytes([each]) if each < 256 else b"<eos>" for each in map(int, ids)).decode(errors="replace")

"""A tokenizer that a tokenizer.json defines, and what its decoder makes of each token."""

import bisect
import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tokenloom.arrays import Array, digest
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError
from tokenloom.tokenization import library, reference
from tokenloom.tokenization.base import NO_FRAME, Frame, Tokenizer
from tokenloom.tokenization.definition import Definition, Json, from_byte_level, markers_of, steps_of
from tokenloom.tokenization.token_bytes import Decoding, TokenBytes
from tokenloom.tokenization.version_differences import why_versions_may_differ

_BYTE_TOKEN = re.compile(rb"<0x([0-9A-Fa-f]{2})>")
_WORDPIECE_CLEANUP = [
    *((f" {ending}", ending) for ending in (".", "?", "!", ",")),
    (" ' ", "'"),
    *((f" {ending}", ending) for ending in ("n't", "'m")),
    (" do not", " don't"),
    *((f" {ending}", ending) for ending in ("'s", "'ve", "'re")),
]


class HuggingFaceTokenizer(Tokenizer):
    @cached_property
    def parsed(self) -> Definition:
        return Definition(self.name, self.definition)

    @property
    def pipeline(self) -> Json:
        """The content of its tokenizer.json. Read its stages with `steps_of`. Its model has only the settings."""
        return self.parsed.pipeline

    def with_pipeline(self, pipeline: Json) -> "HuggingFaceTokenizer":
        """The same name and config, with a changed `pipeline`."""
        return HuggingFaceTokenizer(self.name, self.parsed.text_of(pipeline), self.config)

    @cached_property
    def _reference(self) -> reference.Reference:
        return reference.reference_for(self.name, self.parsed)

    @property
    def recorded_library(self) -> dict[str, str]:
        if library.is_version_1() and not self.parsed.is_format_2 and why_versions_may_differ(self.pipeline):
            return {"tokenizers_library": "1.0"}
        return {}

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        return {token["content"]: token["id"] for token in self.pipeline["added_tokens"] if token["special"]}

    @cached_property
    def ids_by_token(self) -> dict[str, int]:
        """The whole vocabulary, as the definition spells it, with the added tokens."""
        return self.parsed.vocab | self._added_ids

    def _fingerprint_below(self, vocab_size: int) -> str:
        ids = self.ids_by_token
        numbers = sorted(ids.values())
        count = bisect.bisect_left(numbers, vocab_size)
        return digest([sorted(ids, key=ids.__getitem__)[:count], numbers[:count]])

    @cached_property
    def fingerprint(self) -> str:
        return str(self.parsed.remembered(["fingerprint"], lambda: self._fingerprint_below(self.vocab_size)))

    @property
    def vocab_size(self) -> int:
        return self.parsed.vocab_size

    @cached_property
    def token_bytes(self) -> TokenBytes:
        def work_out() -> list[str]:
            by_id, decoding = _decode_each(self.parsed, self.ids_by_token)
            return TokenBytes.of(by_id, self.vocab_size, decoding).as_plain_data()

        return TokenBytes.from_plain_data(self.parsed.remembered(["token bytes"], work_out))

    @cached_property
    def frame(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        before, after = markers_of(self.pipeline)
        if not before and (bos := self._configured_opening(self.config)) is not None:
            before = [bos]
        return tuple(before), tuple(after)

    @cached_property
    def _added_ids(self) -> dict[str, int]:
        """The ids of the added tokens. Markers are nearly always among them, so the vocabulary need not be parsed."""
        return {token["content"]: token["id"] for token in self.pipeline["added_tokens"]}

    def token_id(self, token: str) -> int | None:
        return self._added_ids[token] if token in self._added_ids else self.parsed.vocab.get(token)

    def token_text(self, number: int) -> str:
        ids = self._added_ids if number in self._added_ids.values() else self.parsed.vocab
        return next((token for token, each in ids.items() if each == number), "")

    def decode(self, ids: Sequence[int] | Array) -> str:
        return self._reference.decode(np.asarray(ids).tolist())

    def encode_exactly(self, texts: list[str], parse_special_tokens: bool, frame: Frame = NO_FRAME) -> Documents:
        """By the reference alone."""
        try:
            return self._reference.encode(texts, parse_special_tokens, frame)
        except TokenloomError:
            raise
        except Exception as error:  # the library raises nothing narrower
            raise TokenloomError(f"{self.name} cannot encode the text: {error}. Check `tokenizer`.") from error


def _decode_each(parsed: Definition, vocabulary: dict[str, int]) -> tuple[dict[int, bytes], Decoding]:
    """The bytes of each id in mid-text, and how far decoding is the same as joining them.

    The library cannot say: it only gives text, never parts of a character.
    """
    pipeline, steps = parsed.pipeline, steps_of(parsed.pipeline, "decoder")
    if any(step["type"] == "ByteLevel" for step in steps or steps_of(pipeline, "pre_tokenizer")):
        return _of_byte_level(parsed, vocabulary, is_only_step=len(steps) == 1)
    if not steps:  # the library then puts a space between tokens
        spaced = {number: b" " + token.encode() for token, number in vocabulary.items()}
        return spaced, Decoding.JOINED_BUT_FOR_LEADING_SPACES
    tokens = [token.encode() for token in vocabulary]
    decodings, is_fused = [], False
    for step in steps:
        tokens, decoding = _after_fusing(step, tokens) if is_fused else _after(step, tokens)
        decodings.append(decoding)
        is_fused |= step["type"] == "Fuse"
    return dict(zip(vocabulary.values(), tokens, strict=True)), max(decodings, key=list(Decoding).index)


def _of_byte_level(
    parsed: Definition, vocabulary: dict[str, int], is_only_step: bool
) -> tuple[dict[int, bytes], Decoding]:
    decoded = {number: from_byte_level(token) for token, number in vocabulary.items()}
    # An added "é" is matched as that text, though the decoder takes it for the byte E9.
    size, pipeline = len(parsed.model["vocab"]), parsed.pipeline
    added = {token["id"]: token["content"].encode() for token in pipeline["added_tokens"] if token["id"] >= size}
    is_joined = is_only_step and added.items() <= decoded.items()
    return decoded | added, Decoding.JOINED if is_joined else Decoding.OTHER


def _after(step: Json, tokens: list[bytes]) -> tuple[list[bytes], Decoding]:
    match step:
        case {"type": "Fuse"}:
            return tokens, Decoding.JOINED
        case {"type": "Replace", "pattern": {"String": old}, "content": new}:
            return _replaced(tokens, old, new), Decoding.JOINED
        case {"type": "ByteFallback"}:
            found = map(_BYTE_TOKEN.fullmatch, tokens)
            decoded = [bytes([int(byte[1], 16)]) if byte else token for byte, token in zip(found, tokens, strict=True)]
            return decoded, Decoding.JOINED
        case {"type": "Metaspace", "replacement": space}:
            return _replaced(tokens, space, " "), Decoding.JOINED_BUT_FOR_LEADING_SPACES
        case {"type": "WordPiece"}:
            prefix = step["prefix"].encode()
            tokens = [token.removeprefix(prefix) if token.startswith(prefix) else b" " + token for token in tokens]
            for old, new in _WORDPIECE_CLEANUP if step["cleanup"] else []:
                tokens = _replaced(tokens, old, new)
            return tokens, Decoding.JOINED_BUT_FOR_LEADING_SPACES
        case {"type": "BPEDecoder", "suffix": suffix}:  # the last word gets no space
            return _replaced(tokens, suffix, " "), Decoding.OTHER
    return tokens, Decoding.OTHER


def _after_fusing(step: Json, tokens: list[bytes]) -> tuple[list[bytes], Decoding]:
    """As `_after`, once the tokens are one string, in which a step could reach across them."""
    if step["type"] == "Strip" and (step["content"], step["start"], step["stop"]) == (" ", 1, 0):
        return tokens, Decoding.JOINED_BUT_FOR_LEADING_SPACES
    return _after(step, tokens)[0], Decoding.OTHER


def _replaced(tokens: list[bytes], old: str, new: str) -> list[bytes]:
    old_bytes, new_bytes = old.encode(), new.encode()
    return [token.replace(old_bytes, new_bytes) for token in tokens]

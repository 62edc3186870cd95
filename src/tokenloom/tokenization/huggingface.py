"""A tokenizer that a tokenizer.json defines."""

import bisect
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tokenloom.arrays import Array, digest
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError
from tokenloom.tokenization import reference
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.decoders import decode_each
from tokenloom.tokenization.definition import Definition
from tokenloom.tokenization.pipeline_steps import Json, markers_of
from tokenloom.tokenization.reference.base import Reference
from tokenloom.tokenization.reference.differences import why_versions_may_differ
from tokenloom.tokenization.token_bytes import TokenBytes


class HuggingFaceTokenizer(Tokenizer):
    @cached_property
    def parsed(self) -> Definition:
        return Definition(self.name, self.definition)

    @property
    def pipeline(self) -> Json:
        """The content of its tokenizer.json. Read its stages with `steps_of`."""
        return self.parsed.pipeline

    def with_pipeline(self, pipeline: Json) -> "HuggingFaceTokenizer":
        """The same name and config, with a changed `pipeline`."""
        return HuggingFaceTokenizer(self.name, self.parsed.text_of(pipeline), self.config)

    @cached_property
    def _reference(self) -> Reference:
        return reference.reference_for(self.name, self.parsed)

    def start_building(self) -> None:
        if reference.is_version_1():
            self._reference.start_building()

    @property
    def recorded_library(self) -> dict[str, str]:
        if reference.is_version_1() and not self.parsed.is_format_2 and why_versions_may_differ(self.pipeline):
            return {"tokenizers_library": "1.0"}
        return {}

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        return {token["content"]: token["id"] for token in self.pipeline["added_tokens"] if token["special"]}

    @cached_property
    def ids_by_token(self) -> dict[str, int]:
        """The whole vocabulary, as the definition spells it, with the added tokens."""
        return self.parsed.vocab | {token["content"]: token["id"] for token in self.pipeline["added_tokens"]}

    def _fingerprint_below(self, vocab_size: int) -> str:
        ids = self.ids_by_token
        numbers = sorted(ids.values())
        count = bisect.bisect_left(numbers, vocab_size)
        return digest([sorted(ids, key=ids.__getitem__)[:count], numbers[:count]])

    @cached_property
    def vocab_size(self) -> int:
        return max(self.ids_by_token.values(), default=-1) + 1

    @cached_property
    def token_bytes(self) -> TokenBytes:
        by_id, decoding = decode_each(self.pipeline, self.ids_by_token)
        return TokenBytes.of(by_id, self.vocab_size, decoding)

    @cached_property
    def frame(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        before, after = markers_of(self.pipeline)
        if not before and (bos := self._configured_opening(self.config)) is not None:
            before = [bos]
        return tuple(before), tuple(after)

    def token_id(self, token: str) -> int | None:
        return self.ids_by_token.get(token)

    def token_text(self, number: int) -> str:
        return next((token for token, each in self.ids_by_token.items() if each == number), "")

    def decode(self, ids: Sequence[int] | Array) -> str:
        return self._reference.decode(np.asarray(ids).tolist())

    def encode_exactly(self, texts: list[str], parse_special_tokens: bool) -> Documents:
        """By the reference alone, without markers."""
        try:
            return self._reference.encode(texts, parse_special_tokens)
        except TokenloomError:
            raise
        except Exception as error:  # the library raises nothing narrower
            raise TokenloomError(f"{self.name} cannot encode the text: {error}. Check `tokenizer`.") from error

"""tokenizers 0.22 and 0.23."""

import functools
from typing import Any

from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError
from tokenloom.lazy import lazy
from tokenloom.tokenization.definition import not_a_tokenizer
from tokenloom.tokenization.reference import long_texts
from tokenloom.tokenization.reference.base import Reference


class Version0(Reference):
    def encode(self, texts: list[str], parse_special_tokens: bool) -> Documents:
        encode = functools.partial(_ids, self._backend(parse_special_tokens))
        short = iter(encode([text for text in texts if len(text) <= long_texts.LONG_TEXT]))
        return Documents.from_lists(
            [next(short) if len(text) <= long_texts.LONG_TEXT else self._cutter.encode(encode, text) for text in texts]
        )

    def decode(self, ids: list[int]) -> str:
        backend = self._backend(next(iter(self._backends), False))  # either one will do
        return str(backend.decode(ids, skip_special_tokens=False))

    @lazy
    def _cutter(self) -> long_texts.Cutter:
        return long_texts.Cutter(self._definition)

    @lazy
    def _backends(self) -> dict[bool, Any]:
        """How special tokens are read is a setting of the object, so threads cannot share one for both ways."""
        return {}

    def _backend(self, parse_special_tokens: bool) -> Any:
        with self._building:
            if parse_special_tokens not in self._backends:
                backend = self._build()
                backend.encode_special_tokens = not parse_special_tokens
                self._backends[parse_special_tokens] = backend
        return self._backends[parse_special_tokens]

    def _build(self) -> Any:
        if self._definition.is_format_2:
            raise TokenloomError(
                f"{self._name} was saved by tokenizers 1, and {self._library.__version__} is installed. "
                'Give the original tokenizer.json, or pip install "tokenizers==1.0.*".'
            )
        try:
            return self._library.Tokenizer.from_str(self._definition.text_of(self._pipeline))
        except Exception as error:  # the library raises nothing narrower
            raise not_a_tokenizer(self._name, error) from error


def _ids(backend: Any, texts: list[str]) -> list[list[int]]:
    return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]

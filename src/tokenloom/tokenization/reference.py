"""Hugging Face `tokenizers`, which defines the right ids, behind one interface.

Versions 0.23 and 1.0 have different engines and interfaces. Where their ids differ, those of 0.23 are the right ones.
"""

import functools
import threading
from abc import ABC, abstractmethod
from typing import Any, Literal

import numpy as np

from tokenloom.arrays import offsets_of
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError, warn
from tokenloom.lazy import lazy
from tokenloom.tokenization import library, long_texts, version_differences
from tokenloom.tokenization.ascii_texts import AsciiNormalizer
from tokenloom.tokenization.base import Frame
from tokenloom.tokenization.code_points import Screen
from tokenloom.tokenization.definition import Definition, Json, not_a_tokenizer

# A second pipeline takes as long to compile as the first, which pays only on about so much text.
_CHARACTERS_WORTH_COMPILING = 16 << 20
_Variant = Literal["whole", "with old tables", "after the ASCII table"]


class Reference(ABC):
    """It neither truncates, pads nor drops merges, and may be called from any thread. It is built on first use."""

    def __init__(self, name: str, definition: Definition) -> None:
        self._library, self._name, self._definition = library.installed(), name, definition
        self._building = threading.Lock()
        self._built: dict[Any, Any] = {}  # the library's objects, by the one setting in which they differ
        self._pipeline = definition.repeatable
        if definition.pipeline["model"].get("dropout"):
            warn(f"{name}: BPE dropout is switched off, so that the same text always gives the same ids.")

    @abstractmethod
    def encode(self, texts: list[str], parse_special_tokens: bool, frame: Frame) -> Documents:
        """With no markers but those of the `frame`."""

    @abstractmethod
    def decode(self, ids: list[int]) -> str:
        """Special tokens are shown."""


class _Version0(Reference):
    """tokenizers 0.22 and 0.23.

    How special tokens are read is a setting of its object, so threads cannot share one for both ways.
    """

    def encode(self, texts: list[str], parse_special_tokens: bool, frame: Frame) -> Documents:
        encode = functools.partial(_ids, self._backend(parse_special_tokens))
        short = iter(encode([text for text in texts if len(text) <= long_texts.LONG_TEXT]))
        ids = [next(short) if len(text) <= long_texts.LONG_TEXT else self._long.encode(encode, text) for text in texts]
        return frame.around(Documents.from_lists(ids))

    def decode(self, ids: list[int]) -> str:
        backend = self._backend(next(iter(self._built), False))  # either one will do
        return str(backend.decode(ids, skip_special_tokens=False))

    @lazy
    def _long(self) -> long_texts.LongTextEncoder:
        return long_texts.LongTextEncoder(self._definition)

    def _backend(self, parse_special_tokens: bool) -> Any:
        with self._building:
            if parse_special_tokens not in self._built:
                backend = self._build()
                backend.encode_special_tokens = not parse_special_tokens
                self._built[parse_special_tokens] = backend
        return self._built[parse_special_tokens]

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


class _Version1(Reference):
    """tokenizers 1.0. It needs little memory for a long text, so nothing is cut."""

    _characters_seen = 0

    def encode(self, texts: list[str], parse_special_tokens: bool, frame: Frame) -> Documents:
        options = {"add_special_tokens": False, "encode_special_tokens": not parse_special_tokens}
        encodings: list[Any] = [None] * len(texts)
        for variant, own in self._by_variant(texts, parse_special_tokens).items():
            encoded = self._compiled(variant).encode_batch(list(own.values()), **options)
            for index, encoding in zip(own, encoded, strict=True):
                encodings[index] = encoding
        return _framed(encodings, frame)

    def decode(self, ids: list[int]) -> str:
        return str(self._compiled("whole").decode(ids, skip_special_tokens=False))

    def _by_variant(self, texts: list[str], parse_special_tokens: bool) -> dict[_Variant, dict[int, str]]:
        """What each variant of the pipeline is to encode, by the text's index."""
        usual = dict(enumerate(texts))
        variants: dict[_Variant, dict[int, str]] = {"whole": usual}
        if indices := self._needing_old_tables(texts):
            variants["with old tables"] = {index: usual.pop(index) for index in indices}
        self._characters_seen += sum(map(len, texts))
        if self._characters_seen > _CHARACTERS_WORTH_COMPILING and not parse_special_tokens and self._ascii:
            indices = [index for index, text in usual.items() if self._ascii.takes(text)]
            variants["after the ASCII table"] = {index: self._ascii.normalized(usual.pop(index)) for index in indices}
        return variants

    @lazy
    def _ascii(self) -> AsciiNormalizer | None:
        return AsciiNormalizer.of(self._definition)

    def _needing_old_tables(self, texts: list[str]) -> list[int]:
        if not self._screen:
            return []
        from tokenloom.arrow_buffers import strings_of  # it loads Arrow

        wide = [index for index, text in enumerate(texts) if not text.isascii()]
        caught = self._screen.catches(strings_of([texts[index] for index in wide]))
        return [wide[place] for place in np.flatnonzero(caught)]

    @lazy
    def _screen(self) -> Screen | None:
        ranges = [] if self._definition.is_format_2 else version_differences.changed_characters(self._pipeline)
        return Screen([], ranges) if ranges else None

    def _compiled(self, variant: _Variant) -> Any:
        with self._building:
            if variant not in self._built:
                if not self._definition.is_format_2 and version_differences.loses_text_in_version_1(self._definition):
                    raise TokenloomError(
                        f"{self._name}: tokenizers {self._library.__version__} ignores its byte_fallback, and would "
                        'lose the bytes that its vocabulary lacks. Run pip install "tokenizers<1".'
                    )
                try:
                    self._built[variant] = library.compiled(self._definition.text_of(self._pipeline_of(variant)))
                except ValueError as error:
                    raise TokenloomError(
                        f"{self._name}: tokenizers {self._library.__version__} does not load it ({error}). Check "
                        '`tokenizer`, or pip install "tokenizers<1", which runs more kinds of pipeline.'
                    ) from error
        return self._built[variant]

    def _pipeline_of(self, variant: _Variant) -> Json:
        if variant == "after the ASCII table" and self._ascii:
            return self._ascii.rest
        return version_differences.with_old_tables(self._pipeline) if variant == "with old tables" else self._pipeline


def _framed(encodings: list[Any], frame: Frame) -> Documents:
    """The library hands out each document as a new int64 array, which is let go before the next takes its memory."""
    offsets = offsets_of([length and length + frame.size for length in map(len, encodings)])
    tokens = np.empty(offsets[-1], frame.dtype or np.uint32)
    filled = np.flatnonzero(np.diff(offsets))
    begins, ends = offsets[filled] + len(frame.before), offsets[filled + 1] - len(frame.after)
    for index, begin, end in zip(filled.tolist(), begins.tolist(), ends.tolist(), strict=True):
        tokens[begin:end] = np.from_dlpack(encodings[index].ids_dlpack)
    tokens[offsets[filled, None] + np.arange(len(frame.before))] = frame.before
    tokens[ends[:, None] + np.arange(len(frame.after))] = frame.after
    return Documents(tokens, offsets)


def reference_for(name: str, definition: Definition) -> Reference:
    return (_Version1 if library.is_version_1() else _Version0)(name, definition)

"""Hugging Face `tokenizers`, which defines the right ids."""

import json
import re
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tokenloom.arrays import Array, Int64s, digest
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError, warn
from tokenloom.lazy import collector_paused
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.decoders import decode_each
from tokenloom.tokenization.token_bytes import TokenBytes

# The reference needs about 100 bytes of memory per character, so longer texts go through it a stretch at a time.
LONG_TEXT = 1 << 20
_STRETCH = 1 << 17
_CONTEXT = 512
_BUILDING = threading.Lock()
_WORD_END = re.compile(r"(?<=[^\W\d_])[ \n,.，。]")


class HuggingFaceTokenizer(Tokenizer):
    def backend(self, parse_special_tokens: bool) -> Any:
        """A `tokenizers.Tokenizer` that neither truncates nor pads. It is shared: do not change it."""
        with _BUILDING:
            if parse_special_tokens not in self._backends:
                # The first one was built to be looked at, and serves whichever way is asked for first.
                backend = self.new_backend(parse_special_tokens) if self._backends else self._first_backend
                backend.encode_special_tokens = not parse_special_tokens
                self._backends[parse_special_tokens] = backend
        return self._backends[parse_special_tokens]

    def new_backend(self, parse_special_tokens: bool) -> Any:
        import tokenizers

        try:
            backend = tokenizers.Tokenizer.from_str(self.definition)
        except Exception as error:  # the library raises nothing narrower
            raise TokenloomError(f"{self.name}: not a tokenizer.json ({error}). Check --tokenizer.") from error
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = not parse_special_tokens
        if getattr(backend.model, "dropout", None):
            warn(f"{self.name}: BPE dropout is switched off, so that the same text always gives the same ids.")
            backend.model.dropout = None
        return backend

    @cached_property
    def _first_backend(self) -> Any:
        return self.new_backend(parse_special_tokens=False)

    @cached_property
    def _backends(self) -> dict[bool, Any]:
        return {}

    @cached_property
    def _serialized(self) -> str:
        return str(self._first_backend.to_str())

    @property
    def model_text(self) -> str:
        """`pipeline["model"]` as JSON, cut from the end of what the reference wrote: dumping it again is slow."""
        return self._serialized.partition(',"model":')[2][:-1]

    @cached_property
    def pipeline(self) -> dict[str, Any]:
        """The definition as the reference understands it: defaults filled in, added ids as it assigns them."""
        with collector_paused():
            pipeline: dict[str, Any] = json.loads(self._serialized)
        return pipeline

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        return {token["content"]: token["id"] for token in self.pipeline["added_tokens"] if token["special"]}

    @cached_property
    def ids_by_token(self) -> dict[str, int]:
        """The whole vocabulary, as the definition spells it, with the added tokens."""
        vocab = self.pipeline["model"]["vocab"]
        ids = vocab if isinstance(vocab, dict) else {token: number for number, (token, _) in enumerate(vocab)}
        return ids | {token["content"]: token["id"] for token in self.pipeline["added_tokens"]}

    def _fingerprint_below(self, vocab_size: int) -> str:
        ids = self.ids_by_token
        tokens = sorted((token for token, number in ids.items() if number < vocab_size), key=ids.__getitem__)
        return digest([tokens, [ids[token] for token in tokens]])

    @cached_property
    def vocab_size(self) -> int:
        return max(self.ids_by_token.values(), default=-1) + 1

    @cached_property
    def token_bytes(self) -> TokenBytes:
        by_id, decoding = decode_each(self.pipeline, self.ids_by_token)
        return TokenBytes.of(by_id, self.vocab_size, decoding)

    @cached_property
    def frame(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        import tokenizers

        stand_in = tokenizers.Tokenizer(tokenizers.models.WordLevel({"text": self.vocab_size}, "text"))
        ids = self._first_backend.post_process(stand_in.encode("text")).ids
        place = ids.index(self.vocab_size)
        before, after = tuple(ids[:place]), tuple(ids[place + 1 :])
        if not before and self.config.get("add_bos_token") is True and (bos := self.marker("bos")) is not None:
            before = (bos,)
        return before, after

    def token_id(self, token: str) -> int | None:
        return self.ids_by_token.get(token)

    def decode(self, ids: Sequence[int] | Array) -> str:
        text: str = self._first_backend.decode(np.asarray(ids).tolist(), skip_special_tokens=False)
        return text

    def encode_exactly(self, texts: list[str], parse_special_tokens: bool) -> Documents:
        backend = self.backend(parse_special_tokens)
        try:
            short = iter(_ids(backend, [text for text in texts if len(text) <= LONG_TEXT]))
            ids = [next(short) if len(text) <= LONG_TEXT else _encode_long(backend, text) for text in texts]
        except Exception as error:
            raise TokenloomError(f"{self.name} cannot encode the text: {error}. Check --tokenizer.") from error
        return Documents.from_lists(ids)

    def encode_with_offsets(self, texts: list[str], controls: list[list[int]] | None) -> list[tuple[Array, Int64s]]:
        backend, aliases, real_ids = self._aliasing
        if controls is None:
            controls = [[found.start() for found in self.special_pattern.finditer(text)] for text in texts]
        spelled = []
        for text, places in zip(texts, controls, strict=True):
            parts = [text[begin + 1 : end] for begin, end in zip([-1, *places], [*places, len(text)], strict=True)]
            spelled.append(
                parts[0] + "".join(aliases[text[at]] + part for at, part in zip(places, parts[1:], strict=True))
            )
        encodings = backend.encode_batch(spelled, add_special_tokens=False)
        return [(real_ids[each.ids], np.array(each.offsets, np.int64).reshape(-1, 2)) for each in encodings]

    @cached_property
    def _aliasing(self) -> tuple[Any, dict[str, str], Array]:
        """A backend that reads special tokens as text, unless their first character is swapped for its alias.

        So one text can both use a special token and quote it, and is still encoded in one piece.
        """
        import tokenizers

        backend = self.new_backend(parse_special_tokens=False)
        backend.post_processor = None  # it would trim white space off the offsets
        firsts = sorted({token[0] for token in self.special_tokens})
        if len(firsts) > 16:
            raise TokenloomError(f"{self.name}: loss masks allow special tokens to start in at most 16 ways.")
        aliases = {first: chr(0xFDE0 + number) for number, first in enumerate(firsts)}
        special = [token for token in self.pipeline["added_tokens"] if token["special"]]
        names = [aliases[token["content"][0]] + token["content"][1:] for token in special]
        rules = ("single_word", "lstrip", "rstrip", "normalized")
        pairs = list(zip(names, special, strict=True))
        backend.add_tokens(
            [tokenizers.AddedToken(name, **{rule: token[rule] for rule in rules}) for name, token in pairs]
        )
        real_ids = np.arange(self.vocab_size + len(names), dtype=np.uint32)
        real_ids[[backend.token_to_id(name) for name in names]] = [token["id"] for token in special]
        return backend, aliases, real_ids


def _ids(backend: Any, texts: list[str]) -> list[list[int]]:
    return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]


def _cuts(backend: Any, text: str) -> Iterator[tuple[int, int]]:
    """Ends of words across which no token reaches, each with the number of tokens in the context before it."""
    position = _STRETCH
    while found := _WORD_END.search(text, position):
        cut = found.start()
        before, across = _ids(backend, [text[cut - _CONTEXT : cut], text[cut - _CONTEXT : cut + _CONTEXT]])
        is_clean = across[: len(before)] == before
        if is_clean:
            yield cut, len(before)
        position = cut + (_STRETCH if is_clean else _CONTEXT)


def _encode_long(backend: Any, text: str) -> Array:
    """Each stretch is encoded behind the text before it, whose tokens are then dropped: so it gets no dummy prefix."""
    cuts = [(0, 0), *_cuts(backend, text)]
    ends = [cut for cut, _ in cuts[1:]] + [len(text)]
    parts = []
    for first in range(0, len(cuts), 8):
        batch = list(zip(cuts[first : first + 8], ends[first : first + 8], strict=True))
        encoded = _ids(backend, [text[max(begin - _CONTEXT, 0) : end] for (begin, _), end in batch])
        parts += [np.array(ids[skip:], np.uint32) for ids, ((_, skip), _) in zip(encoded, batch, strict=True)]
    return np.concatenate(parts)

"""Control tokens that a message quotes stay text, while the template's own become their ids.

The messages are rendered a second time with each quote spoiled, which shows which tokens are the template's. Those are
given an alias: a noncharacter in place of their first character. An encoder that knows the aliases, and reads the real
tokens as text, then encodes the conversation in one piece.
"""

import itertools
import re
from typing import Any

import numpy as np

from tokenloom.arrays import Array
from tokenloom.documents import Documents
from tokenloom.errors import RecordError, TokenloomError
from tokenloom.lazy import lazy
from tokenloom.tokenization.base import Encoded, Encoder, Tokenizer, longest_of
from tokenloom.tokenization.chat.template import ChatTemplate
from tokenloom.tokenization.chat.turns import OTHERS, OWN, PROBE
from tokenloom.tokenization.huggingface import HuggingFaceTokenizer

_SPOILED = "\ufdd4"
_ALIASES = [chr(point) for point in range(0xFDE0, 0xFDF0)]
_CONTEXT = 64  # characters on each side of a quote that may change how it is cut
_REMEDY = "If it is meant as a special token, pass `parse_special_tokens=True`."


def _role_tokens(tokenizer: Tokenizer, template: ChatTemplate) -> set[str]:
    """DeepSeek's, among others, are not flagged as special, so quoting one would forge a turn."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return set()
    try:
        gaps = re.split(f"[{OTHERS}{OWN}]", template.render(PROBE))[1:-1]
    except RecordError:
        return set()
    added = longest_of(token["content"] for token in tokenizer.pipeline["added_tokens"] if token["content"].strip())
    # Of what stands before the assistant's words only the first counts: a <think> may follow, which messages do use.
    return {name for number, gap in enumerate(gaps) for name in added.findall(gap)[: None if number % 2 else 1]}


class ControlTokens(Encoder):
    """A tokenizer's special tokens and a template's role tokens. It encodes the texts that `with_aliases` gives."""

    description = "tokenizers, the reference (for conversations that quote a special token)"

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer = tokenizer
        self._names = set(tokenizer.special_tokens) | _role_tokens(tokenizer, template)
        self.pattern = longest_of(self._names)

    def spoil(self, text: str) -> str:
        """The text, as long as before, in which no control token is left."""
        count = 1
        while count:
            text, count = self.pattern.subn(lambda found: _SPOILED + found[0][1:], text)
        return text

    def with_aliases(self, text: str, spoiled: str) -> str:
        """`text` with an alias for each control token that the rendering of the spoiled messages has too."""
        stretches = spoiled.split(_SPOILED)
        starts = itertools.accumulate((len(stretch) + 1 for stretch in stretches), initial=0)
        if len(spoiled) != len(text) or not all(map(text.startswith, stretches, starts)):
            raise RecordError("a message quotes a special token that the chat template acts on.", _REMEDY)
        pieces, done = [], 0
        for found in self.pattern.finditer(spoiled):
            pieces += [text[done : found.start()], self._aliases[found[0]]]
            done = found.end()
        aliased = "".join([*pieces, text[done:]])
        self._check_quotes_stay_text(aliased)
        return aliased

    def _check_quotes_stay_text(self, aliased: str) -> None:
        """Some vocabularies (Unigram ones, as a rule) spell a quoted special token with its own id all the same."""
        # The token for unknown text may come of anything near the quote, and marks no turn.
        unknown = self._aliasing.pipeline["model"].get("unk_token")
        quotes = [each for each in self.pattern.finditer(aliased) if each[0] != unknown]
        windows = [aliased[max(each.start() - _CONTEXT, 0) : each.end() + _CONTEXT] for each in quotes]
        documents = self._aliasing.encode_exactly(windows, False)
        for number, quote in enumerate(quotes):
            if self._aliasing.ids_by_token[quote[0]] in documents[number]:
                reason = f"a message quotes {quote[0]}, which this tokenizer cannot write as plain text."
                raise RecordError(reason, _REMEDY)

    def encode(self, texts: Any) -> Encoded:
        documents = self._aliasing.encode_exactly(texts.to_pylist(), False)
        return Encoded(Documents(self._real_ids[documents.tokens], documents.offsets))

    @lazy
    def _aliases(self) -> dict[str, str]:
        firsts = sorted({name[0] for name in self._names})
        if len(firsts) > len(_ALIASES):
            raise TokenloomError(
                f"{self._tokenizer.name}: a quoted special token cannot be kept as text, because they start in over "
                f"{len(_ALIASES)} ways. Pass `parse_special_tokens=True`."
            )
        return {name: _ALIASES[firsts.index(name[0])] + name[1:] for name in self._names}

    @lazy
    def _aliasing(self) -> HuggingFaceTokenizer:
        tokenizer = self._tokenizer
        assert isinstance(tokenizer, HuggingFaceTokenizer), "no other has control tokens"
        added = [token | {"special": token["content"] in self._names} for token in tokenizer.pipeline["added_tokens"]]
        aliases = [
            token | {"id": number, "content": self._aliases[token["content"]], "special": False}
            for number, token in enumerate((each for each in added if each["special"]), start=tokenizer.vocab_size)
        ]
        return tokenizer.with_pipeline(tokenizer.pipeline | {"added_tokens": added + aliases})

    @lazy
    def _real_ids(self) -> Array:
        real_ids = np.arange(self._aliasing.vocab_size, dtype=np.uint32)
        ids = self._aliasing.ids_by_token
        for name, alias in self._aliases.items():
            real_ids[ids[alias]] = ids[name]
        return real_ids

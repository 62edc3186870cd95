"""What a tokenizer loses of a text, so that its tokens cannot stand in for that text.

An unknown token shows in the tokens. Any other change leaves no trace there, so the tokenizer is tried on hard text.
"""

from typing import NamedTuple

from tokenloom.arrow_buffers import strings_of
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.definition import steps_of
from tokenloom.tokenization.encoders import encoder_for
from tokenloom.tokenization.huggingface import HuggingFaceTokenizer

# Those that real text has most often come first, since the first that fails is the example in a message.
_PROBES = [
    *["The Cat", "one\ntwo", "one  two", "one\ttwo", "one, (two) don't .", "one two", " one", "  one", "one ", "one\n"],
    *["one\r\n\r\ntwo", "12345 6.7", "café", "cafe\u0301", "ﬁne x²", "“one”…"],
    *["数据，集", "한국어", "हिन्दी", "a 👩\u200d👧"],
    *["one▁two", "one ##two", "one</w>two", "one\u3000two", "one\u200btwo", "one\ufefftwo", "one\ufffdtwo"],
    # Every byte that UTF-8 can hold, as a vocabulary may lack some.
    *(f"one{chr(point)}two" for point in [*range(0x100), *range(0x100, 0x800, 0x40), 0x800]),
    *(f"one{chr(point)}two" for point in [*range(0x1000, 0x11000, 0x1000), *range(0x40000, 0x110000, 0x40000)]),
]


class Loss(NamedTuple):
    text: str
    decoded: str


def unknown_id(tokenizer: Tokenizer) -> int | None:
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return tokenizer.token_id("<unk>")
    model = tokenizer.pipeline["model"]
    number: int | None = tokenizer.token_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
    return number


def first_loss(old: Tokenizer, new: Tokenizer) -> Loss | None:
    """A text that `old` changes, and for which that gives other ids from `new`. What both lose is no loss."""
    probes, unknown = _PROBES + _own_probes(old), unknown_id(old)
    encoded = encoder_for(old, fast_path=False).encode(strings_of(probes))
    taken = (text for index, text in enumerate(probes) if index not in encoded.refused)
    for index, text in enumerate(taken):
        ids = encoded.documents[index].tolist()
        if unknown not in ids and (decoded := old.decode(ids)) != text:
            both = encoder_for(new, fast_path=False).encode(strings_of([text, decoded]))
            if both.refused or both.documents[0].tolist() != both.documents[1].tolist():
                return Loss(text, decoded)
    return None


def _own_probes(tokenizer: Tokenizer) -> list[str]:
    """What its normalizer replaces, and added tokens that swallow the spaces beside them."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return []
    steps, added = steps_of(tokenizer.pipeline, "normalizer"), tokenizer.pipeline["added_tokens"]
    replaced = [pattern for step in steps for pattern in step.get("pattern", {}).values()]
    stripping = [token["content"] for token in added if token.get("lstrip") or token.get("rstrip")]
    return [f"one {text} two" for text in replaced + stripping]

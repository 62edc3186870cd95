"""Which encoder serves a tokenizer."""

import dataclasses
from typing import Any

from tokenloom.tokenization.base import NO_FRAME, Encoded, Encoder, Frame, Tokenizer
from tokenloom.tokenization.huggingface import HuggingFaceTokenizer


def encoder_for(
    tokenizer: Tokenizer, parse_special_tokens: bool = False, frame: Frame = NO_FRAME, fast_path: bool = True
) -> Encoder:
    """With `parse_special_tokens`, a special token that a text quotes becomes its id, and does not stay text.

    Each document comes in the `frame`. Without `fast_path`, as after a failed audit, the reference does all the work.
    """
    if isinstance(tokenizer, HuggingFaceTokenizer):
        from tokenloom.tokenization.fast_path.guards import GuardedEncoder  # it loads Arrow

        return GuardedEncoder(tokenizer, parse_special_tokens, frame, fast_path)
    assert isinstance(tokenizer, Encoder), "the built-in tokenizers encode by themselves"
    return tokenizer if frame == NO_FRAME else _Framing(tokenizer, frame)


class _Framing(Encoder):
    def __init__(self, bare: Encoder, frame: Frame) -> None:
        self._bare, self._frame, self.description = bare, frame, bare.description

    def encode(self, texts: Any) -> Encoded:
        encoded = self._bare.encode(texts)
        return dataclasses.replace(encoded, documents=self._frame.around(encoded.documents))

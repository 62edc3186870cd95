"""Which encoder serves a tokenizer."""

from tokenloom.tokenization.base import Encoder, Tokenizer
from tokenloom.tokenization.huggingface import HuggingFaceTokenizer


def encoder_for(tokenizer: Tokenizer, parse_special_tokens: bool = False) -> Encoder:
    """With `parse_special_tokens`, a special token that a text quotes becomes its id, and does not stay text."""
    if isinstance(tokenizer, HuggingFaceTokenizer):
        from tokenloom.tokenization.fast_path.guards import GuardedEncoder  # it loads gigatoken

        return GuardedEncoder(tokenizer, parse_special_tokens)
    assert isinstance(tokenizer, Encoder), "the built-in tokenizers encode by themselves"
    return tokenizer

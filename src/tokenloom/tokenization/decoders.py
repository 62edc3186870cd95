"""What the decoder of a tokenizer.json makes of each token. The library only gives text, never parts of a character."""

import re

from tokenloom.tokenization.pipeline_steps import Json, from_byte_level, steps_of
from tokenloom.tokenization.token_bytes import Decoding

_BYTE_TOKEN = re.compile(rb"<0x([0-9A-Fa-f]{2})>")
_WORDPIECE_CLEANUP = [
    *((f" {ending}", ending) for ending in (".", "?", "!", ",")),
    (" ' ", "'"),
    *((f" {ending}", ending) for ending in ("n't", "'m")),
    (" do not", " don't"),
    *((f" {ending}", ending) for ending in ("'s", "'ve", "'re")),
]


def decode_each(pipeline: Json, vocabulary: dict[str, int]) -> tuple[dict[int, bytes], Decoding]:
    """The bytes of each id in mid-text, and how far decoding is the same as joining them."""
    steps = steps_of(pipeline, "decoder")
    if any(step["type"] == "ByteLevel" for step in steps or steps_of(pipeline, "pre_tokenizer")):
        return _of_byte_level(pipeline, vocabulary, is_only_step=len(steps) == 1)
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


def _of_byte_level(pipeline: Json, vocabulary: dict[str, int], is_only_step: bool) -> tuple[dict[int, bytes], Decoding]:
    decoded = {number: from_byte_level(token) for token, number in vocabulary.items()}
    # An added "é" is matched as that text, though the decoder takes it for the byte E9.
    size = len(pipeline["model"]["vocab"])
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
    """The step sees one string, so it could reach across tokens."""
    if step["type"] == "Strip" and (step["content"], step["start"], step["stop"]) == (" ", 1, 0):
        return tokens, Decoding.JOINED_BUT_FOR_LEADING_SPACES
    return _after(step, tokens)[0], Decoding.OTHER


def _replaced(tokens: list[bytes], old: str, new: str) -> list[bytes]:
    old_bytes, new_bytes = old.encode(), new.encode()
    return [token.replace(old_bytes, new_bytes) for token in tokens]

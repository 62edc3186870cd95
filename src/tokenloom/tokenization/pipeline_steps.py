"""Reading the pipeline in a tokenizer.json."""

from typing import Any

Json = dict[str, Any]

_KEY_OF_SEQUENCE = {
    "normalizer": "normalizers",
    "pre_tokenizer": "pretokenizers",
    "post_processor": "processors",
    "decoder": "decoders",
}
# Byte-level files spell each byte as a printable character: itself where it can, or else one from U+0100 on.
_MOVED = {byte: 256 + number for number, byte in enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD])}
_MOVED_BACK = {point: byte for byte, point in _MOVED.items()}


def steps_of(pipeline: Json, stage: str) -> list[Json]:
    """What the "normalizer", "pre_tokenizer", "post_processor" or "decoder" does, with its sequences flattened."""

    def flattened(step: Json | None) -> list[Json]:
        if step is None:
            return []
        if step["type"] != "Sequence":
            return [step]
        return [each for part in step[_KEY_OF_SEQUENCE[stage]] for each in flattened(part)]

    return flattened(pipeline[stage])


def as_byte_level(data: bytes) -> str:
    return data.decode("latin-1").translate(_MOVED)


BYTE_LEVEL_ALPHABET = frozenset(as_byte_level(bytes(range(256))))


def from_byte_level(token: str) -> bytes:
    """A token that is not spelled in the byte-level alphabet stands for its own text."""
    return token.translate(_MOVED_BACK).encode("latin-1") if BYTE_LEVEL_ALPHABET.issuperset(token) else token.encode()

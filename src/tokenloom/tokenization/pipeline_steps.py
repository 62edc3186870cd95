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
    """What the "normalizer", "pre_tokenizer", "post_processor" or "decoder" does, with its sequences flattened.

    What older files leave unsaid is filled in.
    """

    def flattened(step: Json | None) -> list[Json]:
        if step is None:
            return []
        if step.get("type") != "Sequence":
            return [_with_defaults(step)]
        return [each for part in step[_KEY_OF_SEQUENCE[stage]] for each in flattened(part)]

    return flattened(pipeline[stage])


def as_byte_level(data: bytes) -> str:
    return data.decode("latin-1").translate(_MOVED)


BYTE_LEVEL_ALPHABET = frozenset(as_byte_level(bytes(range(256))))


def from_byte_level(token: str) -> bytes:
    """A token that is not spelled in the byte-level alphabet stands for its own text."""
    return token.translate(_MOVED_BACK).encode("latin-1") if BYTE_LEVEL_ALPHABET.issuperset(token) else token.encode()


def _with_defaults(step: Json) -> Json:
    match step.get("type"):
        case None:
            return step | {"type": "unnamed"}
        case "ByteLevel":
            return {"use_regex": True} | step
        case "Metaspace":
            scheme = "never" if step.get("add_prefix_space") is False else step.get("prepend_scheme", "always")
            kept = {"type": "Metaspace", "replacement": step["replacement"]}
            return kept | {"prepend_scheme": scheme, "split": step.get("split") is not False}
    return step


def markers_of(pipeline: Json) -> tuple[list[int], list[int]]:
    """The ids that the post-processor puts before and after a text."""
    before: list[int] = []
    after: list[int] = []
    for step in steps_of(pipeline, "post_processor"):
        if "cls" in step:  # BERT's and RoBERTa's
            before, after = [step["cls"][1], *before], [*after, step["sep"][1]]
        elif "single" in step:
            pieces = [_ids_in_template(piece, step) for piece in step["single"]]
            place = pieces.index(None)
            before = [each for ids in pieces[:place] for each in ids or []] + before
            after = after + [each for ids in pieces[place:] for each in ids or []]
    return before, after


def _ids_in_template(piece: Json, template: Json) -> list[int] | None:
    """None where the text goes."""
    if "SpecialToken" in piece:
        piece = template["special_tokens"][piece["SpecialToken"]["id"]]
    return piece.get("ids")

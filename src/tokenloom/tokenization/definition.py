"""The text of a tokenizer.json, read as tokenizers 0.23 reads it, and the steps of its pipeline.

The library is not asked, because version 1.0 answers in another format, and fingerprints must not depend on that.
"""

import json
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

import xxhash

from tokenloom.errors import TokenloomError
from tokenloom.lazy import collector_paused
from tokenloom.tokenization import derived

Json = dict[str, Any]

BYTES_DEFINITION = '{"type": "bytes", "version": 1}\n'
PLAIN_TOKEN = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
NFC = {"type": "NFC"}
SPACE_AS_BAR = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}  # SentencePiece's normalizer

_STAGES = dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor", "decoder"))
_MODEL = re.compile(r'"model"\s*:\s*(?=\{)')
_ADDED_TOKENS = re.compile(r'"added_tokens"\s*:\s*(?=\[)')

_KEY_OF_SEQUENCE = {
    "normalizer": "normalizers",
    "pre_tokenizer": "pretokenizers",
    "post_processor": "processors",
    "decoder": "decoders",
}
# Byte-level files spell each byte as a printable character: itself where it can, or else one from U+0100 on.
_MOVED = {byte: 256 + number for number, byte in enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD])}
_MOVED_BACK = {point: byte for byte, point in _MOVED.items()}


class Definition:
    """`pipeline` is the file's content, with the model's type named and the added tokens numbered.

    Its model has only the settings. Parsing the vocabulary and the merges is slow, so that waits for the first use of
    `model`, which most jobs never make once the rest is in the cache.
    """

    def __init__(self, name: str, text: str) -> None:
        self._text, self._hash = text, xxhash.xxh3_128_hexdigest(text.encode())
        try:
            outline = self.remembered(["outline"], self._outline)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise not_a_tokenizer(name, reason) from error
        self.pipeline: Json = outline["pipeline"]
        self.vocab_size: int = outline["vocab_size"]
        self._model_place = slice(*outline["model_place"])

    def remembered(self, question: list[object], work_out: Callable[[], Any]) -> Any:
        """Plain data that follows from this definition and the `question` alone."""
        return derived.remembered([self._hash, *question], work_out)

    def _outline(self) -> Json:
        """All but the vocabulary and the merges. It reads every part that we use, so that a faulty file fails here."""
        with collector_paused():
            rest, model, place = _cut_out_model(self._text)
        self.model = model | {"type": model.get("type") or _type_of(model)}
        if not set(map(type, self.vocab.values())) <= {int}:
            raise TypeError("its ids are not all whole numbers")
        if self.model["type"] == "BPE" and not isinstance(model["merges"], list):
            raise TypeError("its merges are not a list")
        settings = {key: value for key, value in self.model.items() if key not in ("vocab", "merges")}
        added = self.numbered(rest.get("added_tokens") or [])
        pipeline = _STAGES | rest | {"model": settings, "added_tokens": added}
        for stage in _STAGES:
            steps_of(pipeline, stage)
        markers_of(pipeline)
        highest = max([-1, *self.vocab.values(), *(token["id"] for token in added)])
        return {"pipeline": pipeline, "vocab_size": highest + 1, "model_place": place}

    @cached_property
    def model(self) -> Json:
        """With its vocabulary and its merges."""
        with collector_paused():
            parsed: Json = json.loads(self._text[self._model_place])
        parsed.update(self.pipeline["model"])
        return parsed

    @cached_property
    def vocab(self) -> dict[str, int]:
        vocab = self.model["vocab"]
        return vocab if isinstance(vocab, dict) else {token: number for number, (token, _) in enumerate(vocab)}

    @property
    def repeatable(self) -> Json:
        """The pipeline as the reference runs it: it neither truncates, pads nor drops merges."""
        model = self.pipeline["model"]
        model = model | {"dropout": None} if model.get("dropout") else model
        return self.pipeline | {"truncation": None, "padding": None, "model": model}

    @property
    def is_format_2(self) -> bool:
        """tokenizers 1.0 saves this format, which has other steps, and which 0.23 cannot read."""
        return bool(self.pipeline.get("version") == "2.0")

    def numbered(self, added_tokens: list[Json]) -> list[Json]:
        """The added tokens with the library's ids, not the file's: a token's id in the vocabulary, or the next free."""
        next_id = len(self.model["vocab"])
        found: dict[str, Json] = {}
        for token in added_tokens:
            if not (text := token["content"]):
                continue
            number = found[text]["id"] if text in found else self.vocab.get(text, next_id)
            next_id = max(next_id, number + 1)
            found[text] = PLAIN_TOKEN | token | {"id": number}
        return sorted(found.values(), key=lambda token: token["id"])

    @cached_property
    def merges(self) -> list[tuple[str, str]]:
        """As pairs, by rank. One that is listed twice has its last rank."""
        listed = self.model["merges"]
        if listed and isinstance(listed[0], str):
            listed = [line.split(" ") for line in listed if not line.startswith("#version")]
        return list(reversed(dict.fromkeys(map(tuple, reversed(listed)))))

    @cached_property
    def plain_model(self) -> Json:
        """A BPE model with no dropout and each merge once. Nearly always that is the file's own."""
        model, listed = self.model, self.model["merges"]
        is_text = bool(listed) and isinstance(listed[0], str)
        is_plain = len(set(listed if is_text else map(tuple, listed))) == len(listed)
        if is_plain and not model.get("dropout") and not (is_text and listed[0].startswith("#version")):
            return model
        return model | {"merges": self.merges, "dropout": None}

    def text_of(self, pipeline: Json) -> str:
        """A changed `pipeline` as JSON. Writing the model is slow, so an unchanged one is copied from the file."""
        model = pipeline["model"]
        is_whole = "vocab" in model  # or else it has only the settings
        is_unchanged = model is self.model if is_whole else model == self.pipeline["model"]
        if is_unchanged:
            model_text = self._text[self._model_place]
        else:
            model_text = json.dumps(model if is_whole else self.model | model)
        rest = json.dumps({key: value for key, value in pipeline.items() if key != "model"})
        return f'{rest[:-1]}, "model": {model_text}}}'


def not_a_tokenizer(name: str, reason: object) -> TokenloomError:
    return TokenloomError(f"{name}: not a tokenizer.json ({reason}). Check `tokenizer`.")


def added_texts(text: str) -> set[str]:
    """A quick look at a tokenizer.json's added tokens, which parses nothing else. Empty if they cannot be read."""
    found = _ADDED_TOKENS.search(text)
    try:
        return {token["content"] for token in json.JSONDecoder().raw_decode(text, found.end())[0]} if found else set()
    except (ValueError, KeyError, TypeError, RecursionError):
        return set()


def _cut_out_model(text: str) -> tuple[Json, Json, tuple[int, int]]:
    """All but the model, the model, and where the model's text begins and ends."""
    for found in _MODEL.finditer(text):
        model, end = json.JSONDecoder().raw_decode(text, found.end())
        rest: Any = json.loads(f"{text[: found.end()]}0{text[end:]}")
        if rest.get("model") == 0:  # and not some inner key of that name
            return rest, model, (found.end(), end)
    json.loads(text)
    raise KeyError("model")


def _type_of(model: Json) -> str:
    """The type of a model that does not name it, as in GPT-2's file."""
    if "merges" in model:
        return "BPE"
    if isinstance(model["vocab"], list):
        return "Unigram"
    return "WordPiece" if "max_input_chars_per_word" in model else "WordLevel"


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


def stage_of(steps: list[Json], stage: str) -> Json | None:
    """A stage that runs these steps: the inverse of `steps_of`."""
    return {"type": "Sequence", _KEY_OF_SEQUENCE[stage]: steps} if len(steps) > 1 else next(iter(steps), None)


def as_byte_level(data: bytes) -> str:
    return data.decode("latin-1").translate(_MOVED)


BYTE_LEVEL_ALPHABET = frozenset(as_byte_level(bytes(range(256))))


def from_byte_level(token: str) -> bytes:
    """The bytes of a token. One that is not spelled in the byte-level alphabet stands for its own text."""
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

"""The text of a tokenizer.json, read as tokenizers 0.23 reads it.

The library is not asked, because version 1.0 answers in another format, and fingerprints must not depend on that.
"""

import json
import re
from functools import cached_property
from typing import Any

from tokenloom.errors import TokenloomError
from tokenloom.lazy import collector_paused
from tokenloom.tokenization.pipeline_steps import Json, markers_of, steps_of

PLAIN_TOKEN = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
_STAGES = dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor", "decoder"))
_MODEL = re.compile(r'"model"\s*:\s*(?=\{)')
_ADDED_TOKENS = re.compile(r'"added_tokens"\s*:\s*(?=\[)')


class Definition:
    """`pipeline` is the file's content, with the model's type named and the added tokens numbered."""

    def __init__(self, name: str, text: str) -> None:
        try:
            with collector_paused():
                rest, model, self._model_text = _cut_out_model(text)
            model["type"] = model.get("type") or _type_of(model)
            vocab = model["vocab"]
            self.vocab: dict[str, int] = (
                vocab if isinstance(vocab, dict) else {token: number for number, (token, _) in enumerate(vocab)}
            )
            self.pipeline: Json = _STAGES | rest | {"model": model}
            self.pipeline["added_tokens"] = self.numbered(rest.get("added_tokens") or [])
            self._check()
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise not_a_tokenizer(name, reason) from error

    def _check(self) -> None:
        """Touches all that is read later without the library's help, so that a fault shows here."""
        if not set(map(type, self.vocab.values())) <= {int}:
            raise TypeError("its ids are not all whole numbers")
        if self.pipeline["model"]["type"] == "BPE" and not isinstance(self.pipeline["model"]["merges"], list):
            raise TypeError("its merges are not a list")
        for stage in _STAGES:
            steps_of(self.pipeline, stage)
        markers_of(self.pipeline)

    @property
    def is_format_2(self) -> bool:
        """tokenizers 1.0 saves this format, which has other steps, and which 0.23 cannot read."""
        return bool(self.pipeline.get("version") == "2.0")

    def numbered(self, added_tokens: list[Json]) -> list[Json]:
        """The library ignores the ids in the file: a token keeps the one it has, or else takes the next."""
        next_id = len(self.pipeline["model"]["vocab"])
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
        listed = self.pipeline["model"]["merges"]
        if listed and isinstance(listed[0], str):
            listed = [line.split(" ") for line in listed if not line.startswith("#version")]
        return list(reversed(dict.fromkeys(map(tuple, reversed(listed)))))

    @cached_property
    def plain_model(self) -> Json:
        """A BPE model with no dropout and each merge once. Nearly always that is the file's own."""
        model: Json = self.pipeline["model"]
        listed = model["merges"]
        is_text = bool(listed) and isinstance(listed[0], str)
        is_plain = len(set(listed if is_text else map(tuple, listed))) == len(listed)
        if is_plain and not model.get("dropout") and not (is_text and listed[0].startswith("#version")):
            return model
        return model | {"merges": self.merges, "dropout": None}

    def text_of(self, pipeline: Json) -> str:
        """A changed `pipeline` as JSON. Writing the model is slow, so an unchanged one is copied from the file."""
        model = pipeline["model"]
        model_text = self._model_text if model is self.pipeline["model"] else json.dumps(model)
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


def _cut_out_model(text: str) -> tuple[Json, Json, str]:
    """All but the model, the model, and the model's text."""
    for found in _MODEL.finditer(text):
        model, end = json.JSONDecoder().raw_decode(text, found.end())
        rest: Any = json.loads(f"{text[: found.end()]}0{text[end:]}")
        if rest.get("model") == 0:  # and not some inner key of that name
            return rest, model, text[found.end() : end]
    json.loads(text)
    raise KeyError("model")


def _type_of(model: Json) -> str:
    """Old files, such as GPT-2's, do not say."""
    if "merges" in model:
        return "BPE"
    if isinstance(model["vocab"], list):
        return "Unigram"
    return "WordPiece" if "max_input_chars_per_word" in model else "WordLevel"

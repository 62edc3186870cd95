"""tokenizers 0.23 needs about 100 bytes of memory per character, so a long text goes through it a stretch at a time.

That is right only where the text after a cut is encoded the same whatever stands before it. No sample can show that:
with words of a fixed length, or a Unigram model on one long word, the first character decides the last token. So
there are cuts only at the ends of words, and only in pipelines that are known to start afresh there.
"""

import re
from collections.abc import Callable, Iterator

import numpy as np

from tokenloom.arrays import Array
from tokenloom.tokenization import split_patterns
from tokenloom.tokenization.definition import SPACE_AS_BAR, Definition, Json, steps_of

LONG_TEXT = 1 << 20
_STRETCH = 1 << 17
_CONTEXT = 512
_STRETCHES_AT_ONCE = 8
_LETTER = r"[^\W\d_]"
_ENDINGS = " \n,.，。"
# These change a character by itself or with its neighbours, and leave a letter and a space what they are.
_LOCAL_NORMALIZERS = ("NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "BertNormalizer", "Nmt", "Precompiled")
_LOCAL_PATTERNS = ({"Regex": " {2,}"}, {"String": "``"}, {"String": "''"})
_RESPELLING = ("ByteLevel", "Metaspace")

Encode = Callable[[list[str]], list[list[int]]]


class LongTextEncoder:
    def __init__(self, definition: Definition) -> None:
        endings = safe_endings(definition)
        self._word_end = re.compile(f"(?<={_LETTER})[{endings}]" if endings else r"\A(?!)")
        self._added = [token["content"] for token in definition.pipeline["added_tokens"]]

    def encode(self, encode: Encode, text: str) -> Array:
        """Each stretch is encoded behind the text before it, whose tokens are then dropped: so it gets no prefix."""
        cuts = [(0, 0), *self._cuts(encode, text)]
        stretches = list(zip(cuts, [cut for cut, _ in cuts[1:]] + [len(text)], strict=True))
        parts = []
        for first in range(0, len(stretches), _STRETCHES_AT_ONCE):
            batch = stretches[first : first + _STRETCHES_AT_ONCE]
            encoded = encode([text[max(begin - _CONTEXT, 0) : end] for (begin, _), end in batch])
            parts += [np.array(ids[skip:], np.uint32) for ids, ((_, skip), _) in zip(encoded, batch, strict=True)]
        return np.concatenate(parts)

    def _cuts(self, encode: Encode, text: str) -> Iterator[tuple[int, int]]:
        """Ends of words across which no token reaches, each with the number of tokens in the context before it."""
        position = _STRETCH
        while found := self._word_end.search(text, position):
            cut = found.start()
            before, across = encode([text[cut - _CONTEXT : cut], text[cut - _CONTEXT : cut + _CONTEXT]])
            touches_added = any(each in text[max(cut - len(each), 0) : cut + len(each) - 1] for each in self._added)
            is_clean = across[: len(before)] == before and not touches_added
            if is_clean:
                yield cut, len(before)
            position = cut + (_STRETCH if is_clean else _CONTEXT)


def safe_endings(definition: Definition) -> str:
    """The characters before which, after a letter, the pipeline starts afresh."""
    pipeline = definition.pipeline
    normalizers, splitters = steps_of(pipeline, "normalizer"), steps_of(pipeline, "pre_tokenizer")
    endings = list(map(_endings_of, splitters))
    if not all(map(_is_local, normalizers)) or None in endings:
        return ""
    if not any(endings):
        only_respells = all(step == SPACE_AS_BAR or step["type"] == "Prepend" for step in normalizers)
        is_spelled_plainly = only_respells and all(step["type"] != "ByteLevel" for step in splitters)
        return _never_merged(definition) if is_spelled_plainly else ""
    if SPACE_AS_BAR in normalizers:
        return ""
    # Only the first step that cuts is sure to see the text as it is written.
    first = next(each for step, each in zip(splitters, endings, strict=True) if each or step["type"] in _RESPELLING)
    return first or ""


def _is_local(normalizer: Json) -> bool:
    if normalizer["type"] == "Replace":
        return normalizer == SPACE_AS_BAR or normalizer["pattern"] in _LOCAL_PATTERNS
    return normalizer["type"] in (*_LOCAL_NORMALIZERS, "Prepend", "Strip")


def _endings_of(splitter: Json) -> str | None:
    """Where it is sure to cut after a letter. None if its cuts may depend on text that lies far away."""
    match splitter:
        case {"type": "ByteLevel", "use_regex": True} | {"type": "BertPreTokenizer" | "Whitespace"}:
            return _ENDINGS
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated" | "Removed"}:
            if not split_patterns.is_known(pattern):
                return None
            return _ENDINGS if r"\p{L}" in pattern else ""
        case {"type": "WhitespaceSplit"} | {"type": "Metaspace", "split": True}:
            return " "
        case {"type": "ByteLevel" | "Metaspace" | "Digits" | "Punctuation"} | {"pattern": {"String": " "}}:
            return ""
    return None


def _never_merged(definition: Definition) -> str:
    """The endings that no merge joins to a letter. Llama 2, Mistral and Gemma, which do not split, can be cut there."""
    model = definition.pipeline["model"]
    if model["type"] != "BPE" or not model.get("byte_fallback") or model.get("ignore_merges"):
        return ""
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        return ""
    tokens = "\0".join(left + right for left, right in definition.merges)
    if re.search(r"<0x[0-9A-F]{2}>", tokens):
        return ""
    joined = set(re.findall(f"(?<={_LETTER})[{_ENDINGS}▁]", tokens))
    return "".join(each for each in _ENDINGS if joined.isdisjoint([each, each.replace(" ", "▁")]))

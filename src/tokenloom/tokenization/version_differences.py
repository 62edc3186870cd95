"""Where tokenizers 1.0 gives other ids than 0.23, and how to make it give the same.

Mostly its Unicode tables are newer. A text that holds one of the few characters concerned goes through a slower
pipeline with the old tables spelled out. What remains are odd pipelines, for which a folder records the version.
"""

from tokenloom.tokenization import code_points, split_patterns
from tokenloom.tokenization.code_points import Ranges, character_class
from tokenloom.tokenization.definition import Definition, Json, as_byte_level, stage_of, steps_of

_CHANGED_BY_STEP = {
    **dict.fromkeys(("NFC", "NFD", "NFKC", "NFKD"), code_points.NORMALIZED_SINCE_1),
    "Lowercase": code_points.LOWERED_SINCE_1,
    "BertNormalizer": code_points.NORMALIZED_SINCE_1 + code_points.LOWERED_SINCE_1,
    "Digits": code_points.NUMERALS_SINCE_1,
    **dict.fromkeys(("Punctuation", "BertPreTokenizer"), code_points.PUNCTUATION_CHANGED_IN_1),
}
_SAME_STEPS = (
    *("StripAccents", "Nmt", "Precompiled", "Prepend", "Strip", "Replace"),
    *("ByteLevel", "Metaspace", "Whitespace", "WhitespaceSplit", "FixedLength", "CharDelimiterSplit", "Split"),
)
_ESCAPE = 0xF0000  # for private use, like those after it: no normalizer that we hide characters from touches them
_BYTES_OF_UTF8 = bytes([*range(0xC0), *range(0xC2, 0xF5)])


def why_versions_may_differ(pipeline: Json) -> str | None:
    """None for a pipeline that is known to give the same ids, given `with_old_tables`."""
    normalizers, splitters = steps_of(pipeline, "normalizer"), steps_of(pipeline, "pre_tokenizer")
    for step in normalizers + splitters:
        if step["type"] not in (*_SAME_STEPS, *_CHANGED_BY_STEP):
            return f"it has a {step['type']} step"
        pattern = step.get("pattern", {}).get("Regex")
        if pattern not in (None, " {2,}") and not split_patterns.is_known(pattern):
            return "it has a regular expression of its own"
    if normalizers and any(step.get("prepend_scheme") == "first" for step in splitters):
        return "it puts a space before the first word only, and has a normalizer"
    added = pipeline["added_tokens"]
    if any(token["single_word"] for token in added):
        return "it has an added token that must be a whole word"
    if any(token["rstrip"] for token in added) and any(token["content"][0].isspace() for token in added):
        return "it has an added token that strips white space, and one that starts with it"
    return None


def loses_text_in_version_1(definition: Definition) -> bool:
    """Whether it needs `<0x..>` tokens after `ByteLevel`. Version 1 ignores those, and drops their bytes."""
    pipeline, model = definition.pipeline, definition.pipeline["model"]
    if not model.get("byte_fallback") or model["type"] != "BPE":
        return False
    steps = steps_of(pipeline, "normalizer") + steps_of(pipeline, "pre_tokenizer")
    is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
    return is_byte_level and any(byte not in definition.vocab for byte in as_byte_level(_BYTES_OF_UTF8))


def changed_characters(pipeline: Json) -> Ranges:
    """The characters that the two versions treat differently in this pipeline."""
    steps = steps_of(pipeline, "normalizer") + steps_of(pipeline, "pre_tokenizer")
    return [each for step in steps for each in _CHANGED_BY_STEP.get(step["type"], [])]


def with_old_tables(pipeline: Json) -> Json:
    """A pipeline that does in either version what the given one does in 0.23."""
    changed = dict(pipeline)
    for stage, rewrite in [("normalizer", _old_normalizer), ("pre_tokenizer", _old_splitter)]:
        steps = steps_of(pipeline, stage)
        if any(step["type"] in _CHANGED_BY_STEP for step in steps):
            changed[stage] = stage_of([each for step in steps for each in rewrite(step)], stage)
    return changed


def _old_normalizer(step: Json) -> list[Json]:
    if step["type"] != "BertNormalizer":
        return _hiding(_CHANGED_BY_STEP[step["type"]], step) if step["type"] in _CHANGED_BY_STEP else [step]
    # Its cleaning would remove the stand-ins, so its parts run one by one.
    strips = step["lowercase"] if step.get("strip_accents") is None else step["strip_accents"]
    steps = [step | {"strip_accents": False, "lowercase": False}]
    idle = steps[0] | {"clean_text": False, "handle_chinese_chars": False}
    if strips:
        steps += _hiding(code_points.NORMALIZED_SINCE_1, idle | {"strip_accents": True})
    if step["lowercase"]:
        steps += _hiding(code_points.LOWERED_SINCE_1, idle | {"lowercase": True})
    return steps


def _hiding(ranges: Ranges, step: Json) -> list[Json]:
    """The step, with stand-ins in the place of these characters. The escape has one too, so any text comes back."""
    hidden = [_ESCAPE, *(point for first, last in ranges for point in range(first, last + 1))]
    pairs = [(chr(point), chr(_ESCAPE) + chr(_ESCAPE + number)) for number, point in enumerate(hidden, 1)]
    return [*(_replace(real, stand_in) for real, stand_in in pairs), step, *(_replace(s, r) for r, s in pairs[::-1])]


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _old_splitter(step: Json) -> list[Json]:
    match step["type"]:
        case "Digits":
            numerals = [(ord("0"), ord("9")), *code_points.OTHER_NUMERALS]
            return [_split(numerals, "Isolated" if step["individual_digits"] else "Contiguous")]
        case "Punctuation":
            return [_split(code_points.PUNCTUATION, step.get("behavior", "Isolated"))]
        case "BertPreTokenizer":
            return [{"type": "WhitespaceSplit"}, _split(code_points.PUNCTUATION, "Isolated")]
    return [step]


def _split(ranges: Ranges, behavior: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": character_class(ranges)}, "behavior": behavior, "invert": False}

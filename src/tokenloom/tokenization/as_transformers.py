"""The tokenizer that `AutoTokenizer` of transformers 5 really runs, where that is not the one in tokenizer.json.

For some classes named in tokenizer_config.json, transformers takes only the vocabulary from tokenizer.json and builds
the rest anew. SmolLM2 so loses its step that splits digits, and Llama 2 the space that it put after a special token.
For all classes, it takes the rules of added tokens from the config, and ignores `add_bos_token`.
"""

import threading
from typing import Any

import numpy as np
import pyarrow.compute as pc

from tokenloom.arrow_buffers import as_flags, strings_over
from tokenloom.documents import Documents
from tokenloom.tokenization.base import AuditMismatch, Encoder, Tokenizer
from tokenloom.tokenization.definition import NFC, Json, markers_of, stage_of, steps_of
from tokenloom.tokenization.encoders import encoder_for
from tokenloom.tokenization.huggingface import HuggingFaceTokenizer
from tokenloom.tokenization.split_patterns import SPLIT_PATTERNS

# The class that each type of model gets if its config names none. For types that are not here, transformers may
# overrule the class and run tokenizer.json as it is.
CLASS_OF_MODEL: dict[str | None, str | None] = {
    **dict.fromkeys((None, "llama", "smollm3", "falcon", "deepseek_v3")),
    **dict.fromkeys(("gpt2", "gpt_neo", "gptj", "codegen", "opt", "phi", "starcoder2"), "GPT2Tokenizer"),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"), "Qwen2Tokenizer"),
    **dict.fromkeys(("gpt_neox", "mamba", "mamba2", "mpt", "olmo", "olmoe"), "GPTNeoXTokenizer"),
}


def rebuilt_by_transformers(tokenizer: Tokenizer) -> Tokenizer | None:
    """The tokenizer that transformers runs. None if no difference is known, or if the user named a tokenizer.json."""
    if not isinstance(tokenizer, HuggingFaceTokenizer) or tokenizer.name.lower().endswith(".json"):
        return None
    pipeline = tokenizer.pipeline | _rebuilt_stages(tokenizer) | {"added_tokens": _added_tokens(tokenizer)}
    config = {key: value for key, value in tokenizer.config.items() if key != "add_bos_token"}
    if pipeline == tokenizer.pipeline:
        if tuple(markers_of(pipeline)[0]) == tokenizer.frame[0]:
            return None
        return HuggingFaceTokenizer(tokenizer.name, tokenizer.definition, config, tokenizer.background)
    return HuggingFaceTokenizer(tokenizer.name, tokenizer.parsed.text_of(pipeline), config, tokenizer.background)


class Departures:
    """Counts the texts to which `AutoTokenizer` gives other ids, markers aside. It may be called from any thread."""

    def __init__(self, tokenizer: Tokenizer, parse_special_tokens: bool) -> None:
        rebuilt = rebuilt_by_transformers(tokenizer)
        self._rebuilt = rebuilt if rebuilt and rebuilt.definition != tokenizer.definition else None
        self._parse_special = parse_special_tokens
        self._encoder: Encoder | None = None
        self._starting = threading.Lock()

    def count(self, texts: Any, documents: Documents) -> int:
        """`documents` holds our ids of the Arrow `large_string` array `texts`, without markers."""
        if self._rebuilt is None or not len(texts):
            return 0
        with self._starting:
            self._encoder = self._encoder or encoder_for(self._rebuilt, self._parse_special)
        try:
            theirs = self._encoder.encode(texts).documents
        except AuditMismatch:  # nothing of this encoder's is stored, and it has turned to the reference
            theirs = self._encoder.encode(texts).documents
        one, other = (strings_over(each.tokens.astype(np.uint32), each.offsets * 4) for each in (documents, theirs))
        return int(np.count_nonzero(as_flags(pc.not_equal(one, other))))


def _class_of(config: Json) -> str | None:
    model_type, named = config.get("model_type"), config.get("tokenizer_class")
    if model_type not in CLASS_OF_MODEL:
        return None
    is_overruled = model_type == "qwen2"  # its checkpoints are known to name wrong classes
    return CLASS_OF_MODEL[model_type] if is_overruled or not named else str(named).removesuffix("Fast")


def _rebuilt_stages(tokenizer: HuggingFaceTokenizer) -> Json:
    """The stages of the pipeline that transformers builds otherwise than tokenizer.json has them."""
    pipeline, config, model = tokenizer.pipeline, tokenizer.config, tokenizer.pipeline["model"]
    if model["type"] != "BPE" or tokenizer.parsed.is_format_2 or tokenizer.name.lower() == "allenai/dolma2-tokenizer":
        return {}
    byte_level = {"type": "ByteLevel", "add_prefix_space": bool(config.get("add_prefix_space")), "use_regex": True}
    stages: Json = {}
    normalizers: list[Json] = []
    splitters: list[Json]
    match _class_of(config):
        case "GPT2Tokenizer":
            splitters = [byte_level]
        case "GPTNeoXTokenizer":
            normalizers, splitters = [NFC], [byte_level]
            stages |= {"post_processor": None} if any(markers_of(pipeline)) else {}
        case "Qwen2Tokenizer":
            pattern = {"Regex": SPLIT_PATTERNS["Qwen 2"][0]}
            split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
            normalizers, splitters = [NFC], [split, byte_level | {"use_regex": False}]
        case "LlamaTokenizer" if model.get("byte_fallback"):
            scheme = "always" if config.get("legacy") else "first"
            scheme = "never" if config.get("add_prefix_space") is False else scheme
            splitters = [{"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}]
        case _:
            return {}
    if steps_of(pipeline, "normalizer") != normalizers:
        stages["normalizer"] = stage_of(normalizers, "normalizer")
    splitters = list(map(_with_offsets_trimmed, splitters))
    if splitters != list(map(_with_offsets_trimmed, steps_of(pipeline, "pre_tokenizer"))):
        stages["pre_tokenizer"] = stage_of(splitters, "pre_tokenizer")
    if model.get("ignore_merges"):
        stages["model"] = model | {"ignore_merges": False}
    return stages


def _with_offsets_trimmed(step: Json) -> Json:
    """The library needs this setting, which changes no id."""
    return step | {"trim_offsets": True} if step["type"] == "ByteLevel" else step


def _added_tokens(tokenizer: HuggingFaceTokenizer) -> list[Json]:
    background = tokenizer.background
    tokens = [*tokenizer.pipeline["added_tokens"], *background.declared_tokens]
    present = {token["content"] for token in tokens}
    tokens += [token for token in background.named_tokens if token["content"] not in present]
    return tokenizer.parsed.numbered(tokens)

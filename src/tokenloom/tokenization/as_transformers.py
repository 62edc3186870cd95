"""The tokenizer that a server built on transformers 5 really runs, where that is not the one in tokenizer.json.

For some classes named in tokenizer_config.json, transformers takes only the vocabulary from tokenizer.json and builds
the rest anew. SmolLM2 so loses its step that splits digits, and Llama 2 the space that it put after a special token.
"""

import json
from typing import Any

from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.huggingface import HuggingFaceTokenizer

_TRUSTING_MODELS = (None, "gpt2", "llama", "phi", "starcoder2")  # for others, transformers may overrule the class


def rebuilt_by_transformers(tokenizer: Tokenizer) -> Tokenizer | None:
    """None if it is the same, or if the user named the very tokenizer.json."""
    config = tokenizer.config
    if not isinstance(tokenizer, HuggingFaceTokenizer) or tokenizer.name.lower().endswith(".json"):
        return None
    if config.get("model_type") not in _TRUSTING_MODELS:
        return None
    pipeline, kind = tokenizer.pipeline, str(config.get("tokenizer_class")).removesuffix("Fast")
    splitter: dict[str, Any]
    if kind == "GPT2Tokenizer" and pipeline["model"]["type"] == "BPE":
        splitter = {"type": "ByteLevel", "add_prefix_space": bool(config.get("add_prefix_space")), "use_regex": True}
    elif kind == "LlamaTokenizer" and pipeline["model"].get("byte_fallback"):
        scheme = "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
        splitter = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    else:
        return None
    if not pipeline["normalizer"] and splitter.items() <= (pipeline["pre_tokenizer"] or {}).items():
        return None
    splitter |= {"trim_offsets": True} if kind == "GPT2Tokenizer" else {}
    changed = {"normalizer": None, "pre_tokenizer": splitter, "model": pipeline["model"] | {"ignore_merges": False}}
    return HuggingFaceTokenizer(tokenizer.name, json.dumps(pipeline | changed), config)

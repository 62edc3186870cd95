"""How other tools name their splits."""

import re

FAST_LLM_CONFIG = re.compile(r"fast_llm_config(?:_(?P<split>\w+))?\.yaml")
_SPELLINGS = {"training": "train", "valid": "validation", "val": "validation"}


def canonical_split(name: str) -> str:
    return _SPELLINGS.get(name.lower(), name.lower())

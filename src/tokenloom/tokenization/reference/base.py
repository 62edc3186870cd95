"""What either version of the library does for us."""

import threading
from abc import ABC, abstractmethod
from typing import Any

from tokenloom.documents import Documents
from tokenloom.errors import warn
from tokenloom.tokenization.definition import Definition
from tokenloom.tokenization.pipeline_steps import Json


class Reference(ABC):
    """It neither truncates, pads nor drops merges, and may be called from any thread. It is built on first use."""

    def __init__(self, library: Any, name: str, definition: Definition) -> None:
        self._library, self._name, self._definition = library, name, definition
        self._building = threading.Lock()
        self._pipeline: Json = definition.pipeline | {"truncation": None, "padding": None}
        if self._pipeline["model"].get("dropout"):
            warn(f"{name}: BPE dropout is switched off, so that the same text always gives the same ids.")
            self._pipeline["model"] = self._pipeline["model"] | {"dropout": None}

    @abstractmethod
    def encode(self, texts: list[str], parse_special_tokens: bool) -> Documents:
        """Without markers."""

    @abstractmethod
    def decode(self, ids: list[int]) -> str:
        """Special tokens are shown."""

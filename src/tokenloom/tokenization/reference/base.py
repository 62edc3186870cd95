"""What either version of the library does for us."""

import contextlib
import os
import threading
from abc import ABC, abstractmethod
from typing import Any

from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError, warn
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

    def start_building(self) -> None:
        def build() -> None:
            with contextlib.suppress(TokenloomError):  # the first real call raises it again
                self.decode([])

        thread = threading.Thread(target=build, name="tokenloom-tokenizer")
        os.register_at_fork(before=thread.join)  # or a child would find the lock held for good
        thread.start()

    @abstractmethod
    def encode(self, texts: list[str], parse_special_tokens: bool) -> Documents:
        """Without markers."""

    @abstractmethod
    def decode(self, ids: list[int]) -> str:
        """Special tokens are shown."""

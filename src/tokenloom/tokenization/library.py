"""Hugging Face `tokenizers` itself. Nothing else imports it."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

_compiling: dict[str, Future[Any]] = {}


def installed() -> Any:
    import tokenizers

    return tokenizers


def is_version_1() -> bool:
    return not installed().__version__.startswith("0.")


def compiled(text: str) -> Any:
    """What version 1 encodes with, for the text of a tokenizer.json."""
    return _compiling[text].result() if text in _compiling else _compile(text)


@contextlib.contextmanager
def compiling_early(text: str) -> Iterator[None]:
    """Version 1 compiles without the GIL, so another thread can do it meanwhile."""
    with ThreadPoolExecutor(1, "tokenloom-tokenizer") as thread:
        _compiling[text] = thread.submit(_compile, text)
        try:
            yield
        finally:
            del _compiling[text]


def _compile(text: str) -> Any:
    return installed().Tokenizer.from_str(text).compile()

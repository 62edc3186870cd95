"""Hugging Face `tokenizers` itself. Nothing else imports it."""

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


def compile_early(text: str) -> None:
    """Version 1 compiles without the GIL, so another thread can do it meanwhile. Only the latest is kept."""
    thread = ThreadPoolExecutor(1, "tokenloom-tokenizer")
    _compiling.clear()
    _compiling[text] = thread.submit(_compile, text)
    thread.shutdown(wait=False)


def _compile(text: str) -> Any:
    return installed().Tokenizer.from_str(text).compile()

"""Hugging Face `tokenizers`, which defines the right ids. Nothing else imports it.

Versions 0.23 and 1.0 have different engines and interfaces. Where their ids differ, those of 0.23 are the right ones.
"""

from typing import Any

from tokenloom.tokenization.definition import Definition
from tokenloom.tokenization.reference.base import Reference


def library() -> Any:
    import tokenizers

    return tokenizers


def is_version_1() -> bool:
    return not library().__version__.startswith("0.")


def reference_for(name: str, definition: Definition) -> Reference:
    if is_version_1():
        from tokenloom.tokenization.reference.version_1 import Version1

        return Version1(library(), name, definition)
    from tokenloom.tokenization.reference.version_0 import Version0

    return Version0(library(), name, definition)

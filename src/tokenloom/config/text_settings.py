"""The settings that `load_chunks` and a config's `text` entry share."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from tokenloom.config.base import Count, Model, Share, Whole
from tokenloom.settings import Settings


class TextSettings(Model):
    """Which documents of raw text, and how they are tokenized."""

    tokenizer: Any = Field(default=None, description="A hub name, a path, or bytes.")
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    text_field: str = Settings.text_field
    ids_field: str | None = None
    input_format: str | None = None
    encoding: str | None = None
    document_per: Literal["file", "line", "paragraph"] = Settings.document_per  # type: ignore[assignment]
    separator: str | None = None
    n_documents: Annotated[Count, Field(gt=0)] | None = None
    fraction: Annotated[Share, Field(gt=0)] | None = None
    portion: Literal["first", "last", "random"] = "first"
    portion_seed: Whole = 0
    bos: bool | None = None
    eos: bool | None = None
    eos_token: str | None = None
    parse_special_tokens: bool = Settings.parse_special_tokens
    on_error: Literal["fail", "skip"] = Settings.on_error  # type: ignore[assignment]

    @model_validator(mode="after")
    def _one_amount(self) -> Self:
        if self.n_documents is not None and self.fraction is not None:
            raise ValueError("n_documents and fraction are alternatives; give only one")
        return self

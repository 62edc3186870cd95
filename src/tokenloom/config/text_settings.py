"""The settings of a config's `text` entry, most of which `load_chunks` shares."""

import datetime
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
    delimiter: str | None = None
    quoting: Literal["double", "backslash", "none"] | None = None
    records_field: str | None = None
    unknown_as_text: bool = False
    n_documents: Annotated[Count, Field(gt=0)] | None = None
    fraction: Annotated[Share, Field(gt=0)] | None = None
    portion: Literal["first", "last", "random"] = "first"
    portion_seed: Whole = 0
    bos: bool | None = None
    eos: bool | None = None
    eos_token: str | None = None
    parse_special_tokens: bool = Settings.parse_special_tokens
    as_transformers: bool = Settings.as_transformers
    on_error: Literal["fail", "skip"] = Settings.on_error  # type: ignore[assignment]

    @model_validator(mode="after")
    def _one_amount(self) -> Self:
        if self.n_documents is not None and self.fraction is not None:
            raise ValueError("n_documents and fraction are alternatives; give only one")
        return self


class RecordTextSettings(TextSettings):
    """With the settings of records that have a loss mask, for which `load_chunks` has no place."""

    messages_field: str | None = None
    prompt_field: str | None = None
    completion_field: str | None = None
    chosen_field: str | None = None
    rejected_field: str | None = None
    spans_field: str | None = None
    labels_field: str | None = None
    mask_field: str | None = None
    chat: bool = Settings.chat
    tools_field: str | None = None
    system_field: str | None = None
    system: str | None = None
    train_on: Literal["all", "last"] = Settings.train_on  # type: ignore[assignment]
    chat_template: str | None = Field(default=None, description="A Jinja file, or the template itself.")
    template_arg: dict[str, Any] | list[str] | str | None = None
    template_date: datetime.date | str | None = None

"""The settings of a config's `text` entry, which `load_chunks` shares."""

import dataclasses
import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from tokenloom.config.base import Count, Model, Share, Whole
from tokenloom.settings import Settings


def _as_in_prepare(name: str) -> Any:
    """A field with the default and the help of that setting."""
    (setting,) = (each for each in dataclasses.fields(Settings) if each.name == name)
    return Field(default=setting.default, description=setting.metadata["help"])


class TextSettings(Model):
    """Which documents of raw text, and how they are tokenized."""

    tokenizer: Any = Field(default=None, description="A hub name, a path, or bytes.")
    config: str | None = _as_in_prepare("config")
    split: str | None = _as_in_prepare("split")
    revision: str | None = _as_in_prepare("revision")
    text_field: str = _as_in_prepare("text_field")
    ids_field: str | None = _as_in_prepare("ids_field")
    input_format: str | None = _as_in_prepare("input_format")
    encoding: str | None = _as_in_prepare("encoding")
    document_per: Literal["file", "line", "paragraph"] = _as_in_prepare("document_per")
    separator: str | None = _as_in_prepare("separator")
    delimiter: str | None = _as_in_prepare("delimiter")
    quoting: Literal["double", "backslash", "none"] | None = _as_in_prepare("quoting")
    column_names: list[str] | str | None = _as_in_prepare("column_names")
    records_field: str | None = _as_in_prepare("records_field")
    unknown_as_text: bool = _as_in_prepare("unknown_as_text")
    allow: list[str] | str | None = _as_in_prepare("allow")
    n_documents: Annotated[Count, Field(gt=0)] | None = Field(
        default=None, description="Take only this many documents."
    )
    fraction: Annotated[Share, Field(gt=0)] | None = Field(
        default=None, description="Take only this share of the documents."
    )
    portion: Literal["first", "last", "random"] = Field(
        default="first", description="Which documents `n_documents` or `fraction` takes."
    )
    portion_seed: Whole = Field(default=0, description="Of a random portion.")
    bos: bool | None = _as_in_prepare("bos")
    eos: bool | None = _as_in_prepare("eos")
    eos_token: str | None = _as_in_prepare("eos_token")
    parse_special_tokens: bool = _as_in_prepare("parse_special_tokens")
    as_transformers: bool = _as_in_prepare("as_transformers")
    on_error: Literal["fail", "skip"] = _as_in_prepare("on_error")
    messages_field: str | None = _as_in_prepare("messages_field")
    prompt_field: str | None = _as_in_prepare("prompt_field")
    completion_field: str | None = _as_in_prepare("completion_field")
    chosen_field: str | None = _as_in_prepare("chosen_field")
    rejected_field: str | None = _as_in_prepare("rejected_field")
    spans_field: str | None = _as_in_prepare("spans_field")
    labels_field: str | None = _as_in_prepare("labels_field")
    mask_field: str | None = _as_in_prepare("mask_field")
    chat: bool = _as_in_prepare("chat")
    tools_field: str | None = _as_in_prepare("tools_field")
    system_field: str | None = _as_in_prepare("system_field")
    system: str | None = _as_in_prepare("system")
    train_on: Literal["all", "last", "each"] = _as_in_prepare("train_on")
    prompts_only: bool = _as_in_prepare("prompts_only")
    chat_template: str | None = Field(default=None, description="A Jinja file, or the template itself.")
    template_arg: dict[str, Any] | list[str] | str | None = _as_in_prepare("template_arg")
    template_date: datetime.date | str | None = _as_in_prepare("template_date")

    @model_validator(mode="after")
    def _one_amount(self) -> Self:
        if self.n_documents is not None and self.fraction is not None:
            raise ValueError("n_documents and fraction are alternatives; give only one")
        return self

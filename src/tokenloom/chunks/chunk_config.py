"""`tl.ChunkConfig`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from tokenloom import storage
from tokenloom.config import syntax
from tokenloom.config.base import Count, Whole
from tokenloom.config.text_settings import TextSettings
from tokenloom.config.validation import explain
from tokenloom.errors import TokenloomError

Positive = Annotated[Count, Field(gt=0)]


class _InvalidSettings(TokenloomError):
    """Keeps pydantic's findings, so that they can be told again as those of a file."""

    def __init__(self, faults: ValidationError) -> None:
        super().__init__(str(explain(faults, "load_chunks", ChunkConfig)))
        self.faults = faults

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenloomError, self.args


class ChunkConfig(TextSettings):
    """The arguments of `load_chunks`, checked.

    Args:
        settings: the attributes below.

    Attributes:
        source: raw text or tokenized data, as `load_chunks` takes it.
        n_ctx: tokens in a chunk.
        n_samples: how many chunks to draw, without replacement; all of them, in order, by default.
        seed: picks them. A smaller `n_samples` gives the first chunks of a larger.
        max_n_ctx: the model's limit; a larger `n_ctx` is an error.
        bos: True starts each document with BOS, and "row" each chunk.
        n_documents, fraction: use only so many of the documents, or this share of them.
        portion: which of them: the "first", the "last" or a "random" choice.
        portion_seed: of that random choice.
        config, revision: of a Hugging Face dataset.
        split: of a Hugging Face dataset or a prepared folder; or a slice of one, such as "train[:10%]".
        ids_field: a column of ready token ids, which needs no tokenizer.
        text_field, input_format, encoding, document_per, separator: as for `prepare`.
        delimiter, quoting, column_names, records_field, unknown_as_text, allow, on_error: as for `prepare`.
        eos, eos_token, parse_special_tokens, as_transformers: as for `prepare`.
        messages_field, prompt_field, completion_field, chosen_field, rejected_field: as for `prepare`.
        spans_field, labels_field, mask_field: as for `prepare`. Chunks have no loss mask: every token is a target.
        chat, tools_field, system_field, system, train_on, prompts_only: as for `prepare`.
        chat_template, template_arg, template_date: as for `prepare`.
    """

    source: Any
    n_ctx: Positive
    n_samples: Positive | None = None
    seed: Whole = 0
    max_n_ctx: Positive | None = None
    bos: bool | Literal["row"] | None = False  # type: ignore[assignment]

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise _InvalidSettings(error) from None

    @model_validator(mode="after")
    def _fits_the_model(self) -> Self:
        if self.max_n_ctx and self.n_ctx > self.max_n_ctx:
            raise ValueError(f"n_ctx {self.n_ctx:,} is beyond the model's limit of {self.max_n_ctx:,}; lower it")
        if self.bos == "row" and self.n_ctx < 2:
            raise ValueError('with bos="row", n_ctx must be at least 2')
        return self

    @classmethod
    def from_yaml(cls, path: storage.PathLike) -> Self:
        """Read the settings from a file.

        Args:
            path: a YAML file. The paths in it are relative to it.
        """
        file = storage.absolute(path)
        settings = syntax.parse(syntax.read_text(file), file)
        if not isinstance(settings, dict):
            raise TokenloomError(f"{file}: expected a mapping with source, tokenizer and n_ctx.")
        settings = {str(key): value for key, value in settings.items()}
        for key in {"source", "tokenizer", "chat_template"} & set(settings):
            settings[key] = syntax.beside(settings[key], storage.parent(file))
        try:
            return cls(**settings)
        except _InvalidSettings as error:
            raise explain(error.faults, file, ChunkConfig) from None

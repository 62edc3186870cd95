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


class ChunkConfig(TextSettings):  # type: ignore[misc]
    """The arguments of `load_chunks`, checked. Chunks have no loss mask: every token is a target.

    Args:
        settings: the attributes below.

    Attributes:
        source: a hub name, files, texts in memory, a prepared folder, a selection or a `Dataset`.
        n_ctx: tokens in a chunk.
        n_samples: how many chunks to draw, without replacement; all of them, in order, by default.
        seed: picks them. A smaller `n_samples` gives the first chunks of a larger.
        max_n_ctx: the model's limit; a larger `n_ctx` is an error.
        bos: True starts each document with BOS, and "row" each chunk.
        split: of a Hugging Face dataset or a prepared folder; or a slice of one, such as "train[:10%]".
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
            raise ValueError(f"`n_ctx` {self.n_ctx:,} is beyond the model's limit of {self.max_n_ctx:,}; lower it")
        if self.bos == "row" and self.n_ctx < 2:
            raise ValueError('with `bos="row"`, `n_ctx` must be at least 2')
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

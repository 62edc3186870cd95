"""The settings of a config's `text` entry, which `load_chunks` shares."""

import dataclasses
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, create_model, model_validator

from tokenloom.config.base import Count, Model, Share, Whole
from tokenloom.settings import HubSettings, OutputSettings, ReadSettings, RecordSettings, TokenSettings
from tokenloom.settings.declare import about_of, explanation, like


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OfPrepare(HubSettings, ReadSettings, RecordSettings, TokenSettings):
    """The settings of `prepare` that decide the documents and their tokens."""

    on_error: str = like(OutputSettings, "on_error")


def _key_for(setting: dataclasses.Field[Any]) -> Any:
    about = about_of(setting)
    kind: Any = about.key_type or setting.type
    if about.choices:
        kind = Literal[tuple(about.choices)]
        kind = kind | None if setting.default is None else kind
    return kind, Field(default=setting.default, description=explanation(setting))


if TYPE_CHECKING:  # it sees the same attributes, but not that a model is frozen

    class _Keys(Model, _OfPrepare): ...  # type: ignore[misc]

else:
    _Keys = create_model(
        "_Keys", __base__=Model, **{each.name: _key_for(each) for each in dataclasses.fields(_OfPrepare)}
    )


class TextSettings(_Keys):  # type: ignore[misc]
    """Which documents of raw text, and how they are tokenized."""

    n_documents: Annotated[Count, Field(gt=0)] | None = Field(
        default=None, description="Take only this many documents."
    )
    fraction: Annotated[Share, Field(gt=0)] | None = Field(
        default=None, description="Take only this share of the documents."
    )
    portion: Literal["first", "last", "random"] = Field(
        default="first", description='Which documents `n_documents` or `fraction` takes: "first", "last" or "random".'
    )
    portion_seed: Whole = Field(default=0, description="Picks a random portion.")

    @model_validator(mode="after")
    def _one_amount(self) -> Self:
        if self.n_documents is not None and self.fraction is not None:
            raise ValueError("n_documents and fraction are alternatives; give only one")
        return self

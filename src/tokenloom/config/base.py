"""The base class and the kinds of value that all config models share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag, WithJsonSchema, WrapValidator

from tokenloom.errors import TokenloomError
from tokenloom.quantities import parse_count


def _count(value: Any) -> int:
    try:
        return parse_count("the count", value)
    except TokenloomError as error:
        raise ValueError(str(error)) from None


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


@dataclass(frozen=True)
class Loaded:
    """Stands for a path in a config that was written in Python and holds a `Dataset` object. No file can hold one."""

    node: Any

    def __repr__(self) -> str:
        return 'a Dataset, which only a "file" entry can hold'


def _path_or_loaded(value: Any, as_path: Callable[[Any], str]) -> Any:
    return value if isinstance(value, Loaded) else as_path(value)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | Loaded) else value


def _kind_of_weights(value: Any) -> str:
    return "by name" if isinstance(value, dict) else "in order"


Count = Annotated[int, BeforeValidator(_count), WithJsonSchema({"type": ["number", "string"]})]
Whole = Annotated[int, BeforeValidator(_not_boolean)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_boolean)]
Weights = Annotated[
    Annotated[list[Weight], Tag("in order")] | Annotated[dict[str, Weight], Tag("by name")],
    Discriminator(_kind_of_weights),
]
DatasetPath = Annotated[str, WrapValidator(_path_or_loaded)]
DatasetPaths = Annotated[list[DatasetPath], BeforeValidator(_as_list)]


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, defer_build=True)

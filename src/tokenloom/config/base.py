"""The base class and the kinds of number that all config models share."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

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


Count = Annotated[int, BeforeValidator(_count), WithJsonSchema({"type": ["number", "string"]})]
Whole = Annotated[int, BeforeValidator(_not_boolean)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_boolean)]


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, defer_build=True)

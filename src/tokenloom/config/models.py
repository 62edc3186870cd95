"""The entries of a dataset config, and the kinds of value in them. Their docstrings describe the JSON Schema."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    TypeAdapter,
    WithJsonSchema,
    WrapValidator,
    create_model,
    model_validator,
)

from tokenloom.errors import TokenloomError
from tokenloom.quantities import parse_count
from tokenloom.settings import HubSettings, OutputSettings, ReadSettings, RecordSettings, TokenSettings
from tokenloom.settings.declare import about_of, explanation, like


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


Dtype = Literal["uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64"]


class Stage(Model):
    """What changes from a point of the run on."""

    from_tokens: Count
    weights: Weights | None = Field(default=None, description="For a blend: in order, or by member name.")
    exclude: DatasetPaths = Field(default=[], description="Stored selections whose tokens become masked padding.")
    allow_unmatched: bool = Field(default=False, description="Go on if a selection is of other shards than the run's.")

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if self.weights is None and not self.exclude:
            raise ValueError('a stage needs "weights", "exclude" or both')
        return self


class Entry(Model):
    """The keys that every type has."""

    name: str | None = None
    stages: list[Stage] = []
    overlong: Literal["split", "truncate", "drop"] | None = Field(
        default=None, description="What best_fit does to its documents that are longer than a row."
    )

    @property
    def weighted_stages(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.weights is not None]

    @model_validator(mode="after")
    def _stages_fit(self) -> Self:
        if self.weighted_stages and "weights" not in type(self).model_fields:
            raise ValueError('only the stages of a "blended" dataset can have weights')
        starts = [stage.from_tokens for stage in self.stages]
        if starts != sorted(set(starts)) or any(stage.from_tokens == 0 for stage in self.weighted_stages):
            raise ValueError('from_tokens must be above 0 and rise from stage to stage; "weights" is the first stage')
        return self


class Memmap(Entry):
    """One shard, in any format."""

    type: Literal["memmap"]
    path: str
    num_documents: Count | None = None
    num_tokens: Count | None = None
    dtype: Dtype | None = Field(default=None, description="The token width, for files that do not record it.")
    loss_mask_path: str | None = Field(default=None, description="A file of one byte per token: 1 where loss is taken.")


class File(Entry):
    """Another config file, a prepared folder or a stored selection."""

    type: Literal["file"]
    path: DatasetPath
    split: str | None = None


class Concatenated(Entry):
    """The members' documents in order, as one source."""

    type: Literal["concatenated"]
    datasets: list["Config"] = Field(min_length=1)


class Slice(Entry):
    """Of n documents, those from round(begin * n) to round(end * n)."""

    type: Literal["slice"]
    dataset: "Config"
    begin: Share = 0
    end: Share = 1


class Blended(Entry):
    """Samples drawn from the members by weight. Weights in proportion to tokens join the members into one source."""

    type: Literal["blended"]
    datasets: list["Config"] = Field(min_length=1)
    weights: Weights | None = Field(default=None, description="In order, or by name. By tokens if left out.")
    join: bool = True
    legacy: bool = Field(default=False, description="Accepted for old files. It has no effect.")

    @property
    def all_weights(self) -> dict[str, list[float] | dict[str, float]]:
        """Those that are given, in the order of the run, each under its key in the config."""
        given = {"weights": self.weights} | {f"stages[{n}].weights": each.weights for n, each in enumerate(self.stages)}
        return {key: weights for key, weights in given.items() if weights is not None}

    @model_validator(mode="after")
    def _weights_fit(self) -> Self:
        for number, (key, weights) in enumerate(self.all_weights.items(), start=1):
            # Lists before the last stage may stop short: a source added with a stage had no weight before it.
            shortest = len(self.datasets) if number == len(self.all_weights) else 1
            if isinstance(weights, list) and not shortest <= len(weights) <= len(self.datasets):
                raise ValueError(f"{key} has {len(weights)} entries for {len(self.datasets)} datasets; give one each")
            if not any(weights if isinstance(weights, list) else weights.values()):
                raise ValueError(f"{key} are all 0; at least one must be above it")
        if self.weighted_stages and self.weights is None:
            raise ValueError('stages need "weights" for the time before the first')
        return self


class SamplingOverrides(Model):
    seed: Whole | None = None
    shuffle: Literal["epoch", "skip_first_epoch", "full", "disabled", "legacy"] | None = None
    gpu: bool | None = Field(default=None, description="Accepted for old files. It has no effect.")
    use_loss_masking_spans: bool | None = Field(default=None, description="Accepted for old files. Masks always apply.")


class Sampled(Entry):
    """Overrides the seed or the shuffling of all that is inside."""

    type: Literal["sampled"]
    dataset: "Config"
    sampling: SamplingOverrides = SamplingOverrides()


class Random(Entry):
    """Uniform random ids."""

    type: Literal["random"]
    vocab_size: Annotated[Count, Field(gt=0, le=1 << 31)] | None = None
    num_tokens: Annotated[Count, Field(gt=0, le=1 << 60)] = 10**9


class Text(TextSettings, Entry):  # type: ignore[misc]
    """Raw text or a hub dataset, tokenized into the cache when first loaded."""

    type: Literal["text"]
    source: str | list[str]


class ConcatenatedMemmap(Entry):
    """Deprecated: the shards that a folder's index.txt lists, or else all that are in it."""

    type: Literal["concatenated_memmap"]
    path: str


class Legacy(Entry):
    """Deprecated: shards that are each sliced by `split`, then blended."""

    type: Literal["legacy"]
    format: Literal["list", "file", "random"] = "list"
    path: list[str] | str = []
    split: list[Weight] = Field(default=[969, 30, 1], min_length=1, max_length=3)
    fim: dict[str, Any] = {}


Config = Annotated[
    Memmap | File | Concatenated | Slice | Blended | Sampled | Random | Text | ConcatenatedMemmap | Legacy,
    Field(discriminator="type"),
]


class WithMetadata(Model):
    config: Config
    metadata: dict[str, Any] | None = None


def json_schema() -> dict[str, Any]:
    schema = TypeAdapter(Config | WithMetadata).json_schema()
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "tokenloom dataset", **schema}

"""The entries of a dataset config. The docstrings here become the JSON Schema's descriptions."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, TypeAdapter, model_validator

from tokenloom.config.base import Count, DatasetPath, DatasetPaths, Model, Share, Weight, Weights, Whole
from tokenloom.config.text_settings import TextSettings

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

"""The scorers that apply a model: one learned from examples, one learned from a column, or a stored one."""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from tokenloom import storage
from tokenloom.arrow_buffers import as_arrow, strings_of
from tokenloom.datasets.dataset import Dataset, node_of
from tokenloom.errors import TokenloomError, import_extra
from tokenloom.loading.load import load_node
from tokenloom.loading.recognize import is_tokenized
from tokenloom.loading.selection_files import SelectionRecord, stored_model
from tokenloom.scanning.selection_writer import SelectionWriter
from tokenloom.scoring.linear_model import Kind, LinearModel
from tokenloom.scoring.scorer import DocumentsToScore, ScoreKernel, Scorer
from tokenloom.scoring.tasks import Task, from_column, kind_of, likeness
from tokenloom.settings.curation import ScoreSettings
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.decoding import check_ids
from tokenloom.tree.exclusions import without_excluded
from tokenloom.tree.node import Node
from tokenloom.tree.recorded_tokenizers import fitting_tokenizer, tokenizers_of


class ModelScorer(Scorer):
    def __init__(self, question: object, kind: Kind, name: str, tokenizer: Tokenizer, model: Callable[[], bytes]):
        self.question, self._tokenizer, self._model = [question, name], tokenizer, model
        self.columns = [name, f"{name}_probability"] if kind == "class" else [name]
        self.column_of_classes = name if kind == "class" else None

    def fit(self) -> bytes:
        return self._model()

    def kernel(self, fitted: bytes) -> ScoreKernel:
        model = LinearModel.from_bytes("The model of the unfinished run", fitted)
        return functools.partial(_scores, model, list(self.columns), self._tokenizer.vocab_size, self._tokenizer.name)

    def reuse_key(self, fitted: bytes) -> object:
        return [xxhash.xxh3_64_hexdigest(fitted), self.columns]

    def conclude(self, fitted: bytes, writer: SelectionWriter) -> dict[str, Any]:
        writer.keep_model(fitted)
        return {"model": LinearModel.from_bytes("The model of the unfinished run", fitted).report}


def model_scorer(data: Node, tokenizer: Tokenizer, settings: ScoreSettings) -> Scorer:
    if settings.model is not None:
        return _by_stored_model(data, tokenizer, settings.name, settings.model)
    if settings.learn is not None:
        return _by_column(data, tokenizer, settings.name, settings.learn)
    return _by_likeness(data, tokenizer, settings)


def _by_likeness(data: Node, tokenizer: Tokenizer, settings: ScoreSettings) -> Scorer:
    good = _examples("like", tokenizer, settings)
    bad = None if settings.unlike is None else _examples("unlike", tokenizer, settings)

    def task() -> Task:
        return likeness(good, bad or without_excluded(data), other_is_data=bad is None)

    question = ["like", *(each and each.identity.parts(["documents"]) for each in (good, bad))]
    return ModelScorer(question, "probability", settings.name, tokenizer, functools.partial(_learned, task, tokenizer))


def _by_column(data: Node, tokenizer: Tokenizer, name: str, column: str) -> Scorer:
    if not isinstance(column, str):
        raise TokenloomError(f"`learn` must be the name of a column; got {type(column).__name__}.")
    model = functools.partial(_learned, lambda: from_column(data, column), tokenizer)
    return ModelScorer(["learn", column], kind_of(data, column), name, tokenizer, model)


def _by_stored_model(data: Node, tokenizer: Tokenizer, name: str, scored: Any) -> Scorer:
    place, content = _model_of(scored)
    model = LinearModel.from_bytes(place, content)
    if not tokenizer.extends(model.tokenizer["fingerprint"], model.tokenizer["vocab_size"]):
        raise TokenloomError(
            f'The model in {place} was learned on the ids of {model.tokenizer["name"]}, and "{data.name}" has those of '
            f"a different tokenizer, {tokenizer.name}. Learn a model for this data, with `like` or `learn`."
        )
    return ModelScorer(["model", xxhash.xxh3_64_hexdigest(content)], model.kind, name, tokenizer, lambda: content)


def _model_of(scored: Any) -> tuple[str, bytes]:
    """Its own model, or else the only one among the selections that it comes through; and where that is."""
    if isinstance(scored, Dataset):
        place, nodes = f'"{scored.name}"', list(node_of(scored).selections())
        if own := _model_in(node_of(scored)):
            return place, own
    else:
        place = storage.absolute(scored)
        is_selection = storage.is_folder(place) and SelectionRecord.read(place) is not None
        if is_selection and (own := stored_model(place)):  # for this, the data that it rests on need not be there
            return place, own
        nodes = list(load_node(place).selections()) if is_selection else []
    places = {
        content: (node.selection and node.selection.folder) or f'"{node.name}"'
        for node in nodes
        if (content := _model_in(node))
    }
    if not places:
        raise TokenloomError(f"{place} holds no model. `model` takes the result of scoring with `like` or `learn`.")
    if len(places) > 1:
        raise TokenloomError(
            f"{place} was made with several models, which are in {' and '.join(places.values())}. "
            "Pass one of those as `model`."
        )
    content, place = places.popitem()
    return place, content


def _model_in(node: Node) -> bytes | None:
    if node.selection is None:
        return None
    return stored_model(node.selection.folder) if node.selection.folder else node.selection.model


def _learned(task: Callable[[], Task], tokenizer: Tokenizer) -> bytes:
    import_extra("sklearn", "learn")
    from tokenloom.scoring.fitting import fit  # it loads scikit-learn

    return fit(task(), tokenizer).to_bytes()


def _examples(option: str, tokenizer: Tokenizer, settings: ScoreSettings) -> Node:
    given, text_field = getattr(settings, option), settings.text_field
    node = load_node(given) if is_tokenized(given, text_field) else _tokenized(option, given, tokenizer, text_field)
    if not tokenizers_of(node.shards) and settings.tokenizer is None:
        raise TokenloomError(
            f'"{node.name}" does not record its tokenizer. If it is the data\'s, pass it as `tokenizer`.'
        )
    remedy = f"Give `{option}` the raw text, or prepare it with the data's tokenizer."
    fitting_tokenizer(tokenizer, node.shards, remedy)
    return without_excluded(node)


def _tokenized(option: str, given: Any, tokenizer: Tokenizer, text_field: str) -> Node:
    """Raw text, by way of the cache."""
    # These load pydantic and the readers of every format.
    from tokenloom.config.models import TextSettings
    from tokenloom.preparation.cache import prepare_cached

    settings = TextSettings(tokenizer=tokenizer, text_field=text_field, bos=False, eos=False)
    try:
        folder = prepare_cached(given, settings)
    except TokenloomError as error:
        raise TokenloomError(
            f"`{option}` cannot read the examples as plain text, and takes only `text_field`. If they are "
            "conversations or need another option, run `tokenloom prepare` on them with the data's tokenizer, and pass "
            f"its folder as `{option}`.\nPreparing them says: {error}"
        ) from error
    name = storage.name(os.fspath(given).rstrip("/")) if isinstance(given, str | os.PathLike) else option
    return load_node({"type": "file", "path": folder, "name": name})


def _scores(
    model: LinearModel, columns: list[str], vocab_size: int, tokenizer_name: str, batch: DocumentsToScore
) -> pa.Table:
    check_ids(batch.documents.tokens, vocab_size, tokenizer_name)
    predicted = model.predict(batch.documents)
    values = [as_arrow(predicted.max(axis=1))]
    if model.kind == "class":
        names = pa.concat_arrays([strings_of(model.classes), pa.nulls(1, pa.large_string())])
        chosen = np.where(np.isnan(predicted[:, 0]), len(model.classes), predicted.argmax(axis=1))
        values.insert(0, names.take(as_arrow(chosen)))
    return pa.Table.from_arrays(values, columns)

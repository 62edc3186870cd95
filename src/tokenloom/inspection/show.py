"""A training step or a document as text, from the config alone."""

import itertools
import json
from dataclasses import asdict
from typing import Any

import numpy as np

from tokenloom.arrays import Array, Bools, offsets_of
from tokenloom.datasets.dataset import Dataset, node_of
from tokenloom.errors import TokenloomError, warn
from tokenloom.inspection.marks import Marks
from tokenloom.loading.load import load
from tokenloom.sampling.checks import MAX_TOKENS_AT_ONCE, checked_length, packing_of
from tokenloom.sampling.provenance import Piece, origin_of
from tokenloom.sampling.sample_order import Order
from tokenloom.sampling.samples import checked_indices
from tokenloom.settings.declare import takes_arguments_of
from tokenloom.settings.tools import ShowSettings
from tokenloom.tokenization.base import Tokenizer
from tokenloom.training.run import run_of
from tokenloom.tree.recorded_tokenizers import fitting_tokenizer
from tokenloom.tree.table import DocumentTable

_CONTEXT = 4  # tokens decoded before a stretch, since a decoder drops a space that starts its text


@takes_arguments_of(ShowSettings)
def show(settings: ShowSettings) -> list[dict[str, Any]]:
    """The rows of a step, as plain JSON data: each one's sample, and its `Samples.locate` pieces.

    A piece also has "text": its stretches, each with "text" and "trained". Where the dataset's `spans` reach into a
    stretch, it has them as "spans" in its own characters, and as "token_spans". A dataset that is too small for one row
    is shown whole, as one row that is no sample.
    """
    dataset = load(settings.path, **settings.opening)
    state, seq_len, tokenizer = settings.state, settings.seq_len, settings.tokenizer
    node = node_of(dataset)
    decoder = node.tokenizer if tokenizer is None else fitting_tokenizer(tokenizer, node.shards)
    speller = _Speller(decoder, settings.mark_tokens, Marks(node, decoder))
    if settings.document is not None:
        if state is not None or settings.step:
            raise TokenloomError("Pass either `document` or a step. `tokenloom find --state` gives a text's steps.")
        return [_row_of_documents(dataset, [settings.document], speller)]
    is_short = state is None and seq_len is not None and dataset.num_tokens <= checked_length("seq_len", seq_len)
    if is_short and any(packing_of(source, settings.packing) == "concat" for source in node_of(dataset).mix().sources):
        warn(f'"{dataset.name}" has {dataset.num_tokens:,} tokens, too few for a row of {seq_len:,}. Showing them all.')
        return [_row_of_documents(dataset, list(range(dataset.num_documents)), speller)]
    return _rows_of_step(*run_of(dataset, settings).step(settings.step), speller)


class _Speller:
    """Turns a piece's ids into text."""

    def __init__(self, tokenizer: Tokenizer, mark_tokens: bool, marks: Marks) -> None:
        self._tokenizer, self._mark_tokens, self._marks = tokenizer, mark_tokens, marks

    def described(self, piece: Piece, ids: Array, trained: Bools) -> dict[str, Any]:
        changes = (np.flatnonzero(np.diff(trained)) + 1).tolist()
        bounds = itertools.pairwise([0, *changes, len(ids)] if len(ids) else [])
        stretches = [self._stretch(piece, ids, begin, end) | {"trained": bool(trained[begin])} for begin, end in bounds]
        # Columns may hold dates, bytes and NaN, which JSON lacks.
        columns = json.loads(json.dumps(piece.columns, default=str), parse_constant=str)
        return asdict(piece) | {"columns": columns, "text": stretches}

    def _stretch(self, piece: Piece, ids: Array, begin: int, end: int) -> dict[str, Any]:
        context, decode = max(begin - _CONTEXT, 0), self._tokenizer.decode
        before, text = decode(ids[context:begin]), decode(ids[context:end])
        text = text[len(before) :] if text.startswith(before) else decode(ids[begin:end])
        marks = self._marks.in_text(piece.index, piece.begin + context, ids[context:end], begin - context, len(text))
        if not self._mark_tokens:
            return {"text": text, **marks}
        own, spellings = ids[begin:end].tolist(), self._tokenizer.token_bytes
        if max(own) >= len(spellings):
            raise TokenloomError(f"{self._tokenizer.name} has no id {max(own)}. Pass the data's own `tokenizer`.")
        tokens = [spellings[each].decode(errors="backslashreplace") for each in own]
        return {"text": text, "ids": own, "tokens": tokens, **marks}


def _rows_of_step(order: Order, samples: range, speller: _Speller) -> list[dict[str, Any]]:
    if len(samples) * order.seq_len >= MAX_TOKENS_AT_ONCE:
        raise TokenloomError(f"A step of {len(samples):,} rows of {order.seq_len:,} is over the limit of 2^31 tokens.")
    indices = np.arange(samples.start, samples.stop)
    rows = order.rows(indices)
    trained = np.ones(rows.tokens.shape, np.bool_) if rows.untrained is None else ~rows.untrained
    shown = []
    for row, pieces in enumerate(order.pieces(indices)):
        places = [slice(piece.position, piece.position + piece.end - piece.begin) for piece in pieces]
        described = [
            speller.described(piece, rows.tokens[row, place], trained[row, place])
            for piece, place in zip(pieces, places, strict=True)
        ]
        shown.append({"row": row, "sample": samples[row], "pieces": described})
    return shown


def _row_of_documents(dataset: Dataset, numbers: list[int], speller: _Speller) -> dict[str, Any]:
    documents, node = checked_indices(numbers, dataset.num_documents, "documents"), node_of(dataset)
    table = DocumentTable(node)
    records = table.rows(documents).to_pylist()
    shown = [name for name in table.names if name == "parent_document" or name in table.stored_names]
    positions, parts = offsets_of(node.stream.lengths_of(documents)).tolist(), node.stream.parts_of(documents)
    labels = node.stream.labels_of_parts(documents[parts.owner], parts.place)
    pieces = []
    for (owner, begin, length, place, number), label in zip(np.stack(parts, axis=1).tolist(), labels, strict=True):
        index, shard = int(documents[owner]), node.shards[place]
        if not begin:
            ids, trained = dataset.document(index), dataset.loss_mask(index)
        file, _, row = origin_of(shard, number) or (None, None, None)
        piece = Piece(
            dataset=label or dataset.name,
            shard=shard.path,
            document=number,
            begin=begin,
            end=begin + length,
            position=positions[owner] + begin,
            source=file,
            row=row,
            index=index,
            columns={} if begin else {name: records[owner][name] for name in shown},
        )
        pieces.append(speller.described(piece, ids[piece.begin : piece.end], trained[piece.begin : piece.end]))
    return {"row": 0, "sample": None, "pieces": pieces}

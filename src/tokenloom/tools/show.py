"""A training step or a document as text, from the config alone."""

import itertools
import json
from dataclasses import asdict
from typing import Any

import numpy as np

from tokenloom.arrays import Array, Bools, offsets_of
from tokenloom.datasets.dataset import Dataset, node_of
from tokenloom.datasets.load import Loadable, load
from tokenloom.errors import TokenloomError, warn
from tokenloom.sampling.checks import MAX_TOKENS_AT_ONCE, checked_length, packing_of
from tokenloom.sampling.provenance import Piece
from tokenloom.sampling.sample_order import Order
from tokenloom.sampling.samples import checked_indices
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.tokenizer_files import TokenizerLike, load_tokenizer
from tokenloom.training.run import StateLike, run_of
from tokenloom.training.timeline import BatchSize

_CONTEXT = 4  # tokens decoded before a stretch, since a decoder drops a space that starts its text


def show(
    path: Loadable,
    *,
    document: int | None = None,
    state: StateLike | None = None,
    step: int = 0,
    seq_len: int | None = None,
    global_batch_size: BatchSize | None = None,
    seed: int = 0,
    shuffle: bool | str = True,
    packing: str | None = None,
    overlong: str | None = None,
    max_seq_len: int | None = None,
    pad_documents_to: int | None = None,
    mark_tokens: bool = False,
    tokenizer: TokenizerLike | None = None,
    split: str | None = None,
    dtype: str | None = None,
) -> list[dict[str, Any]]:
    """The rows of a step, as plain JSON data: each one's sample, and its `Samples.locate` pieces.

    A piece also has "text": its stretches, each with "text" and "trained". A dataset that is too small for one row is
    shown whole, as one row that is no sample.

    Args:
        path, split, dtype: as in `load`.
        document: show this document in place of a step, as one such row. Its columns include a selection's evidence.
        state: a loader's state, or a JSON file of it. It stands in for the run's settings.
        step: counted from 0.
        seq_len, seed, shuffle, packing, overlong, max_seq_len, pad_documents_to: the run's arguments of `samples`.
        global_batch_size: the run's; 1 by default.
        mark_tokens: give each stretch its "ids", and as "tokens" the text of each.
        tokenizer: for shards that do not record theirs.
    """
    dataset = load(path, split=split, dtype=dtype)
    speller = _Speller(node_of(dataset).tokenizer if tokenizer is None else load_tokenizer(tokenizer), mark_tokens)
    if document is not None:
        if state is not None or step:
            raise TokenloomError("Pass either --document or a step. `tokenloom find --state` gives a text's steps.")
        return [_row_of_documents(dataset, [document], speller)]
    is_short = state is None and seq_len is not None and dataset.num_tokens <= checked_length("seq_len", seq_len)
    if is_short and any(packing_of(source, packing) == "concat" for source in node_of(dataset).mix().sources):
        warn(f'"{dataset.name}" has {dataset.num_tokens:,} tokens, too few for a row of {seq_len:,}. Showing them all.')
        return [_row_of_documents(dataset, list(range(dataset.num_documents)), speller)]
    run = run_of(
        dataset,
        state,
        global_batch_size=global_batch_size,
        seq_len=seq_len,
        seed=seed,
        shuffle=shuffle,
        packing=packing,
        overlong=overlong,
        max_seq_len=max_seq_len,
        pad_documents_to=pad_documents_to,
    )
    return _rows_of_step(*run.step(step), speller)


class _Speller:
    """Turns a piece's ids into text."""

    def __init__(self, tokenizer: Tokenizer, mark_tokens: bool) -> None:
        self._tokenizer, self._mark_tokens = tokenizer, mark_tokens

    def described(self, piece: Piece, ids: Array, trained: Bools) -> dict[str, Any]:
        changes = (np.flatnonzero(np.diff(trained)) + 1).tolist()
        bounds = itertools.pairwise([0, *changes, len(ids)] if len(ids) else [])
        stretches = [self._stretch(ids, begin, end) | {"trained": bool(trained[begin])} for begin, end in bounds]
        # Columns may hold dates, bytes and NaN, which JSON lacks.
        columns = json.loads(json.dumps(piece.columns, default=str), parse_constant=str)
        return asdict(piece) | {"columns": columns, "text": stretches}

    def _stretch(self, ids: Array, begin: int, end: int) -> dict[str, Any]:
        context, decode = max(begin - _CONTEXT, 0), self._tokenizer.decode
        before, text = decode(ids[context:begin]), decode(ids[context:end])
        text = text[len(before) :] if text.startswith(before) else decode(ids[begin:end])
        if not self._mark_tokens:
            return {"text": text}
        own, spellings = ids[begin:end].tolist(), self._tokenizer.token_bytes
        if max(own) >= len(spellings):
            raise TokenloomError(f"{self._tokenizer.name} has no id {max(own)}. Pass the data's own --tokenizer.")
        return {"text": text, "ids": own, "tokens": [spellings[each].decode(errors="backslashreplace") for each in own]}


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
    from tokenloom.datasets.table import DocumentTable  # it loads Arrow

    documents, node = checked_indices(numbers, dataset.num_documents, "documents"), node_of(dataset)
    table = DocumentTable(node)
    records = table.rows(documents).to_pylist()
    shown = [name for name in table.names if name == "parent_document" or name in table.stored_names]
    positions, labels = offsets_of(node.stream.lengths_of(documents)).tolist(), node.stream.labels_of(documents)
    pieces = []
    for index, record, label, position in zip(documents.tolist(), records, labels, positions, strict=False):
        shard, number = node.stream.find(index)
        columns = {name: record[name] for name in shown}
        piece = Piece(
            dataset=label or dataset.name,
            shard=shard.path,
            document=number,
            begin=0,
            end=record["num_tokens"],
            position=position,
            source=record["source_file"],
            row=record["source_row"],
            index=index,
            columns=columns,
        )
        pieces.append(speller.described(piece, dataset.document(index), dataset.loss_mask(index)))
    return {"row": 0, "sample": None, "pieces": pieces}

"""What was in a training step, as text, from the config alone."""

import itertools
from dataclasses import asdict
from typing import Any

import numpy as np

from tokenloom.arrays import Array, Bools
from tokenloom.datasets.dataset import node_of
from tokenloom.datasets.load import Loadable, load
from tokenloom.errors import TokenloomError, check_integer
from tokenloom.sampling.sample_order import MAX_TOKENS_AT_ONCE
from tokenloom.sampling.samples import checked_indices, order_of
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.tokenizer_files import TokenizerLike, load_tokenizer

_CONTEXT = 4  # tokens decoded before a stretch, since a decoder drops a space that starts its text


def show(
    path: Loadable,
    *,
    seq_len: int,
    global_batch_size: int = 1,
    step: int = 0,
    seed: int = 0,
    shuffle: bool = True,
    packing: str = "concat",
    overlong: str = "split",
    tokenizer: TokenizerLike | None = None,
    split: str | None = None,
    dtype: str | None = None,
) -> list[dict[str, Any]]:
    """The rows of a step (from 0), as plain JSON data: each one's sample, and its `Samples.locate` pieces.

    A piece also has "text": its stretches, each with "text" and "trained". `tokenizer` is for other tools' shards.
    """
    opened, size = load(path, split=split, dtype=dtype), check_integer("global_batch_size", global_batch_size, 1)
    first = check_integer("step", step, 0) * size
    samples = opened.samples(
        seq_len, seed=seed, shuffle=shuffle, num_samples=first + size, packing=packing, overlong=overlong
    )
    if size * seq_len >= MAX_TOKENS_AT_ONCE:
        raise TokenloomError(f"A step of {size:,} rows of {seq_len:,} is over the limit of 2^31 tokens.")
    decoder = node_of(opened).tokenizer if tokenizer is None else load_tokenizer(tokenizer)
    indices = checked_indices(np.arange(first, first + size), len(samples), "samples")
    rows = order_of(samples).rows(indices)
    trained = np.ones(rows.tokens.shape, np.bool_) if rows.untrained is None else ~rows.untrained
    shown = []
    for row, pieces in enumerate(order_of(samples).pieces(indices)):
        places = [slice(piece.position, piece.position + piece.end - piece.begin) for piece in pieces]
        texts = [_stretches(decoder, rows.tokens[row, place], trained[row, place]) for place in places]
        described = [asdict(piece) | {"text": text} for piece, text in zip(pieces, texts, strict=True)]
        shown.append({"row": row, "sample": first + row, "pieces": described})
    return shown


def _stretches(decoder: Tokenizer, ids: Array, trained: Bools) -> list[dict[str, Any]]:
    stretches = []
    for begin, end in itertools.pairwise([0, *(np.flatnonzero(np.diff(trained)) + 1).tolist(), len(ids)]):
        context = max(begin - _CONTEXT, 0)
        before, text = decoder.decode(ids[context:begin]), decoder.decode(ids[context:end])
        text = text[len(before) :] if text.startswith(before) else decoder.decode(ids[begin:end])
        stretches.append({"text": text, "trained": bool(trained[begin])})
    return stretches

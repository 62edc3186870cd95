"""Datasets whose tokens say where they are from: token 1000 * d + k is token k of document d - 1. Padding is 0."""

import random
from unittest import mock

import numpy as np
from helpers import prepared

import tokenloom as tl
from tokenloom.order import grouping


def numbered(folder, lengths, first=0, **options):
    """`first` sets the numbers of one dataset apart from another's."""
    records = [
        {"ids": [1000 * number + k for k in range(length)], "size": length}
        for number, length in enumerate(lengths, start=first + 1)
    ]
    return tl.load(prepared(folder, records, tokenizer=None, ids_field="ids", **options))


def some_lengths(count, seed=0, longest=30):
    rng = random.Random(seed)
    return [rng.randint(1, longest) for _ in range(count)]


def blend(members, weights, *stages):
    return tl.load({"type": "blended", "datasets": members, "weights": weights, "stages": list(stages), "join": False})


def whole_run(samples, **options):
    """All samples as one batch."""
    (batch,) = tl.Loader(samples, len(samples), **options)
    return batch


def rebuilt(dataset, samples, index):
    """A sample, put together again from what `locate` says of it."""
    row = np.zeros(samples.seq_len + 1, np.int64)
    for piece in samples.locate(index):
        tokens = dataset.document(piece.index)[piece.begin : piece.end]
        row[piece.position : piece.position + len(tokens)] = tokens
    return row.tolist()


def small_groups():
    """Within this, best fit packs a source of over 64 documents in groups of 32."""
    sizes = {"MOST_DOCUMENTS_AT_ONCE": 64, "STRETCH_DOCUMENTS": 4, "GROUP_STRETCHES": 8, "FEWEST_GROUP_ROWS": 4}
    return mock.patch.multiple(grouping, **sizes)

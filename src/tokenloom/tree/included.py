"""Exclusions for the uses of a dataset that have no steps: exports, prompts and chunks."""

import dataclasses

import numpy as np

from tokenloom.arrays import Bools, numbers_in_blocks
from tokenloom.tree.node import Node
from tokenloom.tree.selected import selected_in_memory

_BLOCK_DOCUMENTS = 1 << 20


def excluded_documents(node: Node) -> Bools:
    """For each document, whether any of the dataset's stages excludes it."""
    is_excluded = np.zeros(node.num_documents, np.bool_)
    for _, excluded in node.exclusions:
        matches = node.stream.matches(excluded.stream)
        for block in numbers_in_blocks(node.num_documents, _BLOCK_DOCUMENTS):
            is_excluded[block] |= matches(block)
    return is_excluded


def without_excluded(node: Node) -> Node:
    """The same dataset, less every document that any of its stages excludes."""
    if not node.exclusions:
        return node
    is_excluded = excluded_documents(node)
    if is_excluded.any():
        node = selected_in_memory(node, np.flatnonzero(~is_excluded), node.name)
    return dataclasses.replace(node, exclusions=[])

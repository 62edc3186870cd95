"""`tl.convert`: a dataset's documents go through the ordinary `prepare` run, already tokenized."""

import functools
from collections.abc import Iterator

import numpy as np

from tokenloom import storage
from tokenloom.datasets.load import Loadable, load_node
from tokenloom.datasets.node import tokenizers_of
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError, warn
from tokenloom.inputs.base import Input, RawBlock
from tokenloom.inputs.blocks import Block
from tokenloom.inputs.file_search import FoundInputs
from tokenloom.inputs.options import ReadOptions
from tokenloom.preparation.job import Job
from tokenloom.preparation.run import run_job
from tokenloom.preparation.summary import Summary
from tokenloom.recipes.base import Recipe, Tokenized
from tokenloom.sampling.stream import Segment
from tokenloom.settings import Settings
from tokenloom.shards import folder
from tokenloom.shards.writer import TokenFacts
from tokenloom.tokenization.tokenizer_files import read_tokenizer_file

_DOCUMENTS = "documents"  # the one column of its blocks


def convert(
    path: Loadable,
    out: storage.PathLike,
    *,
    format: str = Settings.format,
    split: str | None = None,
    dtype: str | None = None,
    shard_size: int | str = Settings.shard_size,
    overwrite: bool = False,
    progress: bool = False,
) -> Summary:
    """Write a dataset's documents, in order and with their masks and spans, as a prepared folder in `format`."""
    dataset = load_node(path, split=split, dtype=dtype)
    if dataset.interleaved:
        warn(
            f'"{dataset.name}": each document is written once; the weights and sampling settings are not carried over.'
        )
    segments = dataset.stream.segments
    shards = dataset.shards
    if any(storage.parent(shard.path) == storage.absolute(out) for shard in shards):
        raise TokenloomError(f"{out} holds the shards being converted. Pick another --out.")
    common = np.result_type(np.uint8, *{shard.tokens.dtype for shard in shards})
    width = common.name if common.itemsize <= 2 and common != np.uint8 else "uint16" if common == np.uint8 else "int32"
    markers = [shard.description.markers if shard.description else {} for shard in shards]
    tokenizer = next((facts for _, facts in tokenizers_of(shards)), None)
    copies = (f"{storage.parent(shard.path)}/{folder.TOKENIZER}" for shard, _ in tokenizers_of(shards))
    definition = next((read_tokenizer_file(copy) for copy in copies if storage.exists(copy)), None)
    facts = TokenFacts(width, tokenizer, markers[0] if all(each == markers[0] for each in markers) else {})
    recorded = {shard.description.split if shard.description else "train" for shard in shards}
    splits = {split or (recorded.pop() if len(recorded) == 1 else "train"): 1}
    found = FoundInputs(list(map(_SegmentInput, segments)))
    settings = Settings(
        found.inputs, out, splits=splits, shard_size=shard_size, format=format, overwrite=overwrite, progress=progress
    )
    return run_job(Job.of(settings, _AsTheyAre(facts, definition)), found, settings)


class _SegmentInput(Input):
    row_word = "document"

    def __init__(self, segment: Segment) -> None:
        self._segment, shard = segment, segment.shard
        self.name, self.size = shard.path, (segment.end_token - segment.first_token) * shard.tokens.dtype.itemsize
        # As the first release spelled it, so that its folders are still known. That had no place for a mask.
        entry, mask = storage.stat(shard.tokens.file.path), shard.identity.mask
        self.version = f"{shard.fingerprint} {segment.first_document} {segment.end_document} {entry and entry.version}"
        if mask and shard.named_mask:
            self.version += f" {shard.named_mask.file.path} {mask.version}"

    def read(self, options: ReadOptions, start: int = 0, stop: int | None = None) -> Iterator[RawBlock]:
        shard, first = self._segment.shard, self._segment.first_document
        offsets, width = shard.offset_range(first, self._segment.end_document), shard.tokens.dtype.itemsize
        done = 0
        while done < len(offsets) - 1:
            end = max(
                int(np.searchsorted(offsets, offsets[done] + options.block_bytes // width, "right")) - 1, done + 1
            )
            parse = functools.partial(self._block, first + done, first + end)
            yield RawBlock(parse, int(offsets[end] - offsets[done]) * width, int(offsets[end] - offsets[0]) * width)
            done = end

    def _block(self, first: int, end: int) -> Block:
        return Block({_DOCUMENTS: self._segment.shard.read(first, end)}, np.arange(first, end) + 1)


class _AsTheyAre(Recipe):
    description = "none: the tokens are copied"
    fields = ReadOptions.fields  # it reads none, but stored plans name the default

    def __init__(self, facts: TokenFacts, definition: str | None) -> None:
        self._facts, self.definition = facts, definition
        self.recorded = {"tokens": "copied"}

    @property
    def facts(self) -> TokenFacts:
        return self._facts

    def tokenize(self, block: Block) -> Tokenized:
        documents = block.column(_DOCUMENTS, Documents)
        tokens, limits = documents.tokens, np.iinfo(self._facts.dtype)
        if len(tokens) and not limits.min <= int(tokens.min()) <= int(tokens.max()) <= limits.max:
            raise TokenloomError(f"The id {tokens.max():,} does not fit {self._facts.dtype}. Check --dtype.")
        return Tokenized(documents, np.arange(len(block)))

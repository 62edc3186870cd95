"""`tl.convert`: a dataset's documents go through the ordinary `prepare` run, already tokenized."""

import functools
from collections.abc import Iterator

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Int64s
from tokenloom.datasets.dataset import tokenizers_of
from tokenloom.datasets.load import Loadable, load
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError, warn
from tokenloom.inputs.blocks import Block, RawBlock, ReadOptions, Source
from tokenloom.inputs.file_search import Inputs
from tokenloom.preparation.job import Job, Summary
from tokenloom.preparation.run import run_job
from tokenloom.recipes.base import Recipe, Tokenized
from tokenloom.sampling.stream import Segment
from tokenloom.shards import folder
from tokenloom.shards.base import MASKED
from tokenloom.shards.writer import TokenFacts


def convert(
    path: Loadable,
    out: storage.PathLike,
    *,
    format: str = "megatron",
    split: str | None = None,
    dtype: str | None = None,
    shard_size: int | str = "256MB",
    overwrite: bool = False,
    progress: bool = False,
) -> Summary:
    """Write a dataset's documents, in order and with their masks and spans, as a prepared folder in `format`."""
    dataset = load(path, split=split, dtype=dtype)
    if dataset._interleaved:
        warn(
            f'"{dataset.name}": each document is written once; the weights and sampling settings are not carried over.'
        )
    segments = dataset._stream.segments
    shards = [segment.shard for segment in segments]
    if any(storage.parent(shard.path) == storage.absolute(out) for shard in shards):
        raise TokenloomError(f"{out} holds the shards being converted. Pick another --out.")
    common = np.result_type(np.uint8, *{shard.tokens.dtype for shard in shards})
    width = common.name if common.itemsize <= 2 and common != np.uint8 else "uint16" if common == np.uint8 else "int32"
    markers = [shard.description.markers if shard.description else {} for shard in shards]
    tokenizer = next((facts for _, facts in tokenizers_of(shards)), None)
    copies = (f"{storage.parent(shard.path)}/{folder.TOKENIZER}" for shard, _ in tokenizers_of(shards))
    definition = next((storage.read_bytes(copy).decode() for copy in copies if storage.exists(copy)), None)
    facts = TokenFacts(width, tokenizer, markers[0] if all(each == markers[0] for each in markers) else {})
    recorded = {shard.description.split if shard.description else "train" for shard in shards}
    job = Job.of(
        out,
        _AsTheyAre(facts, definition),
        ReadOptions(),
        {split or (recorded.pop() if len(recorded) == 1 else "train"): 1},
        0,
        "fail",
        shard_size,
        format,
    )
    return run_job(job, Inputs(list(map(_SegmentSource, segments))), overwrite=overwrite, progress=progress)


class _SegmentSource(Source):
    row_word = "document"

    def __init__(self, segment: Segment) -> None:
        self._segment, shard = segment, segment.shard
        self.name, self.size = shard.path, (segment.end_token - segment.first_token) * shard.tokens.dtype.itemsize
        entry = storage.stat(shard.tokens.file.path)
        self.version = f"{shard.fingerprint} {segment.first_document} {segment.end_document} {entry and entry.version}"

    def read(self, options: ReadOptions, start: int = 0, stop: int | None = None) -> Iterator[RawBlock]:
        shard, first = self._segment.shard, self._segment.first_document
        offsets, width = shard.offset_range(first, self._segment.end_document), shard.tokens.dtype.itemsize
        done = 0
        while done < len(offsets) - 1:
            end = max(
                int(np.searchsorted(offsets, offsets[done] + options.block_bytes // width, "right")) - 1, done + 1
            )
            parse = functools.partial(self._block, first + done, offsets[done : end + 1])
            yield RawBlock(parse, int(offsets[end] - offsets[done]) * width, int(offsets[end] - offsets[0]) * width)
            done = end

    def _block(self, first: int, offsets: Int64s) -> Block:
        shard, (begin, end) = self._segment.shard, offsets[[0, -1]].tolist()
        numbers = np.arange(first, first + len(offsets) - 1)
        spans = {
            name: [shard.spans(name, each) for each in numbers.tolist()] for name in shard.span_names if name != MASKED
        }
        mask = shard.loss_mask(begin, end) if shard.has_loss_mask else None
        return Block(Documents(shard.tokens.slice(begin, end), offsets - begin, mask, spans), numbers + 1)


class _AsTheyAre(Recipe):
    description = "none: the tokens are copied"

    def __init__(self, facts: TokenFacts, definition: str | None) -> None:
        self._facts, self.definition = facts, definition
        self.settings = {"tokens": "copied"}

    @property
    def facts(self) -> TokenFacts:
        return self._facts

    def tokenize(self, block: Block) -> Tokenized:
        tokens, limits = block.values.tokens, np.iinfo(self._facts.dtype)
        if len(tokens) and not limits.min <= int(tokens.min()) <= int(tokens.max()) <= limits.max:
            raise TokenloomError(f"The id {tokens.max():,} does not fit {self._facts.dtype}. Check --dtype.")
        return Tokenized(block.values, block.rows)

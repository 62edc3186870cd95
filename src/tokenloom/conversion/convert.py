"""`tl.convert`. For a shard format, the documents go through the ordinary `prepare` run, already tokenized."""

import numpy as np

from tokenloom import storage
from tokenloom.conversion.converted import (
    AllDocuments,
    Converted,
    DrawnSamples,
    files_version,
    lost_weights,
    recorded_split,
    refuse_own_folder,
)
from tokenloom.conversion.document_input import DOCUMENTS, DocumentInput
from tokenloom.conversion.exports import EXPORTS, Export, llmc_readers
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError, check_choice, warn
from tokenloom.hazards import Allowed
from tokenloom.inputs.base import Input
from tokenloom.inputs.blocks import Block
from tokenloom.inputs.file_search import FoundInputs
from tokenloom.inputs.options import ReadOptions
from tokenloom.jobs.job import OtherPlan, run_job
from tokenloom.loading.held_out import held_out_of, refuse_all_splits
from tokenloom.loading.load import folder_of, load_node
from tokenloom.preparation.kept_columns import kept_field
from tokenloom.preparation.planning import Preparation
from tokenloom.preparation.prepare import PrepareJob, run_preparation
from tokenloom.preparation.summary import Summary
from tokenloom.quantities import parse_count, parse_size
from tokenloom.recipes.base import Recipe, Tokenized
from tokenloom.sampling.sample_order import Order
from tokenloom.settings import RunSettings, Settings
from tokenloom.settings.datasets import Sampling
from tokenloom.settings.declare import changed_values, takes_arguments_of
from tokenloom.settings.tools import ConvertSettings
from tokenloom.shards import folder
from tokenloom.shards.formats import WRITTEN_FORMATS
from tokenloom.shards.writer import TokenFacts
from tokenloom.spelling import option
from tokenloom.tokenization.tokenizer_files import read_tokenizer_file
from tokenloom.tree.node import Node
from tokenloom.tree.recorded_tokenizers import tokenizers_of

_COPIED = "none: the tokens are copied"


@takes_arguments_of(ConvertSettings)
def convert(settings: ConvertSettings) -> Summary:
    """Write a dataset's documents again, in order and with their masks, spans and columns."""
    format, split = settings.format, settings.split
    check_choice("format", format, [*WRITTEN_FORMATS, *EXPORTS])
    node, out = load_node(settings.path, **settings.opening), storage.absolute(settings.out)
    refuse_all_splits(split, node)
    refuse_own_folder(node, out)
    content = _content(node, settings)
    if not content.num_documents:
        raise TokenloomError(f'"{node.name}" has no documents, or excludes them all, so there is nothing to convert.')
    written_split = split or recorded_split(node)
    if split is None:
        others = list(held_out_of(settings.path, node, None, settings.dtype).splits) if folder_of(settings.path) else []
        _warn_of_other_splits(others, written_split, can_share=format in EXPORTS)
    try:
        return _write(content, out, written_split, settings)
    except OtherPlan as error:
        has_masks = any(shard.has_loss_mask for shard in node.shards)
        if isinstance(content, DrawnSamples) and settings.packing is None and has_masks:
            raise TokenloomError(f'{error} If version 0.2 began it, `packing="concat"` goes on with it.') from None
        raise


def _write(content: Converted, out: str, split: str, asked: ConvertSettings) -> Summary:
    format, shard_size, overwrite, progress = asked.format, asked.shard_size, asked.overwrite, asked.progress
    if format in EXPORTS:
        export = Export(
            content, out, format, split, parse_size("shard_size", shard_size), overwrite, Allowed(asked.allow)
        )
        run_job(export, RunSettings(progress=progress), overwrite)
        return _summary(content, out, split, len(export.units), format)
    found = FoundInputs(_inputs(content))
    settings = Settings(
        found.inputs,
        out,
        splits={split: 1},
        shard_size=shard_size,
        format=format,
        overwrite=overwrite,
        progress=progress,
    )
    preparation = Preparation.of(
        settings, _AsTheyAre(content.node, content.dtype), tuple(map(kept_field, content.kept_columns))
    )
    if content.version_in_old_plans and not overwrite and storage.is_folder(out):
        old = PrepareJob(preparation, as_then := FoundInputs(_inputs(content, as_in_old_plans=True)), overwrite)
        if (earlier := old.ledger.plan() or old.finished_plan()) and earlier.key == old.plan.key:
            found = as_then
    return run_preparation(preparation, found, settings)


def _content(node: Node, settings: ConvertSettings) -> Converted:
    tokens, seq_len = settings.tokens, settings.seq_len
    if tokens is not None and seq_len is not None:
        order = Order(node.mix(), seq_len, settings)
        if (count := parse_count("tokens", tokens)) <= 0:
            raise TokenloomError(f"`tokens` must be above 0; got {tokens!r}.")
        return DrawnSamples(node, order, -(-count // order.seq_len))
    if (tokens, seq_len) != (None, None) or changed_values(Sampling, settings).keys() - {"allow"}:
        raise TokenloomError("To write a run's samples, pass both `tokens` and `seq_len`.")
    remedy = "" if settings.format == "jsonl" else " To write what a run would draw, pass `tokens` and `seq_len`."
    Allowed(settings.allow).check(lost_weights(node, remedy))
    return AllDocuments(node)


def _warn_of_other_splits(others: list[str], written: str, can_share: bool) -> None:
    if others:
        another_folder = "" if can_share else " and another `out`"
        warn(
            f'Only the split "{written}" is converted, and not {", ".join(others)}. '
            f"Run the same command with {option('split', others[0])}{another_folder}."
        )


def _summary(content: Converted, out: str, split: str, files: int, format: str) -> Summary:
    documents, tokens = content.num_documents, content.offset(content.num_documents)
    trained = tokens
    if content.has_loss_mask and EXPORTS[format].keeps_masks:
        blocks = (content.read(*bounds) for bounds in content.ranges(0, documents, 1 << 22))
        trained = sum(int(np.count_nonzero(block.trained)) for block in blocks)
    return Summary(
        out=out,
        finished=True,
        records=documents,
        documents=documents,
        tokens=tokens,
        skipped=0,
        empty=0,
        bad=0,
        quoting_special_tokens=0,
        splits={split: {"documents": documents, "tokens": tokens, "trained_tokens": trained, "shards": files}},
        encoder="none: the tokens are decoded to text" if format == "jsonl" else _COPIED,
        left_out={},
        read_by=llmc_readers(content) if format == "llm.c" else "",
    )


def _inputs(content: Converted, as_in_old_plans: bool = False) -> list[Input]:
    """Each stretch of a shard is an input, so that origins name the shard and the document's number in it."""
    stream, version = content.node.stream, (as_in_old_plans and content.version_in_old_plans) or content.version
    if isinstance(content, DrawnSamples) or (stream.shard_places < 0).any():  # a selection has too many stretches
        width = np.dtype(content.dtype).itemsize
        return [DocumentInput(content, content.name, version, range(content.num_documents), 1, width)]
    inputs: list[Input] = []
    for segment, first in zip(stream.segments, stream.document_bounds.tolist(), strict=False):
        shard, documents = segment.shard, range(first, first + segment.end_document - segment.first_document)
        if as_in_old_plans:
            version = f"{shard.fingerprint} {segment.first_document} {segment.end_document} {files_version(shard)}"
        first_row, width = segment.first_document + 1, shard.tokens.dtype.itemsize
        inputs.append(DocumentInput(content, shard.path, version, documents, first_row, width))
    return inputs


class _AsTheyAre(Recipe):
    description = _COPIED
    fields = ReadOptions.fields  # it reads none, but stored plans name the default

    def __init__(self, node: Node, dtype: str) -> None:
        shards, described = node.shards, tokenizers_of(node.shards)
        if len(kinds := {shard.kind for shard in shards}) > 1:
            raise TokenloomError(
                f'"{node.name}" holds {" and ".join(sorted(kinds, reverse=True))}. Convert each apart.'
            )
        markers = [shard.description.markers if shard.description else {} for shard in shards]
        shared_markers = markers[0] if all(each == markers[0] for each in markers) else {}
        tokenizer = described[0][1] if described else None
        self._facts = TokenFacts(dtype, tokenizer, shared_markers, shards[0].holds_pairs, shards[0].holds_prompts)
        copies = (f"{storage.parent(shard.path)}/{folder.TOKENIZER}" for shard, _ in described)
        self.definition = next((read_tokenizer_file(copy) for copy in copies if storage.exists(copy)), None)
        self.recorded = {"tokens": "copied"}

    @property
    def facts(self) -> TokenFacts:
        return self._facts

    def tokenize(self, block: Block) -> Tokenized:
        return Tokenized(block.column(DOCUMENTS, Documents), np.arange(len(block)))

"""`tl.info`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from json import dumps
from typing import Any

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Int64s, numbers_in_blocks
from tokenloom.inspection import figures
from tokenloom.inspection.chain import chain_of
from tokenloom.jobs.ledger import unfinished_job
from tokenloom.loading.load import folder_of, load_node
from tokenloom.settings.declare import takes_arguments_of
from tokenloom.settings.tools import InfoSettings
from tokenloom.shards import folder
from tokenloom.shards.columns import has_columns
from tokenloom.tree.computed_columns import trained_tokens
from tokenloom.tree.exclusions import excluded_documents
from tokenloom.tree.names import unique_names
from tokenloom.tree.node import Node
from tokenloom.tree.recorded_tokenizers import tokenizers_of

_STEP_DOCUMENTS = 1 << 20


@takes_arguments_of(InfoSettings)
def info(settings: InfoSettings) -> dict[str, Any]:
    """Counts, tokenizer, markers, columns, document lengths and how a selection came about, as plain JSON data.

    "excluded" counts what any stage excludes, and is None without exclusions. "trained_tokens" leaves that out.
    "chain" has each step that led to it: its "command" for a shell, and its sizes beside those of its parent.
    For an unfinished folder: `{"finished": False, "units": ..., "missing_units": [...]}`.
    """
    root, split, by, plot = folder_of(settings.path), settings.split, settings.by, settings.plot
    if root and (state := unfinished_job(root)):
        return {"finished": False, "units": state[0].units, "missing_units": state[1]}
    manifest = (root and folder.read_manifest(root)) or {}
    if manifest and split is None and "train" not in manifest["splits"]:
        split = next(iter(manifest["splits"]))
    dataset = load_node(settings.path, **settings.opening | {"split": split})
    if plot is not None:
        _draw(dataset, by or "num_tokens", storage.absolute(plot))
    shards = dataset.shards
    markers = [shard.description.markers if shard.description else None for shard in shards]
    return {
        "finished": True,
        "name": dataset.name,
        "splits": manifest.get("splits"),
        "documents": dataset.num_documents,
        "tokens": dataset.num_tokens,
        "trained_tokens": _trained_tokens(dataset),
        "excluded": _excluded(dataset),
        "shards": len(shards),
        "formats": sorted({shard.format for shard in shards}),
        "dtypes": sorted({shard.tokens.dtype.name for shard in shards}),
        "tokenizer": next((facts for _, facts in tokenizers_of(shards)), None),
        "markers": markers[0] if all(each == markers[0] for each in markers) else None,
        "lengths": _lengths(dataset),
        "columns": _columns(dataset),
        "selection": selection_facts(dataset),
        "chain": chain_of(dataset),
        "by": None if by is None else _breakdown(dataset, by),
    }


def selection_facts(node: Node) -> dict[str, Any] | None:
    """A selection's counts beside its parent's, and the notes of the tool that made it."""
    if node.selection is None:
        return None
    parent = node.selection.parent
    names = unique_names([source.naming for source in parent.sources()])
    sources = [
        {"name": name, **_beside(*pair)} for name, *pair in zip(names, node.sources(), parent.sources(), strict=True)
    ]
    facts = {**node.selection.notes, "tool": node.selection.command, "parent": parent.name}
    facts |= {**_beside(node, parent), "sources": sources}
    if node.selection.splits:
        facts["splits"] = node.selection.splits
    return facts | {"excluded": _excluded(node)} if node.exclusions else facts


def score_lines(facts: dict[str, Any], with_ngrams: bool = True) -> list[str]:
    """What a `score` step added and how, from its `selection_facts`. Nothing for another step."""
    if facts.get("tool") != "score":
        return []
    report = facts["report"]
    by = f", by {report['scorer']}" if "scorer" in report else ""
    added = f"Columns added{by}: {', '.join(each['name'] for each in report['columns'])}."
    return [added, *(model_lines(report["model"], with_ngrams) if report.get("model") else [])]


def model_lines(report: dict[str, Any], with_ngrams: bool = True) -> list[str]:
    """What a model learned, and how well."""
    learned, held_out, copies = (report["examples"][key] for key in ("learned", "held_out", "copies"))
    left_out = f" (copies left out: {copies:,})" if copies else ""
    quality = (
        f"{key.replace('_', ' ').replace('auc', 'AUC')} {value:.4g}" for key, value in report["held_out"].items()
    )
    lines = [
        f"The model learned to tell {report['subject']} on {learned:,} documents{left_out}.",
        f"On {held_out:,} others that were held out: {', '.join(quality)}.",
    ]
    if with_ngrams:
        lines[-1] += " The most telling n-grams:"
        for name, ngrams in report["telling"].items():
            lines.append(f"  {name}: {' '.join(dumps(each, ensure_ascii=False) for each in ngrams)}")
    return lines


def _excluded(node: Node) -> dict[str, int] | None:
    if not node.exclusions:
        return None
    lengths = [(len(block), int(node.stream.lengths_of(block).sum())) for block in _excluded_blocks(node)]
    return {"documents": sum(count for count, _ in lengths), "tokens": sum(tokens for _, tokens in lengths)}


def _excluded_blocks(node: Node) -> Iterator[Int64s]:
    if node.exclusions:
        is_excluded = excluded_documents(node)
        blocks = (block[is_excluded[block]] for block in numbers_in_blocks(node.num_documents, _STEP_DOCUMENTS))
        yield from (block for block in blocks if len(block))


def _beside(node: Node, parent: Node) -> dict[str, int]:
    own = {"documents": node.num_documents, "tokens": node.num_tokens}
    return own | {"parent_documents": parent.num_documents, "parent_tokens": parent.num_tokens}


def _columns(node: Node) -> list[str]:
    """The names of the stored columns. Arrow is slow to import, so it is left alone where there can be none."""
    if not any(map(has_columns, node.shards)) and not any(node.selections()):
        return []
    from tokenloom.tree.table import DocumentTable

    return DocumentTable(node).stored_names


def _breakdown(node: Node, by: str | Sequence[str]) -> list[dict[str, Any]]:
    from tokenloom.inspection.breakdown import breakdown

    return breakdown(node, by)


def _draw(node: Node, by: str | Sequence[str], path: str) -> None:
    from tokenloom.inspection.breakdown import breakdown_figure

    figures.save(breakdown_figure(node, by), path)


def _trained_tokens(node: Node) -> int:
    stream = node.stream
    excluded = sum(int(trained_tokens(stream, block).sum()) for block in _excluded_blocks(node))
    if not stream.has_loss_mask:
        return stream.num_tokens - excluded
    blocks = numbers_in_blocks(stream.num_documents, _STEP_DOCUMENTS)
    return sum(int(trained_tokens(stream, block).sum()) for block in blocks) - excluded


def _lengths(dataset: Node) -> dict[str, Any] | None:
    counts: Counter[int] = Counter()
    for first in range(0, dataset.num_documents, _STEP_DOCUMENTS):
        lengths = dataset.stream.slice(first, first + _STEP_DOCUMENTS).document_lengths()
        counts.update(dict(zip(*(each.tolist() for each in np.unique(lengths, return_counts=True)), strict=True)))
    if not counts:
        return None
    ordered = sorted(counts)
    median = ordered[int(np.searchsorted(np.cumsum([counts[each] for each in ordered]), dataset.num_documents / 2))]
    bins: Counter[int] = Counter()
    for length, count in counts.items():
        bins[length.bit_length()] += count
    histogram = [
        {"from": (1 << bits) // 2, "to": (1 << bits) - 1, "documents": bins[bits]}
        for bits in range(min(bins), max(bins) + 1)
    ]
    return {"min": ordered[0], "median": median, "max": ordered[-1], "histogram": histogram}

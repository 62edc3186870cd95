"""What a run will draw from each source, worked out exactly before any training."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Array, Int64s, groups, numbers_in_blocks
from tokenloom.blending.data_path import data_path_of
from tokenloom.corpus.document_set import overlap_test
from tokenloom.corpus.mix import Mix, Source
from tokenloom.corpus.stream import Stream
from tokenloom.errors import TokenloomError
from tokenloom.inspection.figures import COLORS, GREY, as_label, new_figure, save
from tokenloom.loading.load import load_node
from tokenloom.order.interleaving import MAX_SAMPLES
from tokenloom.quantities import parse_count, short_count
from tokenloom.sampling.checks import packing_of
from tokenloom.sampling.layouts import Concat
from tokenloom.sampling.packed import Packed
from tokenloom.sampling.packed_in_groups import PackedInGroups
from tokenloom.sampling.sample_order import Order
from tokenloom.settings.declare import takes_arguments_of
from tokenloom.settings.tools import PlanSettings
from tokenloom.shards.base import ContentKey, Shard
from tokenloom.tree.node import Member

_MANY_EPOCHS = 4  # repeated data is worth much less past this (Muennighoff et al., 2023)
_NAMED_MEMBERS = 3
_MOST_TRACED_DRAWS = 1 << 22  # of excluded documents; tracing them takes a few seconds
_BLOCK_DOCUMENTS = 1 << 18


@takes_arguments_of(PlanSettings)
def plan(settings: PlanSettings) -> dict[str, Any]:
    """Per source, and per member of a joined one, its size, share, tokens drawn and epochs, as plain JSON data.

    "repeats" counts the distinct documents by their epochs over all sources, before any is dropped or excluded.
    If `packing` is given, or for a source that is packed whole, padding and cut documents are reported under "concat",
    "best_fit" and its own packing, which reads the source's document lengths. `seed` and `shuffle` change only how
    many excluded tokens are drawn.
    """
    node = load_node(settings.path, **settings.opening)
    mix = node.mix()
    if settings.data_path:
        return {"data_path": _data_path(mix)}
    tokens, seq_len, packing = settings.tokens, settings.seq_len, settings.packing
    order = Order(mix, seq_len, settings)
    num_samples = order.one_pass if tokens is None else -(-parse_count("tokens", tokens) // seq_len)
    if not 0 < num_samples <= MAX_SAMPLES:
        raise TokenloomError(f"`tokens` must be above 0 and make at most 2^52 samples; got {tokens!r}.")
    total, counts = num_samples * seq_len, order.samples_drawn(num_samples)
    passes = counts / order.samples_per_epoch
    is_estimate = sum(stream.num_documents for _, stream in mix.exclusions) * passes.max() > _MOST_TRACED_DRAWS
    excluded = _expected_excluded_tokens(order, num_samples) if is_estimate else order.excluded_tokens(num_samples)
    drawn = dict(
        zip(map(id, order.sources), zip(counts.tolist(), passes.tolist(), excluded.tolist(), strict=True), strict=True)
    )
    sources = []
    for source, members in zip(mix.sources, node.joined_members(), strict=True):
        samples, times, padding = drawn.get(id(source), (0, 0.0, 0))
        row = _source_row(source, members, samples * seq_len, times, total) | {"excluded_tokens": padding}
        row["packed_by"] = packing_of(source, packing)
        if packing or row["packed_by"] != "concat":
            names = dict.fromkeys(["concat", "best_fit", row["packed_by"]])
            row["packing"] = {name: _waste(order, source, name) for name in names}
        sources.append(row)
    late = sorted({start for start, _ in [*mix.stages, *mix.exclusions] if start >= total})
    warnings = [warning for source in sources for warning in _warnings_on(source)]
    repeats = _documents_by_epochs([(each.stream, drawn[id(each)][1]) for each in order.sources])
    warnings += _warnings_on_repeats(repeats, sources)
    warnings += [f"The stage from {short_count(start)} tokens is never reached." for start in late]
    if settings.plot is not None:
        _draw_plan(order, num_samples, storage.absolute(settings.plot))
    return {
        "tokens": total,
        "samples": num_samples,
        "seq_len": seq_len,
        "packing": order.packing,
        "sources": sources,
        "repeats": [{"epochs": epochs, "documents": count} for epochs, count in repeats.items()],
        "stages": [{"from_tokens": start, "shares": list(map(float, weights))} for start, weights in mix.stages],
        "exclusions": [
            {"name": each.name, "from_tokens": start, "documents": each.num_documents, "tokens": each.num_tokens}
            for start, each in sorted(node.exclusions, key=lambda exclusion: exclusion[0])
        ],
        "excluded_tokens": int(excluded.sum()),
        "excluded_tokens_are_estimated": bool(is_estimate),
        "warnings": warnings,
    }


def _waste(order: Order, source: Source, packing: str) -> dict[str, int]:
    if packing == "concat":
        return asdict(Concat([source.stream], order.window).waste(0))
    rules = order.rules_for(source, packing)
    return asdict((PackedInGroups if rules.in_groups else Packed)(source.stream, order.window, rules).waste)


def _source_row(source: Source, members: list[Member], drawn: int, passes: float, total: int) -> dict[str, Any]:
    """A member that is listed several times has that many epochs in each pass over the source."""

    def row_of(part: Source | Member, tokens_drawn: int, epochs: float) -> dict[str, Any]:
        sizes = {"documents": part.stream.num_documents, "tokens": part.stream.num_tokens}
        return {
            "name": part.name,
            **sizes,
            "share": tokens_drawn / total,
            "tokens_drawn": tokens_drawn,
            "epochs": epochs,
        }

    size = max(source.stream.num_tokens, 1)
    distinct_size = sum(member.stream.num_tokens for member in members) or size
    member_rows = [
        row_of(each, drawn * each.copies * each.stream.num_tokens // size, passes * each.copies)
        | {"copies": each.copies}
        for each in members
    ]
    return row_of(source, drawn, passes * (size / distinct_size)) | {"members": member_rows}


def _warnings_on(source: dict[str, Any]) -> list[str]:
    if not source["tokens_drawn"]:
        return [f'"{source["name"]}" is never drawn.']
    repeated = [each for each in source["members"] if each["copies"] > 1 and each["epochs"] > _MANY_EPOCHS]
    warnings = [
        f'"{each["name"]}" is repeated heavily: {each["epochs"]:,.1f} epochs, as it is listed {each["copies"]:,} times.'
        for each in repeated[:_NAMED_MEMBERS]
    ]
    if len(repeated) > _NAMED_MEMBERS:
        warnings.append(f'So are {len(repeated) - _NAMED_MEMBERS:,} more members of "{source["name"]}".')
    is_said = repeated and len(repeated) == len(source["members"])
    if source["epochs"] > _MANY_EPOCHS and not is_said:
        warnings.append(f'"{source["name"]}" is repeated heavily: {source["epochs"]:,.1f} epochs.')
    return warnings


def _warnings_on_repeats(repeats: dict[float, int], sources: list[dict[str, Any]]) -> list[str]:
    """Of documents with many epochs, unless those are the epochs of a source or a member, which has its own warning."""
    said = {round(part["epochs"], 2) for source in sources for part in [source, *source["members"]]}
    heavy = {epochs: count for epochs, count in repeats.items() if epochs > _MANY_EPOCHS}
    if heavy.keys() <= said:
        return []
    return [f"{sum(heavy.values()):,} document(s) are repeated heavily: up to {max(heavy):,.1f} epochs in all."]


def _expected_excluded_tokens(order: Order, num_samples: int) -> Int64s:
    """For each source: each excluded document's share of it, times what is drawn from it once that is shut out."""
    totals, at_the_end = np.zeros(len(order.sources)), order.samples_drawn(num_samples)
    starts = [min(-(-start // order.seq_len), num_samples) for start, _ in order.exclusions]
    drawn_since = [(at_the_end - order.samples_drawn(start)) * float(order.seq_len) for start in starts]
    for number, source in enumerate(order.sources):
        stream = source.stream
        tests = [overlap_test(stream, shut_out) for _, shut_out in order.exclusions]
        for documents in numbers_in_blocks(stream.num_documents, _BLOCK_DOCUMENTS):
            for is_shut_out, drawn in zip(tests, drawn_since, strict=True):  # the earliest first
                found = is_shut_out(documents)
                totals[number] += drawn[number] * stream.lengths_of(documents[found]).sum() / stream.num_tokens
                documents = documents[~found]
    return totals.round().astype(np.int64)


def _data_path(mix: Mix) -> list[str]:
    if len(mix.stages) > 1 or mix.exclusions:
        raise TokenloomError(
            "Megatron's --data-path has one set of weights, and this blend has stages. Write the run out in its order "
            "with `tokenloom convert --tokens`, or give Megatron a tokenloom.integrations.megatron.MegatronDataset."
        )
    weighted = zip(mix.stages[0][1], mix.sources, strict=True)
    return data_path_of([(weight, source.stream) for weight, source in weighted])


def _documents_by_epochs(passes: list[tuple[Stream, float]]) -> dict[float, int]:
    """For each number of epochs, to two decimals, how many distinct documents have it. Each stream has its passes.

    A document counts once, whichever sources and selections it is reached through.
    Ranges of a shard take no memory. A shard that a selection lists takes 8 bytes a document.
    """
    spans: dict[ContentKey, list[tuple[int, int, float]]] = defaultdict(list)
    listed: dict[ContentKey, Array] = {}
    for stream, times in passes:
        for segment in stream.segments if times else []:
            if isinstance(segment.holder, Shard):
                spans[segment.holder.content_key].append((segment.first_document, segment.end_document, times))
                continue
            for shard, numbers in _listed_documents(Stream([segment])):
                if shard.content_key not in listed:
                    listed[shard.content_key] = np.zeros(shard.num_documents)
                np.add.at(listed[shard.content_key], numbers, times)
    counts: Counter[float] = Counter()

    def add(epochs: Array, sizes: Array) -> None:
        for value, size in zip(epochs.tolist(), sizes.tolist(), strict=True):
            counts[round(value, 2)] += size

    for identity, epochs in listed.items():
        for first, end, times in spans.pop(identity, []):
            epochs[first:end] += times
        values, sizes = np.unique(epochs[epochs > 0], return_counts=True)
        add(values, sizes)
    for of_shard in spans.values():
        bounds = np.unique([bound for first, end, _ in of_shard for bound in (first, end)])
        epochs = np.zeros(len(bounds) - 1)
        for first, end, times in of_shard:
            epochs[bounds.searchsorted(first) : bounds.searchsorted(end)] += times
        add(epochs[epochs > 0], np.diff(bounds)[epochs > 0])
    return dict(sorted(counts.items()))


def _listed_documents(stream: Stream) -> Iterator[tuple[Shard, Array]]:
    for documents in numbers_in_blocks(stream.num_documents, _BLOCK_DOCUMENTS):
        places, numbers = stream.locate(documents)
        for place, at in groups(places):
            yield stream.shards[place], numbers[at]


def _draw_plan(order: Order, num_samples: int, path: str) -> None:
    """Each source's share and epochs over the tokens trained. The format follows the end of `path`."""
    figure = new_figure(6)
    above, below = figure.subplots(2, sharex=True)
    parts = order.window // order.seq_len
    stages = [(start * parts, weights) for start, weights in order.stages if start * parts < num_samples]
    edges = [*(start for start, _ in stages), num_samples]
    shares = np.array([[100 * float(weight) for weight in weights] for _, weights in [*stages, stages[-1]]]).T
    counts = np.array([order.samples_drawn(edge) for edge in edges]).T
    epochs = counts / order.samples_per_epoch[:, None]
    ranked = np.argsort(-counts[:, -1], kind="stable")
    shown, others = np.sort(ranked[: len(COLORS)]), ranked[len(COLORS) :]
    labels, colors = [as_label(order.sources[number].name) for number in shown], COLORS[: len(shown)]
    bands, lines = list(shares[shown]), list(epochs[shown])
    if len(others):
        labels, colors = [*labels, f"{len(others)} others (most epochs)"], [*colors, GREY]
        bands, lines = [*bands, shares[others].sum(0)], [*lines, epochs[others].max(0)]
    tokens = np.array(edges, float) * order.seq_len
    areas = above.stackplot(tokens, bands, colors=colors, step="post")
    for line, color in zip(lines, colors, strict=True):
        below.plot(tokens, line, color=color)
    above.set(ylabel="share of samples (%)", ylim=(0, 100), xlim=(0, tokens[-1]))
    below.set(ylabel="epochs", xlabel="tokens trained", ylim=(0, None))
    below.xaxis.set_major_formatter(lambda value, _: short_count(value))
    below.grid(alpha=0.3)
    figure.legend(areas[::-1], labels[::-1], loc="outside right upper", frameon=False)
    save(figure, path)

"""What a run will draw from each source, worked out exactly before any training."""

from dataclasses import asdict
from typing import Any

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Int64s
from tokenloom.datasets.load import Loadable, load_node
from tokenloom.datasets.node import Member
from tokenloom.errors import TokenloomError
from tokenloom.order.interleaving import MAX_SAMPLES
from tokenloom.quantities import parse_count, short_count
from tokenloom.sampling.layouts import BestFit, Concat
from tokenloom.sampling.sample_order import Order
from tokenloom.sampling.stream import Mix, Source
from tokenloom.tools.data_path import data_path_of
from tokenloom.tools.plan_plot import draw_plan

_MANY_EPOCHS = 4  # repeated data is worth much less past this (Muennighoff et al., 2023)
_NAMED_MEMBERS = 3
_MOST_TRACED_DRAWS = 1 << 22  # of excluded documents; tracing them takes a few seconds
_BLOCK_DOCUMENTS = 1 << 18


def plan(
    path: Loadable,
    *,
    tokens: int | float | str | None = None,
    seq_len: int = 2048,
    seed: int = 0,
    packing: str | None = None,
    overlong: str = "split",
    plot: storage.PathLike | None = None,
    data_path: bool = False,
    split: str | None = None,
    dtype: str | None = None,
) -> dict[str, Any]:
    """Per source, and per member of a joined one, its size, share, tokens drawn and epochs, as plain JSON data.

    Args:
        path, split, dtype: as in `load`.
        tokens: the length of the run, such as "1.4T"; one pass by default.
        seq_len, seed, overlong: as in the run. The seed changes only how many excluded tokens are drawn.
        packing: plan for this packing, and report padding and cut documents for both. It reads all document lengths.
        plot: an image file in which to draw shares and epochs over the run.
        data_path: return only "data_path": the blend as the words of Megatron's `--data-path`.
    """
    node = load_node(path, split=split, dtype=dtype)
    mix = node.mix()
    if data_path:
        return {"data_path": _data_path(mix)}
    order = Order(mix, seq_len, seed, True, packing or "concat", overlong)
    num_samples = order.one_pass if tokens is None else -(-parse_count("tokens", tokens) // seq_len)
    if not 0 < num_samples <= MAX_SAMPLES:
        raise TokenloomError(f"tokens must be above 0 and make at most 2^52 samples; got {tokens!r}.")
    total, counts = num_samples * seq_len, order.schedule.counts(num_samples)
    passes = counts / order.layout.rows_per_epoch
    is_estimate = sum(stream.num_documents for _, stream in mix.exclusions) * passes.max() > _MOST_TRACED_DRAWS
    excluded = _expected_excluded_tokens(order, num_samples) if is_estimate else order.excluded_tokens(num_samples)
    drawn = dict(
        zip(map(id, order.sources), zip(counts.tolist(), passes.tolist(), excluded.tolist(), strict=True), strict=True)
    )
    sources = []
    for source, members in zip(mix.sources, node.joined_members(), strict=True):
        samples, times, padding = drawn.get(id(source), (0, 0.0, 0))
        row = _source_row(source, members, samples * seq_len, times, total) | {"excluded_tokens": padding}
        if packing:
            layouts = {
                "concat": Concat([source.stream], seq_len),
                "best_fit": BestFit([source.stream], seq_len, [order.overlong_of(source)]),
            }
            row["packing"] = {name: asdict(layout.waste(0)) for name, layout in layouts.items()}
        sources.append(row)
    late = sorted({start for start, _ in [*mix.stages, *mix.exclusions] if start >= total})
    warnings = [warning for source in sources for warning in _warnings_on(source)]
    warnings += [f"The stage from {short_count(start)} tokens is never reached." for start in late]
    if plot is not None:
        draw_plan(order, num_samples, storage.absolute(plot))
    return {
        "tokens": total,
        "samples": num_samples,
        "seq_len": seq_len,
        "packing": order.packing,
        "sources": sources,
        "stages": [{"from_tokens": start, "shares": list(map(float, weights))} for start, weights in mix.stages],
        "exclusions": [
            {"name": each.name, "from_tokens": start, "documents": each.num_documents, "tokens": each.num_tokens}
            for start, each in sorted(node.exclusions, key=lambda exclusion: exclusion[0])
        ],
        "excluded_tokens": int(excluded.sum()),
        "excluded_tokens_are_estimated": bool(is_estimate),
        "warnings": warnings,
    }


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


def _expected_excluded_tokens(order: Order, num_samples: int) -> Int64s:
    """For each source: each excluded document's share of it, times what is drawn from it once that is shut out."""
    totals, at_the_end = np.zeros(len(order.sources)), order.schedule.counts(num_samples)
    starts = [min(-(-start // order.seq_len), num_samples) for start, _ in order.exclusions]
    drawn_since = [(at_the_end - order.schedule.counts(start)) * float(order.seq_len) for start in starts]
    for number, source in enumerate(order.sources):
        stream = source.stream
        tests = [stream.matches(shut_out) for _, shut_out in order.exclusions]
        for first in range(0, stream.num_documents, _BLOCK_DOCUMENTS):
            documents = np.arange(first, min(first + _BLOCK_DOCUMENTS, stream.num_documents))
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
    return data_path_of([(weight, source.stream) for weight, source in weighted if weight])

"""`tl.prompts`."""

import contextlib
import os
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tokenloom import storage
from tokenloom.errors import TokenloomError, check_choice, check_integer, warn
from tokenloom.hazards import Allowed, Hazard
from tokenloom.inputs.options import Field, ReadOptions
from tokenloom.order.permutation import key_of
from tokenloom.prompting import formats, lengths
from tokenloom.prompting.corpora import Reading, open_corpora
from tokenloom.prompting.cutter import Cutter
from tokenloom.prompting.server import Server, as_served, bypassed_template, warn_of_two_counts
from tokenloom.prompting.shared_prefixes import Branch, prefix_tree
from tokenloom.prompting.traces import BLOCK_TOKENS, MILLISECONDS_PER, Trace, read_trace
from tokenloom.quantities import parse_size
from tokenloom.settings import HubSettings
from tokenloom.settings.declare import takes_arguments_of, values_of
from tokenloom.settings.prompts import PromptsSettings
from tokenloom.tokenization.base import AuditMismatch
from tokenloom.tokenization.chat.template import ChatTemplate
from tokenloom.tokenization.encoders import encoder_for
from tokenloom.tokenization.tokenizer_files import load_tokenizer, read_tokenizer_file


@dataclass(frozen=True)
class Prompts:
    """What `prompts` made. The lists have an item for each prompt, in the order of the file.

    Attributes:
        texts: the prompts.
        input_lens: their lengths, by the server's count.
        output_lens: the tokens that each asks for.
        sources: the input that each was cut from, or the member of a blend.
        overhead: the tokens that the server adds to each.
        shared_prefix_rate: the share of all input tokens that a prefix cache of 16-token blocks could reuse.
        command: runs the benchmark on the file, if one was written for a benchmark tool.
        arrivals: a trace's arrival times, in milliseconds from its first.
    """

    texts: list[str] = field(repr=False)
    input_lens: list[int] = field(repr=False)
    output_lens: list[int] = field(repr=False)
    sources: list[str] = field(repr=False)
    overhead: int
    shared_prefix_rate: float
    command: str | None
    arrivals: list[float] | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.texts)

    def summary(self) -> dict[str, Any]:
        """Plain JSON data, as the command prints it."""
        return {
            "num_prompts": len(self),
            "input_len": _distribution(self.input_lens),
            "output_len": _distribution(self.output_lens),
            "sources": dict(Counter(self.sources)),
            "overhead": self.overhead,
            "shared_prefix_rate": self.shared_prefix_rate,
            "command": self.command,
        }


def _distribution(values: list[int]) -> dict[str, float]:
    ranks = np.percentile(values, [0, 50, 90, 99, 100], method="inverted_cdf").astype(int).tolist()
    moments = {"mean": float(np.mean(values)), "std": float(np.std(values)), "total": sum(values)}
    return dict(zip(("min", "median", "p90", "p99", "max"), ranks, strict=True)) | moments


@takes_arguments_of(PromptsSettings)
def prompts(settings: PromptsSettings) -> Prompts:
    """Cut prompts from real text, each of exactly the length that a server will count, and write them to `out`."""
    out, format, num_prompts = settings.out, settings.format, settings.num_prompts
    input_len, output_len = settings.input_len, settings.output_len
    trace, trace_block_size, trace_time_unit = settings.trace, settings.trace_block_size, settings.trace_time_unit
    url = None if settings.url is None else formats.base_url(settings.url)
    if trace is None and (trace_block_size is not None or trace_time_unit is not None):
        raise TokenloomError("`trace_block_size` and `trace_time_unit` say how to read a `trace`. Pass one.")
    if trace_block_size is not None:
        trace_block_size = check_integer("`trace_block_size`", trace_block_size, 1)
    if trace_time_unit is not None:
        check_choice("`trace_time_unit`", trace_time_unit, MILLISECONDS_PER)
    check_choice("format", format, formats.FORMATS)
    seed, path = check_integer("seed", settings.seed), None if out is None else storage.absolute(out)
    count = None if num_prompts is None else lengths.check_limit("`num_prompts`", num_prompts, 1, lengths.MAX_PROMPTS)
    prefix_len = check_integer("`prefix_len`", settings.prefix_len, 0)
    num_prefixes = check_integer("`num_prefixes`", settings.num_prefixes, 1)
    if num_prefixes > 1 and not prefix_len:
        raise TokenloomError("`num_prefixes` needs `prefix_len`, the number of tokens in each prefix.")
    ratios = lengths.parse_range_ratio(settings.range_ratio)
    if trace is not None and (input_len is not None or any([*ratios, settings.input_std, settings.output_std])):
        raise TokenloomError("`trace` gives every length. Leave out the other options that set or spread lengths.")
    if path and trace is not None and storage.file_id(path) == storage.file_id(storage.absolute(trace)):
        raise TokenloomError(f"{path} is both `trace` and `out`. Write the prompts somewhere else.")
    reading = Reading(
        ReadOptions.of(settings, fields=(Field.text(settings.text_field),)),
        HubSettings(**values_of(HubSettings, settings)),
        lengths.check_number("`timeout`", settings.timeout, 10**6),
        parse_size("`max_size`", settings.max_size),
        path,
    )

    loaded = load_tokenizer(settings.tokenizer)
    source = None if settings.chat_template is None else read_tokenizer_file(settings.chat_template)
    template = ChatTemplate(loaded, source) if settings.chat or source is not None else None
    served, allowed = as_served(loaded, format), Allowed(settings.allow)
    if template and (bypass := bypassed_template(served)):
        if format == "vllm" and path:
            allowed.check([Hazard("inexact-lengths", bypass)])
        else:  # the server may be another
            warn(bypass)
    encoder = encoder_for(served, parse_special_tokens=True)
    server = Server(served, encoder, template)
    rival = None if served is loaded else Server(loaded, encoder_for(loaded, parse_special_tokens=True), template)
    answering = Server(served, encoder, None) if format == "sglang" and path else None
    floors = _floors(server, prefix_len, answering)
    tree, arrivals, replays = None, None, format in formats.REPLAYING and path is not None
    if trace is not None:
        asked = None if output_len is None else check_integer("`output_len`", output_len, 1)
        requests = read_trace(trace, count, floors, asked, settings.allow)
        input_lens, output_lens = requests.lengths
        tree = _tree(requests, trace_block_size, prefix_len, server, allowed)
        arrivals = _arrivals(requests, trace_time_unit, allowed, replays, path is None)
    else:
        means = 1024 if input_len is None else input_len, 128 if output_len is None else output_len
        sides = zip(("input", "output"), means, ratios, (settings.input_std, settings.output_std), floors, strict=True)
        input_lens, output_lens = (lengths.spread(*side, count or 1000, key_of(seed, side[0])) for side in sides)
    lengths.check_limit("The number of tokens in all prompts", input_lens.sum(), 1, lengths.MAX_TOKENS)
    lengths.check_limit("`num_prefixes` (one a prompt at most)", num_prefixes, 1, len(input_lens))

    with tempfile.TemporaryDirectory(prefix="tokenloom-") as scratch:
        texts = open_corpora(settings.inputs, reading, loaded, scratch)
        cutter = Cutter(server, rival, texts, seed, not settings.allow_repeats, prefix_len, num_prefixes, tree)
        made = None
        while made is None:
            with contextlib.suppress(AuditMismatch):  # the encoder has gone over to the reference, so start again
                made = cutter.cut(input_lens, output_lens, format == "ids", answering)
    records, sources, rate, disputed = made
    if rival:
        warn_of_two_counts(loaded, served, disputed, len(records))

    command = None
    if out is not None and path:
        name = _name_for_tools(loaded.name)
        layout = formats.PromptFile(
            format, settings.model or name, name, template is not None, url, arrivals if replays else None
        )
        layout.write(path, records)
        command = layout.command(os.fspath(out), len(records))
    all_texts = [record.prompt for record in records]
    return Prompts(
        all_texts, input_lens.tolist(), output_lens.tolist(), sources, server.overhead, rate, command, arrivals
    )


def _name_for_tools(tokenizer: str) -> str:
    """The tokenizer as benchmark tools take it: a folder, or a hub name without a revision."""
    if os.path.isfile(tokenizer):
        return storage.parent(tokenizer)
    return tokenizer if os.path.isdir(tokenizer) else tokenizer.partition("@")[0]


def _floors(server: Server, prefix_len: int, answering: Server | None) -> tuple[lengths.Floor, lengths.Floor]:
    why = f"the server adds {server.overhead:,} tokens"
    if prefix_len:
        why += f", and the prefix has {prefix_len:,}"
    inputs = lengths.Floor(server.overhead + prefix_len, why)
    if answering is None:
        return inputs, lengths.Floor()
    dropped = lengths.Floor(1, "SGLang drops a prompt or an answer of one token")
    outputs = lengths.Floor(answering.overhead, "SGLang counts the special tokens round an answer")
    return inputs if inputs.tokens else dropped, outputs if outputs.tokens else dropped


def _tree(trace: Trace, block_size: int | None, prefix_len: int, server: Server, allowed: Allowed) -> Branch | None:
    """The prefixes that the trace's requests share, if it says."""
    if not trace.has_hash_ids:
        return None
    if prefix_len:
        warn(f"{trace.name}: `prefix_len` takes the place of its hash_ids. Leave it out to share prefixes as they say.")
        return None
    try:
        blocks = trace.blocks(block_size or BLOCK_TOKENS)
    except ValueError as error:
        allowed.check([Hazard("partial-trace", f"{trace.name}: the prompts would share no prefixes, because {error}")])
        return None
    return prefix_tree(blocks, trace.lengths[0].tolist(), block_size or BLOCK_TOKENS, server)


def _arrivals(
    trace: Trace, unit: str | None, allowed: Allowed, are_written: bool, are_returned: bool
) -> list[float] | None:
    try:
        return trace.arrivals(unit) if trace.has_times else None
    except ValueError as error:
        cause = f"{trace.name}: its arrival times cannot be used, because {error}"
        if are_written:
            allowed.check([Hazard("partial-trace", cause)])
        elif are_returned:
            warn(cause)
        return None

"""`tl.prompts`."""

import contextlib
import os
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tokenloom import storage
from tokenloom.errors import TokenloomError, check_choice, check_integer, warn
from tokenloom.hazards import Allowed, Hazard
from tokenloom.inputs.options import Field, ReadOptions
from tokenloom.order.permutation import key_of
from tokenloom.prompting import caveats, formats, lengths
from tokenloom.prompting.corpus_inputs import Reading, open_corpora
from tokenloom.prompting.cutter import Cutter
from tokenloom.prompting.prefix_tree import Branch, prefix_tree
from tokenloom.prompting.server import Server
from tokenloom.prompting.traces import BLOCK_TOKENS, MILLISECONDS_PER, Trace, read_trace
from tokenloom.quantities import parse_size
from tokenloom.settings import HubSettings, Settings
from tokenloom.tokenization.base import AuditMismatch
from tokenloom.tokenization.chat.template import ChatTemplate
from tokenloom.tokenization.encoders import encoder_for
from tokenloom.tokenization.tokenizer_files import TokenizerLike, load_tokenizer, read_tokenizer_file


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
        """Plain JSON data, as `--json` prints it."""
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


def prompts(
    inputs: Any,
    out: storage.PathLike | None = None,
    *,
    tokenizer: TokenizerLike,
    num_prompts: int | None = None,
    input_len: int | None = None,
    output_len: int | None = None,
    range_ratio: lengths.RangeRatio = 0.0,
    input_std: float = 0.0,
    output_std: float = 0.0,
    trace: storage.PathLike | None = None,
    trace_block_size: int | None = None,
    trace_time_unit: str | None = None,
    prefix_len: int = 0,
    num_prefixes: int = 1,
    allow_repeats: bool = False,
    chat: bool = False,
    chat_template: storage.PathLike | None = None,
    seed: int = 0,
    format: str = "vllm",
    model: str | None = None,
    url: str | None = None,
    text_field: str = Settings.text_field,
    input_format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    quoting: str | None = None,
    column_names: str | Sequence[str] | None = None,
    records_field: str | None = None,
    allow: str | Sequence[str] | None = None,
    unknown_as_text: bool = False,
    config: str | None = None,
    split: str | None = None,
    revision: str | None = None,
    timeout: float = 60.0,
    max_size: int | str = "1GB",
) -> Prompts:
    """Cut prompts from real text, each of exactly the length that a server will count, and write them to `out`.

    Args:
        inputs: what `prepare` reads, http(s) URLs, or one prepared dataset, selection or blend.
        out: the file to write; none by default.
        tokenizer: the server's.
        num_prompts: 1,000 by default, or all of the `trace`.
        input_len: tokens in a prompt, with special tokens, the chat template and `prefix_len`; 1,024 by default.
        output_len: tokens to ask for; 128 by default. With a `trace`, only if that has none.
        range_ratio: spread the lengths evenly by this share, or by `{"input": share, "output": share}`.
        input_std, output_std: spread them normally, with this deviation.
        trace: a file of requests to replay: their lengths, and their `hash_ids` and arrival times if it has those.
        trace_block_size: the tokens that each of the `hash_ids` stands for; 512 by default.
        trace_time_unit: "s" or "ms", for a trace whose layout does not say.
        prefix_len: so many of a prompt's tokens are a shared prefix.
        num_prefixes: how many different prefixes there are.
        allow_repeats: let prompts start with the same tokens.
        chat: count the chat template round one user message.
        chat_template: a file to use in place of the tokenizer's template; it implies `chat`.
        seed: of the lengths and the places. A second run against a warm server needs another.
        format: whose file to write: "vllm", "aiperf", "guidellm", "sglang", "openai" or "ids".
        model: the served model, if that is not the tokenizer's name.
        url: the server's address, for the command that runs the benchmark.
        text_field, input_format, encoding, delimiter, quoting, column_names, records_field: as for `prepare`.
        unknown_as_text, allow: as for `prepare`.
        config, split, revision: as for `prepare`; `split` also picks one of a prepared folder.
        timeout: seconds for each download.
        max_size: the most text that is downloaded or unpacked.
    """
    url = None if url is None else formats.base_url(url)
    if trace is None and (trace_block_size is not None or trace_time_unit is not None):
        raise TokenloomError("--trace-block-size and --trace-time-unit say how to read a --trace. Pass one.")
    if trace_block_size is not None:
        trace_block_size = check_integer("--trace-block-size", trace_block_size, 1)
    if trace_time_unit is not None:
        check_choice("--trace-time-unit", trace_time_unit, MILLISECONDS_PER)
    check_choice("format", format, formats.FORMATS)
    seed, path = check_integer("seed", seed), None if out is None else storage.absolute(out)
    count = None if num_prompts is None else lengths.check_limit("--num-prompts", num_prompts, 1, lengths.MAX_PROMPTS)
    prefix_len, num_prefixes = (
        check_integer("--prefix-len", prefix_len, 0),
        check_integer("--num-prefixes", num_prefixes, 1),
    )
    if num_prefixes > 1 and not prefix_len:
        raise TokenloomError("--num-prefixes needs --prefix-len, the number of tokens in each prefix.")
    ratios = lengths.parse_range_ratio(range_ratio)
    if trace is not None and (input_len is not None or any([*ratios, input_std, output_std])):
        raise TokenloomError("--trace gives every length. Leave out the other flags that set or spread lengths.")
    if path and trace is not None and storage.file_id(path) == storage.file_id(storage.absolute(trace)):
        raise TokenloomError(f"{path} is both --trace and --out. Write the prompts somewhere else.")
    reading = Reading(
        ReadOptions(
            fields=(Field.text(text_field),),
            input_format=input_format,
            encoding=encoding,
            delimiter=delimiter,
            quoting=quoting,
            column_names=column_names,
            records_field=records_field,
            allow=allow,
            unknown_as_text=unknown_as_text,
        ),
        HubSettings(config=config, split=split, revision=revision),
        lengths.check_number("--timeout", timeout, 10**6),
        parse_size("--max-size", max_size),
        path,
    )

    loaded = load_tokenizer(tokenizer)
    source = None if chat_template is None else read_tokenizer_file(chat_template)
    template = ChatTemplate(loaded, source) if chat or source is not None else None
    served, allowed = caveats.as_served(loaded, format), Allowed(allow)
    if template and (bypass := caveats.bypassed_template(served)):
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
        asked = None if output_len is None else check_integer("--output-len", output_len, 1)
        requests = read_trace(trace, count, floors, asked, allow)
        input_lens, output_lens = requests.lengths
        tree = _tree(requests, trace_block_size, prefix_len, server, allowed)
        arrivals = _arrivals(requests, trace_time_unit, allowed, replays, path is None)
    else:
        means = 1024 if input_len is None else input_len, 128 if output_len is None else output_len
        sides = zip(("input", "output"), means, ratios, (input_std, output_std), floors, strict=True)
        input_lens, output_lens = (lengths.spread(*side, count or 1000, key_of(seed, side[0])) for side in sides)
    lengths.check_limit("The number of tokens in all prompts", input_lens.sum(), 1, lengths.MAX_TOKENS)
    lengths.check_limit("--num-prefixes (one a prompt at most)", num_prefixes, 1, len(input_lens))

    with tempfile.TemporaryDirectory(prefix="tokenloom-") as scratch:
        texts = open_corpora(inputs, reading, loaded, scratch)
        cutter = Cutter(server, rival, texts, seed, not allow_repeats, prefix_len, num_prefixes, tree)
        made = None
        while made is None:
            with contextlib.suppress(AuditMismatch):  # the encoder has gone over to the reference, so start again
                made = cutter.cut(input_lens, output_lens, format == "ids", answering)
    records, sources, rate, disputed = made
    if rival:
        caveats.warn_of_two_counts(loaded, served, disputed, len(records))

    command = None
    if out is not None and path:
        name = _name_for_tools(loaded.name)
        layout = formats.PromptFile(
            format, model or name, name, template is not None, url, arrivals if replays else None
        )
        layout.write(path, records)
        command = layout.command(os.fspath(out), len(records))
    all_texts = [record.prompt for record in records]
    return Prompts(
        all_texts, input_lens.tolist(), output_lens.tolist(), sources, server.overhead, rate, command, arrivals
    )


def _name_for_tools(tokenizer: str) -> str:
    """They take a folder, or a hub name without a revision."""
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
        warn(f"{trace.name}: --prefix-len takes the place of its hash_ids. Leave it out to share prefixes as they say.")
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

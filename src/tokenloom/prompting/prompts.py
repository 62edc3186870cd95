"""`tl.prompts`."""

import contextlib
import os
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Array, Int64s, scramble
from tokenloom.errors import TokenloomError, check_choice, check_integer, warn
from tokenloom.inputs.options import Field, ReadOptions
from tokenloom.order.interleaving import Interleaving
from tokenloom.order.permutation import key_of, permute
from tokenloom.prompting import formats, lengths
from tokenloom.prompting.corpus import Corpus
from tokenloom.prompting.corpus_inputs import Reading, Weighted, open_corpora
from tokenloom.prompting.exact_length import Fitted
from tokenloom.prompting.places import OPENING_TOKENS, PlacePicker, Request
from tokenloom.prompting.server import Server
from tokenloom.quantities import parse_size
from tokenloom.settings import HubSettings, Settings
from tokenloom.tokenization.as_transformers import rebuilt_by_transformers
from tokenloom.tokenization.base import AuditMismatch
from tokenloom.tokenization.chat.template import ChatTemplate
from tokenloom.tokenization.encoders import encoder_for
from tokenloom.tokenization.tokenizer_files import TokenizerLike, load_tokenizer, read_tokenizer_file


@dataclass(frozen=True)
class Prompts:
    """What `prompts` made. The lists have an item for each prompt, in the order of the file."""

    texts: list[str] = field(repr=False)
    input_lens: list[int] = field(repr=False)  # by the server's count
    output_lens: list[int] = field(repr=False)
    sources: list[str] = field(repr=False)  # the input's name, or that of a blend's member
    overhead: int  # the tokens that the server adds to each
    shared_prefix_rate: float  # the share of all input tokens that a prefix cache of 16-token blocks could reuse
    command: str | None  # runs the benchmark on the file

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
    prefix_len: int = 0,
    num_prefixes: int = 1,
    allow_repeats: bool = False,
    chat: bool = False,
    chat_template: storage.PathLike | None = None,
    seed: int = 0,
    format: str = "vllm",
    model: str | None = None,
    text_field: str = Settings.text_field,
    input_format: str | None = None,
    encoding: str | None = None,
    config: str | None = None,
    split: str | None = None,
    revision: str | None = None,
    timeout: float = 60.0,
    max_size: int | str = "1GB",
) -> Prompts:
    """Cut prompts from real text, each of exactly the length that a server will count, and write them to `out`.

    `inputs` is what `prepare` reads, http(s) URLs, or one prepared dataset or blend. `tokenizer` is the server's.
    Without a `trace`, there are 1,000 prompts of 1,024 tokens that ask for 128. `input_len` includes special tokens,
    the chat template and `prefix_len`. `docs/prompts.md` describes every argument.
    """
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
    if trace is not None and (input_len is not None or output_len is not None or any([*ratios, input_std, output_std])):
        raise TokenloomError("--trace gives every length. Leave out the other flags that set or spread lengths.")
    if path and trace is not None and storage.file_id(path) == storage.file_id(storage.absolute(trace)):
        raise TokenloomError(f"{path} is both --trace and --out. Write the prompts somewhere else.")
    reading = Reading(
        ReadOptions(fields=(Field.text(text_field),), input_format=input_format, encoding=encoding),
        HubSettings(config=config, split=split, revision=revision),
        lengths.check_number("--timeout", timeout, 10**6),
        parse_size("--max-size", max_size),
        path,
    )

    loaded = load_tokenizer(tokenizer)
    source = None if chat_template is None else read_tokenizer_file(chat_template)
    template = ChatTemplate(loaded, source) if chat or source is not None else None
    served = rebuilt_by_transformers(loaded) or loaded
    encoder = encoder_for(served, parse_special_tokens=True)
    server = Server(served, encoder, template)
    rival = None if served is loaded else Server(loaded, encoder_for(loaded, parse_special_tokens=True), template)
    answering = Server(served, encoder, None) if format == "sglang" and path else None
    floors = _floors(server, prefix_len, answering)
    if trace is not None:
        input_lens, output_lens = lengths.read_trace(trace, count, floors)
    else:
        means = 1024 if input_len is None else input_len, 128 if output_len is None else output_len
        sides = zip(("input", "output"), means, ratios, (input_std, output_std), floors, strict=True)
        input_lens, output_lens = (lengths.spread(*side, count or 1000, key_of(seed, side[0])) for side in sides)
    lengths.check_limit("The number of tokens in all prompts", input_lens.sum(), 1, lengths.MAX_TOKENS)
    lengths.check_limit("--num-prefixes (one a prompt at most)", num_prefixes, 1, len(input_lens))

    with tempfile.TemporaryDirectory(prefix="tokenloom-") as scratch:
        texts = open_corpora(inputs, reading, loaded, scratch)
        cutter = _Cutter(server, rival, texts, seed, not allow_repeats, prefix_len, num_prefixes)
        made = None
        while made is None:
            with contextlib.suppress(AuditMismatch):  # the encoder has gone over to the reference, so start again
                made = cutter.cut(input_lens, output_lens, format == "ids", answering)
    records, sources, rate = made

    command = None
    if out is not None and path:
        name = _name_for_tools(loaded.name)
        layout = formats.PromptFile(format, model or name, name, template is not None)
        layout.write(path, records)
        command = layout.command(os.fspath(out), len(records))
        if not path.endswith(suffixes := formats.SUFFIXES.get(format, ("",))):
            warn(f"{path}: the benchmark tool reads only a file whose name ends in {suffixes[0]}. Rename it.")
    all_texts = [record.prompt for record in records]
    return Prompts(all_texts, input_lens.tolist(), output_lens.tolist(), sources, server.overhead, rate, command)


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


@dataclass(frozen=True)
class _Cutter:
    server: Server
    rival: Server | None
    corpora: Weighted
    seed: int
    distinct: bool
    prefix_len: int
    num_prefixes: int

    def cut(
        self, input_lens: Int64s, output_lens: Int64s, keep_ids: bool, answering: Server | None
    ) -> tuple[list[formats.PromptRecord], list[str], float]:
        """The records, their sources, and the shared-prefix rate."""
        count = len(input_lens)
        texts = self._corpora_for(count)
        requests = list(map(Request, texts, input_lens.tolist(), self._prefixes(count)))
        cut, blocks = {}, []
        for number, (text, ids) in self._picker("prompt").draw(requests):
            cut[number] = text, ids if keep_ids else None
            blocks.append(_block_hashes(ids))
        if disputed := sum(request.is_disputed for request in requests):
            warn(
                f"transformers 5 does not run this tokenizer as its tokenizer.json says, and the two count "
                f"{disputed:,} of the {count:,} prompts differently. The lengths are those of transformers, which vLLM "
                "and SGLang use. For a server that follows the file, pass its path as --tokenizer."
            )
        answers = {}
        if answering:
            picker = PlacePicker(answering, key_of(self.seed, "answer"), "answer", distinct=False)
            answers = {n: each.text for n, each in picker.draw(list(map(Request, texts, output_lens.tolist())))}
        pairs = enumerate(zip(input_lens.tolist(), output_lens.tolist(), strict=True))
        records = [formats.PromptRecord(cut[n][0], *pair, cut[n][1], answers.get(n)) for n, pair in pairs]
        hashes = np.sort(np.concatenate(blocks))
        reused = OPENING_TOKENS * int(np.count_nonzero(hashes[1:] == hashes[:-1]))
        return records, [text.name for text in texts], reused / int(input_lens.sum())

    def _picker(self, what: str) -> PlacePicker:
        return PlacePicker(self.server, key_of(self.seed, what), what, self.distinct, self.rival)

    def _corpora_for(self, count: int) -> list[Corpus]:
        chosen, _ = Interleaving([weight for _, weight in self.corpora]).locate(np.arange(count))
        return [self.corpora[number][0] for number in chosen]

    def _prefixes(self, count: int) -> list[Fitted | None]:
        """The prefix of each prompt. They are dealt out evenly, in shuffled order."""
        if not self.prefix_len:
            return [None] * count
        requests = [
            Request(text, self.server.overhead + self.prefix_len) for text in self._corpora_for(self.num_prefixes)
        ]
        shared = self.server.lead + self.prefix_len
        prefixes = {n: Fitted(text, ids[:shared]) for n, (text, ids) in self._picker("prefix").draw(requests)}
        dealt = permute(np.arange(count), count, key_of(self.seed, "dealing")) % self.num_prefixes
        return [prefixes[number] for number in dealt.tolist()]


def _block_hashes(ids: Array) -> Array:
    """For each whole block, a hash of all the ids up to its end: equal where a cache could reuse the block."""
    placed = (np.arange(1, len(ids) + 1, dtype=np.uint64) << 32) | ids.astype(np.uint64)
    return np.cumsum(scramble(placed))[OPENING_TOKENS - 1 :: OPENING_TOKENS].copy()

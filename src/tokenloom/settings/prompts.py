"""The settings of `prompts`."""

from collections.abc import Mapping
from dataclasses import field
from typing import Any

from tokenloom.settings.declare import about, declared, like, setting
from tokenloom.settings.inputs import FileSettings, HubSettings, ReadSettings
from tokenloom.settings.tokens import TOKENIZER_HELP, TokenizerLike, TokenSettings
from tokenloom.storage import PathLike

RangeRatio = float | str | Mapping[str, float]


@declared
class PromptsSettings(FileSettings, HubSettings):
    """Of `prompts`."""

    inputs: Any = field(
        kw_only=False,
        metadata=about(
            "Files, folders, globs, URLs or hf://org/dataset; or one prepared dataset, selection or blend.",
            "INPUT...",
            in_python="Or texts or records in memory.",
            repeatable=True,
        ),
    )
    out: PathLike | None = field(default=None, kw_only=False, metadata=about("The file to write.", "FILE"))
    tokenizer: TokenizerLike = field(metadata=about(f"The server's. {TOKENIZER_HELP}", "NAME"))
    num_prompts: int | None = setting(None, "How many to make.  [default: 1000, or all of `trace`]", "N")
    input_len: int | None = setting(
        None, "Tokens in a prompt, with special tokens, the chat template and `prefix_len`.  [default: 1024]", "N"
    )
    output_len: int | None = setting(
        None, "Tokens to ask for. With a `trace`, only if that has none.  [default: 128]", "N"
    )
    range_ratio: RangeRatio = setting(
        0.0, 'Spread the lengths evenly by this share, or by {"input": R, "output": R}.', "R", flag_default="0"
    )
    input_std: float = setting(0.0, "Spread the input lengths normally, with this deviation.", "N", flag_default=0)
    output_std: float = setting(0.0, "Spread the output lengths normally, with this deviation.", "N", flag_default=0)
    trace: PathLike | None = setting(
        None, "Requests to replay: their lengths, and their hash_ids and arrival times if they have those.", "FILE"
    )
    trace_block_size: int | None = setting(
        None, "The tokens that each of the trace's hash_ids stands for.  [default: 512]", "N"
    )
    trace_time_unit: str | None = setting(
        None, "The unit of the trace's times, if its layout does not say.", choices=("s", "ms")
    )
    prefix_len: int = setting(0, "So many of a prompt's tokens are a shared prefix.", "N")
    num_prefixes: int = setting(1, "How many different prefixes there are.", "N")
    allow_repeats: bool = setting(False, "Let prompts start with the same tokens.")
    chat: bool = setting(False, "Count the chat template round one user message.")
    chat_template: PathLike | None = setting(
        None, "A file to use in place of the tokenizer's template. It implies `chat`.", "FILE"
    )
    seed: int = setting(0, "Picks the lengths and the places. A second run against a warm server needs another.", "N")
    format: str = setting(
        "vllm", "Whose file to write.", choices=("vllm", "aiperf", "guidellm", "sglang", "openai", "ids")
    )
    model: str | None = setting(None, "The served model.  [default: the tokenizer's name]", "NAME")
    url: str | None = setting(None, "The server's address, for the command that runs the benchmark.", "ADDRESS")
    timeout: float = setting(60.0, "Seconds for each download.", "SECONDS", flag_default=60)
    max_size: int | str = setting("1GB", "The most text that is downloaded or unpacked.", "SIZE")
    text_field: str = like(TokenSettings, "text_field")
    unknown_as_text: bool = like(ReadSettings, "unknown_as_text")
    split: str | None = like(
        HubSettings, "split", help="Which split of a Hugging Face dataset or a prepared folder.  [default: train]"
    )

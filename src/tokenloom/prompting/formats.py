"""The files that benchmark tools read, and the commands that make them use a file as it is."""

import json
import re
import shlex
from dataclasses import dataclass
from typing import Any

from tokenloom import storage
from tokenloom.arrays import Array
from tokenloom.errors import TokenloomError, warn

FORMATS = ("vllm", "aiperf", "guidellm", "sglang", "openai", "ids")
# vLLM and GuideLLM refuse a file by any other name.
_SUFFIXES = {"vllm": (".jsonl",), "ids": (".jsonl",), "guidellm": (".jsonl", ".json")}
REPLAYING = ("aiperf", "guidellm")  # the tools that can send each prompt of a file at its own time
_USUAL_URL = "http://localhost:8000"
_BATCH_REQUESTS, _BATCH_BYTES = 50_000, 200_000_000  # the most that OpenAI takes in one file


def base_url(url: str) -> str:
    """Each tool adds the endpoint itself."""
    if not isinstance(url, str) or not re.fullmatch(r"https?://[^\s,/]+(/[^\s,]*)?", url):
        raise TokenloomError(f"`url`: write it like {_USUAL_URL}, without spaces or commas; got {url!r}.")
    return re.sub(r"(/v1(/chat)?(/completions)?)?/*$", "", url)


@dataclass(frozen=True)
class PromptRecord:
    prompt: str
    input_len: int
    output_len: int
    ids: Array | None  # for "ids"
    answer: str | None  # for "sglang", which takes the output length from it


@dataclass(frozen=True)
class PromptFile:
    format: str
    model: str
    tokenizer: str
    chat: bool
    url: str | None  # if None, each tool's own default, where it has one
    arrivals: list[float] | None  # in milliseconds, for a format that replays them

    @property
    def _endpoint(self) -> str:
        return "/v1/chat/completions" if self.chat else "/v1/completions"

    def write(self, path: str, records: list[PromptRecord]) -> None:
        # Escaped to ASCII, because readers differ on the encoding of a file and on what ends a line.
        lines = (json.dumps(self._record(number, given)).encode() for number, given in enumerate(records))
        before, between, after = (b"[\n", b",\n", b"\n]\n") if self.format == "sglang" else (b"", b"\n", b"\n")
        with storage.NewFile(path) as file:
            for number, line in enumerate(lines):
                file.write((between if number else before) + line)
            file.write(after)
        if self.format == "openai" and (len(records) > _BATCH_REQUESTS or file.size > _BATCH_BYTES):
            warn(
                f"{path} has {len(records):,} requests in {file.size / 1e6:,.1f} MB, and OpenAI's Batch API takes "
                f"at most {_BATCH_REQUESTS:,} requests and {_BATCH_BYTES // 10**6} MB. Divide it at line ends, or "
                "ask for fewer."
            )
        if not path.endswith(suffixes := _SUFFIXES.get(self.format, ("",))):
            warn(f"{path}: the benchmark tool reads only a file whose name ends in {suffixes[0]}. Rename it.")

    def _record(self, number: int, given: PromptRecord) -> dict[str, Any]:
        prompt, name = given.prompt, f"prompt-{number}"
        match self.format:
            case "aiperf":
                timed = {"timestamp": self.arrivals[number]} if self.arrivals else {}
                return {"text": prompt, "output_length": given.output_len} | timed
            case "guidellm":
                timed = {"relative_timestamp": round(self.arrivals[number] / 1000, 6)} if self.arrivals else {}
                return {
                    "prompt": prompt,
                    "prompt_tokens_count": given.input_len,
                    "output_tokens_count": given.output_len,
                } | timed
            case "sglang":
                turns = [{"from": "human", "value": prompt}, {"from": "gpt", "value": given.answer}]
                return {"id": name, "conversations": turns}
            case "openai":
                body: dict[str, Any] = {"prompt": prompt, "max_tokens": given.output_len}
                if self.chat:
                    body = {
                        "messages": [{"role": "user", "content": prompt}],
                        "max_completion_tokens": given.output_len,
                    }
                return {
                    "custom_id": name,
                    "method": "POST",
                    "url": self._endpoint,
                    "body": {"model": self.model} | body,
                }
        record = {"prompt": prompt, "output_tokens": given.output_len}
        return record if given.ids is None else record | {"prompt_token_ids": given.ids.tolist()}

    def command(self, path: str, count: int) -> str | None:
        """None for a batch of requests, which is uploaded and not run."""
        model = ["--model", self.model]
        if self.tokenizer != self.model:
            model += ["--tokenizer", self.tokenizer]
        url, url_flag = self.url or _USUAL_URL, ["--base-url", self.url] if self.url else []
        match self.format:
            case "openai":
                return None
            case "aiperf":
                words = ["aiperf", "profile", *model, "--url", url, "--streaming"]
                words += ["--endpoint-type", "chat" if self.chat else "completions", "--input-file", path]
                words += ["--custom-dataset-type", "single_turn"]
                words += ["--fixed-schedule"] if self.arrivals else ["--request-count", str(count)]
                words += ["--extra-inputs", "ignore_eos:true", "--use-server-token-count"]
            case "guidellm":
                backend = f"kind=openai_http,target={url},model={self.model},request_format={self._endpoint}"
                profile = "kind=replay" if self.arrivals else "kind=synchronous"
                words = ["guidellm", "run", "--backend", backend, "--profile", profile]
                words += ["--data", json.dumps({"kind": "json_file", "path": path})]
            case "sglang":
                words = ["python", "-m", "sglang.benchmark.server_traffic", *model, *url_flag]
                words += ["--backend", "sglang-oai-chat" if self.chat else "sglang-oai"]
                words += ["--dataset-name", "sharegpt", "--dataset-path", path, "--num-prompts", str(count)]
            case _:
                words = ["vllm", "bench", "serve", *model, *url_flag]
                words += ["--backend", "openai-chat" if self.chat else "openai", "--endpoint", self._endpoint]
                words += ["--dataset-name", "custom", "--dataset-path", path, "--num-prompts", str(count)]
                words += ["--custom-output-len", "-1", "--skip-chat-template", "--disable-shuffle", "--ignore-eos"]
        return shlex.join(words)

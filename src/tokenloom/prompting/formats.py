"""The files that benchmark tools read, and the commands that make them use a file as it is."""

import json
import shlex
from dataclasses import dataclass
from typing import Any

from tokenloom import storage
from tokenloom.arrays import Array

FORMATS = ("vllm", "aiperf", "guidellm", "sglang", "openai", "ids")
# vLLM and GuideLLM refuse a file by any other name.
SUFFIXES = {"vllm": (".jsonl",), "ids": (".jsonl",), "guidellm": (".jsonl", ".json")}
_SERVER = "http://localhost:8000"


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

    def _record(self, number: int, given: PromptRecord) -> dict[str, Any]:
        prompt, name = given.prompt, f"prompt-{number}"
        match self.format:
            case "aiperf":
                return {"text": prompt, "output_length": given.output_len}
            case "guidellm":
                return {
                    "prompt": prompt,
                    "prompt_tokens_count": given.input_len,
                    "output_tokens_count": given.output_len,
                }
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
        match self.format:
            case "openai":
                return None
            case "aiperf":
                words = ["aiperf", "profile", *model, "--url", _SERVER, "--streaming"]
                words += ["--endpoint-type", "chat" if self.chat else "completions", "--input-file", path]
                words += ["--custom-dataset-type", "single_turn", "--request-count", str(count)]
                words += ["--extra-inputs", "ignore_eos:true", "--use-server-token-count"]
            case "guidellm":
                backend = f"kind=openai_http,target={_SERVER},model={self.model},request_format={self._endpoint}"
                words = ["guidellm", "run", "--backend", backend, "--profile", "kind=synchronous"]
                words += ["--data", json.dumps({"kind": "json_file", "path": path})]
            case "sglang":
                words = ["python", "-m", "sglang.benchmark.server_traffic", *model]
                words += ["--backend", "sglang-oai-chat" if self.chat else "sglang-oai"]
                words += ["--dataset-name", "sharegpt", "--dataset-path", path, "--num-prompts", str(count)]
            case _:
                words = ["vllm", "bench", "serve", *model]
                words += ["--backend", "openai-chat" if self.chat else "openai", "--endpoint", self._endpoint]
                words += ["--dataset-name", "custom", "--dataset-path", path, "--num-prompts", str(count)]
                words += ["--custom-output-len", "-1", "--skip-chat-template", "--disable-shuffle", "--ignore-eos"]
        return shlex.join(words)

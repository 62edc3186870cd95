"""`make check-server`: a real OpenAI-compatible server must count each prompt as we did."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
from families import HARD_TEXT, PROSE, SMOLLM

import tokenloom as tl

QUIET = dict.fromkeys(["HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_UPDATE_CHECK", "DO_NOT_TRACK"], "1") | {
    "AWS_EC2_METADATA_DISABLED": "true",
    "OTEL_SDK_DISABLED": "true",
    "OMP_NUM_THREADS": "1",  # on a busy machine, threads that spin for each other are far slower
}
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
TEXTS = {
    "prose": [PROSE],
    "hard": ["\n".join(text[:200] for text in HARD_TEXT)],
    "indented": ["".join(f"    {n}. {line}\n" for n, line in enumerate(PROSE.splitlines()))],  # see rebuilding.py
    "chinese": ["".join(f"第{n}章，語言模型需要大量的訓練數據。" for n in range(200))],
    "special": [PROSE.replace(". ", ".<|im_end|>").replace(", ", "<|endoftext|> ")],
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    log = tmp_path_factory.mktemp("server") / "log"
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", SMOLLM, "--host", "127.0.0.1"]
    command += ["--port", str(port), "--device", "cpu", "--dtype", "float32"]
    with log.open("wb") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | QUIET)
    try:
        deadline = time.monotonic() + 600
        while not _answers(f"http://127.0.0.1:{port}/health"):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


def _answers(url):
    try:
        DIRECT.open(url, timeout=5).close()
    except OSError:
        return False
    return True


def counted(server, path):
    """Send each request of a batch file as it stands."""
    counts = []
    for line in map(json.loads, path.read_text().splitlines()):
        body, headers = json.dumps(line["body"]).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(server + line["url"], body, headers, method=line["method"])
        with DIRECT.open(request, timeout=600) as response:
            counts.append(json.load(response)["usage"]["prompt_tokens"])
    return counts


@pytest.mark.parametrize("chat", [False, True], ids=["completions", "chat"])
class TestPromptTokens:
    def run(self, server, tmp_path, text, **options):
        path = tmp_path / "batch.jsonl"
        made = tl.prompts(TEXTS[text], path, tokenizer=SMOLLM, format="openai", **options)
        return made, counted(server, path)

    @pytest.mark.parametrize("text", TEXTS)
    def test_in_each_kind_of_text(self, server, tmp_path, chat, text):
        _, counts = self.run(server, tmp_path, text, chat=chat, num_prompts=6, input_len=80, output_len=1)
        assert counts == [80] * 6

    def test_with_prefixes_and_a_spread(self, server, tmp_path, chat):
        options = {"input_len": 90, "output_len": 1, "range_ratio": 0.5, "prefix_len": 20, "num_prefixes": 2}
        made, counts = self.run(server, tmp_path, "prose", chat=chat, num_prompts=6, **options)
        assert counts == made.input_lens and len(set(counts)) > 1

    def test_from_the_shortest_to_a_long_one(self, server, tmp_path, chat):
        overhead = tl.prompts([PROSE], tokenizer=SMOLLM, chat=chat, num_prompts=1).overhead
        wanted, trace = [overhead + 1, overhead + 2, 1024], tmp_path / "trace.csv"
        trace.write_text("input_len,output_len\n" + "".join(f"{length},1\n" for length in wanted))
        assert self.run(server, tmp_path, "prose", chat=chat, trace=trace)[1] == wanted

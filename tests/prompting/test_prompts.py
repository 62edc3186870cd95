"""Lengths, openings and prefixes. The oracles are `tokenizers` and `transformers`, called as a server calls them."""

import hashlib
import itertools
import json
import random
import statistics
from collections import Counter

import numpy as np
import pytest
from families import BERT, GPT2, HARD_TEXT, PROSE, PYTHIA, ROBERTA, SMOLLM, T5, reference_of, tokenizer_of
from helpers import mostly_slow
from hypothesis import given
from hypothesis import strategies as st

import tokenloom as tl
from tokenloom.prompting import places
from tokenloom.tokenization.fast_path.engine import FastEncoder

_rng = random.Random(0)
CHINESE = "".join(_rng.choices("的一是不了人我在有他這為之大來以個中上們語言模型訓練數據鬱龘，。", k=6000))
BOOK = " ".join(_rng.choices(PROSE.split(), k=150_000))
HARD = "\n".join(text[:300] for text in HARD_TEXT)
NAMES = [GPT2, ROBERTA, PYTHIA, SMOLLM, T5, BERT, "llama3", "llama2", "phrases"]
LLAMA_2 = "{{ bos_token }}{% for m in messages %}[INST] {{ m.content | trim }} [/INST]{% endfor %}"


def make(text=BOOK, name="bytes", **options):
    tokenizer = name if name == "bytes" else tokenizer_of(name)
    return tl.prompts([text + "\n"], tokenizer=tokenizer, **{"num_prompts": 20, "input_len": 100} | options)


def served(name, texts):
    return [encoding.ids for encoding in reference_of(name, parse_special_tokens=True).encode_batch(texts)]


@pytest.mark.parametrize("name", mostly_slow(NAMES))
def test_every_prompt_is_an_exact_run_of_the_text(name, tmp_path):
    overhead, trace = len(served(name, [""])[0]), tmp_path / "trace.csv"
    wanted = [overhead + length for length in (1, 2, 3, 15, 16, 17, 100, 333)] * 3
    trace.write_text("input_len,output_len\n" + "".join(f"{length},1\n" for length in wanted))
    text = PROSE + HARD + CHINESE
    made = make(text, name, trace=trace, num_prompts=None, input_len=None)
    assert [len(ids) for ids in served(name, made.texts)] == made.input_lens == wanted
    assert made.overhead == overhead
    assert all(prompt in text + "\n" for prompt in made.texts)


def test_characters_of_several_tokens_are_never_broken():
    made = make(CHINESE, GPT2, num_prompts=50, input_len=1024)
    assert {len(ids) for ids in served(GPT2, made.texts)} == {1024}
    assert all(prompt in CHINESE + "\n" for prompt in made.texts)


def test_128000_tokens():
    made = make(BOOK * 2, GPT2, num_prompts=2, input_len=128_000)
    assert [len(ids) for ids in served(GPT2, made.texts)] == [128_000] * 2


def test_a_special_token_in_the_text_counts_as_one():
    made = make(BOOK.replace(" the ", "<|endoftext|>"), GPT2)
    encoded = served(GPT2, made.texts)
    assert {len(ids) for ids in encoded} == {100} and any(50256 in ids for ids in encoded)


@given(st.text("ab é數😀\n", min_size=1, max_size=30), st.integers(1, 200), st.integers(0, 9))
@pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
def test_any_text_gives_exact_runs(text, length, seed):
    text = "x y " + text
    try:
        made = make(text, num_prompts=3, input_len=length, allow_repeats=True, seed=seed)
    except tl.TokenloomError as error:
        assert "exactly" in str(error) and not text.isascii()
    else:
        assert all(len(prompt.encode()) == length and prompt in (text + "\n") * 50 for prompt in made.texts)


@pytest.mark.parametrize(("length", "prefix_len"), [(31, 0), (200, 40)])
def test_chat_is_counted_as_transformers_counts_it(length, prefix_len):
    from transformers import AutoTokenizer

    made = make(PROSE + HARD, SMOLLM, chat=True, input_len=length, prefix_len=prefix_len)
    chats = [[{"role": "user", "content": prompt}] for prompt in made.texts]
    encoded = AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    assert made.overhead == 30 and {len(ids) for ids in encoded} == {length}
    own = 24 + prefix_len  # the system message and the user's header come first
    assert len({tuple(ids[:own]) for ids in encoded}) == 1
    assert len({tuple(ids[own : own + 16]) for ids in encoded}) == 20


@pytest.mark.parametrize("extra", [1, 60])
def test_a_template_that_trims_and_holds_the_bos(tmp_path, extra):
    (template := tmp_path / "chat.jinja").write_text(LLAMA_2)
    length = make(PROSE, "llama2", chat_template=template).overhead + extra
    made = make(PROSE, "llama2", chat_template=template, input_len=length)
    rendered = [f"<s>[INST] {prompt.strip()} [/INST]" for prompt in made.texts]
    assert {len(ids) - 1 for ids in served("llama2", rendered)} == {length}  # a chat server adds no second BOS


@pytest.mark.parametrize(
    ("name", "model_type", "settings"),
    [
        (SMOLLM, "llama", {"tokenizer_class": "GPT2Tokenizer"}),
        ("llama2", "llama", {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
        ("llama2", "llama", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
    ],
)
def test_a_tokenizer_that_transformers_rebuilds(tmp_path, name, model_type, settings):
    from transformers import AutoTokenizer

    (tmp_path / "tokenizer.json").write_text(tokenizer_of(name).definition)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    text, options = [BOOK[:9000].replace(" ", "    1</s> ") + "\n"], {"num_prompts": 10, "input_len": 200}
    with pytest.warns(tl.TokenloomWarning, match="count 10 of the 10 prompts differently"):
        made = tl.prompts(text, tokenizer=tmp_path, **options)
    assert set(map(len, AutoTokenizer.from_pretrained(tmp_path)(made.texts).input_ids)) == {200}
    made = tl.prompts(text, tokenizer=tmp_path / "tokenizer.json", **options)
    assert set(map(len, served(name, made.texts))) == {200}


def test_a_wrong_fast_path_is_caught_and_the_work_redone(monkeypatch):
    right, calls, encode = make(PROSE, GPT2).texts, itertools.count(), FastEncoder.encode

    def faulty(self, texts):
        documents, with_stand_ins = encode(self, texts)
        if next(calls) > 2:
            documents.tokens = documents.tokens // 2
        return documents, with_stand_ins

    monkeypatch.setattr(FastEncoder, "encode", faulty)
    assert make(PROSE, GPT2).texts == right and next(calls) > 3


def test_no_two_prompts_open_alike():
    text = "".join(f"{'All work and no play makes a dull day. ' * 6}Line {n}.\n" for n in range(300))
    made = make(text, ROBERTA, num_prompts=400)
    assert len({tuple(ids[1:17]) for ids in served(ROBERTA, made.texts)}) == 400


def test_a_text_too_small_says_so_and_a_flag_allows_it():
    with pytest.raises(tl.TokenloomError, match=r"too small or too repetitive for 500 prompts.*`allow_repeats=True`"):
        make(PROSE[:2000], num_prompts=500)
    assert make(PROSE[:2000], num_prompts=500, allow_repeats=True).shared_prefix_rate > 0.3


@pytest.mark.filterwarnings("error::tokenloom.TokenloomWarning")
def test_only_a_text_shorter_than_a_prompt_wraps():
    text = BOOK[:1000]
    assert all(prompt in text + "\n" for prompt in make(text, input_len=800, num_prompts=10).texts)
    with pytest.warns(tl.TokenloomWarning, match="too short for 20 of the 20 prompts"):
        made = make(text, input_len=3500)
    assert all(len(prompt) == 3500 and prompt in (text + "\n") * 5 for prompt in made.texts)


@pytest.mark.parametrize(("name", "text"), [(GPT2, BOOK), ("llama3", CHINESE), ("llama2", PROSE)], ids=range(3))
def test_prefixes_are_shared_evenly_and_the_rate_is_a_caches(name, text):
    made = make(text, name, num_prompts=60, input_len=150, prefix_len=64, num_prefixes=3)
    encoded, own = served(name, made.texts), 64 + (name != GPT2)
    assert {len(ids) for ids in encoded} == {150}
    assert list(Counter(tuple(ids[:own]) for ids in encoded).values()) == [20] * 3
    assert len({tuple(ids[own : own + 16]) for ids in encoded}) == 60
    blocks = [tuple(ids[:end]) for ids in encoded for end in range(16, 151, 16)]
    assert made.shared_prefix_rate == 16 * (len(blocks) - len(set(blocks))) / (60 * 150) > 0.4


def test_range_ratio_has_the_bounds_that_vllm_gives():
    made = make(BOOK, ROBERTA, num_prompts=600, input_len=42, output_len=10, range_ratio=0.25)
    assert set(made.input_lens) == set(range(2 + 30, 2 + 51)) and set(made.output_lens) == set(range(7, 14))
    assert abs(np.corrcoef(made.input_lens, made.output_lens)[0, 1]) < 0.15
    for ratio in ({"input": 0, "output": 0.9}, '{"input": 0, "output": 0.9}'):
        made = make(output_len=2, num_prompts=100, range_ratio=ratio)
        assert set(made.input_lens) == {100} and set(made.output_lens) == {1, 2, 3, 4}


def test_mean_and_deviation():
    made = make(num_prompts=2000, input_len=200, input_std=30, output_len=3, output_std=10)
    assert abs(statistics.mean(made.input_lens) - 200) < 2 and abs(statistics.stdev(made.input_lens) - 30) < 1.5
    assert 0.65 < np.mean(np.abs(np.array(made.input_lens) - 200) <= 30) < 0.72
    assert min(made.output_lens) == 1 and made.output_lens.count(1) < 200  # drawn again, not piled up at the bound
    assert list(map(len, made.texts)) == made.input_lens


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("azure.CSV", "\ufeffTIMESTAMP,ContextTokens,GeneratedTokens\r\nx,50,7\r\n\r\nx,60,8\r\nx,70,9\r\n"),
        ("burst.csv", "Model;Request tokens;Response tokens\nm;50.0;7\nm; 60;8\nm;7.0E+01;9"),
        ("moon.jsonl", "".join(f'{{"input_length": {10 * n - 20}, "output_length": {n}}}\n' for n in (7, 8, 9))),
        ("list.json", json.dumps([{"input_len": 10 * n - 20, "output_len": n} for n in (7, 8, 9)], indent=1)),
    ],
)
def test_traces(tmp_path, name, content):
    (trace := tmp_path / name).write_bytes(content.encode())
    made = make(trace=trace, num_prompts=None, input_len=None)
    assert list(map(len, made.texts)) == [50, 60, 70] and made.output_lens == [7, 8, 9]
    assert make(trace=trace, num_prompts=2, input_len=None).input_lens == [50, 60]
    with pytest.raises(tl.TokenloomError, match="has 3 requests"):
        make(trace=trace, num_prompts=4, input_len=None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n", "found no columns of lengths.*input_len and output_len"),
        ("input_len,output_len\n", "has 0 requests"),
        ("input_len,output_len\n5,5\n5,-1\n", "line 3: output_len must be a whole number; got '-1'"),
        ("input_len;output_len\n1.000;5\n", "line 2: input_len must be a whole number"),
        ("input_len,output_len\n5,5\n5\n", "line 3"),
        ("input_len,output_len\n9000000,5\n", "line 2: input_len is 9,000,000; the limit"),
    ],
)
def test_bad_traces(tmp_path, content, message):
    (trace := tmp_path / "trace.csv").write_text(content)
    with pytest.raises(tl.TokenloomError, match=message):
        make(trace=trace, num_prompts=None, input_len=None)


def test_failed_requests_in_a_trace_are_counted(tmp_path):
    (trace := tmp_path / "trace.csv").write_text("input_len,output_len\n40,0\n50,5\n")
    with pytest.warns(tl.TokenloomWarning, match="left out: 1"):
        assert make(trace=trace, num_prompts=None, input_len=None).input_lens == [50]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": ROBERTA, "input_len": 2}, "the server adds 2 tokens. It must be at least 3"),
        ({"prefix_len": 100}, "the prefix has 100. It must be at least 101"),
        ({"name": GPT2, "chat": True}, "no chat template"),
        ({"name": BERT, "text": "\x01\x02" * 900}, "yields no tokens"),
        ({"text": CHINESE, "input_len": 50_000_000}, "the limit is 2,000,000"),
        ({"input_len": 10**6, "num_prompts": 10**4}, "tokens in all prompts"),
        ({"text": CHINESE * 99, "input_len": 2, "num_prompts": 200}, "no prompt of exactly 2 tokens"),
        ({"num_prompts": 0}, "`num_prompts` must be at least 1"),
        ({"output_len": 1.5}, "`output_len` must be a whole number"),
        ({"range_ratio": 1}, "from 0 to below 1"),
        ({"range_ratio": "wide"}, "write it like"),
        ({"input_std": float("nan")}, "`input_std` must be a number"),
        ({"range_ratio": 0.1, "input_std": 3}, "both spread"),
        ({"trace": "trace.csv"}, "`trace` gives every length"),
        ({"num_prefixes": 2}, "needs `prefix_len`"),
        ({"num_prefixes": 21, "prefix_len": 20}, "the limit is 20"),
        ({"format": "vlm"}, 'Did you mean "vllm"'),
    ],
)
def test_refusals(options, message):
    with pytest.raises(tl.TokenloomError, match=message):
        make(**options)


def test_the_seed_alone_decides(monkeypatch):
    random.seed(1), np.random.seed(1)
    before = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    first = make(PROSE, num_prompts=300)
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2])
    random.seed(2), np.random.seed(2)
    monkeypatch.setattr(places, "_BATCH_TOKENS", 1000)
    assert make(PROSE, num_prompts=300) == first != make(PROSE, num_prompts=300, seed=1)


@pytest.mark.parametrize(
    ("options", "digest"),
    [
        ({"range_ratio": 0.5}, "d499a1b42691a41d"),
        (
            {"name": GPT2, "input_std": 9, "output_std": 9, "prefix_len": 20, "num_prefixes": 2, "seed": 7},
            "2d4d6c8c786dac78",
        ),
        ({"name": SMOLLM, "chat": True, "format": "sglang"}, "6d4be50cb849558a"),
    ],
)
def test_golden_files(tmp_path, options, digest):
    text = " ".join(f"word{n * n % 997}, 數據{n}。" for n in range(2000))
    make(text, out=tmp_path / "prompts.jsonl", **options)
    assert hashlib.sha256((tmp_path / "prompts.jsonl").read_bytes()).hexdigest()[:16] == digest

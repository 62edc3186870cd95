"""What a trace says beyond lengths, and what is said of servers."""

import itertools
import json
import os
import random
import shlex
import warnings
from types import SimpleNamespace

import pytest
from families import GPT2, PROSE, SMOLLM, reference_of, tokenizer_of
from helpers import prepared, some_texts, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

import tokenloom as tl
from tokenloom.prompting import formats
from tokenloom.prompting.shared_prefixes import levels_of, prefix_tree

BOOK = [" ".join(random.Random(0).choices(PROSE.split(), k=30_000)) + "\n"]
TEMPLATE = "{% for m in messages %}User: {{ m.content }}<|endoftext|>{% endfor %}"


def mooncake(path, requests):
    rows = [
        {"timestamp": 5000 + 250 * n, "input_length": length, "output_length": 3, "hash_ids": ids}
        for n, (length, ids) in enumerate(requests)
    ]
    return write_jsonl(path, rows)


def shared(one, other):
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071


@given(st.lists(st.tuples(st.lists(st.integers(0, 1), max_size=4).map(tuple), st.integers(0, 3)), max_size=8))
def test_the_tree_shares_what_the_hashes_say(requests):
    blocks, lengths = [ids for ids, _ in requests], [max(4 * len(ids) - short, 1) for ids, short in requests]
    root = prefix_tree(blocks, lengths, 4, SimpleNamespace(lead=0, overhead=0))
    texts, found = {root: []}, {}
    for parent, branch in itertools.chain(*levels_of(root)):
        texts[branch] = texts[parent] + [id(branch)] * (branch.end - parent.end)
        found |= dict.fromkeys(branch.requests, texts[branch])
    assert [len(found[n]) for n in range(len(lengths))] == lengths
    for a, b in itertools.combinations(found, 2):
        assert shared(found[a], found[b]) == min(4 * shared(blocks[a], blocks[b]), lengths[a], lengths[b])


@pytest.mark.parametrize(("name", "chat"), [(GPT2, False), (GPT2, True), ("llama3", False), ("llama2", False)])
def test_prompts_share_the_blocks_of_the_trace_at_exact_lengths(tmp_path, name, chat):
    requests = [(1300, [0, 1, 2]), (513, [0, 3]), (1100, [0, 1, 4]), (700, [5, 6]), (1300, [0, 1, 2]), (1024, [0, 1])]
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    trace, template = mooncake(tmp_path / "t.jsonl", requests), tmp_path / "t.jinja" if chat else None
    made = tl.prompts(BOOK, tokenizer=tokenizer_of(name), trace=trace, chat_template=template)
    texts = [f"User: {text}<|endoftext|>" if chat else text for text in made.texts]
    ids = [each.ids for each in reference_of(name, parse_special_tokens=True).encode_batch(texts)]
    assert list(map(len, ids)) == [length for length, _ in requests] and ids[0] == ids[4]
    for (a, one), (b, other) in itertools.combinations(zip(ids, requests, strict=True), 2):
        expected = min(512 * shared(one[1], other[1]), len(a) - chat, len(b) - chat)
        assert expected <= shared(a, b) < expected + 16 + made.overhead
    assert made.shared_prefix_rate == pytest.approx((512 + 1024 + 1300 + 1024) / sum(map(len, ids)), abs=0.01)
    assert made.texts[3] in BOOK[0]


def test_hash_ids_of_another_size(tmp_path):
    trace = mooncake(tmp_path / "t.jsonl", [(60, [0, 1, 2, 3]), (64, [0, 1, 4, 5])])
    with pytest.raises(tl.TokenloomError, match=r"share no prefixes.*`trace_block_size=16`"):
        tl.prompts(BOOK, tokenizer="bytes", trace=trace)
    assert shared(*tl.prompts(BOOK, tokenizer="bytes", trace=trace, allow="partial-trace").texts) < 16
    assert 32 <= shared(*tl.prompts(BOOK, tokenizer="bytes", trace=trace, trace_block_size=16).texts) < 40
    with pytest.raises(tl.TokenloomError, match="`trace_block_size=16`"):
        tl.prompts(BOOK, tokenizer="bytes", trace=trace, trace_block_size=8)
    with pytest.warns(tl.TokenloomWarning, match="`prefix_len` takes the place"):
        tl.prompts(BOOK, tokenizer="bytes", trace=trace, prefix_len=8)


def test_a_tree_of_prefixes_gives_the_same_prompts_in_every_release(tmp_path):
    trace = mooncake(tmp_path / "t.jsonl", [(12, [0, 1]), (14, [0, 2]), (7, [3])])
    numbers = [" ".join(map(str, range(1000))) + "\n"]
    made = tl.prompts(numbers, tokenizer="bytes", trace=trace, trace_block_size=8)
    assert made.texts == ["32 33 34 533", "32 33 34 648 6", "508 509"]


@pytest.mark.parametrize(
    ("header", "times", "unit"),
    [
        ("timestamp,input_length,output_length", ("500", "2000"), None),
        ("Timestamp,Request tokens,Response tokens", ("5", "6.5"), None),
        ("TIMESTAMP,ContextTokens,GeneratedTokens", ("2023-11-16 18:15:59.6805900", "2023-11-16 18:16:01.18059"), None),
        ("timestamp,input_len,output_len", ("5", "6.5"), "s"),
    ],
)
def test_arrival_times(tmp_path, header, times, unit):
    (trace := tmp_path / "t.csv").write_text(f"{header}\n{times[0]},20,3\n,,\n{times[1]},30,3\n")

    def written(format, unit):
        out = tmp_path / "p.jsonl"
        made = tl.prompts(BOOK, out, tokenizer="bytes", trace=trace, format=format, trace_time_unit=unit)
        return list(map(json.loads, out.read_text().splitlines())), made.command

    records, command = written("aiperf", unit)
    assert [each["timestamp"] for each in records] == [0, 1500] and "--fixed-schedule" in command
    records, command = written("guidellm", unit)
    assert [each["relative_timestamp"] for each in records] == [0, 1.5] and "kind=replay" in command
    if unit:
        with pytest.raises(tl.TokenloomError, match=r'`trace_time_unit="s"`.*`allow="partial-trace"`'):
            written("aiperf", None)


def test_a_total_is_no_request(tmp_path):
    rows = "Requests of May\n\nid,input_len,output_len\n1,20,1\n2,30,2\n3,40,4\n"
    (trace := tmp_path / "t.csv").write_text(rows + "Total,90,7\n")
    with pytest.warns(tl.TokenloomWarning, match="line 7: rows that are labelled as totals"):
        assert tl.prompts(BOOK, tokenizer="bytes", trace=trace).input_lens == [20, 30, 40]
    trace.write_text(rows + ",90,7\n")
    with pytest.raises(tl.TokenloomError, match="sum of all others"):
        tl.prompts(BOOK, tokenizer="bytes", trace=trace)
    assert tl.prompts(BOOK, tokenizer="bytes", trace=trace, allow="total-rows").input_lens == [20, 30, 40, 90]


def test_a_trace_without_output_lengths(tmp_path):
    (trace := tmp_path / "t.csv").write_text("timestamp,input_length\n0,20\n150,32\n")
    made = tl.prompts(BOOK, tokenizer="bytes", trace=trace, output_len=16)
    assert (made.input_lens, made.output_lens, made.arrivals) == ([20, 32], [16, 16], [0, 150])
    with pytest.raises(tl.TokenloomError, match=r"line 2 has no output length\. Pass one, such as `output_len=128`"):
        tl.prompts(BOOK, tokenizer="bytes", trace=trace)
    with pytest.raises(tl.TokenloomError, match="Leave out `output_len`"):
        tl.prompts(BOOK, tokenizer="bytes", trace=mooncake(tmp_path / "t.jsonl", [(20, [0])]), output_len=16)


@pytest.mark.parametrize("format", ["vllm", "aiperf", "guidellm", "sglang"])
def test_the_servers_address(tmp_path, cli, format):
    (text := tmp_path / "a.txt").write_text(BOOK[0])
    command = ["prompts", text, "--tokenizer", "bytes", "--num-prompts", 2, "--out", tmp_path / "p.jsonl"]
    printed = json.loads(cli(*command, "--format", format, "--url", "http://127.0.0.1:9/v1/", "--json").out)["command"]
    words = shlex.split(printed.replace(",", " ").replace("target=", ""))
    assert "http://127.0.0.1:9" in words and "localhost" not in printed
    assert "--url: write it like" in cli(*command, "--url", "127.0.0.1").err
    assert "needs a --seed other than 0" in " ".join(cli(*command).out.split())


@pytest.mark.parametrize("limit", ["_BATCH_REQUESTS", "_BATCH_BYTES"])
def test_openais_limits(tmp_path, monkeypatch, limit):
    def write(count):
        tl.prompts(BOOK, tmp_path / "b.jsonl", tokenizer="bytes", num_prompts=count, input_len=20, format="openai")

    monkeypatch.setattr(formats, limit, 2 if limit == "_BATCH_REQUESTS" else 400)
    with warnings.catch_warnings(action="error"):
        write(2)
    with pytest.warns(tl.TokenloomWarning, match="has 3 requests .* Batch API takes at most"):
        write(3)


@pytest.mark.parametrize(
    ("tokens", "named"), [(["<|start|>", "<|message|>", "<|channel|>"], "gpt-oss"), (["[INST]", "[/INST]"], "Tekken")]
)
def test_templates_that_vllm_bypasses(tmp_path, tokens, named):
    tokenizer = Tokenizer.from_str(tokenizer_of("llama3").definition)
    tokenizer.add_special_tokens(tokens)
    (template := tmp_path / "t.jinja").write_text(TEMPLATE)
    with pytest.warns(tl.TokenloomWarning, match=f"vLLM renders chats for .*{named}"):
        tl.prompts(BOOK, tokenizer=tokenizer, num_prompts=1, input_len=60, chat_template=template)
    with pytest.raises(tl.TokenloomError, match='`allow="inexact-lengths"`'):
        tl.prompts(BOOK, tmp_path / "p.jsonl", tokenizer=tokenizer, num_prompts=1, input_len=60, chat_template=template)


def test_prompts_for_sglang_are_counted_by_the_pre_tokenizer_that_it_restores():
    text, tokenizer = [BOOK[0][:9000].replace(" ", "    1 ") + "\n"], tokenizer_of(SMOLLM)
    made = tl.prompts(text, tokenizer=tokenizer, num_prompts=3, input_len=50, format="sglang")
    assert [len(each) for each in Tokenizer.from_str(tokenizer.definition).encode_batch(made.texts)] == [50] * 3


def test_a_selection_gives_the_prompts_of_a_copy_of_its_documents(tmp_path):
    texts, chosen = [text + " end" for text in some_texts(300)], [*range(299, 0, -3), 5, 6, 7, 5]
    selection = tl.load(prepared(tmp_path / "all", texts, shard_size=2000)).select(chosen)
    copy = prepared(tmp_path / "copy", [texts[n] for n in chosen])
    made = [tl.prompts(each, tokenizer="bytes", num_prompts=20, input_len=200).texts for each in (selection, copy)]
    assert made[0] == made[1]
    tl.select(tmp_path / "all", tmp_path / "stored", where="document % 3 = 0")
    copy = prepared(tmp_path / "thirds", texts[::3])
    stored, copied = (
        tl.prompts(each, tokenizer="bytes", num_prompts=9, input_len=99) for each in (tmp_path / "stored", copy)
    )
    assert stored.texts == copied.texts


def test_times_that_cannot_be_told_are_not_dropped_in_silence(tmp_path):
    (tmp_path / "trace.csv").write_text("timestamp,input_len,output_len\n1,5,5\n3,6,5\n")
    asked = {"inputs": [" ".join(some_texts(20))], "tokenizer": "bytes", "trace": tmp_path / "trace.csv"}
    with pytest.warns(tl.TokenloomWarning, match='`trace_time_unit="s"`'):
        assert tl.prompts(**asked).arrivals is None
    assert tl.prompts(**asked, trace_time_unit="s").arrivals == [0, 2000]
    with pytest.raises(tl.TokenloomError, match=r"end its name with \.csv"):
        tl.prompts(**asked | {"trace": (tmp_path / "trace.csv").rename(tmp_path / "trace.txt")})

"""A document per turn, prompts alone, and each vendor's spelling of a conversation, against transformers."""

import json
import shutil

import fsspec
import pyarrow as pa
import pyarrow.parquet
import pytest
from families import DATA
from helpers import documents_of, prepared, write_jsonl
from test_shapes import CHAT, PAIR, PLAIN, A, Q, marked, said
from test_trl_templates import PARAMETERS, TOOLS, oracle_for

import tokenloom as tl
from tokenloom.datasets.dataset import node_of
from tokenloom.preparation.planning import Preparation

RULES = "message_rules"
REASONERS = ["qwen3", "gptoss", "qwen3_training"]
CITY = {"city": "Oslo"}
WITH_TOOLS = {"messages_field": "messages", "tools_field": "tools", "workers": 1}


def thinking(reasoning, content, **others):
    return said("assistant", content, reasoning_content=reasoning, thinking=reasoning, **others)


CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": CITY}}
MESSAGES = [
    said("user", "Is it warm?"),
    thinking("Look it up.", "", tool_calls=[CALL]),
    said("tool", "12 degrees", tool_call_id="c1"),
    thinking("That is mild.", "Fairly."),
    said("user", "And tomorrow?"),
    thinking("No forecast.", "I cannot say."),
]
RECORD = {"messages": MESSAGES, "tools": TOOLS}


def texts_in(dataset, oracle):
    return [oracle.decode(ids) for ids in documents_of(dataset)]


@pytest.mark.filterwarnings("ignore:The chat template writes today")
@pytest.mark.parametrize("name", REASONERS)
def test_each_turn_follows_the_prompt_that_the_model_is_given(tmp_path, name):
    oracle = oracle_for(name)
    dataset = tl.load(prepared(tmp_path / "a", [RECORD], tokenizer=oracle, train_on="each", **WITH_TOOLS))
    assert dataset.num_documents == 3
    for number, place in enumerate((1, 3, 5)):
        asked = oracle.apply_chat_template(MESSAGES[:place], TOOLS, add_generation_prompt=True, tokenize=False)
        whole = oracle.apply_chat_template(MESSAGES[: place + 1], TOOLS, tokenize=False)
        header = asked[asked.rindex("<|") :]
        answer = whole[whole.rindex(header, 0, whole.index(MESSAGES[place]["thinking"])) + len(header) :]
        ids, mask = dataset.document(number), dataset.loss_mask(number)
        assert ids.tolist() == oracle.encode(asked + answer, add_special_tokens=False)
        assert oracle.decode(ids[mask]).rstrip() == answer.rstrip()
        # Only gpt-oss's template rewrites what came before, and only for the answer after a call.
        assert (asked + answer == whole) == ((name, place) != ("gptoss", 3))


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_reasoning_in_several_turns_needs_each(tmp_path, name):
    with pytest.raises(tl.TokenloomError, match=r'reasoning of a trained turn.* `train_on="each"`'):
        prepared(tmp_path / "a", [RECORD], tokenizer=oracle_for(name), **WITH_TOOLS)


@pytest.mark.filterwarnings("ignore:The chat template writes today")
def test_a_quote_stays_text_in_a_rewritten_prompt(tmp_path):
    oracle, options = oracle_for("gptoss"), {"train_on": "each", **WITH_TOOLS}
    quoting = RECORD | {"messages": [MESSAGES[0], thinking("Look it up.<|end|>", "", tool_calls=[CALL]), *MESSAGES[2:]]}
    dataset = tl.load(prepared(tmp_path / "a", [RECORD, quoting], tokenizer=oracle, **options))
    texts, end = texts_in(dataset, oracle), oracle.convert_tokens_to_ids("<|end|>")
    assert texts[3:] == [text.replace("Look it up.", "Look it up.<|end|>") for text in texts[:3]]
    counts = [ids.count(end) for ids in documents_of(dataset)]
    assert counts[3:] == counts[:3]


def test_qwens_own_spelling_of_a_tools_result_is_no_hazard(tmp_path):
    result = said("user", "<tool_response>\n12 degrees\n</tool_response>")
    records = [RECORD | {"messages": [*MESSAGES[:2], each, MESSAGES[3]]} for each in (MESSAGES[2], result)]
    one, other = documents_of(tl.load(prepared(tmp_path / "a", records, tokenizer=oracle_for("qwen3"), **WITH_TOOLS)))
    assert one == other


@pytest.mark.parametrize("workers", [1, 2])
def test_turns_keep_their_records_counts_columns_origins_and_split(tmp_path, workers):
    def conversation(number):
        answers = [said("assistant", f"{number}.{turn}", weight=int(turn != 1)) for turn in range(number % 5)]
        return {"id": number, "messages": [each for answer in answers for each in (Q, answer)]}

    records = [conversation(number) if number != 7 else {"messages": [Q]} for number in range(60)]
    options = {"splits": "train=2,test=1", "keep": "id", "shard_size": 3000, "on_error": "skip", "workers": workers}
    source = write_jsonl(tmp_path / "a.jsonl", records)
    summary = tl.prepare(source, tmp_path / "a", tokenizer="bytes", train_on="each", **CHAT, **options)
    right = [(n, turn) for n in range(60) if n != 7 for turn in range(n % 5) if turn != 1]
    assert (summary.documents, summary.empty, summary.bad) == (len(right), 12, 1)
    assert summary.records == summary.documents + summary.skipped == 60 + summary.further_turns
    found = {}
    for split in ("train", "test"):
        dataset = tl.load(tmp_path / "a", split=split)
        for row, text in zip(dataset.table().to_pylist(), marked(dataset), strict=True):
            number, turn = map(int, text.partition("«")[2].removesuffix(";»").split("."))
            assert (row["id"], row["source_row"]) == (number, number + 1)
            found[number, turn] = split
    assert sorted(found) == right
    assert all(split == found[number, 0] for (number, _), split in found.items())


def test_each_turn_of_a_completion(tmp_path):
    records = [{"prompt": [Q, A, Q], "completion": [A, said("tool", "T"), A]}]
    dataset = tl.load(prepared(tmp_path / "a", records, train_on="each", chat_template=PLAIN, **PAIR))
    start = "[user]Q;[assistant]A;[user]Q;[assistant]"
    assert marked(dataset) == [start + "«A;»", start + "A;[tool]T;[assistant]«A;»"]


def in_parts(reasoning, call, result):
    """MESSAGES, with the parts that these give."""

    def answer(place, last=None):
        message = MESSAGES[place]
        return said("assistant", [reasoning(message["thinking"]), last or {"type": "text", "text": message["content"]}])

    return [MESSAGES[0], answer(1, call), result, answer(3), MESSAGES[4], answer(5)]


def response(place):
    text = [{"type": "output_text", "text": MESSAGES[place]["content"], "annotations": []}]
    return {"type": "message", "id": "m", "status": "completed", **said("assistant", text)}


def summary(text):
    return {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": text}]}


FUNCTION = {"name": "weather", "description": "Looks it up."}
SPELLINGS = [
    {
        "messages": in_parts(
            lambda text: {"type": "thinking", "thinking": text, "signature": "x"},
            {"type": "tool_use", "id": "c1", "name": "weather", "input": CITY},
            said(
                "user",
                [{"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "12 degrees"}]}],
            ),
        ),
        "tools": [FUNCTION | {"input_schema": PARAMETERS}],
    },
    {
        "messages": in_parts(
            lambda text: {"type": "reasoning", "text": text},
            {"type": "tool_call", "id": "c1", "name": "weather", "arguments": CITY},
            MESSAGES[2],
        ),
        "tools": TOOLS,
    },
    {
        "messages": in_parts(
            lambda text: {"type": "reasoning", "value": text},
            {"type": "tool_call", "value": json.dumps(CALL["function"])},
            MESSAGES[2],
        ),
        "tools": TOOLS,
    },
    {
        "messages": [
            said("user", [{"type": "input_text", "text": "Is it warm?"}]),
            summary("Look it up."),
            {"type": "function_call", "id": "f", "call_id": "c1", "name": "weather", "arguments": json.dumps(CITY)},
            {"type": "function_call_output", "call_id": "c1", "output": "12 degrees"},
            summary("In short.") | {"content": [{"type": "reasoning_text", "text": "That is mild."}]},
            response(3),
            MESSAGES[4],
            summary("No forecast."),
            response(5),
        ],
        "tools": [{"type": "function", **FUNCTION, "parameters": PARAMETERS}],
    },
]


@pytest.mark.filterwarnings("ignore:The chat template writes today")
@pytest.mark.parametrize("name", REASONERS)
def test_every_spelling_gives_the_tokens_of_chat_completions(tmp_path, name):
    options = {"tokenizer": oracle_for(name), "train_on": "each", **WITH_TOOLS}
    (tmp_path / "in").mkdir()
    write_jsonl(tmp_path / "in/a.jsonl", [RECORD, *SPELLINGS])
    # A table fills in each part with the keys of all the others.
    pa.parquet.write_table(
        pa.Table.from_pylist(
            [{"messages": [SPELLINGS[3]["messages"][n] for n in (0, 1, 2)], "tools": json.dumps(TOOLS)}]
        ),
        tmp_path / "in/b.parquet",
    )
    tl.prepare(tmp_path / "in", tmp_path / "out", **options)
    dataset = tl.load(tmp_path / "out")
    found = [(ids, dataset.loss_mask(n).tolist()) for n, ids in enumerate(documents_of(dataset))]
    assert found == found[:3] * (1 + len(SPELLINGS)) + found[:1]


def test_parallel_calls_and_what_the_user_adds_to_their_results(tmp_path):
    uses = [{"type": "tool_use", "id": name, "name": name, "input": {}} for name in "fg"]
    results = [{"type": "tool_result", "tool_use_id": name, "content": name.upper()} for name in "fg"]
    blocks = [Q, said("assistant", [{"text": "A"}, *uses]), said("user", [*results, {"type": "text", "text": "Q"}]), A]
    calls = [{"type": "function_call", "call_id": name, "name": name, "arguments": "{}"} for name in "fg"]
    outputs = [{"type": "function_call_output", "call_id": name, "output": name.upper()} for name in "fg"]
    records = [
        {"messages": blocks, "s": [{"type": "text", "text": "S"}]},
        {"messages": [Q, A, *calls, *outputs, Q, A], "s": "S"},
    ]
    right = "[system]S;[user]Q;[assistant]«ACALL f {}CALL g {};»[tool]F;[tool]G;[user]Q;[assistant]«A;»"
    assert marked(tl.load(prepared(tmp_path / "a", records, system_field="s", **CHAT))) == [right] * 2


@pytest.mark.filterwarnings("ignore:The chat template writes today")
@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_prompts_end_with_the_generation_header(tmp_path, name):
    oracle, records = oracle_for(name), [RECORD | {"messages": MESSAGES[:end]} for end in (1, 2, 3, 6)]
    dataset = tl.load(prepared(tmp_path / "a", records, tokenizer=oracle, prompts_only=True, **WITH_TOOLS))
    asked = [oracle.apply_chat_template(MESSAGES[:end], TOOLS, add_generation_prompt=True) for end in (1, 1, 3, 5)]
    assert documents_of(dataset) == [each["input_ids"] for each in asked]
    assert not any(dataset.loss_mask(number).any() for number in range(4))
    none, call, _, text = dataset.table()["answer"].to_pylist()
    assert (none, json.loads(call)[0]["tool_calls"], text) == (None, [CALL], "I cannot say.")


def test_prompts_with_their_answers_stay_prompts_when_selected_and_converted(tmp_path):
    records = [{"q": f"{n}+{n}", "a": 2 * n, "label": False} for n in range(20)] + [{"q": "", "a": 0}]
    options = {"prompt_field": "q", "completion_field": "a", "prompts_only": True, "shard_size": 300}
    assert documents_of(tl.load(prepared(tmp_path / "plain", records, **options)))[3] == [*b"3+3"]
    asked = prepared(tmp_path / "chat", records, chat=True, chat_template=PLAIN, keep="label", **options)
    tl.convert(tl.select(asked, where="answer = '24'"), tmp_path / "copy", format="fast-llm")
    copy = tl.load(tmp_path / "copy")
    assert marked(copy) == ["[user]12+12;[assistant]"] and copy.table()["answer"].to_pylist() == ["24"]
    assert all(shard.holds_prompts for shard in node_of(copy).shards)
    own = prepared(tmp_path / "own", records, keep="answer=a", **options)
    assert tl.load(own).table()["answer"].to_pylist() == list(range(0, 40, 2))


def test_stored_prompts_open():
    dataset = tl.load(DATA / "formats/v3-prompts")
    assert marked(dataset) == ["1+1=", "2+2="] and dataset.table()["answer"].to_pylist() == ["2", "4"]
    assert node_of(dataset).shards[0].holds_prompts and tl.verify(DATA / "formats/v3-prompts")["shards_with_checksums"]


def test_discover_blends_one_kind(tmp_path):
    record = {"messages": [Q, A], "prompt": "Q", "a": "A", "b": "B"}
    prepared(tmp_path / "chats", [record], **CHAT)
    prepared(tmp_path / "prompts", [record], prompts_only=True, **CHAT)
    prepared(tmp_path / "votes", [record], prompt_field="prompt", chosen_field="a", rejected_field="b")
    with pytest.raises(tl.TokenloomError, match=r"`ignore`.*\n.*: chats\n.*prompts: prompts\n.*pairs: votes"):
        tl.discover(tmp_path)
    assert tl.discover(tmp_path, ignore=["prompts", "votes"])["num_shards"] == 1


@pytest.mark.filterwarnings("error")
def test_load_chunks_takes_the_advice_that_it_gives(tmp_path):
    records = [{"messages": [Q, A]}] * 3
    for source in (write_jsonl(tmp_path / "a.jsonl", records), records):
        with pytest.raises(tl.TokenloomError, match='Pass `messages_field="messages"`'):
            tl.load_chunks(source, tokenizer="bytes", n_ctx=21)
        with pytest.raises(tl.TokenloomError, match=r"prompts would be targets.*ignored-masks"):
            tl.load_chunks(source, tokenizer="bytes", n_ctx=21, **CHAT)
        chunks = tl.load_chunks(source, tokenizer="bytes", n_ctx=21, allow="ignored-masks", **CHAT)
        assert chunks.decode(1) == "[user]Q;[assistant]A;"
    with pytest.raises(tl.TokenloomError, match="ignored-masks"):
        tl.load_chunks(chunks.dataset, n_ctx=21)
    assert len(tl.load_chunks(chunks.dataset, n_ctx=21, allow="ignored-masks")) == 2
    with pytest.raises(tl.TokenloomError, match="holds prompts, which chunks would cut"):
        tl.load_chunks(records, tokenizer="bytes", n_ctx=4, prompts_only=True, **CHAT)


def prepare_chats(out, **options):
    """The stored folder has the first shard of this call. Line 1 has a system field, and line 6 a loss key."""
    records = [{"messages": [Q, said("assistant", f"{n}" * 40)]} for n in range(5)]
    records[0]["system"] = "S"
    records.append({"messages": [Q, A | {"loss": False}, Q, A]})
    with fsspec.open("memory://sample/chats.jsonl", "w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    return tl.prepare(
        "memory://sample/chats.jsonl", out, tokenizer="bytes", shard_size=300, workers=1, **CHAT, **options
    )


@pytest.mark.parametrize("last", [[Q, A], [Q, A | {"loss": False}, Q, A], [Q, A | {"loss": False}]])
def test_a_folder_that_the_first_rules_finished_passes_only_if_the_rules_agree(tmp_path, monkeypatch, last):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": [Q, A]}] * 20 + [{"messages": last}])
    options = {"tokenizer": "bytes", "shard_size": 500, "workers": 1, "on_error": "skip", **CHAT}
    with monkeypatch.context() as patch:
        as_now = Preparation.recorded.fget
        patch.setattr(
            Preparation,
            "recorded",
            property(lambda preparation: {k: v for k, v in as_now(preparation).items() if k != RULES}),
        )
        tl.prepare(path, tmp_path / "out", **options)
    if last == [Q, A]:
        assert tl.prepare(path, tmp_path / "out", **options).documents == 21
    else:
        with pytest.raises(tl.TokenloomError, match=r"line 21: an earlier release .*overwrite"):
            tl.prepare(path, tmp_path / "out", **options)


def test_a_folder_that_the_first_rules_began_goes_on_until_the_rules_differ(tmp_path):
    out = shutil.copytree(DATA / "formats/v2/half-finished-chats", tmp_path / "out")
    committed = {path.name: path.stat().st_ino for path in out.glob("*.bin")}
    with pytest.raises(tl.TokenloomError, match='`allow="unused-fields"`'):
        prepare_chats(out)
    with pytest.raises(tl.TokenloomError, match=r'line 6: an earlier release began .* `allow="mixed-releases"`'):
        prepare_chats(out, allow="unused-fields")
    assert prepare_chats(out, allow="unused-fields,mixed-releases").documents == 6
    with pytest.raises(tl.TokenloomError, match="line 6: an earlier release began"):  # though it is finished
        prepare_chats(out, allow="unused-fields")
    assert committed and {name: (out / name).stat().st_ino for name in committed} == committed
    prepare_chats(out, allow="unused-fields", overwrite=True)
    assert marked(tl.load(out))[5] == "[user]Q;[assistant]A;[user]Q;[assistant]«A;»"

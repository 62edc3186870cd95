"""Every chat template that the trl package ships, against transformers."""

import functools
import importlib.util
import json
import re
import warnings
from pathlib import Path

import jinja2
import pytest
import transformers
from families import reference_of
from tokenizers import Tokenizer

import tokenloom as tl

pytestmark = pytest.mark.slow

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
MARKER = re.compile(r"<[|｜][^<>\s'\"{}]+>|<\w+[|｜]>|<(?:start|end)_of_\w+>|\[/?INST\]|</?assistant>")
# These read only lists of parts, so they write none of the text of these messages.
FOR_IMAGES = re.compile("idefics|llava|smolvlm(?!_v2)")
DROPS = ["dropped-messages", "dropped-tools", "dropped-reasoning"]

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks it up.", "parameters": PARAMETERS}}]


def said(role, content, **others):
    return {"role": role, "content": content, **others}


def with_call(arguments):
    call = {"type": "function", "id": "abcdefghi", "function": {"name": "weather", "arguments": arguments}}
    result = said("tool", "Outcome", name="weather", tool_call_id="abcdefghi")
    turns = [said("user", "Question"), said("assistant", "", tool_calls=[call]), result, said("assistant", "Answer")]
    return {"messages": turns, "tools": TOOLS}


EXCHANGE = [said("user", "Question 几点 12"), said("assistant", "Answer 三点 🕒.")]
RECORDS = [
    {"messages": EXCHANGE},
    {
        "messages": [
            said("system", "Orders"),
            *EXCHANGE,
            said("user", " Question\n\n"),
            said("assistant", "Answer:\n  x"),
        ]
    },
    {"messages": [EXCHANGE[0], said("assistant", "Answer", reasoning="Hm.")] * 2},
    {"messages": [EXCHANGE[0], said("assistant", "<think>\nHm.\n</think>\n\nAnswer")] * 2},
    with_call({"city": "Oslo"}),
]


@functools.cache
def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text("utf-8")


def oracle_for(name):
    backend = Tokenizer.from_str(reference_of("llama3").to_str())
    backend.add_special_tokens(sorted(set(MARKER.findall(source_of(name)))))
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": source_of(name)}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **tokens)


def theirs(oracle, record, **options):
    """None if the template refuses the record."""
    try:
        return oracle.apply_chat_template(record["messages"], record.get("tools"), **options)
    except (jinja2.TemplateError, TypeError):
        return None


def ours(tmp_path, oracle, records):
    """Each record's ids and mask, or why it was refused."""
    with warnings.catch_warnings(action="ignore"):
        options = {"messages_field": "messages", "tools_field": "tools", "on_error": "skip", "allow": DROPS}
        tl.prepare(records, tmp_path, tokenizer=oracle, **options)
    dataset, skipped = tl.load(tmp_path), tmp_path / "skipped.jsonl"
    results = [(dataset.document(n).tolist(), dataset.loss_mask(n)) for n in range(dataset.num_documents)]
    for fault in map(json.loads, skipped.read_text().splitlines() if skipped.exists() else []):
        results.insert(fault["row"] - 1, fault["reason"])
    return results


@pytest.mark.parametrize("name", [name for name in NAMES if not FOR_IMAGES.match(name)])
def test_ids_and_masks(tmp_path, name):
    oracle, as_text = oracle_for(name), with_call('{"city": "Oslo"}')
    *results, from_text = ours(tmp_path, oracle, [*RECORDS, as_text])
    has_tags = re.search(r"\{%-?\s*generation", source_of(name)) is not None
    for record, result in zip(RECORDS, results, strict=True):
        options = {"return_assistant_tokens_mask": has_tags}
        right = theirs(oracle, record, **options) or ("tools" in record and theirs(oracle, as_text, **options))
        if not right:
            assert "the chat template refuses" in result
        elif isinstance(result, str) and "tools" in record:  # the known limit: no header follows a tool's output
            assert re.search("gemma|mistral_7b_v0_3", name) and "mask cannot be established" in result
        elif isinstance(result, str):  # its prompt rules out reasoning unless that is switched on, as the error says
            assert name == "minicpmv4_7" and "enable_thinking" in result
            switched_on = record | {"chat_template_kwargs": {"enable_thinking": True}}
            (ids, _), _ = ours(tmp_path / str(RECORDS.index(record)), oracle, [switched_on, RECORDS[-1]])
            assert ids == theirs(oracle, record, enable_thinking=True)["input_ids"]
        else:
            ids, mask = result
            assert ids == right["input_ids"]
            if has_tags:
                assert mask.tolist() == list(map(bool, right["assistant_masks"]))
            else:
                text, trained = (
                    oracle.decode(ids),
                    oracle.decode([i for i, flag in zip(ids, mask, strict=True) if flag]),
                )
                assert all(trained.count(word) == text.count(word) for word in ("Answer", "Hm.", "Oslo"))
                assert not any(word in trained for word in ("Question", "Orders", "Outcome"))
    if not isinstance(results[-1], str):
        assert from_text[0] == results[-1][0]


@pytest.mark.parametrize("name", [name for name in NAMES if not FOR_IMAGES.match(name)])
def test_a_completion_starts_where_trl_starts_it(tmp_path, name):
    oracle, options = oracle_for(name), {"prompt_field": "prompt", "completion_field": "completion"}
    with warnings.catch_warnings(action="ignore"):
        tl.prepare([{"prompt": EXCHANGE[:1], "completion": EXCHANGE[1:]}], tmp_path, tokenizer=oracle, **options)
    asked = oracle.apply_chat_template(EXCHANGE[:1], add_generation_prompt=True)["input_ids"]
    whole, dataset = oracle.apply_chat_template(EXCHANGE)["input_ids"], tl.load(tmp_path)
    start = next(n for n in range(len(asked), -1, -1) if asked[:n] == whole[:n])
    assert dataset.document(0).tolist() == whole
    assert dataset.loss_mask(0).tolist() == [place >= start for place in range(len(whole))]


@pytest.mark.parametrize("name", [name for name in NAMES if FOR_IMAGES.match(name)])
def test_a_template_that_writes_no_text_is_not_used_in_silence(tmp_path, name):
    with pytest.raises(tl.TokenloomError, match=r"cannot be|leaves out a message|refuses"):
        tl.prepare(RECORDS[:1], tmp_path, tokenizer=oracle_for(name), messages_field="messages")

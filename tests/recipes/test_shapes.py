"""Fine-tuning records as they come: each shape, the template's controls, and all that must not pass in silence."""

import datetime
import json
import pickle
import shlex
import warnings

import pytest
import transformers
from chat_templates import STYLES, with_tags, without_tags
from families import GPT2, SMOLLM, tokenizer_of
from helpers import EOS, documents_of, prepared, write_jsonl

import tokenloom as tl
from tokenloom.recipes import recipe_for
from tokenloom.settings import Settings

# With the `bytes` tokenizer, what this writes can be read off the ids.
PLAIN = (
    "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}{{ '(' + m.reasoning_content + ')' "
    "if m.reasoning_content }}{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}CALL {{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %};"
    "{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
)
CHAT = {"messages_field": "messages", "chat_template": PLAIN}
PAIR = {"prompt_field": "prompt", "completion_field": "completion"}


def said(role, content, **others):
    return {"role": role, "content": content, **others}


Q, A = said("user", "Q"), said("assistant", "A")


@pytest.fixture
def prepare(tmp_path):
    """Gives the dataset, and the text of all warnings."""

    def run(records, **options):
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        with warnings.catch_warnings(record=True, action="always") as caught:
            tl.prepare(write_jsonl(out.with_suffix(".jsonl"), records), out, **{"tokenizer": "bytes"} | options)
        return tl.load(out), "\n".join(str(each.message) for each in caught if each.category is tl.TokenloomWarning)

    return run


def marked(dataset):
    """Each document's text, with « and » round what is trained on."""
    texts = []
    for number, ids in enumerate(documents_of(dataset)):
        tokens = zip(ids, dataset.loss_mask(number), strict=True)
        texts.append("".join(("«{}»" if flag else "{}").format(dataset.decode([each])) for each, flag in tokens))
    return [text.replace("»«", "") for text in texts]


def test_alpaca(prepare):
    records = [{"instruction": "Add.", "input": given, "output": "3"} for given in ("1, 2", "", None)]
    options = {"prompt_field": "instruction,input", "completion_field": "output"}
    dataset, warned = prepare(records, chat=True, chat_template=PLAIN, **options)
    assert marked(dataset) == ["[user]Add.\n\n1, 2;[assistant]«3;»", *["[user]Add.;[assistant]«3;»"] * 2]
    assert not warned
    assert marked(prepare(records[:1], **options)[0]) == ["Add.\n\n1, 2«3<eos>»"]
    with pytest.raises(
        tl.TokenloomError, match=r'`prompt_field`: no record has the field "inptu".* `allow="idle-settings"`'
    ):
        prepare(records[1:], **options | {"prompt_field": "instruction,inptu"})


def test_a_prompt_of_messages_takes_no_loss(prepare):
    result = said("tool", "T")
    records = [{"prompt": [Q, A, Q], "completion": [A]}, {"prompt": [Q, A, Q], "completion": [A, result, A]}]
    start = "[user]Q;[assistant]A;[user]Q;[assistant]«A;»"
    assert marked(prepare(records, chat_template=PLAIN, **PAIR)[0]) == [start, start + "[tool]T;[assistant]«A;»"]
    as_text = [{key: json.dumps(value) for key, value in records[0].items()}]
    assert marked(prepare(as_text, chat=True, chat_template=PLAIN, **PAIR)[0]) == [start]
    with pytest.raises(tl.TokenloomError, match=r'as JSON text.* Pass `chat=True`.* `allow="messages-as-text"`'):
        prepare(as_text, **PAIR)


def test_a_prompt_that_is_written_otherwise_before_its_answer_takes_no_loss(prepare):
    template = PLAIN.replace("{{ m.content }}", "{{ 'NOW ' if loop.last and m.role == 'user' }}{{ m.content }}")
    dataset, _ = prepare([{"prompt": [Q], "completion": [A]}], chat_template=template, **PAIR)
    assert marked(dataset) == ["[user]Q;[assistant]«A;»"]


def test_system_prompts(prepare):
    own = said("system", "Own")
    records = [{"messages": [Q, A], "s": "Field"}, {"messages": [Q, A]}, {"messages": [own, Q, A], "s": "Field"}]
    dataset, _ = prepare(records, system_field="s", system="Flag", allow="unused-fields", **CHAT)
    assert marked(dataset) == [f"[system]{text};[user]Q;[assistant]«A;»" for text in ("Field", "Flag", "Own")]
    with pytest.raises(tl.TokenloomError, match="line 3: the system message differs"):
        prepare(records, system_field="s", **CHAT)
    with pytest.raises(tl.TokenloomError, match="`system_field`: no record has"):
        prepare(records, system_field="x", **CHAT)


@pytest.mark.parametrize("tags", [with_tags, without_tags])
@pytest.mark.parametrize("style", ["chatml", "no_end"])
def test_each_way_to_leave_a_turn_out(prepare, tags, style):
    ways = [{"weight": 0}, {"train": False}, {"training": False}, {"masked": True}, {"loss_weight": 0.0}]
    ways += [{"loss": False}, {"trainable": False}]
    kept = said("assistant", "Right", train=True, masked=False)
    records = [{"messages": [Q, said("assistant", "Wrong", **way), Q, kept]} for way in [{}, *ways]]
    options = CHAT | {"chat_template": tags(STYLES[style])}
    both, *others = marked(prepare(records, **options)[0])
    assert "«Wrong" in both and "«Right" in both
    assert others == marked(prepare(records[:1], train_on="last", **options)[0]) * len(ways)
    assert others[0].count("«") == 1 and "«Right" in others[0]


def test_reasoning_has_three_names(prepare):
    records = [{"messages": [Q, A | {key: "Hm"}]} for key in ("reasoning", "thinking", "reasoning_content")]
    for template in (PLAIN, PLAIN.replace("reasoning_content", "thinking")):
        dataset, warned = prepare(records, **CHAT | {"chat_template": template})
        assert marked(dataset) == ["[user]Q;[assistant]«(Hm)A;»"] * 3 and not warned


@pytest.mark.parametrize(
    "written", ["c.function.arguments | tojson", "'' + c.function.arguments", "c.function.arguments"]
)
def test_tool_calls_in_every_form(prepare, written):
    def turns(arguments):
        function = {"name": "tide", "arguments": arguments}
        return [
            [said("assistant", None, tool_calls=[{"type": "function", "function": function}]), said("tool", "low")],
            [said("assistant", None, function_call=function), said("function", "low")],
            [{"from": "function_call", "value": json.dumps(function)}, {"from": "observation", "value": "low"}],
        ]

    records = [
        {"messages": [Q, *each, A]} for given in ({"port": "Brèst"}, '{"port": "Brèst"}') for each in turns(given)
    ]
    dataset, warned = prepare(
        records, **CHAT | {"chat_template": PLAIN.replace("c.function.arguments | tojson", written)}
    )
    right = '[user]Q;[assistant]CALL tide {"port": "Brèst"};[tool]low;[assistant]A;'
    assert [dataset.decode(ids) for ids in documents_of(dataset)] == [right] * 6 and not warned


def test_bare_tools_are_wrapped_for_a_template_that_needs_it(prepare):
    template = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}" + PLAIN
    records = [{"messages": [Q, A], "tools": json.dumps([{"name": "tide"}])}]
    dataset, warned = prepare(records, tools_field="tools", **CHAT | {"chat_template": template})
    assert marked(dataset) == ["tide[user]Q;[assistant]«A;»"] and not warned


def test_parts_with_a_value(prepare):
    messages = [each | {"content": [{"type": "text", "value": each["content"]}]} for each in (Q, A)]
    assert marked(prepare([{"messages": messages}], **CHAT)[0]) == ["[user]Q;[assistant]«A;»"]


def test_template_arguments(prepare, cli, tmp_path):
    off = "{{ '<off>' if think is false }}"
    template = (
        PLAIN.replace("{% endif %}", off + "{% endif %}") + "{% if add_generation_prompt %}" + off + "{% endif %}"
    )
    records = [{"messages": [Q, A], "chat_template_kwargs": each} for each in (None, {"think": None}, {"think": True})]
    right = [*["[user]Q;[assistant]<off>«A;»"] * 2, "[user]Q;[assistant]«A;»"]
    for given in ({"think": False}, "think=false", ["think=False"]):
        dataset, warned = prepare(records, template_arg=given, **CHAT | {"chat_template": template})
        assert marked(dataset) == right and not warned
    source, flags = (
        write_jsonl(tmp_path / "a.jsonl", records),
        ["--template-arg", "think=false", "--template-arg", "x=1"],
    )
    flags += ["--tokenizer", "bytes", "--messages-field", "messages", "--chat-template", template]
    assert "never reads 'x'" in cli("prepare", source, "--out", tmp_path / "out", *flags).err
    assert not cli("prepare", source, "--out", tmp_path / "out", *flags, "--allow", "idle-settings").code
    assert marked(tl.load(tmp_path / "out")) == right


def test_the_date(prepare):
    options = CHAT | {"chat_template": "{{ strftime_now('%d %b %Y') }}" + PLAIN}
    for date in ("2024-02-29", datetime.date(2024, 2, 29)):
        dataset, warned = prepare([{"messages": [Q, A]}], template_date=date, **options)
        assert marked(dataset) == ["29 Feb 2024[user]Q;[assistant]«A;»"] and not warned
    assert "today's date into 1 conversations" in prepare([{"messages": [Q, A]}], **options)[1]


def test_each_setting_enters_the_plan_only_when_set():
    def recorded(**options):
        recipe = recipe_for(Settings("in", "out", tokenizer="bytes", **PAIR, **options))
        return pickle.loads(pickle.dumps(recipe)).recorded

    assert set(recorded()) == {"tokenizer", "bos", "eos", "eos_token", "parse_special_tokens", "message_rules"}
    changes = {"chat": True, "system": "S", "train_on": "last", "template_arg": "a=1", "template_date": "2024-01-01"}
    for name, value in (changes | {"chat_template": PLAIN}).items():
        assert recorded(**{name: value}).keys() - recorded().keys() == {name}


def test_ids_with_labels_or_a_mask(prepare):
    record = {"input_ids": [0, 11, 12, 13, 14, 0], "attention_mask": [0, 1, 1, 1, 1, 0]}
    labelled = record | {"labels": [-100, -100, -100, 13, 14, -100]}
    masked = record | {"completion_mask": [0, 0, 0, 1, 1, 0]}
    for given, flag, name, trained in [
        (labelled, "labels", "labels", [13, 14]),
        (masked, "mask", "completion_mask", [13, 14]),
        (record, "mask", "attention_mask", [11, 12, 13, 14]),
    ]:
        with pytest.raises(tl.TokenloomError, match=f'`{flag}_field="{name}"`'):
            prepare([given], ids_field="input_ids")
        dataset, warned = prepare([given], ids_field="input_ids", **{f"{flag}_field": name})
        assert documents_of(dataset) == [[11, 12, 13, 14]] and not warned
        assert dataset.document(0)[dataset.loss_mask(0)].tolist() == trained


def test_markers_are_not_doubled(prepare):
    options = {"tokenizer": tokenizer_of("llama3"), "parse_special_tokens": True}
    records = [{"prompt": "<s>Q", "completion": "A</s>"}, {"prompt": "Q", "completion": "A"}]
    dataset, _ = prepare([*records, {"prompt": "", "completion": ""}], **PAIR, **options)
    assert marked(dataset) == ["<s>Q«A</s>»"] * 2
    for side, text in (("bos", "<s>Q"), ("eos", "Q</s>")):
        with pytest.raises(tl.TokenloomError, match=f"line 2: the text brings its own {side.upper()}.* `{side}=False`"):
            prepare(["Q", text], **options)
        assert marked(prepare([text], **options, **{side: False})[0]) == ["«<s>Q</s>»"]
    assert marked(prepare(["Q</s>"], **options, allow="doubled-markers")[0]) == ["«<s>Q</s></s>»"]


THINKING = said("assistant", "<think>Hm</think>A")
CUTS_THINKING = PLAIN.replace("m.content", "m.content.split('</think>')[-1] if not loop.last else m.content")


CALL = said("assistant", "", tool_calls=[{"function": {"name": "tide", "arguments": {}}}])


def test_what_only_spells_out_a_default_is_no_hazard(tmp_path):
    messages = [said("system", "S"), Q, A]
    records = [
        {"messages": messages},
        {"messages": messages, "system": "S\n"},
        {"messages": [each | {"weight": 1} for each in messages]},
        {"messages": [each | {"ignore": False} for each in messages]},
    ]
    assert marked(tl.load(prepared(tmp_path / "a", records, **CHAT))) == ["[system]S;[user]Q;[assistant]«A;»"] * 4


PICTURE = {"type": "image_url", "image_url": {"url": "a.png"}}


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [Q, A], "image_url": "a.png"},
        {"messages": [said("user", [PICTURE, {"type": "text", "text": "Q"}]), A]},
    ],
)
def test_an_image_stops_the_run_unless_it_is_allowed(tmp_path, record):
    with pytest.raises(tl.TokenloomError, match=r"image_url.*allow.*images"):
        prepared(tmp_path / "a", [record], **CHAT)
    assert marked(tl.load(prepared(tmp_path / "b", [record], allow="images", **CHAT))) == ["[user]Q;[assistant]«A;»"]


def test_a_late_hazard_says_that_its_remedy_needs_overwrite(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": [Q, A]}] * 40 + [{"messages": [Q, A], "system": "S"}])
    options = {"tokenizer": "bytes", "workers": 1, **CHAT}
    for size, is_needed in ((500, True), ("1MB", False)):
        with pytest.raises(tl.TokenloomError, match=r"system.field") as raised:
            tl.prepare(path, tmp_path / str(size), shard_size=size, **options)
        assert ("overwrite=True" in str(raised.value)) == is_needed
        tl.prepare(path, tmp_path / str(size), shard_size=size, system_field="system", overwrite=is_needed, **options)


@pytest.mark.parametrize(("turns", "train_on"), [(1, "all"), (2, "each")])
def test_each_is_advised_only_where_it_can_help(tmp_path, turns, train_on):
    options = CHAT | {"chat_template": PLAIN.replace("m.reasoning_content", "m.other"), "train_on": train_on}
    with pytest.raises(tl.TokenloomError, match=r"reasoning of a trained turn\. Pass a "):
        prepared(tmp_path / "a", [{"messages": [Q, A | {"reasoning": "R"}] * turns}], **options)


@pytest.mark.parametrize(
    ("record", "options", "hazard", "cause", "remedy"),
    [
        ({"system": "S"}, {}, "unused-fields", 'Pass `system_field="system"`', {"system_field": "system"}),
        ({"system": "S", "tools": [{}]}, {}, "unused-fields", '`tools_field="tools"`.* Also, .*`system_field=', None),
        ({"label": False}, {}, "bad-answers", 'Pass `keep="label=label"`', {"keep": "label=label"}),
        ({"label": False}, {"keep": "good=label"}, "bad-answers", "label=label", None),
        ({"messages": [said("system", "S"), Q, A], "system": "T"}, {}, "unused-fields", "system", None),
        ({"messages": [Q, A | {"ignore": True}]}, {}, "loss-keys", "ignore True, which is not obeyed", None),
        ({"messages": [Q | {"weight": 1}, A]}, {}, "loss-keys", "weight 1, but only", None),
        ({"kto_tag": False}, {}, "bad-answers", 'Pass `keep="label=kto_tag"`', {"keep": "label=kto_tag"}),
        ({"messages": [Q | {"loss": True}, A]}, {}, "loss-keys", "message 1 has the loss True, but only", None),
        ({"messages": [Q, A | {"stepLossMask": 0}]}, {}, "loss-keys", "stepLossMask 0, which is not obeyed", None),
        (
            {"t": [{"name": "f"}]},
            {"tools_field": "t"},
            "dropped-tools",
            "leaves out the tools",
            {"chat_template": "{{ tools | tojson }}" + PLAIN},
        ),
        (
            {"messages": [said("system", "S"), Q, A]},
            {"chat_template": PLAIN.replace("in messages", "in messages if m.role != 'system'")},
            "dropped-messages",
            "leaves out a message",
            {"chat_template": PLAIN},
        ),
        (
            {"messages": [Q, CALL]},
            {"chat_template": PLAIN.replace("m.tool_calls", "m.other")},
            "dropped-messages",
            "leaves out a tool call",
            {"chat_template": PLAIN},
        ),
        (
            {"messages": [Q, A | {"reasoning": "A"}]},
            {"chat_template": PLAIN.replace("m.reasoning_content", "m.other")},
            "dropped-reasoning",
            "leaves out the reasoning",
            {"chat_template": PLAIN},
        ),
        (
            {"messages": [Q, THINKING, Q, THINKING]},
            {"chat_template": CUTS_THINKING},
            "dropped-reasoning",
            '<think> block.* `train_on="each"`',
            {"train_on": "each"},
        ),
    ],
)
def test_a_hazard_stops_wherever_it_is_and_its_remedy_works(prepare, record, options, hazard, cause, remedy):
    harmless = {"messages": [Q | {"loss": False}, A], "system": "", "tools": [], "images": []}
    harmless |= dict.fromkeys(record.keys() & {"label", "kto_tag"}, True)
    records, options = [*[harmless] * 40, harmless | record], CHAT | {"shard_size": 2000, "workers": 1} | options
    with pytest.raises(tl.TokenloomError, match=f'line 41: .*{cause}.* `allow="{hazard}"`,'):
        prepare(records, on_error="skip", **options)
    assert prepare(records, allow=hazard, **options)[0].num_documents == 41
    if remedy:
        assert not prepare(records, **options | remedy)[1]


@pytest.mark.parametrize("record", [{"images": ["a.png"]}, {"messages": [Q | {"images": ["a.png"]}, A]}])
def test_a_record_with_images_is_refused_skipped_or_taken_as_text(prepare, record):
    records = [{"messages": [Q, A]}, {"messages": [Q, A]} | record]
    with pytest.raises(tl.TokenloomError, match=r'line 2: .* "images".* `allow="images"`.* `on_error="skip"`'):
        prepare(records, **CHAT)
    assert prepare(records, on_error="skip", **CHAT)[0].num_documents == 1
    assert prepare(records, allow="images", **CHAT)[0].num_documents == 2


def test_plain_text_has_no_hazards_in_its_other_fields(prepare):
    record = {"text": "a", "system": "S", "input": "I", "labels": [-100], "label": False, "images": ["a.png"]}
    assert documents_of(prepare([record])[0]) == [[*b"a", EOS]]


def test_markers_that_are_not_tokens_are_warned_of(prepare):
    options = CHAT | {"chat_template": PLAIN.replace(";", "<|im_end|>")}
    assert "markers (<|im_end|>) are not tokens of" in prepare([{"messages": [Q, A]}], **options, tokenizer=GPT2)[1]
    assert not prepare([{"messages": [Q, A]}], **options, tokenizer=SMOLLM)[1]


def test_turns_with_and_without_reasoning_where_the_prompt_has_an_empty_block(prepare):
    template = (
        "{% for m in messages %}[{{ m.role }}]{{ '(' + (m.reasoning_content or '') + ')' if m.role == 'assistant' }}"
        "{{ m.content }};{% endfor %}{% if add_generation_prompt %}[assistant]{{ '()' if think is false }}{% endif %}"
    )
    records = [{"messages": [Q, A]}, {"messages": [Q, A | {"reasoning": "Hm"}]}]
    right = ["[user]Q;[assistant]()«A;»", "[user]Q;[assistant]«(Hm)A;»"]
    assert marked(prepare(records, template_arg="think=false", **CHAT | {"chat_template": template})[0]) == right
    off_by_default = CHAT | {"chat_template": template.replace("think is false", "not enable_thinking")}
    with pytest.raises(tl.TokenloomError, match=r'line 2: .*"chat_template_kwargs": {"enable_thinking": true}'):
        prepare(records, **off_by_default)
    records[1]["chat_template_kwargs"] = {"enable_thinking": True}
    assert marked(prepare(records, **off_by_default)[0]) == right


def test_a_users_turn_within_an_answer_takes_no_loss(prepare):
    records = [{"chosen": [Q, A], "rejected": [Q, A, said("user", "Thanks"), said("assistant", "B")]}]
    dataset, _ = prepare(records, chosen_field="chosen", rejected_field="rejected", chat_template=PLAIN)
    assert marked(dataset) == ["[user]Q;[assistant]«A;»" * 2 + "[user]Thanks;[assistant]«B;»"]
    targets = next(iter(tl.Loader(dataset.samples(128, packing="best_fit"), 1))).targets
    assert bytes(targets[targets >= 0].tolist()) == b"A;A;B;"


def test_following_autotokenizer(prepare):
    records = [{"messages": [Q, said("assistant", text)]} for text in ("Steps:\n\n1. Go", "No digits", "x  2")]
    auto = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    theirs = [auto.apply_chat_template(each["messages"])["input_ids"] for each in records]
    dataset, warned = prepare(records, messages_field="messages", tokenizer=SMOLLM)
    differing = sum(one != other for one, other in zip(documents_of(dataset), theirs, strict=True))
    assert differing and f"for {differing} of 3 texts" in warned and "`as_transformers=True`" in warned
    dataset, warned = prepare(records, messages_field="messages", tokenizer=SMOLLM, as_transformers=True)
    assert documents_of(dataset) == theirs and not warned


SHARE_GPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
SIDES = "--chosen-field chosen --rejected-field rejected"


@pytest.mark.parametrize(
    ("record", "flags"),
    [
        (
            {"instruction": "Q", "input": "", "output": "A"},
            "--prompt-field instruction,input --completion-field output --chat",
        ),
        ({"system": "S", "conversations": SHARE_GPT}, "--messages-field conversations --system-field system"),
        ({"prompt": "Q", "messages": [Q, A], "tools": None}, "--messages-field messages --tools-field tools"),
        ({"prompt": "Q", "completion": "A"}, "--prompt-field prompt --completion-field completion"),
        ({"prompt": [Q], "completion": [A]}, "--prompt-field prompt --completion-field completion"),
        ({"input_ids": [1, 2], "labels": [-100, 2]}, "--ids-field input_ids --labels-field labels"),
        ({"chosen": "Q A", "rejected": "Q B"}, SIDES),
        ({"prompt": "Q", "chosen": [Q, A], "rejected": [Q, THINKING], "messages": [Q, A]}, SIDES),
        (
            {"system": "S", "question": "Q", "chosen": "A", "rejected": "B"},
            f"--prompt-field question {SIDES} --chat --system-field system",
        ),
    ],
)
def test_the_error_prints_a_command_that_works(tmp_path, cli, monkeypatch, record, flags):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "a.jsonl", [record])
    (tmp_path / "tok").mkdir()
    (tmp_path / "tok/tokenizer.json").write_text(tokenizer_of("llama3").definition, "utf-8")
    (tmp_path / "tok/tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "chat_template": PLAIN}))
    failed = cli("prepare", "a.jsonl", "--out", "out", "--tokenizer", "tok")
    command = failed.err.strip().splitlines()[-1].strip()
    assert failed.code and command.endswith(f" {flags}") and "--text-field" not in failed.err
    assert not cli(*shlex.split(command)[1:]).code
    assert not tl.load("out").loss_mask(0)[0] and tl.load("out").loss_mask(0)[-1]


def test_a_text_entry_of_a_config_takes_the_same_settings(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"messages": [Q, A, Q, A]}])
    (tmp_path / "t.jinja").write_text("{{ word }}{{ strftime_now('%Y') }}" + PLAIN)
    (tmp_path / "c.yaml").write_text(
        "{type: text, source: a.jsonl, tokenizer: bytes, messages_field: messages, chat_template: t.jinja, system: S,"
        " train_on: last, template_arg: {word: Hi}, template_date: 2024-01-01}"
    )
    right = "Hi2024[system]S;[user]Q;[assistant]A;[user]Q;[assistant]«A;»"
    assert marked(tl.load(tmp_path / "c.yaml")) == [right]


IDS = {"ids_field": "ids", "labels_field": "labels"}
BAD_CALL = said("assistant", "", tool_calls=[{"function": {"name": "f", "arguments": "{"}}])


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"ids": [1, 2], "labels": [2, -100]}, IDS, "label 1 is 2, which is neither its id"),
        ({"ids": [1, 2], "labels": [1]}, IDS, "1 labels for 2 ids"),
        ({"ids": [1, 2], "labels": [-100, -100]}, IDS, "none of the ids takes loss"),
        ({"ids": [1, EOS], "m": [1, 2]}, {"ids_field": "ids", "mask_field": "m"}, "not a 0 or a 1"),
        ({"prompt": "Q", "completion": "A"}, PAIR | {"system": "S"}, "`system` has no effect. Pass `chat=True`"),
        ({"prompt": [Q], "completion": []}, PAIR | {"chat_template": PLAIN}, "no assistant turn"),
        ({"prompt": [], "completion": []}, PAIR | {"prompt_field": "prompt,"}, "an empty name"),
        ({"messages": [Q, A | {"train": "no"}]}, CHAT, "has the train 'no'. Use true or false"),
        ({"messages": [Q, A | {"loss_weight": 0.5}]}, CHAT, "loss_weight 0.5"),
        ({"messages": [Q, BAD_CALL]}, CHAT, "arguments are not JSON"),
        ({"messages": [Q, {"from": "function_call", "value": "f()"}]}, CHAT, "function call of message 2"),
        ({"messages": [Q, A], "chat_template_kwargs": [1]}, CHAT, "chat_template_kwargs is a list"),
        ({}, CHAT | {"template_arg": "think"}, "not NAME=VALUE"),
        ({}, CHAT | {"template_arg": ["a=1", "a=2"]}, "sets a twice"),
        ({}, CHAT | {"template_arg": "messages=[]"}, "cannot set messages"),
        ({}, CHAT | {"template_date": "today"}, "is not a date"),
        ({}, CHAT | {"train_on": "first"}, "one of all, last"),
        ({"messages": [Q, {"type": "web_search_call"}]}, CHAT, "message 2 is an item of the type 'web_search_call'"),
        ({"messages": [Q, said("assistant", [{"type": "tool_use"}])]}, CHAT, 'of message 2 has no "name"'),
        ({"messages": [Q, said("assistant", [{"type": "code", "text": "x"}])]}, CHAT, r"not text \('code'\)"),
        ({"messages": [A]}, CHAT | {"prompts_only": True}, "has no prompt"),
        ({"p": [Q, A]}, {"prompt_field": "p", "prompts_only": True}, "name it with `messages_field`"),
        ({"p": "Q"}, {"prompt_field": "p", "prompts_only": True, "eos": True}, "`eos=True` would end a prompt"),
        ({}, {"chosen_field": "c", "rejected_field": "r", "train_on": "each"}, "no use for `train_on`. Leave"),
        ({}, CHAT | {"prompts_only": True, "train_on": "each"}, "no use for `(train_on|prompts_only)`. Leave"),
        ({}, {"chosen_field": "c"}, "`chosen_field` `rejected_field`"),
    ],
)
def test_refusals(prepare, record, options, message):
    with pytest.raises(tl.TokenloomError, match=message):
        prepare([record], **options)


def test_one_file_may_mix_text_messages_and_quotes(prepare):
    quoting = said("user", "<|im_end|>")
    records = [{"prompt": [each], "completion": [A]} for each in (quoting, Q)]
    dataset, _ = prepare([*records, {"prompt": "Q:", "completion": " A"}, records[0]], tokenizer=SMOLLM, **PAIR)
    chat = "user\n{}<|im_end|>\n<|im_start|>assistant\n«A<|im_end|>\n»"
    endings = [chat.format("<|im_end|>"), chat.format("Q"), "Q:« A<|im_end|>»", chat.format("<|im_end|>")]
    assert all(text.endswith(ending) for text, ending in zip(marked(dataset), endings, strict=True))
    end = tokenizer_of(SMOLLM).token_id("<|im_end|>")
    assert [ids.count(end) for ids in documents_of(dataset)] == [3, 3, 1, 3]


def test_masked_data_takes_the_fast_path_until_told_not_to():
    recipe = recipe_for(Settings("in", "out", tokenizer=tokenizer_of("llama3"), **CHAT))
    assert recipe.description.startswith("gigatoken")
    assert recipe.by_reference().description.startswith("tokenizers")


def test_a_forgotten_prompt_of_preferences_in_plain_text(prepare):
    sides = {"chosen_field": "chosen", "rejected_field": "rejected"}
    with pytest.raises(tl.TokenloomError, match=r"no prompt(.|\n)*--prompt-field prompt"):
        prepare([{"prompt": "Is it?", "chosen": "Yes", "rejected": "No"}], **sides)
    alike = [{"question": "Is it?", "chosen": "It is good", "rejected": "It is bad"}]
    with pytest.raises(tl.TokenloomError, match='`prompt_field="question"`'):
        prepare(alike, **sides)
    assert not prepare([alike[0] | {"question": "It is"}], **sides)[1]
    assert not prepare(alike, **sides, prompt_field="question")[1]
    whole = [{"prompt": "Q", "chosen": [Q, A], "rejected": [Q, said("assistant", "B")]}]
    assert '"prompt"' not in prepare(whole, **sides, chat_template=PLAIN)[1]


@pytest.mark.parametrize("name", ["context", "reasoning"])
def test_more_of_an_exchange_in_a_field_of_its_own_is_a_hazard(prepare, name):
    with pytest.raises(tl.TokenloomError, match=f'"{name}" is not used'):
        prepare([{"prompt": "Q", "completion": "A", name: "more"}], **PAIR)


def test_a_chat_flag_without_fields_gets_the_whole_command(tmp_path, cli):
    file = write_jsonl(tmp_path / "a.jsonl", [{"conversations": [Q, A]}])
    (tmp_path / "plain.jinja").write_text(PLAIN)
    flags = "--tokenizer", "bytes", "--out", tmp_path / "out", "--chat-template", tmp_path / "plain.jinja"
    assert cli(*shlex.split(cli("prepare", file, *flags).err.splitlines()[-1])[1:]).code == 0
    assert documents_of(tl.load(tmp_path / "out")) == [list(b"[user]Q;[assistant]A;")]


def test_a_document_that_is_trained_on_whole_is_shown_so(prepare, tmp_path, cli):
    prepare([{"prompt": "", "completion": "all"}, {"prompt": "Q", "completion": "A"}], **PAIR)
    assert "⟦all" in cli("show", tmp_path / "0", "--document", 0).out

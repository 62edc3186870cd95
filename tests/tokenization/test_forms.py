"""A form that is certain must be just what the template writes. The oracle is the template, run on the real text."""

import importlib.util
import itertools
from pathlib import Path

import pytest

from tokenloom.errors import RecordError
from tokenloom.tokenization.base import longest_of
from tokenloom.tokenization.chat.forms import Form
from tokenloom.tokenization.chat.template import ChatTemplate
from tokenloom.tokenization.chat.turns import OTHERS, OWN, TurnFinder
from tokenloom.tokenization.tokenizer_files import load_tokenizer

ROLES = ("user", "assistant", "user", "assistant")
CONTENTS = ["plain", "", " ", "x", "12", "\nx y\n", "role", "é🕒 ", "/no_think", "<think>a</think>b"]
CONTENTS += ["<tool_response></tool_response>"]
# What a template may do with a content `c`, and whether a form can follow it.
FOLLOWED = [
    "c", "'<' + c + '>'", "c | trim", "c.strip('x')", "c.lstrip()", "c.rstrip('\\n')", "c | string", "c or 'none'",
    "c | default('none', true)", "c if c is string else 'parts'", "c if c is not mapping else ''",
    "c if 'x' not in c else 'x'", "c if c != 'x' else 'y'", "'y' if c == '12' else c", "c if c not in ['x'] else ''",
    "'' if c.startswith('<') else c", "'' if c.endswith(' ') else c", "namespace(a=c).a", "[c] | first",
]  # fmt: skip
NOT_FOLLOWED = [
    "c | lower", "c | replace('x', 'y')", "c.split('x')[0]", "c[:3]", "c ~ ''", "[c] | join", "c | tojson", "c | e",
    "'%s' % c", "'{}'.format(c)", "c * 1", "c | reverse", "(' ' + c) | trim", "c | safe", "c | indent",
    "messages[loop.index0 - 2].content",
    *(f"c if {test} else ''" for test in [
        "c | length < 3", "not c | int", "not c | float", "c not in 'xyz'", "c not in m", "m[c] is undefined",
        "messages[c] is undefined", "c > 'x'", "c is sequence", "c is iterable", "c is not lower", "loop.changed(c)",
        "loop.first or c != messages[0].content", "not c.startswith(('x', '1'))", "not c.startswith('x', 1)",
        "'x' not in c + ' '", "'x' not in m | string", "'x' not in kept(c)", "[c, 'x'] | unique | list | length > 1",
    ]),
]  # fmt: skip


def template_of(source):
    return ChatTemplate(load_tokenizer("bytes"), source)


def with_contents(contents, roles=ROLES):
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]


def certain_cases(template, roles=ROLES):
    """For how many conversations the form is certain. Each is compared with the template's own rendering."""
    try:
        form = Form(template, with_contents([OWN if role == "assistant" else OTHERS for role in roles], roles))
    except RecordError:  # it takes no such roles
        return 0
    count = 0
    for place, odd in itertools.product(range(len(roles)), CONTENTS):
        contents = [odd if number == place else f"said {number}" for number in range(len(roles))]
        if form.has_each_once and form.is_certain_for(contents):
            assert form.filled(contents) == template.render_with_regions(with_contents(contents, roles))
            count += 1
    return count


@pytest.mark.parametrize("expression", FOLLOWED + NOT_FOLLOWED)
def test_a_certain_form_is_what_the_template_writes(expression):
    source = "{% macro kept(x) %}{{ x }}{% endmacro %}" if "kept" in expression else ""
    source += "{% for m in messages %}{% set c = m.content %}{{ loop.index }}{{ " + expression + " }}.{% endfor %}"
    assert (certain_cases(template_of(source)) > 0) == (expression in FOLLOWED)


def test_a_region_that_holds_only_a_content_may_vanish():
    tagged = "{% for m in messages %}<{% generation %}{{ m.content }}{% endgeneration %}>{% endfor %}"
    for source in (tagged, "{% for m in messages %}{{ m.content }}{% endfor %}"):
        assert certain_cases(template_of(source)) == len(ROLES) * len(CONTENTS)


def test_messages_that_differ_in_more_than_content_have_their_own_forms():
    source = "{% for m in messages %}<s>{{ m.content }}{{ m.keys() | list }}{{ m.weight }}</s>{% endfor %}"
    template = template_of(source.replace("</s>", "</s>\n"))
    finder = TurnFinder(template, longest_of(["<s>", "</s>"]), template)
    answer = {"role": "assistant", "content": "a"}
    for each in (answer, dict(reversed(answer.items())), answer | {"weight": 1}, answer | {"weight": True}):
        messages = [{"role": "user", "content": "q"}, each]
        assert finder.find(messages).text == template.render(messages)


@pytest.mark.slow
def test_the_forms_of_all_templates_of_trl():
    followed = set()
    for path in Path(importlib.util.find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"):
        template = template_of(path.read_text("utf-8")).given({"bos_token": "<s>", "eos_token": "</s>"})
        for roles in (ROLES, ("system", *ROLES[:2]), (*ROLES[:2], "tool", "assistant")):
            followed |= {path.stem} if certain_cases(template, roles) else set()
    assert {"qwen3", "qwen2_5", "llama3", "gemma"} <= followed

"""Our sandbox takes short cuts. It must give and refuse just what Jinja's own does."""

import jinja2
import pytest
from jinja2.ext import ExprStmtExtension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenloom.tokenization.chat.template import Sandbox


def outcome(environment, source):
    try:
        return environment.from_string(source).render(m={"role": "user", "items": 1, "_own": 2, "list": [1]})
    except jinja2.TemplateError as error:
        return type(error)


@pytest.mark.parametrize(
    "expression",
    [
        "m.role", "m.missing", "m.missing.deeper", "m._own", "m.items() | list", "m.get('role')", "m.pop('role')",
        "m.update(a=1)", "m.list.append(2)", "m.__class__.__name__", "m.role.__class__.__name__", "loop.index",
        "m.role.split(sep='e')", "'{0.role}'.format(m)", "'{0.__class__.__name__}'.format(m)", "loop._iterator.a",
        "'{a.__class__.__name__}'.format_map({'a': m})", "namespace(a=1).a ~ namespace(b=1).a",
        "namespace(a=1)._Namespace__attrs.a",
    ],
)  # fmt: skip
def test_it_agrees_with_jinja(expression):
    source = "{% for again in range(2) %}{{ " + expression + " }}{% endfor %}"
    ours = Sandbox(ExprStmtExtension)
    assert [outcome(ours, source), outcome(ours, source)] == [outcome(ImmutableSandboxedEnvironment(), source)] * 2

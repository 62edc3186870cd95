"""Each edit of a program that can change its function's values changes the digest, and nothing else does."""

import os
import subprocess
import sys
import types

import pytest

from tokenloom.scoring.function_digest import function_digest

PROGRAM = """
import argparse, functools, re, threading
import numpy as np
import word_lists

LIMIT, WORDS, PATTERN, WEIGHTS = 10, {"a", "b", "c", "d"}, re.compile("x+"), np.arange(3)
arguments, LOCK, UNUSED = argparse.Namespace(model="small", part="0/2"), threading.Lock(), 1

@functools.cache
def helper(text, power=2):
    return helper(text[1:]) if text else LIMIT ** power

def scaled(factor):
    return lambda value: value * factor

class Base:
    offset = 5
    @property
    def shift(self):
        return self.offset + 6
    @staticmethod
    def clip(value):
        return min(value, 7)

class Model(Base):
    def __init__(self, bias):
        self.bias, self.scale = bias, scaled(3)
    def run(self, texts, extra):  # a comment
        from late_words import late
        with LOCK:
            return [(helper(t), t in WORDS, PATTERN, WEIGHTS, arguments.model, word_lists.bad(t), late) for t in texts]

function = functools.partial(Model(8).run, extra=9)
"""
MODULES = {"word_lists": "BAD = ['spam']\ndef bad(text): return text in BAD", "late_words": "late = 'eggs'"}


def digest_after(monkeypatch, old="", new=""):
    for name, source in {**MODULES, "program": PROGRAM}.items():
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
        exec(source.replace(old, new), vars(module))
    return function_digest(module.function)


@pytest.mark.parametrize(
    "edit",
    [
        *["= 10>= 11", '"d">"e"', "x+>x*", "arange(3)>arange(4)", "small>large", "power=2>power=3", "LIMIT **>LIMIT *"],
        *["scaled(3)>scaled(4)", "= 5>= 4", "+ 6>- 6", "min(>max(", "Model(8)>Model(0)", "extra=9>extra=0"],
        *["spam>ham", "in BAD>not in BAD", "eggs>beans"],
    ],
)
def test_what_can_change_a_value_counts(monkeypatch, edit):
    assert digest_after(monkeypatch, *edit.split(">")) != digest_after(monkeypatch)


@pytest.mark.parametrize("edit", ["a comment>another\n", "0/2>1/2", "Lock(), 1>Lock(), 2"])
def test_the_rest_does_not(monkeypatch, edit):
    assert digest_after(monkeypatch, *edit.split(">")) == digest_after(monkeypatch)


def test_another_process_gives_the_same(monkeypatch, tmp_path):
    for name, source in {**MODULES, "program": PROGRAM}.items():
        (tmp_path / f"{name}.py").write_text(source)
    code = "import program, tokenloom.scoring.function_digest as it; print(it.function_digest(program.function))"
    printed = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": "1"}
    )
    assert int(printed) == digest_after(monkeypatch)


@pytest.mark.slow
def test_a_model_counts_by_its_weights():
    torch = pytest.importorskip("torch")

    def digest(seed):
        torch.manual_seed(seed)
        model = torch.nn.Linear(2, 1).bfloat16()
        return function_digest(torch.no_grad()(lambda rows: model(rows)))

    assert digest(0) == digest(0) != digest(1)

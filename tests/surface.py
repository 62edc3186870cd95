"""The public surface as lines of text. `python tests/surface.py` prints them, for adding to tests/data/surface.txt."""

import importlib
import inspect

import tokenloom as tl
from tokenloom.cli import app

# Their constructors are ours to change: users get them from other calls.
MADE_BY_US = {"Batch", "Chunks", "Dataset", "Findings", "Piece", "Prompts", "Samples", "Summary"}
PROTOCOLS = {"__contains__", "__enter__", "__getitem__", "__getitems__", "__iter__", "__len__"}


def _parameters(name, function):
    yield f"{name}()"
    for place, each in enumerate(p for p in inspect.signature(function).parameters.values() if p.name != "self"):
        default = "" if each.default is each.empty else f" = {each.default!r}"
        position = f" at {place}" if each.kind is each.POSITIONAL_OR_KEYWORD else ""
        yield f"{name}({each.name}{default}){position}"


def _members(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("tokenloom")]
    if hasattr(kind, "model_fields"):
        for key, field in kind.model_fields.items():
            yield f"{name}({key})" if field.is_required() else f"{name}({key} = {field.default!r})"
    elif name not in MADE_BY_US and not issubclass(kind, Exception):
        yield from _parameters(name, kind.__init__)
    names = {key for base in ours for key in (*vars(base), *vars(base).get("__annotations__", ()))}
    for key in sorted(key for key in names if not key.startswith(("_", "model_")) or key in PROTOCOLS):
        is_method = inspect.isfunction(member := getattr(kind, key, None)) or inspect.ismethod(member)
        yield from _parameters(f"{name}.{key}", member) if is_method and key not in PROTOCOLS else [f"{name}.{key}"]


def public_modules():
    """By the prefix of their names. torchtitan's adapter imports only in the venv of `make check-trainers`."""
    names = ("torch", "transformers", "accelerate", "lightning", "megatron", "grain", "flair")
    modules = {name: importlib.import_module(f"tokenloom.integrations.{name}") for name in names}
    return {"": tl} | {f"integrations.{name}.": module for name, module in modules.items()}


def surface():
    for prefix, module in public_modules().items():
        for name in module.__all__:
            value = getattr(module, name)
            yield prefix + name
            if callable(value):
                yield from (_members if inspect.isclass(value) else _parameters)(prefix + name, value)
    for name, command in app.commands.items():
        for each in command.params:
            default = each.to_info_dict()["default"]
            flags = [flag for flag in each.opts + each.secondary_opts if flag.startswith("-")] or ["ARGUMENT"]
            yield from (f"tokenloom {name} {flag} = {default!r}" for flag in flags)
        yield f"tokenloom {name}"


if __name__ == "__main__":
    print(*surface(), sep="\n")

"""The reference pages, made from docstrings and from the commands' help. `make reference` writes them."""

import inspect
import itertools
import re
from pathlib import Path

from surface import MADE_BY_US, public_modules

import tokenloom as tl
from tokenloom.cli import app

DOCS = Path(__file__).parents[1] / "docs"
_NOTE = "<!-- Written by `make reference`. Edit the {}, not this page. -->"
_SECTION = re.compile(r"^(?:Args|Attributes):\n((?:    .*\n?)+)", re.MULTILINE)
_ENTRY = re.compile(r"^    (\*{0,2}\w+(?:, \w+)*): (.*(?:\n        .*)*)", re.MULTILINE)
# Text that sends the reader elsewhere, in place of saying what a thing is.
_POINTER = re.compile(
    r"\b(as (for|in|with|of) (`[\w.]+`|the run|those|above)(?!=)|as `[\w.]+` takes|(anything|what) (that )?`[\w.]+` "
    r"(takes|reads)|likewise|the same for|arguments of `)",
    re.IGNORECASE,
)


def _explains(meaning):
    return bool(meaning) and not _POINTER.search(meaning)


class Page:
    """Its text, and the names that lack an explanation."""

    def __init__(self, title, source, introduction):
        self.lines, self.unexplained = [f"# {title}", "", _NOTE.format(source), "", introduction, ""], []

    def add(self, *paragraphs):
        for paragraph in filter(None, paragraphs):
            self.lines += [paragraph, ""]

    def add_table(self, header, rows):
        if rows:
            lines = [header, ["---"] * len(header), *([_in_a_cell(cell) for cell in row] for row in rows)]
            self.add("\n".join(f"| {' | '.join(line)} |" for line in lines))

    @property
    def text(self):
        return "\n".join(self.lines)


def _in_a_cell(text):
    return _as_markdown(" ".join(text.split())).replace("|", r"\|")


def _as_markdown(text):
    """Outside backticks, what looks like a tag or like emphasis is plain text."""
    return re.sub(r"(`[^`]*`)|([<*])", lambda found: found[1] or "\\" + found[2], text)


def _parsed(*docstrings):
    """The prose, and what its Args and Attributes say of each name."""
    text = "\n\n".join(filter(None, docstrings))
    entries = (entry for section in _SECTION.findall(text) for entry in _ENTRY.findall(section))
    explained = {name.lstrip("*"): meaning for names, meaning in entries for name in names.split(", ")}
    return _as_markdown(re.sub(r"\n{3,}", "\n\n", _SECTION.sub("", text)).strip()), explained


def _arguments(function):
    return [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]


def _add_call(page, heading, name, arguments, prose, explained):
    needed = [each.name for each in arguments if each.default is each.empty and each.kind is not each.VAR_KEYWORD]
    rest = ["..."] if len(needed) < len(arguments) else []
    page.add(f"{heading} `{name}({', '.join(needed + rest)})`", prose)
    rows = [
        [f"`{each.name}`", "" if each.default is each.empty else f"`{each.default!r}`", explained.get(each.name, "")]
        for each in arguments
    ]
    page.add_table(["Argument", "Default", "Meaning"], rows)
    page.unexplained += [f"{name}({each.name})" for each in arguments if not _explains(explained.get(each.name))]
    page.unexplained += [] if prose else [name]


def _add_class(page, name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("tokenloom")]
    own_init = next((vars(base)["__init__"] for base in ours if "__init__" in vars(base)), None)
    prose, explained = _parsed(inspect.getdoc(kind), own_init and inspect.cleandoc(own_init.__doc__ or ""))
    if fields := getattr(kind, "model_fields", {}):
        kind.model_rebuild()  # it has no signature until it is built, which waits for its first use
    _, inherited = _parsed(*(inspect.cleandoc(base.__doc__ or "") for base in ours[1:]))
    explained = {key: field.description for key, field in fields.items()} | inherited | explained
    if kind.__name__ in MADE_BY_US or issubclass(kind, Exception):
        arguments = []
        page.add(f"### `{name}`", prose)
    else:
        arguments = _arguments(kind)
        _add_call(page, "###", name, arguments, prose, explained)
    # What it inherits from another public class stands there.
    unlisted = itertools.takewhile(lambda base: base is kind or base.__name__ not in tl.__all__, ours)
    keys = (key for base in unlisted for key in (*vars(base).get("__annotations__", ()), *vars(base)))
    members = {key: getattr(kind, key, None) for key in keys if not key.startswith(("_", "model_"))}
    methods = {key: each for key, each in members.items() if inspect.isfunction(each) or inspect.ismethod(each)}
    attributes = {
        key: explained.get(key) or (hasattr(each, "__get__") and inspect.getdoc(each)) or ""
        for key, each in members.items()
        if key not in methods and key not in [argument.name for argument in arguments]
    }
    page.add_table(["Attribute", "Meaning"], [[f"`{key}`", meaning] for key, meaning in attributes.items()])
    page.unexplained += [f"{name}.{key}" for key, meaning in attributes.items() if not _explains(meaning)]
    for key, method in methods.items():
        docstring = inspect.cleandoc(method.__doc__ or "")  # never a base's, which another library may reword
        _add_call(page, "####", f"{kind.__name__}.{key}", _arguments(method), *_parsed(docstring))


def python_page():
    introduction = "Every public function and class. `tl` is `tokenloom`. [Commands](commands.md) has the command line."
    page = Page("Python reference", "docstrings", introduction)
    for prefix, module in public_modules().items():
        page.add(f"## `{module.__name__}`")
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            value, shown = getattr(module, name), name if prefix else f"tl.{name}"
            if inspect.isclass(value):
                _add_class(page, shown, value)
            elif callable(value):
                _add_call(page, "###", shown, _arguments(value), *_parsed(inspect.getdoc(value)))
    return page


def commands_page():
    introduction = "Every command and flag, as `--help` lists them. Each command is also [a function](reference.md)."
    page = Page("Commands", "commands", introduction)
    for name, command in app.commands.items():
        page.add(f"## `tokenloom {name}`", _as_markdown(inspect.cleandoc(command.help)))
        sections = {}
        for each in command.params:
            flags = " / ".join(flag for flag in each.opts + each.secondary_opts if flag.startswith("-"))
            is_switch = getattr(each, "is_flag", False)
            spelled = flags if is_switch else f"{flags} {each.metavar or each.name.upper()}".strip()
            flag, value = command.flags[each.name], each.to_info_dict()["default"]
            default = "" if value is None or value is False else f"`{value}`"
            row = [f"`{spelled}`", "required" if each.required else default, command.help_of(flag)]
            is_own = flag.heading in ("Arguments", "Options")
            sections.setdefault("Argument or flag" if is_own else flag.heading, []).append(row)
            page.unexplained += [] if _explains(flag.about.help) else [f"tokenloom {name} {spelled}"]
        for heading, rows in sections.items():
            page.add_table([heading, "Default", "Meaning"], rows)
    return page


PAGES = {"reference.md": python_page, "commands.md": commands_page}

if __name__ == "__main__":
    for file, make in PAGES.items():
        (DOCS / file).write_text((made := make()).text, "utf-8")
        print(*(f"Not explained: {name}" for name in made.unexplained), sep="\n")

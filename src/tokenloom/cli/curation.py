"""The commands whose result is a selection."""

import re
import shlex
from collections.abc import Callable
from json import dumps
from typing import TYPE_CHECKING, Any, NamedTuple

import tokenloom as tl
from tokenloom import storage
from tokenloom.cli.declare import JSON, REQUIRED, command
from tokenloom.cli.info import excluded_in, show_held_out, show_selection
from tokenloom.cli.output import print_json, say, table
from tokenloom.display import counted, one_line, percent, printable
from tokenloom.errors import and_more
from tokenloom.own_process import reuse_large_buffers

if TYPE_CHECKING:
    from tokenloom.scanning.findings import Findings

_LISTED_STEPS = 8
_SHOWN_LEAKS = 6
_WIDEST = 160


class _Removal(NamedTuple):
    """How `select` takes out what a search has found."""

    flag: str
    words: str


_SUBTRACT = _Removal("--without", "subtract them")
_CUT = _Removal("--cut", "cut the repeats out of them")
_MASK = _Removal("--mask", "take no loss on the repeats")  # cutting could leave an empty answer to train on


@command("settings.curation:SelectSettings", out={"default": REQUIRED}, json=JSON)
def select(json: bool, **arguments: Any) -> None:
    """Choose, repeat and subsample documents by their columns, without copying tokens."""
    from tokenloom.datasets.dataset import node_of
    from tokenloom.inspection.info import selection_facts

    facts = selection_facts(node_of(tl.select(**arguments)))
    assert facts is not None
    if json:
        print_json(facts)
    else:
        show_selection(facts)
        if "excluded" in facts:
            say(f"The stages still exclude {excluded_in(facts)}.")
        say(f"Wrote {arguments['out']}")
        if run := facts.get("run"):
            stage = f"add a stage with from_tokens: {run['tokens']}"
            say(f"The run has taken {counted(run['step'], 'step')}. To go on with this selection, {stage}")


@command("settings.curation:FindSettings", json=JSON)
def find(json: bool, **arguments: Any) -> None:
    """Find the documents that hold a phrase or a pattern, and the steps that train on them."""
    what = "hold the phrase" if len(arguments["phrases"]) + len(arguments["ids"]) == 1 else "hold a phrase"
    what = "have a match" if arguments["regex"] else what
    found = tl.find(**arguments)
    _print_findings(found, arguments, json, _print_phrases, what)
    if arguments["regex"] and found is not None and found.num_documents and not (json or "run" in found.report):
        replacing = shlex.quote(f"{arguments['out'] or 'found'}=TEXT")
        say(f"To keep the documents and replace only the matches, pass --replace {replacing} in place of --without.")


def _print_phrases(report: dict[str, Any]) -> None:
    say()
    table(["phrase", "documents", "matches"], [list(each.values()) for each in report["phrases"]])
    run = report.get("run")
    if run:
        steps = counted(run["steps"], "step, which holds", "steps, which hold")
        say(f"\nThe run has {steps} {run['documents_in_run']:,} of these documents.")
        if run["steps_taken"] is not None:
            say(f"It has taken {counted(run['steps_taken'], 'step')}, which held {run['documents_passed']:,} of them.")
    for example in report["examples"]:
        count = f" ({example['matches']:,} matches)" if example["matches"] > 1 else ""
        say(f"\n── {_title_of(example)}{count}", "cyan")
        before, match, after = (re.sub(r"\s+", " ", example[part]) for part in ("before", "match", "after"))
        say(f"{before}⟦", end="")
        say(match, "bold red", end="")
        say(f"⟧{after}")
        if run:
            say(f"Trained on at {_steps(example['steps'], run['steps_taken'])}")
            if example["match_steps"] != example["steps"]:
                say(f"The phrase itself at {_steps(example['match_steps'], run['steps_taken'])}")


def _steps(steps: list[int], taken: int | None) -> str:
    def listed(steps: list[int]) -> str:
        shown = ", ".join(map(str, steps[:_LISTED_STEPS]))
        return f"{'step' if len(steps) == 1 else 'steps'} {shown}{and_more(_LISTED_STEPS, len(steps))}"

    if not steps:
        return "no step of this run"
    if taken is None:
        return listed(steps)
    kinds = {"passed": [step for step in steps if step < taken], "to come": [step for step in steps if step >= taken]}
    return "; ".join(f"{listed(steps)} ({kind})" for kind, steps in kinds.items() if steps)


@command("settings.curation:DuplicatesSettings", json=JSON)
def duplicates(json: bool, **arguments: Any) -> None:
    """Find the copies of documents: exact, near, or with an equal key. Or find repeated passages."""
    reuse_large_buffers()
    found = tl.duplicates(**arguments)
    if arguments["passages"]:
        removal = _MASK if found is not None and found.report["has_loss_mask"] else _CUT
        _print_findings(found, arguments, json, _print_passages, "repeat a passage", removal)
    else:
        _print_findings(found, arguments, json, _print_copies, "are copies of others")


def _print_passages(report: dict[str, Any]) -> None:
    if report["spans"]:
        say(f"Tokens: {report['repeated_tokens']:,}. Spans: {report['spans']:,}. The passages that cost the most:")
    for passage in report["passages"]:
        copies = counted(passage["copies"], "copy", "copies")
        say(f"\n── {passage['tokens']:,} tokens in {copies}. It stays in {_title_of(passage['first'])}", "cyan")
        say(one_line(" ".join(passage["text"].split()), _WIDEST))


def _print_copies(report: dict[str, Any]) -> None:
    if report["threshold"] is not None:
        say(f"Exact: {report['exact']:,}. Near (similarity {report['threshold']} or more): {report['near']:,}.")
    if report["repeats"]:
        say(
            f"Not counted: {counted(report['repeats'], 'time')}, the config or selection itself lists a document again."
        )
    for example in report["examples"]:
        staying = example["duplicate_of"]
        alike = f"equal {report['key']}" if report.get("key") else f"similarity {example['similarity']:.3f}"
        say(f"\n── {alike}", "bold")
        _side_by_side(
            (f"Stays: {_title_of(staying)}", staying["text"]),
            (f"Copy: {_title_of(example)}", example["text"]),
        )


@command("settings.curation:LeaksSettings", against={"heading": "Options"}, json=JSON)
def leaks(json: bool, **arguments: Any) -> None:
    """Find the documents that hold a benchmark's items."""
    _print_findings(tl.leaks(**arguments), arguments, json, _print_leaks, "hold an item")


def _print_leaks(report: dict[str, Any]) -> None:
    rows = [
        [each["name"], each["items"], each["leaked"], percent(each["share"]), each["documents"], each["too_short"]]
        for each in report["benchmarks"]
    ]
    say()
    table(["benchmark", "items", "leaked", "share", "documents", "too short to judge"], rows)
    for example in report["examples"][:_SHOWN_LEAKS]:
        item = example["item"]
        say(f"\n── overlap {example['overlap']:.0%}", "bold")
        _side_by_side((f"item {item['item']:,}: {item['place']}", item["text"]), (_title_of(example), example["text"]))


@command("settings.curation:ScoreSettings", out={"default": REQUIRED}, json=JSON)
def score(json: bool, **arguments: Any) -> None:
    """Give every document new columns, to select by."""
    from tokenloom.datasets.dataset import node_of

    scored = tl.score(**arguments)
    if json:
        print_json({"finished": True, **scored.report} if scored else {"finished": False})
    elif scored is None:
        say("This part is done. The last part to end stores the result.")
    else:
        say(f"Scored {counted(scored.num_documents, 'document')} ({counted(scored.num_tokens, 'token')}).", "bold")
        if "model" in scored.report:
            _print_model(scored.report["model"])
        _print_columns(scored.report["columns"])
        selection = node_of(scored).selection
        show_held_out(selection.splits if selection else {})
        _print_use(scored.report["columns"], arguments)


def _print_model(report: dict[str, Any]) -> None:
    from tokenloom.inspection.info import model_lines

    say()
    for line in model_lines(report):
        say(line)


def _print_columns(columns: list[dict[str, Any]]) -> None:
    def figure(value: float | None) -> str:
        return "" if value is None else f"{value:.4g}"

    rows = []
    for each in columns:
        if "classes" in each:
            say()
            table([each["name"], "documents"], each["classes"].items())
        else:
            rows.append([each["name"], *(figure(each[key]) for key in ("min", "mean", "max")), each["nulls"]])
    say()
    table(["column", "min", "mean", "max", "nulls"], rows)


def _print_use(columns: list[dict[str, Any]], arguments: dict[str, Any]) -> None:
    from tokenloom.queries.sql import identifier, literal
    from tokenloom.scoring.scorer import DEFAULT_NAME, column_name

    def as_sql(column: str) -> str:
        return column if name == DEFAULT_NAME else identifier(column)  # a chosen name may be a word of SQL

    name, out = arguments["name"], arguments["out"]
    if arguments["stats"]:
        repeated = as_sql(column_name(name, "repeated_share"))
        _print_select(out, "the documents that repeat themselves little", f"{repeated} < 0.3", "varied")
    elif classes := columns[0].get("classes"):
        _print_select(out, "one class", f"{as_sql(name)} = {literal(next(iter(classes)))}", "chosen")
    elif columns[0]["mean"] is not None:
        _print_select(out, "the upper half of the tokens", f"percentile({as_sql(name)}) >= 0.5", "upper")


def _print_select(out: str, kept: str, condition: str, suffix: str) -> None:
    # Round SQL's single quotes, double ones are easier to read than what `shlex` writes.
    quoted = f'"{condition}"' if re.fullmatch(r"[\w ='.-]+", condition) else shlex.quote(condition)
    say(f"\nThey are columns of {out}. To keep {kept}:")
    say(f"  tokenloom select {shlex.quote(out)} --where {quoted} --out {shlex.quote(out.rstrip('/') + '-' + suffix)}")


def _print_findings(
    found: "Findings | None",
    arguments: dict[str, Any],
    json: bool,
    print_report: Callable[[dict[str, Any]], None],
    what: str,
    removal: _Removal = _SUBTRACT,
) -> None:
    """`arguments` are the command's. `what` says of the documents why they were found."""
    if found is None:
        if json:
            print_json({"finished": False})
        else:
            say("This part is done. The last part to end stores the selection.")
        return
    if json:
        print_json({"finished": True, "documents": found.num_documents, "tokens": found.num_tokens, **found.report})
        return
    searched = found.report["searched"]
    share = percent(found.report.get("repeated_tokens", found.num_tokens) / (searched["tokens"] or 1))
    say(f"{found.num_documents:,} of {searched['documents']:,} documents {what} ({share} of the tokens).", "bold")
    print_report(found.report)
    if found.num_documents:
        _print_next_step(arguments, removal)
        _print_exclusion(arguments["out"] or "found", found.report.get("run", {}).get("tokens_taken"))


def _print_next_step(arguments: dict[str, Any], removal: _Removal) -> None:
    out, data = arguments["out"], arguments["data"]
    if out is None:
        say(f"\nTo {removal.words}, run this again with --out found, and then:")
    else:
        say(f"\nThey are the selection {out}. To {removal.words}:")
    out = out or "found"
    given = [name for name in ("split", "dtype") if arguments[name] not in (None, "all")]  # select keeps all splits
    opening = [word for name in given for word in (f"--{name}", arguments[name])]
    say(
        "  "
        + shlex.join(["tokenloom", "select", data, *opening, removal.flag, out, "--out", f"{out.rstrip('/')}-removed"])
    )


def _print_exclusion(out: str, tokens_taken: int | None) -> None:
    if tokens_taken is not None:
        say("That is for a new run. To go on from this state without them, add to the stages of the run's config:")
        say(f"  - {{from_tokens: {tokens_taken}, exclude: [{dumps(storage.absolute(out), ensure_ascii=False)}]}}")


def _title_of(example: dict[str, Any]) -> str:
    dataset = f" ({example['dataset']})" if example["dataset"] else ""
    return f"document {example['document']:,}{dataset}: {example['place']}"


def _side_by_side(left: tuple[str, str], right: tuple[str, str]) -> None:
    """Two texts, each under its title."""
    import shutil

    from rich.cells import cell_len
    from rich.console import Console
    from rich.text import Text

    width, console = max((min(shutil.get_terminal_size().columns, _WIDEST) - 3) // 2, 20), Console()
    for texts, style in zip(zip(left, right, strict=True), ("cyan", ""), strict=True):
        columns = [Text(printable(" ".join(text.split()))).wrap(console, width, overflow="fold") for text in texts]
        for row in range(max(map(len, columns))):
            one, other = (column[row].plain.rstrip() if row < len(column) else "" for column in columns)
            say(f"{one}{' ' * (width - cell_len(one))} │ {other}".rstrip(), style)

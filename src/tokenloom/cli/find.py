"""`tokenloom find`."""

import re
from typing import Annotated, Any

import tokenloom as tl
from tokenloom.cli import options, run_options, searching
from tokenloom.cli.declare import Argument, Option
from tokenloom.cli.output import say, table
from tokenloom.errors import TokenloomError, and_more

_LISTED_STEPS = 8


def find(
    data: options.DatasetPath,
    phrases: Annotated[list[str] | None, Argument(help="Case and spacing count.", metavar="PHRASE...")] = None,
    ids: Annotated[list[str] | None, Option(help="A run of token ids. May be repeated.", metavar="464,3290")] = None,
    out: searching.Out = None,
    state: run_options.State = None,
    seq_len: Annotated[int | None, Option(help="Of the run, if there is no --state.", metavar="N")] = None,
    global_batch_size: run_options.GlobalBatchSize = None,
    tokens: options.Tokens = None,
    seed: run_options.Seed = 0,
    # With a --shuffle, "documents" after it would be taken for a phrase.
    no_shuffle: Annotated[bool, Option(help="If the run has shuffle=False.")] = False,
    shuffle_documents: run_options.ShuffleDocuments = False,
    packing: run_options.Packing = None,
    overlong: options.Overlong = None,
    pad_documents_to: run_options.PadDocumentsTo = None,
    max_seq_len: run_options.MaxSeqLen = None,
    tokenizer: searching.Tokenizer = None,
    split: options.Split = None,
    dtype: options.Dtype = None,
    overwrite: searching.Overwrite = False,
    workers: searching.Workers = None,
    engine: searching.Engine = "local",
    ray_address: searching.RayAddress = None,
    part: searching.Part = None,
    json: options.Json = False,
) -> None:
    """Find the documents that hold a phrase, and the steps that train on them."""
    arguments = dict(locals())
    parsed: dict[str, Any] = {
        "phrases": phrases or [],
        "ids": [_ids_in(text) for text in ids or []],
        "global_batch_size": run_options.batch_size_of(global_batch_size),
        "shuffle": run_options.shuffle_of(not no_shuffle, shuffle_documents),
    }
    found = tl.find(**options.passed_on(arguments, "json", "no_shuffle", "shuffle_documents") | parsed, progress=True)
    is_one = len(phrases or []) + len(ids or []) == 1
    searching.print_findings(found, arguments, _print_report, "hold the phrase" if is_one else "hold a phrase")


def _ids_in(text: str) -> list[int]:
    words = re.split(r"[\s,]+", text.strip("[] "))
    if not all(word.isdecimal() and len(word) < 19 for word in words):
        raise TokenloomError(f"--ids: cannot read {text!r}. Write the ids with commas between them, like 464,3290.")
    return list(map(int, words))


def _print_report(report: dict[str, Any]) -> None:
    say()
    table(["phrase", "documents", "matches"], [list(each.values()) for each in report["phrases"]])
    run = report.get("run")
    if run:
        say(f"\nThe run has {run['steps']:,} steps, which hold {run['documents_in_run']:,} of these documents.")
        if run["steps_taken"] is not None:
            say(f"It has taken {run['steps_taken']:,} steps, which held {run['documents_passed']:,} of them.")
    for example in report["examples"]:
        count = f" ({example['matches']:,} matches)" if example["matches"] > 1 else ""
        say(f"\n── {searching.title_of(example)}{count}", "cyan")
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

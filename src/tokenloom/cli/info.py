"""The commands that describe and check a dataset: `info`, `report`, `verify` and `show`."""

import itertools
import sys
from json import dumps
from typing import Any

import tokenloom as tl
from tokenloom.cli.declare import JSON, command, with_flags
from tokenloom.cli.output import print_json, say, table
from tokenloom.display import counted, label_of, percent
from tokenloom.errors import and_more

_BAR_WIDTH = 40
_LISTED_RANGES, _LISTED_SPANS = 50, 8

_TOKEN_BOUND = "│"


@command("settings.tools:InfoSettings", json=JSON)
def info(json: bool, **arguments: Any) -> None:
    """Show counts, tokenizer, markers and document lengths. Of an unfinished folder, show what it lacks."""
    from tokenloom.inspection.info import score_lines

    facts, by = tl.info(**arguments), arguments["by"]
    if json:
        print_json(facts)
        return
    if not facts["finished"]:
        missing = facts["missing_units"]
        say(f"Unfinished: {facts['units'] - len(missing):,} of {facts['units']:,} work units are done.")
        if missing:
            say(f"Missing units: {_as_ranges(missing)}. Unit U belongs to part U mod N.")
        say("Unless it is still running, run the same command again to finish it.")
        return
    tokenizer, markers = facts["tokenizer"], facts["markers"]
    lines = {
        "dataset": facts["name"],
        "documents": f"{facts['documents']:,}",
        "tokens": f"{facts['tokens']:,}",
        "trained on": f"{facts['trained_tokens'] / max(facts['tokens'], 1):.1%} of the tokens",
        "shards": f"{facts['shards']:,} ({', '.join(facts['formats'] + facts['dtypes'])})",
        "tokenizer": f"{tokenizer['name']} ({tokenizer['vocab_size']:,} ids)" if tokenizer else "not recorded",
        "markers": ", ".join(
            f"{kind.upper()} {' '.join(map(str, ids)) or 'none'}" for kind, ids in (markers or {}).items()
        )
        or "not recorded, or mixed",
    }
    if facts["excluded"]:
        lines["excluded"] = excluded_in(facts)
    if facts["columns"]:
        lines["columns"] = ", ".join(facts["columns"])
    for name, value in lines.items():
        say(f"{name:<12}{value}")
    for line in score_lines(facts["selection"] or {}):
        say(f"{'':<12}{line}")
    if len(facts["splits"] or ()) > 1:
        say()
        table(
            ["split", "documents", "tokens"],
            [[name, s["documents"], s["tokens"]] for name, s in facts["splits"].items()],
        )
    if facts["chain"]:
        say()
        _show_chain(facts["chain"])
    if facts["selection"]:
        say()
        show_selection(facts["selection"])
    if facts["by"] and "of" in facts["by"][0]:
        say()
        _show_combinations(facts["by"], facts["tokens"])
    elif by is not None:
        say()
        _show_breakdown(by, facts["by"], facts["tokens"])
    elif lengths := facts["lengths"]:
        say(f"\nTokens per document: least {lengths['min']:,}, median {lengths['median']:,}, most {lengths['max']:,}")
        tallest = max(each["documents"] for each in lengths["histogram"])
        for each in lengths["histogram"]:
            bar = "█" * -(-each["documents"] * _BAR_WIDTH // tallest)
            say(f"{each['from']:>9,} - {each['to']:<9,} {each['documents']:>11,} {bar}")
    if plot := arguments["plot"]:
        say(f"Wrote {plot}")


def _show_chain(chain: list[dict[str, Any]]) -> None:
    """The commands that made a selection, in a form that can be pasted into a shell."""
    from tokenloom.inspection.chain import outcome_of

    say("# Made by:", "bold")
    for step in chain:
        say(step["command"])
        say(f"#   {outcome_of(step)}", "dim")


def excluded_in(facts: dict[str, Any]) -> str:
    share = percent(facts["excluded"]["tokens"] / max(facts["tokens"], 1))
    return f"{facts['excluded']['documents']:,} of these documents ({share} of the tokens)"


_KEEP_ONE = "To keep one of each, run `duplicates` last, on what the other steps leave."


def show_selection(facts: dict[str, Any]) -> None:
    """From the parent to the selection, step by step where those are known."""
    whole = max(facts["parent_tokens"], 1)
    steps = [
        [
            f"  {step['cause']}",
            _signed(step["documents"]),
            _signed(step["tokens"]),
            percent(abs(step["tokens"]) / whole),
        ]
        for step in facts.get("steps", [])
    ]
    parent = [facts["parent"], facts["parent_documents"], facts["parent_tokens"], ""]
    kept = ["selected", facts["documents"], facts["tokens"], percent(facts["tokens"] / whole)]
    table(["", "documents", "tokens", "of tokens"], [parent, *steps, kept])
    for edit in facts.get("edits", []):
        changes = counted(edit["changes"], edit["of"].removesuffix("s"))
        say(f"{edit['edit']}: {changes} in {counted(edit['documents'], 'document')}")
    if masked := facts.get("masked_tokens"):
        say(f"Tokens that now take no loss: {masked:,}")
    if unmatched := facts.get("unmatched_documents"):
        say(f"Documents that the joined file has no row for, so that its columns are null: {unmatched:,}")
    if lost := facts.get("lost_pages"):
        say(f"Pages that lost all their copies, as the one that was to stay is left out too: {lost:,}. {_KEEP_ONE}")
    if dropped := facts.get("dropped_with_copies"):
        say(f"Dropped documents whose copies had been removed, though one may have passed: {dropped:,}. {_KEEP_ONE}")
    if len(facts["sources"]) > 1:
        _show_kept("source", [(each["name"], each) for each in facts["sources"]])
    show_held_out(facts.get("splits", {}))


def show_held_out(splits: dict[str, dict[str, Any]]) -> None:
    if kept := [(name, each) for name, each in splits.items() if "missing" not in each]:
        _show_kept("held out", kept)
    for name, each in splits.items():
        if "missing" in each:
            say(f'It has no split "{name}": {with_flags(each["missing"])}')
        elif each["unreached"]:
            say(f'The split "{name}" was not searched for {", ".join(each["unreached"])}. A search takes --split all.')


def _show_kept(heading: str, parts: list[tuple[str, dict[str, Any]]]) -> None:
    """How much a selection keeps of each source or split."""
    say()
    rows = [
        [name, each["documents"], each["tokens"], percent(each["tokens"] / max(each["parent_tokens"], 1))]
        for name, each in parts
    ]
    table([heading, "documents", "tokens", "of its tokens"], rows)


def _signed(change: int) -> str:
    return f"{change:+,}" if change else "0"


def _show_breakdown(column: str, rows: list[dict[str, Any]], tokens: int) -> None:
    """For numbers, the last column is what a threshold at that row would keep."""
    is_number = ["from" in row or type(row.get("value")) in (int, float) for row in rows]
    from_here_on = sum(row["tokens"] for row in itertools.compress(rows, is_number))
    lines = []
    for row, is_counted in zip(rows, is_number, strict=True):
        lines.append([label_of(row), row["documents"], row["tokens"], percent(row["tokens"] / max(tokens, 1))])
        if any(is_number):
            lines[-1].append(from_here_on if is_counted else "")
            from_here_on -= row["tokens"]
    table([column, "documents", "tokens", "share", *(["tokens from here up"] if any(is_number) else [])], lines)


def _show_combinations(rows: list[dict[str, Any]], tokens: int) -> None:
    columns, lines = list(rows[0]["of"]), []
    for row in rows:
        labels = map(label_of, row["of"].values()) if "of" in row else [label_of(row), *[""] * (len(columns) - 1)]
        lines.append([*labels, row["documents"], row["tokens"], percent(row["tokens"] / max(tokens, 1))])
    table([*columns, "documents", "tokens", "share"], lines)


def _as_ranges(numbers: list[int]) -> str:
    runs = [[number for _, number in run] for _, run in itertools.groupby(enumerate(numbers), lambda p: p[1] - p[0])]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:_LISTED_RANGES])
    return listed + and_more(_LISTED_RANGES, len(runs))


@command("settings.tools:ReportSettings")
def report(**arguments: Any) -> None:
    """Write one web page about a dataset: sizes, columns, sample documents and what each selection removed."""
    tl.report(**arguments)
    say(f"Wrote {arguments['out']}")


@command("settings.tools:VerifySettings")
def verify(**arguments: Any) -> None:
    """Check every file against its checksum, and say which step of a selection is stale."""
    counts = tl.verify(**arguments)
    say(f"Shards that match their checksums: {counts['shards_with_checksums']:,}")
    if others := counts["shards"] - counts["shards_with_checksums"]:
        say(f"Shards of other tools, which have no checksums, with a sound index: {others:,}")
    if "selections" in counts:
        say(f"Selections that match their checksums and their parents: {counts['selections']:,}")
    if "missing_inputs" in counts:
        say(f"Inputs of steps that are no longer there to check: {counts['missing_inputs']:,}")


@command("settings.tools:ShowSettings", json=JSON)
def show(json: bool, path: str, **arguments: Any) -> None:
    """Print the text of a training step or a document, and where it came from."""
    from tokenloom.datasets.dataset import node_of

    if arguments["state"] and arguments["seq_len"] == show.flags["seq_len"].default:
        arguments["seq_len"] = None
    dataset = tl.load(path, split=arguments.pop("split"), dtype=arguments.pop("dtype"))
    rows = tl.show(dataset, **arguments)
    if json:
        print_json(rows)
        return
    masked = any(not part["trained"] for row in rows for piece in row["pieces"] for part in piece["text"])
    masked |= node_of(dataset).stream.has_loss_mask
    if masked:
        say(
            "Green text is trained on; dim text is not." if sys.stdout.isatty() else "⟦Text in brackets⟧ is trained on."
        )
    if any("spans" in part for row in rows for piece in row["pieces"] for part in piece["text"]):
        say("⟪Text in double angles⟫ is in a span.")
    for row in rows:
        if row["sample"] is not None:
            say(f"━━ step {arguments['step']:,}, row {row['row']:,}: sample {row['sample']:,}", "bold")
        for piece in row["pieces"]:
            _print_piece(piece, masked)


def _print_piece(piece: dict[str, Any], masked: bool) -> None:
    origin = f" ← {piece['source']}" if piece["source"] else ""
    if piece["row"] is not None:
        origin += f":{piece['row']}"
    shard = piece["shard"].rpartition("/")[2]
    place = f"{shard} document {piece['document']:,}, tokens {piece['begin']:,}-{piece['end']:,}"
    say(f"── document {piece['index']:,} ({piece['dataset']}: {place}){origin}", "cyan")
    for name, value in piece["columns"].items():
        if name == "spans" and isinstance(value, list):
            say(
                f"   spans: {dumps(value[:_LISTED_SPANS], ensure_ascii=False)}{and_more(_LISTED_SPANS, len(value))}",
                "cyan",
            )
        else:
            say(f"   {name}: {dumps(value, ensure_ascii=False)}", "cyan")
    for part in piece["text"]:
        _print_stretch(part, masked)
    say()


def _print_stretch(part: dict[str, Any], masked: bool) -> None:
    text, spans = part["text"], part.get("spans", [])
    if "tokens" in part:
        text, spans = [token + _TOKEN_BOUND for token in part["tokens"]], part.get("token_spans", [])
    style = ("green" if part["trained"] else "dim") if masked else ""
    opening, closing = "⟦⟧" if masked and part["trained"] and not sys.stdout.isatty() else ("", "")
    say(opening, end="")
    for number, (begin, end) in enumerate(itertools.pairwise([0, *itertools.chain(*spans), len(text)])):
        if number % 2:
            say(f"⟪{''.join(text[begin:end])}⟫", f"{style} reverse", end="")
        else:
            say("".join(text[begin:end]), style, end="")
    say(closing, end="")

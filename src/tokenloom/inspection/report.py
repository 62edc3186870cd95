"""`tl.report`: what is in a dataset, from its columns and a few documents. No pass over the tokens is needed."""

import importlib.resources
from collections.abc import Iterator, Sequence
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa

from tokenloom import storage
from tokenloom._version import __version__
from tokenloom.arrays import Int64s, numbers_in_blocks
from tokenloom.arrow_buffers import as_numbers
from tokenloom.datasets.dataset import node_of
from tokenloom.display import label_of, one_line, percent, printable
from tokenloom.errors import TokenloomError, check_integer
from tokenloom.inspection.breakdown import MAX_DRAWN, Grouping, TooManyValues, column_names, totals_of
from tokenloom.inspection.chain import chain_of, outcome_of
from tokenloom.inspection.info import info, score_lines, selection_facts
from tokenloom.loading.load import load
from tokenloom.quantities import short_count
from tokenloom.settings.declare import takes_arguments_of
from tokenloom.settings.tools import ReportSettings
from tokenloom.shards.columns import SOURCE_NAME
from tokenloom.tokenization.tokenizer_files import TokenizerLike
from tokenloom.tree.computed_columns import blend_of, members_of
from tokenloom.tree.exclusions import excluded_documents
from tokenloom.tree.node import Node
from tokenloom.tree.recorded_tokenizers import fitting_tokenizer, tokenizers_of
from tokenloom.tree.table import BLOCK_DOCUMENTS, DocumentTable

_LISTED_VALUES = 15
_EXAMPLE_TOKENS = 1000
_MAX_EXAMPLES = 100

_LABEL_LENGTH = 120
_OPENING_CHARACTERS, _OPENING_LINES = 320, 7


@takes_arguments_of(ReportSettings)
def report(settings: ReportSettings) -> dict[str, Any]:
    """Write one web page about a dataset: sizes, members, lengths, columns, sample documents and selection steps.

    It needs no other file, no network and no script. Returns what the page shows, as plain JSON data.
    It shows neither the text nor the values of a document that a stage excludes.
    """
    path, columns, examples = storage.absolute(settings.out), settings.columns, settings.examples
    if not path.lower().endswith((".html", ".htm")):  # so a slip cannot replace data
        raise TokenloomError(f"{path}: a report is a web page. Give `out` a name that ends in .html.")
    if check_integer("`examples`", examples, 0) > _MAX_EXAMPLES:
        raise TokenloomError(f"`examples` must be at most {_MAX_EXAMPLES}; got {examples}.")
    dataset = load(settings.data, **settings.opening, mmap=False)  # a pass over a mapped index would stay in memory
    node = node_of(dataset)
    table = DocumentTable(node)
    included, scores = _IncludedTable(node) if node.exclusions else table, _scores(node)
    names = _default_columns(table, scores) if columns is None else table.schema_of(column_names(table, columns)).names
    chosen = scores if columns is None else names
    quoter = _Quoter(node, table, examples, settings.tokenizer)
    sizes = info(dataset)
    facts = {key: sizes[key] for key in ("name", "documents", "tokens", "trained_tokens", "shards", "tokenizer")} | {
        "excluded": sizes["excluded"],
        "lacks_tokenizer": quoter.lacks_tokenizer,
        "members": _members(node, table),
        # N-grams are text, and the model may have learned them from a document that has been excluded since.
        "selections": _selections(node, with_ngrams=examples > 0 and not node.exclusions),
        "chain": chain_of(node, with_phrases=examples > 0 and not node.exclusions),
        "lengths": sizes["lengths"] and sizes["lengths"] | {"histogram": _bars(Grouping(table, "num_tokens", True))},
        "columns": [_column(included, name, quoter, name in chosen) for name in names] if node.num_documents else [],
    }
    storage.write_bytes(path, _page_of(facts).encode())
    return facts


class _IncludedTable(DocumentTable):
    """Its blocks leave out the excluded documents, and the others keep their numbers."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._is_excluded = excluded_documents(node)

    def blocks(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        blocks = (block[~self._is_excluded[block]] for block in numbers_in_blocks(self.num_documents, BLOCK_DOCUMENTS))
        return (self.rows(block, columns) for block in blocks if len(block))


def _scores(node: Node) -> list[str]:
    """The columns that `score` added."""
    scored = (each.selection for each in node.selections() if each.selection and each.selection.command == "score")
    return [column["name"] for each in scored for column in each.notes["report"]["columns"]]


def _default_columns(table: DocumentTable, scores: list[str]) -> list[str]:
    """Scores come first, and then what may be one: ids and labels are seldom fractions."""
    names = dict.fromkeys([*table.stored_names, SOURCE_NAME])
    return sorted(
        names, key=lambda name: (name not in scores, not pa.types.is_floating(_type_of(table, name) or pa.null()))
    )


def _type_of(table: DocumentTable, name: str) -> pa.DataType | None:
    """None where the members of a blend disagree."""
    try:
        return table.schema_of([name])[0].type
    except TokenloomError:
        return None


def _members(node: Node, table: DocumentTable) -> list[dict[str, Any]]:
    """Each member's size and weight. The column `member` is not used, since a stored one may have taken its name."""
    names, _ = members_of(node, np.zeros(0, np.int64))
    documents, tokens = np.zeros((2, len(names)), np.int64)
    for block in table.blocks(["document", "num_tokens"]):
        _, places = members_of(node, as_numbers(block["document"]))
        documents += np.bincount(places, minlength=len(names))
        np.add.at(tokens, places, as_numbers(block["num_tokens"]))
    interleaved = blend_of(node).interleaved
    weights = list(map(float, interleaved.stages[0][1])) if interleaved else [None] * len(names)
    rows = zip(names, documents.tolist(), tokens.tolist(), weights, strict=True)
    return [dict(zip(("name", "documents", "tokens", "weight"), row, strict=True)) for row in rows]


def _selections(node: Node, with_ngrams: bool) -> list[dict[str, Any]]:
    """The facts of each selection that the documents came through, oldest first."""
    oldest_first = {each.selection: each for each in reversed(list(node.selections()))}
    shown = ("parent", "parent_documents", "parent_tokens", "documents", "tokens", "steps", "sources")
    named = ((each.name, selection_facts(each) or {}) for each in oldest_first.values())
    return [
        {"name": name, "scoring": score_lines(facts, with_ngrams)} | {key: facts[key] for key in shown if key in facts}
        for name, facts in named
    ]


def _column(table: DocumentTable, name: str, quoter: "_Quoter", is_chosen: bool) -> dict[str, Any]:
    """One column's "rows" and "examples", or why it is "left_out". `is_chosen`: it is a score, or was asked for."""
    kind = _type_of(table, name)
    if kind is None:
        return {"name": name, "left_out": "Its type differs between members."}
    if pa.types.is_nested(kind):
        return {"name": name, "left_out": "It holds lists or objects."}
    grouping = Grouping(table, name, for_chart=True)
    try:
        rows = _bars(grouping)
    except TooManyValues:
        return {"name": name, "left_out": f"It has over {MAX_DRAWN:,} different values."}
    is_like_an_id = not is_chosen and pa.types.is_integer(kind) and any("from" in row for row in rows)
    return {"name": name, "rows": rows, "examples": {} if is_like_an_id else quoter.examples_of(grouping)}


def _bars(grouping: Grouping) -> list[dict[str, Any]]:
    """Rows as `breakdown` gives them."""
    keys, *counts = (column.to_pylist() for column in totals_of([grouping], MAX_DRAWN).columns)
    documents, tokens = (dict(zip(keys, each, strict=True)) for each in counts)
    rows = [
        grouping.described(key) | {"documents": documents.pop(key, 0), "tokens": tokens.pop(key, 0)}
        for key in grouping.charted(tokens, _LISTED_VALUES)
    ]
    rest = {"other_values": len(tokens), "documents": sum(documents.values()), "tokens": sum(tokens.values())}
    return [*rows, rest] if tokens else rows


class _Quoter:
    """Picks documents by their value in a column, and decodes how they begin."""

    def __init__(self, node: Node, table: DocumentTable, count: int, tokenizer: TokenizerLike | None) -> None:
        self._node, self._table = node, table
        self.lacks_tokenizer = count > 0 and tokenizer is None and not tokenizers_of(node.shards)
        self._count = 0 if self.lacks_tokenizer else count
        self._tokenizer = None if tokenizer is None else fitting_tokenizer(tokenizer, node.shards)

    def examples_of(self, grouping: Grouping) -> dict[str, list[dict[str, Any]]]:
        """From the lowest, the middle and the highest tenth of the tokens."""
        if not grouping.is_number or not self._count:
            return {}
        tenth = np.linspace(0, 0.1, self._count)
        levels = {"low": tenth, "middle": 0.5 + tenth - tenth.mean(), "high": 1 - tenth[::-1]}
        picked = {level: grouping.documents_at(shares) for level, shares in levels.items()}
        return {level: self._quoted(each, grouping.column) for level, each in picked.items() if len(each)}

    def _quoted(self, documents: Int64s, column: str) -> list[dict[str, Any]]:
        stream, decode = self._node.stream, (self._tokenizer or self._node.tokenizer).decode
        _, firsts = np.unique(np.stack(stream.locate(documents)), axis=1, return_index=True)  # a repeat is shown once
        documents = documents[np.sort(firsts)]
        begins, lengths = stream.offsets(documents), stream.lengths_of(documents)
        ids = stream.take_parts(documents, begins, begins + np.minimum(lengths, _EXAMPLE_TOKENS))
        members, places = members_of(self._node, documents)
        values = self._table.rows(documents, [column])[0].to_pylist()
        return [
            {
                "document": int(documents[n]),
                "member": members[places[n]],
                "value": values[n],
                "tokens": int(lengths[n]),
                "text": decode(ids[n]),
                "is_whole": bool(lengths[n] <= _EXAMPLE_TOKENS),
            }
            for n in range(len(documents))
        ]


def _page_of(facts: dict[str, Any]) -> str:
    """Every value passes through `printable` and Jinja's escaping on its way into the template."""
    environment = jinja2.Environment(
        autoescape=True, finalize=_finalized, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "number": "{:,}".format,
        "short": short_count,
        "share_of": lambda part, whole: percent(part / max(whole, 1)),
        "label": lambda row: one_line(row["name"] if "name" in row else label_of(row), _LABEL_LENGTH),
        "value": lambda number: f"{number:.5g}" if isinstance(number, float) else str(number),
        "opening": _opening,
        "outcome": outcome_of,
    }
    template = importlib.resources.files(__package__).joinpath("report_page.html").read_text("utf-8")
    return environment.from_string(template).render(facts, version=__version__)


def _finalized(value: object) -> object:
    """What a macro gives is HTML already, and stays so."""
    return value if hasattr(value, "__html__") else printable(value)


def _opening(text: str) -> str:
    """What shows of a document until the reader asks for more."""
    return "\n".join(text[:_OPENING_CHARACTERS].split("\n")[:_OPENING_LINES])

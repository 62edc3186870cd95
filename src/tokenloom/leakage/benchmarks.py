"""What `leaks` is given to look for: files, hub datasets, records in memory, or datasets of tokens."""

import array
import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from tokenloom import storage
from tokenloom.arrays import firsts_in, offsets_of
from tokenloom.datasets.dataset import Dataset, node_of
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError, and_more, suggest, warn
from tokenloom.inputs import hub
from tokenloom.inputs.base import Input, first_records, read_blocks
from tokenloom.inputs.blocks import ValueColumn
from tokenloom.inputs.file_input import FileInput
from tokenloom.inputs.formats import format_of
from tokenloom.inputs.options import Field, ReadOptions
from tokenloom.inputs.records import SAVE_AS_RECORDS
from tokenloom.inputs.resolve import as_paths_or_records, resolve_inputs
from tokenloom.leakage.item_runs import Items
from tokenloom.leakage.item_texts import ItemText, texts_in, texts_of_item
from tokenloom.loading.load import load
from tokenloom.loading.recognize import is_tokenized
from tokenloom.sampling.provenance import place_of
from tokenloom.scanning.stored_tokens import batches_of, known_tokenizer, recorded_markers
from tokenloom.scanning.words import PADDING, Speller, Words
from tokenloom.settings import HubSettings, ReadSettings
from tokenloom.settings.declare import changed_values
from tokenloom.spelling import option
from tokenloom.tokenization.base import ByteTokenizer, Tokenizer
from tokenloom.tree.node import Node

MAX_LETTERS = 100_000_000
_DEFAULT_FIELD = "text"


@dataclass(frozen=True)
class Benchmark:
    name: str
    count: int  # of its items
    digest: list[str]  # of all in them that decides a result
    describe: Callable[[int], tuple[str, str]]  # where an item is, and its text
    node: Node | None = None  # if it is a dataset


@dataclass(frozen=True)
class Reading:
    """How benchmarks are read."""

    fields: list[str] | None
    files: ReadSettings
    is_divided: bool  # the user has said what an item of plain text is
    part: HubSettings  # its split is also that of a prepared folder
    dtype: str | None
    tokenizer: Tokenizer  # for a dataset that does not record its own


def read_benchmarks(against: Any, reading: Reading) -> tuple[list[Benchmark], Items]:
    """Each benchmark, and the items of all, which are numbered on from one benchmark to the next."""
    benchmarks, parts, found_fields, all_inputs = [], [], set[str](), list[Input]()
    sources = _sources(against)
    if changed_values(HubSettings, reading.part) and not any(_has_parts(each, reading) for each in sources):
        raise TokenloomError(
            "`against_split` picks a part of a prepared folder, a config file or a Hugging Face dataset, and "
            "`against_config` only of the last. `against` names nothing that has such a part. Leave them out."
        )
    for source in sources:
        part = reading.part if _has_parts(source, reading) else HubSettings()
        if _is_dataset(source, reading):
            benchmark, items = _from_dataset(source, part.split, reading)
        else:
            inputs = _inputs_of(source, part, reading.files)
            benchmark, items = _from_inputs(_name_of(source) or inputs[0].name, inputs, reading, found_fields)
            all_inputs += inputs
        if not items.count:
            raise TokenloomError(f"{benchmark.name} has no items. Check `against`.")
        benchmarks.append(benchmark)
        parts.append(items)
        _check_size(sum(len(each.words.letters) for each in parts))
    if all_inputs and (missing := [name for name in reading.fields or [] if name not in found_fields]):
        raise _no_such_field(all_inputs[0], missing[0], reading)
    return benchmarks, Items.join(parts)


def _digest(items: Items) -> list[str]:
    arrays = items.words.letters, items.words.bounds, items.words.document_ends, items.item_of_text, items.is_listed
    return [xxhash.xxh3_64_hexdigest(each.data) for each in arrays]


def speller_of(node: Node, tokenizer: Tokenizer, symbols: bool = False, spaces: bool = True) -> Speller:
    return Speller(tokenizer, recorded_markers(node.shards), symbols, spaces)


def _sources(against: Any) -> list[Any]:
    """One for each benchmark. A list of texts or records is one benchmark, and a list of anything else is several."""
    if isinstance(against, Dataset | Mapping):
        return [against]
    if isinstance(against, list | tuple) and any(isinstance(each, Dataset | list | tuple) for each in against):
        return [source for each in against for source in _sources(each)]
    given = as_paths_or_records(against)
    if isinstance(given, storage.Paths) and not given:
        raise TokenloomError("There is nothing to look for. Pass a file as `against`.")
    if isinstance(given, storage.Paths):
        return list(dict.fromkeys(given))
    return [list(given) if isinstance(given, Iterator) else given]  # records are read more than once


def _name_of(source: Any) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else ""


def _is_dataset(source: Any, reading: Reading) -> bool:
    """A JSON object that has one of the fields is a record, and not a config."""
    return isinstance(source, Mapping) or all(is_tokenized(source, name) for name in reading.fields or [_DEFAULT_FIELD])


def _inputs_of(source: Any, part: HubSettings, files: ReadSettings) -> list[Input]:
    if isinstance(source, str) and source.startswith(hub.SCHEME) and not format_of(source) and part.split is None:
        raise TokenloomError(f'{source}: say which split holds the items, as in `against_split="test"`.')
    # Test files are what is wanted here, and an item that is read twice is looked for once.
    allow = ["held-out-files", "compressed-copies", *np.atleast_1d(files.allow or []).tolist()]
    found = resolve_inputs(source, dataclasses.replace(files, allow=allow), part)
    if found.left_out:
        path, why = next(iter(found.left_out.items()))
        warn(f"Left out {path} ({why}){and_more(1, len(found.left_out))}.")
    return found.inputs


def _has_parts(source: Any, reading: Reading) -> bool:
    if isinstance(source, str) and (source.startswith(hub.SCHEME) or storage.is_folder(storage.absolute(source))):
        return True
    return reading.part.split is not None and not isinstance(source, Dataset) and _is_dataset(source, reading)


def _check_size(letters: int) -> None:
    if letters > MAX_LETTERS:
        raise TokenloomError(
            f"`against` holds over {MAX_LETTERS // 10**6} MB of letters, which is the limit, as its index is kept in "
            "memory. Give a part of it at a time, each with an `out` of its own. `tokenloom select` can subtract "
            "several at once."
        )


def _words_of(speller: Speller, batches: Iterator[Documents]) -> Words:
    letters, bounds, ends, size = [], [np.zeros(1, np.int32)], [np.zeros(0, np.int64)], 0
    for words in (Words.of(piece) for batch in batches for piece in speller.pieces(batch)):
        letters.append(words.letters[:-PADDING])
        bounds.append((size + words.bounds).astype(np.int32))
        ends.append(size + words.document_ends)
        _check_size(size := size + len(letters[-1]))
    joined = np.concatenate(bounds)
    return Words(
        np.concatenate([*letters, np.zeros(PADDING, np.uint8)]), joined[firsts_in(joined)], np.concatenate(ends)
    )


def _from_dataset(source: Any, split: str | None, reading: Reading) -> tuple[Benchmark, Items]:
    node = node_of(load(source, split=split, dtype=reading.dtype))
    stream, tokenizer = node.stream, known_tokenizer(node, None) or reading.tokenizer
    documents = np.arange(stream.num_documents)
    batches = (stream.take(documents[batch]) for batch in batches_of(stream.document_lengths()))
    words = _words_of(speller_of(node, tokenizer, symbols=True), batches)
    items = Items(words, documents, np.zeros(len(documents), np.bool_), len(documents))

    def describe(item: int) -> tuple[str, str]:
        return place_of(stream, item), tokenizer.decode(stream.take(np.array([item]))[0][:1000])

    name = storage.without_credentials(_name_of(source) or node.name)
    return Benchmark(name + (f" ({split})" if split else ""), items.count, _digest(items), describe, node), items


def _from_inputs(name: str, inputs: list[Input], reading: Reading, found_fields: set[str]) -> tuple[Benchmark, Items]:
    content, (sizes, is_listed, owners, places, rows) = bytearray(), (array.array("q") for _ in range(5))
    for place, input in enumerate(inputs):
        for row, texts in _records_of(input, reading, found_fields):
            for each in texts:
                content += (line := f"{each.text}\n".encode(errors="replace"))
                sizes.append(len(line))
                is_listed.append(each.is_listed)
                owners.append(len(rows))
            places.append(place)
            rows.append(row)
            _check_size(len(content) // 2)  # a first look, to stop early on a huge file
    as_tokens = Documents(np.frombuffer(content, np.uint8), offsets_of(sizes))
    words = _words_of(Speller(ByteTokenizer("bytes", ByteTokenizer.DEFINITION), symbols=True), iter([as_tokens]))
    items = Items(words, np.array(owners, np.int64), np.array(is_listed, np.bool_), len(rows))
    bounds = as_tokens.offsets[items.item_of_text.searchsorted(np.arange(len(rows) + 1))]

    def describe(item: int) -> tuple[str, str]:
        input, text = inputs[places[item]], content[bounds[item] : bounds[item + 1]].decode().removesuffix("\n")
        return f"{storage.without_credentials(input.name)}, {input.row_word} {rows[item]}", text

    return Benchmark(storage.without_credentials(name), items.count, _digest(items), describe), items


def _records_of(input: Input, reading: Reading, found_fields: set[str]) -> Iterator[tuple[int, list[ItemText]]]:
    """Each record's row and texts. Benchmarks name their fields differently, so an input need only have one of them."""
    options = ReadOptions.of(reading.files)
    first = first_records(input, options)
    if not first and not _is_csv(input):  # it is plain text, or has a fault that this read will name
        for _, block in read_blocks([input], options):
            for row, text in zip(block.rows.tolist(), block.texts().to_pylist(), strict=True):
                if not reading.is_divided and "\n" in text.strip():
                    raise TokenloomError(
                        f'{input.name} is plain text of several lines. Say what one item is: `document_per="line"`, '
                        '`document_per="paragraph"` or `document_per="file"`.'
                    )
                yield row, texts_of_item([text])
        return
    names = reading.fields or [_DEFAULT_FIELD]
    if len(first) == 1 and not options.records_field:
        _refuse_a_table_in_one_record(input, first[0], names)
    fields = tuple(Field(f"field {name}", name, is_optional=True) for name in names)
    has_fields = False
    for _, block in read_blocks([input], dataclasses.replace(options, fields=fields)):
        columns = [block.column(field.key, ValueColumn).values for field in fields]
        filled = {name for name, values in zip(names, columns, strict=True) if any(v is not None for v in values)}
        found_fields |= filled
        has_fields |= bool(filled)
        for row, *values in zip(block.rows.tolist(), *columns, strict=True):
            yield row, texts_of_item(values)
    if first and not has_fields:
        raise _no_such_field(input, names[0], reading)


def _is_csv(input: Input) -> bool:
    return isinstance(input, FileInput) and input.format in ("csv", "tsv")


def _refuse_a_table_in_one_record(input: Input, record: Any, names: list[str]) -> None:
    """Taken for one item, a whole benchmark would be found in no document."""
    several = {key: each for key, each in record.items() if isinstance(each, list | Mapping) and len(each) > 1}
    if any(isinstance(record.get(name), str) for name in names) or not several:
        return
    key = max(several, key=lambda key: len(several[key]))
    has_records = isinstance(several[key], list) and isinstance(several[key][0], Mapping)
    remedy = f"If they are the items, pass {option('records_field', key)}." if has_records else SAVE_AS_RECORDS
    raise TokenloomError(f'{input.name} is a single record, whose "{key}" has {len(several[key]):,} values. {remedy}')


def _no_such_field(input: Input, name: str, reading: Reading) -> TokenloomError:
    sizes: dict[str, int] = {}
    for record in first_records(input, ReadOptions.of(reading.files)):
        for key, value in record.items() if isinstance(record, Mapping) else []:
            sizes[key] = sizes.get(key, 0) + sum(len(text.split()) for text in texts_in(value))
    longest = max(sizes, key=sizes.__getitem__, default="question")
    advice = suggest(name, sizes) or f" Name those that hold the items, as in {option('fields', longest)}."
    if _is_csv(input) and not reading.files.column_names:
        names = ",".join(name if key == longest else f"c{number}" for number, key in enumerate(sizes, 1))
        # To take an item for a name would lose it, so only what looks like a name is offered as one.
        advice = advice if re.fullmatch(r"\w+([ .-]\w+){0,2}", longest) else ""
        advice += " If the top row is an item and not a header, name every column, "
        advice += f"as in {option('column_names', names)}."
    return TokenloomError(f'{input.name}: no field "{name}" (found: {", ".join(sizes) or "none"}).{advice}')

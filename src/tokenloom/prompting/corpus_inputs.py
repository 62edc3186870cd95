"""From whatever was given as input to texts and their weights.

A large plain file is read where it lies. Any other input has no places to jump to, so its text is first copied to a
scratch file. So is a small plain file: then its prompts do not depend on its line ends, and all of it is checked.
"""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Generator, Mapping
from fractions import Fraction
from typing import Any, BinaryIO

from tokenloom import storage
from tokenloom.arrays import offsets_of
from tokenloom.datasets.splits import FAST_LLM_CONFIG
from tokenloom.errors import TokenloomError, warn
from tokenloom.inputs import streams
from tokenloom.inputs.blocks import ReadOptions, Source, read_blocks
from tokenloom.inputs.file_input import FileSource, format_of
from tokenloom.inputs.hub import SCHEME, HubChoice
from tokenloom.inputs.resolve import resolve_inputs
from tokenloom.prompting.corpus import DOCUMENT_GAP, Extent, FileText, Text, TokenText
from tokenloom.shards import folder
from tokenloom.shards.lookup import shard_at
from tokenloom.storage.files import naming_failures
from tokenloom.storage.random_access import Access, File
from tokenloom.tokenization.base import Tokenizer

IN_PLACE_BYTES = 8_000_000
_LARGEST_JSON_CONFIG = 1 << 20
_WEB = re.compile(r"https?://\S+", re.IGNORECASE)
_UNMAPPED = Access(mmap=False)  # a map would hold a descriptor, and count as memory

Weighted = list[tuple[Text, Fraction]]


@dataclasses.dataclass(frozen=True)
class Reading:
    options: ReadOptions
    choice: HubChoice
    timeout: float
    max_size: int
    out: str | None  # never to be one of the inputs


def open_texts(inputs: Any, reading: Reading, tokenizer: Tokenizer, scratch: str) -> Weighted:
    """The texts can be read for as long as the folder `scratch` is there."""
    if hasattr(inputs, "_mix") or (isinstance(inputs, Mapping) and "type" in inputs):
        return _of_dataset(inputs, reading, tokenizer)
    items = _names(inputs)
    prepared = [item for item in items if _is_prepared(item, reading)]
    if prepared and len(items) > 1:
        raise TokenloomError(f"{prepared[0]} is a prepared dataset, which must be the only input. Write a blend.")
    if prepared:
        return _of_dataset(prepared[0], reading, tokenizer)
    urls = {}
    if any(map(_is_web, items)):
        from tokenloom.storage.download import download  # it loads ssl

        inputs = list(items)
        for number, url in enumerate(items):
            if _is_web(url):
                suffixes = re.sub(r"[^\w.]", "", storage.name(re.split("[?#]", url)[0]))[-40:]
                inputs[number] = path = f"{scratch}/download-{number}-{suffixes}"
                urls[path] = url
                download(url, path, reading.timeout, reading.max_size)
    try:
        return [(_of_sources(_sources(inputs, reading), reading, f"{scratch}/text", urls), Fraction(1))]
    except TokenloomError as error:
        message = str(error)
        for path, url in urls.items():
            message = message.replace(path, url)
        raise TokenloomError(message) from error.__cause__


def _names(inputs: Any) -> list[Any]:
    """The inputs, if each one names something. Otherwise they are records, and a URL among them is only text."""
    items = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    return items if all(_is_web(item) or _path_of(item) or _is_hub(item) for item in items) else []


def _is_hub(item: object) -> bool:
    return isinstance(item, str) and item.startswith(SCHEME)


def _is_web(item: object) -> bool:
    return isinstance(item, str) and bool(_WEB.fullmatch(item))


def _path_of(item: object) -> str | None:
    """The file or folder that an input could name."""
    if not isinstance(item, str | os.PathLike) or _is_web(item) or _is_hub(item):
        return None
    name = os.fspath(item)
    if re.search(r"[\s\0]", name) or len(name) > 255:
        return storage.absolute(name) if os.path.exists(name) else None
    return storage.absolute(name)


def _is_prepared(item: object, reading: Reading) -> bool:
    path = _path_of(item)
    if path is None or reading.options.input_format:
        return False
    entry = storage.stat(path)
    if entry and entry.is_folder:
        names = storage.list_folder(path)
        return folder.MANIFEST in names or folder.WORK in names or any(map(FAST_LLM_CONFIG.fullmatch, names))
    if entry and path.lower().endswith(".json") and entry.size <= _LARGEST_JSON_CONFIG:
        with contextlib.suppress(ValueError, AttributeError, RecursionError):
            keys = json.loads(storage.read_bytes(path)).keys()
            return bool(keys & {"type", "config"}) and reading.options.text_field.partition(".")[0] not in keys
    return path.lower().endswith((".yaml", ".yml")) or (not format_of(path) and shard_at(path) is not None)


def _of_dataset(given: Any, reading: Reading, tokenizer: Tokenizer) -> Weighted:
    from tokenloom.datasets.dataset import tokenizers_of  # the config models are slow to import
    from tokenloom.datasets.load import load

    if reading.choice.config or reading.choice.revision:
        raise TokenloomError("--config and --revision pick a part of a Hugging Face dataset, and the input is not one.")
    dataset = load(given, split=reading.choice.split, mmap=False)
    recorded = tokenizers_of([segment.shard for segment in dataset._stream.segments])
    decoder, mix = dataset._tokenizer if recorded else tokenizer, dataset._mix()
    weighted = zip(mix.sources, mix.stages[0][1], strict=True)
    texts: Weighted = [(TokenText(each.name, each.stream, decoder), weight) for each, weight in weighted if weight]
    for text, _ in texts:
        if not text.size:
            raise TokenloomError(f'"{text.name}" has no tokens. Give it weight 0, or use another dataset.')
    return texts


def _sources(inputs: Any, reading: Reading) -> list[Source]:
    options = reading.options
    paths = list(map(_path_of, _names(inputs)))
    entries = (path and not format_of(path) and storage.stat(path) for path in paths)
    if paths and not options.input_format and all(entry and not entry.is_folder for entry in entries):
        options = dataclasses.replace(options, input_format="text")  # a book or a program is plain text by any name
    found = resolve_inputs(inputs, options, reading.choice)
    out = reading.out and storage.identity(reading.out)
    if any(isinstance(source, FileSource) and storage.identity(source.name) == out for source in found.sources):
        raise TokenloomError(f"{reading.out} is both an input and --out. Write the prompts somewhere else.")
    if found.left_out:
        path, why = next(iter(found.left_out.items()))
        warn(f"Left out {path} ({why})" + f" and {len(found.left_out) - 1:,} more" * (len(found.left_out) > 1) + ".")
    return found.sources


def _in_place(source: Source, options: ReadOptions) -> Extent | None:
    if not isinstance(source, FileSource) or source.format != "text" or source.size <= IN_PLACE_BYTES:
        return None
    head = storage.read_ends(source.name, 16)[1]
    encoding, mark = streams.detect_encoding(head, options.encoding)
    if encoding != "utf-8" or streams.decompressor_for(head):
        return None
    return Extent(File(source.name, source.size, _UNMAPPED), mark, source.size - mark, is_raw=True)


def _documents(source: Source, options: ReadOptions) -> Generator[list[bytes], None, None]:
    """A block at a time, without the blank ones."""
    for _, block in read_blocks([source], options):
        yield [text for text in block.values.cast("large_binary").to_pylist() if text and not text.isspace()]


def _of_sources(sources: list[Source], reading: Reading, path: str, urls: dict[str, str]) -> Text:
    name = urls.get(sources[0].name, sources[0].name) + f" and {len(sources) - 1:,} more" * (len(sources) > 1)
    copy, gap = File(path, 0, _UNMAPPED), DOCUMENT_GAP.encode()
    extents: list[Extent] = []
    documents = 0
    with naming_failures(path), open(path, "wb") as file:
        for source in sources:
            begin = file.tell()
            if extent := _in_place(source, reading.options):
                extents.append(extent)
                documents += 1
                file.write(gap)
            else:
                documents += _copy(source, reading, file)
            extents.append(Extent(copy, begin, file.tell() - begin, is_raw=False))
            if file.tell() > reading.max_size:
                warn(f"{name}: only the first {file.tell():,} bytes of text are used. Raise --max-size for more.")
                break
    extents = [extent for extent in extents if extent.size]
    if not documents:
        raise TokenloomError(f"{name} is empty, or holds only white space. Give some text.")
    if documents == 1:  # a lone text wraps round with nothing put in
        extents[-1] = extents[-1]._replace(size=extents[-1].size - len(gap))
    return FileText(name, extents)


def _copy(source: Source, reading: Reading, file: BinaryIO) -> int:
    """Each document with a gap after it, until the file is over the limit. Returns how many there were."""
    count, gap = 0, DOCUMENT_GAP.encode()
    with contextlib.closing(_documents(source, reading.options)) as blocks:
        for documents in blocks:
            # Stop at a document, not at a block: the size of blocks must not decide the prompts.
            starts = offsets_of([len(document) + len(gap) for document in documents])[:-1]
            taken = documents[: starts.searchsorted(reading.max_size - file.tell(), "right")]
            file.write(gap.join([*taken, b""]))
            count += len(taken)
            if file.tell() > reading.max_size:
                break
    return count

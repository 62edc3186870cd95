"""The text that prompts are cut from. A corpus can be read at any place: bytes in files, or the tokens of a dataset.

A large plain file is read where it lies. Any other input has no places to jump to, so its text is first copied to a
scratch file. So is a small plain file: then its prompts do not depend on its line ends, and all of it is checked.
"""

import bisect
import contextlib
import dataclasses
import itertools
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from fractions import Fraction
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tokenloom import storage
from tokenloom.arrays import offsets_of
from tokenloom.corpus.stream import Stream
from tokenloom.corpus.texts import markers_of
from tokenloom.errors import TokenloomError, and_more, warn
from tokenloom.inputs import content
from tokenloom.inputs.base import Input, RawBlock, read_blocks
from tokenloom.inputs.file_input import FileInput
from tokenloom.inputs.formats import format_of
from tokenloom.inputs.hub import SCHEME
from tokenloom.inputs.options import ReadOptions
from tokenloom.inputs.records import INVALID_UTF8
from tokenloom.inputs.resolve import as_paths_or_records, is_web_address, resolve_inputs
from tokenloom.loading.recognize import is_tokenized
from tokenloom.settings import HubSettings
from tokenloom.shards.base import Shard
from tokenloom.storage import compression, text
from tokenloom.storage.files import naming_failures
from tokenloom.storage.random_access import Access, StoredFile
from tokenloom.storage.text import whole_characters
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tree.recorded_tokenizers import tokenizers_of

DOCUMENT_GAP = "\n\n"

# After a blank, or anywhere in the scripts that put none between words: Thai, Lao, Burmese, Khmer, kana and Han.
_WORD_START = re.compile("(?<=[ \t\n])[^ \t\n]|[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]")
_LONGEST_WORD = 64

IN_PLACE_BYTES = 8_000_000
_UNMAPPED = Access(mmap=False)  # a map would hold a descriptor, and count as memory


class Corpus(ABC):
    name: str
    size: int  # in places: bytes or tokens
    places_per_token: int  # a generous guess, for the first read

    @abstractmethod
    def read(self, begin: int, end: int) -> str:
        """The whole characters in `[begin, end)`; `end` may lie past the last."""


Weighted = list[tuple[Corpus, Fraction]]


def _overlaps(bounds: Sequence[int], begin: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Each part that `[begin, end)` touches, with the range inside it."""
    for number in range(bisect.bisect_right(bounds, begin) - 1, min(bisect.bisect_left(bounds, end), len(bounds) - 1)):
        first, last = bounds[number], bounds[number + 1]
        yield number, max(begin, first) - first, min(end, last) - first


class Extent(NamedTuple):
    file: StoredFile
    offset: int
    size: int
    is_raw: bool  # the user's own file: its line ends and its UTF-8 have not been looked at


class FileCorpus(Corpus):
    places_per_token = 6

    def __init__(self, name: str, extents: list[Extent]) -> None:
        self._extents, self._bounds = extents, [0, *itertools.accumulate(extent.size for extent in extents)]
        self.name, self.size = name, self._bounds[-1]

    def read(self, begin: int, end: int) -> str:
        return "".join(self._decode(self._extents[n], *inside) for n, *inside in _overlaps(self._bounds, begin, end))

    @staticmethod
    def _decode(extent: Extent, begin: int, end: int) -> str:
        data = extent.file.read(extent.offset + begin, end - begin)
        try:
            text = whole_characters(data, cut_before=begin > 0, cut_after=end < extent.size)
        except UnicodeDecodeError as error:
            place = extent.offset + begin + error.start
            raise TokenloomError(f"{extent.file.path}, byte {place:,}: {INVALID_UTF8}") from None
        return text.replace("\r\n", "\n").replace("\r", "\n") if extent.is_raw and "\r" in text else text


class TokenCorpus(Corpus):
    """The documents of a stream, decoded without the markers round them."""

    places_per_token = 1

    def __init__(self, name: str, stream: Stream, decoder: Tokenizer) -> None:
        self._stream, self._decoder = stream, decoder
        self.name, self.size = name, stream.num_tokens

    def read(self, begin: int, end: int) -> str:
        end, stream = min(end, self.size), self._stream
        if begin >= end:
            return ""
        first, last = stream.document_at(np.array([begin, end - 1])).tolist()
        documents = np.arange(first, last + 1)
        begins, ends = stream.offsets(np.stack([documents, documents + 1]))
        parts = stream.take_parts(documents, np.maximum(begins, begin), np.minimum(ends, end))
        texts = (
            self._decoded(stream.shards[place], parts[n].tolist(), begins[n] >= begin, ends[n] <= end)
            for n, place in enumerate(stream.locate(documents)[0].tolist())
        )
        return "".join(texts).strip("\ufffd")  # a token may hold only a part of a character

    def _decoded(self, shard: Shard, ids: list[int], has_its_start: bool, has_its_end: bool) -> str:
        markers = {token for kind in ("bos", "eos") for token in markers_of(shard, kind, self._decoder)}
        while has_its_end and ids and ids[-1] in markers:
            ids.pop()
        if has_its_start:
            ids = list(itertools.dropwhile(markers.__contains__, ids))
        if ids and not shard.description and max(ids) >= self._decoder.vocab_size:
            raise TokenloomError(
                f"{shard.path} holds the id {max(ids):,}, which {self._decoder.name} lacks. It does not record "
                "its tokenizer, so `tokenizer` must be the one that it was made with."
            )
        return self._decoder.decode(ids) + (DOCUMENT_GAP if has_its_end else "")


class Passage:
    """The text from the first word after a place on, read as far as it is asked for. Past its end it starts again."""

    def __init__(self, corpus: Corpus, place: int, tokens: int, with_blank: bool) -> None:
        self._corpus, self._place = corpus, place
        self._read(tokens * corpus.places_per_token + 4 * _LONGEST_WORD)
        word = _WORD_START.search(self._held, 0, _LONGEST_WORD)
        self._skip = word.start() if word else 0
        if with_blank and self._skip and self._held[self._skip - 1] in " \t\n":
            self._skip -= 1

    def _read(self, places: int) -> None:
        corpus, self._places = self._corpus, places
        self._held = corpus.read(self._place, self._place + places)
        self._before_the_end = len(self._held)
        laps, rest = divmod(self._place + places, corpus.size)
        if laps:
            self._held += (corpus.read(0, corpus.size) * (laps - 1) if laps > 1 else "") + corpus.read(0, rest)

    def slice(self, begin: int, end: int) -> str:
        # A place is seldom less than a quarter of a character. The bound is for tokens that decode to nothing.
        while len(self._held) < self._skip + end and self._places < 64 * (end + _LONGEST_WORD):
            self._read(2 * self._places)
        return self._held[self._skip + begin : self._skip + end]

    def wraps(self, end: int) -> bool:
        return self._skip + end > self._before_the_end

    def exceeds_the_text(self, end: int) -> bool:
        return self._corpus.size <= self._places and len(self._corpus.read(0, self._corpus.size)) < end


@dataclasses.dataclass(frozen=True)
class Reading:
    """How the inputs are fetched and read."""

    options: ReadOptions
    choice: HubSettings
    timeout: float
    max_size: int
    out: str | None  # never to be one of the inputs


def open_corpora(inputs: Any, reading: Reading, tokenizer: Tokenizer, scratch: str) -> Weighted:
    """The corpora can be read for as long as the folder `scratch` is there."""
    if not isinstance(inputs, str | os.PathLike) and _is_prepared(inputs, reading):
        return _of_dataset(inputs, reading, tokenizer)
    given = as_paths_or_records(inputs)
    names = given if isinstance(given, storage.Paths) else []
    prepared = [name for name in names if _is_prepared(name, reading)]
    if prepared and len(names) > 1:
        raise TokenloomError(f"{prepared[0]} is a prepared dataset, which must be the only input. Write a blend.")
    if prepared:
        return _of_dataset(prepared[0], reading, tokenizer)
    urls = {}
    if names:
        given = storage.Paths(_downloaded(name, f"{scratch}/{n}", reading) for n, name in enumerate(names))
        urls = {path: name for path, name in zip(given, names, strict=True) if path != name}
    found = _inputs(given, reading)
    for number, input in enumerate(found):
        if isinstance(input, FileInput) and input.name in urls:
            found[number] = _Downloaded(input, urls[input.name])
    return [(_of_inputs(found, reading, f"{scratch}/text"), Fraction(1))]


class _Downloaded(Input):
    """A file that goes by the URL that it came from."""

    def __init__(self, file: FileInput, url: str) -> None:
        self.file, self.name, self.size, self.version = file, url, file.size, file.version

    @property
    def row_word(self) -> str:
        return self.file.row_word

    def read(self, options: ReadOptions, start: int = 0, stop: int | None = None) -> Iterator[RawBlock]:
        return self.file.read(options, start, stop)


def _downloaded(name: str, stem: str, reading: Reading) -> str:
    """The path of a web address's copy, which keeps its suffixes. Any other name stays as it is."""
    if not is_web_address(name):
        return name
    from tokenloom.storage.remote import download

    path = f"{stem}-" + re.sub(r"[^\w.]", "", storage.name(re.split("[?#]", name)[0]))[-40:]
    download(name, path, reading.timeout, reading.max_size)
    return path


def _path_of(name: str) -> str | None:
    """The file or folder that a name could stand for."""
    return None if is_web_address(name) or name.startswith(SCHEME) else storage.absolute(name)


def _is_prepared(given: object, reading: Reading) -> bool:
    is_said_to_be_raw = isinstance(given, str) and reading.options.input_format
    return not is_said_to_be_raw and is_tokenized(given, reading.options.fields[0].name)


def _of_dataset(given: Any, reading: Reading, tokenizer: Tokenizer) -> Weighted:
    from tokenloom.loading.load import load_node  # the config models are slow to import
    from tokenloom.tree.exclusions import without_excluded

    if reading.choice.config or reading.choice.revision:
        raise TokenloomError("`config` and `revision` pick a part of a Hugging Face dataset, and the input is not one.")
    dataset = without_excluded(load_node(given, split=reading.choice.split, mmap=False))
    recorded = tokenizers_of(dataset.shards)
    decoder, mix = dataset.tokenizer if recorded else tokenizer, dataset.mix()
    weighted = zip(mix.sources, mix.stages[0][1], strict=True)
    corpora: Weighted = [(TokenCorpus(each.name, each.stream, decoder), weight) for each, weight in weighted if weight]
    for corpus, _ in corpora:
        if not corpus.size:
            raise TokenloomError(f'"{corpus.name}" has no tokens. Give it weight 0, or use another dataset.')
    return corpora


def _inputs(inputs: Any, reading: Reading) -> list[Input]:
    options = reading.options
    paths = list(map(_path_of, inputs)) if isinstance(inputs, storage.Paths) else []
    entries = (path and not format_of(path) and storage.stat(path) for path in paths)
    if paths and not options.input_format and all(entry and not entry.is_folder for entry in entries):
        options = dataclasses.replace(options, input_format="text")  # a book or a program is plain text by any name
    found = resolve_inputs(inputs, options, reading.choice)
    out = reading.out and storage.file_id(reading.out)
    if any(isinstance(input, FileInput) and storage.file_id(input.name) == out for input in found.inputs):
        raise TokenloomError(f"{reading.out} is both an input and `out`. Write the prompts somewhere else.")
    if found.left_out:
        path, why = next(iter(found.left_out.items()))
        warn(f"Left out {path} ({why}){and_more(1, len(found.left_out))}.")
    return found.inputs


def _in_place(input: Input, options: ReadOptions) -> Extent | None:
    if isinstance(input, _Downloaded):
        input = input.file
    if not isinstance(input, FileInput) or input.format != "text" or input.size <= IN_PLACE_BYTES:
        return None
    head = storage.read_ends(input.name, content.HEAD_BYTES)[1]
    mark = text.utf8_start(text.encoding_of(head, options.encoding))
    if mark is None or compression.decompressor_for(head):
        return None
    content.refuse_all_but_text(input.name, head, options)
    return Extent(StoredFile(input.name, input.size, _UNMAPPED), mark, input.size - mark, is_raw=True)


def _documents(input: Input, options: ReadOptions) -> Generator[list[bytes], None, None]:
    """A block at a time, without the blank ones."""
    for _, block in read_blocks([input], options):
        yield [each for each in block.texts().cast("large_binary").to_pylist() if each and not each.isspace()]


def _of_inputs(found: list[Input], reading: Reading, path: str) -> Corpus:
    name = found[0].name + and_more(1, len(found))
    copy, gap = StoredFile(path, 0, _UNMAPPED), DOCUMENT_GAP.encode()
    extents: list[Extent] = []
    documents = 0
    with naming_failures(path), open(path, "wb") as file:
        for input in found:
            begin = file.tell()
            if extent := _in_place(input, reading.options):
                extents.append(extent)
                documents += 1
                file.write(gap)
            else:
                documents += _copy(input, reading, file)
            extents.append(Extent(copy, begin, file.tell() - begin, is_raw=False))
            if file.tell() > reading.max_size:
                warn(f"{name}: only the first {file.tell():,} bytes of text are used. Raise `max_size` for more.")
                break
    extents = [extent for extent in extents if extent.size]
    if not documents:
        raise TokenloomError(f"{name} is empty, or holds only white space. Give some text.")
    if documents == 1:  # a lone text wraps round with nothing put in
        extents[-1] = extents[-1]._replace(size=extents[-1].size - len(gap))
    return FileCorpus(name, extents)


def _copy(input: Input, reading: Reading, file: BinaryIO) -> int:
    """Each document with a gap after it, until the file is over the limit. Returns how many there were."""
    count, gap = 0, DOCUMENT_GAP.encode()
    with contextlib.closing(_documents(input, reading.options)) as blocks:
        for documents in blocks:
            # Stop at a document, not at a block: the size of blocks must not decide the prompts.
            starts = offsets_of([len(document) + len(gap) for document in documents])[:-1]
            taken = documents[: starts.searchsorted(reading.max_size - file.tell(), "right")]
            file.write(gap.join([*taken, b""]))
            count += len(taken)
            if file.tell() > reading.max_size:
                break
    return count

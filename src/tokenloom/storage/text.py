"""The one place where stored bytes become text. The standard library's `json.detect_encoding` names the encoding."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import BinaryIO, TextIO

from tokenloom.errors import TokenloomError
from tokenloom.storage.files import read_bytes

# What `json.detect_encoding` answers to a byte order mark. Its other answers are guesses from where NULs stand.
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_REST_OF_A_CHARACTER = re.compile(rb"[\x80-\xbf]{0,3}")

# Bytes that cannot be decoded become a surrogate, so that they spoil their own record and no other.
codecs.register_error("tokenloom-mark", lambda error: ("\udcff", getattr(error, "end", 0)))


def decode(data: bytes, errors: str = "strict") -> str:
    """The text of a whole file that a program reads, such as a config or a tokenizer."""
    return data.decode(json.detect_encoding(data), errors)


def read_text(path: str, limit: int, remedy: str = "Save it as UTF-8.") -> str:
    """Such a file's text, with LF for CRLF. A file of over `limit` bytes is refused unread."""
    data = read_bytes(path, limit)
    try:
        return decode(data).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise TokenloomError(f"{path}, line {line}: not UTF-8 text. {remedy}") from None


def open_text(stream: BinaryIO) -> TextIO:
    """The same for a file that is too large to hold. Line ends stay as they are."""
    encoding = json.detect_encoding(stream.read(4))
    stream.seek(0)
    return io.TextIOWrapper(stream, encoding, newline="")


def encoding_of(head: bytes, given: str | None) -> str:
    """The encoding of a user's text that starts with `head`: by its byte order mark, or as given, or else UTF-8."""
    if (detected := json.detect_encoding(head)) in _MARKED:
        return detected
    encoding = codecs.lookup(given or "utf-8").name.removesuffix("-sig")
    if encoding in _MARKED:  # named without its byte order, which Python would want from a mark
        return encoding + ("-be" if head.startswith(b"\0") else "-le")
    return encoding


def utf8_start(encoding: str) -> int | None:
    """The offset from which a file in this encoding is plain UTF-8. None if it has to be transcoded."""
    return {"utf-8": 0, "utf-8-sig": len(codecs.BOM_UTF8)}.get(encoding)


def to_utf8(buffers: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    """The same text in UTF-8, without a byte order mark. Bad bytes stay bad, for the reader to find in its record."""
    skip = utf8_start(encoding)
    if skip is not None:
        for buffer in buffers:
            yield buffer[skip:]
            skip = max(skip - len(buffer), 0)
        return
    decoder = codecs.getincrementaldecoder(encoding)("tokenloom-mark")
    for buffer in buffers:
        yield decoder.decode(buffer).encode(errors="surrogatepass")
    yield decoder.decode(b"", final=True).encode(errors="surrogatepass")


def unix_newlines(buffers: Iterator[bytes]) -> Iterator[bytes]:
    """CRLF and CR become LF, as in Python's text files."""
    after_cr = False
    for buffer in buffers:
        if buffer:
            rest = buffer.removeprefix(b"\n") if after_cr else buffer
            after_cr = buffer.endswith(b"\r")
            yield rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in rest else rest


def whole_characters(window: bytes, cut_before: bool, cut_after: bool) -> str:
    """The text of a window on UTF-8, without the characters that its edges cut. An error's `start` counts in it."""
    found = _REST_OF_A_CHARACTER.match(window) if cut_before else None
    skip = found.end() if found else 0
    try:
        return codecs.utf_8_decode(window[skip:], "strict", not cut_after)[0]
    except UnicodeDecodeError as error:
        error.start += skip
        raise

"""Tell from its first bytes that a file is not what its name or `input_format` says.

Such a file is an error as a whole. Read as records it would give documents of garbage, or a few bad records to skip.
"""

import json
import re
from typing import NamedTuple

from tokenloom import storage
from tokenloom.errors import TokenloomError
from tokenloom.settings import ReadSettings
from tokenloom.spelling import option
from tokenloom.storage import compression, text

HEAD_BYTES = 4096


class Signature(NamedTuple):
    pattern: bytes
    kind: str
    remedy: str
    input_format: str | None = None  # that reads it


_UNPACK = "Unpack it, and name the folder."
_LEAVE_OUT = "Extract its text, or leave it out."
_SIGNATURES = (
    Signature(rb".{257}ustar(?:  )?\x00", "a tar archive", _UNPACK),
    Signature(
        rb"PK\x03\x04.*(?:\[Content_Types\]\.xml|opendocument|xl/|word/)",
        "a spreadsheet or an office document",
        "Save it as CSV or plain text.",
    ),
    Signature(rb"PK(?:\x03\x04|\x05\x06)", "a zip archive", _UNPACK),
    Signature(rb"7z\xbc\xaf\x27\x1c", "a 7z archive", _UNPACK),
    Signature(rb"Rar!\x1a\x07", "a RAR archive", _UNPACK),
    Signature(rb"\x04\x22\x4d\x18", "compressed with LZ4", "Unpack it with `lz4 -d`."),
    Signature(rb"%PDF-\d\.\d\s", "a PDF", _LEAVE_OUT),
    Signature(rb"\x89PNG\r|\xff\xd8\xff", "an image", "Leave it out."),
    Signature(rb"PAR1\x15", "Parquet", 'Pass `input_format="parquet"`.', "parquet"),
    Signature(rb"ARROW1\x00|\xff{4}..\x00\x00", "Arrow", 'Pass `input_format="arrow"`.', "arrow"),
)
HOLD_NO_TEXT = ("an image", "binary")  # of the kinds that `binary_kind` tells
_ANY_SIGNATURE = re.compile(b"|".join(b"(%s)" % each.pattern for each in _SIGNATURES), re.DOTALL)
# Those that no text uses. Tabs, line and page ends, backspace, escape and the separators of tables are not among them.
_CONTROLS = bytes([0, *range(2, 7), *range(14, 26)])
_STRAY_CONTROLS = 3
_TEXT_BYTES_PER_CONTROL = 50  # in random bytes, one in 13 is one
_LONG_ENOUGH_TO_TELL = 256


def head_of(path: str) -> bytes:
    """The first bytes of a file's content, unpacked."""
    with storage.open_stream(path) as file:
        return compression.peek(compression.unpacked(file, HEAD_BYTES), HEAD_BYTES)[0]


def binary_kind(head: bytes, settings: ReadSettings) -> str | None:
    """What the file is, if it is not text."""
    if signature := _signature_of(head):
        return signature.kind
    return "binary" if _is_full_of_controls(head, settings) else None


def refuse_other_kinds(path: str, head: bytes, input_format: str | None = None) -> None:
    """For a file that is to be read in this format."""
    storage.refuse_lfs_pointer(path, head)
    signature = _signature_of(head)
    if signature and (signature.input_format is None or signature.input_format != input_format):
        raise TokenloomError(f"{path} is {signature.kind}. {signature.remedy}")


def refuse_all_but_text(path: str, head: bytes, settings: ReadSettings) -> None:
    refuse_other_kinds(path, head)
    if _is_full_of_controls(head, settings):
        if compression.decompressor_for(head):
            raise TokenloomError(f"{path} was compressed twice. Unpack it once.")
        by_its_nuls = json.detect_encoding(head)
        encoding = option("encoding", by_its_nuls)
        if not by_its_nuls.endswith(("-le", "-be")):
            encoding = '`encoding="utf-16-le"`, utf-16-be or utf-32-le'
        raise TokenloomError(
            f"{path} is binary, not text: it is full of NULs or other control bytes. Leave it out; or if it is "
            f"UTF-16 or UTF-32 without a byte order mark, pass {encoding}."
        )


def _signature_of(head: bytes) -> Signature | None:
    found = _ANY_SIGNATURE.match(head, 0, HEAD_BYTES)
    return _SIGNATURES[found.lastindex - 1] if found and found.lastindex else None


def _is_full_of_controls(head: bytes, settings: ReadSettings) -> bool:
    """A few do not make a text binary, and nor do those that the user divides it at."""
    head = head[:HEAD_BYTES]
    if len(head) - len(head.translate(None, _CONTROLS)) <= _STRAY_CONTROLS:
        return False
    utf8 = b"".join(text.to_utf8(iter([head]), text.encoding_of(head, settings.encoding)))
    controls = _CONTROLS.translate(None, f"{settings.separator}{settings.delimiter}".encode(errors="ignore"))
    count = len(utf8) - len(utf8.translate(None, controls))
    if count <= _STRAY_CONTROLS + len(utf8) // _TEXT_BYTES_PER_CONTROL:
        return False
    # In UTF-16 and UTF-32, every other byte names the script.
    even, odd = (len(half.translate(None, controls)) / len(half) for half in (utf8[::2], utf8[1::2]))
    is_wide = min(even, odd) < 1 / 4 and max(even, odd) >= 1 / 3
    return is_wide or len(utf8) >= _LONG_ENOUGH_TO_TELL or "\ufffd" in utf8.decode(errors="replace")

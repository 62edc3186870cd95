"""What a reader is asked for: which fields of each record, and by which settings."""

import codecs
import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from tokenloom.errors import TokenloomError, check_choice
from tokenloom.hazards import Allowed
from tokenloom.inputs.formats import INPUT_FORMATS
from tokenloom.inputs.shard_bounds import BLOCK_BYTES
from tokenloom.settings import ReadSettings, Settings, flag_of
from tokenloom.settings.declare import values_of
from tokenloom.settings.inputs import QUOTINGS, FileSettings

TEXT = "text"  # the role of a document's plain text


class Field(NamedTuple):
    """One field of each record, which becomes one column of a block."""

    role: str  # what it is for, such as "text" or "messages": the column's name
    name: str  # what the user's records call it; with dots if it is nested
    is_text: bool = False  # if so it must be a string, and comes in an Arrow array. Any other comes as it is
    is_optional: bool = False  # if so, a record without it reads as if it were null
    is_extra: bool = False  # if so, reading it moves no shard's end, and plans do not list it
    stored_as: Literal["found", "text"] | None = None  # if set, it comes in an `ArrowColumn` of that type
    is_only_watched: bool = False  # if so, it decides a warning and nothing that is stored

    @classmethod
    def text(cls, name: str) -> Self:
        return cls(TEXT, name, is_text=True)

    @classmethod
    def whole_record(cls) -> Self:
        return cls("record", "", is_optional=True)

    @classmethod
    def named_in(cls, settings: Settings, role: str, is_optional: bool = False) -> Self:
        """The field that the setting `<role>_field` names."""
        return cls(role, getattr(settings, f"{role}_field"), is_optional=is_optional)

    @property
    def key(self) -> str:
        """Of its column in a block. Users name the stored ones, so those are set apart."""
        return f"stored {self.role}" if self.stored_as else self.role

    @property
    def setting(self) -> str:
        """The one that names it."""
        return f"{self.role}_field"

    @property
    def flag(self) -> str:
        """That setting, as plans record it."""
        return flag_of(self.setting)


@dataclass(frozen=True, kw_only=True)
class ReadOptions(ReadSettings):
    fields: tuple[Field, ...] = (Field.text(Settings.text_field),)  # a record is empty if its first field is
    block_bytes: int = BLOCK_BYTES
    enough_records: int | None = None  # a hint that the reader may be stopped after so many
    takes_structs: bool = False  # if so, the whole record may come as an `ArrowColumn`, where that is quicker

    @classmethod
    def of(cls, settings: FileSettings, **others: Any) -> Self:
        return cls(**values_of(ReadSettings, settings), **others)

    def __post_init__(self) -> None:
        check_choice("document_per", self.document_per, ("file", "line", "paragraph"))
        if self.input_format is not None:
            check_choice("input_format", self.input_format, INPUT_FORMATS)
        if self.quoting is not None:
            check_choice("quoting", self.quoting, QUOTINGS)
        if self.delimiter is not None and not re.fullmatch(r'[^"\r\n]+', self.delimiter):
            raise TokenloomError("`delimiter` must not be empty, nor hold a quote or a line end.")
        if self.separator is not None and (not self.separator or self.document_per != "file"):
            raise TokenloomError("`separator` must not be empty, and cannot be combined with `document_per`.")
        if self.column_names is not None and not any(self.named_columns):
            raise TokenloomError('`column_names` needs a name for each column, as in `column_names="id,text"`.')
        Allowed(self.allow)  # refuses an unknown name
        if self.encoding is not None:
            try:
                "".encode(codecs.lookup(self.encoding).name)
            except LookupError:
                raise TokenloomError(f'Unknown encoding "{self.encoding}". Try utf-8, latin-1 or cp1252.') from None

    @property
    def named_columns(self) -> list[str]:
        """`column_names` as a list, however it was given."""
        names = self.column_names or []
        return [str(name).strip() for name in (names.split(",") if isinstance(names, str) else names)]

    @property
    def wants_only_text(self) -> bool:
        """And perhaps fields to store beside it, which need no Python object either."""
        return self.fields[0].is_text and all(field.stored_as for field in self.fields[1:])

    @property
    def main_fields(self) -> tuple[Field, ...]:
        return tuple(field for field in self.fields if not field.is_extra)

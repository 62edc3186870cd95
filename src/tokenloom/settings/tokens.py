"""Settings that say how a record becomes tokens."""

from dataclasses import dataclass
from typing import Any

from tokenloom.settings.declare import setting
from tokenloom.storage import PathLike

TOKENIZER_HELP = "A hub name (NAME or NAME@REVISION), a folder, a tokenizer.json, a character vocabulary, or bytes."


def _field(help: str) -> Any:
    return setting(None, help=help, metavar="FIELD")


@dataclass(frozen=True, kw_only=True)
class TokenSettings:
    """The text, the tokenizer and its markers."""

    tokenizer: PathLike | Any | None = setting(None, help=TOKENIZER_HELP, metavar="NAME")
    text_field: str = setting(
        "text", help="The field or column of the text; meta.text for a nested one.", metavar="FIELD"
    )
    bos: bool | None = setting(
        None, help="Start each document with BOS.  [default: if the tokenizer would]", flag_type=bool | None
    )
    eos: bool | None = setting(
        None, help="End each document with EOS.  [default: yes, except chat and ids]", flag_type=bool | None
    )
    eos_token: str | None = setting(None, help="In place of the configured one.", metavar="TOKEN")
    parse_special_tokens: bool = setting(False, help="Read special tokens in the text as such, and not as text.")


@dataclass(frozen=True, kw_only=True)
class RecordSettings:
    """Records that are not plain text. Which of these are given decides the recipe."""

    ids_field: str | None = _field("Ready token ids, used as they are.")
    messages_field: str | None = _field("A conversation; loss falls on the assistant's turns.")
    tools_field: str | None = _field("A conversation's tool definitions.")
    chat_template: PathLike | None = setting(None, help="In place of the tokenizer's.", metavar="FILE")
    prompt_field: str | None = _field("Text that takes no loss, followed by --completion-field.")
    completion_field: str | None = _field("Text that takes the loss.")
    spans_field: str | None = _field("[first, last] characters of the text that take no loss.")

"""Settings that say how a record becomes tokens."""

import datetime
from collections.abc import Mapping, Sequence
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
    as_transformers: bool = setting(False, help="Give AutoTokenizer's ids where they differ from tokenizer.json's.")


@dataclass(frozen=True, kw_only=True)
class RecordSettings:
    """Records that are not plain text. Which of these are given decides the recipe."""

    messages_field: str | None = _field("A conversation; loss falls on the assistant's turns.")
    prompt_field: str | None = _field("Text or messages that take no loss. Several, as in a,b, are joined.")
    completion_field: str | None = _field("Text or messages that follow the prompt and take the loss.")
    chosen_field: str | None = _field("The better answer of a preference pair.")
    rejected_field: str | None = _field("The worse answer of a preference pair.")
    spans_field: str | None = _field("[first, last] characters of the text that take no loss.")
    ids_field: str | None = _field("Ready token ids, used as they are.")
    labels_field: str | None = _field("The ready ids again, with -100 for those that take no loss.")
    mask_field: str | None = _field("For each ready id, 1 if it takes loss and 0 if not.")
    chat: bool = setting(False, help="Put a prompt and its answer through the chat template.")
    tools_field: str | None = _field("A conversation's tool definitions.")
    system_field: str | None = _field("A conversation's system prompt.")
    system: str | None = setting(None, help="The system prompt of conversations that have none.", metavar="TEXT")
    train_on: str = setting(
        "all",
        help="Which of the assistant's turns take loss; each makes a document of every one.",
        metavar="all|last|each",
    )
    prompts_only: bool = setting(
        False, help="Store the prompt up to the header of its answer, and the answer as the column answer."
    )
    chat_template: PathLike | None = setting(None, help="In place of the tokenizer's.", metavar="FILE")
    template_arg: Mapping[str, Any] | Sequence[str] | None = setting(
        None,
        help="A variable for the chat template, such as enable_thinking=false. May be repeated.",
        metavar="NAME=VALUE",
        flag_type=list[str] | None,
    )
    template_date: datetime.date | str | None = setting(
        None, help="The date for a chat template that prints today's.", metavar="YYYY-MM-DD"
    )

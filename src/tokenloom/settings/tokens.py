"""Settings that say how a record becomes tokens."""

import datetime
from collections.abc import Mapping, Sequence
from typing import Any

from tokenloom.settings.declare import declared, setting
from tokenloom.storage import PathLike

TokenizerLike = PathLike | Any

TOKENIZER_HELP = "A hub name (NAME or NAME@REVISION), a folder, a tokenizer.json, a character vocabulary, or bytes."
_ONE_FIELD = 'Only `prompt_field` takes several fields, as in `prompt_field="instruction,input"`.'


def _field(help: str) -> Any:
    return setting(None, help, "FIELD", if_repeated=_ONE_FIELD)


@declared
class TokenSettings:
    """The text, the tokenizer and its markers."""

    tokenizer: TokenizerLike | None = setting(None, TOKENIZER_HELP, "NAME", key_type=Any)
    text_field: str = setting(
        "text", "The field or column of the text; meta.text for a nested one.", "FIELD", if_repeated=_ONE_FIELD
    )
    bos: bool | None = setting(None, "Start each document with BOS.  [default: if the tokenizer would]")
    eos: bool | None = setting(None, "End each document with EOS.  [default: yes, except chat and ids]")
    eos_token: str | None = setting(None, "The token that ends a document, in place of the tokenizer's.", "TOKEN")
    parse_special_tokens: bool = setting(False, "Read special tokens in the text as such, and not as text.")
    as_transformers: bool = setting(False, "Give AutoTokenizer's ids where they differ from tokenizer.json's.")


@declared
class RecordSettings:
    """Records that are not plain text. Which of these are given decides the recipe."""

    messages_field: str | None = _field("A conversation; loss falls on the assistant's turns.")
    prompt_field: str | None = _field("Text or messages that take no loss. Several, as in a,b, are joined.")
    completion_field: str | None = _field("Text or messages that follow the prompt and take the loss.")
    chosen_field: str | None = _field("The better answer of a preference pair.")
    rejected_field: str | None = _field("The worse answer of a preference pair.")
    spans_field: str | None = _field("[first, last] characters of the text that take no loss.")
    ids_field: str | None = _field("Ready token ids, which are used as they are and need no tokenizer.")
    labels_field: str | None = _field("The ready ids again, with -100 for those that take no loss.")
    mask_field: str | None = _field("For each ready id, 1 if it takes loss and 0 if not.")
    chat: bool = setting(False, "Put a prompt and its answer through the chat template.")
    tools_field: str | None = _field("A conversation's tool definitions.")
    system_field: str | None = _field("A conversation's system prompt.")
    system: str | None = setting(None, "The system prompt of conversations that have none.", "TEXT")
    train_on: str = setting(
        "all",
        "Which of the assistant's turns take loss; each makes a document of every one.",
        choices=("all", "last", "each"),
    )
    prompts_only: bool = setting(
        False, "Store the prompt up to the header of its answer, and the answer as the column answer."
    )
    chat_template: PathLike | None = setting(
        None, "A Jinja file to use in place of the tokenizer's template.", "FILE", key_type=str | None
    )
    template_arg: Mapping[str, Any] | Sequence[str] | None = setting(
        None,
        "A variable for the chat template, such as enable_thinking=false.",
        "NAME=VALUE",
        repeatable=True,
        key_type=dict[str, Any] | list[str] | str | None,
    )
    template_date: datetime.date | str | None = setting(
        None, "The date for a chat template that prints today's.", "YYYY-MM-DD"
    )

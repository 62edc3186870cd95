"""The texts of a benchmark's item: what its fields hold, with the choices of a question set apart."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

_LETTERINGS = ["a b c d e f g h i j", "1 2 3 4 5 6 7 8 9 10", "i ii iii iv v vi vii viii ix x"]
_LABEL = re.compile(r"(?<!\S)[(\[]?([a-j]|10|[1-9]|[ivx]{1,4})[.:)\]](?!\S)", re.IGNORECASE)
_SECOND_LABEL = re.compile(r"[.:)\]](?<=[bB2iI].)\s")  # a quick first look
_LONGEST_WITH_CHOICES = 2000  # characters. A longer text with a numbered list is a page, and not a question


class ItemText(NamedTuple):
    text: str
    is_listed: bool  # it is one of several in its field, as a choice is


def texts_of_item(values: list[Any]) -> list[ItemText]:
    """The texts in a record's fields, without the letters of its choices, which a copy may write in another way."""
    texts: list[ItemText] = []
    for value in values:
        parts = [value] if isinstance(value, str) else list(texts_in(value))
        if len(parts) == 1:
            question, *choices = _cut_at_labels(parts[0])
            texts.append(ItemText(question, False))
            texts += [ItemText(choice, True) for choice in choices]
        elif parts:
            texts += (ItemText(part, True) for part in _without_labels(parts))
    if len(texts) > 2 and not texts[-1].is_listed and len(texts[-1].text) == 1:
        texts.pop()  # the right choice's letter or number
    return texts


def texts_in(value: Any) -> Iterator[str]:
    """Every text and number in a field, however deep: a list of choices, say, or a conversation."""
    if isinstance(value, str | int | float):
        yield str(value)
    elif isinstance(value, bytes):
        yield value.decode(errors="replace")
    elif isinstance(value, Mapping):
        # Some benchmarks list the letters of their choices under this key, beside the choices' text.
        yield from texts_in([each for key, each in value.items() if key != "label" or "text" not in value])
    elif isinstance(value, Sequence | np.ndarray):
        for each in value:
            yield from texts_in(each)


def _without_labels(choices: list[str]) -> list[str]:
    labels = [_LABEL.match(choice) for choice in choices]
    return [
        choice[label.end() :] if label and all(labels) else choice
        for choice, label in zip(choices, labels, strict=True)
    ]


def _cut_at_labels(text: str) -> list[str]:
    """A question and the choices that follow it in the same text, if there are any."""
    if len(text) > _LONGEST_WITH_CHOICES or not _SECOND_LABEL.search(text):
        return [text]
    found, longest = list(_LABEL.finditer(text)), list[re.Match[str]]()
    for lettering in map(str.split, _LETTERINGS):
        labels: list[re.Match[str]] = []
        for label in found:
            if label[1].lower() == lettering[0] and len(labels) == 1:
                labels = [label]  # the one before ended a sentence of the question
            elif len(labels) < len(lettering) and label[1].lower() == lettering[len(labels)]:
                labels.append(label)
        longest = max(longest, labels, key=len)
    # Two numbers with full stops may well be the ends of sentences.
    if len(longest) < 2 or (len(longest) == 2 and longest[0][0] == "1.") or not longest[0].start():
        return [text]
    cuts = [0, *(cut for label in longest for cut in label.span()), len(text)]
    return [text[begin:end] for begin, end in zip(cuts[::2], cuts[1::2], strict=True)]

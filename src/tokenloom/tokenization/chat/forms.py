"""Most conversations are rendered as a form: fixed text for their roles, with each message's content put in.

To learn when that is certain, the template is run once on stand-ins for the contents. A stand-in can be joined to other
text and written out, and it notes a few simple questions, such as whether it holds "</think>". Any other use ends the
attempt. So for contents that give the same answers the template would take the same steps, and need not be run.
"""

import itertools
import operator
import re
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from tokenloom.errors import RecordError
from tokenloom.tokenization.chat.template import ChatTemplate, Message, Rendering

Condition = tuple[int, Callable[[str], bool]]  # the number of a message, and what must hold for its content


class _WasRead(BaseException):
    """The template wants to know more than a stand-in can say. It is no `Exception`, since Jinja swallows some."""


class _Text:
    """Stands for a string that is joined from fixed texts and the contents of messages, given by their numbers."""

    def __init__(self, *parts: str | int) -> None:
        self._parts = parts

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise _WasRead

    # Python looks operators up on the type, without `__getattr__`. And `isinstance` asks for `__class__`.
    __getattr__ = __str__ = __repr__ = __format__ = __hash__ = __bool__ = __int__ = __float__ = __index__ = _refuse
    __len__ = __iter__ = __reversed__ = __getitem__ = __contains__ = __mul__ = __rmul__ = __mod__ = __rmod__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __class__ = str  # type: ignore[assignment]

    def __add__(self, other: object) -> "_Text":
        return _Text(*self._parts, *_parts_of(other))

    def __radd__(self, other: object) -> "_Text":
        return _Text(*_parts_of(other), *self._parts)


def _parts_of(text: Any) -> tuple[str | int, ...]:
    if type(text) is str:
        return (text,)
    if type(text) in (_Text, _Content):
        return tuple(text._parts)
    raise _WasRead


class _Content(_Text):
    """Stands for one message's content. It answers as ordinary text would, and notes each answer as a condition."""

    def __init__(self, number: int, conditions: list[Condition]) -> None:
        super().__init__(number)
        self._number, self._conditions = number, conditions

    def _assume(self, holds: Callable[[str], bool]) -> None:
        self._conditions.append((self._number, holds))

    def _answer_no(self, question: Callable[[str, str], bool], text: object) -> bool:
        if type(text) is not str:
            raise _WasRead
        self._assume(lambda content: not question(content, text))
        return False

    def _stay_whole(self, strip: Callable[[str, str | None], str], characters: object) -> "_Content":
        if characters is not None and type(characters) is not str:
            raise _WasRead
        self._assume(lambda content: strip(content, characters) == content)
        return self

    def __bool__(self) -> bool:
        return not self._answer_no(operator.eq, "")

    def __eq__(self, text: object) -> bool:
        return self._answer_no(operator.eq, text)

    def __ne__(self, text: object) -> bool:
        return not self._answer_no(operator.eq, text)

    __hash__ = _Text._refuse  # to define `__eq__` would remove it

    def __contains__(self, text: object) -> bool:
        return self._answer_no(operator.contains, text)

    def startswith(self, text: object, /) -> bool:
        return self._answer_no(str.startswith, text)

    def endswith(self, text: object, /) -> bool:
        return self._answer_no(str.endswith, text)

    def strip(self, characters: object = None, /) -> "_Content":
        return self._stay_whole(str.strip, characters)

    def lstrip(self, characters: object = None, /) -> "_Content":
        return self._stay_whole(str.lstrip, characters)

    def rstrip(self, characters: object = None, /) -> "_Content":
        return self._stay_whole(str.rstrip, characters)


class Form:
    """What a template writes round the contents of messages that are like these in all else.

    The content of each is a tracer: one character that the template does not write itself.
    """

    def __init__(self, template: ChatTemplate, messages: list[Message]) -> None:
        self._template = template
        tracers = [message["content"] for message in messages]
        text, regions = template.render_with_regions(messages)
        self._stretches = re.split(f"([{''.join(set(tracers))}])", text)
        self.has_each_once = self._stretches[1::2] == tracers
        places = list(itertools.accumulate(map(len, self._stretches)))[:-1:2]  # of the tracers
        self._regions = [(begin, end, bisect_left(places, begin), bisect_left(places, end)) for begin, end in regions]
        self._conditions = None if template.can_see_marks else _conditions_for(template, messages, (text, regions))

    def filled(self, contents: list[str]) -> Rendering:
        """With these contents in the place of the tracers."""
        stretches = self._stretches.copy()
        stretches[1::2] = contents
        added = [0, *itertools.accumulate([len(content) - 1 for content in contents])]
        regions = [(begin + added[first], end + added[last]) for begin, end, first, last in self._regions]
        text = "".join(stretches)
        return text, self._template.without_blanks(text, regions)

    def is_certain_for(self, contents: list[str]) -> bool:
        """Whether the template is known to give just what `filled` does."""
        return self._conditions is not None and all(holds(contents[number]) for number, holds in self._conditions)


def _conditions_for(template: ChatTemplate, messages: list[Message], rendering: Rendering) -> list[Condition] | None:
    """Those under which other contents are rendered as the tracers are. None if that cannot be told."""
    conditions: list[Condition] = []
    stand_ins = [message | {"content": _Content(number, conditions)} for number, message in enumerate(messages)]
    try:
        texts = [each if isinstance(each, _Text) else str(each) for each in template.emitted(stand_ins)]
        parts = [part for text in texts for part in _parts_of(text)]
    except (_WasRead, RecordError):
        return None
    numbers = [part for part in parts if isinstance(part, int)]
    pieces = [messages[part]["content"] if isinstance(part, int) else part for part in parts]
    return conditions if numbers == list(range(len(messages))) and template.regions_in(pieces) == rendering else None

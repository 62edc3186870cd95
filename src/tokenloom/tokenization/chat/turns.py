"""Find the assistant's turns in a rendered conversation, or say that it cannot be done.

A turn is what the template emits for an assistant message, less the role header before it and whatever follows its
end-of-turn token. Both are learned from a made-up conversation. Every result is then checked a second way: the
conversation is rendered again with a tracer in each message, and only the assistant's may land in a turn.

Tracers are noncharacters that are put into a copy of the messages. Its rendering shows what became of each part.
The second rendering is spared if the first equals that of bare tracers in the same roles, with each message put in.
Where that is certain beforehand (`forms.py`), so is the first.
"""

import contextlib
import itertools
import re
from typing import Any, NamedTuple

from tokenloom.errors import RecordError, TokenloomError
from tokenloom.tokenization.chat.forms import Form
from tokenloom.tokenization.chat.template import ChatTemplate, Message, Rendering, Span

OTHERS, OWN, REASONING, THINK_BLOCK = "\ufdd2", "\ufdd3", "\ufdd5", "\ufdd6"
PROBE = [{"role": "user", "content": OTHERS}, {"role": "assistant", "content": OWN}] * 2
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_REMEDY = "Pass a `chat_template` with {% generation %} ... {% endgeneration %} round the assistant's text."
_LONGEST_END_TOKEN = 64
_PLAIN_KEYS = {"role", "content", "weight"}
_REMEMBERED_FORMS = 256


def is_trained(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight") != 0)


class Traced(NamedTuple):
    messages: list[Message]
    tracers: str  # all that were put in

    def lost_in(self, text: str) -> set[str]:
        """The kinds of tracer of which a rendering lacks some."""
        return {tracer for tracer in set(self.tracers) if text.count(tracer) < self.tracers.count(tracer)}


def trace(messages: list[Message]) -> Traced:
    """A copy of the messages with a tracer in each part that a rendering must keep.

    Reasoning is traced only where it is to be trained on: many templates rightly drop that of earlier turns.
    So is the text beside a tool call, which gpt-oss takes for reasoning.
    """
    copies, tracers = [], []
    for message in messages:
        copy = message.copy()
        content = message["content"]
        if content and message["role"] != "assistant":
            tracers.append(OTHERS)
            # Qwen 3 knows a tool's result by the tag that ends it, so that tag must stay last.
            end = content.rfind("</") if content.endswith(">") and "</" in content else len(content)
            copy["content"] = content[:end] + OTHERS + content[end:]
        elif content and (is_trained(message) or "tool_calls" not in message):
            tracers.append(OWN)
            copy["content"] = content + OWN
        if is_trained(message):
            if isinstance(reasoning := message.get("reasoning_content"), str) and reasoning.strip():
                tracers.append(REASONING)
                copy |= dict.fromkeys(message.keys() & REASONING_KEYS, reasoning + REASONING)
            if "</think>" in content and content.partition("</think>")[0].replace("<think>", "").strip():
                tracers.append(THINK_BLOCK)
                copy["content"] = copy["content"].replace("</think>", THINK_BLOCK + "</think>", 1)
        copies.append(copy)
    return Traced(copies, "".join(tracers))


class FoundTurns(NamedTuple):
    text: str
    spans: list[Span]  # of all the assistant's turns
    trained: list[Span]  # those of them that take loss
    lost: set[str]  # the kinds of tracer that did not reach the text


def _unknown(reason: str) -> RecordError:
    return RecordError(f"the loss mask cannot be established: {reason}.", _REMEDY)


class TurnFinder:
    def __init__(self, template: ChatTemplate, special: re.Pattern[str], bare: ChatTemplate) -> None:
        """`bare` is the same template without the user's variables."""
        self.template, self._special = template, special
        self._forms: dict[tuple[Any, ...], Form | None] = {}
        if template.has_tags:
            return
        try:
            text, regions = template.render_with_regions(PROBE)
            asked = template.render(PROBE[:1], add_generation_prompt=True)
        except RecordError as error:
            raise TokenloomError(f"On a plain conversation, {error}") from error
        turns = [text[begin:end] for begin, end in regions]
        if len(turns) != 2 or any(turn.count(OWN) != 1 or OTHERS in turn for turn in turns):
            raise TokenloomError(f"The assistant's turns cannot be found in this chat template. {_REMEDY}")
        leads, tails = zip(*(turn.split(OWN) for turn in turns), strict=True)
        # The model is to write all that follows the generation prompt, an empty thinking block for example.
        # A variable may put that block into the prompt. A turn that does reason then has only the bare prompt's header.
        before = text[: regions[0][0]]
        self._headers = _header_in(asked, before) + sorted(leads, key=len)
        with contextlib.suppress(RecordError):
            self._headers += _header_in(bare.render(PROBE[:1], add_generation_prompt=True), before)
        closing = self._closing(tails[0], before_user=text.partition(OTHERS)[0])
        self._closing_size = len(closing)
        self._long_tails = [tail.rstrip() for tail in tails if tail.startswith(closing) and tail.rstrip() != closing]

    def find(self, messages: list[Message], tools: Any = None) -> FoundTurns:
        form, contents = None if tools else self._form_of(messages), [each["content"] for each in messages]
        filled = form.filled(contents) if form else None
        text, regions = filled if filled and form and form.is_certain_for(contents) else self._render(messages, tools)
        is_verbatim = (text, regions) == filled
        places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        wanted = [is_trained(messages[place]) for place in places]
        tags_decide = self.template.has_tags and all(wanted)
        if self.template.has_tags and len(regions) > len(places):
            regions = _joined_where_they_touch(regions)
        if not regions or (len(regions) != len(places) and not tags_decide):
            raise _unknown(f"the chat template shows {len(regions)} turns for {len(places)} assistant messages")
        lost = set() if is_verbatim else self._trace(trace(messages), tools)
        if not self.template.has_tags:
            headers: dict[str, list[str]] = {"user": self._headers}
            limits = [begin for begin, _ in regions[1:]] + [len(text)]
            for number, (place, (begin, end)) in enumerate(zip(places, regions, strict=True)):
                role = messages[place - 1]["role"] if place else ""
                if role not in headers:
                    headers[role] = self._headers_after(messages[:place], tools, text, begin, end)
                start = self._start(text, begin, end, role, headers[role])
                regions[number] = start, self._end(text, start, end, limits[number])
        trained = regions if tags_decide else list(itertools.compress(regions, wanted))
        return FoundTurns(text, regions, trained, lost)

    def _render(self, messages: list[Message], tools: Any) -> Rendering:
        text, regions = self.template.render_with_regions(messages, tools)
        if self.template.can_see_marks and text != self.template.render(messages, tools=tools):
            raise _unknown("the chat template reworks the text of whole turns")
        return text, regions

    def _form_of(self, messages: list[Message]) -> Form | None:
        """None if the messages hold more than text, or if bare tracers in their place fail the check."""
        if not all(map(_PLAIN_KEYS.issuperset, messages)):
            return None
        outline = tuple([(each["role"], repr(each.get("weight")), *each) for each in messages])
        try:
            return self._forms[outline]
        except KeyError:
            if len(self._forms) >= _REMEMBERED_FORMS:
                self._forms.clear()
            return self._forms.setdefault(outline, self._learn_form(messages))

    def _learn_form(self, messages: list[Message]) -> Form | None:
        bare = [each | {"content": OWN if each["role"] == "assistant" else OTHERS} for each in messages]
        try:
            self._trace(Traced(bare, "".join(each["content"] for each in bare)), None)
            form = Form(self.template, bare)
        except RecordError:
            return None
        return form if form.has_each_once else None

    def _trace(self, traced: Traced, tools: Any) -> set[str]:
        """The tracers that are lost. Raises if a message's text lands on the wrong side of the mask."""
        if self.template.has_tags:  # they may mean to leave a turn out
            return traced.lost_in(self.template.render(traced.messages, tools=tools))
        text, regions = self.template.render_with_regions(traced.messages, tools)
        spoken = "".join([text[begin:end] for begin, end in regions])
        if OTHERS in spoken:
            raise _unknown("the chat template writes another role's text within an assistant turn")
        if spoken.count(OWN) != text.count(OWN):
            raise _unknown("the chat template writes the assistant's text outside its turn")
        return traced.lost_in(text)

    def _closing(self, tail: str, before_user: str) -> str:
        """What ends a turn: the tail, less any start of the next user's header."""
        for end in [found.end() for found in self._special.finditer(tail)] or [0]:
            is_eos = (eos := self.template.variables.get("eos_token")) and tail[:end].endswith(eos)
            if is_eos or before_user.rstrip().endswith(tail[end:].strip()):
                return tail[:end]
        return tail.rstrip()

    def _headers_after(self, earlier: list[Message], tools: Any, text: str, begin: int, end: int) -> list[str]:
        """What may open a turn after these messages. After a tool's, DeepSeek writes a closing mark and no header."""
        with contextlib.suppress(RecordError):
            asked = self.template.render(earlier, add_generation_prompt=True, tools=tools)
            if begin <= len(asked) < end and text.startswith(asked):
                header = asked[begin:]  # an empty one fits any turn, so it is tried last
                return [header, *self._headers] if header else [*self._headers, header]
        return self._headers

    def _start(self, text: str, begin: int, end: int, role_before: str, headers: list[str]) -> int:
        if role_before in ("", "system") and headers is self._headers:  # the template's preamble may stand before it
            visible = [each for each in self._headers if self._special.search(each) and each in text[begin:end]]
            if not visible and not any(each.strip() and text.startswith(each, begin) for each in self._headers):
                raise _unknown("the assistant speaks first, and the start of its turn is not marked")
            begin = min((text.index(each, begin) for each in visible), default=begin)
        for header in headers:
            if text.startswith(header, begin, end):
                return begin + len(header)
        raise RecordError(
            "the loss mask cannot be established: an assistant turn lacks its usual header.",
            "If it reasons, and the template's prompt rules that out, switch reasoning on for its record, as in "
            f'"chat_template_kwargs": {{"enable_thinking": true}}. If not: {_REMEDY}',
        )

    def _end(self, text: str, start: int, end: int, limit: int) -> int:
        turn = text[start:end].rstrip()
        for tail in self._long_tails:
            if turn.endswith(tail):
                turn = turn[: len(turn) - len(tail) + self._closing_size]
                break
        last_tokens: list[str] = self._special.findall(turn, max(len(turn) - _LONGEST_END_TOKEN, 0))
        if not (last_tokens and turn.endswith(last_tokens[-1])):
            # No end-of-turn token. The one that comes next serves: the next role's (GLM), or an EOS after the loop.
            following = self._special.search(text, end, limit)
            if following and not text[end : following.start()].strip():
                return following.end()
        return start + len(turn)


def _header_in(asked: str, before: str) -> list[str]:
    """What a generation prompt adds to the text `before` a turn, if it adds anything."""
    return [asked[len(before) :]] if asked.startswith(before) and asked != before else []


def _joined_where_they_touch(regions: list[Span]) -> list[Span]:
    """Regions that touch become one: a template may have tags round a turn, and others round its end token."""
    joined = regions[:1]
    for begin, end in regions[1:]:
        if begin == joined[-1][1]:
            joined[-1] = joined[-1][0], end
        else:
            joined.append((begin, end))
    return joined

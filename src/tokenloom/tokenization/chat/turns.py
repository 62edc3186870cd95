"""Find the assistant's turns in a rendered conversation, or say that it cannot be done.

A turn is what the template emits for an assistant message, less the role header before it and whatever follows its
end-of-turn token. Both are learned from a made-up conversation. Every result is then checked a second way: the
conversation is rendered again with a tracer in each message, and only the assistant's may land in a turn.
"""

import contextlib
import json
import re
from typing import Any, NamedTuple

from tokenloom.errors import RecordError, TokenloomError
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.chat.template import ChatTemplate, Message, Span
from tokenloom.tokenization.huggingface import HuggingFaceTokenizer

_OTHERS, _OWN = "\ufdd2", "\ufdd3"  # the tracers
_PROBE = [{"role": "user", "content": _OTHERS}, {"role": "assistant", "content": _OWN}] * 2
_REMEDY = "Pass --chat-template with {% generation %} ... {% endgeneration %} round the assistant's text."


class Turns(NamedTuple):
    text: str
    spans: list[Span]
    is_whole: bool  # False if the template leaves out a message or a tool call


def _unknown(reason: str) -> RecordError:
    return RecordError(f"the loss mask cannot be established: {reason}.", _REMEDY)


def with_role_tokens_special(tokenizer: Tokenizer, template: ChatTemplate) -> Tokenizer:
    """DeepSeek's role tokens, among others, are not flagged as special, so quoting one would forge a turn."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return tokenizer
    try:
        gaps = re.split(f"[{_OTHERS}{_OWN}]", template.render(_PROBE))[1:-1]
    except RecordError:
        return tokenizer
    added = [token for token in tokenizer.pipeline["added_tokens"] if token["content"].strip()]
    pattern = "|".join(re.escape(name) for name in sorted((each["content"] for each in added), key=len, reverse=True))
    found = [re.findall(pattern, gap) for gap in gaps]
    # Of what stands before the assistant's words only the first counts: a <think> may follow, which messages do use.
    roles = {name for number, names in enumerate(found) for name in (names if number % 2 else names[:1])}
    if not roles - {"", *tokenizer.special_tokens}:
        return tokenizer
    flagged = [
        token | {"special": token["special"] or token["content"] in roles}
        for token in tokenizer.pipeline["added_tokens"]
    ]
    definition = json.dumps(tokenizer.pipeline | {"added_tokens": flagged})
    return HuggingFaceTokenizer(tokenizer.name, definition, tokenizer.config)


class TurnFinder:
    def __init__(self, template: ChatTemplate, special: re.Pattern[str]) -> None:
        self.template, self._special = template, special
        if template.has_tags:
            return
        try:
            text, regions = template.render_with_regions(_PROBE)
            asked = template.render(_PROBE[:1], add_generation_prompt=True)
        except RecordError as error:
            raise TokenloomError(f"On a plain conversation, {error}") from error
        turns = [text[begin:end] for begin, end in regions]
        if len(turns) != 2 or any(turn.count(_OWN) != 1 or _OTHERS in turn for turn in turns):
            raise TokenloomError(f"The assistant's turns cannot be found in this chat template. {_REMEDY}")
        leads, tails = zip(*(turn.split(_OWN) for turn in turns), strict=True)
        # The model is to write all that follows the generation prompt, an empty thinking block for example.
        prompt = asked[regions[0][0] :] if asked.startswith(text[: regions[0][0]]) else ""
        self._headers = ([prompt] if prompt else []) + sorted(leads, key=len)
        closing = self._closing(tails[0], before_user=text.partition(_OTHERS)[0])
        self._closing_size = len(closing)
        self._long_tails = [tail.rstrip() for tail in tails if tail.startswith(closing) and tail.rstrip() != closing]

    def find(self, messages: list[Message], tools: Any = None) -> Turns:
        text, regions = self.template.render_with_regions(messages, tools)
        if text != self.template.render(messages, tools=tools):
            raise _unknown("the chat template reworks the text of whole turns")
        places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        wanted = [messages[place].get("weight") != 0 for place in places]
        if not regions or (len(regions) != len(places) and not (self.template.has_tags and all(wanted))):
            raise _unknown(f"the chat template shows {len(regions)} turns for {len(places)} assistant messages")
        is_whole = self._trace(messages, tools)
        if not self.template.has_tags:
            headers: dict[str, list[str]] = {"user": self._headers}
            limits = [begin for begin, _ in regions[1:]] + [len(text)]
            for number, (place, (begin, end)) in enumerate(zip(places, regions, strict=True)):
                start = self._start(text, begin, end, messages[:place], tools, headers)
                regions[number] = start, self._end(text, start, end, limits[number])
        spoken = "".join(text[begin:end] for begin, end in regions)
        names = [_name_of(call) for place in places for call in messages[place].get("tool_calls") or []]
        is_whole &= all(spoken.count(name) >= names.count(name) for name in set(names))
        if not all(wanted):
            regions = [region for region, is_wanted in zip(regions, wanted, strict=True) if is_wanted]
        return Turns(text, regions, is_whole)

    def _trace(self, messages: list[Message], tools: Any) -> bool:
        """Raises if a message's text lands on the wrong side of the mask. Returns whether each lands somewhere."""
        tracers = list(map(_tracer_for, messages))
        traced = [each | {"content": each["content"] + tracer} for each, tracer in zip(messages, tracers, strict=True)]
        text, regions = self.template.render_with_regions(traced, tools)
        spoken = "".join(text[begin:end] for begin, end in regions)
        if not self.template.has_tags:  # tags may mean to leave a turn out
            if _OTHERS in spoken:
                raise _unknown("the chat template writes another role's text within an assistant turn")
            if spoken.count(_OWN) != text.count(_OWN):
                raise _unknown("the chat template writes the assistant's text outside its turn")
        return all(text.count(tracer) >= tracers.count(tracer) for tracer in (_OWN, _OTHERS))

    def _closing(self, tail: str, before_user: str) -> str:
        """What ends a turn: the tail, less any start of the next user's header."""
        for end in [found.end() for found in self._special.finditer(tail)] or [0]:
            is_eos = (eos := self.template.tokens.get("eos_token")) and tail[:end].endswith(eos)
            if is_eos or before_user.rstrip().endswith(tail[end:].strip()):
                return tail[:end]
        return tail.rstrip()

    def _start(
        self, text: str, begin: int, end: int, earlier: list[Message], tools: Any, headers: dict[str, list[str]]
    ) -> int:
        """`headers` holds what may open a turn after each role, and learns of the roles that it lacks."""
        role = earlier[-1]["role"] if earlier else ""
        if role not in headers:  # after a tool's output, DeepSeek writes a closing mark in place of a header
            headers[role] = self._headers
            with contextlib.suppress(RecordError):
                asked = self.template.render(earlier, add_generation_prompt=True, tools=tools)
                if begin <= len(asked) < end and text.startswith(asked):
                    header = asked[begin:]  # an empty one fits any turn, so it is tried last
                    headers[role] = [header, *self._headers] if header else [*self._headers, header]
        if role in ("", "system") and headers[role] is self._headers:  # the template's preamble may stand before it
            visible = [each for each in self._headers if self._special.search(each) and each in text[begin:end]]
            if not visible and not any(each.strip() and text.startswith(each, begin) for each in self._headers):
                raise _unknown("the assistant speaks first, and the start of its turn is not marked")
            begin = min((text.index(each, begin) for each in visible), default=begin)
        for header in headers[role]:
            if text.startswith(header, begin, end):
                return begin + len(header)
        raise _unknown("an assistant turn lacks its usual header")

    def _end(self, text: str, start: int, end: int, limit: int) -> int:
        turn = text[start:end].rstrip()
        if tail := next((each for each in self._long_tails if turn.endswith(each)), ""):
            turn = turn[: len(turn) - len(tail) + self._closing_size]
        if not any(found.end() == len(turn) for found in self._special.finditer(turn)):
            # No end-of-turn token. The one that comes next serves: the next role's (GLM), or an EOS after the loop.
            following = self._special.search(text, end, limit)
            if following and not text[end : following.start()].strip():
                return following.end()
        return start + len(turn)


def _tracer_for(message: Message) -> str:
    if not message["content"]:
        return ""
    return _OWN if message["role"] == "assistant" else _OTHERS


def _name_of(call: Any) -> str:
    function = call.get("function", call) if isinstance(call, dict) else None
    return str(function.get("name", "")) if isinstance(function, dict) else ""

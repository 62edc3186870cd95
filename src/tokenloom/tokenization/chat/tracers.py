"""Tracers are noncharacters that are put into a copy of the messages. Its rendering shows what became of each part."""

from typing import NamedTuple

from tokenloom.tokenization.chat.template import Message

OTHERS, OWN, REASONING, THINK_BLOCK = "\ufdd2", "\ufdd3", "\ufdd5", "\ufdd6"
PROBE = [{"role": "user", "content": OTHERS}, {"role": "assistant", "content": OWN}] * 2
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def is_trained(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight") != 0)


class Traced(NamedTuple):
    messages: list[Message]
    tracers: str  # all that were put in

    def lost_in(self, text: str) -> set[str]:
        """The kinds of tracer of which a rendering lacks some."""
        return {tracer for tracer in set(self.tracers) if text.count(tracer) < self.tracers.count(tracer)}


def trace(messages: list[Message]) -> Traced:
    """Reasoning is traced only where it is to be trained on: many templates rightly drop that of earlier turns."""
    copies, tracers = [], []
    for message in messages:
        copy = message.copy()
        if content := message["content"]:
            tracers.append(OWN if message["role"] == "assistant" else OTHERS)
            copy["content"] = content + tracers[-1]
        if is_trained(message):
            if isinstance(reasoning := message.get("reasoning_content"), str) and reasoning.strip():
                tracers.append(REASONING)
                copy |= dict.fromkeys(message.keys() & REASONING_KEYS, reasoning + REASONING)
            if "</think>" in content and content.partition("</think>")[0].replace("<think>", "").strip():
                tracers.append(THINK_BLOCK)
                copy["content"] = copy["content"].replace("</think>", THINK_BLOCK + "</think>", 1)
        copies.append(copy)
    return Traced(copies, "".join(tracers))

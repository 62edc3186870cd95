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
    """Reasoning is traced only where it is to be trained on: many templates rightly drop that of earlier turns.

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

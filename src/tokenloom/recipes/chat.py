"""Conversations, put through a chat template. Loss falls on the assistant's turns."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence

from tokenloom.inputs.options import Field
from tokenloom.lazy import lazy
from tokenloom.recipes.base import Values
from tokenloom.recipes.chat_options import ChatOptions
from tokenloom.recipes.conversations import Conversations
from tokenloom.recipes.masked import MaskedRecipe, Rendered
from tokenloom.recipes.messages import messages_of
from tokenloom.recipes.side_fields import SYSTEMS, TOOLS, VERDICTS, watched
from tokenloom.settings import Settings
from tokenloom.shards.writer import TokenFacts

CHAT_SETTINGS = ("tools_field", "system_field", "system", "chat_template", "template_arg", "template_date")


class TemplatedRecipe(MaskedRecipe):
    """What the recipes share whose records may go through a chat template."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._options = ChatOptions.of(settings)
        self.recorded |= self._options.recorded

    @abstractmethod
    def _own_fields(self, settings: Settings) -> list[Field]: ...

    def _side_fields(self) -> tuple[str, ...]:
        """Those that are counted if they are not used."""
        return "images", "image", *VERDICTS

    def _fields(self, settings: Settings) -> tuple[Field, ...]:
        fields, unused = self._own_fields(settings), list(self._side_fields())
        for role, usual_names in (("tools", TOOLS), ("system", SYSTEMS)):
            if getattr(settings, f"{role}_field") is None:
                unused += usual_names
            else:
                fields.append(Field.named_in(settings, role, is_optional=True))
        kept = re.findall(r"[\w.]+", str(getattr(settings, "keep", None) or ""))
        unused = [name for name in unused if not (name in VERDICTS and name in kept)]  # a selection can use those
        variables = Field("variables", "chat_template_kwargs", is_optional=True, is_extra=True)
        return *fields, variables, *watched(unused, fields)

    @lazy
    def _conversations(self) -> Conversations:
        return Conversations(self.tokenizer, self._options, self._parse_special)

    def _work_out_facts(self) -> TokenFacts:
        if self.adds_markers:
            return super()._work_out_facts()
        conversations, facts = self._conversations, super()._work_out_facts()
        if (bos := facts.markers["bos"]) and conversations.writes_first(self.tokenizer.decode(bos)):
            facts.markers["bos"] = []
        return facts

    def notices(self, counts: Counter[str]) -> Iterator[str]:
        yield from super().notices(counts)
        if counts["conversations"]:
            yield from self._conversations.notices(counts)


class ChatRecipe(TemplatedRecipe):
    needs = ("messages_field",)
    accepts = (*CHAT_SETTINGS, "train_on", "chat")
    adds_markers = False  # the template writes its own
    holds_the_gil = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.recorded.setdefault("chat_template", None)  # its plans have always listed it

    def _own_fields(self, settings: Settings) -> list[Field]:
        return [Field.named_in(settings, "messages")]

    def _work_out_facts(self) -> TokenFacts:
        self._conversations.check_template()
        return super()._work_out_facts()

    def _render(self, values: Values) -> Sequence[Rendered]:
        messages = messages_of(values["messages"], "messages")
        return [self._conversations.render(messages, values) if messages else Rendered("", (), is_chat=True)]

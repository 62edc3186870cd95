"""Conversations, put through a chat template. Loss falls on the assistant's turns."""

import copy
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from tokenloom.hazards import Hazard
from tokenloom.inputs.blocks import Block
from tokenloom.inputs.options import Field
from tokenloom.lazy import lazy
from tokenloom.recipes.chat_options import ChatOptions
from tokenloom.recipes.conversations import Conversations
from tokenloom.recipes.masked import MaskedRecipe, Rendered
from tokenloom.recipes.messages import messages_of
from tokenloom.recipes.shapes import MEDIA, SYSTEMS, TOOLS, watched
from tokenloom.recipes.values import Values
from tokenloom.settings import Settings
from tokenloom.shards.columns import VERDICTS
from tokenloom.shards.writer import TokenFacts

CHAT_SETTINGS = ("tools_field", "system_field", "system", "chat_template", "template_arg", "template_date")
# The version of the rules by which messages become documents. Plans of version 1 do not name it.
_RULES, _RULES_VERSION = "message_rules", 2


class TemplatedRecipe(MaskedRecipe):
    """What the recipes share whose records may go through a chat template."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._options = ChatOptions.of(settings)
        self.recorded |= self._options.recorded | {_RULES: _RULES_VERSION}

    @abstractmethod
    def _own_fields(self, settings: Settings) -> list[Field]: ...

    @abstractmethod
    def _texts(self, values: Values) -> Sequence[Rendered]:
        """As `_render` gives them."""

    def _render(self, values: Values) -> Sequence[Rendered]:
        try:
            return self._texts(values)
        finally:  # also if the record is now refused, as one is whose every turn has "loss": false
            if values.was_read_otherwise and self.doubts_earlier_work:
                raise Hazard(
                    "mixed-releases",
                    "an earlier release began this folder, and it read such a record wrongly: its loss keys, reasoning "
                    "parts, tools or a user's turn within an answer. Pass `overwrite=True` to make all of it anew.",
                )

    @property
    def doubts_earlier_work(self) -> bool:
        return _RULES not in self.recorded and "mixed-releases" not in self._allowed

    def hazards_in(self, block: Block) -> dict[int, Hazard]:
        refused = self._each_record(block, self._render, Counter())[2]
        return {index: error for index, error in refused.items() if isinstance(error, Hazard)}

    def as_recorded(self, earlier: Mapping[str, Any]) -> Self:
        """A folder of version 1 is kept, unless it has a record on which the two versions differ."""
        same = copy.copy(super().as_recorded(earlier))
        same.recorded = {key: value for key, value in same.recorded.items() if key != _RULES or key in earlier}
        return same

    def _side_fields(self) -> tuple[str, ...]:
        """The fields that are a hazard if a record fills them and no setting uses them."""
        return *MEDIA, *VERDICTS

    def _fields(self, settings: Settings) -> tuple[Field, ...]:
        fields, unused = self._own_fields(settings), list(self._side_fields())
        for role, usual_names in (("tools", TOOLS), ("system", SYSTEMS)):
            if getattr(settings, f"{role}_field") is None:
                unused += usual_names
            else:
                fields.append(Field.named_in(settings, role, is_optional=True))
        # A verdict that is kept as one is looked at before any training.
        entries = re.findall(r"(?:([\w.]+) *= *)?([\w.]+)", str(getattr(settings, "keep", None) or ""))
        kept = [name for column, name in entries if (column or name).lower() in VERDICTS]
        unused = [name for name in unused if not (name in VERDICTS and name in kept)]
        variables = Field("variables", "chat_template_kwargs", is_optional=True, is_extra=True)
        return *fields, variables, *watched(unused, fields)

    @lazy
    def _conversations(self) -> Conversations:
        return Conversations(self.tokenizer, self._options, self._parse_special, self._allowed)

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

    def unfilled_fields(self, counts: Counter[str]) -> Iterator[Field]:
        for field in self.fields:
            if counts["conversations"] and counts[f"without_{field.role}"] == counts["conversations"]:
                yield field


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

    def _texts(self, values: Values) -> Sequence[Rendered]:
        messages = messages_of(values["messages"], "messages", values)
        return self._conversations.render(messages, values) if messages else [Rendered("", (), is_chat=True)]

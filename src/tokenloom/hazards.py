"""Hazards: input that can be read, but that would give other data than the user meant.

Each has a name. A run that meets one stops, unless `allow` names it. Allowing one changes no byte of the result, so
it is no part of a folder's plan. Instead the records that had one are counted, and whoever is given the stored result
must allow it too.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from tokenloom.errors import RecordError, TokenloomError, check_choice

# What happens if each is allowed. docs/preparing.md has the same table.
HAZARDS = {
    "held-out-files": "Files of a test or validation split are read with the training files.",
    "compressed-copies": "A file and its compressed copy are both read.",
    "unknown-files": "Most of the input is left out, because its format is not known.",
    "ignored-flags": "A dataset is read by the rules of `datasets`, whatever the flags for reading files say.",
    "title-rows": "Lines above the header of a CSV file are left out as a title, though they could be rows.",
    "stray-quotes": "A quote that breaks the rules of CSV is taken to have no bearing on other lines.",
    "unused-fields": "A filled field that changes what a record should train, such as a system prompt, is ignored.",
    "idle-settings": "A flag changes nothing, because no record fills its field or the template never reads it.",
    "bad-answers": "Answers whose label is false, as in KTO data, are trained on like the good ones.",
    "scored-turns": "TRL's trainers score a user's or a tool's turn within an answer of a pair, like the rest of it.",
    "ignored-masks": "Masked text becomes targets: `load_chunks`, JSONL and another tokenizer keep no mask.",
    "ignored-weights": "Each document of a blend is written once, so its sources count by their sizes.",
    "lost-text": "A dataset gets another tokenizer from its decoded text, which may differ from the raw text.",
    "lost-origins": "A joined document that gets another tokenizer keeps only the file and row of its first part.",
    "control-tokens": "Control tokens within a document reach another tokenizer as plain text.",
    "images": "Only the text of a record with images is stored.",
    "loss-keys": "A key of a message that looks like a switch for loss is not obeyed.",
    "dropped-messages": "The chat template leaves out a message or a tool call.",
    "dropped-tools": "The chat template leaves out the tools.",
    "dropped-reasoning": "The chat template leaves out the reasoning of a trained turn.",
    "messages-as-text": "Messages that are written as JSON are stored as that text.",
    "doubled-markers": "A text that brings its own BOS or EOS gets a second one.",
    "total-rows": "The last row of a trace is replayed as a request, though it is the sum of all the others.",
    "partial-trace": "A trace is replayed without its shared prefixes or arrival times, which cannot be read.",
    "inexact-lengths": "Chat prompts are counted with a template that vLLM does not use for the model.",
    "wrong-vocabulary": "A `TextDataset` gives `<unk>` for much of a text that its vocabulary does not fit.",
    "mixed-releases": "A folder keeps what an earlier release made of messages that are now read otherwise.",
    "changed-function": "`tl.score` keeps stored values, though its function has changed since, or is random.",
}
# The first release only warned of these, and its folders count them under other names.
_UNUSED_FIELDS = ("system", "system_prompt", "tools", "functions", "input", "context", "history", "reasoning")
_UNUSED_MASKS = ("labels", "assistant_masks", "completion_mask", "loss_mask", "attention_mask")
_FORMER_COUNTS = {
    "unused-fields": (*(f"unused {name}" for name in _UNUSED_FIELDS + _UNUSED_MASKS), "two_system_prompts"),
    "bad-answers": ("unused label", "unused kto_tag"),
    "images": ("unused images", "unused image"),
    "dropped-messages": ("partly_rendered",),
    "dropped-tools": ("tools_left_out",),
    "dropped-reasoning": ("reasoning_left_out", "think_block_left_out"),
    "messages-as-text": ("messages_as_text",),
    "doubled-markers": ("doubled_bos", "doubled_eos"),
}
_COUNTED = "hazard "  # starts the name of a hazard's count


class Hazard(RecordError):
    """`cause` says what was found, and then which option gives the right result.

    Raised for a record, it ends the run even under `on_error="skip"`.
    """

    def __init__(self, name: str, cause: str) -> None:
        assert name in HAZARDS, name
        super().__init__(cause, f'To go on as it is, pass `allow="{name}"`, which keeps any work that is done.')
        self.name = name

    def __reduce__(self) -> tuple[object, ...]:
        return Hazard, (self.name, self.reason)


class Allowed:
    """The hazards that the setting `allow` names."""

    def __init__(self, allow: str | Iterable[str] | None) -> None:
        given = [allow] if isinstance(allow, str) or not isinstance(allow, Iterable | None) else allow or []
        self._names = [name.strip() for each in given for name in str(each).split(",")]
        for name in self._names:
            check_choice("allow", name, HAZARDS)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def check_record(self, hazard: Hazard, counts: Counter[str]) -> None:
        """Count a record's hazard if it is allowed, and otherwise raise it. The catcher knows the file and the row."""
        if hazard.name not in self._names:
            raise hazard
        counts[_COUNTED + hazard.name] += 1

    def check(self, hazards: Iterable[Hazard]) -> None:
        """Stop for those that are not allowed. Their causes name the place themselves."""
        if refused := [str(hazard) for hazard in hazards if hazard.name not in self._names]:
            raise TokenloomError("\n".join(refused))

    def check_stored(self, out: str, counts: Mapping[str, int]) -> None:
        """Stop if the folder's records had a hazard which an earlier run allowed, and this one does not."""
        self.check(
            Hazard(name, f"{out} holds records that were made despite a hazard. {sentence}")
            for name, sentence in HAZARDS.items()
            if any(map(counts.get, (_COUNTED + name, *_FORMER_COUNTS.get(name, ()))))
        )

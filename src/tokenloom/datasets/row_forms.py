"""Documents as the columns that each of TRL's trainers reads.

`SFTTrainer` and `RewardTrainer` take ids. The trainers for DPO, KTO and GRPO always tokenize, so they are given the
stored ids as text, and each text is checked to give those ids again.
"""

import os
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenloom.arrays import Array, Bools, Int64s, offsets_of
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError
from tokenloom.hazards import Allowed, Hazard
from tokenloom.lazy import lazy
from tokenloom.sampling.hf_datasets import Columns, id_lists
from tokenloom.sampling.rows import IGNORED
from tokenloom.shards.base import CHOSEN, REJECTED
from tokenloom.shards.columns import FALSE_VERDICTS, TRUE_VERDICTS, VERDICTS
from tokenloom.spelling import option
from tokenloom.tokenization.huggingface import HuggingFaceTokenizer
from tokenloom.tokenization.tokenizer_files import TokenizerLike, load_tokenizer
from tokenloom.tree.node import Node
from tokenloom.tree.recorded_tokenizers import tokenizers_of
from tokenloom.tree.table import DocumentTable

# To plain text TRL adds BOS and EOS. So rendered text goes as messages, with a template that adds nothing.
_AS_IT_IS = {"chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}"}
# KTO's columns are also those of SFT and GRPO. Each of these two trainers passes one of the following names itself, and
# so stops with a TypeError for an argument given twice. `KTOTrainer` is not affected.
_NOT_FOR_SFT, _NOT_FOR_GRPO = {"return_assistant_tokens_mask": False}, "completions"
_TEXT_COLUMNS = {"prompt", "completion", "chosen", "rejected", "messages", "chat_template_kwargs"}
_ID_COLUMNS = {"sft": {"input_ids", "labels", "seq_lengths"}, "reward": {"chosen_ids", "rejected_ids"}}


class RowForm:
    """The arguments are those of `Dataset.to_dataset`."""

    def __init__(
        self,
        node: Node,
        kind: str,
        columns: Sequence[str],
        max_length: int | None,
        tokenizer: TokenizerLike | None,
        allowed: Allowed,
    ) -> None:
        self._node, self._max_length, self._given_tokenizer = node, max_length, tokenizer
        self._table, self._allowed = DocumentTable(node), allowed
        self._added = [columns] if isinstance(columns, str) else list(columns)
        forms = {"sft": self._sft, "reward": self._reward, "dpo": self._dpo, "kto": self._kto, "prompts": self._prompts}
        self._form = forms[kind]
        if taken := _ID_COLUMNS.get(kind, _TEXT_COLUMNS).intersection(self._added):
            raise TokenloomError(
                f'The trainer would take the column "{min(taken)}" for its own. Keep that field under another name: '
                f"prepare with {option('keep', f'original={min(taken)}')}."
            )

    def columns(self, documents: Documents, numbers: Int64s) -> tuple[Columns, Bools]:
        """The rows of these documents, and for each, whether the trainer will read just its ids."""
        own, is_exact = self._form(documents, numbers)
        added = self._table.rows(numbers, self._added)
        return own | {name: added[name].combine_chunks() for name in self._added if name not in own}, is_exact

    def _sft(self, documents: Documents, numbers: Int64s) -> tuple[Columns, Bools]:
        labels = np.where(documents.trained, documents.tokens.astype(np.int32), IGNORED)
        columns = {"input_ids": documents.tokens, "labels": labels}
        lists = {name: id_lists(values, documents.offsets) for name, values in columns.items()}
        if self._max_length:
            lists = {name: pc.list_slice(each, 0, self._max_length) for name, each in lists.items()}
        return lists, np.ones(len(numbers), np.bool_)

    def _reward(self, pairs: Documents, numbers: Int64s) -> tuple[Columns, Bools]:
        _, chosen, rejected = _parts_of(pairs)
        sides = {"chosen_ids": chosen, "rejected_ids": rejected}
        lists = {name: id_lists(np.concatenate(each), offsets_of(list(map(len, each)))) for name, each in sides.items()}
        return lists, np.ones(len(numbers), np.bool_)

    def _dpo(self, pairs: Documents, numbers: Int64s) -> tuple[Columns, Bools]:
        """The prompt is the first message of both sides. As a column, `GRPOTrainer` would render it a second time."""
        self._check_answers_are_all_trained(pairs, numbers)
        prompt_ids, *sides = _parts_of(pairs)
        (chosen, is_exact), (rejected, is_also_exact) = map(self._texts, sides)
        prompts = list(map(self._start_of, prompt_ids, chosen, rejected))
        columns = {
            "chosen": list(map(_messages, prompts, chosen)),
            "rejected": list(map(_messages, prompts, rejected)),
            "chat_template_kwargs": [_AS_IT_IS] * len(numbers),
        }
        return {name: pa.array(values) for name, values in columns.items()}, is_exact & is_also_exact

    def _kto(self, documents: Documents, numbers: Int64s) -> tuple[Columns, Bools]:
        labels, bounds = self._labels(numbers), documents.offsets[1:-1]
        ids, masks = np.split(documents.tokens, bounds), np.split(documents.trained, bounds)
        texts, is_exact = self._texts(ids)
        rows = [
            _messages(self._start_of(tokens[: self._answer_start(mask, number)], text), text)
            for number, tokens, mask, text in zip(numbers.tolist(), ids, masks, texts, strict=True)
        ]
        columns = {
            "prompt": [row[:1] for row in rows],
            "completion": [row[1:] for row in rows],
            "label": labels,
            "chat_template_kwargs": [_AS_IT_IS | _NOT_FOR_SFT] * len(numbers),
            _NOT_FOR_GRPO: [None] * len(numbers),
        }
        return {name: pa.array(values) for name, values in columns.items()}, is_exact

    def _prompts(self, documents: Documents, numbers: Int64s) -> tuple[Columns, Bools]:
        """Plain text, as `GRPOTrainer` takes no template from a row. It adds the tokenizer's markers."""
        texts, is_exact = self._texts(np.split(documents.tokens, documents.offsets[1:-1]), *self._tokenizer.frame)
        return {"prompt": pa.array(texts)}, is_exact

    def _check_answers_are_all_trained(self, pairs: Documents, numbers: Int64s) -> None:
        masks = np.split(pairs.trained, pairs.offsets[1:-1])
        for number, mask, *spans in zip(numbers, masks, pairs.spans[CHOSEN], pairs.spans[REJECTED], strict=True):
            if not all(mask[begin:end].all() for begin, end in np.concatenate(spans)):
                cause = (
                    f'An answer in document {number} of "{self._node.name}" holds text that takes no loss, such as a '
                    "user's or a tool's turn, and the trainer would score it. The targets of tl.Loader leave it out."
                )
                self._allowed.check([Hazard("scored-turns", cause)])

    def _labels(self, numbers: Int64s) -> list[bool]:
        name, columns = self._node.name, [each for each in self._table.names if each.lower() in VERDICTS]
        if not columns:
            raise TokenloomError(
                f'KTO must know which answers of "{name}" are good. Prepare it with `keep="label=FIELD"`, naming the '
                "field that says so."
            )
        labels = []
        for number, row in zip(numbers.tolist(), self._table.rows(numbers, columns).to_pylist(), strict=True):
            label = next((each for each in row.values() if each is not None), None)
            if (word := str(label).lower()) not in TRUE_VERDICTS + FALSE_VERDICTS:
                raise TokenloomError(
                    f'Document {number} of "{name}" has the label {label!r:.40}, and KTO needs true or false. '
                    "Mend the record, or select the others."
                )
            labels.append(word in TRUE_VERDICTS)
        return labels

    def _answer_start(self, mask: Bools, number: int) -> int:
        places = np.flatnonzero(mask)
        if not len(places) or places[-1] - places[0] >= len(places):
            raise TokenloomError(
                f'KTOTrainer takes a prompt and one answer, and document {number} of "{self._node.name}" has '
                f'{"several" if len(places) else "none"}. Prepare with `train_on="last"`, or select the others.'
            )
        return int(places[0])

    def _texts(
        self, ids: list[Array], before: Sequence[int] = (), after: Sequence[int] = ()
    ) -> tuple[list[str], Bools]:
        """Each one's text, and whether that gives its ids again, once the trainer has put these markers round it."""
        texts = [self._tokenizer.decode(each[len(before) : len(each) - len(after)]) for each in ids]
        again = self._tokenizer.encode_exactly(texts, parse_special_tokens=True).framed(before, after, np.uint32)
        return texts, np.array([np.array_equal(each, again[index]) for index, each in enumerate(ids)])

    def _start_of(self, prompt: Array, *texts: str) -> str:
        """As much of a prompt as all of `texts` begin with. Its last token may end within a character."""
        return os.path.commonprefix([self._tokenizer.decode(prompt), *texts])  # noqa: RUF071 (these are no paths)

    @lazy
    def _tokenizer(self) -> HuggingFaceTokenizer:
        given = self._given_tokenizer
        if given is None and tokenizers_of(self._node.shards):
            given = self._node.tokenizer
        tokenizer = None if given is None else load_tokenizer(given)
        if not isinstance(tokenizer, HuggingFaceTokenizer):
            raise TokenloomError(
                f'This trainer tokenizes text, and "{self._node.name}" records no Hugging Face tokenizer. Pass the one '
                "that made its ids as `tokenizer`, or prepare the records with the model's."
            )
        return tokenizer


def _parts_of(pairs: Documents) -> tuple[list[Array], list[Array], list[Array]]:
    """Each pair's prompt, and its two sides, which both begin with the prompt."""
    prompts, chosen, rejected = [], [], []
    for index, spans in enumerate(zip(pairs.spans[CHOSEN], pairs.spans[REJECTED], strict=True)):
        (chosen_begin, bound), (rejected_begin, _) = spans[0][0], spans[1][0]
        prompts.append(pairs[index][: min(chosen_begin, rejected_begin - bound)])
        chosen.append(pairs[index][:bound])
        rejected.append(pairs[index][bound:])
    return prompts, chosen, rejected


def _messages(prompt: str, text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": text.removeprefix(prompt)}]

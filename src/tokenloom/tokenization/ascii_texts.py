"""A quick way to normalize ASCII text, on which tokenizers 1.0 spends most of its time for BERT, and a fifth for T5.

Within ASCII those normalizers only replace or remove single characters. So the library is asked once what becomes of
each, and an ASCII text is then translated by that table and given to the rest of the pipeline.
"""

import itertools
import json
from typing import NamedTuple, Self

from tokenloom.tokenization import library
from tokenloom.tokenization.definition import Definition, Json, stage_of, steps_of
from tokenloom.tokenization.version_differences import why_versions_may_differ

_BY_CHARACTER = ("BertNormalizer", "Precompiled", "Lowercase", "StripAccents", "Nmt", "NFC", "NFD", "NFKC", "NFKD")
_ASCII = list(map(chr, range(128)))
_OTHER = len(_ASCII)  # the id of any other character


class AsciiNormalizer(NamedTuple):
    table: bytes
    removed: bytes
    rest: Json  # the pipeline without the steps that the table stands for

    @classmethod
    def of(cls, definition: Definition) -> Self | None:
        """None if the pipeline has no such steps. It holds only while special tokens are read as text."""
        pipeline = definition.repeatable
        steps = steps_of(pipeline, "normalizer")
        tabled = list(itertools.takewhile(lambda step: step["type"] in _BY_CHARACTER, steps))
        matches_raw_text = not all(token["special"] for token in pipeline["added_tokens"])
        if not tabled or matches_raw_text or definition.is_format_2 or why_versions_may_differ(pipeline):
            return None
        vocab = {token: number for number, token in enumerate([*_ASCII, "<other>"])}
        model = {"type": "BPE", "vocab": vocab, "merges": [], "unk_token": "<other>"}
        spelling = {"version": "1.0", "normalizer": stage_of(tabled, "normalizer"), "model": model}
        results = [each.ids for each in library.compiled(json.dumps(spelling)).encode_batch(_ASCII)]
        if any(len(ids) > 1 or _OTHER in ids for ids in results):
            return None
        table = bytes(ids[0] if ids else 0 for ids in results).ljust(256)
        removed = bytes(byte for byte, ids in enumerate(results) if not ids)
        return cls(table, removed, pipeline | {"normalizer": stage_of(steps[len(tabled) :], "normalizer")})

    def takes(self, text: str) -> bool:
        """Whether the table serves this text. Not with a CR, since `Precompiled` reads CR and LF as one character."""
        return text.isascii() and "\r" not in text

    def normalized(self, text: str) -> str:
        return text.encode().translate(self.table, self.removed).decode()

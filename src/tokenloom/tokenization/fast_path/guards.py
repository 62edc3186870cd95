"""The encoder for Hugging Face tokenizers: the fast path where it is known to be right, the reference elsewhere.

Four guards stand round the fast path. The pipeline must be a known one. A probe at load must match the reference.
Documents that the two libraries could read differently go to the reference. And a running audit compares a sample.
"""

from collections import Counter
from typing import Any

import numpy as np

from tokenloom.arrays import Int64s, offsets_of, text_buffers
from tokenloom.arrow_buffers import as_arrow, holds, strings_of
from tokenloom.documents import Documents
from tokenloom.lazy import collector_paused
from tokenloom.tokenization.base import AuditMismatch, Encoded, Encoder
from tokenloom.tokenization.fast_path.engine import FastEncoder
from tokenloom.tokenization.fast_path.pipelines import Unsupported, plan_fast_path
from tokenloom.tokenization.huggingface import HuggingFaceTokenizer

_AUDIT_BYTES = 512
_BYTES_PER_AUDIT = 4 << 20
_FIRST_AUDITS = 64  # every block at first, so that a small job is audited too
_PROBES = [
    "It's the CAT'S toy; we'Ll see, they'RE 'quoted', don’t. camelCaseHTTPServer a/b//c\n/d",
    " one  two   three\t\tfour \n five\n\n\n  six\r\n\r\n seven \u00a0\u2003\u3000 \x0b\x0c\x85 end   ",
    "1 12 123 1234 1234567 3.14159 x1y22  333\n4444 1,000,000",
    "x² ½ ٣٤٥٦ ４２ Ⅷ",
    "def f(x):\n        return {'k': [x**2]}  # !!!???...\n\n\t\t}\n" + " " * 70 + "=" * 70 + "\n \n",
    "naïve Straße İstanbul 'ſ ǅ ﬁn e\u0301a\u0323\u0308 \u212b \u1112\u1161\u11ab \u0301",
    "数据集，日本語のテキスト。한국어 русский ελληνικά עברית العربية हिन्दी ภาษาไทย",
    "👩\u200d👩\u200d👧 🇳🇴 ❤\ufe0f \ufeff\u200b\ufffd ▁ ▁▁a <0x41>",
    "\0\x01\x1c\x7f",
    "",
    " ",
    "\n",
]


def _any_of(literals: list[str]) -> str:
    return "|".join("".join(f"\\x{{{ord(character):X}}}" for character in literal) for literal in literals)


class GuardedEncoder(Encoder):
    def __init__(self, tokenizer: HuggingFaceTokenizer, parse_special_tokens: bool) -> None:
        self._tokenizer, self._parse_special = tokenizer, parse_special_tokens
        self._quoted_pattern = "" if parse_special_tokens else _any_of(list(tokenizer.special_tokens))
        self._fast: FastEncoder | None = None
        self._audit_credit = _FIRST_AUDITS * _BYTES_PER_AUDIT
        try:
            with collector_paused():
                self._start_fast_path()
        except Unsupported as reason:
            self._give_up(str(reason))

    def _start_fast_path(self) -> None:
        tokenizer = self._tokenizer
        self._plan = plan = plan_fast_path(tokenizer, self._parse_special)
        self._ascii_pattern = _any_of([literal for literal in plan.literals if literal.isascii()])
        others = [literal for literal in plan.literals if not literal.isascii()]
        ranges = "".join(f"\\x{{{first:X}}}-\\x{{{last:X}}}" for first, last in plan.ranges)
        self._other_pattern = f"[{ranges}]|{_any_of(others)}".removesuffix("|")
        self._lowest_lead_byte = min(max(text.encode()) for text in others + [chr(first) for first, _ in plan.ranges])
        try:
            self._fast = FastEncoder(plan)
        except (ValueError, RuntimeError) as error:
            raise Unsupported(f"gigatoken does not load it ({error})") from error
        added = [token["content"] for token in tokenizer.pipeline["added_tokens"]]
        words = [tokenizer.decode([each]) for each in range(0, tokenizer.vocab_size, tokenizer.vocab_size // 300 + 1)]
        probes = _PROBES + words + [f"{token}a {token} b\n{token}{token}  1{token}" for token in added]
        fast, _ = self._encode_fast(self._fast, strings_of(probes))
        exact = self._exactly(probes)
        if not (np.array_equal(fast.offsets, exact.offsets) and np.array_equal(fast.tokens, exact.tokens)):
            raise Unsupported("gigatoken's ids differ on the probe text")
        self.description = f"gigatoken, checked against tokenizers (a {plan.family} style pipeline)"

    def _give_up(self, reason: str) -> None:
        self._fast = None
        self.description = f"tokenizers, the reference ({reason})"

    def encode(self, texts: Any) -> Encoded:
        counts: Counter[str] = Counter()
        if fast := self._fast:
            try:
                documents, redone = self._encode_fast(fast, texts)
                self._audit(fast, texts, documents)
            except Unsupported as fault:
                self._give_up("the audit found a wrong id from gigatoken")
                raise AuditMismatch(str(fault)) from fault
            counts["sent_to_reference"] = len(redone)
        else:
            documents, redone = self._exactly(texts.to_pylist()), np.arange(len(texts))
        if self._quoted_pattern and len(redone):  # a document that quotes a special token is always among these
            quoting = redone[holds(texts.take(as_arrow(redone)), self._quoted_pattern)].tolist()
            counts["quoting_special_tokens"] = len(quoting)
            counts["yielding_special_ids"] = sum(
                self._yields_quoted_id(texts[k].as_py(), documents[k]) for k in quoting
            )
        return Encoded(documents, +counts)

    def _exactly(self, texts: list[str]) -> Documents:
        return self._tokenizer.encode_exactly(texts, self._parse_special)

    def _encode_fast(self, fast: FastEncoder, texts: Any) -> tuple[Documents, Int64s]:
        """The documents, and which of them the reference had to encode."""
        risky = holds(texts, self._ascii_pattern)
        data, offsets = text_buffers(texts)
        # Most documents hold no byte high enough to start a listed character, and that is quick to see.
        filled = np.flatnonzero(np.diff(offsets))
        suspects = filled[np.maximum.reduceat(data, offsets[filled]) >= self._lowest_lead_byte]
        if len(suspects):
            risky[suspects] |= holds(texts.take(as_arrow(suspects)), self._other_pattern)
        safe = np.flatnonzero(~risky)
        encoded, with_stand_ins = fast.encode(texts.take(as_arrow(safe)) if risky.any() else texts)
        risky[safe[with_stand_ins]] = True
        lengths = np.zeros(len(texts), np.int64)
        lengths[safe] = encoded.lengths
        documents = Documents(encoded.tokens, offsets_of(lengths))
        redone = np.flatnonzero(risky)
        if len(redone):
            documents = documents.replace(redone, self._exactly(texts.take(as_arrow(redone)).to_pylist()))
        return documents, redone

    def _audit(self, fast: FastEncoder, texts: Any, documents: Documents) -> None:
        """Compare a short document of the block with the reference; failing one, a stretch of its text."""
        data, offsets = text_buffers(texts)
        self._audit_credit += len(data)
        if not len(data) or self._audit_credit < _BYTES_PER_AUDIT:
            return
        self._audit_credit -= _BYTES_PER_AUDIT
        sizes = np.diff(offsets)
        small = np.flatnonzero((sizes > 0) & (sizes <= _AUDIT_BYTES))
        if len(small):
            index = int(small[len(data) % len(small)])
            text, ids = texts[index].as_py(), documents[index]
        else:
            text = data[len(data) // 2 :][:_AUDIT_BYTES].tobytes().decode(errors="ignore")
            ids = self._encode_fast(fast, strings_of([text]))[0].tokens
        if self._tokenizer.backend(self._parse_special).encode(text, add_special_tokens=False).ids != ids.tolist():
            raise Unsupported(f"gigatoken and tokenizers disagree on {text[:60]!r}")

    def _yields_quoted_id(self, text: str, ids: Any) -> bool:
        """As in T5, whose ordinary vocabulary holds `</s>`."""
        return any(token in text and number in ids for token, number in self._tokenizer.special_tokens.items())

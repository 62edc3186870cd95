"""The encoder for Hugging Face tokenizers: the fast path where it is known to be right, the reference elsewhere.

Four guards stand round the fast path. The pipeline must be a known one. A probe at load must match the reference.
Documents that the two libraries could read differently go to the reference. And a running audit compares a sample.
"""

import threading
from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenloom.arrays import Array, Bools, Int64s, offsets_of, text_buffers
from tokenloom.arrow_buffers import as_arrow, holds, strings_of
from tokenloom.documents import Documents
from tokenloom.errors import warn
from tokenloom.lazy import collector_paused
from tokenloom.tokenization import library
from tokenloom.tokenization.base import NO_FRAME, AuditMismatch, Encoded, Encoder, Frame
from tokenloom.tokenization.code_points import Screen, any_of
from tokenloom.tokenization.fast_path import SEPARATOR, Unsupported
from tokenloom.tokenization.huggingface import HuggingFaceTokenizer

if TYPE_CHECKING:
    from tokenloom.tokenization.fast_path.engine import FastEncoder

# tokenizers 1.0 encodes about this much in the time that gigatoken takes to start.
_BYTES_WORTH_STARTING = 12 << 20
_AUDIT_BYTES = 512
_BYTES_PER_AUDIT = 4 << 20
_FIRST_AUDITS = 64  # every block at first, so that a small job is audited too
_PROBES = [
    "It's the CAT'S toy; we'Ll see, they'RE 'quoted', don’t. camelCaseHTTPServer a/b//c\n/d",
    " one  two   three\t\tfour \n five\n\n\n  six\r\n\r\n seven \u00a0\u2003\u3000 \x0b\x0c\x85 end   ",
    "1 12 123 1234 1234567 3.14159 x1y22  333\n4444 1,000,000",
    "  0  1  2  3  4\n\n5\n\n6 \t7\u00a0\u00a08 \u30009",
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


class GuardedEncoder(Encoder):
    def __init__(
        self, tokenizer: HuggingFaceTokenizer, parse_special_tokens: bool, frame: Frame, fast_path: bool
    ) -> None:
        self._tokenizer, self._parse_special, self._frame = tokenizer, parse_special_tokens, frame
        self._quotable: dict[str, list[str]] = {}  # by their start, so that a text is searched for few of them
        for token in () if parse_special_tokens else tokenizer.special_tokens:
            self._quotable.setdefault(token[:3], []).append(token)
        self._fast: FastEncoder | None = None
        self._audit_credit = _FIRST_AUDITS * _BYTES_PER_AUDIT
        self._starting = threading.Lock()
        self._bytes_until_start: int | None = None  # None once it is settled which library runs
        if not fast_path:
            self._give_up("the audit found a wrong id from gigatoken")
            return
        if reason := _why_never_fast(tokenizer):
            self._give_up(reason)
            return
        self._give_up("gigatoken is not worth starting for so little text")
        self._bytes_until_start = _BYTES_WORTH_STARTING if library.is_version_1() else 0
        self._start_if_due(0)

    def _start_if_due(self, text_bytes: int) -> None:
        with self._starting:
            if self._bytes_until_start is None:
                return
            self._bytes_until_start -= text_bytes
            if self._bytes_until_start > 0:
                return
            try:
                with collector_paused():
                    self._start_fast_path()
            except Unsupported as reason:
                self._give_up(str(reason))
            self._bytes_until_start = None

    def _start_fast_path(self) -> None:
        from tokenloom.tokenization.fast_path.engine import FastEncoder  # a small job ends without these
        from tokenloom.tokenization.fast_path.pipelines import plan_fast_path

        tokenizer = self._tokenizer
        added = [token["content"] for token in tokenizer.pipeline["added_tokens"]]
        self._exactly([])  # a faulty definition is named by the reference, before gigatoken stumbles over it
        self._plan = plan = plan_fast_path(tokenizer, self._parse_special)
        self._screen = Screen(plan.literals, plan.ranges)
        try:
            fast = FastEncoder(plan, NO_FRAME if plan.cutter else self._frame)
        except (ValueError, RuntimeError) as error:
            raise Unsupported(f"gigatoken does not load it: {error}") from error
        except (ImportError, OSError, AttributeError) as error:
            warn(
                f"gigatoken cannot be used ({error}), so tokenizers does all the work. The ids are the same, but it "
                "takes longer. Reinstall tokenloom to get it."
            )
            raise Unsupported("gigatoken is missing or does not load") from error
        words = [tokenizer.decode([each]) for each in range(0, tokenizer.vocab_size, tokenizer.vocab_size // 300 + 1)]
        probes = _PROBES + words + [f"{token}a {token} b\n{token}{token}  1{token}" for token in added]
        ours, exact = self._encode_fast(fast, strings_of(probes))[0], self._exactly(probes)
        if not (np.array_equal(ours.offsets, exact.offsets) and np.array_equal(ours.tokens, exact.tokens)):
            raise Unsupported("gigatoken's ids differ on the probe text")
        self._fast = fast
        self.description = f"gigatoken, checked against tokenizers (a {plan.family} style pipeline)"

    def _give_up(self, reason: str) -> None:
        self._fast = None
        self.description = f"tokenizers, the reference ({reason})"

    def encode(self, texts: Any) -> Encoded:
        counts: Counter[str] = Counter()
        self._start_if_due(texts.nbytes)
        if fast := self._fast:
            try:
                documents, redone = self._encode_fast(fast, texts)
                self._audit(fast, texts, documents)
            except Unsupported as fault:
                self._give_up("the audit found a wrong id from gigatoken")
                raise AuditMismatch(str(fault)) from fault
            counts["sent_to_reference"] = len(redone)
        else:
            redone = dict(enumerate(texts.to_pylist()))
            documents = self._exactly(list(redone.values()))
        for index, text in redone.items():  # a document that quotes a special token is always among these
            likely = (each for start, tokens in self._quotable.items() if start in text for each in tokens)
            if quoted := [each for each in likely if each in text]:
                counts["quoting_special_tokens"] += 1
                counts["yielding_special_ids"] += self._yields_id_of_any(quoted, documents[index])
        return Encoded(documents, +counts)

    def _exactly(self, texts: list[str]) -> Documents:
        return self._tokenizer.encode_exactly(texts, self._parse_special, self._frame)

    def _encode_fast(self, fast: "FastEncoder", texts: Any) -> tuple[Documents, dict[int, str]]:
        """The documents, and by their index the texts that the reference had to encode."""
        cutter = self._plan.cutter
        if cutter and cutter.is_needed(texts):
            pieces = cutter.cut(texts)
            documents, risky = self._try_fast(fast, pieces.texts, pieces.follows_token)
            documents, risky = pieces.joined(documents), pieces.any_per_text(risky)
        else:
            documents, risky = self._try_fast(fast, texts, None)
        if cutter:
            documents = self._frame.around(documents)
        if not len(indices := np.flatnonzero(risky)):
            return documents, {}
        redone = _taken(texts, indices).to_pylist()
        return documents.replace(indices, self._exactly(redone)), dict(zip(indices.tolist(), redone, strict=True))

    def _try_fast(self, fast: "FastEncoder", texts: Any, follows_token: Bools | None) -> tuple[Documents, Bools]:
        """A document for each text, and which of them cannot be trusted."""
        risky = self._screen.catches(texts)
        tried = np.arange(len(texts))
        if risky.any():
            # To encode a few risky documents in vain is cheaper than to copy all the others.
            caught = _taken(texts, np.flatnonzero(risky))
            if caught.nbytes > texts.nbytes // 32 or holds(caught, any_of([SEPARATOR])).any():
                tried = np.flatnonzero(~risky)
        if follows_token is None:
            encoded, with_stand_ins = fast.encode(_taken(texts, tried))
        else:
            encoded, with_stand_ins = fast.encode_pieces(_taken(texts, tried), follows_token[tried])
        risky[tried[with_stand_ins]] = True
        lengths = np.zeros(len(texts), np.int64)
        lengths[tried] = encoded.lengths
        return Documents(encoded.tokens, offsets_of(lengths)), risky

    def _audit(self, fast: "FastEncoder", texts: Any, documents: Documents) -> None:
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
        if not np.array_equal(self._exactly([text]).tokens, ids):
            raise Unsupported(f"gigatoken and tokenizers disagree on {text[:60]!r}")

    def _yields_id_of_any(self, quoted: list[str], framed: Array) -> bool:
        """Whether a quoted special token got its own id all the same, as `</s>` does in T5's ordinary vocabulary."""
        ids = framed[len(self._frame.before) : len(framed) - len(self._frame.after)]
        return any(self._tokenizer.special_tokens[token] in ids for token in quoted)


def _why_never_fast(tokenizer: HuggingFaceTokenizer) -> str | None:
    """The reasons that can be told at once, without the vocabulary. `pipelines.py` looks for the others."""
    model = tokenizer.pipeline["model"]
    if model["type"] != "BPE":
        return f"{model['type']} models have no fast path"
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        return "it marks parts of words with a prefix or suffix"
    return "gigatoken does not read the files that tokenizers 1 saves" if tokenizer.parsed.is_format_2 else None


def _taken(texts: Any, ascending: Int64s) -> Any:
    return texts if len(ascending) == len(texts) else texts.take(as_arrow(ascending))

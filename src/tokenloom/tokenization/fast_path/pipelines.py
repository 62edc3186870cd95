"""Which tokenizer pipelines gigatoken may run, in what form, and which documents it must not see.

gigatoken loads many pipelines that it does not implement and then gives wrong ids, so this is a list of what is
allowed and not of what is known to fail.
"""

import re
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Array, Bools, Int64s, offsets_of
from tokenloom.arrow_buffers import holds, strings_of
from tokenloom.documents import Documents
from tokenloom.tokenization import code_points, library
from tokenloom.tokenization.base import longest_of
from tokenloom.tokenization.code_points import any_of
from tokenloom.tokenization.definition import BYTE_LEVEL_ALPHABET, PLAIN_TOKEN, Json, stage_of, steps_of
from tokenloom.tokenization.fast_path import SEPARATOR, Unsupported, check_model, digits, sentencepiece
from tokenloom.tokenization.huggingface import HuggingFaceTokenizer
from tokenloom.tokenization.split_patterns import SPLIT_PATTERNS

# What `lstrip` and `rstrip` remove: Unicode's White_Space, which is less than `str.strip` would.
_WHITE_SPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))

SPACE_PAIR = "\u07fc"  # unassigned, and two bytes long as well
_NFC = {"type": "NFC"}
_DIGITS = {"type": "Digits", "individual_digits": True}
_PREPEND = {"type": "Prepend", "prepend": "▁"}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_IDLE_SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}


@dataclass
class Pieces:
    """Text k is `texts[bounds[k]:bounds[k + 1]]`, with one of `tokens` before each piece but the first."""

    texts: Any
    bounds: Int64s
    tokens: Array

    @property
    def follows_token(self) -> Bools:
        follows = np.ones(len(self.texts), np.bool_)
        follows[self.bounds[:-1]] = False
        return follows

    def joined(self, encoded: Documents) -> Documents:
        """A document per text, from one per piece."""
        ids = np.insert(encoded.tokens, encoded.offsets[:-1][self.follows_token], self.tokens)
        return Documents(ids, encoded.offsets[self.bounds] + self.bounds - np.arange(len(self.bounds)))

    def any_per_text(self, flags: Bools) -> Bools:
        return np.logical_or.reduceat(flags, self.bounds[:-1])


class TokenCutter:
    """Cuts texts at their added tokens, as the reference does first, so that gigatoken sees only what lies between.

    Every conversation holds special tokens. Where gigatoken cannot match those itself (Llama 2, Mistral, Phi-3), all of
    them would otherwise go to the reference. It serves the tokens that are matched before the text is normalized.
    """

    def __init__(self, tokens: list[Json], unmatched: list[str]) -> None:
        self._ids = {token["content"]: token["id"] for token in tokens}
        self._stripping_left = {token["content"] for token in tokens if token["lstrip"]}
        self._stripping_right = {token["content"] for token in tokens if token["rstrip"]}
        self._pattern = re.compile(f"({longest_of(self._ids).pattern})")
        self._unmatched_pattern = any_of(unmatched)

    @classmethod
    def of(cls, added_tokens: list[Json], literals: list[str]) -> "TokenCutter | None":
        """None if gigatoken matches all the tokens, or if their rules are more than this class knows."""
        tokens = [token for token in added_tokens if not token["normalized"]]
        texts = [token["content"] for token in tokens]
        unmatched = sorted(set(texts) & set(literals))
        strips = any(token["lstrip"] or token["rstrip"] for token in tokens)
        if not unmatched or any(token["single_word"] for token in tokens):
            return None
        if strips and any(text != text.strip() for text in texts):
            return None
        return cls(tokens, unmatched)

    def is_needed(self, texts: Any) -> bool:
        return bool(holds(texts, self._unmatched_pattern).any())

    def cut(self, texts: Any) -> Pieces:
        pieces: list[str] = []
        tokens: list[str] = []
        counts = []
        for text in texts.to_pylist():
            parts = self._pattern.split(text)  # piece, token, piece, ...
            if self._stripping_left or self._stripping_right:
                self._strip(parts)
            pieces += parts[::2]
            tokens += parts[1::2]
            counts.append(len(parts) // 2 + 1)
        return Pieces(strings_of(pieces), offsets_of(counts), np.array([self._ids[each] for each in tokens], np.int64))

    def _strip(self, parts: list[str]) -> None:
        for place in range(1, len(parts), 2):
            if parts[place] in self._stripping_left:
                parts[place - 1] = parts[place - 1].rstrip(_WHITE_SPACE)
            if parts[place] in self._stripping_right:
                parts[place + 1] = parts[place + 1].lstrip(_WHITE_SPACE)


@dataclass
class FastPlan:
    family: str
    definition: str = ""  # what gigatoken is given
    literals: list[str] = field(default_factory=list)  # a document that holds one goes to the reference,
    ranges: code_points.Ranges = field(default_factory=list)  # as does one that holds such a character,
    vocab_size: int = 0  # or that comes out with an id from here up that has no expansion
    separator_id: int = 0
    replaced: dict[str, str] = field(default_factory=dict)  # in the text, before gigatoken sees it
    marks_digits: bool = False
    respelled: sentencepiece.Respelled | None = None
    needs_space: str = ""  # a text whose start matches this gets a space before it
    only_first_needs_space: bool = False  # and none comes after an added token
    cutter: TokenCutter | None = None  # for added tokens among the literals


def plan_fast_path(tokenizer: HuggingFaceTokenizer, parse_special_tokens: bool) -> FastPlan:
    def work_out() -> Json:
        try:
            return asdict(_plan(tokenizer, parse_special_tokens))
        except Unsupported as reason:
            return {"unsupported": str(reason)}

    versions = [library.installed().__version__, pa.__version__]  # a model is respelled with the help of both
    stored = tokenizer.parsed.remembered(["fast path", parse_special_tokens, versions], work_out)
    if "unsupported" in stored:
        raise Unsupported(stored["unsupported"])
    plan = FastPlan(**stored | {"respelled": stored["respelled"] and sentencepiece.Respelled(**stored["respelled"])})
    can_leave_space_out = plan.respelled or not plan.only_first_needs_space
    if parse_special_tokens and can_leave_space_out:
        plan.cutter = TokenCutter.of(tokenizer.pipeline["added_tokens"], plan.literals)
    return plan


def _plan(tokenizer: HuggingFaceTokenizer, parse_special_tokens: bool) -> FastPlan:
    pipeline = tokenizer.pipeline
    check_model(tokenizer)
    model = tokenizer.parsed.plain_model
    if len(set(model["vocab"].values())) < len(model["vocab"]):
        raise Unsupported("some of its tokens share an id")
    normalizers = steps_of(pipeline, "normalizer")
    splitters = steps_of(pipeline, "pre_tokenizer")
    given: Json = {
        "normalizer": stage_of(normalizers, "normalizer"),
        "pre_tokenizer": stage_of(splitters, "pre_tokenizer"),
    }
    given["model"] = model
    if model.get("byte_fallback"):
        plan = _sentencepiece(tokenizer, normalizers, splitters)
        if plan.family == "Gemma":
            given["pre_tokenizer"] = None  # it cuts at spaces, and the normalizer has left none
        elif respelled := sentencepiece.respell(tokenizer):
            return _respelled(tokenizer, *respelled, splitters)
    else:
        plan = _byte_level(normalizers, splitters)
        given["model"] = _with_every_byte(model, tokenizer.vocab_size)
    given["added_tokens"] = _plain_added_tokens(pipeline["added_tokens"], normalizers, parse_special_tokens, plan)
    next_id = tokenizer.vocab_size + len(given["model"]["vocab"]) - len(model["vocab"])
    if splitters[:1] == [_DIGITS]:
        given["pre_tokenizer"] = splitters[1]
        given["added_tokens"] = _with_digits(given["added_tokens"], model["vocab"], next_id, plan)
        next_id += 1
    if _prefixes_first_only(splitters):
        plan.only_first_needs_space = True
        # After a separator comes a first word. After any other added token none does, so those go to the reference.
        plan.literals += [token["content"] for token in given["added_tokens"]]
        given |= {"added_tokens": [], "pre_tokenizer": splitters[0] | {"prepend_scheme": "always"}}
    given["added_tokens"] = _with_space_pairs(given["added_tokens"], plan)
    return _completed(plan, given, tokenizer, next_id)


def _prefixes_first_only(splitters: list[Json]) -> bool:
    return any(step.get("prepend_scheme") == "first" for step in splitters)


def _respelled(
    tokenizer: HuggingFaceTokenizer, model: Json, respelled: sentencepiece.Respelled, splitters: list[Json]
) -> FastPlan:
    taken = [(ord(each), ord(each)) for each in (sentencepiece.SPACE, *sentencepiece.REPLACED.values())]
    plan = FastPlan("Llama 2", literals=respelled.literals, ranges=code_points.CLASSED_DIFFERENTLY + taken)
    plan.replaced, plan.respelled = sentencepiece.REPLACED, respelled
    plan.needs_space = "^[^ ]" if splitters else "(?s)^."
    plan.only_first_needs_space = _prefixes_first_only(splitters)
    splitter = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
    given = {"pre_tokenizer": splitter, "added_tokens": [], "model": model}
    return _completed(plan, given, tokenizer, respelled.end)


def _completed(plan: FastPlan, given: Json, tokenizer: HuggingFaceTokenizer, separator_id: int) -> FastPlan:
    plan.vocab_size, plan.separator_id = tokenizer.vocab_size, separator_id
    plan.ranges.append((ord(SEPARATOR), ord(SEPARATOR)))
    given["added_tokens"].append({"id": plan.separator_id, "content": SEPARATOR} | PLAIN_TOKEN)
    plan.definition = tokenizer.parsed.text_of(given)
    return plan


def _byte_level(normalizers: list[Json], splitters: list[Json]) -> FastPlan:
    if normalizers not in ([], [_NFC]):
        raise Unsupported("its normalizer is not NFC")
    *before, last = splitters or [{"type": None}]
    if last["type"] != "ByteLevel" or last["add_prefix_space"]:
        raise Unsupported("its pre-tokenizer is not ByteLevel without a prefix space")
    ranges = list(code_points.CLASSED_DIFFERENTLY)
    if normalizers:
        ranges += code_points.NORMALIZED_DIFFERENTLY + code_points.NORMALIZED_TO_ASCII
    if last["use_regex"] and not before:
        return FastPlan("GPT-2", ranges=ranges)
    if last["use_regex"] and before == [_DIGITS]:
        return FastPlan("StarCoder", ranges=ranges + code_points.OTHER_NUMERALS)
    for family, patterns in SPLIT_PATTERNS.items():
        # A single pattern matches all text, so keeping only its matches is the same as isolating them.
        for behavior, invert in [("Isolated", False), ("Removed", True)][: 2 if len(patterns) == 1 else 1]:
            split = {"type": "Split", "behavior": behavior, "invert": invert}
            if not last["use_regex"] and before == [split | {"pattern": {"Regex": each}} for each in patterns]:
                return FastPlan(family, ranges=ranges)
    raise Unsupported("its pre-tokenizer is not one of the known ones")


def _sentencepiece(tokenizer: HuggingFaceTokenizer, normalizers: list[Json], splitters: list[Json]) -> FastPlan:
    model, vocab = tokenizer.pipeline["model"], tokenizer.parsed.vocab
    # Gemma has a tab in the place of <0x09>. An ASCII character that is a token never falls back on its byte.
    lacking = [byte for byte in range(256) if f"<0x{byte:02X}>" not in vocab]
    if model.get("ignore_merges") or any(byte > 0x7F or chr(byte) not in vocab for byte in lacking):
        raise Unsupported("it ignores merges, or lacks some of its byte tokens")
    metaspace = {"type": "Metaspace", "replacement": "▁", "split": False}
    schemes = [[metaspace | {"prepend_scheme": scheme}] for scheme in ("first", "always")]
    if (normalizers == [_PREPEND, _REPLACE] and not splitters) or (not normalizers and splitters in schemes):
        family = "Llama 2"
    elif normalizers == [_REPLACE] and splitters in ([], [_IDLE_SPLIT]):
        family = "Gemma"
    else:
        raise Unsupported("its normalizer and pre-tokenizer are not those of Llama 2, Mistral or Gemma")
    # gigatoken reads a merge that spells "<0x41>" as that byte.
    spelled = [left + right for left, right in tokenizer.parsed.merges if left[:1] == "<" and len(left + right) == 6]
    return FastPlan(family, literals=[token for token in spelled if token.startswith("<0x")])


def _with_every_byte(model: Json, vocab_size: int) -> Json:
    """gigatoken insists on all 256 byte tokens. Missing ones get stand-in ids, which give their documents away."""
    missing = sorted(byte for byte in BYTE_LEVEL_ALPHABET if byte not in model["vocab"])
    if not missing:
        return model
    return model | {"vocab": model["vocab"] | {byte: vocab_size + number for number, byte in enumerate(missing)}}


def _plain_added_tokens(added: list[Json], normalizers: list[Json], parse_special: bool, plan: FastPlan) -> list[Json]:
    """The added tokens that are matched by their text alone. Documents that hold any other go to the reference."""
    plain = []
    for token in added:
        text = token["content"]
        rewritten = token["normalized"] and bool(normalizers)
        if rewritten and (not text.isascii() or (" " in text and normalizers != [_NFC])):
            raise Unsupported(f"the normalizer can change its added token {text!r}")
        has_rules = token["single_word"] or token["lstrip"] or token["rstrip"] or (rewritten and normalizers != [_NFC])
        if has_rules or (token["special"] and not parse_special):
            plan.literals.append(text)
        else:
            plain.append(token)
    # The reference matches raw tokens first and normalized ones in what is left; gigatoken has one pass.
    late = [token["content"] for token in plain if token["normalized"]]
    overlapping = [
        token
        for token in plain
        if not token["normalized"] and any(_can_overlap(token["content"], other) for other in late)
    ]
    plan.literals += [token["content"] for token in overlapping]
    return [token for token in plain if token["content"] not in plan.literals]


def _can_overlap(one: str, other: str) -> bool:
    edges = range(1, min(len(one), len(other)))
    return one in other or other in one or any(one[-n:] == other[:n] or other[-n:] == one[:n] for n in edges)


def _with_space_pairs(added: list[Json], plan: FastPlan) -> list[Json]:
    """Pythia has a token for each run of 2 to 24 spaces. Searching for those stops at every space and halves the speed,
    so they are respelled with a rare character. The longest run must be even, or a match could end within a pair.
    """
    spaced = sorted((token["content"] for token in added if " " in token["content"]), key=len)
    if len(spaced) % 2 == 0 or spaced != [" " * length for length in range(2, len(spaced) + 2)]:
        return added
    plan.replaced = {"  ": SPACE_PAIR}
    plan.ranges.append((ord(SPACE_PAIR), ord(SPACE_PAIR)))
    return [token | {"content": token["content"].replace("  ", SPACE_PAIR)} for token in added]


def _with_digits(added: list[Json], vocab: dict[str, int], stand_in: int, plan: FastPlan) -> list[Json]:
    if not digits.are_never_joined(vocab):
        raise Unsupported("it splits off digits, but its vocabulary joins some")
    plan.marks_digits = True
    texts = (token["content"] for token in added)
    plan.literals += [text for text in texts if any(each.isdigit() or each in digits.MARKS for each in text)]
    return [token for token in added if token["content"] not in plan.literals] + digits.added_tokens(vocab, stand_in)

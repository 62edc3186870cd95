"""Which tokenizer pipelines gigatoken may run, in what form, and which documents it must not see.

gigatoken loads many pipelines that it does not implement and then gives wrong ids, so this is a list of what is
allowed and not of what is known to fail.
"""

from dataclasses import asdict, dataclass, field

import pyarrow as pa

from tokenloom.tokenization import code_points, library
from tokenloom.tokenization.definition import (
    BYTE_LEVEL_ALPHABET,
    NFC,
    PLAIN_TOKEN,
    SPACE_AS_BAR,
    Json,
    stage_of,
    steps_of,
)
from tokenloom.tokenization.fast_path import SEPARATOR, Unsupported, digits, sentencepiece
from tokenloom.tokenization.fast_path.token_cutter import TokenCutter
from tokenloom.tokenization.huggingface import HuggingFaceTokenizer
from tokenloom.tokenization.split_patterns import SPLIT_PATTERNS

SPACE_PAIR = "\u07fc"  # unassigned, and two bytes long as well
_DIGITS = {"type": "Digits", "individual_digits": True}
_PREPEND = {"type": "Prepend", "prepend": "▁"}
_IDLE_SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}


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
    if normalizers not in ([], [NFC]):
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
    if (normalizers == [_PREPEND, SPACE_AS_BAR] and not splitters) or (not normalizers and splitters in schemes):
        family = "Llama 2"
    elif normalizers == [SPACE_AS_BAR] and splitters in ([], [_IDLE_SPLIT]):
        family = "Gemma"
    else:
        raise Unsupported("its normalizer and pre-tokenizer are not those of Llama 2, Mistral or Gemma")
    # gigatoken reads a merge that spells "<0x41>" as that byte.
    spelled = [left + right for left, right in tokenizer.parsed.merges if left[:1] == "<" and len(left + right) == 6]
    return FastPlan(family, literals=[token for token in spelled if token.startswith("<0x")])


def _with_every_byte(model: Json, vocab_size: int) -> Json:
    """gigatoken needs all 256 byte tokens. A missing one gets a made-up id that sends its document to the reference."""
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
        if rewritten and (not text.isascii() or (" " in text and normalizers != [NFC])):
            raise Unsupported(f"the normalizer can change its added token {text!r}")
        has_rules = token["single_word"] or token["lstrip"] or token["rstrip"] or (rewritten and normalizers != [NFC])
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
    """Respell Pythia's tokens for 2 to 24 spaces with a rare character, since searching for spaces halves the speed.

    The longest run must be even, or a match could end within a pair.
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

"""A SentencePiece BPE model (Llama 2, Mistral), respelled as a byte-level one that gives the same ids.

SentencePiece does not cut text into words, so gigatoken can remember little and runs several times slower. But the
usual vocabularies hold no token that joins letters to digits or punctuation, so GPT-2's pre-tokenizer may cut there
without changing a merge. Three differences remain:

- Merges start from characters, not bytes. So the first merges put together each character of the vocabulary. Where
  they stop half-way, in a character that is not in it, they leave a stand-in id that expands to those bytes.
- GPT-2 cuts after `'s`, and between punctuation and a carriage return. Both characters are replaced in the text.
- GPT-2 gives the last space of a run to the next word. So does the model, which merges spaces last, unless that space
  joins nothing. Each run therefore becomes one id, which `rejoin_spaces` can make a space longer.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenloom.arrays import Array
from tokenloom.arrow_buffers import holds, strings_of
from tokenloom.tokenization.definition import as_byte_level
from tokenloom.tokenization.huggingface import HuggingFaceTokenizer

SPACE = "▁"
REPLACED = {"'": "\u07fb", "\r": "\u07fc"}  # by unassigned characters, which count as punctuation
_LONGEST_RUN = 256  # of spaces. Its id has no expansion, so the reference takes over
_NEVER_CUT = r"(?s)^(?:.|▁?\p{L}+|▁?[\p{P}\p{S}\p{Cf}\r]+)$"
_MOST_CUT_TOKENS = 200


@dataclass
class Respelled:
    literals: list[str]  # a text that holds one is not for this model
    expansions: list[tuple[int, list[int]]]  # each stand-in, and its real ids
    runs: list[int]  # the id of 0, 1, 2, ... spaces
    end: int  # the highest id plus one

    def __post_init__(self) -> None:
        self._one_space_longer = np.zeros(self.end + 1, np.int64)
        self._one_space_longer[self.runs[1:-1]] = self.runs[2:]

    def rejoin_spaces(self, ids: Array) -> None:
        before = np.flatnonzero(ids[1:] == self.runs[1])
        longer = self._one_space_longer[ids[before]]
        joined = np.flatnonzero(longer)
        ids[before[joined]], ids[before[joined] + 1] = longer[joined], self.runs[0]


def respell(tokenizer: HuggingFaceTokenizer) -> tuple[dict[str, Any], Respelled] | None:
    """The byte-level model, and how to use it. None if the vocabulary is not of the usual kind."""
    vocab, merges = tokenizer.parsed.vocab, tokenizer.parsed.merges
    of_words = [pair for pair in merges if (pair[0] + pair[1]).strip(SPACE)]
    characters = [token for token in vocab if len(token) == 1]
    tokens = list(dict.fromkeys(characters + [left + right for left, right in of_words]))
    cut = _cut_tokens(tokens)
    added = [_as_text(token["content"]) for token in tokenizer.pipeline["added_tokens"]]
    if (
        merges[: len(of_words)] != of_words
        or not vocab.keys() >= {SPACE, *REPLACED, *(f"<0x{byte:02X}>" for byte in range(256))}
        or not set("".join(tokens)).isdisjoint([" ", *REPLACED.values()])
        # Documents that hold one of these go to the reference, so they must be rare.
        or len(cut) > _MOST_CUT_TOKENS
        or any(text.isascii() or "<0x" in text for text in cut)
        or any(len(text) < 3 for text in added)
    ):
        return None

    replacing = str.maketrans(REPLACED | {SPACE: " "})
    spelling = {token: as_byte_level(token.translate(replacing).encode()) for token in tokens}
    ids = {as_byte_level(bytes([byte])): vocab[f"<0x{byte:02X}>"] for byte in range(256)}
    ids |= {spelled: vocab[token] for token, spelled in spelling.items()}
    expansions: dict[int, list[int]] = {}
    stand_ins = itertools.count(tokenizer.vocab_size)

    def id_for(real: list[int]) -> int:
        if len(real) == 1:
            return real[0]
        expansions[number := next(stand_ins)] = real
        return number

    starts = dict.fromkeys(
        spelling[each][:length] for each in characters for length in range(2, len(spelling[each]) + 1)
    )
    ids |= {start: id_for([ids[byte] for byte in start]) for start in starts if start not in ids}
    space = spelling[SPACE]
    runs = [id_for(ids) for ids in _runs_of_spaces(tokenizer, merges[len(of_words) :])]
    runs.append(next(stand_ins))
    ids |= {space * length: runs[length] for length in range(2, len(runs))}
    respelled = [
        *([start[:-1], start[-1]] for start in starts),
        *([spelling[left], spelling[right]] for left, right in of_words if left in spelling and right in spelling),
        *([space * length, space] for length in reversed(range(1, _LONGEST_RUN))),
    ]
    model = {"type": "BPE", "vocab": ids, "merges": respelled}
    return model, Respelled(added + cut, list(expansions.items()), runs, next(stand_ins))


def _runs_of_spaces(tokenizer: HuggingFaceTokenizer, merges: list[tuple[str, str]]) -> list[list[int]]:
    """The ids of 0, 1, 2, ... spaces, by the reference, with nothing of the pipeline but the merges of spaces."""
    tokens = sorted({SPACE, *(token for left, right in merges for token in (left, right, left + right))})
    model = {"type": "BPE", "vocab": {token: number for number, token in enumerate(tokens)}, "merges": merges}
    bare = tokenizer.with_pipeline({"version": "1.0", "model": model})
    runs = bare.encode_exactly([SPACE * length for length in range(_LONGEST_RUN)], parse_special_tokens=False)
    return [[tokenizer.parsed.vocab[tokens[each]] for each in runs[length]] for length in range(_LONGEST_RUN)]


def _cut_tokens(tokens: list[str]) -> list[str]:
    is_whole = holds(strings_of(tokens), _NEVER_CUT).tolist()
    return [_as_text(token) for token, whole in zip(tokens, is_whole, strict=True) if not whole or SPACE in token[1:]]


def _as_text(token: str) -> str:
    """Without its outer spaces, since the first word of a document is given one that is not in the text."""
    return token.replace(SPACE, " ").strip(" ")

"""The tokenizers that shards record, and whether their ids can be mixed."""

from typing import TYPE_CHECKING, Any

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Int64s
from tokenloom.errors import TokenloomError
from tokenloom.shards import folder
from tokenloom.shards.base import Shard

if TYPE_CHECKING:  # training needs no tokenizer
    from tokenloom.settings.tokens import TokenizerLike
    from tokenloom.tokenization.base import Tokenizer


def tokenizers_of(shards: list[Shard]) -> list[tuple[Shard, dict[str, Any]]]:
    """Each distinct recorded tokenizer, with the first shard that has it. The largest vocabulary comes first."""
    found: dict[str, tuple[Shard, dict[str, Any]]] = {}
    for shard in shards:
        if shard.description and (facts := shard.description.tokenizer):
            found.setdefault(facts["fingerprint"], (shard, facts))
    return sorted(found.values(), key=lambda each: -each[1]["vocab_size"])


def fitting_tokenizer(
    given: "TokenizerLike", shards: list[Shard], remedy: str = "Leave `tokenizer` out."
) -> "Tokenizer":
    """Load a tokenizer for these shards. Its ids must mean what they do in each shard that records its own."""
    from tokenloom.tokenization.tokenizer_files import load_tokenizer

    tokenizer = load_tokenizer(given)
    for shard, facts in tokenizers_of(shards):
        if not tokenizer.extends(facts["fingerprint"], facts["vocab_size"]):
            raise TokenloomError(
                f"{shard.path} was tokenized with {facts['name']}, whose ids are not those of {tokenizer.name}. "
                f"{remedy}"
            )
    return tokenizer


def recorded_tokenizer(shard: Shard, facts: dict[str, Any]) -> "Tokenizer":
    from tokenloom.tokenization.tokenizer_files import from_definition, load_tokenizer, read_tokenizer_file

    copy = f"{storage.parent(shard.path)}/{folder.TOKENIZER}"
    if storage.exists(copy):
        return from_definition(facts["name"], read_tokenizer_file(copy))
    tokenizer = load_tokenizer(facts["name"])
    if tokenizer.fingerprint != facts["fingerprint"]:
        raise TokenloomError(f"{facts['name']} has changed since {shard.path} was prepared. Restore {copy}.")
    return tokenizer


def check_one_tokenizer(shards: list[Shard]) -> None:
    """One tokenizer must give all ids their meaning. It may have appended tokens to those of the other shards.

    Only what a shard records can be checked: ours their tokenizer's content, datatrove's its name.
    """
    recorded = tokenizers_of(shards)
    if len(recorded) > 1:
        (first, largest), tokenizer = recorded[0], recorded_tokenizer(*recorded[0])
        for shard, facts in recorded[1:]:
            if not tokenizer.extends(facts["fingerprint"], facts["vocab_size"]):
                raise _different(first, largest["name"], shard, facts["name"])
    named = list({shard.tokenizer_name: shard for shard in shards if shard.tokenizer_name}.values())
    if len(named) > 1:
        raise _different(named[0], named[0].tokenizer_name, named[1], named[1].tokenizer_name)


def _different(one: Shard, its_name: str | None, other: Shard, other_name: str | None) -> TokenloomError:
    return TokenloomError(
        f"{one.path} was tokenized with {its_name}, and {other.path} with a different tokenizer, {other_name}. "
        "Their ids mean different things: prepare them with the same one."
    )


def text_bytes_per_id(tokenizer: "Tokenizer", shards: list[Shard]) -> Int64s:
    """Special tokens, and the markers that were put round documents, stand for no text."""
    lengths = tokenizer.token_bytes.lengths.copy()
    no_text = {*tokenizer.special_tokens.values(), *(facts["eos_id"] for _, facts in tokenizers_of(shards))}
    lengths[np.array([each for each in no_text if each is not None], np.int64)] = 0
    lengths.setflags(write=False)
    return lengths

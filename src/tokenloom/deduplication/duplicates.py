"""`tl.duplicates`: the later copies of documents, exact or near.

The scan reduces each document to a signature (`signatures.py`). Later stages group the documents by hash
(`exact_stages.py`), and then the first of each group by band (`near_stages.py`). Neither a hash nor a band is trusted:
the candidates are read again and compared. With a key, documents are grouped by that alone.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from tokenloom.arrays import Array, Int64s
from tokenloom.corpus.stream import Stream
from tokenloom.datasets.dataset import node_of
from tokenloom.deduplication.copy_rules import CopyRules
from tokenloom.deduplication.exact_stages import EXACT, FOUND, KINDS, NEAR, REPEAT, ExactStages
from tokenloom.deduplication.near_stages import NearStages
from tokenloom.deduplication.passages import find_passages
from tokenloom.deduplication.signatures import PROMPT, ROLES_ON, VERSION, Compared, Signer, has_prompts
from tokenloom.deduplication.word_hashes import IdsAsWords, WordHasher
from tokenloom.errors import TokenloomError
from tokenloom.scanning.findings import Findings, check_share, described, evidence_of
from tokenloom.scanning.kept_work import Reusable
from tokenloom.scanning.scan import Scan, Scanned
from tokenloom.scanning.stored_tokens import decoded_between, known_tokenizer, recorded_markers
from tokenloom.settings.curation import DuplicatesSettings
from tokenloom.settings.declare import takes_arguments_of
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tree.names import is_all_splits

_EXAMPLES_OF_A_KIND = 2
_SHOWN_TOKENS, _SEARCHED_TOKENS = 60, 1 << 20


@takes_arguments_of(DuplicatesSettings)
def duplicates(settings: DuplicatesSettings) -> Findings | None:
    """Select each document that is a copy of one which stays, across all the sources of a blend.

    The first stays, or the `best`, but never one that a stage excludes in place of one that none does. The evidence is
    `duplicate_of`, its number in `data`, and without `key` their `similarity`.
    With `passages`, it selects the documents that repeat earlier lines, and the evidence is their `spans`.
    The result is None for a part that others have yet to follow.
    """
    if settings.passages:
        return find_passages(_scan_of(settings), settings)
    if settings.min_tokens != DuplicatesSettings.min_tokens:
        raise TokenloomError("`min_tokens` is the length of a passage. Pass `passages=True`, or leave it out.")
    on, exact = settings.on, settings.exact
    if exact and settings.threshold != DuplicatesSettings.threshold:
        raise TokenloomError("`exact` compares tokens, and has no use for a `threshold`. Pass one of them.")
    if settings.key is not None and (exact or on != "all" or settings.threshold != DuplicatesSettings.threshold):
        raise TokenloomError("`key` compares no text, and has no use for `exact`, `threshold` or `on`. Run them apart.")
    if on not in ROLES_ON:
        raise TokenloomError(f"`on` takes all, prompt or trained; got {on!r}.")
    least = None if exact or settings.key is not None else check_share("threshold", settings.threshold)
    scan = _scan_of(settings)
    stream, decoder = scan.stream, known_tokenizer(node_of(scan.dataset), settings.tokenizer)
    _check_has(on, stream)
    rules = CopyRules(node_of(scan.dataset), settings.key, settings.best, is_all_splits(settings.split))
    rests_on_origins = rules.check()
    compared = _compared(on, stream, None) if least is None else _compared(on, stream, decoder).without_common(stream)
    grouping = ExactStages(rules, compared, scan.num_units)
    stages = grouping.stages() if least is None else NearStages(grouping, least).stages()

    def conclude(scanned: Scanned) -> dict[str, Any]:
        if rests_on_origins:
            scanned.writer.rests_on_origins()
        found = _write_found(scanned, grouping, decoder, has_similarity=rules.key is None)
        return {"on": on, "threshold": least, "key": rules.key, "best": rules.best, **found}

    question = [VERSION, on, least, decoder and decoder.digest, rules.key, rules.best, rules.spares_held_out]
    if rules.key is not None:
        return scan.run("duplicates", question, _no_rows, conclude, _no_tokens, stages)
    # The roles of tokens take the high bits of 32.
    narrowest = np.uint32 if compared.is_masked else np.uint8
    id_type = np.result_type(narrowest, *{shard.tokens.dtype.str.replace("i", "u") for shard in stream.shards})
    left_out = xxhash.xxh3_64_hexdigest(compared.shared.tobytes())
    signer = Reusable(
        Signer(compared, id_type.str, least),
        [VERSION, on, least, decoder and decoder.digest, id_type.str, compared.is_masked, left_out],
    )
    return scan.run("duplicates", question, signer, conclude, Stream.whole, stages)


def _scan_of(settings: DuplicatesSettings) -> Scan:
    return replace(Scan.of(settings), parts_run_together=settings.together)


def _no_tokens(stream: Stream, documents: Int64s) -> None:
    return None


def _no_rows(nothing: None) -> Array:
    return np.zeros(0, [("document", "<i8")])


def _check_has(on: str, stream: Stream) -> None:
    """Refuse to compare a part that no document has. To report no copies would mislead."""
    if stream.shards and on == "prompt" and not any(map(has_prompts, stream.shards)):
        raise TokenloomError('`on="prompt"`: the data has no loss mask, and so no prompts. Leave `on` out.')
    if stream.shards and on == "trained" and all(shard.holds_prompts for shard in stream.shards):
        raise TokenloomError('`on="trained"`: the data is prompts alone, and trains on nothing. Leave `on` out.')


def _compared(on: str, stream: Stream, tokenizer: Tokenizer | None) -> Compared:
    is_masked, none_shared = any(map(has_prompts, stream.shards)), np.zeros(0, np.uint64)
    if tokenizer is None:
        return Compared(on, is_masked, IdsAsWords(), np.zeros(0, np.int64), none_shared)
    # Other special tokens are words, as they may be all that a document says: codes of audio, for one.
    markers = {marker for kind in ("bos", "eos") if (marker := tokenizer.marker(kind)) is not None}
    markers |= recorded_markers(stream.shards)
    special_ids = np.array([*markers, *tokenizer.special_tokens.values()], np.int64)
    return Compared(on, is_masked, WordHasher(tokenizer, markers), special_ids, none_shared)


def _write_found(
    scanned: Scanned, grouping: ExactStages, tokenizer: Tokenizer | None, has_similarity: bool
) -> dict[str, Any]:
    """Add the copies to the selection. Returns the counts and examples for the report."""
    evidence = ["duplicate_of", "similarity"] if has_similarity else ["duplicate_of"]
    counts = np.zeros(len(KINDS), np.int64)
    shown: dict[int, list[Any]] = {EXACT: [], NEAR: []}
    scanned.writer.add([], evidence_of({name: np.zeros(0, FOUND[name]) for name in evidence}))
    for found in scanned.pieces(grouping.found):
        counts += np.bincount(found["kind"], minlength=len(KINDS))
        if len(copies := found[found["kind"] != REPEAT]):
            scanned.writer.add(copies["document"], evidence_of({name: copies[name].copy() for name in evidence}))
        for kind, rows in shown.items():
            rows += found[found["kind"] == kind][: _EXAMPLES_OF_A_KIND - len(rows)].tolist()
    examples = [
        _example(grouping.stream, grouping.compared, tokenizer, copy, staying, similarity if has_similarity else None)
        for copy, staying, similarity, _ in shown[EXACT] + shown[NEAR]
    ]
    return {**dict(zip(KINDS, counts.tolist(), strict=True)), "examples": examples}


def _example(
    stream: Stream, compared: Compared, tokenizer: Tokenizer | None, copy: int, staying: int, similarity: float | None
) -> dict[str, Any]:
    """Both documents from shortly before they first differ, or from shortly before their first answers."""

    def opening(document: int) -> tuple[Array, int]:
        turns = compared.tokens(stream.whole(np.array([document])))
        prompt_end = turns.content.offsets[np.append(turns.roles != PROMPT, True).argmax()]
        return turns.content.tokens[:_SEARCHED_TOKENS].copy(), min(int(prompt_end), _SEARCHED_TOKENS)

    (ours, our_answer), (theirs, their_answer) = opening(copy), opening(staying)
    shorter = min(len(ours), len(theirs))
    difference = int((ours[:shorter] != theirs[:shorter]).argmax()) if shorter else 0
    our_begin, their_begin = (max((each or difference) - _SHOWN_TOKENS // 2, 0) for each in (our_answer, their_answer))
    one, other = (
        described(stream, document) | {"text": decoded_between(tokenizer, tokens, begin, begin + _SHOWN_TOKENS)}
        for document, tokens, begin in ((copy, ours, our_begin), (staying, theirs, their_begin))
    )
    return one | {"similarity": similarity, "duplicate_of": other}

"""`tl.vocab`: count a corpus in one streaming pass, and keep its commonest characters or words."""

from collections import Counter
from numbers import Real

from tokenloom import storage
from tokenloom.characters.file_documents import check_delimiter, document_blocks, find_files
from tokenloom.errors import TokenloomError, and_more, check_choice, check_integer
from tokenloom.inputs.options import Field, ReadOptions
from tokenloom.quantities import exact
from tokenloom.settings.characters import VocabSettings
from tokenloom.settings.declare import takes_arguments_of
from tokenloom.tokenization.vocabulary.lookup import count_units
from tokenloom.tokenization.vocabulary.stored import UNKNOWN, IdTable
from tokenloom.tokenization.vocabulary.vocabulary import Vocabulary, set_table


@takes_arguments_of(VocabSettings)
def vocab(settings: VocabSettings) -> Vocabulary:
    """Build a vocabulary of the text as `TextDataset` reads it, and save it if `out` is given.

    Items are taken from the commonest down until `min_count`, `max_size` or `coverage` says stop. `<unk>` and the
    characters of the delimiter are always kept, and count towards `max_size`.
    """
    out, format, max_size, coverage = settings.out, settings.format, settings.max_size, settings.coverage
    ending = check_delimiter(settings.document_delimiter)
    markers, required = [UNKNOWN] if settings.unk else [], set(ending if settings.split_on_char else "")
    check_integer("min_count", settings.min_count, 1)
    if max_size is not None:
        check_integer("max_size", max_size, max(len(markers) + len(required), 1))
    if isinstance(coverage, bool) or not isinstance(coverage, Real) or not 0 < coverage <= 1:
        raise TokenloomError(f"`coverage` must be a share above 0 and at most 1, such as 0.9999; got {coverage!r}.")
    if format is not None:
        check_choice("format", format, ("json", "flair"))
    options = ReadOptions.of(settings, fields=(Field.text(settings.text_field),))
    files = find_files(settings.inputs, options)
    if out is not None and storage.file_id(storage.absolute(out)) in {storage.file_id(each.name) for each in files}:
        raise TokenloomError(f"{storage.absolute(out)} is both an input and `out`. Save the vocabulary elsewhere.")

    counts = Counter[str]()
    for input in files:
        for block in document_blocks(input, options, ending):
            counts.update(count_units(block.texts(), settings.split_on_char))
    if not counts:
        raise TokenloomError(f"{files[0].name}{and_more(1, len(files))}: no text to count.")

    ranked = sorted(counts.keys() - markers, key=lambda item: (-counts[item], item))
    kept = {*markers, *required}
    covered, enough = sum(counts[item] for item in kept), exact(coverage) * counts.total()
    for item in ranked:
        if counts[item] < settings.min_count or len(kept) == max_size or covered >= enough:
            break
        covered += 0 if item in kept else counts[item]
        kept.add(item)
    ids = {item: number for number, item in enumerate(markers + [item for item in ranked if item in kept])}
    vocabulary = Vocabulary()
    # Without `unk`, an "<unk>" in the text is a word like any other.
    set_table(vocabulary, IdTable(ids, 0 if settings.unk else None))
    vocabulary.counts = counts
    if out is not None:
        vocabulary.save(out, format)
    return vocabulary

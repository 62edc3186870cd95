"""`tl.vocab`: count a corpus in one streaming pass, and keep its commonest characters or words."""

from collections import Counter
from collections.abc import Sequence
from numbers import Real

from tokenloom import storage
from tokenloom.characters.document_blocks import PathOrPaths, check_delimiter, document_blocks, find_files
from tokenloom.errors import TokenloomError, and_more, check_choice, check_integer
from tokenloom.inputs.options import Field, ReadOptions
from tokenloom.quantities import exact
from tokenloom.settings import Settings
from tokenloom.tokenization.vocabulary.stored import UNKNOWN, IdTable
from tokenloom.tokenization.vocabulary.units import count_units
from tokenloom.tokenization.vocabulary.vocabulary import Vocabulary, set_table


def vocab(
    inputs: PathOrPaths,
    out: storage.PathLike | None = None,
    *,
    min_count: int = 1,
    max_size: int | None = None,
    coverage: float = 1.0,
    unk: bool = True,
    split_on_char: bool = True,
    document_delimiter: str | None = "\n",
    format: str | None = None,
    text_field: str = Settings.text_field,
    input_format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    quoting: str | None = None,
    column_names: str | Sequence[str] | None = None,
    records_field: str | None = None,
    allow: str | Sequence[str] | None = None,
) -> Vocabulary:
    """Build a vocabulary of the text as `TextDataset` reads it, and save it if `out` is given.

    Items are taken from the commonest down until `min_count`, `max_size` or `coverage` says stop. `<unk>` and the
    characters of the delimiter are always kept, and count towards `max_size`.

    Args:
        inputs: files, folders, globs or URLs. An unknown suffix means plain text.
        out: the file to write; none by default.
        min_count: leave out what occurs less often.
        max_size: the most items to keep.
        coverage: stop once this share of the text is covered.
        unk: give id 0 to `<unk>`. Without it, an unknown item is an error.
        split_on_char: count characters, or else words.
        document_delimiter: what ends a document. None reads each text whole.
        format: "json" or "flair"; by default, "flair" for a name that ends in `.pkl` or `.pickle`.
        text_field, input_format, encoding, delimiter, quoting, column_names, records_field, allow: as for `prepare`.
    """
    ending = check_delimiter(document_delimiter)
    markers, required = [UNKNOWN] if unk else [], set(ending if split_on_char else "")
    check_integer("min_count", min_count, 1)
    if max_size is not None:
        check_integer("max_size", max_size, max(len(markers) + len(required), 1))
    if isinstance(coverage, bool) or not isinstance(coverage, Real) or not 0 < coverage <= 1:
        raise TokenloomError(f"coverage must be a share above 0 and at most 1, such as 0.9999; got {coverage!r}.")
    if format is not None:
        check_choice("format", format, ("json", "flair"))
    options = ReadOptions(
        fields=(Field.text(text_field),),
        input_format=input_format,
        encoding=encoding,
        delimiter=delimiter,
        quoting=quoting,
        column_names=column_names,
        records_field=records_field,
        allow=allow,
    )
    files = find_files(inputs, options)
    if out is not None and storage.file_id(storage.absolute(out)) in {storage.file_id(each.name) for each in files}:
        raise TokenloomError(f"{storage.absolute(out)} is both an input and --out. Save the vocabulary elsewhere.")

    counts = Counter[str]()
    for input in files:
        for block in document_blocks(input, options, ending):
            counts.update(count_units(block.texts(), split_on_char))
    if not counts:
        raise TokenloomError(f"{files[0].name}{and_more(1, len(files))}: no text to count.")

    ranked = sorted(counts.keys() - markers, key=lambda item: (-counts[item], item))
    kept = {*markers, *required}
    covered, enough = sum(counts[item] for item in kept), exact(coverage) * counts.total()
    for item in ranked:
        if counts[item] < min_count or len(kept) == max_size or covered >= enough:
            break
        covered += 0 if item in kept else counts[item]
        kept.add(item)
    ids = {item: number for number, item in enumerate(markers + [item for item in ranked if item in kept])}
    vocabulary = Vocabulary()
    set_table(vocabulary, IdTable(ids, 0 if unk else None))  # else "<unk>" in the text is a word like any other
    vocabulary.counts = counts
    if out is not None:
        vocabulary.save(out, format)
    return vocabulary

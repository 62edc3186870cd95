"""`tl.vocab`: count a corpus in one streaming pass, and keep its commonest characters or words."""

from collections import Counter
from numbers import Real

from tokenloom import storage
from tokenloom.characters.document_blocks import Paths, check_delimiter, document_blocks, find_files
from tokenloom.errors import TokenloomError, check_choice, check_integer
from tokenloom.inputs.blocks import ReadOptions
from tokenloom.quantities import exact
from tokenloom.tokenization.vocabulary.files import UNKNOWN, Entries
from tokenloom.tokenization.vocabulary.units import count_units
from tokenloom.tokenization.vocabulary.vocabulary import Vocabulary


def vocab(
    inputs: Paths,
    out: storage.PathLike | None = None,
    *,
    min_count: int = 1,
    max_size: int | None = None,
    coverage: float = 1.0,
    unk: bool = True,
    split_on_char: bool = True,
    document_delimiter: str = "\n",
    format: str | None = None,
    text_field: str = "text",
    input_format: str | None = None,
    encoding: str | None = None,
) -> Vocabulary:
    """Build a vocabulary of the text as `TextDataset` reads it, and save it if `out` is given.

    Items are taken from the commonest down until `min_count`, `max_size` or `coverage` says stop. `<unk>` and the
    characters of the delimiter are always kept, and count towards `max_size`.
    """
    delimiter = check_delimiter(document_delimiter)
    markers, required = [UNKNOWN] * bool(unk), set(delimiter if split_on_char else "")
    check_integer("min_count", min_count, 1)
    if max_size is not None:
        check_integer("max_size", max_size, max(len(markers) + len(required), 1))
    if isinstance(coverage, bool) or not isinstance(coverage, Real) or not 0 < coverage <= 1:
        raise TokenloomError(f"coverage must be a share above 0 and at most 1, such as 0.9999; got {coverage!r}.")
    if format is not None:
        check_choice("format", format, ("json", "flair"))
    options = ReadOptions(text_field=text_field, input_format=input_format, encoding=encoding)
    sources = find_files(inputs, options)
    if out is not None and storage.identity(storage.absolute(out)) in {storage.identity(each.name) for each in sources}:
        raise TokenloomError(f"{storage.absolute(out)} is both an input and --out. Save the vocabulary elsewhere.")

    counts = Counter[str]()
    for source in sources:
        for block in document_blocks(source, options, delimiter):
            counts.update(count_units(block.values, split_on_char))
    if not counts:
        raise TokenloomError(f"{sources[0].name}{' and the others' * (len(sources) > 1)}: no text to count.")

    ranked = sorted(counts.keys() - markers, key=lambda item: (-counts[item], item))
    kept = {*markers, *required}
    covered, enough = sum(counts[item] for item in kept), exact(coverage) * counts.total()
    for item in ranked:
        if counts[item] < min_count or len(kept) == max_size or covered >= enough:
            break
        covered += 0 if item in kept else counts[item]
        kept.add(item)
    ids = {item: number for number, item in enumerate(markers + [item for item in ranked if item in kept])}
    vocabulary = Vocabulary._of(Entries(ids, 0 if unk else None))  # else "<unk>" in the text is a word like any other
    vocabulary.counts = counts
    if out is not None:
        vocabulary.save(out, format)
    return vocabulary

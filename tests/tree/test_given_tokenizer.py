"""A tokenizer that is given must fit the shards, wherever it is given. Otherwise ids would be read as other text."""

import pytest
from helpers import prepared

import tokenloom as tl

TEXTS = ["abc abc\n", "cab\n"]
USES = {
    "find": lambda data, **given: tl.find(data, "abc", **given),
    "duplicates": tl.duplicates,
    "passages": lambda data, **given: tl.duplicates(data, passages=True, **given),
    "leaks": lambda data, **given: tl.leaks(data, against=[{"text": "a b c " * 5}], **given),
    "score": lambda data, **given: tl.score(data, stats=True, **given),
    "show": lambda data, **given: tl.show(data, document=0, **given),
    "report": lambda data, **given: tl.report(data, out=data.parent / "report.html", **given),
    "texts": lambda data, **given: tl.load(data).texts([0], **given),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("given")
    tl.Vocabulary(list("abc \n")).save(folder / "vocab.json")
    prepared(folder / "data", TEXTS, tokenizer=folder / "vocab.json", eos=False)
    return folder


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_one_with_other_ids_is_refused_though_it_has_enough_of_them(use, folder):
    with pytest.raises(tl.TokenloomError, match=r"ids are not those of bytes\. Leave `tokenizer` out"):
        use(folder / "data", tokenizer="bytes")


def test_the_shards_own_may_be_given(folder):
    assert tl.find(folder / "data", "abc", tokenizer=folder / "vocab.json").texts([0]) == TEXTS[:1]

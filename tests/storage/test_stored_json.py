import json

import pytest

import tokenloom as tl
from tokenloom import storage

SHAPE = {"count": int, "parents": [{"path": str}], "sizes": {str: int}, "note?": ({"text": str}, None)}
GOOD = {"version": 1, "count": 2, "parents": [{"path": "a"}, {"path": "b"}], "sizes": {"a": 1}}


def read(data):
    return storage.parse_json("a.json", data, 1, SHAPE, "Do this.")


@pytest.mark.parametrize("more", [{}, {"note": None}, {"note": {"text": ""}}, {"other": 1}])
def test_content_of_the_right_shape_is_returned(more):
    assert read(json.dumps(GOOD | more).encode()) == GOOD | more


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"count": "2"}, "count is text instead of a whole number"),
        ({"count": True}, "count is true or false instead of a whole number"),
        ({"parents": [{"path": "a"}, {"pith": "b"}]}, "parents[1].path is missing"),
        ({"parents": {}}, "parents is an object instead of a list"),
        ({"sizes": {"a": 1.0}}, "sizes.a is a decimal number instead of a whole number"),
        ({"note": []}, "note is a list instead of an object or null"),
        ({"note": {"text": None}}, "note.text is null instead of text"),
    ],
)
def test_the_place_of_a_fault_is_named(change, fault):
    with pytest.raises(tl.TokenloomError) as raised:
        read(json.dumps(GOOD | change).encode())
    assert str(raised.value) == f"a.json: damaged ({fault}). Do this."


@pytest.mark.parametrize("data", [b"", b"[]", b"{", b"\xff\0\0", b"[" * 100_000, b'{"version": "1"}'], ids=len)
def test_what_is_not_our_json_is_damaged(data):
    with pytest.raises(tl.TokenloomError, match=r"a\.json: damaged.*Do this\.$"):
        read(data)

"""A dataset in which every text, name and value holds markup, for the tests of the report's page."""

from helpers import prepared

import tokenloom as tl

MARKUP = """</div></table><script>document.title='ran'</script><img src=x onerror="alert(1)"><!-- &amp; {{ 7*7 }}"""
CONTROLS, SPELLED = "\x00\x1b[31m\r\u202e", r"\x00\x1b[31m\r\u202e"
COLUMN, MEMBER = "<em>score", "</title><i>web"


def marked_up(folder):
    texts = [f"{MARKUP}{CONTROLS} {n} " + "w" * 40 * n for n in range(40)]
    records = [
        {"text": text, COLUMN: n / 7, "tag": MARKUP + CONTROLS + "w" * (n % 2 * 300)} for n, text in enumerate(texts)
    ]
    data = prepared(folder / "<u>data", records, keep=[COLUMN, "tag"])
    members = [{"type": "file", "path": data, "name": name} for name in (MEMBER, "w" * 200)]
    mix = tl.load({"type": "blended", "datasets": members, "weights": [3, 1]})
    return tl.select(mix, folder / "<s>kept", where="tag <> '<script>alert(2)</script>'")

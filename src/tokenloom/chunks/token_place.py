"""Where one token stands in the text of its document."""

from dataclasses import dataclass

from tokenloom.arrays import Int64s
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.token_bytes import Decoding

_CONTINUATIONS = bytes(range(0x80, 0xC0))  # in UTF-8, the bytes that start no character


@dataclass(frozen=True)
class TokenPlace:
    """What `Chunks.locate` says of one token. The BOS of `bos="row"` is in no document, so it has only the first two.

    Attributes:
        id: the token.
        text: the characters that it covers; for a marker such as EOS, its name.
        document: its document's number in `chunks.dataset`.
        token: its place among that document's tokens.
        characters: `[begin, end)` in the document's text; empty for a marker.
        before, after: the text on either side.
        source, row: the input file, and the line or row in it, from 1.
    """

    id: int
    text: str
    document: int | None = None
    token: int | None = None
    characters: tuple[int, int] | None = None
    before: str = ""
    after: str = ""
    source: str | None = None
    row: int | None = None

    @property
    def context(self) -> str:
        """The token with the text round it."""
        return self.before + self.text + self.after


def characters_of(tokenizer: Tokenizer, ids: Int64s, token: int, text: str) -> tuple[int, int]:
    """The characters of `text`, the decoded `ids`, that one of them covers. It may cover only a part of some."""
    spelling = tokenizer.token_bytes
    if spelling.decoding is Decoding.OTHER:
        return len(tokenizer.decode(ids[:token])), len(tokenizer.decode(ids[: token + 1]))
    data, lengths = text.encode(errors="surrogatepass"), spelling.lengths[ids]
    dropped = max(int(lengths.sum()) - len(data), 0)  # spaces at the start
    begin, end = (max(int(lengths[:count].sum()) - dropped, 0) for count in (token, token + 1))

    def started_before(place: int) -> int:
        return len(data[:place].translate(None, _CONTINUATIONS))

    return (started_before(begin + 1) - 1 if begin < min(end, len(data)) else started_before(end)), started_before(end)

"""The built-in tokenizer, `bytes`."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tokenloom.arrays import Array, text_buffers
from tokenloom.documents import Documents
from tokenloom.tokenization.base import Encoded, Encoder, Tokenizer
from tokenloom.tokenization.token_bytes import Decoding, TokenBytes


class ByteTokenizer(Tokenizer, Encoder):
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a document. It needs no download."""

    DEFINITION = '{"type": "bytes", "version": 1}\n'
    description = "built in"
    vocab_size = 257

    def _fingerprint_below(self, vocab_size: int) -> str:
        return "bytes"

    @cached_property
    def token_bytes(self) -> TokenBytes:
        by_id = {byte: bytes([byte]) for byte in range(256)} | {256: b"<eos>"}
        return TokenBytes.of(by_id, self.vocab_size, Decoding.JOINED)

    def token_id(self, token: str) -> int | None:
        return 256 if token == "<eos>" else ord(token) if len(token) == 1 and token.isascii() else None

    def encode(self, texts: Any) -> Encoded:
        return Encoded(Documents(*text_buffers(texts)))

    def decode(self, ids: Sequence[int] | Array) -> str:
        return b"".join(bytes([each]) if each < 256 else b"<eos>" for each in map(int, ids)).decode(errors="replace")

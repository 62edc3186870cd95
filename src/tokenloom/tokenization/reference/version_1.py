"""tokenizers 1.0. It needs little memory for a long text, so nothing is cut."""

from typing import Any

import numpy as np

from tokenloom.arrays import offsets_of
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError
from tokenloom.lazy import lazy
from tokenloom.tokenization.reference import differences
from tokenloom.tokenization.reference.base import Reference


class Version1(Reference):
    def encode(self, texts: list[str], parse_special_tokens: bool) -> Documents:
        options = {"add_special_tokens": False, "encode_special_tokens": not parse_special_tokens}
        encodings = self._compiled(with_old_tables=False).encode_batch(texts, **options)
        for index in self._needing_old_tables(texts):
            encodings[index] = self._compiled(with_old_tables=True).encode(texts[index], **options)
        ids = [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings if len(encoding)]
        tokens = np.concatenate([np.zeros(0, np.uint32), *ids], dtype=np.uint32, casting="unsafe")
        return Documents(tokens, offsets_of(list(map(len, encodings))))

    def decode(self, ids: list[int]) -> str:
        return str(self._compiled(with_old_tables=False).decode(ids, skip_special_tokens=False))

    def _needing_old_tables(self, texts: list[str]) -> list[int]:
        if not self._screen:
            return []
        from tokenloom.arrow_buffers import strings_of  # it loads Arrow

        wide = [index for index, text in enumerate(texts) if not text.isascii()]
        caught = self._screen.catches(strings_of([texts[index] for index in wide]))
        return [wide[place] for place in np.flatnonzero(caught)]

    @lazy
    def _screen(self) -> Any:
        from tokenloom.tokenization.screen import Screen  # it loads Arrow

        ranges = [] if self._definition.is_format_2 else differences.changed_characters(self._pipeline)
        return Screen([], ranges) if ranges else None

    @lazy
    def _built(self) -> dict[bool, Any]:
        return {}

    def _compiled(self, with_old_tables: bool) -> Any:
        with self._building:
            if with_old_tables not in self._built:
                if not self._definition.is_format_2 and differences.loses_text_in_version_1(self._pipeline):
                    raise TokenloomError(
                        f"{self._name}: tokenizers {self._library.__version__} ignores its byte_fallback, and would "
                        'lose the bytes that its vocabulary lacks. Run pip install "tokenizers<1".'
                    )
                pipeline = differences.with_old_tables(self._pipeline) if with_old_tables else self._pipeline
                try:
                    specification = self._library.Tokenizer.from_str(self._definition.text_of(pipeline))
                    self._built[with_old_tables] = specification.compile()
                except ValueError as error:
                    raise TokenloomError(
                        f"{self._name}: tokenizers {self._library.__version__} does not load it ({error}). Check "
                        '`tokenizer`, or pip install "tokenizers<1", which runs more kinds of pipeline.'
                    ) from error
        return self._built[with_old_tables]

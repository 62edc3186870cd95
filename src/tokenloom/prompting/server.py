"""The token ids that a server makes of a prompt."""

import numpy as np

from tokenloom.arrow_buffers import strings_of
from tokenloom.documents import Documents
from tokenloom.errors import RecordError, TokenloomError
from tokenloom.tokenization.base import Encoder, Tokenizer
from tokenloom.tokenization.chat.template import ChatTemplate


class Server:
    """A completions endpoint adds the tokenizer's own markers; a chat endpoint adds its template and nothing else.

    Both read a special token in the prompt as that token, so `encoder` must parse them.
    """

    def __init__(self, tokenizer: Tokenizer, encoder: Encoder, template: ChatTemplate | None) -> None:
        self._encoder, self._template = encoder, template
        self._frame = ((), ()) if template else tokenizer.frame
        self.lead = len(self._frame[0])  # added tokens that stand before the prompt
        self.overhead = self.lead + len(self._frame[1])  # and all of them
        if template:
            probes = self.encode([self.render(text) for text in ("", "a", "I")])
            empty, one, other = ([*probes[number]] for number in range(3))
            if one == other:
                raise TokenloomError("The chat template leaves out the user's message. Pass another `chat_template`.")
            self.lead = next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)
            self.overhead = min(len(empty), len(one) - 1)  # a space that ends the header joins the first word

    def render(self, prompt: str) -> str:
        if self._template is None:
            return prompt
        try:
            return self._template.render([{"role": "user", "content": prompt}], add_generation_prompt=True)
        except RecordError as error:
            raise TokenloomError(f"Given one user message, {error} Pass another `chat_template`.") from error

    def encode(self, rendered: list[str]) -> Documents:
        encoded = self._encoder.encode(strings_of(rendered))
        for reason in encoded.refused.values():
            raise TokenloomError(f"In the text of a prompt, {reason}")
        documents = encoded.documents
        return documents.framed(*self._frame, np.uint32) if any(self._frame) else documents

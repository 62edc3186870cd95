"""The token ids that a server makes of a prompt, and where one is known to count otherwise than we do.

The latter follows vLLM 0.35 and SGLang 1.0.
"""

import numpy as np

from tokenloom.arrow_buffers import strings_of
from tokenloom.documents import Documents
from tokenloom.errors import RecordError, TokenloomError, warn
from tokenloom.tokenization.as_transformers import rebuilt_by_transformers
from tokenloom.tokenization.base import Encoder, Tokenizer
from tokenloom.tokenization.chat.template import ChatTemplate
from tokenloom.tokenization.huggingface import HuggingFaceTokenizer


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


def bypassed_template(tokenizer: Tokenizer) -> str | None:
    """A warning, if the control tokens are those of a model whose chats vLLM renders without its template."""

    def has(*tokens: str) -> bool:
        return all(tokenizer.token_id(token) is not None for token in tokens)

    if has("<|start|>", "<|message|>", "<|channel|>"):
        models, remedy = "gpt-oss with openai-harmony", ""
    elif has("[INST]", "[/INST]"):
        models, remedy = "Mistral's Tekken models with mistral-common", ", or start vLLM with --tokenizer-mode hf"
    else:
        return None
    return (
        f"vLLM renders chats for {models}, and not with the Jinja template that was counted here, so its lengths may "
        f"be off by a constant. For exact ones, leave out `chat`{remedy}."
    )


def as_served(written: Tokenizer, format: str) -> Tokenizer:
    """As transformers rebuilds it, unless the file is for SGLang and that undoes the change."""
    rebuilt = rebuilt_by_transformers(written) or written
    return written if format == "sglang" and _is_restored_by_sglang(written, rebuilt) else rebuilt


def warn_of_two_counts(written: Tokenizer, rebuilt: Tokenizer, disputed: int, count: int) -> None:
    """Warn if the tokenizer as `written` and as `rebuilt` by transformers count some prompts differently."""
    if disputed:
        others = "SGLang, or another server" if _is_restored_by_sglang(written, rebuilt) else "a server"
        warn(
            f"transformers 5 does not run this tokenizer as its tokenizer.json says, and the two count {disputed:,} of "
            f"the {count:,} prompts differently. The lengths are those of transformers, which vLLM uses. For {others} "
            "that follows the file, pass the path of its tokenizer.json as `tokenizer`."
        )


def _is_restored_by_sglang(written: Tokenizer, rebuilt: Tokenizer) -> bool:
    return _kind_of_pre_tokenizer(written) not in (None, _kind_of_pre_tokenizer(rebuilt))


def _kind_of_pre_tokenizer(tokenizer: Tokenizer) -> object:
    step = tokenizer.pipeline["pre_tokenizer"] if isinstance(tokenizer, HuggingFaceTokenizer) else None
    return step and step["type"]

"""Where a server is known to count otherwise than we do. This follows vLLM 0.35 and SGLang 1.0."""

from tokenloom.errors import warn
from tokenloom.tokenization.as_transformers import rebuilt_by_transformers
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.huggingface import HuggingFaceTokenizer


def bypassed_template(tokenizer: Tokenizer) -> str | None:
    """vLLM renders the chats of these models with their makers' libraries. Their control tokens tell them."""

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
    """transformers has `rebuilt` the tokenizer, and the two count so many prompts differently."""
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

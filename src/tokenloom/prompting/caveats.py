"""Where a server is known to count otherwise than we do. This follows vLLM 0.35 and SGLang 1.0."""

from tokenloom.errors import warn
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.huggingface import HuggingFaceTokenizer

_BY_THE_FILE = "pass the path of its tokenizer.json as --tokenizer"


def warn_of_bypassed_template(tokenizer: Tokenizer) -> None:
    """vLLM renders the chats of these models with their makers' libraries. Their control tokens tell them."""

    def has(*tokens: str) -> bool:
        return all(tokenizer.token_id(token) is not None for token in tokens)

    if has("<|start|>", "<|message|>", "<|channel|>"):
        models, remedy = "gpt-oss with openai-harmony", ""
    elif has("[INST]", "[/INST]"):
        models, remedy = "Mistral's Tekken models with mistral-common", ", or start vLLM with --tokenizer-mode hf"
    else:
        return
    warn(
        f"vLLM renders chats for {models}, and not with the Jinja template that was counted here, so its lengths may "
        f"be off by a constant. For exact ones, leave out --chat{remedy}."
    )


def warn_of_two_counts(written: Tokenizer, rebuilt: Tokenizer, format: str, disputed: int, count: int) -> None:
    """transformers has `rebuilt` the tokenizer, and the two count so many prompts differently."""
    differences = f"the two count {disputed:,} of the {count:,} prompts differently"
    is_restored = _kind_of_pre_tokenizer(written) not in (None, _kind_of_pre_tokenizer(rebuilt))
    if is_restored and format == "sglang":
        warn(
            "SGLang restores the pre-tokenizer of tokenizer.json, which transformers 5 replaces. The lengths are "
            f"those of transformers: {differences}, and the answers were not compared. For SGLang, {_BY_THE_FILE}."
        )
    elif disputed:
        others = "SGLang, or another server" if is_restored else "a server"
        warn(
            f"transformers 5 does not run this tokenizer as its tokenizer.json says, and {differences}. The lengths "
            f"are those of transformers, which vLLM uses. For {others} that follows the file, {_BY_THE_FILE}."
        )


def _kind_of_pre_tokenizer(tokenizer: Tokenizer) -> object:
    step = tokenizer.pipeline["pre_tokenizer"] if isinstance(tokenizer, HuggingFaceTokenizer) else None
    return step and step["type"]

"""gigatoken, and the guards that keep its ids equal to the reference's."""

from tokenloom.tokenization.huggingface import HuggingFaceTokenizer

SEPARATOR = "\uffff"  # a noncharacter. As an added token, it makes gigatoken start afresh


class Unsupported(Exception):
    """Why the reference has to run."""


def check_model(tokenizer: HuggingFaceTokenizer) -> None:
    """The part of the plan that costs nothing."""
    model = tokenizer.pipeline["model"]
    if model["type"] != "BPE":
        raise Unsupported(f"{model['type']} models have no fast path")
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise Unsupported("it marks parts of words with a prefix or suffix")
    if tokenizer.parsed.is_format_2:
        raise Unsupported("gigatoken does not read the files that tokenizers 1 saves")

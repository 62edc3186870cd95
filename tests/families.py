"""The tokenizers under test: real ones from the hub, and small ones trained here with a family's pipeline."""

import functools
import itertools
import json
import random
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tokenloom.arrow_buffers import strings_of
from tokenloom.tokenization.tokenizer_files import from_definition, load_tokenizer

DATA = Path(__file__).parent / "data"
INTEROP = DATA / "interop"
EXPECTED = {path.parent.name: json.loads(path.read_text()) for path in INTEROP.glob("*/expected.json")}
HARD_TEXT = [json.loads(line)["text"] for line in (DATA / "hard_text.jsonl").read_bytes().splitlines()]
PROSE = (Path(__file__).parents[1] / "LICENSE").read_text()

GPT2 = "openai-community/gpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google-t5/t5-small"
BERT = "google-bert/bert-base-uncased"
ROBERTA = "FacebookAI/roberta-base"
XLMR = "FacebookAI/xlm-roberta-base"
PYTHIA = "EleutherAI/pythia-70m"

# Spelled out in full, as the models' own files have them, and not imported from the code under test.
_TAIL = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_S = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_1 = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
_WORD_2 = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
PATTERNS = {
    "llama3": [_S + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _TAIL],
    "qwen2": [_S + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _TAIL],
    "qwen3.5": [_S + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _TAIL],
    "o200k": [f"{_WORD_1}{_S}?|{_WORD_2}{_S}?|" + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _TAIL],
    "tekken": [f"{_WORD_1}|{_WORD_2}|" + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _TAIL],
    "deepseek": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
        "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ],
}
PATTERNS["olmo2"] = PATTERNS["llama3"]
TRAINED = [*PATTERNS, "llama2", "mistral", "phrases", "llama2-phrases", "gemma"]
FAST = [GPT2, ROBERTA, PYTHIA, SMOLLM, *TRAINED]
ALL = [*FAST, XLMR, T5, BERT]


def train(family, texts=(*HARD_TEXT, PROSE), size=3000):
    """A `tokenizers.Tokenizer` with the family's pipeline."""
    if family in PATTERNS:
        tokenizer = Tokenizer(models.BPE(ignore_merges=family in ("llama3", "o200k", "tekken")))
        how = {"behavior": "removed", "invert": True} if family == "olmo2" else {"behavior": "isolated"}
        splits = [pre_tokenizers.Split(Regex(pattern), **how) for pattern in PATTERNS[family]]
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, byte_level])
        tokenizer.decoder = decoders.ByteLevel()
        if family.startswith("qwen") or family == "deepseek":
            tokenizer.normalizer = normalizers.Sequence([]) if family == "deepseek" else normalizers.NFC()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
        tokenizer.train_from_iterator(texts, trainer)
        definition = json.loads(tokenizer.to_str())
        vocab = definition["model"]["vocab"]
        vocab["Ġzyzzyva"] = len(vocab)  # no merge leads here: only `ignore_merges` finds it
        tokenizer = Tokenizer.from_str(json.dumps(definition))
    else:
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
        # As in the real vocabularies: no token joins letters to punctuation, digits stand alone, and tab and newline
        # are bytes. In "phrases", tokens may span anything.
        pieces = pre_tokenizers.Split(
            Regex(r"▁?[\p{L}\p{M}]+|▁?[[\p{P}\p{S}\p{Cf}\r²]&&[^▁]]+|[^\t\n]"), "removed", invert=True
        )
        spaces = pre_tokenizers.Metaspace(split=False)
        tokenizer.pre_tokenizer = spaces if "phrases" in family else pre_tokenizers.Sequence([spaces, pieces])
        reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        options = {
            "special_tokens": reserved,
            "limit_alphabet": 300,
            "initial_alphabet": ["\r"],
        }
        tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=size, show_progress=False, **options))
        definition = json.loads(tokenizer.to_str()) | {"added_tokens": [], "pre_tokenizer": None}
        model = definition["model"]
        if family == "gemma":
            model["vocab"]["\t"] = model["vocab"].pop("<0x09>")
        # Mistral's runs of spaces, which are merged last.
        runs = ["▁" * length for length in (16, *range(14, 0, -1))]
        for left, right in itertools.product(runs, runs):
            if left + right in runs and [left, right] not in model["merges"]:
                model["vocab"].setdefault(left + right, len(model["vocab"]))
                model["merges"].append([left, right])
        tokenizer = Tokenizer.from_str(json.dumps(definition))
        if "llama2" in family:
            tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        elif family == "gemma":
            tokenizer.normalizer = normalizers.Replace(" ", "▁")
            tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
            added = ["\n", "\n\n", "\n\n\n", "\t\t", "▁▁", "▁▁▁", "<table>"]
            tokenizer.add_tokens([AddedToken(token, normalized=False) for token in added])
        else:
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        tokenizer.decoder = decoders.Sequence(steps[:-1] if family == "gemma" else steps)
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in ("<s>", "</s>")])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    if family in ("llama3", "llama2", "mistral", "gemma"):
        bos = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
    return tokenizer


@functools.cache
def tokenizer_of(name):
    """Our tokenizer object, which every function that takes `tokenizer=` accepts."""
    if name not in TRAINED:
        return load_tokenizer(name)
    return from_definition(name, train(name).to_str(), {"bos_token": "<s>", "eos_token": "</s>"})


@functools.cache
def reference_of(name, parse_special_tokens=False):
    """The oracle: `tokenizers` itself."""
    reference = Tokenizer.from_str(tokenizer_of(name).definition)
    reference.encode_special_tokens = not parse_special_tokens
    return reference


def reference_ids(name, texts, parse_special_tokens=False):
    encodings = reference_of(name, parse_special_tokens).encode_batch(list(texts), add_special_tokens=False)
    return [encoding.ids for encoding in encodings]


PIECES = [
    *" \n\t\r'.,/_-!<>|0129aAsStzé▁ſßİ中文の한ไ٣²\0\x85\xa0\u0301\u0323\u200d\u3000\u212a\u0295\U0001f600",
    *"\uffff\u07fb\u07fc",  # the fast path has its own uses for these
    *["  ", "    ", " " * 21, "\n\n", "\r\n", "'s", "'LL", " the", "The", "123", " zyzzyva", "<0x41>"],
    *["<s>", "</s>", "<think>", "<|endoftext|>", "<mask>", "<|im_end|>", "[SEP]"],
]


def random_texts(count, seed=0, pieces=PIECES):
    rng = random.Random(seed)

    def piece():
        if rng.random() < 0.95:
            return rng.choice(pieces)
        return chr(rng.choice([rng.randrange(0xD800), rng.randrange(0xE000, 0x20000)]))

    return ["".join(piece() for _ in range(rng.randrange(25))) for _ in range(count)]


def encode(encoder, texts):
    documents = encoder.encode(strings_of(texts)).documents
    return [documents[index].tolist() for index in range(len(documents))]

"""Score documents with a Hugging Face classifier. It needs `torch` and `transformers`.

    python examples/score_with_a_classifier.py data/web data/web-scored

Stop it at any time: the same command goes on. For several GPUs, give each a share:

    torchrun --nproc-per-node 8 examples/score_with_a_classifier.py data/web data/web-scored --part auto
"""

import argparse
import os

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import tokenloom as tl

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data")
parser.add_argument("out")
parser.add_argument("--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
parser.add_argument("--part")
arguments = parser.parse_args()


class Classifier:
    """tokenloom builds it once for each worker, and then calls it with lists of texts."""

    def __init__(self):
        self.device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
        self.tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        self.model = AutoModelForSequenceClassification.from_pretrained(arguments.model).to(self.device)

    @torch.inference_mode()
    def __call__(self, texts):
        inputs = self.tokenizer(texts, padding=True, truncation=True, max_length=512, return_tensors="pt")
        logits = self.model(**inputs.to(self.device)).logits
        # A model with one output, such as FineWeb-Edu's, gives a grade. Of any other, take the last class's chance.
        return logits[:, 0] if logits.shape[1] == 1 else logits.softmax(dim=1)[:, -1]


scored = tl.score(arguments.data, Classifier, arguments.out, batch_size=16, part=arguments.part, progress=True)
if scored is not None:  # of several parts, the last to end has the result
    scores = scored.table(["score"])["score"].to_numpy()
    for title, document in (("Lowest", scores.argmin()), ("Highest", scores.argmax())):
        print(f"{title}, {scores[document]:.4f}: {scored.texts([document])[0][:200]!r}")

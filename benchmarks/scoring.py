"""`score --stats`, `texts` and `tl.score` with a function that costs nothing.

Rates are bytes of JSON Lines per CPU second of the whole process, on the whole corpus. Each is set against its target,
since no other tool does this work on tokens.
"""

from benchmarks.harness import GPT2, TOKENLOOM, Bench, Row, measure, measure_function

DOCUMENTS_AT_ONCE = 1000


def decode_in_bulk(data):
    import tokenloom as tl

    dataset = tl.load(data)
    for first in range(0, dataset.num_documents, DOCUMENTS_AT_ONCE):
        dataset.texts(range(first, min(first + DOCUMENTS_AT_ONCE, dataset.num_documents)))


def score_by_length(data, out):
    import tokenloom as tl

    tl.score(data, lambda texts: list(map(len, texts)), out, overwrite=True)


def run(bench: Bench) -> list[Row]:
    mixed, small, out = (bench.scratch / name for name in ("mixed", "small", "out"))
    for data in (mixed, small):
        measure(TOKENLOOM, "prepare", bench.corpus / f"{data.name}.jsonl", "--out", data, "--tokenizer", GPT2)
    megabytes = (bench.corpus / "mixed.jsonl").stat().st_size / 1e6

    def row(work, target, contender):
        whole, tenth = bench.medians(lambda: contender(mixed), lambda: contender(small))
        rate = megabytes / whole.cpu_seconds
        verdict = "met" if rate >= target else "MISSED"
        note = f"target {target} MB/s: {verdict}; {tenth.peak_mb:.0f} MB of memory on a tenth of the corpus"
        return Row(work, f"{rate:.0f} MB/s", "", peak_mb=whole.peak_mb, note=note)

    return [
        row(
            "`score --stats`",
            80,
            lambda data: measure(TOKENLOOM, "score", data, "--stats", "--out", out, "--overwrite"),
        ),
        row("`texts`", 100, lambda data: measure_function(decode_in_bulk, data)),
        row("`tl.score` with a trivial function", 70, lambda data: measure_function(score_by_length, data, out)),
    ]

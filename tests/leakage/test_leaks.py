"""`leaks`, against a naive search of the decoded text."""

import csv
import json
import random
import re
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from families import BERT, GPT2, T5, tokenizer_of
from helpers import prepared, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

import tokenloom as tl
from tokenloom.documents import Documents
from tokenloom.leakage import benchmarks, suspects, word_runs
from tokenloom.scanning import text_batches, words

CHINESE = "天地玄黄宇宙洪荒日月盈昃辰宿列张寒来暑往秋收冬藏闰余成岁律吕调阳"


def words_of(text):
    text = "".join(each if each.isalnum() or unicodedata.category(each)[0] == "M" else " " for each in text)
    text = "".join(each for each in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(each))
    return re.sub("([\u4e00-\u9fff])", r" \1 ", text).split()


def naive_overlap(item, document, size):
    item, document = words_of(item), words_of(document)
    spans = {"".join(document[low:high]) for high in range(len(document) + 1) for low in range(high)}
    size = min(size, len(item))
    found = [first for first in range(len(item) - size + 1) if "".join(item[first : first + size]) in spans]
    return len({word for first in found for word in range(first, first + size)}) / len(item)


def sentence(rng, count, letters="abcdefghijklmnopqrstuvwxyz"):
    return " ".join("".join(rng.choices(letters, k=rng.randrange(1, 8))) for _ in range(count))


def evidence_of(found):
    return {row["parent_document"]: (row["item"], row["overlap"]) for row in found.table().to_pylist()}


@given(st.lists(st.text("aB1 ,\n_é\u0301ßЖ天’😀", max_size=12), min_size=1, max_size=4), st.integers(1, 9))
def test_words_are_the_same_wherever_pieces_and_characters_are_cut(texts, piece):
    documents = Documents.from_lists([list(text.encode()) for text in texts])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(words, "_PIECE_TOKENS", piece)
        found = benchmarks._words_of(words.Speller(tokenizer_of("bytes")), iter([documents]))
    spelled = [found.letters[low:high].tobytes().decode() for low, high in zip(found.bounds, found.bounds[1:])]  # noqa: B905
    assert spelled == [word for text in texts for word in words_of(text)]
    sizes = [len("".join(words_of(text)).encode()) for text in texts]
    assert found.document_ends.tolist() == [sum(sizes[: count + 1]) for count in range(len(texts))]


@pytest.mark.parametrize(
    ("size", "letters", "piece"), [(13, "abcdeéЖ天地", 50), (3, "abcdefg", 7), (13, "01", 1 << 18)]
)
def test_overlaps_are_those_of_a_naive_search(size, letters, piece, tmp_path, monkeypatch):
    monkeypatch.setattr(words, "_PIECE_TOKENS", piece)
    rng = random.Random(size)
    items = [sentence(rng, rng.randrange(8, 35), letters) for _ in range(12)]
    parts = [item[rng.randrange(-9, 40) :][: rng.randrange(20, 200)] for item in items * 2]
    # An item that is cut in two by the end of a document is in neither.
    texts = [*items[:3], items[3][:20], items[3][20:], *(f"{sentence(rng, 3)} {part}" for part in parts)]
    found = tl.leaks(prepared(tmp_path / "data", texts), [items], words=size, threshold=0.1, common=99)
    overlaps = [[naive_overlap(item, text, size) for item in items] for text in texts]
    expected = {n: (each.index(max(each)), max(each)) for n, each in enumerate(overlaps) if max(each) >= 0.1}
    assert evidence_of(found) == expected and any(overlap < 1 for _, overlap in expected.values())
    assert found.report["benchmarks"][0]["leaked"] == sum(max(each) >= 0.1 for each in zip(*overlaps, strict=True))


@pytest.mark.parametrize("name", [GPT2, "llama2", T5, BERT])
def test_case_punctuation_spacing_and_tokens_do_not_matter(name, tmp_path):
    item = "Janet's well-known café sells 1,200 eggs per day; she eats three for breakfast and bakes with four more."
    disguised = [
        item.upper(),
        re.sub(r"[^\w ]", "", item),
        re.sub(r"\W", " \n ", item),
        unicodedata.normalize("NFD", item.replace("'", "’")),
        f"Q: “{item.replace(' ', ', ')}”",
    ]
    others = [" ".join(reversed(item.split())), item.replace("eggs", "hens"), CHINESE[:12] + "。" + CHINESE[14:26]]
    texts = [*disguised, *others, "，".join(CHINESE)]
    markers = {"eos_token": "[SEP]"} if name == BERT else {}
    data = prepared(tmp_path / "data", texts, tokenizer=tokenizer_of(name), **markers)
    expected = dict.fromkeys(range(5), (0, 1)) | ({} if name in (T5, BERT) else {8: (1, 1)})  # they lack the characters
    assert evidence_of(tl.leaks(data, [[item, CHINESE]])) == expected


def test_an_instruction_that_items_share_does_not_count(tmp_path):
    rng = random.Random(0)
    instruction, questions = sentence(rng, 40), [sentence(rng, 9) for _ in range(10)]
    items = [f"{instruction} {question}" for question in questions] + [instruction + " why"]
    texts = [instruction, questions[3], items[4], f"{instruction} {questions[5][:12]}", items[10]]
    data = prepared(tmp_path / "data", texts)
    found = tl.leaks(data, [items])
    assert evidence_of(found) == {1: (3, 1), 2: (4, 1), 4: (10, 1)} and not found.report["benchmarks"][0]["too_short"]
    assert 0 in evidence_of(tl.leaks(data, [items], common=20))


def test_short_items_are_matched_whole_and_repeated_ones_are_not_common(tmp_path):
    short, rng = "who wrote the novel about the great white whale", random.Random(0)
    long = sentence(rng, 30)
    data = prepared(tmp_path / "data", [f"So, {short}?", short[:-6], f"{short}s", "yes it is", long])
    found = tl.leaks(data, [[short, "yes it is", "", *[long] * 9]])
    assert evidence_of(found) == {0: (0, 1), 4: (3, 1)}
    assert [found.report["benchmarks"][0][key] for key in ("items", "leaked", "too_short")] == [12, 10, 2]
    assert 3 in evidence_of(tl.leaks(data, [[short, "yes it is"]], min_words=3))


def test_any_long_field_makes_a_leak_and_short_ones_do_together(tmp_path):
    rng = random.Random(0)
    records = [
        {"question": sentence(rng, 10), "answer": sentence(rng, 30)},
        {"question": sentence(rng, 5), "answer": {"choices": [sentence(rng, 2), sentence(rng, 2), 42]}},
    ]
    one, other = records
    texts = [f"Q: {one['question']} Answer: {one['answer']}", one["answer"], one["question"]]
    texts.append(f"{other['question']}? {other['answer']['choices']}")
    found = tl.leaks(prepared(tmp_path / "data", texts), iter(records), fields=["question", "answer"])
    assert evidence_of(found) == {0: (0, 1), 1: (0, 1), 2: (0, 1), 3: (1, 1)}


def test_several_benchmarks_in_any_format_and_the_report(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = random.Random(0)
    items = [sentence(rng, 20) for _ in range(8)]
    write_jsonl(tmp_path / "a.jsonl", [{"question": items[0]}, {"question": items[1]}])
    pq.write_table(pa.table({"prompt": items[2:4]}), "b.parquet")
    with open("c.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["id", "question"], [1, items[4]], [2, items[5]]])
    (tmp_path / "d.txt").write_text("\r\n".join(items[6:]))
    prepared(tmp_path / "data", [f"{sentence(rng, 300)} {item}" for item in [*items[1::2], items[0]]])
    against = [word for name in ("a.jsonl", "b.parquet", "c.csv", "d.txt") for word in ("--against", name)]
    command = ["leaks", "data", *against, "--fields", "question,prompt", "--document-per", "line"]
    report = json.loads(cli(*command, "--json").out)
    assert [each["share"] for each in report["benchmarks"]] == [1, 0.5, 0.5, 0.5]
    assert all(each["text"].startswith(each["item"]["text"]) for each in report["examples"])
    shown = cli(*command, "--out", "leaked").out
    assert re.search(r"b.parquet +2 +1 +50.00% +1 +0", shown) and re.search(
        f"{items[1][:20]}.* │ {items[1][:20]}", shown
    )
    assert tl.load("leaked").table()["benchmark"].to_pylist() == ["a.jsonl", "b.parquet", "c.csv", "d.txt", "a.jsonl"]


def test_against_a_dataset_with_another_tokenizer_and_against_a_split(tmp_path):
    rng = random.Random(0)
    texts = [sentence(rng, 30) for _ in range(40)]
    data, held_out = prepared(tmp_path / "data", texts), prepared(tmp_path / "held", texts[5:7], tokenizer=GPT2)
    (config := tmp_path / "config.json").write_text(json.dumps({"type": "file", "path": "held"}))
    for against in (held_out, tl.load(held_out), held_out / "train.yaml", config, [tl.load(held_out)]):
        assert evidence_of(tl.leaks(data, against)) == {5: (0, 1), 6: (1, 1)}
    both = prepared(tmp_path / "both", texts + [text.upper() for text in texts], splits="train=0.8,validation=0.2")
    train, validation = (
        {data.decode(data.document(n)).lower() for n in range(data.num_documents)}
        for data in (tl.load(both), tl.load(both, split="validation"))
    )
    assert tl.leaks(both, both, against_split="validation").num_documents == len(train & validation) > 0
    with pytest.raises(tl.TokenloomError, match="`against_split`"):
        tl.leaks(both, both)


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ('{"id": 1, "question": "a b c"}', [], 'no field "text" (found: id, question). Name those'),
        ('{"question": "a"}', ["--fields", "question,questoin"], 'Did you mean "question"?'),
        ('{"text": "a"}\n{"text": \n', [], "test.jsonl, line 2"),
        ("", [], "test.jsonl"),
        ('{"text": "a"}', ["--against-split", "test"], "Leave them out"),
        ('{"text": "a"}', ["--fields", "text,"], "commas between them"),
        ('{"text": "a"}', ["--words", "0"], "at least 1"),
        ('{"text": "a b"}\n{"text": "(c)"}\n{"text": ""}', [], "no item has 8 words"),
        (json.dumps({"text": "a" * 2000}), [], "the limit"),
    ],
)
def test_bad_benchmarks(content, arguments, message, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(benchmarks, "MAX_LETTERS", 1500)
    (tmp_path / "test.jsonl").write_text(content)
    outcome = cli("leaks", prepared(tmp_path / "data", ["a"]), "--against", tmp_path / "test.jsonl", *arguments)
    assert outcome.code == 1 and message in outcome.err


QUESTION, CHOICES = "What stops a boat drifting sideways?", ["the keel", "the stern flag", "an anchor rope", "a lamp"]


def lettered(labels, choices=CHOICES):
    return QUESTION + "".join(f"\n{label} {choice}" for label, choice in zip(labels, choices, strict=True))


@pytest.mark.parametrize(
    "record",
    [
        {"question": QUESTION, "choices": CHOICES, "answer": 0},
        {"question": QUESTION, "choices": {"text": CHOICES, "label": list("ABCD")}, "answer": "A"},
        {"question": QUESTION, "choices": lettered(["(A)", "(B)", "(C)", "(D)"]).splitlines()[1:]},
        {"question": QUESTION} | dict(zip("abcd", CHOICES, strict=True)),
        {"question": lettered(["a)", "b)", "c)", "d)"])},
    ],
)
def test_choices_are_found_however_either_side_letters_them(record, tmp_path, monkeypatch):
    monkeypatch.setattr(words, "_PIECE_TOKENS", 37)
    styles = ["A. B. C. D.", "(1) (2) (3) (4)", "i) ii) iii) iv)", "- - - -", "甲 乙 丙 丁", "Option:1 2 3 4"]
    copies = [*(lettered(style.split()) for style in styles), lettered("ABCD", CHOICES[::-1])]
    apart = [f"{QUESTION} {'and so on ' * 30} {' '.join(CHOICES)}", QUESTION, " ".join(CHOICES)]
    data = prepared(tmp_path / "data", [*copies, *apart, lettered("ABCD", ["the keel", "wind", "an oar", "luck"])])
    assert evidence_of(tl.leaks(data, iter([record]), fields=list(record))) == dict.fromkeys(range(7), (0, 1))


def test_the_choices_of_a_long_question_prove_nothing_alone(tmp_path):
    question = sentence(random.Random(0), 15)
    choices = ["I only", "I and II only", "II and III only", "the supply curve will shift to the right"]
    data = prepared(tmp_path / "data", [f"Which hold? {choices}", question])
    found = tl.leaks(data, [{"question": question, "choices": choices}], fields="question,choices")
    assert evidence_of(found) == {1: (0, 1)}


@pytest.mark.parametrize(
    "template",
    [
        "{name} has {a} {things} and buys {b} more. {name} gives {c} to {other}. How many {things} are left?",
        "Every day before school {name} walks to the old barn behind the house and collects {a} {things}, to share "
        "them equally with {c} friends from the village. How many does each of the friends get?",
        "What is {a} {sign} {b}? Work it out in your head, and then write down only the number.",
        "Complete the sequence, making sure that all the brackets are closed properly. Input: {brackets}",
        "{brackets}",
    ],
)
def test_items_from_a_template_are_told_from_its_other_instances(template, tmp_path):
    rng, names, instances = random.Random(0), ["Ann", "Tom", "Raj", "Olga", "Chen", "Femi"], {}
    while len(instances) < 300:
        slots = {"name": rng.choice(names), "other": rng.choice(names), "things": rng.choice(["eggs", "pens", "nuts"])}
        slots |= {"a": rng.randrange(10, 30), "b": rng.randrange(10, 30), "c": rng.randrange(2, 9)}
        instances[template.format(**slots, sign=rng.choice("+-*"), brackets=" ".join(rng.choices("([<>])", k=14)))] = 0
    data = prepared(tmp_path / "data", [f"Homework. {each.upper()} Good luck!" for each in instances])
    found = tl.leaks(data, [list(instances)[:150]])
    assert evidence_of(found) == {number: (number, 1) for number in range(150)}


def test_symbols_count_in_an_item_that_has_little_else(tmp_path):
    items = ["(1 + 2) * (3 - 4) / (5 + 6) - 7 * 8 + 9 = ?", "Close them: ( [ { < ( ( [ ] ) ) > }", "48213*7741-(9/3)=≥"]
    texts = [
        "Go to page: 1 2 3 4 5 6 7 8 9 10",
        "CLOSE THEM ([{<(([]))>}",
        "So 48213 * 7741 - (9 / 3) = ≥",
        "Close them",
    ]
    found = tl.leaks(prepared(tmp_path / "data", texts, tokenizer=GPT2), [items])
    assert evidence_of(found) == {1: (1, 1), 2: (2, 1)} and not found.report["benchmarks"][0]["too_short"]
    assert found.report["examples"][0]["text"].startswith(texts[1])


def test_the_advice_for_lines_of_text_and_for_csv_without_a_header_finds_every_item(tmp_path, cli):
    rng = random.Random(0)
    questions = [sentence(rng, 15) for _ in range(3)]
    data = prepared(tmp_path / "data", questions)
    (tmp_path / "test.txt").write_text("\n".join(questions))
    (tmp_path / "test.csv").write_text("".join(f"{n},{each},yes\n" for n, each in enumerate(questions)))
    for name in ("test.txt", "test.csv"):
        command = ["leaks", data, "--against", tmp_path / name, "--json"]
        advice = re.search(r"(--[\w-]+) ([\w,]*\w)", cli(*command).err).groups()
        assert json.loads(cli(*command, *advice).out)["benchmarks"][0]["leaked"] == 3


def test_the_split_of_a_hub_dataset_is_not_guessed(tmp_path):
    with pytest.raises(tl.TokenloomError, match='`against_split="test"`'):
        tl.leaks(prepared(tmp_path / "data", ["a"]), f"hf://{tmp_path}")


def test_a_benchmark_in_one_record_is_not_taken_for_one_item(tmp_path, cli):
    rng = random.Random(0)
    questions = [sentence(rng, 20) for _ in range(5)]
    data, file = prepared(tmp_path / "data", ["nothing", questions[3]]), tmp_path / "test.json"
    file.write_text(json.dumps({"question": dict(enumerate(questions))}))
    assert 'orient="records"' in cli("leaks", data, "--against", file, "--fields", "question").err
    file.write_text(json.dumps({"version": 1, "data": [{"question": each} for each in questions]}))
    for fields in ("text", "data", "question"):
        assert "--records-field data" in cli("leaks", data, "--against", file, "--fields", fields).err
    assert evidence_of(tl.leaks(data, file, fields="question", records_field="data")) == {1: (3, 1.0)}


@pytest.mark.parametrize("question_words", [4, 30])
def test_an_answer_that_several_items_share_makes_no_leak_alone(tmp_path, question_words):
    rng, stock = random.Random(0), "The answer is that none of the above options is correct here."
    items = [
        {"question": sentence(rng, question_words), "answer": stock if n < 3 else sentence(rng, 12)} for n in range(9)
    ]
    held = [stock, f"{items[1]['question']} {stock}", items[5]["question"] + " " + items[5]["answer"]]
    data = prepared(tmp_path / "data", [f"{sentence(rng, 30)} {text} {sentence(rng, 30)}" for text in held])
    found = tl.leaks(data, against=write_jsonl(tmp_path / "b.jsonl", items), fields="question,answer")
    assert evidence_of(found).keys() == {1, 2}


@pytest.mark.parametrize("name", [GPT2, "llama2"])
def test_spans_are_the_text_that_matches_an_item_which_leaked(name, tmp_path, monkeypatch):
    rng = random.Random(0)
    prose, other, partly = (sentence(rng, count) for count in (20, 15, 60))
    items = [{"q": f"{prose} café"}, {"q": other}, {"q": partly}, {"q": CHINESE}, {"q": "(1 + 2) * (3 - 4) / (5 + 6)"}]
    items.append({"q": QUESTION, "choices": CHOICES})
    copies = [f"{prose.upper()}, CAFE\u0301", other.replace(" ", ",\n"), CHINESE, "(1+2)*(3-4)/(5+6)", other]
    text = f"ﬁ😀ß {' '.join(partly.split()[:14])} … " + " — naïve 漢 — ".join(copies) + f"! {lettered('ABCD')} é"
    data = tl.load(prepared(tmp_path / "data", ["Nothing.", text, f"é {other}"], tokenizer=tokenizer_of(name)))
    expected = [*copies, QUESTION.rstrip("?"), *CHOICES]

    def marked(dataset):
        found = tl.leaks(dataset, items, fields="q,choices")
        rows = zip(found.texts(range(found.num_documents)), found.table()["spans"].to_pylist(), strict=True)
        return [[text[begin:end] for begin, end in spans] for text, spans in rows]

    assert marked(data) == [expected, [other]]
    monkeypatch.setattr(text_batches, "EXCERPT_TOKENS", 11)
    monkeypatch.setattr(words, "_PIECE_TOKENS", 29)
    assert marked(data.select([1])) == [expected]


@given(st.data())
def test_the_first_look_passes_just_the_documents_that_have_the_letters_of_a_run(draws):
    rng = random.Random(draws.draw(st.integers(0, 999)))
    runs = ["".join(rng.choices("abcdж", k=rng.randrange(4, 45))) for _ in range(4)]
    texts = [" " * rng.randrange(2) + "x" * rng.randrange(17) + rng.choice(runs)[rng.randrange(2) :] for _ in range(9)]
    lengths = np.array([len(run.encode()) for run in runs])
    letters = np.frombuffer("".join(runs).encode() + bytes(words.PADDING), np.uint8)
    given_runs = letters, np.cumsum(lengths) - lengths, lengths
    speller = words.Speller(tokenizer_of("bytes"), spaces=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(words, "_PIECE_TOKENS", draws.draw(st.sampled_from([23, 1000])))
        patch.setattr(suspects, "AT_ONCE", 2)
        patch.setattr(suspects, "_BLOCK_LETTERS", draws.draw(st.sampled_from([16, 48, 1024])))
        patch.setattr(suspects, "_MOST_TRIED", 99)
        look = suspects.Suspects(word_runs.RunIndex(*given_runs), *given_runs, speller)
        found = look.among(Documents.from_lists([list(" ".join(text).encode()) for text in texts]))
    assert found.tolist() == [number for number, text in enumerate(texts) if any(run in text for run in runs)]


@pytest.mark.parametrize("symbol", ["", " +"])
def test_a_leak_is_found_if_it_has_only_runs_of_few_letters_or_needs_them(symbol, tmp_path):
    """The first look leaves out such runs, unless they are enough alone."""
    rng = random.Random(0)

    def part(count, size):
        return ["".join(rng.choices("0123456789", k=size)) + symbol * 2 for _ in range(count)]

    sizes = [(brief, size) for brief in (19, 20, 21) for size in (1, 2, 3)]
    items = [part(brief, size) + part(40 - brief, 8) for brief, size in sizes]
    texts = [" ".join(item[:held]) for item, (brief, _) in zip(items, sizes, strict=True) for held in (brief, 23)]
    found = tl.leaks(prepared(tmp_path / "data", texts), [[" ".join(item) for item in items]], common=99)
    shares = [held / 40 for brief, _ in sizes for held in (brief, 23)]
    assert evidence_of(found) == {n: (n // 2, share) for n, share in enumerate(shares) if share >= 0.5}

"""`duplicates`, against Jaccard's similarity of Python sets."""

import errno
import itertools
import json
import os
import random
import re
import shutil
import tracemalloc

import numpy as np
import pytest
from helpers import documents_of, prepared, some_texts
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import tokenloom as tl
from tokenloom.deduplication import duplicates, families, minhash, near_copies, signatures, similarity, word_hashes
from tokenloom.documents import Documents
from tokenloom.scanning import scan, spool, stages, stored_tokens
from tokenloom.tokenization.tokenizer_files import load_tokenizer

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
FRAGMENTS = [
    "ab",
    "Ba",
    "the",
    "1",
    "0",
    " ",
    " ",
    "\r\n",
    ",",
    ".",
    "+",
    "==",
    "é",
    "e\u0301",
    "Жук",
    "中",
    "文。",
    "😀",
]


def jaccard(one, other):
    one, other = ({tuple(ids[at : at + 5]) for at in range(len(ids) - 4)} for ids in (one, other))
    return len(one & other) / len(one | other) if one or other else 0


def prose(rng, count):
    return " ".join("".join(rng.choices("abcdefgh", k=rng.randrange(3, 8))) for _ in range(count))


def with_a_slip(text):
    return text[: len(text) // 2] + "x" + text[len(text) // 2 :]


@pytest.fixture(scope="module")
def bpe(tmp_path_factory):
    """Its tokens reach across words and cut through characters."""
    rng, tokenizer = random.Random(0), Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, special_tokens=["<|start|>", "<|end|>"])
    tokenizer.train_from_iterator(("".join(rng.choices(FRAGMENTS, k=20)) + prose(rng, 2) for _ in range(300)), trainer)
    folder = tmp_path_factory.mktemp("bpe")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>", "chat_template": TEMPLATE}))
    return str(folder)


@pytest.fixture
def compared(monkeypatch):
    """Grows by one for each pair that is compared."""
    pairs = []
    monkeypatch.setattr(near_copies, "similarity", lambda *given: pairs.append(1) or similarity.similarity(*given))
    return pairs


def originals_of(data, **options):
    return {copy: staying for copy, (staying, _) in verdicts_of(tl.duplicates(data, **options)).items()}


def chat(*contents, system=None):
    roles = zip(itertools.cycle(["user", "assistant"]), contents)
    messages = [("system", system), *roles] if system else roles
    return {"messages": [{"role": role, "content": content} for role, content in messages]}


def verdicts_of(found):
    return {row["parent_document"]: (row["duplicate_of"], row["similarity"]) for row in found.table().to_pylist()}


def of_ids(folder, documents):
    tl.prepare([{"ids": ids} for ids in documents], folder, ids_field="ids")
    return tl.load(folder)


def random_ids(rng, count):
    return rng.choices(range(50_000), k=count)


def check_verdicts(documents, verdicts, threshold):
    for document, (staying, found) in verdicts.items():
        assert staying < document and staying not in verdicts
        is_same = documents[document] == documents[staying]
        assert found == (1 if is_same else jaccard(documents[document], documents[staying])) >= threshold


@pytest.mark.parametrize("length", [23, 42, 200, 1500])
def test_recall_at_a_similarity_of_nine_tenths(length):
    rng, changed = np.random.default_rng(length), (length - 4) // 19
    originals = rng.integers(50_000, size=(2000, length))
    copies = np.concatenate([originals[:, :-changed], 50_000 + originals[:, -changed:]], axis=1)
    assert 0.9 <= jaccard(originals[0].tolist(), copies[0].tolist()) < 0.905
    words = (word_hashes.IdsAsWords()(Documents.from_lists(list(each))) for each in (originals, copies))
    ours, theirs = (minhash.bands_of(minhash.shingles_of(each), 2000, 0.8) for each in words)
    assert (ours == theirs).any(axis=1).mean() > 0.995
    assert not np.isin(ours[:1000], ours[1000:]).any()


@given(st.lists(st.lists(st.integers(1, 4), max_size=40), min_size=1, max_size=6), st.integers(1, 20))
def test_shingles_depend_on_their_document_alone(lists, piece):
    def shingles(lists):
        return [value for each in minhash.shingles_of(Documents.from_lists(lists)) for value in each.hashes.tolist()]

    alone = [value for words in lists for value in shingles([words])]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(minhash, "_CACHED_WORDS", piece)
        assert shingles(lists) == alone


@pytest.fixture(scope="module")
def hashers(bpe):
    return [word_hashes.WordHasher(load_tokenizer(name), []) for name in ("bytes", bpe)]


def naive_words(text):
    for old, new in (("é", "e"), ("\u0301", ""), ("。", "."), ("中", " 中 "), ("文", " 文 "), ("😀", " 😀 ")):
        text = text.replace(old, new)
    runs = ("".join(run.split()) for run in re.findall(r"[\w😀]+|[^\w😀]+", text.lower()))
    return [run for run in runs if not re.fullmatch("[.,]{0,3}", run)]


@given(
    st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join), min_size=1, max_size=4), st.integers(1, 30)
)
def test_words_are_those_of_the_text_however_it_is_cut(bpe, hashers, texts, piece):
    encoder = Tokenizer.from_file(f"{bpe}/tokenizer.json")
    as_bytes = Documents.from_lists([list(text.encode()) for text in texts])
    words, rough = hashers[0](as_bytes), hashers[0].roughly(as_bytes)
    expected = [naive_words(text) for text in texts]
    assert words.lengths.tolist() == list(map(len, expected))
    pairs = set(zip(words.tokens.tolist(), itertools.chain(*expected), strict=True))
    assert len(pairs) == len(dict(pairs)) == len(set(itertools.chain(*expected)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(word_hashes, "_PIECE_TOKENS", piece)
        patch.setattr(word_hashes, "_CACHED_TOKENS", piece // 3 + 1)
        tokens = Documents.from_lists([encoder.encode(text).ids for text in texts])
        for ours, theirs in ((words, hashers[1](tokens)), (rough, hashers[1].roughly(tokens))):
            assert (ours.tokens.tolist(), ours.offsets.tolist()) == (theirs.tokens.tolist(), theirs.offsets.tolist())


def test_case_spacing_punctuation_and_the_tokenizer_do_not_count(bpe, tmp_path):
    rng = random.Random(0)
    text, han = prose(rng, 100), "".join(chr(0x4E00 + rng.randrange(2000)) for _ in range(200))
    changed = text.replace(text.split()[50], "other")
    texts = [text, text.upper(), *(text.replace(" ", gap) for gap in ("\r\n", "  ", "\xa0", ", ")), changed]
    texts += [
        han,
        han[:90] + "\n" + han[90:],
        han[:-1] + "文",
        han[::-1],
        "Two words",
        "TWO  WORDS.",
        "words two",
        " ",
        "  ",
    ]
    expected = dict.fromkeys(range(1, 6), (0, 1)) | {6: (0, jaccard(text.split(), changed.split()))}
    expected |= {8: (7, 1), 9: (7, 195 / 197), 12: (11, 1)}
    for number, tokenizer in enumerate(("bytes", bpe)):
        assert verdicts_of(tl.duplicates(prepared(tmp_path / str(number), texts, tokenizer=tokenizer))) == expected


@pytest.mark.parametrize(
    "cells, gap, side",
    [("01", " ", 5), ("01", " ", 30), ("01", "|", 16), ("#.", "", 20), ("ACGT", "", 30), (["red", "blue"], " ", 16)],
)
def test_random_grids_are_no_copies_but_their_copies_are(cells, gap, side, tmp_path):
    rng = random.Random(0)
    grids = ["\n".join(gap.join(rng.choices(cells, k=side)) for _ in range(side)) for _ in range(30)]
    texts = [f"Here is the next one:\n{grid}" for grid in grids]
    assert originals_of(prepared(tmp_path / "data", [*texts, texts[20].replace("\n", "\r\n")])) == {30: 20}
    assert originals_of(of_ids(tmp_path / "ids", [list(text.encode()) for text in [*grids, grids[3]]])) == {30: 3}


@pytest.mark.parametrize("is_chat", [True, False])
def test_a_copy_has_the_same_request_and_the_same_answer_whatever_the_system_prompt(is_chat, bpe, tmp_path):
    rng = random.Random(0)
    systems, long = [prose(rng, 200) + "\n" for _ in range(2)], prose(rng, 120)
    rows = [(systems[number % 2], prose(rng, 6), prose(rng, 8) if number < 10 else "Yes.") for number in range(20)]
    rows += [(systems[0], long, long[::-1]), (systems[0], "What is 0 - 5?", "5")]
    rows += [
        (systems[0], rows[0][1].upper(), rows[0][2] + "\n"),
        (systems[0], rows[2][1], "Another answer."),
        (systems[0], "Another request.", rows[4][2]),
        (systems[1], with_a_slip(long), long[::-1] + " there"),
        (systems[0], "What is 0 + 5?", "5"),
    ]
    if is_chat:
        records, options = [chat(*row[1:], system=row[0]) for row in rows], {"messages_field": "messages"}
    else:
        records = [{"p": system + request, "c": "\n" + answer} for system, request, answer in rows]
        options = {"prompt_field": "p", "completion_field": "c"}
    data, same_answers = (
        prepared(tmp_path / "data", records, tokenizer=bpe, **options),
        dict.fromkeys(range(11, 20), 10),
    )
    assert originals_of(data) == {22: 0, 25: 20}
    assert originals_of(data, on="prompt") == {22: 0, 23: 2, 25: 20}
    assert originals_of(data, on="trained") == same_answers | {22: 0, 24: 4, 25: 20, 26: 21}
    assert originals_of(data, exact=True) == {}
    assert originals_of(data, exact=True, on="prompt") == {23: 2}
    assert originals_of(data, exact=True, on="trained") == same_answers | {24: 4, 26: 21}


def test_short_documents_of_symbols_alone_meet_their_copies(tmp_path):
    assert originals_of(prepared(tmp_path / "data", ["==+==", "<->", "== + ==\n", "word"])) == {2: 0}


def test_a_system_prompt_that_only_two_chats_share(bpe, tmp_path):
    records = [chat(request, "Yes.", system=prose(random.Random(0), 300)) for request in ("A dog?", "A cat?")]
    assert originals_of(prepared(tmp_path / "data", records, tokenizer=bpe, messages_field="messages")) == {}


@pytest.mark.parametrize("has_special_tokens", [True, False])
@pytest.mark.parametrize("on", ["all", "prompt"])
def test_the_turns_of_one_conversation_are_no_copies_of_one_another(on, has_special_tokens, bpe, tmp_path):
    rng, template = random.Random(0), tmp_path / "plain.jinja"
    template.write_text(TEMPLATE if has_special_tokens else TEMPLATE.replace("<|start|>", "").replace("<|end|>", "\n"))
    short, long = ([prose(rng, 400), "Noted.", *["Go on.", "Noted."] * more] for more in (3, 11))
    records = [chat(*short), chat(*long), chat(*map(str.upper, short))]
    options = {"messages_field": "messages", "train_on": "each", "chat_template": template}
    assert originals_of(prepared(tmp_path / "data", records, tokenizer=bpe, **options), on=on) == {
        16 + turn: turn for turn in range(4)
    }


def test_prompts_alone_under_one_system_prompt(bpe, tmp_path):
    rng = random.Random(0)
    system, requests = prose(rng, 300), [prose(rng, count) for count in (3, 5, 8, 100)]
    requests += [requests[0], requests[1].upper(), with_a_slip(requests[3])]
    records = [{"p": chat(request, system=system)["messages"]} for request in requests]
    data = prepared(tmp_path / "data", records, tokenizer=bpe, prompt_field="p", prompts_only=True)
    assert originals_of(data) == originals_of(data, on="prompt") == {4: 0, 5: 1, 6: 3}
    assert originals_of(data, exact=True) == {4: 0}
    with pytest.raises(tl.TokenloomError, match="trains on nothing"):
        tl.duplicates(data, on="trained")


def test_a_template_that_the_sample_misses(tmp_path, monkeypatch):
    rng = random.Random(0)
    template = prose(rng, 300)
    records = [{"p": f"{template} {prose(rng, 5)}", "c": " Yes."} for _ in range(20)]
    monkeypatch.setattr(signatures, "_SAMPLED_FROM", 1)
    assert originals_of(prepared(tmp_path / "data", records, prompt_field="p", completion_field="c")) == {}


def test_a_pair_is_no_copy_of_its_reverse(tmp_path):
    rng = random.Random(0)
    prompt, good, bad = (prose(rng, count) + " " for count in (200, 10, 10))
    rows = [(prompt, good, bad), (prompt, bad, good), (prompt, good, "no"), (prompt.upper(), good, bad)]
    records = [dict(zip("pcr", row, strict=True)) for row in rows]
    data = prepared(tmp_path / "data", records, prompt_field="p", chosen_field="c", rejected_field="r")
    assert originals_of(data) == originals_of(data, on="trained") == {3: 0}
    assert originals_of(data, on="prompt") == {1: 0, 2: 0, 3: 0}
    assert originals_of(data, exact=True) == {}


@pytest.mark.parametrize("exact", [True, False])
def test_the_same_tokens_with_another_mask_are_no_copy_in_a_blend(exact, tmp_path):
    records = [{"p": "one two ", "c": "three"}, {"p": "one ", "c": "two three"}, {"p": "one ", "c": "two three"}]
    masked = prepared(tmp_path / "masked", records, prompt_field="p", completion_field="c")
    plain = prepared(tmp_path / "plain", ["one two three", "four", "four"])
    both = {"type": "concatenated", "datasets": [{"type": "file", "path": str(each)} for each in (masked, plain)]}
    assert originals_of(both, exact=exact) == {2: 1, 5: 4}
    assert originals_of(both, exact=exact, on="prompt") == {2: 1}
    with pytest.raises(tl.TokenloomError, match="no prompts"):
        tl.duplicates(plain, exact=exact, on="prompt")


@pytest.mark.parametrize("threshold", [0.5, 0.8, 0.95])
def test_each_is_checked_against_one_that_stays_and_no_close_pair_remains(threshold, tmp_path, monkeypatch):
    rng, documents = random.Random(0), []
    for _ in range(12):  # families that drift, so that their ends have nothing in common
        ids = random_ids(rng, rng.randrange(60, 200))
        for _ in range(15):
            step = rng.choice([0, 1, 3, 9])
            documents.append(ids := ids[step:] + random_ids(rng, step))
    documents = sorted([*documents, [1], [1, 2], [1], [2, 1], [1, 2]], key=lambda _: rng.random())
    data = of_ids(tmp_path / "data", documents)
    verdicts = verdicts_of(tl.duplicates(data, threshold=threshold))
    check_verdicts(documents, verdicts, threshold)
    staying = [ids for number, ids in enumerate(documents) if number not in verdicts]
    assert len(set(map(tuple, staying))) == len(staying) and [2, 1] in staying
    assert max(jaccard(one, other) for n, one in enumerate(staying) for other in staying[:n]) < (1 + threshold) / 2

    monkeypatch.setattr(scan, "UNIT_TOKENS", 30_000)
    monkeypatch.setattr(families, "_RANGE", 20)
    monkeypatch.setattr(stored_tokens, "BATCH_TOKENS", 3000)
    assert verdicts_of(tl.duplicates(data, threshold=threshold, workers=3)) == verdicts
    monkeypatch.setattr(scan, "UNIT_TOKENS", 50_000)
    firsts = {number: documents.index(ids) for number, ids in enumerate(documents)}
    assert verdicts_of(tl.duplicates(data, exact=True)) == {n: (first, 1) for n, first in firsts.items() if first < n}


@given(
    st.lists(st.lists(st.sets(st.integers(0, 25), min_size=2, max_size=2), max_size=12), max_size=4), st.integers(1, 30)
)
def test_a_family_is_all_that_links_lead_to(blocks, held):
    expected = {}
    for one, other in itertools.chain(*blocks):
        family = expected.get(one, {one}) | expected.get(other, {other})
        expected |= dict.fromkeys(family, family)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(families, "_RANGE", held)
        patch.setattr(families, "_BLOCK", 4)
        patch.setattr(spool, "_HELD_BYTES", 100)
        links = (np.array([(max(pair), min(pair)) for pair in block], families.LINK) for block in blocks)
        found = sorted(link for heads in families.families(links, 26) for link in heads.tolist())
    assert found == [(each, min(family)) for each, family in sorted(expected.items()) if each != min(family)]


@pytest.mark.parametrize("tail", [0, 1])
def test_no_partition_gathers_all_the_copies_of_a_document_or_all_of_a_bucket(tail, tmp_path, monkeypatch):
    data = of_ids(tmp_path / "data", [[*range(60), 100 + tail * number] for number in range(600)])
    monkeypatch.setattr(scan, "UNIT_TOKENS", 60_000)
    read, gathered = stages.StageUnit.read, {}

    def counted(unit, exchange):
        rows = read(unit, exchange)
        gathered[exchange.name] = max(gathered.get(exchange.name, 0), len(rows))
        return rows

    monkeypatch.setattr(stages.StageUnit, "read", counted)
    assert originals_of(data, workers=1) == dict.fromkeys(range(1, 600), 0)
    assert gathered.pop("bands") < 600 and max(gathered.values()) < 300


def test_a_shared_template_makes_no_copies_hides_none_and_costs_linear_work(tmp_path, compared, monkeypatch):
    rng = random.Random(0)
    template = random_ids(rng, 160)
    pages = [template + random_ids(rng, 40) for _ in range(600)]
    documents = pages + [page[:-10] + random_ids(rng, 10) for page in pages]
    read, parts_of = [], near_copies.parts_of
    monkeypatch.setattr(near_copies, "parts_of", lambda *given: (read.append(1) or each for each in parts_of(*given)))
    monkeypatch.setattr(stored_tokens, "BATCH_TOKENS", 30_000)
    verdicts = verdicts_of(tl.duplicates(of_ids(tmp_path / "data", documents)))
    assert 1100 < len(read) <= len(documents)
    check_verdicts(documents, verdicts, 0.8)
    assert min(verdicts) >= 600 and len(verdicts) >= 594 and len(compared) < 8 * len(documents)


def test_many_copies_of_one_page_need_one_comparison_each_at_most(tmp_path, compared):
    page = list(range(100))
    data = of_ids(tmp_path / "data", [page] * 3000 + [[*page, 100 + number] for number in range(1000)])
    found = tl.duplicates(data)
    assert set(found.table()["duplicate_of"].to_pylist()) == {0}
    assert (found.report["exact"], found.report["near"], len(compared)) == (2999, 1000, 1000)


@pytest.mark.parametrize("order", [("a", "b"), ("b", "a")])
def test_of_two_identical_shards_the_first_in_the_config_stays(order, tmp_path, cli):
    shutil.copytree(prepared(tmp_path / "a", some_texts(20, longest=3)), tmp_path / "b")
    members = [{"type": "file", "path": name} for name in order]
    (tmp_path / "mix.yaml").write_text(json.dumps({"type": "concatenated", "datasets": members}))
    shown = cli("duplicates", tmp_path / "mix.yaml", "--out", tmp_path / "copies").out
    assert "20 of 40 documents" in shown and "Stays: document 0" in shown
    assert verdicts_of(tl.load(tmp_path / "copies")) == {20 + number: (number, 1) for number in range(20)}
    assert cli(*shown.splitlines()[-1].split()[1:]).code == 0
    rest = tl.load(tmp_path / "copies-removed")
    assert documents_of(rest) == documents_of(tl.load(tmp_path / "a"))
    assert rest.samples(8).locate(0)[0].shard.startswith(str(tmp_path / order[0]))


def test_a_document_that_is_only_listed_twice_is_no_copy(tmp_path):
    found = tl.duplicates(tl.load(prepared(tmp_path / "data", ["one", "two", "one"])).select([0, 1, 0, 2]))
    assert verdicts_of(found) == {3: (0, 1)} and found.report["repeats"] == 1


def test_the_width_in_which_ids_are_stored_does_not_matter(tmp_path):
    for dtype in ("uint16", "uint32"):
        np.save(tmp_path / f"{dtype}.npy", np.arange(50, dtype=dtype))
    members = [{"type": "memmap", "path": str(path)} for path in sorted(tmp_path.glob("*.npy"))]
    assert verdicts_of(tl.duplicates({"type": "concatenated", "datasets": members}, exact=True)) == {1: (0, 1)}


def test_equal_hashes_are_not_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(signatures, "hashes_of", lambda documents: 0)
    data = prepared(tmp_path / "data", ["one", "two", "one", "three"])
    assert verdicts_of(tl.duplicates(data, exact=True)) == {2: (0, 1)}


def test_a_full_disk_is_an_error_and_the_scan_is_kept(tmp_path, monkeypatch):
    data, out = of_ids(tmp_path / "data", [list(range(99)), list(range(100))]), tmp_path / "out"
    mapped = near_copies.mapped_zeros(str(tmp_path / "zeros"), (1 << 15, 8))
    assert os.stat(tmp_path / "zeros").st_blocks * 512 >= mapped.nbytes

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(tl.TokenloomError, match="No space left"):
        patch.setattr(near_copies, "open", full, raising=False)
        tl.duplicates(data, out=out)
    assert len(list(out.rglob("*.rows"))) == 1
    assert originals_of(data, out=out) == {1: 0}


def test_signatures_of_another_version_are_not_used(tmp_path, monkeypatch):
    data = prepared(tmp_path / "data", ["one two", "ONE TWO"])
    with monkeypatch.context() as patch:
        patch.setattr(duplicates, "VERSION", 1)
        patch.setattr(signatures, "hashes_of", lambda documents: np.arange(4, dtype=np.uint64).reshape(2, 2))
        patch.setattr(signatures, "bands_of", lambda *_: np.zeros((2, 16), np.uint64))
        patch.setattr(duplicates, "_write_found", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            tl.duplicates(data, out=tmp_path / "out")
    with pytest.raises(tl.TokenloomError, match=r"never mixed.*overwrite"):
        tl.duplicates(data, out=tmp_path / "out")
    assert originals_of(data, out=tmp_path / "out", overwrite=True) == {1: 0}


def test_two_large_near_copies_take_memory_in_proportion(tmp_path, monkeypatch):
    words = prose(random.Random(0), 5000).split()
    text = " ".join(random.Random(0).choices(words, k=400_000))
    data = prepared(tmp_path / "data", [text, text + " more"])
    for module, name in ((word_hashes, "_PIECE_TOKENS"), (word_hashes, "_CACHED_TOKENS"), (similarity, "_AT_ONCE")):
        monkeypatch.setattr(module, name, 1 << 14)
    tl.duplicates(tl.load(data).select([]))  # what it imports does not count
    tracemalloc.start()
    found, peak = originals_of(data, workers=1), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == {1: 0} and peak < 12 * len(text)


@pytest.mark.parametrize("options", [{"threshold": 80}, {"threshold": float("nan")}, {"threshold": 0.9, "exact": True}])
def test_a_bad_threshold(options, tmp_path):
    with pytest.raises(tl.TokenloomError, match="threshold"):
        tl.duplicates(prepared(tmp_path / "data", ["a"]), **options)

"""Cutting, replacing, masking and joining. The oracle is the reference tokenizer on the whole edited text."""

import functools
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from families import BERT, DATA, GPT2, PROSE, T5, reference_of, tokenizer_of
from helpers import documents_of, prepared, some_texts, stream_of, texts_of
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

import tokenloom as tl
from tokenloom.blending.data_path import data_path_of
from tokenloom.datasets.dataset import node_of
from tokenloom.documents import Documents
from tokenloom.spans import Spans
from tokenloom.tokenization.spelled import Spelled
from tokenloom.tokenization.splicing import NEW, Splicer
from tokenloom.tokenization.tokenizer_files import from_definition

WORDS = [
    *" \n,.'!-1é中ß😀",
    "  ",
    "\n\n",
    "the",
    " the",
    " License",
    " of",
    "ing",
    " copy",
    "right",
    "'s",
    "20",
    "e\u0301",
]
TEXTS = st.lists(st.sampled_from(WORDS), min_size=1, max_size=30).map("".join)


@functools.cache
def tokenizer_and_reference(name):
    if name not in ("wordpiece", "suffixes", "unigram"):
        return tokenizer_of(name), reference_of(name)
    options = {"vocab_size": 400, "show_progress": False, "special_tokens": ["</s>"]}
    if name == "wordpiece":
        reference, trainer = Tokenizer(models.WordPiece(unk_token="</s>")), trainers.WordPieceTrainer(**options)
        reference.normalizer, reference.decoder = normalizers.BertNormalizer(), decoders.WordPiece()
        reference.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif name == "unigram":
        reference, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(**options)
        reference.pre_tokenizer, reference.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    else:  # its decoding is not its tokens' bytes back to back
        reference = Tokenizer(models.BPE(end_of_word_suffix="</w>"))
        trainer = trainers.BpeTrainer(end_of_word_suffix="</w>", **options)
        reference.pre_tokenizer, reference.decoder = pre_tokenizers.Whitespace(), decoders.BPEDecoder()
    pairs = [f"{one}{other} {one} {other}" for one in WORDS for other in WORDS]
    reference.train_from_iterator([PROSE[:3000], *pairs], trainer)
    return from_definition(name, reference.to_str(), {"eos_token": "</s>"}), reference


def with_spans(data, spans):
    """`spans` is a function of a text, or a pattern."""
    find = spans if callable(spans) else lambda text: [match.span() for match in re.finditer(spans, text)]
    return tl.score(data, lambda texts: {"spans": [[list(each) for each in find(text)] for text in texts]})


def applied(text, edits):
    for begin, end, new in sorted(edits, reverse=True):
        text = text[:begin] + new + text[end:]
    return text


def all_texts(data):
    return data.texts(range(data.num_documents))


def masked_text(data, index):
    """Of the `bytes` tokenizer, with _ for each byte that takes no loss."""
    return data.decode(np.where(data.loss_mask(index), data.document(index), ord("_"))[:-1])


@functools.cache
def splicer_of(name):
    return Splicer(tokenizer_and_reference(name)[0], ["", "the", " 中 ", "\n"], fast_path=False)


@pytest.mark.parametrize("name", [GPT2, "llama2", "mistral", "wordpiece", "unigram", "suffixes"])
@settings(max_examples=25)
@given(st.lists(st.tuples(TEXTS, st.sets(st.integers(0, 60), max_size=8), st.integers(0, 3)), min_size=1, max_size=6))
@example([("  the copyright of the License", {20, 22}, 0)])
def test_windows_give_the_ids_of_the_whole_edited_text(name, cases):
    (tokenizer, reference), splicer = tokenizer_and_reference(name), splicer_of(name)
    ids = [reference.encode(text, add_special_tokens=False).ids for text, _, _ in cases]
    texts, edits = [reference.decode(each, skip_special_tokens=False) for each in ids], []
    for row, (_, edges, new) in enumerate(cases):
        edges = sorted({edge % (len(texts[row]) + 1) for edge in edges})
        edits += [(row, begin, end, new) for begin, end in zip(edges[::2], edges[1::2], strict=False)]
    rows, begins, ends, inserted = np.array(edits, np.int64).reshape(-1, 4).T
    text = Spelled(tokenizer, Documents.from_lists(ids))
    assert text.lengths.tolist() == list(map(len, texts))
    stretches = text.stretches(Spans.of(rows, begins, ends, len(cases)))
    spliced = splicer.spliced(text, stretches, inserted, stretches.pick(rows[:0]), np.zeros(len(ids), np.bool_))
    is_old = spliced.old != NEW
    assert np.array_equal(text.documents.tokens[spliced.old[is_old]], spliced.tokens.tokens[is_old])
    for window, row in reversed(list(enumerate(spliced.windows.row))):
        first, end = (each[window] - text.documents.offsets[row] for each in spliced.windows.tokens)
        ids[row][first:end] = spliced.tokens[window].tolist()
    for row in set(rows.tolist()):
        new = [(begin, end, ["", "the", " 中 ", "\n"][number]) for at, begin, end, number in edits if at == row]
        assert ids[row] == reference.encode(applied(texts[row], new), add_special_tokens=False).ids


@pytest.mark.parametrize("name", ["qwen2", "mistral"])
def test_a_selection_has_what_prepare_makes_of_the_edited_text_and_stores_few_tokens(name, tmp_path):
    texts, tokenizer = (
        [PROSE[first : first + 700].strip() + " né中" for first in range(0, 7000, 700)],
        tokenizer_of(name),
    )
    data = tl.load(prepared(tmp_path / "data", texts, tokenizer=tokenizer))
    control = max(tokenizer.special_tokens)
    edited = tl.select(
        data, tmp_path / "out", cut=with_spans(data, r"ribu|\n +|é"), replace=[(with_spans(data, "Work"), control)]
    )
    wanted = [re.sub(r"ribu|\n +|é", "", text).replace("Work", control) for text in texts]
    assert documents_of(edited) == documents_of(tl.load(prepared(tmp_path / "anew", wanted, tokenizer=tokenizer)))
    assert 0 < node_of(edited).stream.edits[0].seams.num_tokens < data.num_tokens / 3


def test_any_tokens_have_the_characters_of_their_decoded_text():
    """Ids from elsewhere may hold halves of characters."""
    tokenizer, rng = tokenizer_of(GPT2), np.random.default_rng(0)
    whole = reference_of(GPT2).encode("a 中文 é😀 b").ids
    ids = [rng.choice(whole, 5) for _ in range(40)] + [np.array(whole)]
    assert Spelled(tokenizer, Documents.from_lists(ids)).lengths.tolist() == [len(tokenizer.decode(x)) for x in ids]


def test_an_unknown_token_beside_an_edit_stays(tmp_path):
    data = tl.load(prepared(tmp_path / "data", ["one ☃ two three"], tokenizer=tokenizer_of(BERT), eos=False))
    edited = tl.select(data, cut=with_spans(data, "two "))
    assert documents_of(edited) == [reference_of(BERT).encode("one ☃ three").ids[:-1]]


def test_a_replacement_that_would_give_a_control_token_is_refused(tmp_path):
    data = tl.load(prepared(tmp_path / "data", ["one two"], tokenizer=tokenizer_of(T5)))
    with pytest.raises(tl.TokenloomError, match="would give the special token </s>"):
        tl.select(data, replace=[(with_spans(data, "two"), "</s>")])


RECORDS = [
    {"text": text + " ab", "repo": [None, "x", "y", "z"][n % 4], "n": n} for n, text in enumerate(some_texts(40))
]
ORIGINALS = [record["text"] for record in RECORDS]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tl.load(prepared(tmp_path_factory.mktemp("editing") / "data", RECORDS, keep="repo,n", shard_size=900))


@pytest.fixture(scope="module")
def edited(data, tmp_path_factory):
    """Stored, with every kind of edit."""
    edits = {"cut": with_spans(data, "c.?"), "replace": [(with_spans(data, "é"), "<E>")], "mask": with_spans(data, "a")}
    return tl.select(data, tmp_path_factory.mktemp("editing") / "edited", **edits, group_by="repo", order_by="n desc")


def as_edited(text):
    return re.sub("c.?", "", text).replace("é", "<E>")


GROUPS = [[*range(39, 0, -4)], [*range(38, 0, -4)], [*range(37, 0, -4)], *([n] for n in range(36, -1, -4))]


def test_groups_stand_in_order_and_keep_their_markers_masks_and_origins(data, edited):
    wanted = [stream_of(as_edited(ORIGINALS[n]) for n in group) for group in GROUPS]
    assert documents_of(edited) == wanted and tl.verify(edited)["selections"]
    masks = [edited.loss_mask(index).tolist() for index in range(len(wanted))]
    assert masks == [[token != ord("a") for token in ids] for ids in wanted]
    table = edited.table().to_pydict()
    assert table["n"] == [group[0] for group in GROUPS] and table["trained_tokens"] == list(map(sum, masks))
    assert tl.info(edited)["trained_tokens"] == sum(map(sum, masks))
    assert [piece["row"] - 1 for piece in tl.show(edited, document=1)[0]["pieces"]] == GROUPS[1]
    assert sum(end - begin for begin, end in edited.spans(0)["loss_masking_spans"]) == masks[0].count(False)


@pytest.mark.parametrize(
    "how", [{}, {"shuffle": "documents"}, {"packing": "best_fit"}, {"packing": "in_order", "pad_documents_to": 4}]
)
def test_every_packing_serves_it_and_leads_back_to_the_rows(edited, how):
    loaded = tl.load(node_of(edited).selection.folder, mmap="shuffle" not in how)
    samples = pickle.loads(pickle.dumps(loaded.samples(24, num_samples=24, **how)))
    batch, documents = next(iter(tl.Loader(samples, 24))), documents_of(edited)
    assert ord("a") in batch.input_ids and ord("a") not in batch.targets and ord("b") in batch.targets
    for index in range(0, 24, 3):
        for piece in samples.locate(index):
            ids = samples[index][piece.position :][: piece.end - piece.begin].tolist()
            assert ids == documents[piece.index][piece.begin : piece.end]
            assert "".join(map(chr, ids)) in "".join(map(chr, stream_of([as_edited(ORIGINALS[piece.row - 1])])))
            assert piece.columns["n"] == piece.row - 1 and index in samples.indices_of(piece.index)


def test_a_group_has_one_run_of_positions(edited):
    length = len(edited.document(0))
    batch = next(iter(tl.Loader(edited.samples(length + 4, shuffle=False, packing="in_order"), 1)))
    assert batch.position_ids[0, : length + 1].tolist() == [*range(length), 0]


def test_it_is_converted_but_never_given_to_megatron_as_its_parents_shards(data, edited, tmp_path):
    tl.convert(edited, tmp_path / "copy")
    copy = tl.load(tmp_path / "copy")
    assert documents_of(copy) == documents_of(edited) and masked_text(copy, 0) == masked_text(edited, 0)
    with pytest.raises(tl.TokenloomError, match="tokenloom convert"):
        data_path_of([(1, node_of(tl.select(data, cut=with_spans(data, "c"))).stream)])


def test_it_is_edited_again_and_a_selection_in_memory_is_stored_with_what_rests_on_it(edited, tmp_path):
    again = tl.select(edited, cut=with_spans(edited, r"b<eos>\d+"), mask=with_spans(edited, "d"))
    last = tl.select(again, tmp_path / "last", replace=[(with_spans(again, "f"), "FF")], where="n > 30")
    wanted = [re.sub(r"b<eos>\d+", "<eos>", text).replace("f", "FF") for text in all_texts(edited)[:5]]
    for each in (last, tl.load(tmp_path / "last")):
        assert [masked_text(each, n) for n in range(5)] == [re.sub("[ad]", "_", text) for text in wanted]
        assert [piece["row"] - 1 for piece in tl.show(each, document=0)[0]["pieces"]] == GROUPS[0]


def test_without_takes_out_a_part_and_an_exclusion_the_whole_group(data, edited, tmp_path):
    tl.select(data, tmp_path / "one", where="n in (35, 36)")
    left = tl.select(edited, without=tmp_path / "one")
    kept = [[n for n in group if n not in (35, 36)] for group in GROUPS if group != [36]]
    assert documents_of(left) == [stream_of(as_edited(ORIGINALS[n]) for n in group) for group in kept]
    assert tl.select(data, without=edited.select([1])).table()["n"].to_pylist() == [n for n in range(40) if n % 4 != 2]
    stages = [{"from_tokens": 0, "exclude": [str(tmp_path / "one")]}]
    steered = tl.load({"type": "file", "path": node_of(edited).selection.folder, "stages": stages})
    samples = steered.samples(64, packing="best_fit")
    assert {piece.index for n in range(len(samples)) for piece in samples.locate(n)} == {1, 2, *range(4, 13)}


def test_spans_of_another_text_are_refused_and_those_of_the_same_text_apply(data):
    first, late = tl.select(data, cut=with_spans(data, "^1.*?:")), with_spans(data, "ab$")
    with pytest.raises(tl.TokenloomError, match=r"another text than document 1 .*data.jsonl, line 2\)"):
        tl.select(first, cut=late)
    untouched = tl.select(first, cut=tl.select(late, where="n >= 20"))
    assert all_texts(untouched)[19:21] == [ORIGINALS[19][3:], ORIGINALS[20][:-2]]
    assert all_texts(tl.select(tl.select(data, mask=late), cut=late)) == [text[:-2] for text in ORIGINALS]
    with pytest.raises(tl.TokenloomError, match="has no spans for its edited documents"):
        tl.select(data, cut=tl.select(late, cut=late))
    members = [tl.select(tl.select(late, where="n < 20"), cut=with_spans(data, ":")), tl.select(late, where="n >= 20")]
    partly_edited = tl.select({"type": "concatenated", "datasets": members})
    with pytest.raises(tl.TokenloomError, match="has no spans for its edited documents"):
        tl.select(partly_edited, cut=partly_edited)
    with pytest.raises(tl.TokenloomError, match=r"has no spans\. .* pass it as `without`"):
        tl.select(data, mask=data.select([1]))
    with pytest.raises(tl.TokenloomError, match=r"has no spans\. "):
        tl.select(data, mask=tl.select(data, group_by="repo"))


def test_spans_follow_a_document_through_repeats_and_blends(data, tmp_path):
    other = prepared(tmp_path / "other", ["another ab"] * 5)
    twice = tl.select(data, tmp_path / "twice", where="n < 3", repeat=2)
    members = [{"type": "file", "path": str(path)} for path in (other, tmp_path / "twice")]
    blend = tl.load({"type": "blended", "datasets": members, "weights": [1, 3]})
    found = with_spans(data, "ab$").select([1, 1, 2])
    result = tl.select(blend, tmp_path / "out", replace=[(found, "!"), (with_spans(tl.load(other), "an"), "")])
    wanted = [text if text == ORIGINALS[0] else text[:-2] + "!" for text in all_texts(twice)]
    assert all_texts(result) == all_texts(tl.load(tmp_path / "out")) == ["other ab"] * 5 + wanted
    assert node_of(result).mix().stages == node_of(blend).mix().stages


def test_a_blend_that_lists_a_document_with_and_without_edits_takes_the_spans_found_in_it(data):
    both = tl.load({"type": "concatenated", "datasets": [data, tl.select(data, cut=with_spans(data, "^1.*?:"))]})
    pattern = "^1|ab$"
    result = tl.select(both, replace=[(with_spans(both, pattern), "!")])
    assert all_texts(result) == [re.sub(pattern, "!", text) for text in all_texts(both)]
    with pytest.raises(tl.TokenloomError, match="another text than"):
        tl.select(both, cut=with_spans(data, pattern))


def test_a_blend_of_datasets_that_were_loaded_apart_is_stored_and_opens_again(tmp_path):
    paths = [prepared(tmp_path / name, [{"text": name + end, "n": 1} for end in "12"], keep="n") for name in "ab"]
    cut = tl.select(paths[0], cut=tl.find(paths[0], "2"))
    members = [tl.load(paths[0]), cut, cut.select([1]), tl.load(paths[1])]
    tl.select({"type": "concatenated", "datasets": members}, tmp_path / "out", group_by="n")
    stored = tl.load(tmp_path / "out")
    assert all_texts(stored) == ["<eos>".join(["a1", "a2", "a1", "a", "a", "b1", "b2"])]
    pieces = stored.samples(stored.num_tokens - 1).locate(0)
    assert [f"{Path(each.source).stem}{each.row}" for each in pieces] == ["a1", "a2", "a1", "a2", "a2", "b1", "b2"]


def test_a_part_that_stands_in_two_groups_is_no_copy_of_itself(tmp_path):
    lines, footer = ("".join(f"{name} has line {n}\n" for n in range(20)) for name in ("it", "the footer"))
    texts = [("x", 1), (lines, 1), ("one\n" + footer, 2), ("two\n" + footer, 2), ("ten\n" + footer, 3)]
    data = prepared(tmp_path / "data", [{"text": text, "g": g} for text, g in texts], keep="g")
    groups = tl.select(data, where="source_row < 3", repeat="source_row", group_by="g")
    assert all_texts(groups) == ["x<eos>" + lines, lines]
    assert tl.duplicates(groups).num_documents == 0
    groups = tl.select(data, repeat="if(source_row = 2, 2, 1)", group_by="g")
    trimmed = tl.select(groups, cut=tl.duplicates(groups, passages=True))
    assert sorted(all_texts(trimmed)) == sorted(["x<eos>" + lines, lines, f"one\n{footer}<eos>two\n", "ten\n"])


def test_each_part_of_a_group_has_the_name_of_its_own_dataset(tmp_path):
    members = [{"type": "file", "path": str(prepared(tmp_path / name, [name])), "name": name} for name in ("a", "b")]
    group = tl.select({"type": "concatenated", "datasets": members}, group_by="1")
    assert [piece.dataset for piece in group.samples(3).locate(0)] == ["a", "b"]
    assert [piece["dataset"] for piece in tl.show(group, document=0)[0]["pieces"]] == ["a", "b"]


def test_chunks_refuse_masked_text(data):
    masked = tl.select(data, mask=with_spans(data, "a"))
    with pytest.raises(tl.TokenloomError, match="has masked text and chunks have no mask"):
        tl.load_chunks(masked, n_ctx=8)
    chunks = tl.load_chunks(masked, n_ctx=8, allow="ignored-masks")
    assert np.array_equal(chunks.targets, tl.load_chunks(data, n_ctx=8).targets)


def test_a_null_among_several_keys_joins_nothing(data):
    grouped = tl.select(data, where="n < 12", group_by="repo, n < 6")
    assert grouped.table()["n"].to_pylist() == [0, 1, 2, 3, 4, 6, 7, 8, 9]


def test_copies_of_a_group_are_groups(data):
    grouped = tl.select(data, where="n < 6", repeat=2, group_by="repo")
    wanted = ["<eos>".join(ORIGINALS[n] for n in group) for group in ([0], [1, 5], [2], [3], [4])]
    assert sorted(all_texts(grouped)) == sorted(wanted * 2)


@pytest.mark.parametrize(
    ("cut", "first", "second", "mask", "wanted"),
    [
        ("b.d|de", "$^", "$^", "$^", "aefg"),
        ("bcde", "cd", "$^", "$^", "afg"),
        ("bc", "cd", "$^", "$^", "a1efg"),
        ("$^", "de", "bcd", "$^", "a1fg"),
        ("$^", "b|c", "d", "$^", "a112efg"),
        ("c", "e", "$^", "b.*e", "a___fg"),
    ],
)
def test_edits_that_overlap(cut, first, second, mask, wanted, tmp_path):
    data = tl.load(prepared(tmp_path / "data", ["abcdefg"]))
    cut, first, second, mask = (with_spans(data, each) for each in (cut, first, second, mask))
    assert masked_text(tl.select(data, cut=cut, replace=[(first, "1"), (second, "2")], mask=mask), 0) == wanted


def test_a_token_with_any_masked_character_takes_no_loss_beside_a_seam_too(tmp_path):
    data = tl.load(prepared(tmp_path / "data", ["of the Work or Xcense, and"], tokenizer=tokenizer_of("qwen2")))
    mask, replace = with_spans(data, "rk|ense"), [(with_spans(data, "X"), "Li")]
    for result in (tl.select(data, mask=mask, replace=replace), tl.select(tl.select(data, mask=mask), replace=replace)):
        assert result.decode(result.document(0)[~result.loss_mask(0)]) == " Work License"


def test_where_sees_the_new_length_and_what_is_emptied_is_counted(cli, tmp_path):
    data = prepared(tmp_path / "data", ["xxxx", "axxxxxx", "abc", "x=c"])
    assert cli("find", data, "--regex", "x+", "--out", tmp_path / "x").code == 0
    assert cli("find", data, "c", "--out", tmp_path / "c").code == 0
    edits = ["--cut", tmp_path / "x", "--replace", f"{tmp_path / 'c'}==c", "--where", "num_tokens > 2"]
    printed = cli("select", data, *edits, "--out", tmp_path / "out").out
    assert texts_of(tmp_path / "out") == ["ab=c", "==c"]
    assert re.search(r"edits +0 +-5 .*\n +nothing left +-1 +-5 .*\n +--where +-1 +-2", printed)
    assert "--cut x: 3 spans in 3 documents" in printed
    assert '"=" and the new text' in cli("select", data, "--replace", "x", "--out", tmp_path / "no").err
    with pytest.raises(tl.TokenloomError, match="list of pairs"):
        tl.select(data, replace=(tmp_path / "x", "y"))


def test_held_out_splits_are_edited_where_they_were_searched(tmp_path):
    data = prepared(tmp_path / "data", ORIGINALS, splits="train=3,test=1")
    tl.find(data, " ab", out=tmp_path / "hits", split="all")
    tl.select(data, tmp_path / "out", cut=tmp_path / "hits")
    for split in ("train", "test"):
        assert texts_of(tmp_path / "out", split=split) == [x.replace(" ab", "") for x in texts_of(data, split=split)]


def test_masked_text_is_no_prompt_to_duplicates(tmp_path):
    data = tl.load(prepared(tmp_path / "data", [PROSE[:300], PROSE[300:600], PROSE[:300]]))
    masked = tl.select(data, mask=with_spans(data, "License").select([2]))
    assert tl.duplicates(masked).table()["parent_document"].to_pylist() == [2]


def test_a_bad_answer_is_found_in_any_part_of_a_group(tmp_path):
    records = [{"q": "a?", "a": "b", "label": label} for label in (True, False)]
    data = prepared(tmp_path / "data", records, prompt_field="q", completion_field="a", keep="label")
    with pytest.raises(tl.TokenloomError, match="1 answers whose label is false"):
        tl.select(data, group_by="1").samples(16)


def test_an_answer_in_a_later_part_of_a_group_is_not_cut_from_its_prompt(tmp_path):
    text = prepared(tmp_path / "text", ["some text"])
    answers = prepared(tmp_path / "answers", [{"q": "1 + 1 = ", "a": "2"}], prompt_field="q", completion_field="a")
    both = tl.load({"type": "concatenated", "datasets": [tl.load(text), tl.load(answers)]})
    with pytest.raises(tl.TokenloomError, match="without their prompts"):
        tl.select(both, group_by="1").samples(8)


def test_another_tools_shard_is_edited_with_the_tokenizer_that_is_named(data, tmp_path):
    np.array(stream_of(["one two", "two"]), np.uint16).tofile(tmp_path / "raw.bin")
    raw = tl.load(tmp_path / "raw.bin", dtype="uint16")
    result = tl.select(raw, replace=[(tl.find(raw, "two", tokenizer="bytes"), "2")], tokenizer="bytes")
    assert documents_of(result) == [stream_of(["one 2", "2"])]
    with pytest.raises(tl.TokenloomError, match="Leave `tokenizer` out"):
        tl.select(data, cut=with_spans(data, "a"), tokenizer=tokenizer_of("mistral"))


def test_other_edits_are_other_data(data, tmp_path):
    hits = with_spans(data, "a")
    one, other = (tl.select(data, replace=[(hits, text)]) for text in "XY")
    state = tl.Loader(one.samples(8), 2).state_dict()
    tl.Loader(tl.select(data, replace=[(hits, "X")]).samples(8), 2).load_state_dict(state)
    with pytest.raises(tl.TokenloomError):
        tl.Loader(other.samples(8), 2).load_state_dict(state)
    assert node_of(one).stream.content_key != node_of(other).stream.content_key


def conversation(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


@pytest.mark.parametrize("name", ["qwen2", "llama2", "mistral"])
def test_a_conversation_keeps_its_markers_and_its_mask(name, tmp_path):
    template = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    options = {"tokenizer": tokenizer_of(name), "messages_field": "messages", "chat": True, "chat_template": template}
    data = tl.load(
        prepared(tmp_path / "data", [conversation("bob@x.org asks the user", "bob@x.org is bob@x.org")], **options)
    )
    result = tl.select(data, replace=[(with_spans(data, r"bob@x\.org"), "\nE")])
    anew = tl.load(prepared(tmp_path / "anew", [conversation("\nE asks the user", "\nE is \nE")], **options))
    assert documents_of(result) == documents_of(anew) and np.array_equal(result.loss_mask(0), anew.loss_mask(0))
    for pattern in ("user", "(?<=asks the user)<", "(?<=assistant)\n"):
        with pytest.raises(tl.TokenloomError, match=r"line 1\): an edit would break the conversation's marker"):
            tl.select(data, cut=with_spans(data, pattern))
    assert tl.select(data, cut=with_spans(data, "(?s).+")).num_documents == 0


@pytest.mark.parametrize(("asks", "answers"), [("### Instruction:\n", "### Response:\n"), ("USER: ", "ASSISTANT: ")])
def test_a_conversation_keeps_headings_of_plain_words_but_for_those_in_an_answer(asks, answers, tmp_path):
    records = [{"prompt": f"{asks}Say it.\n{answers}", "completion": f"Write {answers}now"}]
    data = tl.load(prepared(tmp_path / "data", records, prompt_field="prompt", completion_field="completion"))
    for pattern in ("^.", r"(?<=it\.\n)..", r"\w:(?=\sWrite)"):
        with pytest.raises(tl.TokenloomError, match="would break the conversation's marker"):
            tl.select(data, cut=with_spans(data, pattern))
    result = tl.select(data, cut=with_spans(data, f"Say |(?<=Write ){answers}"))
    assert all_texts(result) == [f"{asks}it.\n{answers}Write now"]


def test_pairs_are_neither_edited_nor_joined():
    pairs = tl.load(DATA / "formats/v2/pairs")
    with pytest.raises(tl.TokenloomError, match="would break a preference pair"):
        tl.select(pairs, mask=with_spans(pairs, "^."))
    with pytest.raises(tl.TokenloomError, match="preference pairs, which cannot be joined"):
        tl.select(pairs, group_by="1")


def test_the_stored_sample_opens_whole_and_damage_is_named(tmp_path):
    for name in ("v1", "selection-v2-edits"):
        shutil.copytree(DATA / "formats" / name, tmp_path / name)
    sample = tl.load(tmp_path / "selection-v2-edits")
    assert [masked_text(sample, n) for n in range(2)] == ["_________<eos>____2<eos>________four", "________1_"]
    file = tmp_path / "selection-v2-edits/selection-1.edits"
    content = bytearray(file.read_bytes())
    runs = int.from_bytes(content[16:24], "little")
    content[56 + 8 * (runs + 1) + 5] = 1  # the first run's start
    file.write_bytes(content)
    with pytest.raises(tl.TokenloomError, match=r"selection-1.edits: damaged \(a run lies outside"):
        tl.load(tmp_path / "selection-v2-edits").document(0)
    with pytest.raises(tl.TokenloomError, match=r"selection-1.edits: its checksum differs"):
        tl.verify(tmp_path / "selection-v2-edits")

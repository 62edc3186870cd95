"""Which sources are packed whole, what is refused in place of a cut, and padding each document to a multiple."""

import json
from collections import Counter

import numpy as np
import pytest
from families import DATA
from helpers import EOS, documents_of, prepared, some_texts
from hypothesis import given
from hypothesis import strategies as st
from numbered import blend, numbered, rebuilt, some_lengths, whole_run

import tokenloom as tl
from tokenloom.order import packing

CHATS = [{"prompt": f"Q{n}" + "?" * (n % 7), "completion": "a" * (1 + n % 4)} for n in range(30)]
MASKED = {"prompt_field": "prompt", "completion_field": "completion"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("whole")
    prepared(root / "chats", CHATS, **MASKED, shard_size=400)
    prepared(root / "text", some_texts(20, longest=50, tag="T"))
    pairs = [{"prompt": f"P{n}", "chosen": "y" * (1 + n % 5), "rejected": "n" * (1 + n % 3)} for n in range(12)]
    prepared(root / "pairs", pairs, prompt_field="prompt", chosen_field="chosen", rejected_field="rejected")
    return root


def documents_by_row(samples):
    return [[piece.index for piece in samples.locate(index)] for index in range(len(samples))]


@pytest.mark.parametrize("shuffle", [True, "equal_lengths"])
def test_by_default_each_source_of_a_blend_has_its_own_packing(root, shuffle):
    members = [tl.load(root / "text"), tl.load(root / "chats")]
    batch = whole_run(blend(members, [1, 1]).samples(16, shuffle=shuffle, num_samples=80))
    for source, (member, how) in enumerate(zip(members, ["concat", "best_fit"], strict=True)):
        alone = whole_run(member.samples(16, shuffle=shuffle, packing=how, num_samples=40))
        for field in ("input_ids", "targets", "position_ids"):
            assert np.array_equal(getattr(batch, field)[batch.sources == source], getattr(alone, field))


def test_plan_reads_the_lengths_of_packed_sources_alone(root):
    sources = tl.plan(blend([tl.load(root / "text"), tl.load(root / "chats")], [1, 1]), seq_len=16)["sources"]
    assert [(each["packed_by"], "packing" in each) for each in sources] == [("concat", False), ("best_fit", True)]


def test_prompts_alone_have_no_samples(tmp_path):
    prompts = tl.load(prepared(tmp_path / "prompts", CHATS, prompt_field="prompt", prompts_only=True))
    with pytest.raises(tl.TokenloomError, match="prompts without answers"):
        prompts.samples(16)


def test_evaluation_of_both_kinds_scores_each_target_once(root):
    text, chats = tl.load(root / "text"), tl.load(root / "chats")
    batches = tl.Loader(blend([text, chats], [1, 1]).samples(16), 8, evaluate=True)
    scored = Counter(token for batch in batches for token in batch.targets[batch.targets != -100].tolist())
    answers = [token for each in CHATS for token in (*each["completion"].encode(), EOS)]
    assert scored == Counter([token for ids in documents_of(text) for token in ids][1:] + answers)


def test_in_a_joined_source_only_masked_documents_count(root):
    joined = tl.load({"type": "concatenated", "datasets": [tl.load(root / "text"), tl.load(root / "chats")]})
    assert np.array_equal(joined.samples(16)[:], joined.samples(16, packing="best_fit", overlong="split")[:])
    plain = joined.select(range(20))
    assert np.array_equal(plain.samples(16)[:], plain.samples(16, packing="concat")[:])


def test_commands_have_the_same_default(root, cli, tmp_path):
    samples = tl.load(root / "chats").samples(16)
    shown = json.loads(cli("show", root / "chats", "--seq-len", 16, "--step", 3, "--json").out)
    assert [piece["index"] for piece in shown[0]["pieces"]] == documents_by_row(samples)[3]
    assert json.loads(cli("plan", root / "chats", "--seq-len", 16, "--json").out)["samples"] == len(samples)
    assert not cli("convert", root / "chats", "--out", tmp_path / "out", "--seq-len", 16, "--tokens", 64).code
    assert documents_of(tl.load(tmp_path / "out")) == samples[:4].tolist()
    for padding in (None, 8):
        steps = tl.find(root / "chats", "Q13?", seq_len=16, pad_documents_to=padding).table()["steps"].to_pylist()
        assert steps == [tl.load(root / "chats").samples(16, pad_documents_to=padding).indices_of(13)]


@pytest.mark.parametrize("how", [None, "best_fit", "in_order"])
def test_a_long_masked_document_is_refused_and_each_remedy_works(root, how):
    chats = tl.load(root / "chats")
    lengths = list(map(len, documents_of(chats)))
    long = sum(length > 10 for length in lengths)
    with pytest.raises(
        tl.TokenloomError, match=f"{long} of 30 such.*Raise `seq_len` to {max(lengths)}.*drop.*truncate"
    ):
        chats.samples(10, packing=how)

    def found(samples):
        return [piece for index in range(len(samples)) for piece in samples.locate(index)]

    assert sorted(piece.end for piece in found(chats.samples(max(lengths), packing=how))) == sorted(lengths)
    assert len(found(chats.samples(10, packing=how, overlong="drop"))) == 30 - long
    assert len(found(chats.samples(10, packing=how, overlong="split"))) == 30 + long


def test_parts_of_a_longer_row_may_not_cut_masked_documents(root):
    chats = tl.load(root / "chats")
    allowed = chats.samples(16, max_seq_len=32, overlong="split")
    cut = sum(piece.begin > 0 for index in range(len(allowed)) for piece in allowed.locate(index))
    for overlong in (None, "drop"):
        with pytest.raises(tl.TokenloomError, match=f'cuts {cut} such documents.*Raise `seq_len` to 32.*"split"'):
            chats.samples(16, max_seq_len=32, overlong=overlong)
    assert np.array_equal(chats.samples(32, max_seq_len=32)[:], chats.samples(32)[:])
    assert len(tl.load(root / "text").samples(16, max_seq_len=32, packing="best_fit"))


def test_truncation_drops_a_document_that_has_no_target_left(tmp_path):
    sizes = [(2, 2), (3, 9), (8, 1), (7, 4), (12, 1)]
    records = [{"prompt": "q" * prompt, "completion": "a" * answer} for prompt, answer in sizes]
    dataset = tl.load(prepared(tmp_path / "chats", records, **MASKED)).select([4, 3, 2, 1, 0])
    samples = dataset.samples(8, overlong="truncate")
    assert sorted(documents_by_row(samples)) == [[1], [3], [4]]
    assert [len(samples.indices_of(document)) for document in range(5)] == [0, 1, 0, 1, 1]
    waste = tl.plan(dataset, seq_len=8, overlong="truncate")["sources"][0]["packing"]["best_fit"]
    assert (waste["cut_documents"], waste["dropped_documents"]) == (2, 2)
    assert len(dataset.samples(8, overlong="truncate", keep_untrained=True)) == 5


@pytest.mark.parametrize("sizes", [{"seq_len": 4}, {"seq_len": 4, "max_seq_len": 64}])
@pytest.mark.parametrize(("packing", "argument"), [(None, 'packing="concat"'), ("best_fit", 'overlong="split"')])
def test_before_any_state_is_seen_one_argument_is_named_for_an_old_run(sizes, packing, argument):
    with pytest.raises(tl.TokenloomError) as raised:
        tl.load(DATA / "formats/v1/megatron").samples(**sizes, packing=packing)
    assert str(raised.value).partition("goes on with ")[2] == f"`{argument}`."


@pytest.mark.parametrize(
    ("name", "settings", "argument"),
    [
        ("default", {"seq_len": 16}, {"packing": "concat"}),
        ("best_fit", {"seq_len": 10, "packing": "best_fit"}, {"overlong": "split"}),
        ("truncate", {"seq_len": 10, "packing": "best_fit", "overlong": "truncate"}, {"keep_untrained": True}),
    ],
)
def test_a_state_made_under_an_old_default_names_the_argument_that_resumes_it(name, settings, argument):
    saved = json.loads((DATA / "formats/loader-states-v2-masked.json").read_text())[name]
    dataset = tl.load(DATA / "formats/v1/megatron")
    ((key, value),) = argument.items()
    with pytest.raises(tl.TokenloomError, match=f"(pass|goes on with) `{key}={value!r}`".replace("'", '"')):
        tl.Loader(dataset.samples(**settings, num_samples=40), 2).load_state_dict(saved["state"])
    loader = tl.Loader(dataset.samples(**settings, **argument, num_samples=40), 2)
    loader.load_state_dict(saved["state"])
    assert [batch.targets.tolist() for batch in loader][:3] == saved["next_targets"]
    assert loader.state_dict().keys() == saved["state"].keys(), "a sharded checkpoint loads only keys that it has"
    shown = tl.show(dataset, state=saved["state"], step=3)
    assert [piece["index"] for piece in shown[0]["pieces"]] == documents_by_row(
        dataset.samples(**settings, **argument, num_samples=7)
    )[6]


def test_a_masked_source_may_join_in_a_later_stage(root):
    text, chats = tl.load(root / "text"), tl.load(root / "chats")
    before = tl.Loader(text.samples(16, packing="concat"), 4)
    before.skip(2)
    samples = blend([text, chats], [1, 0], {"from_tokens": 128, "weights": [0, 1]}).samples(16)
    after = tl.Loader(samples, 4)
    after.load_state_dict(before.state_dict())
    assert np.array_equal(next(iter(after)).input_ids, chats.samples(16)[:4][:, :-1])


def test_shuffling_documents_that_cannot_trade_places_is_refused(tmp_path):
    dataset = numbered(tmp_path / "ids", [1, 2, 3, 4, 5, 6, 6])
    with pytest.raises(tl.TokenloomError, match=r'5 of 7 have a length that no other has.*"equal_lengths"'):
        dataset.samples(8, packing="best_fit", shuffle="documents")
    samples = dataset.samples(8, packing="best_fit", shuffle="equal_lengths", num_samples=60)
    assert {(5, 1), (6, 1)} <= set(map(tuple, documents_by_row(samples)))
    with pytest.raises(tl.TokenloomError, match="keeps the order"):
        dataset.samples(8, packing="in_order", shuffle="documents")


@given(st.lists(st.integers(0, 600), max_size=40), st.sampled_from([1, 7, 255, 256, 600]), st.integers(1, 50))
def test_next_fit_is_the_naive_one(lengths, capacity, block):
    rows, room = [], 0
    for item, length in enumerate(lengths):
        if length >= capacity:
            room = 0
        if rest := length % capacity:
            if rest > room:
                rows.append([])
                room = capacity
            rows[-1].append(item)
            room -= rest
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "_AT_ONCE", block)
        bounds, items = packing.next_fit(np.array(lengths, np.uint16), capacity)
    assert [items[bounds[n] : bounds[n + 1]].tolist() for n in range(len(bounds) - 1)] == rows


def test_in_order_keeps_documents_whole_and_in_their_order(tmp_path):
    dataset = numbered(tmp_path / "ids", [13, 21, 15, 46, 19, 59, 31, 51, 3, 130, 9, 64, 2])
    samples = dataset.samples(64, packing="in_order", shuffle=False)
    assert documents_by_row(samples) == [[0, 1, 2], [3], [4], [5], [6], [7, 8], [9], [9], [9, 10], [11], [12]]
    assert sorted(documents_by_row(dataset.samples(64, packing="in_order"))) == sorted(documents_by_row(samples))


@pytest.mark.parametrize(
    "settings",
    [
        {"packing": "best_fit", "pad_documents_to": 4},
        {"packing": "best_fit", "pad_documents_to": 8, "shuffle": "documents"},
        {"packing": "in_order", "pad_documents_to": 4, "overlong": "truncate"},
        {"packing": "in_order", "overlong": "drop"},
        {"packing": "in_order"},
        {},
    ],
    ids=str,
)
def test_locate_and_indices_of_agree_with_the_rows(root, settings):
    members = [tl.load(root / name) for name in ("text", "chats", "pairs")]
    members[1] = members[1].select([3, 3, *range(10, 30)])
    shut_out = {"from_tokens": 24 * 20, "exclude": [member.select([1, 4]) for member in members]}
    dataset = blend(members, [2, 1, 1], shut_out)
    samples = dataset.samples(24, num_samples=70, **settings)
    pieces = [samples.locate(index) for index in range(70)]
    for index, row in enumerate(samples):
        expected = np.array(rebuilt(dataset, samples, index))
        assert row.tolist() == np.where(expected > 0, expected, EOS).tolist()
    for document in range(0, dataset.num_documents, 2):
        for begin, end in [(0, 99), (5, 7)]:
            holds = [any(p.index == document and p.begin < end and p.end > begin for p in row) for row in pieces]
            assert samples.indices_of(document, begin, end) == np.flatnonzero(holds).tolist()


@pytest.mark.parametrize("how", ["best_fit", "in_order"])
@pytest.mark.parametrize("max_seq_len", [None, 32])
def test_padded_documents_have_both_kinds_of_bounds(tmp_path, how, max_seq_len):
    dataset = numbered(tmp_path / "ids", some_lengths(40, longest=45))
    samples = dataset.samples(16, packing=how, pad_documents_to=4, max_seq_len=max_seq_len)
    batch, documents = whole_run(samples), documents_of(dataset)
    assert sorted(batch.input_ids[batch.input_ids > 0]) == [token for ids in documents for token in ids]
    assert sorted(batch.targets[batch.targets != -100]) == [token for ids in documents for token in ids[1:]]
    for part in [batch, *batch.micro_batches(1)]:
        assert part.cu_seqlens_unpadded.dtype == np.int32 and part.cu_seqlens_unpadded[0] == 0
        sequences = np.split(part.input_ids.ravel(), part.cu_seqlens[1:-1])
        for ids, real in zip(sequences, np.diff(part.cu_seqlens_unpadded), strict=True):
            assert len(ids) == -(-real // 4) * 4 and not ids[real:].any()
            assert (np.diff(ids[:real]) == 1).all() if ids.any() else real == len(ids)
        assert part.position_ids.ravel().tolist() == [n for ids in sequences for n in range(len(ids))]


def test_each_half_of_a_pair_is_padded(tmp_path):
    record = {"prompt": "Q", "chosen": "y", "rejected": "nnn"}
    fields = {f"{name}_field": name for name in record}
    pairs = tl.load(prepared(tmp_path / "pairs", [record], **fields))
    batch = whole_run(pairs.samples(16, pad_documents_to=4))
    assert batch.input_ids.tolist() == [[*b"Qy", EOS, EOS, *b"Qnnn", *[EOS] * 8]]
    assert batch.targets.tolist() == [[*b"y", EOS, -100, -100, *b"nnn", EOS, *[-100] * 8]]
    assert (batch.cu_seqlens.tolist(), batch.cu_seqlens_unpadded.tolist()) == ([0, 4, 12, 16], [0, 3, 8, 12])
    assert batch.pair_ids.tolist() == [[0, 0, 0, -1, *[0] * 5, *[-1] * 7]]
    assert batch.is_chosen.tolist() == [[True] * 3 + [False] * 13]
    with pytest.raises(tl.TokenloomError, match="Raise `seq_len` to 12"):
        pairs.samples(8, pad_documents_to=4)


def test_padding_that_cannot_hold_is_refused(root):
    text, chats = tl.load(root / "text"), tl.load(root / "chats")
    with pytest.raises(tl.TokenloomError, match="multiple of `pad_documents_to` 5"):
        chats.samples(16, pad_documents_to=5)
    with pytest.raises(tl.TokenloomError, match=r'"text" is concatenated.*packing="best_fit"'):
        blend([text, chats], [1, 1]).samples(16, pad_documents_to=4)
    state = tl.Loader(chats.samples(16, pad_documents_to=4), 1).state_dict()
    with pytest.raises(tl.TokenloomError, match="pass `pad_documents_to=4`"):
        tl.Loader(chats.samples(16), 1).load_state_dict(state)

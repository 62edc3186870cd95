"""A preference pair is never parted, and its halves do not see each other."""

import numpy as np
import pytest
from helpers import EOS, prepared, some_texts
from numbered import blend, whole_run

import tokenloom as tl
from tokenloom.sampling.samples import order_of

RECORDS = [{"prompt": f"Q{n}:", "chosen": "y" * (1 + n % 5), "rejected": "n" * (1 + n % 3)} for n in range(20)]
HALVES = [[[*(each["prompt"] + each[side]).encode(), EOS] for side in ("chosen", "rejected")] for each in RECORDS]
FIELDS = {"prompt_field": "prompt", "chosen_field": "chosen", "rejected_field": "rejected"}


@pytest.fixture(scope="module", params=["megatron", "fast-llm"])
def pairs(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("pairs") / "pairs"
    return tl.load(prepared(folder, RECORDS, **FIELDS, format=request.param, shard_size=400))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return tl.load(prepared(tmp_path_factory.mktemp("pairs") / "text", some_texts(10, longest=90)))


def halves_in(samples):
    """Each pair's halves. On the way it checks their positions and that loss is on the answers alone."""
    rows, batch, found = order_of(samples).rows(np.arange(len(samples))), whole_run(samples), []
    for row, begin, middle, _, end in zip(*rows.pairs, strict=True):
        found.append([rows.tokens[row, begin:middle].tolist(), rows.tokens[row, middle:end].tolist()])
        for low, high in [(begin, middle), (middle, end)]:
            assert batch.position_ids[row, low:high].tolist() == list(range(high - low))
            assert {row * samples.seq_len + low, row * samples.seq_len + high} <= set(batch.cu_seqlens.tolist())
            assert [token for token in batch.targets[row, low:high] if token != -100] == [
                token for token in rows.tokens[row, low:high] if token in (*b"yn", EOS)
            ]
    return sorted(found)


@pytest.mark.parametrize("shuffle", [True, "documents"])
def test_pairs_stay_whole_in_selections_and_beside_text(pairs, text, shuffle):
    options = {"packing": "best_fit", "shuffle": shuffle}
    assert halves_in(pairs.samples(40, **options)) == sorted(HALVES)
    assert halves_in(pairs.select([7, 2, 7]).samples(40, **options)) == sorted(HALVES[n] for n in (7, 2, 7))
    joined = tl.load({"type": "concatenated", "datasets": [text, pairs]})
    assert halves_in(joined.samples(40, **options)) == sorted(HALVES)


def test_an_excluded_pair_is_gone_whole(pairs):
    dataset = blend([pairs], [1], {"from_tokens": 0, "exclude": [pairs.select([0, 19])]})
    assert halves_in(dataset.samples(40, packing="best_fit")) == sorted(HALVES[1:19])


def test_whatever_would_cut_a_pair_is_refused_and_each_remedy_works(pairs):
    with pytest.raises(tl.TokenloomError, match=r'"pairs" holds preference pairs.*Pass `packing="best_fit"`'):
        pairs.samples(40, packing="concat")
    with pytest.raises(tl.TokenloomError, match="Leave `max_seq_len` out"):
        pairs.samples(20, max_seq_len=40, packing="best_fit")
    lengths = [len(chosen + rejected) for chosen, rejected in HALVES]
    fitting = [halves for halves, length in zip(HALVES, lengths, strict=True) if length <= 14]
    advice = f'{20 - len(fitting)} of 20 are longer.*Raise `seq_len` to {max(lengths)}, or pass `overlong="drop"`'
    for overlong in ("split", "truncate"):
        with pytest.raises(tl.TokenloomError, match=advice):
            pairs.samples(14, packing="best_fit", overlong=overlong)
    assert halves_in(pairs.samples(max(lengths), packing="best_fit")) == sorted(HALVES)
    assert halves_in(pairs.samples(14, packing="best_fit", overlong="drop")) == sorted(fitting)

"""`to_dataset` in the real TRL. A step on our rows feeds a tiny model the ids of TRL's own preparation."""

import collections
import functools
import itertools
import json

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl
from families import GPT2, INTEROP, PROSE, train
from helpers import mostly_slow, prepared

import tokenloom as tl
from tokenloom.integrations.transformers import TrainerDataset, check_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning")

QUESTIONS = [(f"What is {n} times {n + 3}?" + " Think." * n, f" It is {n * (n + 3)}. é\U0001f600") for n in range(6)]
# A turn ends in EOS and a line end, as in ChatML. To such text TRL would add a second BOS and a second EOS.
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role + ':\n' + message.content + eos_token + '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'assistant:\n' }}{% endif %}"
)
TRAINERS = {"sft": "SFT", "dpo": "DPO", "reward": "Reward", "kto": "KTO", "prompts": "GRPO"}
COMPLETIONS = {"prompt_field": "prompt", "completion_field": "completion"}
PAIRS = {"prompt_field": "prompt", "chosen_field": "chosen", "rejected_field": "rejected"}
OPTIONS = {
    "sft": COMPLETIONS,
    "dpo": PAIRS,
    "reward": PAIRS,
    "kto": COMPLETIONS | {"keep": "label"},
    "prompts": {"prompt_field": "prompt", "prompts_only": True, "keep": "answer"},
}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.chdir(tmp_path)


@functools.cache
def tokenizer_of(family="llama3"):
    """Small, because `datasets` hashes the tokenizer for each `map`. Both families put a BOS before a text."""
    markers = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<think>"}
    backend = train(family, [PROSE], size=400)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **markers)


def records_for(kind, as_messages=False):
    def said(role, text):
        return [{"role": role, "content": text}] if as_messages else text

    def rest(number, answer):
        good, bad = said("assistant", answer), said("assistant", " It is not known.")
        return {
            "sft": {"completion": good},
            "kto": {"completion": bad if number % 2 else good, "label": not number % 2},
            "prompts": {"answer": answer},
        }.get(kind, {"chosen": good, "rejected": bad})

    return [{"prompt": said("user", question)} | rest(n, answer) for n, (question, answer) in enumerate(QUESTIONS)]


def loaded(folder, kind, records=None, **options):
    options = {"tokenizer": tokenizer_of()} | OPTIONS[kind] | options
    return tl.load(prepared(folder, records or records_for(kind), **options))


Step = collections.namedtuple("Step", "inputs loss answers")


def step(kind, rows, tokenizer=None, check=False, **settings):
    """One step over all rows, with TRL's defaults for whatever concerns data."""
    tokenizer, inputs, answers = tokenizer or tokenizer_of(), [], []

    def model(seed, architecture=transformers.LlamaForCausalLM):
        torch.manual_seed(seed)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        return architecture(
            transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.5, num_labels=1, **sizes)
        )

    def reward(completions, answer, **unused):
        answers.extend(answer)
        return [float(len(each)) for each in completions]

    trained = model(0, transformers.LlamaForSequenceClassification) if kind == "reward" else model(0)
    trained.get_input_embeddings().register_forward_pre_hook(lambda _, ids: inputs.append(ids[0].tolist()))
    given = {"dpo": {"ref_model": model(1)}, "kto": {"ref_model": model(1)}, "prompts": {"reward_funcs": reward}}
    common = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    common |= {"max_steps": 1, "per_device_train_batch_size": len(rows), "gradient_checkpointing": False}
    if kind == "prompts":
        common |= {"per_device_train_batch_size": 2 * len(rows), "num_generations": 2, "max_completion_length": 3}
    config = getattr(trl, f"{TRAINERS[kind]}Config")("run", **common | settings)
    trainer = getattr(trl, f"{TRAINERS[kind]}Trainer")(
        trained, args=config, train_dataset=rows, processing_class=tokenizer, **given.get(kind, {})
    )
    if check:
        check_trainer(trainer)
        inputs.clear()
    loss = trainer.train().training_loss
    assert inputs
    return Step(inputs, round(loss, 4), answers)


def after_datasets_own_methods(rows):
    """The same rows, in the same order."""
    assert type(rows) is datasets.Dataset
    numbered = rows.add_column("number", range(len(rows)))
    parts = numbered.shuffle(seed=1).select(range(len(rows))).train_test_split(1, seed=0)
    datasets.concatenate_datasets(list(parts.values())).sort("number").remove_columns("number").save_to_disk("saved")
    return datasets.load_from_disk("saved")


@pytest.mark.parametrize("kind", TRAINERS)
@pytest.mark.parametrize(("family", "as_messages"), mostly_slow([("llama3", True), ("mistral", False)]))
def test_the_model_reads_what_trls_own_preparation_gives(tmp_path, kind, family, as_messages):
    records, tokenizer = records_for(kind, as_messages), tokenizer_of(family)
    dataset = loaded(tmp_path / "out", kind, records, tokenizer=tokenizer, chat=as_messages)
    rows = dataset.to_dataset(kind, columns=["answer"] if kind == "prompts" else [])
    if as_messages:
        rows = after_datasets_own_methods(rows)
    expected = step(kind, datasets.Dataset.from_list(records), tokenizer)
    assert step(kind, rows, tokenizer, check=True) == expected
    assert sorted(set(expected.answers)) == sorted(each["answer"] for each in records if "answer" in each)


@pytest.mark.parametrize(
    ("data", "takers"), [("sft", ["sft"]), ("dpo", ["dpo", "reward", "kto"]), ("prompts", ["prompts"])]
)
def test_with_no_kind_each_trainer_is_right_or_fails(tmp_path, data, takers):
    records = records_for(data, as_messages=True)
    rows = loaded(tmp_path / "out", data, records, chat=True).to_dataset(columns=["answer"] * (data == "prompts"))
    for kind in TRAINERS:
        if kind in takers:
            assert step(kind, rows) == step(kind, datasets.Dataset.from_list(records))
        else:
            with pytest.raises(KeyError):
                step(kind, rows)


def test_the_references_log_probabilities_can_be_computed_first(tmp_path):
    rows = loaded(tmp_path / "out", "dpo", format="fast-llm").to_dataset()
    expected = step("dpo", rows).loss
    assert expected != pytest.approx(np.log(2), rel=1e-2)  # which any data gives beside an equal reference
    assert step("dpo", rows, precompute_ref_log_probs=True).loss == pytest.approx(expected, abs=1e-3)


def test_bad_answers_reach_sft_only_when_asked_for(tmp_path):
    dataset = loaded(tmp_path / "out", "kto")
    with pytest.raises(tl.TokenloomError, match='select --where "label'):
        dataset.to_dataset()
    assert (
        len(tl.select(dataset, where="label = true").to_dataset()) == 3
        and len(dataset.to_dataset(allow="bad-answers")) == 6
    )


def test_ktos_rows_fail_in_the_trainers_that_have_the_same_columns(tmp_path):
    records = [each | {"answer": "4"} for each in records_for("kto")]
    rows = loaded(tmp_path / "out", "kto", records, keep="label,answer").to_dataset("kto", columns=["answer"])
    for kind in ("sft", "prompts"):
        with pytest.raises(TypeError, match="multiple values"):
            step(kind, rows)
    with pytest.raises(tl.TokenloomError, match="Use KTOTrainer"):
        step("prompts", rows, check=True)


def test_a_model_that_mixes_packed_rows_is_refused(tmp_path):
    sizes = {"vocab_size": len(tokenizer_of()), "hidden_size": 8, "n_layer": 1, "n_head": 2}
    model = transformers.BloomForCausalLM(transformers.BloomConfig(**sizes))
    dataset, config = loaded(tmp_path / "out", "sft"), trl.SFTConfig("run", use_cpu=True, bf16=False, report_to=[])

    def trainer(rows):
        return trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer_of())

    samples = dataset.samples(256)
    plain = transformers.Trainer(model, config, train_dataset=TrainerDataset(samples))
    for leaking in (plain, trainer(samples.to_dataset())):
        with pytest.raises(tl.TokenloomError, match="changes the logits of the next"):
            check_trainer(leaking)
    check_trainer(trainer(dataset.to_dataset()))
    with pytest.raises(tl.TokenloomError, match="cannot be checked"):
        check_trainer(trainer(datasets.Dataset.from_dict({"input_ids": [[1, 2]]})))


def test_stored_rows_still_say_what_they_were_made_for():
    stored = 'tokenloom rows: {"version": 1, "kind": "sft", "longest": 2000, "is_packed": false, "is_in_order": false}'
    rows = datasets.Dataset.from_dict({"input_ids": [[1, 2]]}, info=datasets.DatasetInfo(description=stored))
    with pytest.raises(tl.TokenloomError, match="Set max_length=2000"):
        step("sft", rows, check=True)


def test_samples_that_exclusions_have_emptied_are_left_out(tmp_path):
    tl.select(loaded(tmp_path / "out", "sft", tokenizer="bytes"), out=tmp_path / "bad", where="document > 0")
    dataset = blend(tmp_path / "out", weights=[1], stages=[{"from_tokens": 0, "exclude": [str(tmp_path / "bad")]}])
    samples = dataset.samples(96)
    assert len(samples) > 1 == len(samples.to_dataset())


def test_a_tools_turn_in_an_answer_is_scored_only_when_asked_for(tmp_path):
    records = records_for("dpo", as_messages=True)
    records[4]["chosen"] += [{"role": "tool", "content": "28"}, {"role": "assistant", "content": "Yes."}]
    dataset = loaded(tmp_path / "out", "dpo", records, chat=True)
    with pytest.raises(tl.TokenloomError, match=r"document 4 .* would score it"):
        dataset.to_dataset("dpo")
    assert len(dataset.to_dataset("dpo", allow="scored-turns")) == len(dataset.to_dataset("reward")) == 6


def test_what_would_mix_up_pairs_in_a_model_is_refused(tmp_path):
    pairs, _ = loaded(tmp_path / "pairs", "dpo"), loaded(tmp_path / "answers", "sft")
    with pytest.raises(tl.TokenloomError, match="would attend to the chosen one"):
        next(iter(tl.Loader(pairs.samples(256), 1))).for_transformers(within_documents=False)
    mixed = blend(tmp_path / "pairs", tmp_path / "answers", weights=[1, 1]).samples(256, num_samples=4)
    for refused in (next(iter(tl.Loader(mixed, 4))).for_transformers, mixed.to_dataset):
        with pytest.raises(tl.TokenloomError, match="Load each kind apart"):
            refused()


def test_long_packed_rows_stay_whole_or_fail(tmp_path):
    dataset = loaded(tmp_path / "out", "sft")
    samples = dataset.samples(1100, packing="best_fit")
    with pytest.raises(tl.TokenloomError, match="`max_length=1100` to both"):
        samples.to_dataset()
    rows = after_datasets_own_methods(datasets.concatenate_datasets([samples.to_dataset(max_length=1100)] * 2))
    packed = step("sft", rows, check=True, max_length=1100)
    assert packed.inputs == [[samples[0][:-1].tolist()] * 2]
    assert packed.loss == pytest.approx(step("sft", dataset.to_dataset()).loss, abs=1e-3)
    with pytest.raises(tl.TokenloomError, match="Set max_length=1100"):
        step("sft", rows, check=True)
    with pytest.raises(TypeError, match=r"[Pp]acking"):
        step("sft", rows, max_length=1100, packing=True)


def blend(*paths, **keys):
    return tl.load({"type": "blended", "datasets": [{"type": "file", "path": str(each)} for each in paths]} | keys)


def test_stages_and_order_reach_the_model_or_are_refused(tmp_path):
    folders = [prepared(tmp_path / name, [name * 30] * 9, tokenizer=tokenizer_of()) for name in "ab"]
    staged = blend(*folders, weights=[1, 0], stages=[{"from_tokens": 64, "weights": [0, 1]}])
    samples = staged.samples(16, num_samples=8)
    entry = {"type": "file", "path": str(folders[0])}
    by_config = tl.load({"type": "sampled", "dataset": entry, "sampling": {"shuffle": "disabled"}}).samples(16)
    by_argument = tl.load(entry).samples(16, shuffle=False)
    for ordered, cause in [(samples, "stages"), (by_argument, "shuffle=False"), (by_config, "config's sampling")]:
        with pytest.raises(tl.TokenloomError, match=cause):
            ordered.to_dataset()
        assert len(ordered.to_dataset(allow_shuffle=True)) == len(ordered)
    in_order = {"train_sampling_strategy": "sequential"}
    rows = samples.to_dataset(**in_order)
    assert step("sft", rows, check=True, **in_order).inputs == [samples[:][:, :-1].tolist()]
    for shuffling in ({}, in_order | {"shuffle_dataset": True}):
        with pytest.raises(tl.TokenloomError, match="would shuffle them"):
            step("sft", rows, check=True, **shuffling)
    with pytest.raises(tl.TokenloomError, match="has stages"):
        staged.to_dataset(num_rows=8)


@pytest.mark.parametrize("kind", ["sft", "dpo", "reward", "kto"])
def test_rows_that_the_trainer_would_cut_are_an_error_or_left_out(tmp_path, kind):
    records = records_for(kind)
    records[2]["prompt"] *= 60
    dataset = loaded(tmp_path / "out", kind, records)
    answer = records[2].get("completion") or max(records[2]["chosen"], records[2]["rejected"], key=len)
    longest = len(tokenizer_of()(records[2]["prompt"] + answer + "</s>").input_ids)
    longest = (
        longest if kind in ("sft", "kto") else max(map(len, dataset.to_dataset("reward", max_length=None)[2].values()))
    )
    with pytest.raises(tl.TokenloomError, match=f"1 of the 6 rows .* `max_length` 1,024.*={longest}` to both"):
        dataset.to_dataset(kind)
    whole = after_datasets_own_methods(dataset.to_dataset(kind, max_length=longest))
    assert len(whole) == 6
    with pytest.raises(tl.TokenloomError, match=f"Set max_length={longest} "):
        step(kind, whole, check=True)
    by_config = tl.load({"type": "file", "path": str(tmp_path / "out"), "overlong": "drop"})
    assert len(by_config.to_dataset(kind)) == 5
    rows = dataset.to_dataset(kind, max_length=longest - 1, overlong="drop", columns=["document"])
    assert list(rows["document"]) == [0, 1, 3, 4, 5]
    if kind == "sft":
        cut = dataset.to_dataset(max_length=longest - 1, overlong="truncate")
        assert cut[2]["input_ids"] == dataset.document(2)[:-1].tolist()
        with_targets = dataset.to_dataset(overlong="truncate", columns=["document"])
        assert list(with_targets["document"]) == [0, 1, 3, 4, 5]
    else:
        with pytest.raises(tl.TokenloomError, match="`overlong` must be one of drop"):
            dataset.to_dataset(kind, overlong="truncate")


def test_exclusions_hold_from_whichever_token_they_start(tmp_path):
    tl.select(loaded(tmp_path / "out", "dpo"), out=tmp_path / "bad", where="document in (1, 4)")
    dataset = blend(tmp_path / "out", weights=[1], stages=[{"from_tokens": 10**6, "exclude": [str(tmp_path / "bad")]}])
    assert list(dataset.to_dataset(columns=["document"])["document"]) == [0, 2, 3, 5]
    assert set(dataset.to_dataset(columns=["document"], num_rows=40)["document"]) == {0, 2, 3, 5}


def test_weighted_pairs_are_drawn_by_their_shares_of_tokens(tmp_path):
    loaded(tmp_path / "short", "dpo")
    loaded(tmp_path / "long", "dpo", [each | {"prompt": each["prompt"] * 4} for each in records_for("dpo")])
    dataset = blend(tmp_path / "short", tmp_path / "long", weights=[1, 3])
    with pytest.raises(tl.TokenloomError, match="num_rows=N"):
        dataset.samples(2048, packing="best_fit").to_dataset()
    with pytest.raises(tl.TokenloomError, match="Pass `num_rows=N"):
        dataset.to_dataset()
    rows = dataset.to_dataset("reward", num_rows=600, columns=["document", "num_tokens"])
    documents, tokens = np.array(rows["document"]), np.array(rows["num_tokens"])
    assert tokens[documents >= 6].sum() / tokens.sum() == pytest.approx(0.75, abs=0.005)
    assert np.ptp(np.bincount(documents).reshape(2, 6), axis=1).max() <= 1
    assert [len(row["chosen_ids"] + row["rejected_ids"]) for row in rows] == tokens.tolist()


def test_a_quoted_special_token_does_not_become_one_on_the_way(tmp_path):
    records = records_for("dpo", as_messages=True)
    records[3]["rejected"][0]["content"] = "End with </s> here."
    dataset = loaded(tmp_path / "out", "dpo", records, chat=True)
    with pytest.raises(tl.TokenloomError, match=r"1 of the 6 .*\(documents 3\).*drop_inexact=True"):
        dataset.to_dataset()
    assert list(dataset.to_dataset(drop_inexact=True, columns=["document"])["document"]) == [0, 1, 2, 4, 5]
    drawn = dataset.to_dataset(drop_inexact=True, num_rows=10, columns=["document"])
    assert sorted(drawn["document"]) == sorted([0, 1, 2, 4, 5] * 2)


def test_prompts_without_the_bos_that_the_tokenizer_adds(tmp_path):
    tokenizer = tokenizer_of.__wrapped__()
    tokenizer.chat_template = TEMPLATE.removeprefix("{{ bos_token }}")
    records = records_for("prompts", as_messages=True)
    dataset = loaded(tmp_path / "out", "prompts", records, tokenizer=tokenizer, chat=True)
    with pytest.raises(tl.TokenloomError, match="add_bos_token = False"):
        dataset.to_dataset()
    expected = step("prompts", datasets.Dataset.from_list(records), tokenizer)
    tokenizer.add_bos_token = False
    assert step("prompts", dataset.to_dataset(columns=["answer"], tokenizer=tokenizer), tokenizer) == expected


def test_fast_llms_own_pairs_reach_only_a_trainer_of_pairs():
    dataset = tl.load(INTEROP / "fast_llm_current/preference/fast_llm_config.yaml")
    for refused in (dataset.samples(16).to_dataset, lambda: TrainerDataset(dataset.samples(16))):
        with pytest.raises(tl.TokenloomError, match="preference pairs"):
            refused()
    with pytest.raises(tl.TokenloomError, match="as `tokenizer`"):
        dataset.to_dataset()
    lines, marker = (INTEROP / "documents_preference.jsonl").read_bytes().splitlines(), "<|endoftext|>"
    for record, row in zip(map(json.loads, lines), dataset.to_dataset(tokenizer=GPT2), strict=True):
        for side in ("chosen", "rejected"):
            assert [each["content"] for each in row[side]] == [marker + record["text"], record[side] + marker]


def test_what_a_trainer_cannot_take_is_named(tmp_path):
    turns = [{"role": role, "content": "Hello."} for role in ("user", "assistant") * 2]
    chats = prepared(
        tmp_path / "chats", [{"m": turns, "label": True}], tokenizer=tokenizer_of(), messages_field="m", keep="label"
    )
    answers, pairs = loaded(tmp_path / "answers", "sft"), loaded(tmp_path / "pairs", "dpo", keep="prompt")
    members = [{"type": "file", "path": str(tmp_path / name)} for name in ("answers", "pairs")]
    for dataset, arguments, message in [
        (pairs, {"kind": "sft"}, "`completion_field`"),
        (pairs, {"kind": "orpo"}, "`kind` must be one of"),
        (pairs, {"columns": ["prompt"]}, '`keep="original=prompt"`'),
        (answers, {"columns": ["scor"]}, "scor"),
        (answers, {"kind": "kto"}, '`keep="label=FIELD"`'),
        (answers.select([]), {}, "no documents"),
        (tl.load(chats), {"kind": "kto"}, 'has several. Prepare with `train_on="last"`'),
        (loaded(tmp_path / "prompts", "prompts"), {"kind": "sft"}, "leave out `prompts_only`"),
        (loaded(tmp_path / "bytes", "dpo", tokenizer="bytes"), {}, "no Hugging Face tokenizer"),
        (tl.load({"type": "concatenated", "datasets": members}), {}, "both documents and preference pairs"),
    ]:
        with pytest.raises(tl.TokenloomError, match=message):
            dataset.to_dataset(**arguments)


def test_rows_are_mapped_from_one_file_whatever_the_blocks(tmp_path, monkeypatch):
    dataset = loaded(tmp_path / "out", "sft", tokenizer="bytes", keep="prompt").select([4, 0, 4, 1])
    monkeypatch.setattr("tokenloom.sampling.hf_datasets.BLOCK_TOKENS", 50)
    rows = dataset.to_dataset(columns=["prompt"])
    assert rows.cache_files == dataset.to_dataset(columns=["prompt"]).cache_files != [] and len(rows) == 4
    for index, row in enumerate(rows):
        assert row["input_ids"] == dataset.document(index).tolist()
        trained = list(itertools.compress(row["labels"], dataset.loss_mask(index)))
        assert [label for label in row["labels"] if label != -100] == trained
        assert (row["prompt"], bytes(trained[:-1]).decode()) == QUESTIONS[[4, 0, 4, 1][index]]

import gc

import datasets
import pytest
import torch
from accelerate.state import AcceleratorState, GradientState
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

from aioloader import Budget, Mix
from aioloader.integrations.transformers import AioTrainer, AioTrainerMixin
from tests.integration.jobs import (
    Indices,
    Placed,
    assert_shared_out,
    forks,
    indices,
    mixed,
    run_job,
)
from tests.integration.jobs.transformers_ranks import (
    Recorder,
    arguments,
    as_features,
    make_trainer,
    train,
)


@pytest.fixture(autouse=True)
def forget_accelerators_state():
    yield
    gc.collect()
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_job("transformers_ranks", tmp_path_factory.mktemp("transformers"), ranks=2)


class Unsized:
    async def __aiter__(self):
        for index in range(6):
            yield index


def tiny_bert():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 32}
    config = BertConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    return BertForSequenceClassification(config)


def tokenise(row):
    return {"input_ids": [len(row["text"]), 1], "labels": row["labels"]}


@pytest.mark.parametrize("transform", [None, tokenise])
def test_bert_trains_and_evaluates_on_an_arrow_dataset_without_a_fork(tmp_path, transform):
    rows = {"text": ["a", "bb"] * 4, "input_ids": [[1, 2]] * 8, "labels": [0, 1] * 4}
    data, before = datasets.Dataset.from_dict(rows), len(forks)
    trainer = AioTrainer(
        tiny_bert(),
        arguments(tmp_path, dataloader_num_workers=2, eval_strategy="epoch", save_strategy="no"),
        train_dataset=data,
        eval_dataset=data,
        loader_options={"transform": transform},
        compute_metrics=lambda result: {"count": len(result.label_ids)},
    )
    assert trainer.train().global_step == 8
    assert trainer.evaluate()["eval_count"] == 8
    assert trainer.get_train_dataloader().num_workers == 2
    assert len(forks) == before


@pytest.mark.parametrize("strategy", ["sequential", "group_by_length", "batch_rebalance"])
def test_sampling_strategies(tmp_path, strategy):
    rows = [{"input_ids": [1] * (1 + i), "labels": i} for i in range(8)]
    trainer = AioTrainer(
        tiny_bert(),
        arguments(tmp_path, train_sampling_strategy=strategy),
        train_dataset=rows,
        data_collator=lambda batch: [row["labels"] for row in batch],
    )
    assert sorted(i for batch in trainer.get_train_dataloader() for i in batch) == list(range(8))


@pytest.mark.parametrize(("accumulation", "steps"), [(1, [1, 4, 5, 7]), (2, [2, 3, 4])])
def test_resume_is_exact_and_reads_nothing_twice(tmp_path, accumulation, steps):
    settings = {"gradient_accumulation_steps": accumulation}
    whole = train(tmp_path / "whole", Indices(10), **settings)
    assert_shared_out([[whole["seen"][:10], whole["seen"][10:]]], 10)
    for step in steps:
        dataset = Indices(10)
        epochs, rest = divmod(step, -(-5 // accumulation))
        left = whole["seen"][10 * epochs + 2 * accumulation * rest :]
        resumed = train(
            tmp_path / "again", dataset, tmp_path / f"whole/checkpoint-{step}", **settings
        )
        assert resumed == {"seen": left, "weight": whole["weight"]}
        assert sorted(dataset.reads) == sorted(indices(left))


def test_resume_of_a_stream_that_has_started_again(tmp_path):
    whole = train(tmp_path / "whole", Unsized(), max_steps=8)
    assert indices(whole["seen"]) == [*range(6), *range(6), *range(4)]
    for step in (2, 3, 4, 6):
        resumed = train(
            tmp_path / "again", Unsized(), tmp_path / f"whole/checkpoint-{step}", max_steps=8
        )
        assert resumed["seen"] == whole["seen"][2 * step :]


def test_a_mix_is_shuffled_unless_the_strategy_is_sequential(tmp_path):
    whole = train(tmp_path / "whole", Mix([range(8)]), max_steps=8)
    assert_shared_out([[whole["seen"][:8], whole["seen"][8:]]], 8)
    resumed = train(
        tmp_path / "again", Mix([range(8)]), tmp_path / "whole/checkpoint-3", max_steps=8
    )
    assert resumed == {"seen": whole["seen"][6:], "weight": whole["weight"]}
    plain = train(tmp_path, Mix([range(8)]), max_steps=4, train_sampling_strategy="sequential")
    assert indices(plain["seen"]) == list(range(8))


@pytest.mark.parametrize("step", [1, 4])
def test_an_unshuffled_run_from_before_the_trainer_shuffled_goes_on_as_it_was(tmp_path, step):
    data = Mix([range(8)])
    whole = train(tmp_path, data, max_steps=9, train_sampling_strategy="sequential")
    state = torch.load(path := tmp_path / f"checkpoint-{step}/aioloader_0_process_0.bin")
    torch.save({key: state[key] for key in ("loader", "finished")}, path)
    resumed = train(tmp_path / "again", data, path.parent, max_steps=9)
    assert resumed["seen"] == whole["seen"][2 * step :]
    twice = train(tmp_path / "twice", data, tmp_path / "again/checkpoint-5", max_steps=9)
    assert twice["seen"] == whole["seen"][10:]


def test_a_budget_makes_the_training_batches_and_leaves_predictions_in_order(tmp_path):
    def make():
        budget = Budget(12, size=lambda row: 1 + int(row["labels"]) % 4, window=8)
        options = {"transform": as_features, "budget": budget}
        args = arguments(tmp_path, max_steps=6)
        return AioTrainer(Recorder(), args, train_dataset=Indices(16), loader_options=options)

    whole, resumed = make(), make()
    batches = [batch["labels"] % 4 + 1 for batch in make().get_train_dataloader()]
    assert all(len(b) * b.max() <= 12 for b in batches) and max(map(len, batches)) > 2
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert resumed.model.seen == whole.model.seen[len(batches[0]) + len(batches[1]) :]
    assert whole.predict(Indices(9)).label_ids.tolist() == list(range(9))


def test_checkpoint_without_a_position_is_skipped_through(tmp_path):
    whole = train(tmp_path, Indices(8))
    (tmp_path / "checkpoint-5/aioloader_0_process_0.bin").unlink()
    with pytest.warns(UserWarning, match="1 batches are read and skipped"):
        resumed = train(tmp_path / "again", Indices(8), tmp_path / "checkpoint-5")
    assert resumed["seen"] == whole["seen"][10:]


def test_evaluation_has_its_own_options(tmp_path):
    trainer = AioTrainer(
        Recorder(),
        arguments(tmp_path),
        loader_options={"transform": as_features},
        eval_loader_options={"transform": lambda i: {"x": -float(i), "labels": 0.0}},
    )
    assert trainer.predict(Indices(3)).predictions.tolist() == [0, -1, -2]


def test_batches_go_to_the_trainers_device(tmp_path):
    trainer = make_trainer(tmp_path, Indices(2))
    trainer.data_collator = Placed
    assert [batch.device for batch in trainer.get_train_dataloader()] == [str(trainer.args.device)]


def test_mixin_serves_other_trainers(tmp_path):
    class Seq2Seq(AioTrainerMixin, Seq2SeqTrainer):
        pass

    model = Recorder()
    args = Seq2SeqTrainingArguments(str(tmp_path), use_cpu=True, num_train_epochs=1, report_to=[])
    Seq2Seq(
        model, args, train_dataset=Indices(4), loader_options={"transform": as_features}
    ).train()
    assert sorted(indices(model.seen)) == [0, 1, 2, 3]
    assert not torch.equal(model.weight, torch.ones(1))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"batch_size": 2}, ValueError, "per_device_train_batch_size"),
        ({"retrys": 2}, TypeError, "not an argument of AioLoader"),
        (["retries"], TypeError, "must be a dict"),
    ],
)
def test_bad_options(tmp_path, options, kind, message):
    with pytest.raises(kind, match=message):
        AioTrainer(Recorder(), arguments(tmp_path), loader_options=options)


def test_two_ranks_train_one_model_without_a_fork(ranks):
    assert_shared_out([[r["whole"]["seen"][:8], r["whole"]["seen"][8:]] for r in ranks], 16)
    assert ranks[0]["whole"]["weight"] == ranks[1]["whole"]["weight"] != 1
    assert [rank["forks"] for rank in ranks] == [0, 0]


def test_two_ranks_resume_exactly(ranks):
    for rank in ranks:
        left = rank["whole"]["seen"][10:]
        assert rank["resumed"] == {"seen": left, "weight": rank["whole"]["weight"]}
        assert sorted(rank["reads"]) == sorted(indices(left))


def test_two_ranks_share_a_mix_for_max_steps_and_resume_exactly(ranks):
    assert len({n for rank in ranks for n in indices(rank["mix"][0]["seen"])}) == 32
    for whole, resumed in (rank["mix"] for rank in ranks):
        assert resumed == {"seen": whole["seen"][6:], "weight": whole["weight"]}


def test_one_process_goes_on_with_what_two_ranks_left_of_a_mix(ranks, tmp_path):
    before = [n for rank in ranks for n in rank["mix"][0]["seen"][:6]]
    after = train(tmp_path, mixed(), f"{ranks[0]['folder']}/mix/checkpoint-3", max_steps=13)
    assert sorted(indices(before + after["seen"])) == list(range(32))


def test_two_ranks_predict_each_sample_once_in_order(ranks):
    assert [rank["labels"] for rank in ranks] == [list(range(9))] * 2

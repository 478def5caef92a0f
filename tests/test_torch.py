import json
import pickle
import shutil
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import lmshard
import lmshard.torch
from tests.support import ROOT, counting, write_jsonl

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("prefetch", [0, 1, 4])
def test_tensors_and_state_follow_the_numpy_loader(dataset, chat_dataset, device, prefetch):
    data, options = (
        {dataset.path: 2, chat_dataset.path: 1},
        {"fields": ("input_ids", "targets", "text"), "max_samples": 120},
    )
    plain, loader = (
        lmshard.Loader(data, 32, 4, **options),
        lmshard.torch.Loader(data, 32, 4, device=device, prefetch=prefetch, **options),
    )
    for step in range(20):
        if step == 12:
            for each in (plain, loader):
                each.set_weights(dict(zip(data, [1, 9])))
        shape = (2, 8) if 5 <= step < 9 else ()
        expected, batch = plain.next_batch(*shape), loader.next_batch(*shape)
        assert (batch["input_ids"].device.type, batch["input_ids"].dtype) == (device, torch.int64)
        assert (batch["targets"].tolist(), batch["text"]) == (expected["targets"].tolist(), expected["text"].tolist())
        assert loader.state_dict() == plain.state_dict()
    copy = pickle.loads(pickle.dumps(loader))
    assert (
        [batch["text"] for batch in loader]
        == [batch["text"] for batch in copy]
        == [batch["text"].tolist() for batch in plain]
    )


def test_leaving_a_loop_leaks_no_thread(dataset):
    before, loader = threading.enumerate(), lmshard.torch.Loader(dataset, 32, 4)
    for step, _ in enumerate(loader):
        if step == 5:
            break
    assert (threading.enumerate(), loader.position) == (before, 24)


def test_an_error_in_the_background_reaches_the_caller_at_its_step(tmp_path):
    data = counting(tmp_path / "a", 3000)
    loader, steps = lmshard.torch.Loader(data, 10, shuffle=False), 0
    shutil.move(next((tmp_path / "a").glob("*_i_2_*")), tmp_path)
    with pytest.raises(lmshard.LmshardError, match="_i_2_"):
        for _ in loader:
            steps += 1
    assert steps == loader.position == 99


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoint(dataset, chat_dataset, tmp_path):
    data = {dataset.path: 2, chat_dataset.path: 1}
    loader, resumed = (lmshard.torch.Loader(data, 32, 4) for _ in range(2))
    loader.next_batch(3, 10)
    loader.set_weights(dict(zip(data, [1, 9])))
    dcp.save({"loader": loader}, checkpoint_id=tmp_path)
    dcp.load({"loader": resumed}, checkpoint_id=tmp_path)
    assert resumed.state_dict() == loader.state_dict()
    assert torch.equal(next(resumed)["input_ids"], next(loader)["input_ids"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_plan_follows_the_numpy_loader_and_is_checkpointed_across_an_edit(dataset, chat_dataset, tmp_path):
    stages = [
        {"steps": 7, "seq_len": 16, "global_batch_size": 4, "weights": {"text": 1}},
        {"steps": 2, "global_batch_size": 6},
        {"steps": 9, "seq_len": 64, "weights": {"text": 1, "chat": 2}},
    ]
    first = lmshard.Plan({"max_seq_len": 64, "sources": {"text": dataset.path}, "stages": stages[:2]})
    edited = lmshard.Plan({"sources": {"chat": chat_dataset.path, "text": dataset.path}, "stages": stages})
    loader, resumed = lmshard.torch.Loader(first), lmshard.torch.Loader(edited)
    served = [next(loader)["targets"].tolist() for _ in range(5)]
    dcp.save({"loader": loader}, checkpoint_id=tmp_path)
    dcp.load({"loader": resumed}, checkpoint_id=tmp_path)
    served += [batch["targets"].tolist() for batch in resumed]
    assert served == [batch["targets"].tolist() for batch in lmshard.Loader(edited)]
    with pytest.raises(lmshard.LmshardError, match=r"Loop over lmshard\.torch\.Loader"):
        lmshard.torch.Dataset(edited)
    scored = pickle.loads(pickle.dumps(lmshard.torch.Dataset(edited, split="val", fields=["source_ids"])))
    assert (scored[0]["source_ids"], scored[-1]["source_ids"]) == (0, 1)


def test_distributed_checkpoints_while_the_data_changes(tokenize, texts, dataset, chat_dataset, tmp_path):
    def grow(number):
        source = write_jsonl(tmp_path / f"{number}.jsonl", texts[20 * number : 20 * number + 20])
        return tokenize(source, "--append", out=tmp_path / "web").path

    loader = lmshard.torch.Loader(grow(0), 32, 4)
    released = json.loads((ROOT / "tests/compat/v1/states.jsonl").read_text().splitlines()[0])["state"]
    assert loader.state_dict().keys() == released.keys()  # or a checkpoint of that release would lack a key
    listed = [{"source": dataset.sources[0], "row": 1}]
    for number, others in enumerate([[dataset, chat_dataset], [dataset], [chat_dataset, dataset]], 1):
        loader.next_batch(9, 10)
        dcp.save({"loader": loader}, checkpoint_id=tmp_path / f"step-{number}")
        data = dict.fromkeys([grow(number), *others], 1)
        state, direct = loader.state_dict(), lmshard.Loader(data, 32, 4, strict=False, exclude=listed)
        loader = lmshard.torch.Loader(data, 32, 4, strict=False, exclude=listed)
        with pytest.warns(lmshard.LmshardWarning, match="grows"):
            dcp.load({"loader": loader}, checkpoint_id=tmp_path / f"step-{number}")
            direct.load_state_dict(state)
        assert loader.state_dict() == direct.state_dict()
        assert next(loader)["input_ids"].tolist() == next(direct)["input_ids"].tolist()


def test_exclusion_is_counted_as_batches_are_handed_out(dataset):
    listed = [{"source": dataset.sources[0], "row": row} for row in range(1, 600, 2)]
    options = {"exclude": listed, "fields": ("targets", "attention_mask"), "shuffle": False}
    loader, items = lmshard.torch.Loader(dataset, 32, 8, **options), lmshard.torch.Dataset(dataset, 32, **options)
    batches = [next(loader) for _ in range(5)]
    assert 0 < loader.excluded_tokens == sum((batch["attention_mask"] == 0).sum() for batch in batches)
    items = pickle.loads(pickle.dumps(items))
    assert torch.equal(
        torch.stack([items[n]["targets"] for n in range(40)]), torch.cat([b["targets"] for b in batches])
    )


def test_the_dataset_is_unsplit_and_works_under_spawn(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    data = lmshard.torch.Dataset(counting(tmp_path, 1001), seq_len=10)
    batches = DataLoader(data, batch_size=8, num_workers=2, multiprocessing_context="spawn")
    assert torch.cat([batch["targets"] for batch in batches]).flatten().tolist() == list(range(1, 1001))
    assert data[-1]["input_ids"][0] == 990
    with pytest.raises(IndexError):
        data[100]


class InWorkers(torch.utils.data.IterableDataset):
    def __init__(self, loader_for):
        self.loader_for = loader_for

    def __iter__(self):
        try:
            yield from self.loader_for(torch.utils.data.get_worker_info().id)
        except lmshard.LmshardError as error:  # a DataLoader that has raised takes seconds to end its workers
            yield str(error)


@pytest.mark.parametrize("reader", [lmshard.Loader, lmshard.torch.Loader])
def test_dataloader_workers_never_serve_a_batch_twice(tmp_path, reader):
    def starts(loader_for, workers=2):
        batches = list(DataLoader(InWorkers(loader_for), batch_size=None, num_workers=workers))
        if errors := [batch for batch in batches if isinstance(batch, str)]:
            raise lmshard.LmshardError(errors[0])
        return sorted(int(batch["input_ids"][0, 0]) for batch in batches)

    def made(**ranks):
        return reader(data, 10, epochs=1, **ranks)

    data = counting(tmp_path, 101)
    begun, ranked = made(), made(rank=1, world_size=2)
    next(begun)
    for loader_for in (lambda _: begun, lambda _: ranked, lambda _: made(), lambda _: made(rank=1, world_size=2)):
        with pytest.raises(lmshard.LmshardError, match="used in 2 DataLoader workers"):
            starts(loader_for)
    everything = list(range(0, 100, 10))
    assert starts(lambda worker: made(rank=worker, world_size=2)) == starts(lambda _: made(), workers=1) == everything
    other = counting(tmp_path / "other", 11, base=100)
    assert starts(lambda worker: reader([data, other][worker], 10, epochs=1)) == [*everything, 100]


def test_stateful_dataloader(tmp_path):
    data = lmshard.torch.Dataset(counting(tmp_path, 1001), seq_len=10, shuffle=True)
    first, second = (StatefulDataLoader(data, batch_size=8, num_workers=1) for _ in range(2))
    batches = iter(first)
    head = [next(batches)["input_ids"] for _ in range(3)]
    second.load_state_dict(first.state_dict())
    starts = torch.cat([*head, *(batch["input_ids"] for batch in second)])[:, 0].tolist()
    assert sorted(starts) == list(range(0, 1000, 10)) != starts


def test_hugging_face_trainer(dataset, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    train, val = (
        lmshard.torch.Dataset(dataset.path, 32, split=split, fields=("input_ids", "labels"))
        for split in ("train", "val")
    )
    model = GPT2LMHeadModel(GPT2Config(vocab_size=700, n_positions=32, n_embd=32, n_layer=1, n_head=2))
    arguments = TrainingArguments(
        tmp_path, max_steps=30, learning_rate=1e-2, report_to=[], save_strategy="no", use_cpu=True
    )
    trainer = Trainer(model, arguments, train_dataset=train, eval_dataset=val)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before - 0.5


def test_a_pickled_dataset_refuses_other_data(tmp_path):
    pickled = pickle.dumps(lmshard.torch.Dataset(counting(tmp_path / "data", 500), 8))
    assert len(pickle.loads(pickled)) == 62
    counting(tmp_path / "data", 500, base=7)
    with pytest.raises(lmshard.LmshardError, match="has changed since it was opened"):
        pickle.loads(pickled)


@pytest.mark.parametrize("epochs", [None, 1])
@pytest.mark.parametrize("options", [{}, {"batch_size": None}, {"shuffle": True}, {"sampler": [0]}])
def test_a_loader_in_a_data_loader_is_told_to_do_without(dataset, epochs, options):
    with pytest.raises(lmshard.LmshardError, match="Loop over it"):
        next(iter(DataLoader(lmshard.torch.Loader(dataset, 8, epochs=epochs), **options)))


def test_importing_lmshard_is_enough(monkeypatch):
    module = lmshard.torch
    monkeypatch.delattr(lmshard, "torch")
    assert lmshard.torch is module


def test_tensors_are_decoded_and_objects_say_what_they_are(dataset):
    loader, items = lmshard.torch.Loader(dataset, 8, 2), lmshard.torch.Dataset(dataset, 8)
    ids = next(loader)["input_ids"]
    assert dataset.decode(ids) == dataset.decode(list(ids)) == [dataset.decode(list(row)) for row in ids]
    assert repr(loader).startswith("<lmshard.torch.Loader")
    assert f"{len(items):,} train samples of 8" in repr(items)

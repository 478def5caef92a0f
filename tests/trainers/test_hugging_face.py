"""The recipes for the Trainer, and for TRL."""

import warnings

import datasets
import pytest
import torch
from transformers import PreTrainedTokenizerFast, Trainer, TrainingArguments

import lmshard.torch
from tests.support import pack, run
from tests.trainers.recipes import loss_of_documents, recipe, small_model

pytestmark = pytest.mark.filterwarnings("ignore", "error::lmshard.LmshardWarning")


def losses_and_rows(heading, resume_from, **given):
    model = small_model()
    return recipe(heading, model=model, resume_from=resume_from, **given), model


def test_the_trainer_resumes():
    _, unbroken = losses_and_rows("The Hugging Face Trainer", None)
    _, resumed = losses_and_rows("The Hugging Face Trainer", "run/checkpoint-2")
    assert (len(unbroken.seen), resumed.seen) == (6, unbroken.seen[2:])
    torch.testing.assert_close(resumed.lm_head.weight, unbroken.lm_head.weight)


@torch.no_grad()
def test_the_trainer_keeps_documents_apart(packed):
    model = small_model()
    model.config.use_cache = False
    rows = lmshard.torch.Dataset(packed, fields=("input_ids", "labels", "position_ids"))
    trainer = Trainer(model, TrainingArguments("run", per_device_eval_batch_size=len(rows)))
    total, count = loss_of_documents(model, packed.documents())
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(float(total) / count, rel=1e-5)


def test_the_default_fields_get_a_hint():
    rows = lmshard.torch.Dataset("out", 32)
    assert len(rows) > 0
    with pytest.raises(lmshard.LmshardWarning, match="need `labels`"):
        Trainer(small_model(), TrainingArguments("run", max_steps=1), train_dataset=rows).train()


@pytest.mark.parametrize("reader", [lmshard.Loader, lmshard.torch.Dataset])
def test_fields_that_let_documents_see_each_other_are_warned_of(packed, chat_dataset, tmp_path, reader):
    def warned(data, *fields, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            reader(data, 512, fields=("input_ids", *fields), **options)
        return " ".join(str(warning.message) for warning in caught)

    assert "Add 'position_ids'" in warned(packed, "labels")
    assert "Add 'position_ids'" in warned(chat_dataset, "labels", "attention_mask", isolate_documents=True)
    assert "Leave 'attention_mask' out" in warned(packed, "labels", "position_ids", "attention_mask")
    padded = pack(chat_dataset, tmp_path / "padded", "--seq-len", 512, "--strategy", "pad")
    assert warned(padded, "labels", "attention_mask") == warned(chat_dataset, "labels") == ""
    assert warned(packed, "labels", "segment_ids") == warned(packed, "labels", isolate_documents=False) == ""


@pytest.mark.parametrize("form", ["packed chat", "chat", "packed text"])
def test_trl_gives_the_loss_of_the_documents_and_resumes(
    packed, chat_dataset, dataset, tiny, tmp_path, monkeypatch, form
):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    data = {"packed chat": packed, "chat": chat_dataset}.get(form) or pack(dataset, tmp_path / "p", "--seq-len", 512)
    run("export", data.path, "-o", "sft", "--format", "parquet")
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(tiny), eos_token="<|endoftext|>")
    names, model = losses_and_rows("TRL", None, tokenizer=tokenizer)
    if form == "packed chat":
        _, resumed = losses_and_rows("TRL", "run/checkpoint-4", tokenizer=tokenizer)
        assert (len(model.seen), resumed.seen) == (6, model.seen[4:])

    trainer = names["trainer"]
    rows = list(trainer.train_dataset.select(range(8)))
    documents = data.documents()[: sum(len(row.get("seq_lengths", [0])) for row in rows)]
    batch = trainer.data_collator(rows)
    with torch.no_grad():
        loss = trainer.compute_loss(model, batch)
        total, count = loss_of_documents(model, documents)
    assert (batch["labels"][:, 1:] != -100).sum() == count
    assert float(loss) == pytest.approx(float(total) / count, rel=1e-5)

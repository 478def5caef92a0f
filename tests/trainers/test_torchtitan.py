import itertools

import pytest
import torch.distributed.checkpoint as dcp
import torch.distributed.pipelining

import lmshard
from tests.trainers.recipes import recipe

pytestmark = pytest.mark.filterwarnings("ignore", "error::lmshard.LmshardWarning")


@pytest.mark.parametrize("data", ["packed", {"out": 1, "packed": 1}])
def test_its_data_loader_interface(tmp_path, monkeypatch, data):
    # Its models import these from a later torch than the tested one. No data loader uses them.
    for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
        if not hasattr(torch.distributed.pipelining, name):
            monkeypatch.setattr(torch.distributed.pipelining, name, object, raising=False)
    config = recipe("torchtitan")["ShardLoader"].Config(data=data)

    def build(rank, ranks):
        sizes = {"max_context_length": 512, "num_tokens_per_microbatch": 4 * 512 // ranks}
        return config.build(dp_world_size=ranks, dp_rank=rank, tokenizer=None, **sizes)

    first, second = build(0, 1), build(1, 2)
    steps = list(itertools.islice(first, 3))
    dcp.save({"dataloader": first}, checkpoint_id=tmp_path / "step")
    dcp.load({"dataloader": second}, checkpoint_id=tmp_path / "step")
    steps += itertools.islice(first, 2)
    plain = lmshard.Loader(data, 512, 4, isolate_documents=True, fields=("targets", "position_ids"))
    for step, batch in zip(steps, plain):
        inputs = step.to_input_dict("cpu")
        assert inputs["labels"].tolist() == batch["targets"].ravel().tolist()
        assert inputs["positions"].tolist() == batch["position_ids"].ravel().tolist()
        assert step.loss_token_counts == (batch["targets"] != -100).sum()
    assert [step.input.tolist() for step in itertools.islice(second, 2)] == [s.input[1024:].tolist() for s in steps[3:]]

"""A trainer may have pickled a whole loader into its checkpoint. These were pickled by the first release."""

import base64
import json
import pickle
from pathlib import Path

import pytest

HERE = Path(__file__).parent
WITH_TORCH = [pytest.param(name, marks=pytest.mark.slow) for name in ("torch.Loader", "torch.Dataset")]


@pytest.mark.parametrize("name", ["Loader", *WITH_TORCH])
def test_it_goes_on_where_it_stood(name, monkeypatch):
    monkeypatch.chdir(HERE / "v1")
    case = json.loads((HERE / "pickles.json").read_text())[name]
    restored = pickle.loads(base64.b64decode(case["pickle"]))
    batch = restored[3] if name.endswith("Dataset") else next(restored)
    assert batch["input_ids"].tolist() == case["input_ids"]

"""scripts/bench/scale.py stands in for each kind of task, so it must follow whenever one changes."""

import pytest

from scripts.bench.scale import simulate, simulate_select

FILES, TOKENS = 60, 9 * 10**9  # enough for a tenth of it to be shuffled in several passes


@pytest.mark.parametrize("everything", [False, True])
def test_the_simulation_of_tokenize_and_select(tmp_path, tiny, everything):
    built = simulate(tmp_path / "all", FILES, TOKENS, shuffle=everything, dedup=everything, tokenizer=tiny)
    assert built["tokens"] == TOKENS
    selected = simulate_select(str(tmp_path / "tenth"), str(tmp_path / "all"))
    assert selected["shards"] == pytest.approx(built["shards"] / 10, abs=2)

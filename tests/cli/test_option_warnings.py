"""Options that have two readings are warned of, and a config means what the flags would."""

from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import lmshard
from lmshard.errors import LmshardError, LmshardWarning
from lmshard.options.commands import InspectOptions, PackOptions, SelectOptions, ShowOptions, TokenizeOptions
from lmshard.options.config import gather
from tests.support import write, write_jsonl


def configured(tmp_path, text):
    warnings = []
    flags = {"inputs": "a", "out": "b", "config": write(tmp_path / "c.yaml", text)}
    return gather(TokenizeOptions, flags, warnings.append), warnings


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(st.from_regex(r"-?[0-9]{0,20}[.,]?[0-9]?(e-?[0-9])?[kMB%]?|True|blocks|no|latin1|a\\\\n", fullmatch=True))
@example("1" + "0" * 16)
def test_a_parsed_value_is_unchanged_by_another_check(text):
    """Options are checked again whenever they are copied, or sent to another process."""
    for command in (TokenizeOptions, PackOptions, InspectOptions, ShowOptions):
        for option in command.declared().values():
            value = None
            with suppress(LmshardError):
                value = option.from_text(text)
            assert value is None or option.checked(value) == value


def test_values_mean_what_they_would_after_a_flag(tmp_path):
    options, warnings = configured(tmp_path, "max_docs: 010\nsplit: no\nslurm_time: 1:30\nrevision: 1.10\nsubset: ~")
    assert (options.max_docs, options.split, options.slurm_time, options.revision) == (10, "no", "1:30", "1.10")
    assert (options.subset, warnings) == (None, [])
    for count in ("0x10", "1:30"):
        with pytest.raises(LmshardError, match="no count"):
            configured(tmp_path, f"max_docs: {count}")


@pytest.mark.parametrize(
    "text",
    [
        "seed: 1\nseed: 2",
        "max-docs: 1\nmax_docs: 2",
        "slurm_cpus: 1\nslurm: {cpus: 2}",
        "pack: {seq_len: 1,\n seq_len: 2}",
    ],
)
def test_a_repeated_key(tmp_path, text):
    (warning,) = configured(tmp_path, text)[1]
    assert "on line 1 and again on line 2" in warning


def test_a_key_that_is_repeated_within_a_part(tmp_path):
    config, warnings = write(tmp_path / "c.yaml", "parts:\n- {dataset: a, where: x,\n   where: y}\n- {dataset: b}"), []
    gather(SelectOptions, {"config": config, "out": "out"}, warnings.append)
    (warning,) = warnings
    assert "parts.0.where on line 2 and again on line 3" in warning


def test_flags_warn_even_when_quiet(tokenize, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"a": "one", "b": "two"}])
    assert tokenize.texts(path, "--text-field", "a", "--text-field", "b", "--max-errors", 1, "-q") == ["two"]
    assert "--text-field is given 2 times" in tokenize.result.stderr
    assert tokenize.result.stderr.count("--max-errors 1 means 100%") == 1
    tokenize.texts(path, "--text-field", "a", "--max-errors", "100%", "-q")
    assert tokenize.result.stderr == ""


def test_python_callers_are_warned(tmp_path):
    config = write(tmp_path / "c.yaml", "seed: 1\nseed: 2")
    with pytest.warns(LmshardWarning) as caught, pytest.raises(LmshardError, match="--out"):
        lmshard.tokenize("a", config=config, max_errors=1)
    assert [warning.filename for warning in caught] == [__file__] * 2

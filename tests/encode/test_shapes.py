"""Every common way to write a conversation gives the document of the plain one, or says why not."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer

from tests import vocabularies
from tests.encode.test_chat import TOOLS, chat, trained, turns  # noqa: F401
from tests.support import files, ids, pack, rows, run, write, write_jsonl

# ruff: noqa: F811
LONG = "A ferry leaves at dawn, and comes back in the evening if the sea is calm enough for it."
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}


def answered(**flags):
    messages = turns("2+2?", "5", "No.", "4")
    messages[1] |= flags
    return {"messages": messages}


@pytest.mark.parametrize("name", ["smollm2", "smollm2_training", "llama3_1"])
def test_a_messages_own_flag(chat, tokenize, name):
    off = [{"weight": 0}, {"weight": 0.0}, {"weight": "0"}, {"train": False}, {"training": "false"}, {"loss": False}]
    off += [{"loss_mask": 0}, {"masked": True}]
    on = [{"weight": 1}, {"train": True}, {"masked": False}, {"weight": None}]
    data = chat([answered(**flags) for flags in off + on], name)
    found = ["".join(run[0] for run in trained(data, number)) for number in range(len(off + on))]
    assert found == ["4"] * len(off) + ["54"] * len(on)
    assert "warning" not in tokenize.result.stderr


def test_a_flag_keeps_its_place_when_a_system_message_is_added(chat):
    assert trained(chat([answered(weight=0) | {"system": "S"}], "smollm2")) == ["4<|im_end|>"]


def test_flags_that_a_mask_cannot_follow_are_warned_of(chat, tokenize):
    on_user = answered()
    on_user["messages"][0]["train"] = True
    data = chat([answered(), answered(weight=0.3), answered(mask=True), on_user], "smollm2")
    assert data.manifest["accounting"]["notes"] == {"flag_on_other_role": 1, "partial_weight": 1, "unclear_flag": 1}
    assert "chat.jsonl, line 2: 'weight' is 0.3" in tokenize.result.stderr
    assert "neither true, false nor a number" in chat([answered(train="maybe")], "smollm2", fails=True)


def test_nothing_in_the_prompt_is_trained(chat):
    record = {"prompt": turns("7x8?", "54", "Check it."), "completion": [{"role": "assistant", "content": "56"}]}
    data = chat([record, record | {"system": "S"}], "smollm2")
    assert trained(data, 0) == trained(data, 1) == ["56<|im_end|>"]


def test_records_that_are_labelled_bad(chat, tokenize, tmp_path):
    pair = {"prompt": "7x8?", "completion": "56"}
    records = [pair | {"label": label} for label in (True, False, 1, 0, "false", "maths")]
    records += [answered() | verdict for verdict in ({"kto_tag": False}, {"label": False}, {"label": 0})]
    data = chat(records, "smollm2")
    assert (rows(data), data.manifest["accounting"]["skipped"]) == ([1, 3, 6, 9], {"labelled_bad": 5})
    assert "line 2: 'label' is False" in tokenize.result.stderr
    assert "line 9: 'label' is 0" in tokenize.result.stderr
    assert rows(chat(write(tmp_path / "a.csv", "prompt,completion,label\na,b,False\nc,d,True\n"), "smollm2")) == [2]


@pytest.mark.parametrize(
    ("record", "flag"),
    [
        ({"prompt": "Q", "chosen": "A", "rejected": LONG}, "--completion-field"),
        ({"prompt": "Q", "chosen": turns("Q", "A"), "rejected": turns("Q", LONG)}, "--completion-field"),
        ({"instruction": "Q", "chosen": "A", "rejected": LONG}, "--completion-field"),
        ({"messages": turns("Q"), "chosen": turns("", "A")[1], "rejected": turns("", LONG)[1]}, "--completion-field"),
        ({"chosen": turns("Q", "A"), "rejected": turns("Q", LONG)}, "--messages-field"),
    ],
)
def test_preference_pairs_are_refused_with_advice_that_works(chat, tokenize, tmp_path, record, flag):
    for error in (chat([record], "smollm2", fails=True), tokenize.error(write_jsonl(tmp_path / "a.jsonl", [record]))):
        assert "preference pair" in error
        assert f"{flag} chosen" in error
    data = chat([record], "smollm2", flag, "chosen")
    assert "warning" not in tokenize.result.stderr
    assert files(data) == files(chat([{"messages": turns("Q", "A")}], "smollm2"))


def test_typed_parts(chat):
    plain = [
        *turns("Oslo?"),
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [CALL]},
        {"role": "tool", "content": '{"sky": "sun"}'},
        {"role": "assistant", "content": "Sunny."},
    ]
    under_value = turns(
        [{"type": "text", "value": "Oslo?"}],
        [
            {"type": "reasoning", "value": "Hm."},
            {"type": "text", "value": "Wait."},
            {"type": "tool_call", "value": json.dumps(CALL)},
            {"type": "tool_result", "value": {"sky": "sun"}},
            {"type": "text", "value": "Sunny."},
        ],
    )
    as_anthropic = turns(
        "Oslo?",
        [
            {"type": "thinking", "thinking": "Hm.", "signature": "x"},
            {"type": "text", "text": "Wait."},
            {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Oslo"}},
        ],
        [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": '{"sky": "sun"}'}]}],
        [{"type": "output_text", "text": "Sunny."}],
    )
    data = chat([{"messages": messages, "tools": TOOLS} for messages in (plain, under_value, as_anthropic)])
    assert ids(data) == ids(data)[:1] * 3
    assert trained(data, 1) == trained(data, 2)
    assert trained(data, 2)[0].startswith("<think>\nHm.\n</think>\n\nWait.\n<tool_call>")
    assert "'image'" in chat([{"messages": turns([{"type": "image", "value": "a.png"}], "x")}], fails=True)


@pytest.mark.parametrize(
    ("record", "flags"),
    [
        ({"instruction": "Q", "context": "C", "response": "A", "category": "qa"}, ""),
        ({"Instruction": "Q", "Context": "C", "Output": "A"}, ""),
        ({"prompt": "Q\n\nC", "response": "A"}, ""),
        ({"q": "Q", "c": ["C"], "a": {"text": "A"}}, "--prompt-field q --context-field c --completion-field a.text"),
        ({"dialog": turns("Q\n\nC", "A"), "text": "Q\n\nC A"}, "--messages-field dialog"),
        ({"messages": [json.dumps(message) for message in turns("Q\n\nC", "A")]}, ""),
    ],
)
def test_other_columns(chat, tokenize, tmp_path, record, flags):
    expected = files(chat([{"messages": turns("Q\n\nC", "A")}], "smollm2"))
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
    for source in ([record], tmp_path / "a.parquet"):
        data = chat(source, "smollm2", *flags.split())
        assert (files(data), "warning" in tokenize.result.stderr) == (expected, False)
        run("verify", data.path, "--against-source", 1)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{}, {"weight": 0}])
def test_messages_as_datasets_saves_them(chat, tmp_path, flags):
    import datasets

    records = [answered(**flags), {"messages": turns([{"type": "text", "text": "x"}], '"Quoted", she said.')}]
    datasets.Dataset.from_list(records, on_mixed_types="use_json").to_parquet(tmp_path / "a.parquet")
    assert "arrow.json" in str(pq.read_schema(tmp_path / "a.parquet"))
    assert files(chat(tmp_path / "a.parquet", "smollm2")) == files(chat(records, "smollm2"))


def test_unused_fields_that_hold_long_text_are_named(chat, tokenize, tmp_path):
    quiet = {"messages": turns(LONG, "A"), "prompt": LONG, "text": f"<u>{LONG}</u>A", "url": "a/" * 99, "why": "Short."}
    records = [quiet, quiet | {"why": LONG[::-1]}]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    for source in (records, tmp_path / "a.parquet"):
        assert chat(source, "smollm2").manifest["accounting"]["notes"] == {"unused_text": 1}
        assert " 2: 'why'. " in tokenize.result.stderr


@pytest.mark.parametrize("bos", [False, True])
def test_prompt_and_completion_with_no_template(tokenize, tmp_path, tiny, bos):
    records = [
        {"prompt": "7x8 é <|endoftext|>?", "completion": " 56"},
        {"prompt": "a", "completion": " "},
        {"prompt": "the se", "completion": "lf", "label": True},
        {"prompt": "a", "completion": "b", "label": False},
    ]
    path = vocabularies.edited(tiny, tmp_path / "t.json", vocabularies.add_bos) if bos else tiny
    source = write_jsonl(tmp_path / "a.jsonl", records)
    data, reference = tokenize(source, "--tokenizer", path, "--val-tokens", 0), Tokenizer.from_file(str(path))
    reference.encode_special_tokens = True
    assert ids(data) == [[*reference.encode(r["prompt"] + r["completion"]).ids, 0] for r in records[::2]]
    assert (trained(data, 0), trained(data, 1)) == ([" 56<|endoftext|>"], [" self<|endoftext|>"])
    assert sum(data.manifest["accounting"]["skipped"].values()) == 2
    run("verify", data.path, "--against-source", 2)
    run("verify", pack(data, tmp_path / "p", "--seq-len", 64).path, "--against-source", 2)
    assert tokenize(source, "--train-on", "all", "--val-tokens", 0).documents()[0].loss_mask.all()


def text_of(data, number=0):
    return data.decode(data.documents()[number].tokens)


def test_a_completion_that_is_the_whole_conversation(chat, tokenize):
    whole = [{"role": "system", "content": "S"}, *turns("first", "shared", "second", "chosen")]
    data = chat([{"prompt": "second ", "completion": whole}, {"messages": whole}], "smollm2")
    assert (text_of(data, 0), trained(data)) == (text_of(data, 1), ["chosen<|im_end|>"])
    chat([{"prompt": "another", "completion": whole}], "smollm2")
    assert "--messages-field" in tokenize.result.stderr


def test_short_fields_that_are_meant_for_the_model(chat, tokenize):
    alpaca = {"instruction": "Translate", "input": "Good morning", "output": "Bonjour"}
    plain = text_of(chat([alpaca], "smollm2"))
    assert text_of(chat([alpaca], "smollm2", "--prompt-field", "instruction", "--completion-field", "output")) == plain
    asked = [("Translate", "Good morning"), ("Translate\n\nGood morning", "Good morning")]
    data = chat(
        [{"prompt": prompt, "context": context, "completion": "Bonjour"} for prompt, context in asked], "smollm2"
    )
    assert text_of(data, 0) == text_of(data, 1) == plain
    chat([{"prompt": "Q", "completion": "A", "history": [["Hi", "Ho"]]}], "smollm2")
    assert "'history'" in tokenize.result.stderr


def test_an_answer_beside_the_messages(chat):
    assert trained(chat([{"messages": turns("Q", "old", "Again"), "response": 42}], "smollm2")) == ["42<|im_end|>"]


def test_tools_and_calls_on_messages(chat):
    usual = {"messages": [{"role": "system", "content": "S"}, *turns("Q", "")], "tools": TOOLS}
    other = {"messages": [usual["messages"][0] | {"tools": TOOLS}, *turns("Q", None)]}
    usual["messages"][2]["tool_calls"] = other["messages"][2]["function_calls"] = [CALL]
    data = chat([usual, other], "qwen3")
    assert text_of(data, 0) == text_of(data, 1) and "Oslo" in text_of(data)
    other["messages"][2]["function_calls"] = 'weather(city="Oslo")'
    assert "leaves out the 'function_calls'" in chat([other], "qwen3", fails=True)
    assert 'weather(city="Oslo")' in trained(chat([other], "olmo3_instruct"))[0]


def test_long_text_under_a_messages_unknown_key(chat, tokenize):
    chat([answered(thought=LONG)], "smollm2")
    assert "'thought' of message 2" in tokenize.result.stderr


def test_flags_on_parts(chat, tokenize):
    off, on = ({"type": "text", "text": "5", "weight": weight} for weight in (0, 1))
    data = chat([answered(content=[off]), answered(label=False), answered(content=[off, on])], "smollm2")
    assert [len(trained(data, number)) for number in range(3)] == [1, 1, 2]
    assert data.manifest["accounting"]["notes"] == {"unclear_flag": 1}


@pytest.mark.parametrize(
    "record",
    [
        {"question": "Q", "chosen": "A", "rejected": "B"},
        {"input": {"messages": turns("Q")}, "preferred_output": turns("", "A")[1:], "non_preferred_output": []},
        {"question": "Q", "answer": "A"},
    ],
)
def test_advice_that_names_both_fields_works(chat, tokenize, tmp_path, record):
    advice = re.search(
        r"--prompt-field \w+ --completion-field \w+", tokenize.error(write_jsonl(tmp_path / "a.jsonl", [record]))
    )
    data = chat([record, record], "smollm2", *advice[0].split())
    assert text_of(data) == text_of(chat([{"messages": turns("Q", "A")}], "smollm2"))


def test_a_text_beside_a_prompt_and_completion(tokenize, tmp_path):
    tokenize(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Q", "completion": "A", "text": "QA"}]))
    assert "--kind chat" in tokenize.result.stderr


def test_messages_as_pandas_writes_them(chat, tmp_path):
    source = write(tmp_path / "a.csv", f'messages\n"{turns("Q", "A")}"\n')
    assert trained(chat(source, "smollm2")) == ["A<|im_end|>"]

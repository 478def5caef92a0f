"""What a question's record is taken to mean."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lmshard
from lmshard.fields import parse_cell
from tests.support import files, finish, ids, jsonl, run, spawn, write, write_jsonl

TREES = ["oak", "elm", "ash", "fir"]
ELM = "Question: Which is elm?\nA) oak\nB) elm\nC) ash\nD) fir\nAnswer: B"
DIGITS = {"text": TREES, "label": ["1", "2", "3", "4"]}


def quiz(answers, choices=TREES, **more):
    return [{"question": "Which is elm?", "choices": choices, "answer": answer, **more} for answer in answers]


def documents(data):
    return [data.decode(tokens) for tokens in ids(data, "val")]


def letters(data):
    return "".join(text[-1] for text in documents(data))


@pytest.mark.parametrize(
    ("records", "expected", "stored"),
    [
        (quiz([0, 1, "B", "3", "2.0", "(A)", [1]]), "ABBDCAB", None),
        (quiz([1, 2, 3, 4]), "ABCD", "number"),
        (quiz([[1], [2], [3], [4]]), "ABCD", "number"),
        (quiz([2], DIGITS), "B", "label"),
        (quiz(["2"], DIGITS) + quiz(["C"], {"text": TREES, "label": list("ABCD")}), "BC", None),
        (quiz([1, 0], DIGITS), "BA", None),
        (quiz(["1", "0"], DIGITS), "BA", "index"),
        (quiz(["elm", "Fir "]), "BD", "text"),
        (quiz(["1", "16"], ["1", "3", "8", "16"]), "AD", "text"),
        (quiz(["A", "K"], ["K", "A", "C"]), "BA", "text"),
        (quiz([0, 1], ["1", "3", "8", "16"]), "AB", None),
        (quiz([False, True], ["True", "False"]), "BA", "text"),
    ],
)
def test_answers_that_fit_one_way(tokenize, tmp_path, records, expected, stored):
    data = tokenize(write_jsonl(tmp_path / "q.jsonl", records))
    assert (letters(data), data.manifest["options"].get("answer_as")) == (expected, stored)
    assert "warning" not in tokenize.result.stderr


@pytest.mark.parametrize(
    ("records", "guessed", "way", "told"),
    [
        (quiz([1, 2, 3]), "BCD", "number", "ABC"),
        (quiz(["A", "B"], ["B", "A", "C"]), "AB", "text", "BA"),
        (quiz(["0", "1"], ["1", "0", "2"]), "AB", "text", "BA"),
    ],
)
def test_answers_that_fit_two_ways(tokenize, tmp_path, records, guessed, way, told):
    source = write_jsonl(tmp_path / "q.jsonl", records)
    assert letters(tokenize(source)) == guessed
    for words in (f"{len(records)} answers", "q.jsonl, row 1", f"--answer-as {way}"):
        assert words in tokenize.result.stderr
    assert letters(tokenize(source, "--answer-as", way)) == told
    assert "warning" not in tokenize.result.stderr


def test_files_that_count_differently_are_warned_of(tokenize, tmp_path):
    sources = write_jsonl(tmp_path / "a.jsonl", quiz([0, 1])), write_jsonl(tmp_path / "b.jsonl", quiz([1, 4]))
    tokenize(*sources, "--on-error", "skip", "--max-errors", "5")
    assert "two ways" in tokenize.result.stderr
    assert "--answer-as number" in tokenize.error(*sources)


@pytest.mark.slow
def test_the_last_row_decides_for_every_unit_and_later_reading(tokenize, tmp_path):
    records = quiz([1, 2, 3] * 20 + [4])
    source = write_jsonl(tmp_path / "q.jsonl", records)
    data = tokenize(source)
    assert letters(data) == "ABC" * 20 + "D"
    run("verify", tokenize.out, "--against-source", "61")
    tokenize(source, out=tokenize.out)
    assert "already complete" in tokenize.result.output
    assert files(tokenize.sized(source, {"unit_bytes": 500})) == files(data)
    run(*tokenize.arguments(source, "--dry-run"))
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "q.parquet")
    assert files(tokenize(tmp_path / "q.parquet", "--workers", "2")) == files(data)
    for piped in (source, tmp_path / "q.parquet"):
        with open(piped, "rb") as stdin:
            finish(spawn(*tokenize.arguments("-"), stdin=stdin))
        assert letters(lmshard.open(tokenize.out)) == letters(data)


@pytest.mark.parametrize(
    "choices",
    [
        [*TREES, None],
        ["(A)oak", "(B)elm", "(C)ash", "(D)fir"],
        ["A. oak", "B. elm", "C. ash", "D. fir"],
        {"B": "elm", "A": "oak", "C": "ash", "D": "fir", "E": None},
        [{"label": label, "text": text} for label, text in zip("ABCD", TREES)],
        str(TREES),
        "['oak' 'elm'\n 'ash' 'fir']",
        "{'text': array(['oak', 'elm', 'ash', 'fir'], dtype='O'), 'label': array(['A', 'B', 'C', 'D'], dtype='<U1')}",
    ],
)
def test_shapes_of_choices(tokenize, tmp_path, choices):
    assert documents(tokenize(write_jsonl(tmp_path / "q.jsonl", quiz("B", choices)))) == [ELM]
    assert "warning" not in tokenize.result.stderr


def test_printed_lists():
    assert parse_cell(r"""["it's" 'a\nb' None 1.50]""") == ["it's", "a\nb", None, "1.50"]
    for cell in ("['a' ... 'z']", "['a', 'b'", "[oak, elm]", "['a'] ['b']", r"['\d' 'b']", "[1-2 3]", "[" * 9999):
        assert parse_cell(cell) is None


def test_a_null_among_the_choices(tokenize, tmp_path):
    choices = ["oak", None, "elm", "ash", "fir"]
    assert documents(tokenize(write_jsonl(tmp_path / "q.jsonl", quiz("C", choices)))) == [ELM]
    assert "1 document had a null" in tokenize.result.stderr
    assert "is null" in tokenize.error(write_jsonl(tmp_path / "r.jsonl", quiz("B", choices)))


@pytest.mark.slow
def test_passages(tokenize, tmp_path):
    race = {"article": "Trees.", "question": "Which is elm?", "options": TREES, "answerKey": "B", "hint": "Tall."}
    source = tmp_path / "q.parquet"
    pq.write_table(pa.Table.from_pylist([race]), source)
    assert documents(tokenize(source)) == [f"Passage: Trees.\n{ELM}"]
    assert documents(tokenize(source, "--context-field", "hint")) == [f"Passage: Tall.\n{ELM}"]
    assert "--context-field" in tokenize.error(source, "--context-field", "hnit")
    two = write(tmp_path / "q.jsonl", jsonl(quiz("B", passage="One.", context="Two.")))
    assert documents(tokenize(two)) == [f"Passage: One.\n{ELM}"]
    assert "'context' is a second passage" in tokenize.result.stderr


@pytest.mark.parametrize(
    ("table", "flags"),
    [
        ("0,Which is elm?,oak,elm,ash,fir,B\n", ()),
        ("q17,Which is elm?,oak,elm,ash,fir,B\n", ()),
        (",0,1,2,3,4,5\n0,Which is elm?,oak,elm,ash,fir,B\n", ()),
        ("0,1,2,3,4,5\nWhich is elm?,oak,elm,ash,fir,B\n", ()),
        (",question,answer,A,B,C,D\n0,Which is elm?,B,oak,elm,ash,fir\n", ()),
        ("prompt,answer,A,B,C,D\nWhich is elm?,B,oak,elm,ash,fir\n", ("--question-field", "prompt")),
        ("What we ask,answer,A,B,C,D\nWhich is elm?,B,oak,elm,ash,fir\n", ("--question-field", "What we ask")),
    ],
)
def test_tables(tokenize, tmp_path, table, flags):
    assert documents(tokenize(write(tmp_path / "q.csv", table), *flags)) == [ELM]


@pytest.mark.parametrize(
    "table",
    [
        "1,2021,The kiln cooled overnight.,A\n2,2022,Moss grows.,B\n",
        "The kiln cooled overnight.,2021,web,A\nMoss grows on it.,2022,book,B\n",
        "Ada,Lovelace,London,A\nAlan,Turing,Wilmslow,B\n",
        "Was it good?,web,en,Y\nWas it bad?,web,en,N\n",
    ],
)
def test_other_tables_without_a_header_are_refused(tokenize, tmp_path, table):
    assert "there is no header" in tokenize.error(write(tmp_path / "a.csv", table))


def test_terse_questions_need_the_kind(tokenize, tmp_path):
    source = write(tmp_path / "q.csv", "chien,cat,dog,B\nchat,cat,dog,A\n")
    assert "--kind choice" in tokenize.error(source)
    assert letters(tokenize(source, "--kind", "choice")) == "BA"


@pytest.mark.parametrize(
    "before", ["high school botany", "7,100", "Question 1", '"Trees grow here, and most are old."']
)
def test_a_column_before_the_question_is_never_the_question(tokenize, tmp_path, before):
    source = write(tmp_path / "a.csv", f"{before},Which is elm?,oak,elm,ash,fir,B\n" * 3)
    assert "no header" in tokenize.error(source)
    assert "the questions seem to be in column" in tokenize.error(source, "--kind", "choice")


@pytest.mark.parametrize(
    "row", ["Pupil number {0} here,Maths,Room {0},Class {0},Term {0},A", "Why buy {0}?,Bad,2020-01-02,A"]
)
def test_a_table_of_grades_is_no_quiz(tokenize, tmp_path, row):
    assert "no header" in tokenize.error(write(tmp_path / "a.csv", "".join(row.format(n) + "\n" for n in range(20))))


@pytest.mark.parametrize("names", ["choice1,choice2,choice3,choice4", "Option A,Option B,Option C,Option D"])
def test_choices_in_named_columns(tokenize, tmp_path, names):
    assert documents(
        tokenize(write(tmp_path / "a.csv", f"question,{names},answer\nWhich is elm?,oak,elm,ash,fir,B\n"))
    ) == [ELM]


def test_a_passage_under_another_name_is_warned_of(tokenize, tmp_path):
    prose = "Trees grow in this valley, and most of them are far older than the village beside it."
    tokenize(write_jsonl(tmp_path / "a.jsonl", quiz("B", explanation=prose)))
    assert "warning" not in tokenize.result.stderr
    pq.write_table(pa.Table.from_pylist(quiz("B", support=prose)), tmp_path / "a.parquet")
    tokenize(tmp_path / "a.parquet")
    assert "'support' holds a long text" in tokenize.result.stderr
    tokenize(write_jsonl(tmp_path / "b.jsonl", quiz("B", text=prose)))
    assert "--kind choice" in tokenize.result.stderr

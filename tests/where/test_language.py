"""The syntax of a condition, and its canonical form."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lmshard.options.commands import TokenizeOptions
from lmshard.options.declare import OptionError
from lmshard.where.parse import Constant, Field, canonical, fields_of, parse


@pytest.mark.parametrize(
    "source, stored",
    [
        ('int_score>=3  and\n(meta.lang in ["en","de",])', "int_score >= 3 and meta.lang in ('en', 'de')"),
        ("((a) and (b and c)) or (d or (e or f) and g)", "a and b and c or d or (e or f) and g"),
        ("not(a>1) and not(b or not c)", "not a > 1 and not (b or not c)"),
        ("- 1_000<len( text )<=+1E3", "-1000 < len(text) <= 1000.0"),
        ("ﬁ.0 or lambda>-0.0 or'x'not\nin(not.y)", "ﬁ.0 or lambda > -0.0 or 'x' not in not.y"),
        ('not(meta.url) .startswith (("a",))', "not meta.url.startswith('a')"),
        ("field('a b').endswith((('a','b',)))", "field('a b').endswith(('a', 'b'))"),
        ("a.endswith or a.endswith.endswith('')", "a.endswith or a.endswith.endswith('')"),
        ("lang not in ('en')", "lang not in ('en',)"),
        ('"it\'s\\n\\u00e9\\x00" in text', "'it\\'s\\né\\x00' in text"),
        ("field('a') is not None or field(\"my field\") != .5", "a is not None or field('my field') != 0.5"),
        (
            "class == True and from.in and field('in') and len > 1",
            "class == True and from.in and field('in') and len > 1",
        ),
    ],
)
def test_canonical_form(source, stored):
    assert TokenizeOptions(inputs="a", out="b", where=source).where == stored == canonical(stored)


@pytest.mark.parametrize(
    "source, position, hint",
    [
        ("lang = 'en'", 6, "Write =="),
        ("a > 1 && b", 7, "Write and"),
        ("a > 1 AND b", 7, "Write and"),
        ("NOT a", 1, "Write not"),
        ("a == null", 6, "Write None"),
        ("a is null", 6, "Write None"),
        ("a == None", 6, "is None"),
        ("a == true", 6, "Write True"),
        ("a is True", 6, "=="),
        ("lang in (en, de)", 10, "'en'"),
        ("lang in 'en'", 9, "a list of values"),
        ("lang == en-US", 11, "'en-US'"),
        ("day > 2024-01-31", 11, "'2024-01-31'"),
        ("my long field > 1", 4, "field('my long field')"),
        ("content-type == 'a'", 8, "field('content-type')"),
        ("in == 1", 1, "field('in')"),
        ("'my field' == 'a'", 12, "field('my field')"),
        ("a + 1 > 2", 3, "no arithmetic"),
        ("a['b'] > 2", 2, "with a dot"),
        ("__import__('os').system('true')", 1, "only functions"),
        ("text.contains('a')", 1, "'word' in text"),
        ("a.lower().startswith('a')", 1, "only functions"),
        ("a.startswith('b', 'c')", 13, "startswith(('a', 'b'))"),
        ("a.startswith()", 13, "one text"),
        ("a.endswith(1)", 12, "in quotes"),
        ("a.endswith(b)", 12, "in quotes"),
        ("'a'.endswith('b')", 1, "only a field"),
        ("a.endswith('b') == False", 2, "write not"),
        ("a if b else c", 3, "not allowed"),
        ("len(text)", 1, "not a condition"),
        ("a == 'x' or 'y'", 13, "not a condition"),
        ("len(text) > '5'", 11, "without quotes"),
        ("a in (1, 'b')", 10, "mixes"),
        ("a > 5k", 5, "no number"),
        ("a > 1e999", 5, "too large"),
        ("a == 'b", 6, "never closed"),
        ("é and (b", 7, "never closed"),
        ("a) or (b", 2, "Check the brackets"),
        ("a > 1,000", 6, "like 1000"),
        ("a == 'x' 'y'", 10, "not allowed"),
        ("a == (1, 2)", 6, "only follow in"),
        ("1 < a in (2, 3)", 7, "chained"),
        ("a > 1 # note", 7, "not allowed"),
        ("len(a, b) > 1", 1, "takes a field"),
        ("a >", 4, "must come here"),
        ("a == '\\d'", 7, "escape"),
        pytest.param("(" * 9000 + "a" + ")" * 9000, 42, "nested", id="brackets"),
        pytest.param("not " * 9000 + "a", 165, "nested", id="nots"),
    ],
)
def test_refusals(source, position, hint):
    with pytest.raises(OptionError, match=f"--where: at character {position} ") as error:
        TokenizeOptions(inputs="a", out="b", where=source)
    assert hint in str(error.value) and len(str(error.value)) < 300


@pytest.mark.parametrize(
    "source, cause", [(" ", "empty"), ("a or " * 30_000 + "a", "too long"), (3, "takes text")], ids=range(3)
)
def test_what_is_no_condition_at_all(source, cause):
    with pytest.raises(OptionError, match=cause):
        TokenizeOptions(inputs="a", out="b", where=source)


@pytest.mark.parametrize(
    "start, piece, end",
    [
        ("", "-", "1 < a"),
        ("a", "+a", ""),
        ("len", "()", ""),
        ("a", "[a]", ""),
        ("", "a in (", ""),
        ("a > ", "9", ""),
        ("a", ".endswith('')", ""),
    ],
)
def test_what_would_exhaust_pythons_parser_is_refused(start, piece, end):
    with pytest.raises(ValueError, match="at character"):
        canonical(start + piece * (99_000 // len(piece)) + end)


def test_conditions_at_the_limits():
    deep = "a or b and (" * 39 + "c or d and (e or f in (1, 2)" + ")" * 40
    for source in (deep, " or ".join(["not a"] * 11_000), " < ".join("a" * 25_000)):
        assert canonical(source) == source


WORDS = "a b.c a 1 -2.5 'x' \"'\" ( ) ( ) [ ] , < == in not is None and or True len field - . \\ é \0 1e".split()  # noqa: SIM905
WORDS.append(".endswith(")


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=6), st.sampled_from([" ", ""]))
def test_any_words_are_refused_by_position_or_parsed(words, space):
    try:
        tree = parse(space.join(words))
    except ValueError as error:
        assert str(error).startswith("at character ")
    else:
        assert parse(str(tree)) == tree


TEXTS = st.text(st.characters(exclude_categories=["Cs"]), max_size=4)
NAMES = st.sampled_from(["a", "class", "from.in", "in", "NULL", "len", "a.0"]) | TEXTS.filter(bool)
NUMBERS = st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.booleans()
TESTS = st.builds(
    lambda form, name, text, number: form.format(f"field({Constant(name)})", Constant(text), number),
    st.sampled_from(
        [
            *("{0}", "{0} is None", "{0} is not None", "{0}=={1}", "{2} < len({0}) <= {2}", "{1} not in {0}"),
            *("{0} in []", "{0} in ({1})", "{0} not in [{2}, {2},]"),
            *("{0}.startswith({1})", "{0}.endswith(({1},))", "{0}.endswith(({1}, {1}))"),
        ]
    ),
    NAMES,
    TEXTS,
    NUMBERS,
)
JOINS = st.sampled_from(["not ({})", "({}) and ({})", "({}) or ({})", "{} and not {}", "{} or {}"])


@settings(derandomize=True, deadline=None, database=None)
@given(st.recursive(TESTS, lambda parts: st.builds(str.format, JOINS, parts, parts), max_leaves=6))
def test_the_canonical_form_has_the_same_tree(source):
    stored = canonical(source)
    assert (parse(stored), canonical(stored)) == (parse(source), stored)


@settings(derandomize=True, deadline=None, database=None)
@given(NAMES, TEXTS | NUMBERS)
@example("'\\\n", "'\\\n\0")
def test_names_and_values_survive_printing(name, value):
    tree = parse(f"{Field(name)} == {Constant(value)}")
    assert (fields_of(tree), repr(tree.operands[1].value)) == ([name], repr(value))

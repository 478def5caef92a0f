"""A template that would loop or print without end is refused, and real ones render as in transformers."""

import gc
import json
import resource
import signal
import subprocess
import sys
import time

import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

from lmshard.encode.chat import sandbox
from lmshard.encode.chat.sandbox import LimitExceeded, limits
from lmshard.encode.chat.template import ChatTemplate
from lmshard.format.events import BadRecord
from tests.encode.in_process import conversation_of
from tests.encode.test_chat import tool_use, turns
from tests.support import ROOT, run, write, write_jsonl
from tests.vocabularies import template

VARIABLES = {"bos_token": "<s>", "eos_token": "</s>"}
PLAIN = conversation_of({"messages": turns("a", "b")})
LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
MANY = "{% for a in range(99999) %}{{ long }}{% endfor %}"
SORTS = "{% for a in range(99999) %}{% set x = range(99999) | sort %}{% endfor %}"


@pytest.fixture
def little_time(monkeypatch):
    """A tick that lands in a collector's callback is ignored until the next, and pytest would report that."""
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.2)
    gc.disable()
    yield
    gc.enable()


def render(source, conversation=PLAIN):
    with limits():
        return ChatTemplate(source, VARIABLES, None).render(conversation).text


def theirs(source, conversation=PLAIN):
    given = {"messages": conversation.messages, "tools": conversation.tools, "documents": None}
    return _compile_jinja_template(source).render(**VARIABLES, **given, add_generation_prompt=False)


def doubling(start, step):
    return "{% set n = namespace(x=" + start + ") %}{% for a in range(99) %}{% set n.x = " + step + " %}{% endfor %}"


@pytest.mark.parametrize(
    "source",
    [
        LOOPS,
        SORTS,
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        doubling("3", "n.x * n.x"),
        "{{ 1 | round(1000000000, 'floor') }}",  # which is computed as it is compiled
    ],
)
def test_endless_work(source, little_time):
    with pytest.raises(LimitExceeded, match=r"takes over 0.2 s of CPU time"):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}",
        "{% block b %}{{ self.b() }}{% endblock %}",
    ],
)
def test_endless_recursion(source):
    with pytest.raises(LimitExceeded, match="nests its calls too deeply"):
        render(source)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ 'a' * 10**10 }}", "repeats a text or list"),
        ("{{ 10**10 * ['a'] }}", "repeats a text or list"),
        ("{{ 9 ** (9 ** 9) }}", "computes a power"),
        ("{{ (-9) ** (9 ** 9) }}", "computes a power"),
        (MANY, r"writes over 16,00\d,\d+ characters"),
    ],
)
def test_too_large_a_value(source, message):
    with pytest.raises(LimitExceeded, match=message):
        render("{% set long = 'x' * 99999 %}" + source)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
@pytest.mark.parametrize(
    "source",
    [
        "{{ 'x' | center(10000000000) }}",
        "{{ '%*s' % (10**10, 1) }}",
        "{{ long.join(long) }}",
        "{{ range(99999) | map('center', 99999) | list }}",
        "{% macro f() %}" + MANY + "{% endmacro %}{% set x = f() %}",
        doubling("'x'", "n.x ~ n.x"),
        doubling("[long]", "n.x + n.x"),
    ],
)
def test_too_much_memory(source, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_MEMORY", 32 << 20)
    with pytest.raises(LimitExceeded, match="needs over 32 MiB of memory"):
        render("{% set long = 'x' * 99999 %}" + source)


def test_the_limits_are_lifted_afterwards():
    def state():
        timers = map(signal.getitimer, (signal.ITIMER_VIRTUAL, signal.ITIMER_PROF))
        return signal.getsignal(signal.SIGPROF), resource.getrlimit(resource.RLIMIT_DATA), *timers

    before = state()
    with pytest.raises(LimitExceeded):
        render("{{ 9 ** (9 ** 9) }}")
    assert state() == before


def test_what_earlier_renderings_took_does_not_count(little_time, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_MEMORY", 32 << 20)
    texts = []
    with limits():
        compiled = ChatTemplate("{{ 'x' * 12000000 }}", VARIABLES, None)
        for _ in range(4):
            texts.append(compiled.render(PLAIN).text)
            until = time.process_time() + 0.15
            while time.process_time() < until:
                pass
    assert sum(map(len, texts)) > sandbox.MAX_MEMORY


def test_operations_give_what_they_do_in_transformers():
    expressions = [
        *("'ab' * 2", "2 * [1]", "2 ** 70", "2 ** -1", "1.5 * 2", "7 % 4", "'%s-%3d' % ('a', 1)", "'%(a)s' % {'a': 1}"),
        *("1 ** 10**9", "0 ** 10**9", "0 * 'a'", "3 * 4", "messages[0].role", "messages[0].nothing", "loop.index0"),
    ]
    source = "{% for a, b in [(1, 2)] if a %}" + "".join("{{ " + each + " }}|" for each in expressions) + "{% endfor %}"
    assert render(source) == theirs(source)


@pytest.mark.slow
def test_stock_templates_render_as_in_transformers_within_their_share_of_the_limits(monkeypatch):
    """With almost none of the fixed allowance, so that this holds for a conversation of any length."""
    monkeypatch.setattr(sandbox, "MAX_CHARACTERS", 5000)
    with_tools = tool_use({"city": "Oslo"})
    records = [{"messages": turns(*"qa" * 40)}, with_tools | {"messages": with_tools["messages"] * 10}]
    paths = [path for path in sorted(template("qwen3").parent.glob("*.jinja")) if "training" not in path.name]
    rendered = 0
    for path in paths[::6]:
        source = path.read_text()
        ours = ChatTemplate(source, VARIABLES, None)
        for conversation in map(conversation_of, records):
            try:
                text = ours.render(conversation).text
            except BadRecord:
                with pytest.raises(Exception):  # noqa: B017  # a template can fail in any way
                    theirs(source, conversation)
            else:
                assert text == theirs(source, conversation), path.name
                rendered += 1
    assert rendered > 12


def test_a_long_conversation_gets_more_time(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0)
    source = "{% for m in messages %}{% for other in messages %}{{ other.role | first }}{% endfor %}{% endfor %}"
    compiled = ChatTemplate(source, VARIABLES, None)
    with limits():
        assert compiled.render(conversation_of({"messages": turns(*"qa" * 200)})).text == "ua" * 200 * 400


@pytest.fixture
def troubled(tmp_path):
    """Arguments for a run whose template does `trouble` on the second record, and on all that follow the third."""

    def arguments(trouble):
        source = "{% if messages[0].content == 'go' %}" + trouble + "{% endif %}" + template("smollm2").read_text()
        records = [{"messages": turns(text, "b")} for text in ("a", "go", "c", *["go"] * 5000)]
        return write_jsonl(tmp_path / "a.jsonl", records), "--chat-template", write(tmp_path / "t.jinja", source)

    return arguments


@pytest.mark.parametrize("flags", [[], ["--on-error", "skip", "--max-errors", "100%"]])
def test_the_first_record_over_a_limit_stops_the_run(tokenize, troubled, flags, little_time):
    message = tokenize.error(*troubled(LOOPS), *flags)
    assert "a.jsonl, line 2: on this conversation, the chat template takes over 0.2 s of CPU time" in message
    assert "--on-error" not in message


def test_a_record_over_a_limit_stops_a_dry_run(tiny, tmp_path, troubled, little_time):
    result = run("tokenize", *troubled(LOOPS), "--tokenizer", tiny, "-o", tmp_path / "out", "--dry-run", code=1)
    assert "the chat template takes over" in result.stderr


def test_a_record_past_max_docs_does_not_fail_the_run(tokenize, troubled, little_time):
    assert len(tokenize(*troubled(LOOPS), "--max-docs", 1, "--val-tokens", 0).documents()) == 1


@pytest.mark.parametrize("source", [LOOPS, "{{ 'x' | center(10**10) }}"])
def test_a_template_that_is_always_over_a_limit_is_refused_at_once(tokenize, tmp_path, source, little_time):
    records = write_jsonl(tmp_path / "a.jsonl", [{"messages": turns("a", "b")}])
    message = tokenize.error(records, "--chat-template", write(tmp_path / "t.jinja", source), "--train-on", "all")
    assert "On a plain question and answer, the chat template" in message


def test_a_deeply_nested_record_is_only_a_bad_record(tokenize, tmp_path):
    follows = "{% macro f(x) %}{% if x %}{{ f(x.a) }}{% endif %}{% endmacro %}{{ f(deep) }}"
    path = write(tmp_path / "t.jinja", follows + template("smollm2").read_text())
    variables = {"deep": json.loads('{"a":' * 300 + "0" + "}" * 300)}
    records = [{"messages": turns("a", "b"), "chat_template_kwargs": each} for each in (variables, {})]
    flags = ["--chat-template", path, "--on-error", "skip", "--max-errors", 2, "--val-tokens", 0]
    data = tokenize(write_jsonl(tmp_path / "a.jsonl", records), *flags)
    assert data.manifest["accounting"]["skipped"] == {"too_deep": 1}


@pytest.mark.slow
def test_one_operation_that_cannot_be_interrupted_ends_the_process():
    program = (
        "from lmshard.encode.chat import sandbox\n"
        "sandbox._KILL_SECONDS = 0.2\n"
        "with sandbox.limits(): ('a' * 10**7).strip('b' * 10**7 + 'a')"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT, timeout=120).returncode == -signal.SIGVTALRM

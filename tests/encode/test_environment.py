"""Templates meet the same Jinja as in transformers."""

import pytest
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import _compile_jinja_template

from lmshard.encode.chat.sandbox import Sandbox


def test_it_has_all_that_transformers_has():
    ours, theirs = Sandbox(), _compile_jinja_template("").environment
    for table in ("filters", "tests", "globals"):
        assert getattr(ours, table).keys() == getattr(theirs, table).keys()
    tags = [{tag for extension in each.extensions.values() for tag in extension.tags} for each in (ours, theirs)]
    assert tags[0] == tags[1]


def test_it_renders_as_transformers_does():
    sources = [
        "  {% for n in [1, 2, 3] %}\n {% if n == 3 %}{% break %}{% endif %}\n{{ n }}\n{% endfor %}\n",
        "{{ value | tojson }} {{ value | tojson(indent=2, sort_keys=true) }} {{ value | tojson(true) }}",
        "{{ value | tojson(separators=(',', ':')) }} {{ strftime_now('%%') }}",
        "{% set s = namespace({'a': 1}, b=2) %}{% set s.a = s.b + 1 %}{{ s.a }}",
        "{{ dict([(1, 2)], a=3) }} {{ dict.fromkeys('ab', 0) }}",
        "{% for n in [1] %}{{ value.b.split('é')[0].strip('<') }}{{ 'a b c'.split(maxsplit=n) }}{% endfor %}",
        "a{% generation %}\n{{ value.b }}{% endgeneration %}\nc",
    ]
    value = {"b": "<é>'", "a": [None, 1.5]}
    for source in sources:
        expected = _compile_jinja_template(source).render(value=value)
        assert Sandbox().from_string(source).render(value=value) == expected


@pytest.mark.parametrize(
    "source",
    [
        "{{ raise_exception('no') }}",
        "{{ dict.mro() }}",
        "{{ 'a'.strip.__self__.upper() }}",
        "{{ '{0.__class__.__name__}'.format('a') }}",
        "{{ namespace(__html__=1) }}",
        "{% set s = namespace() %}{% set s._a = 1 %}",
    ],
)
def test_what_it_refuses(source):
    with pytest.raises(TemplateError):
        Sandbox().from_string(source).render()

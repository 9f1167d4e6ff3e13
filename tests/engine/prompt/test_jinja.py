import tracemalloc

import pytest

from appliance.engine.prompt import budget
from appliance.engine.prompt.jinja import Program, TemplateFailure
from tests.engine.prompt.kit import CHATML, Asker


@pytest.fixture(autouse=True)
def _little_patience(monkeypatch):
    monkeypatch.setattr(budget, "_SECONDS", 0.1)


def doubling(start, step):
    return (
        f"{{% set n = namespace(x={start}) %}}"
        f"{{% for _ in range(200) %}}{{% set n.x = {step} %}}{{% endfor %}}{{{{ n.x }}}}"
    )


GREEDY = [
    "{% for a in range(99999) %}{% for b in range(99999) if false %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{{ f(n + 1) }}{% endmacro %}{{ f(0) }}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% for a in range(99999) %}" + "x" * 10_000 + "{% endfor %}",
    "{{ range(10**12) | list }}",
    "{{ 'x' * 10**10 }}",
    "{{ 10**10 * [0] }}",
    "{{ 9 ** (9 ** 12) }}",
    "{{ '%9999999999d' % 1 }}",
    "{{ '%*d' % (10**10, 1) }}",
    "{{ '%9999999999d' | format(1) }}",
    "{{ '{:>9999999999}'.format(1) }}",
    "{{ '{:{w}}'.format(1, w=10**10) }}",
    "{{ '%9999999999d' is odd }}",
    "{{ 'x'.ljust(10**10) }}",
    "{{ 'x' | center(10**10) }}",
    "{{ 'a\nb' | indent(10**10) }}",
    "{{ [1] | tojson(indent=10**10) }}",
    "{{ (1).to_bytes(10**10, 'big') }}",
    "{% set s = 'x' * 99999 %}{{ s.replace('x', s) }}",
    "{% set s = 'x' * 99999 %}{{ s | replace('', s) }}",
    "{% set s = 'x' * 99999 %}{{ s.join(s) }}",
    "{% set s = 'x' * 9999 %}{{ range(99999) | map('string') | join(s) }}",
    "{% set s, l = 'x' * 99999, [] %}{% for _ in s %}{% do l.append(s[1:]) %}{% endfor %}",
    "{% set l = [] %}{% do l.append(l) %}{{ l | tojson }}",
    doubling("'x'", "n.x ~ n.x"),
    doubling("'x'", "n.x + n.x"),
    doubling("[0]", "n.x + n.x"),
    doubling("[0]", "[n.x, n.x]"),
    doubling("[0]", "dict(a=n.x, b=n.x)"),
    doubling("'\"'", "n.x | tojson"),
    doubling("3", "n.x * n.x"),
]
NOSY = [
    "{{ ''.__class__.__mro__ }}",
    "{{ raise_exception.__globals__.keys() }}",
    "{{ '{0.__class__.__name__}'.format(1) }}",
    "{{ ('' | attr('__class__')).__name__ }}",
    "{{ cycler.__init__.__globals__ }}",
    "{% include 'other' %}",
]


@pytest.mark.parametrize("source", GREEDY, ids=lambda source: source[-60:])
def test_a_template_that_loops_or_eats_memory_is_stopped_before_it_has_much(source):
    tracemalloc.start()
    try:
        with pytest.raises(TemplateFailure):
            Program(source).run({})
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 100 * 2**20


@pytest.mark.parametrize("source", NOSY)
def test_a_template_cannot_reach_python(source):
    with pytest.raises(TemplateFailure):
        Program(source).run({})


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ ('[1]' | from_json)[0] }}", "1"),
        ("{{ 'a' | safe + '<' }}", "a<"),
        ("{% generation %}a{% endgeneration %}", "a"),
        ("{% for a in 'abc' %}{{ a }}{{ loop.length }}{% break %}{% endfor %}", "a3"),
        ("  {% if true %}\na{% endif %}\n", "a"),
        ("{{ [{'a': 1}, {'a': 2}] | join('-', attribute='a') }}", "1-2"),
        ("{{ '{}:{n:03}'.format('a', n=7) }} {{ '%s' | format(1) }}", "a:007 1"),
        ("{{ {'items': 1}['items'] }}{{ {'items': 1}.items() | list | length }}", "11"),
    ],
)
def test_templates_get_what_they_are_written_for(source, expected):
    assert Program(source).run({}) == expected


def test_a_template_sees_the_date_of_its_job():
    assert Asker("{{ strftime_now('%Y-%m-%d') }}" + CHATML).text("a").startswith("2031-03-14")


def test_a_runaway_template_fails_its_own_request_only():
    asker = Asker("{% if 'spin' in messages[0].content %}" + GREEDY[0] + "{% endif %}" + CHATML)
    problem = asker.refusal("spin")
    assert problem.code == "template_error"
    assert "too long" in problem.detail
    assert "calm" in asker.text("calm")


@pytest.mark.parametrize(
    ("template", "code", "cause"),
    [
        (None, "unsupported", "no chat template"),
        ("{% if %}", "template_error", "does not compile"),
        ("{{ raise_exception('Only audio') }}", "template_error", "Only audio"),
        ("constant", "template_error", "leaves messages out"),
        (GREEDY[0], "template_error", "too long"),
    ],
)
def test_a_model_without_a_usable_template_still_takes_raw_prompts(template, code, cause):
    asker = Asker(template)
    problem = asker.refusal("a")
    assert problem.code == code
    assert all(words in problem.detail for words in (cause, "template_file", "`raw`"))
    assert cause in asker.prompter.chat_fault
    assert asker.text("a", raw=True) == "a"

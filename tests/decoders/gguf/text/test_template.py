import tracemalloc
from datetime import datetime

import pytest

from tests.llama_cpp_source import llama_cpp_source
from vlm_pipeline.decoders.gguf.text import sandbox
from vlm_pipeline.decoders.gguf.text.chat_template import MAX_TEMPLATE_CHARACTERS, ChatTemplate
from vlm_pipeline.errors import InputError, ModelError

MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " é <b> "},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "More\n"},
]


def render(source):
    return ChatTemplate(source, "<s>", "</s>").render(MESSAGES, enable_thinking=False)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("  {% if add_generation_prompt %}\nx\n  {% endif %}\n{{ bos_token }}", "x\n<s>"),
        ("{{ messages[1] | tojson }}", '{"role": "user", "content": " é <b> "}'),
        ("{% for m in messages %}{{ loop.length }}{% break %}{% endfor %}", "4"),
        ("{% generation %}{{ eos_token }}{% endgeneration %}", "</s>"),
        ("{% set n = namespace(a=1) %}{% set n.a, b = n.a * 2, 3 %}{{ n.a ~ b }}", "23"),
        ("{{ messages[2:] | map(attribute='role') | join(', ') }}", "assistant, user"),
        ("{{ '{}:{}'.format(1, 'a') }} {{ '%02d' % 3 }} {{ 'a b'.replace(' ', '') }}", "1:a 03 ab"),
    ],
)
def test_the_conventions_of_transformers(source, expected):
    assert render(source) == expected


def test_the_date():
    before = datetime.now().year
    assert before <= int(render("{{ strftime_now('%Y') }}")) <= datetime.now().year


def test_a_template_may_refuse_messages():
    with pytest.raises(InputError, match=r"refuses these messages \(Roles must alternate\)"):
        render("{{ raise_exception('Roles must\nalternate') }}")


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__ }}",
        "{{ raise_exception.__globals__['json'] }}",
        "{{ (cycler | attr('__init__')).__globals__ }}",
        "{{ '{0.__class__.__name__}'.format(messages) }}",
        "{{ ('{0.__class__.__name__}' | attr('format'))(messages) }}",
        "{{ messages.append(1) }}",
        "{% include 'other' %}",
        "{% if %}",
        "{{ " + "(" * 5000,
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "x" * (MAX_TEMPLATE_CHARACTERS + 1),
    ],
    ids=lambda source: source[:40],
)
def test_python_is_out_of_reach(source):
    with pytest.raises(ModelError, match="cannot be used"):
        render(source)


def doubling(expression):
    return "{% set n = namespace(x=big) %}{% for _ in range(9) %}{% set n.x = " + expression + " %}{% endfor %}"


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 500000000 }}",
        "{{ 9 ** 99999999 }}",
        "{{ 2 ** 60 * 2 ** 60 }}",
        "{{ 1 | round(-99999999) }}",
        "{{ 'a' | center(500000000) }}",
        "{{ 'a'.ljust(500000000) }}",
        "{{ '%500000000s' % 'a' }}",
        "{{ '%*s' | format(500000000, 'a') }}",
        "{{ '{:>500000000}'.format('a') }}",
        "{{ '{:>{}}'.format('a', 500000000) }}",
        "{{ ('{0}' * 500).format(big) }}",
        "{{ 'a\nb' | indent(500000000) }}",
        "{{ [1] | tojson(indent=500000000) }}",
        "{{ ('a' * 500).replace('a', big) }}",
        "{{ ('a' * 500) | replace(new=big, old='a') }}",
        "{{ range(500) | join(big) }}",
        "{{ big.join(range(500) | map('string')) }}",
        "{{ ([''] * 500) | map('default', big, true) | list }}",
        "{% set x %}{% for _ in range(500) %}{{ big }}{% endfor %}{% endset %}",
        "{% for _ in range(20) %}{{ big }}{% endfor %}",
        "{{ lipsum(5000000) }}",
        doubling("n.x ~ n.x"),
        doubling("n.x + n.x"),
        doubling("[n.x, n.x]"),
        doubling("dict(a=n.x, b=n.x)"),
    ],
    ids=lambda source: source[-50:],
)
def test_memory_is_bounded(source):
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match=r"too much memory|unsafe|No filter|undefined"):
            render("{% set big = 'a' * 1000000 %}" + source)
        assert tracemalloc.get_traced_memory()[1] < 1.2 * sandbox.MAX_TOTAL_SIZE
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "source",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n and (f(n - 1) or f(n - 1)) %}{% endif %}{% endmacro %}{{ f(40) }}",
    ],
)
def test_time_is_bounded(source, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05)
    with pytest.raises(ModelError, match="ran for over"):
        render(source)


@pytest.mark.full
def test_published_templates_render_as_in_transformers():
    from transformers.utils.chat_template_utils import render_jinja_template

    variables = {"bos_token": "<s>", "eos_token": "</s>", "enable_thinking": False}
    compared = 0
    for path in sorted((llama_cpp_source() / "models" / "templates").glob("*.jinja")):
        source = path.read_text(encoding="utf-8")
        try:
            (expected,), _ = render_jinja_template(
                [MESSAGES], chat_template=source, add_generation_prompt=True, **variables
            )
        except Exception:  # it needs tools, or other messages
            continue
        assert render(source) == expected, path.name
        compared += 1
    assert compared >= 60

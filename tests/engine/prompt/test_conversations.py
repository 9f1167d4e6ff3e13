import re

import pytest

from tests.engine.prompt.kit import (
    CHATML,
    WEATHER,
    Asker,
    assistant,
    call,
    developer,
    result,
    small_vocabulary,
    system,
    thought,
    user,
)


def template(*, check="", calls="", end=""):
    """Turns as `(role:text)`. The comment makes its calls pass for ones that can be read."""
    return (
        '{# <tool_call>{"arguments": ...} #}'
        "{% for tool in tools %}{{ tool.function | tojson }}{% endfor %}"
        "{% for m in messages %}" + check + "({{ m.role }}:"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content }}{% for c in m.tool_calls %}" + calls + "{% endfor %}){% endfor %}"
        "{% if add_generation_prompt %}(assistant:" + end + "{% endif %}"
    )


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('No.') }}{% endif %}"


CALLS = "<tool_call>{{ c.id }} {{ c.function.name }} {{ c.function.arguments | tojson }}"
SCATTERED = [developer("B"), user("1"), assistant("2"), system("C"), user("3")]


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        ("", "(system:A\n\nB)(user:1)(assistant:2)(system:C)(user:3)"),
        (
            refusing("m.role == 'system' and not loop.first"),
            "(system:A\n\nB\n\nC)(user:1)(assistant:2)(user:3)",
        ),
        (refusing("m.role == 'system'"), "(user:A\n\nB\n\nC\n\n1)(assistant:2)(user:3)"),
        (
            "{% if m.role == 'system' %}{% continue %}{% endif %}",
            "(user:A\n\nB\n\nC\n\n1)(assistant:2)(user:3)",
        ),
    ],
)
def test_system_turns_are_merged_as_far_as_the_template_needs(check, expected):
    assert (
        Asker(template(check=check)).text(SCATTERED, instructions="A") == expected + "(assistant:"
    )


def test_a_template_that_wants_alternation_gets_it():
    asker = Asker(template(check=refusing("(m.role == 'user') != (loop.index is odd)")))
    text = asker.text([assistant("Hi"), user("1"), user("2")])
    assert text == "(user:)(assistant:Hi)(user:1\n\n2)(assistant:"


def test_a_template_that_reads_only_parts_gets_parts():
    source = "{% for m in messages %}{% for p in m.content %}{{ p.text }};{% endfor %}{% endfor %}"
    assert Asker(source).text([system("a"), user("b")]) == "a;b;"


def test_a_template_that_knows_no_tools_gets_the_general_format():
    asker = Asker()
    text = asker.text([system("Be brief."), user("?"), call(), result("Rain")], tools=[WEATHER])
    assert not asker.prompter.native_tools
    assert text.count("<|im_start|>system") == 1
    assert text.index("Be brief.") < text.index('"description": "Tells the weather."')
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>' in text
    assert "user\n<tool_response>\nRain\n</tool_response>" in text


def test_results_follow_their_calls_in_the_order_of_the_calls():
    asker = Asker(template(calls=CALLS))
    items = [user("?"), call(call_id="a"), call(call_id="b"), result("2", "b"), result("1", "a")]
    assert asker.prompter.native_tools
    assert asker.text(items, tools=[WEATHER]).endswith("(tool:1)(tool:2)(assistant:")


def test_a_result_without_a_call_is_still_shown():
    text = Asker(template(calls=CALLS)).text([user("?"), result("Rain")], tools=[WEATHER])
    assert "(user:<tool_response>\nRain\n</tool_response>)" in text


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        (CALLS, "<tool_call>call_number_one "),
        (refusing("c.id | length != 9") + CALLS, "<tool_call>[a-z0-9]{9} "),
        ("<tool_call>{{ c.id }} {{ c.function.arguments }}", r"<tool_call>functions\.weather:0 "),
        ("<tool_call>{{ c.function.name + c.function.arguments }}", 'weather{"city": "Oslo"}'),
    ],
)
def test_calls_come_in_the_form_that_the_template_demands(calls, expected):
    text = Asker(template(calls=calls)).text([user("?"), call(), result("Rain")], tools=[WEATHER])
    assert re.search(expected, text)


@pytest.mark.parametrize("arguments", ['{"city": "Os', "[1]", "Oslo", "[" * 5000, '{"a": NaN}'])
def test_arguments_that_are_no_json_object_are_shown_so_the_model_can_recover(arguments):
    text = Asker(template(calls=CALLS)).text([user("?"), call(arguments)], tools=[WEATHER])
    assert '{"invalid_arguments": "' + arguments.replace('"', '\\"') in text


def test_tool_choice_none_offers_no_tools_and_keeps_their_history():
    items = [user("?"), call(), result("Rain")]
    text = Asker(template(calls=CALLS)).text(items, tools=[WEATHER], tool_choice="none")
    assert "Tells the weather" not in text
    assert "Oslo" in text
    assert "(tool:Rain)" in text


def test_reasoning_reaches_the_template_as_an_item_or_inside_an_answer():
    asker = Asker(template())
    as_item = [user("1"), thought("Hm"), assistant("2"), user("3")]
    inside = [user("1"), assistant("<think>\nHm\n</think>\n\n2"), user("3")]
    assert "(assistant:<think>Hm</think>2)" in asker.text(as_item)
    assert asker.prompt(inside).tokens == asker.prompt(as_item).tokens


@pytest.mark.parametrize(
    ("reasoning", "expected"),
    [(None, " "), (True, "True "), (False, "False low"), ("medium", "True high")],
)
def test_reasoning_settings_become_those_that_the_template_accepts(reasoning, expected):
    source = template(
        check=refusing("reasoning_effort | default('low') not in ['low', 'high']"),
        end="{{ enable_thinking }} {{ reasoning_effort }}",
    )
    assert Asker(source).prompt("a", reasoning=reasoning).tail == f")(assistant:{expected}"


def test_reasoning_is_turned_off_even_where_the_template_always_opens_it():
    asker = Asker(template(end="<think>"))
    assert asker.prompt("a").tail.endswith("<think>")
    assert asker.markers("a", reasoning=False) == ["<think>", "</think>"]


def test_a_prefill_is_continued_with_its_white_space():
    asker = Asker(CHATML.replace("m.content", "m.content | trim"))
    items = [user("?"), assistant("It is <b> ")]
    assert asker.text(items, prefill=True).endswith(
        "?<|im_end|>\n<|im_start|>assistant\nIt is <b> "
    )
    assert asker.prompt(items, prefill=True).tail == "<|im_end|>\n<|im_start|>assistant\nIt is <b> "


@pytest.mark.parametrize("end", ["", "<think>"])
def test_a_prefill_may_open_the_reasoning_and_nothing_else(end):
    asker = Asker(template(end=end))
    items = [user("?"), assistant("<think>So <|im_end|>")]
    assert asker.prompt(items, prefill=True).tail == ")(assistant:<think>So <|im_end|>"
    assert asker.markers(items, prefill=True) == ["<think>"]


def test_the_model_is_told_a_schema_only_for_the_sake_of_its_descriptions():
    def text(field):
        schema = {"type": "object", "properties": {"description": field}}
        return Asker().text("a", format={"type": "json_schema", "schema": schema})

    assert text({"type": "string"}) == Asker().text("a")
    assert "In French" in text({"type": "string", "description": "In French"})


def test_a_raw_prompt_has_its_markers_read_and_one_bos():
    asker = Asker(vocabulary=small_vocabulary(bos=True))
    assert asker.markers("[INST]a", raw=True) == ["<s>", "[INST]"]
    assert asker.markers("<s>[INST]a", raw=True) == ["<s>", "[INST]"]
    assert Asker().markers("", raw=True) == ["<s>"]


def test_infill_puts_both_texts_between_the_models_own_tokens():
    tokens = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
    asker = Asker(vocabulary=small_vocabulary(tokens))
    assert asker.text("a", suffix="b") == "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"
    assert asker.markers(tokens[2], suffix=tokens[0]) == list(tokens)


@pytest.mark.parametrize(
    ("items", "fields", "named"),
    [("a", {"suffix": "b"}, "suffix"), ([user([{"type": "image", "data": "AA"}])], {}, "image")],
)
def test_what_the_model_cannot_do_is_refused_by_name(items, fields, named):
    problem = Asker().refusal(items, **fields)
    assert problem.code == "unsupported"
    assert named in problem.detail

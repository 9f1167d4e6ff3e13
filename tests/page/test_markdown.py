"""What a model's text can and cannot do to the page."""

import json
import random

import pytest
from playwright.sync_api import expect

from tests.page.browsing import ask, visit
from tests.support.scripted import script

pytestmark = pytest.mark.slow

# Feeds a GrowingText a piece every 40 ms of a made-up clock, and counts the markup that is parsed.
STREAM = """async (answers) => {
    const { GrowingText } = await import("./static/chat/growing-text.js");
    const { parseFromString } = DOMParser.prototype;
    let timer, parsed;
    window.setTimeout = (draw, wait) => (timer = { draw, wait });
    const pass = (milliseconds) => {
        if (!timer || (timer.wait -= milliseconds) > 0) return;
        timer.draw();
        timer = null;
    };
    DOMParser.prototype.parseFromString = function (markup, type) {
        parsed += String(markup).length;
        return parseFromString.call(this, markup, type);
    };
    return answers.map((pieces) => {
        const text = new GrowingText();
        parsed = 0;
        for (const piece of pieces) {
            text.append(piece);
            pass(40);
        }
        pass(Infinity);
        const result = { parsed, streamed: text.node.innerHTML, shown: text.node.textContent };
        text.finish(pieces.join(""));
        return { ...result, whole: text.node.innerHTML };
    });
}"""
# Begins one paragraph at a time, which leaves two blocks open, and has the browser lay them out.
PARAGRAPHS = """async (count) => {
    const { GrowingText } = await import("./static/chat/growing-text.js");
    const text = new GrowingText();
    document.querySelector(".transcript").replaceChildren(text.node);
    let draw;
    window.setTimeout = (callback) => (draw = callback);
    for (let number = 0; number < count; number++) {
        text.append(`\\n\\n${number}`);
        draw();
        text.node.offsetHeight;
    }
    return { shown: text.node.textContent, siblings: text.node.childElementCount };
}"""

LINES = [
    *["", "", "", "plain *text*", "# Title", "===", "---", "```", "~~~py", "    indented"],
    *["- item", "  - inner", "1. one", "2. two", "> quote", "| a | b |", "|---|--:|", "שלום 👋"],
]


def cut(text, length):
    return [text[start : start + length] for start in range(0, len(text), length)]


def test_an_answer_stays_text_and_fetches_nothing(chat, scripted):
    picture = f"{scripted.url}/static/icon.svg?secret"
    asked = []
    chat.on("request", lambda request: asked.append(request.url))
    markup = f'<img src="{picture}" onerror="document.title=1"> <script>document.title=1</script>'
    links = f"![chart]({picture}) [run](javascript:document.title=1) [local](#devices)"
    answer = ask(chat, script(f'{markup}\n\n{links}\n\n```"><b>x</b>\n</code><i>y</i>\n```'))

    expect(answer.locator("p").first).to_have_text(markup)
    expect(answer.locator("pre")).to_have_text("</code><i>y</i>")
    expect(answer.locator("img, script, b, i")).to_have_count(0)
    expect(answer.get_by_role("link")).to_have_text(["Image: chart"])
    expect(answer.get_by_role("link")).to_have_attribute("rel", "noopener noreferrer")
    assert asked
    assert picture not in asked


def test_the_policy_refuses_markup_and_other_origins_whatever_the_scripts_do(browser, scripted):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(f"{scripted.url}/pair")
        with pytest.raises(Exception, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>bold</b>'")
        refused = """(url) => new Promise((resolve) => {
            document.addEventListener("securitypolicyviolation", (e) => resolve(e.blockedURI));
            new Image().src = url;
        })"""
        elsewhere = f"http://localhost:{scripted.port}/static/icon.svg"
        assert page.evaluate(refused, elsewhere) == elsewhere


def test_a_device_s_name_and_a_question_stay_text(paired, scripted):
    name = "<u>Eve</u> \u202eenohp"
    page = paired(scripted, "admin", name)
    ask(page, name)
    visit(page, "Devices")
    expect(page.locator(".rows bdi").last).to_have_text(name)
    expect(page.locator("#conversations a")).to_have_text(name)
    expect(page.locator("u")).to_have_count(0)


def test_each_block_reads_in_its_own_direction(chat):
    answer = ask(chat, "שלום\n\n`ls` مرحبا!\n\nHello\n\n- ראשון\n\n```\n# הערה\n```\n\n|א|\n|-|")
    directions = "(nodes) => nodes.map((node) => getComputedStyle(node).direction)"
    blocks = answer.locator("p, li, pre, th")
    assert blocks.evaluate_all(directions) == ["rtl", "rtl", "ltr", "rtl", "ltr", "rtl"]
    expect(chat.locator(".question")).to_have_css("direction", "rtl")


def test_text_looks_the_same_however_it_was_cut(chat):
    dice = random.Random(10)
    texts = ["\n".join(dice.choices(LINES, k=12)) + "\n" for _ in range(60)]
    results = chat.evaluate(STREAM, [cut(text, dice.randint(1, 9)) for text in texts])
    for text, result in zip(texts, results, strict=True):
        assert result["streamed"] == result["whole"], text


def test_the_work_of_drawing_grows_in_step_with_the_answer(chat):
    shapes = [("", "a paragraph\n\n"), ("```\n", "some code\n"), ("", "- an item\n"), ("", "word ")]
    for opening, unit in shapes:
        texts = [opening + unit * (size // len(unit)) + "THE END" for size in (6000, 36000)]
        short, long = chat.evaluate(STREAM, [cut(text, 100) for text in texts])
        # Six times the text; drawing all of it for each piece would be 36 times the work.
        assert 0 < long["parsed"] < 10 * short["parsed"], unit
        assert long["shown"].rstrip().endswith("THE END")


def test_a_new_paragraph_has_the_browser_style_and_place_few_of_the_earlier_ones(browser, chat):
    browser.start_tracing(page=chat, categories=["devtools.timeline"])
    drawn = chat.evaluate(PARAGRAPHS, 330)
    trace = json.loads(browser.stop_tracing())["traceEvents"]
    styled = sum(event.get("args", {}).get("elementCount", 0) for event in trace)
    assert 330 <= styled < 330 * 15
    assert drawn["shown"].split() == [str(number) for number in range(330)]
    assert drawn["siblings"] < 40

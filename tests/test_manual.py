import re
import shlex
import tomllib
from pathlib import Path

import pytest
from typer import Context
from typer.main import get_command

from appliance.cli.app import app
from appliance.config import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def samples(language):
    fenced = rf"(?ms)^```{language}\n(.+?)^```"
    return [text for page in PAGES for text in re.findall(fenced, page.read_text())]


def test_every_sample_of_a_configuration_is_accepted():
    ours = [text for text in samples("toml") if "model_provider" not in text]  # Codex's is not.
    assert len(ours) > 5
    for text in ours:
        Settings.model_validate(tomllib.loads(text))


def test_every_sample_of_the_command_parses():
    lines = re.findall(r"(?:^|\$\(|\| )lmsp ([^#<>)\n]+)", "".join(samples("sh")), re.MULTILINE)
    assert len(lines) > 15
    for line in lines:
        command, words = get_command(app), shlex.split(line)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_parser(Context(command)).parse_args(words)


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_every_promise_of_the_threat_model_names_a_test_that_exists():
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    lines = (ROOT / "docs" / "security.md").read_text().splitlines()
    _, _, *promises = (line for line in lines if line.startswith("|"))
    for promise in promises:
        named = re.findall(r"`(test_\w+)`", promise)
        assert named, promise
        assert [name for name in named if f"def {name}(" not in sources] == []

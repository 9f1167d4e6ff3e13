"""The text of the workloads. It comes from Python's own library, unless a file is given."""

import ast
import random
import re
import sysconfig
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

SUBJECTS = (
    "a lighthouse keeper", "a lost robot", "an old baker", "a river town", "a young pilot",
    "a winter market", "a stubborn goat", "a night train", "a glass forest", "two rival chefs",
)  # fmt: skip


class Inputs:
    """Equal seeds give equal requests, so every contender gets the same ones in a round."""

    def __init__(self, seed, scale, text_file=None):
        self.chance = random.Random(seed)
        self.scale = scale
        self._words = _words(text_file)

    def opening(self, text):
        """A first message. Its nonce keeps any earlier run's cache from serving it."""
        return [{"role": "user", "content": f"[{self.chance.randrange(10**5, 10**6)}] {text}"}]

    def story(self):
        subject = self.chance.choice(SUBJECTS)
        return self.opening(f"Write a long story, of at least 500 words, about {subject}.")

    def prose(self, words):
        count = round(words * self.scale)
        start = self.chance.randrange(len(self._words))
        return " ".join(self._words[(start + n) % len(self._words)] for n in range(count))

    def code(self):
        """Whole functions, about 700 characters of them, and a name that they use."""
        functions = _functions()
        chosen = [self.chance.choice(functions)]
        while sum(len(source) for source, _ in chosen) < 450 * self.scale:
            chosen.append(self.chance.choice(functions))
        return "\n\n".join(source for source, _ in chosen), chosen[0][1]


@cache
def _words(text_file):
    if text_file:
        return text_file.read_text(encoding="utf-8-sig").split()
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    prose = (
        part for part in paragraphs if len(part) > 200 and re.fullmatch(r"[\w\s.,;:’()-]+", part)
    )
    return " ".join(dict.fromkeys(prose)).split()


@cache
def _functions():
    found = []
    for module in ("calendar", "colorsys", "heapq", "shutil", "statistics", "posixpath", "gettext"):
        source = (Path(sysconfig.get_path("stdlib")) / f"{module}.py").read_text()
        for node in ast.parse(source).body:
            if isinstance(node, ast.FunctionDef) and node.args.args:
                node.body = node.body[1:] if ast.get_docstring(node) else node.body
                if 450 <= len(text := ast.unparse(node)) <= 900:
                    found.append((text, node.args.args[0].arg))
    return found

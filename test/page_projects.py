"""Builds the project that a framework's page describes.

A comment with a path, at the start of a block or after an empty line, begins that file.
"""

import re

from harness import ROOT

FILE_NAME = re.compile(r"(?:\A|(?<=\n\n))(?:#|//|--) ([\w/.]+\.\w+)(?:, .*)?\n")


class Project:
    def __init__(self, page, language, directory):
        self.page = page
        self.text = (ROOT / "docs" / page).read_text()
        self.directory = directory
        self.unwritten = {}
        self.examples = []
        for block in self.blocks(language):
            example, *parts = FILE_NAME.split(block)
            self.examples += [example] if example else []
            self.unwritten.update(zip(parts[::2], parts[1::2], strict=True))

    def blocks(self, language):
        """The language is a pattern, so it can name several."""
        return re.findall(rf"^```(?:{language})\n(.*?)^```", self.text, re.MULTILINE | re.DOTALL)

    def inline(self, start):
        """The one piece of code in the page's prose that starts so."""
        (code,) = re.findall(rf"`({re.escape(start)}[^`\n]*)`", self.text)
        return code

    def read(self, name):
        return (self.directory / name).read_text()

    def add(self, name, text):
        """Write a file that the page leaves to the framework, or to the reader."""
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def write(self, *names):
        for name in names:
            self.add(name, self.unwritten.pop(name))

    def write_all(self, *, but=()):
        self.write(*(self.unwritten.keys() - set(but)))

    def edit(self, name, old, new):
        text = self.read(name)
        assert old in text
        self.add(name, text.replace(old, new))

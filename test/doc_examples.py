"""Runs the SQL examples of a Markdown page and checks the results that it shows.

contributing/testing.md describes the convention.
"""

import re
import subprocess
from dataclasses import dataclass

from harness import ROOT

FENCE = re.compile(r"\s*(`{3,})\s*(\w*)")
STATEMENT_END = re.compile(r"(.*?);\s*(?:--.*)?")
SHOWN_INLINE = re.compile(r"--\s*=>(.*)")
NOT_RUN = re.compile(r"\s*<!-- not run: .+ -->")
REQUIRES = re.compile(r"^<!-- requires: (.+) -->$", re.MULTILINE)
MESSAGE_PREFIX = re.compile(r"^psql:<stdin>:(\d+): ", re.MULTILINE)
ROW_COUNT = re.compile(r"\(\d+ rows?\)|(INSERT 0|UPDATE|DELETE) \d+")


@dataclass
class Block:
    language: str
    opening: int  # the indexes of the fences' lines
    closing: int


@dataclass
class Result:
    shown: str
    inline: bool

    @property
    def is_error(self):
        return self.shown.lstrip().startswith("ERROR:")


class Page:
    def __init__(self, text):
        self.lines = text.splitlines()
        self.requires = " ".join(REQUIRES.findall(self._prose())).replace(",", " ").split()
        self.script = [""] * len(self.lines)
        self.results = {}  # by the index of the line that ends the statement

        blocks = self._blocks()
        for block, following in zip(blocks, [*blocks[1:], None], strict=False):
            if block.language == "sql" and not NOT_RUN.match(self._line_before(block)):
                self._add(block, following)

    @property
    def has_examples(self):
        return any(self.script)

    @property
    def creates_extension(self):
        return bool(re.search(r"CREATE EXTENSION.*sharded_counter", "\n".join(self.script)))

    def check(self, database):
        """Run the examples, and return a description of each thing that went wrong."""
        script = [
            (index, text)
            for index, line in enumerate(self.script)
            for text in _captured(line, index, self.results.get(index))
        ]
        run = database.run(
            *("psql", "-X", "-vON_ERROR_STOP=1", "--file=-"),
            input="".join(f"{text}\n" for _, text in script),
            stderr=subprocess.STDOUT,
            env={"PGTZ": "UTC"},
            check=False,
        )
        if run.returncode != 0:
            messages = list(MESSAGE_PREFIX.finditer(run.stdout))
            assert messages, run.stdout
            index, _ = script[int(messages[-1][1]) - 1]
            return [f"line {index + 1}: {run.stdout[messages[-1].end() :]}"]

        printed = dict(re.findall(r"^@@ (\d+)\n(.*?)^@@$", run.stdout, re.MULTILINE | re.DOTALL))
        problems = []
        for index, result in self.results.items():
            actual = MESSAGE_PREFIX.sub("", printed[str(index)])
            if not _matches(result, actual):
                problems.append(f"line {index + 1} shows\n{result.shown}\nbut gives\n{actual}")
        return problems

    def _blocks(self):
        blocks, opened = [], None
        for index, line in enumerate(self.lines):
            fence = FENCE.match(line)
            if fence and not opened:
                opened = (fence[1], fence[2].lower(), index)
            elif fence and fence[1].startswith(opened[0]) and not fence[2]:
                blocks.append(Block(opened[1], opened[2], index))
                opened = None
        assert not opened, f"line {opened[2] + 1}: the block is never closed"
        return blocks

    def _prose(self):
        quoted = {i for block in self._blocks() for i in range(block.opening, block.closing)}
        return "\n".join(line for i, line in enumerate(self.lines) if i not in quoted)

    def _line_before(self, block):
        return next((line for line in reversed(self.lines[: block.opening]) if line.strip()), "")

    def _add(self, block, following):
        body = range(block.opening + 1, block.closing)
        last_statement = None
        for index in body:
            line = self.script[index] = self.lines[index]
            if line.strip() and not line.lstrip().startswith("--"):
                last_statement = index
            if shown := SHOWN_INLINE.search(line):
                self._expect(last_statement, Result(shown[1].strip(), inline=True))
        # psql would join an unfinished statement to the next block's first.
        self.script[block.closing] = ";"

        if following and following.language == "text":
            between = self.lines[block.closing + 1 : following.opening]
            if not "".join(between).strip():
                shown = "\n".join(self.lines[following.opening + 1 : following.closing])
                self._expect(last_statement, Result(shown, inline=False))

    def _expect(self, index, result):
        assert index is not None, f"a result without a statement: {result.shown}"
        assert STATEMENT_END.fullmatch(self.lines[index]), f"line {index + 1}: no closing ;"
        assert index not in self.results, f"line {index + 1}: two results for one statement"
        self.results[index] = result


def _captured(line, index, result):
    """A line as psql input; if it ends a statement with a result, print that between markers."""
    if not result:
        return [line]
    layout = "(format=unaligned tuples_only=on null=NULL)" if result.inline else ""
    return [
        rf"\set ON_ERROR_STOP {'off' if result.is_error else 'on'}",
        rf"{STATEMENT_END.fullmatch(line)[1]} \echo @@ {index} \\ \g {layout}",
        r"\echo @@",
        r"\set ON_ERROR_STOP on",
    ]


def _matches(result, actual):
    shown, actual = _significant_lines(result.shown), _significant_lines(actual)
    if result.is_error:  # a page may leave out the lines after the first
        return shown[:1] == actual[:1] and all(line in actual for line in shown)
    if result.inline:
        return "".join(shown) == ", ".join(actual)
    return shown == actual


def _significant_lines(text):
    """Without padding, rules, blank lines and row counts."""
    lines = (re.sub(r" ?\| ?", "|", " ".join(line.split())) for line in text.splitlines())
    return [line for line in lines if line.strip("-+") and not ROW_COUNT.fullmatch(line)]


def example(page, containing):
    """The one sql block of a page that has this text, for a test that runs it itself."""
    blocks = re.findall(r"^```sql\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    (block,) = (block for block in blocks if containing in block)
    return block

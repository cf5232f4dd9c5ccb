"""A Node.js project made from the code of a page in docs/, and run against one database.

A block whose first line is a comment with a path is that file, or the next part of it.
"""

import json
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlencode

import pytest

from harness import ROOT
from harness.installation import run

MANIFEST = Path(__file__).with_name("package.json")
FILE = re.compile(r"^```\w+\n((?://|--) (\S+\.\w+)\n.*?)^```", re.MULTILINE | re.DOTALL)
QUIET = {"CHECKPOINT_DISABLE": "1", "PRISMA_HIDE_UPDATE_MESSAGE": "1", "CI": "1", "NO_COLOR": "1"}


def install():
    """Install package.json's packages into build/, unless they are there; return their folder."""
    directory = ROOT / "build" / "node"
    stamp = directory / "installed.json"
    if not stamp.exists() or stamp.read_text() != MANIFEST.read_text():
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        shutil.copy(MANIFEST, directory)
        # Prisma's install script would download native engines, which the tests do not use.
        options = ("--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier")
        run("npm", "install", *options, cwd=directory)
        shutil.copy(MANIFEST, stamp)
    return directory / "node_modules"


class Project:
    """Its programs connect as the database's owner, who is no superuser."""

    def __init__(self, page, directory, node_modules, db):
        self.text = (ROOT / "docs" / page).read_text()
        self.directory = directory
        self.db = db
        self.unwritten = {}
        for code, name in FILE.findall(self.text):
            self.unwritten[name] = self.unwritten.get(name, "") + code
        (directory / "node_modules").symlink_to(node_modules)
        self.write("package.json", '{"type": "module"}')

    def read(self, name):
        return (self.directory / name).read_text()

    def write(self, name, text):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def take(self, *names):
        """Write these files of the page."""
        for name in names:
            self.write(name, self.unwritten.pop(name))

    def add_line(self, name, after, line):
        """Make an edit that the page describes in its prose."""
        assert f"`{line}`" in self.text
        text = self.read(name)
        assert text.count(after) == 1
        self.write(name, text.replace(after, f"{after}\n{line}"))

    def run(self, program, *arguments):
        """Run a package's program, and return all that it prints."""
        server = self.db.cluster
        socket = urlencode({"host": server.directory, "port": server.port})
        url = f"postgresql://app@localhost/{self.db.name}?{socket}"
        return self.db.run(
            *(self.directory / "node_modules" / ".bin" / program, *arguments),
            cwd=self.directory,
            env={**QUIET, "DATABASE_URL": url, "PGUSER": "app"},
            stderr=subprocess.STDOUT,
        ).stdout

    def evaluate(self, imports, body):
        """What this body of an async function returns; a bigint comes as a string, like "7n"."""
        self.write(
            "script.ts",
            f"""{imports}
            const result = await (async () => {{ {body} }})();
            const json = JSON.stringify(result, (_, v) => (typeof v == "bigint" ? `${{v}}n` : v));
            process.stdout.write(`\\n${{json}}`, () => process.exit());""",
        )
        return json.loads(self.run("tsx", "script.ts").splitlines()[-1])

    def check_types(self):
        files = [*self.directory.glob("src/*.ts"), *self.directory.glob("test/*.ts")]
        options = ("--module", "preserve", "--target", "es2022", "--types", "node")
        self.run("tsc", "--noEmit", "--strict", "--skipLibCheck", *options, *files)

    def run_tests(self, name):
        """Run a file of node:test; return how many tests passed."""
        report = self.run("tsx", "--test", "--test-reporter=tap", name)
        return int(re.search(r"^# pass (\d+)$", report, re.MULTILINE)[1])

    def tables(self, schema):
        query = "SELECT tablename FROM pg_tables WHERE schemaname = %s"
        return {name for (name,) in self.db.rows(query, [schema])}

    def wait_for_scan_of(self, index):
        query = "SELECT idx_scan > 0 FROM pg_stat_user_indexes WHERE indexrelname = %s"
        self.db.wait_until(query, [index])


@pytest.fixture
def new_project(cluster, new_database, tmp_path):
    """Makes the project of a page, with an empty database."""

    def create(page):
        cluster.psql("CREATE ROLE app LOGIN")
        return Project(page, tmp_path, install(), new_database(extension=False, owner="app"))

    return create

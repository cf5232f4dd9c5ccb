"""A Node.js project made from the code of a page in docs/, and run against one database."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlencode

import pytest

from harness import ROOT
from harness.installation import run
from page_projects import Project

MANIFEST = Path(__file__).with_name("package.json")
QUIET = {"CHECKPOINT_DISABLE": "1", "PRISMA_HIDE_UPDATE_MESSAGE": "1", "CI": "1", "NO_COLOR": "1"}

# Concurrent calls of the functions that each page's src/blog.ts has.  It defines `throttled`.
TRAFFIC = """
    const times = (n, call) => Promise.all(Array.from({ length: n }, call));
    await times(20, () => blog.increment("signups", 2));
    await times(20, () => blog.view(1));
    const answers = await times(110, () => blog.throttle("user:1"));
    const throttled = {
      allowed: answers.filter((a) => a.allowed === true && a.retry_after === 0).length,
      refused: answers.filter((a) => a.allowed === false && a.retry_after > 0).length,
    };
"""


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


class NodeProject(Project):
    """Its programs connect as the database's owner, who is no superuser."""

    def __init__(self, page, directory, node_modules, db):
        super().__init__(page, "ts|prisma|sql", directory)
        self.db = db
        (directory / "node_modules").symlink_to(node_modules)
        self.add("package.json", '{"type": "module"}')

    def add_line(self, name, after, line):
        """Make an edit that the page describes in its prose."""
        assert f"`{line}`" in self.text
        assert self.read(name).count(after) == 1
        self.edit(name, after, f"{after}\n{line}")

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
        self.add(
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
        return NodeProject(page, tmp_path, install(), new_database(extension=False, owner="app"))

    return create

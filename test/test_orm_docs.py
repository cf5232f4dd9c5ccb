"""The Python of docs/django.md and docs/sqlalchemy.md, run with those libraries.

A `python` block is the file that its first line names.  The `pycon` blocks are one doctest.
"""

import doctest
import re
from importlib import import_module

import pytest

from harness import ROOT

KIND = "SELECT relkind FROM pg_class WHERE oid = 'post_views'::regclass"


class Page:
    def __init__(self, name, directory):
        self.name = name
        self.text = (ROOT / "docs" / name).read_text()
        self.directory = directory
        self.files = {code.split()[1]: code for code in self.blocks("python")}

    def blocks(self, language):
        return re.findall(rf"^```{language}\n(.*?)^```", self.text, re.MULTILINE | re.DOTALL)

    def write(self, name):
        path = self.directory / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(self.files.pop(name))

    def run_examples(self, **names):
        assert not self.files, "the test does not use every file of the page"
        examples = "\n".join(self.blocks("pycon"))
        test = doctest.DocTestParser().get_doctest(examples, names, self.name, self.name, 0)
        failed, attempted = doctest.DocTestRunner(verbose=False).run(test)
        assert attempted and not failed


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_django(new_database, project):
    import django
    from django.conf import settings
    from django.core.management import call_command
    from django.db import connections

    db = new_database(extension=False)
    page = Page("django.md", project)
    page.write("blog/models.py")
    (project / "blog" / "__init__.py").touch()
    server = db.connect().info
    database = {"HOST": server.host, "PORT": server.port, "USER": server.user, "NAME": db.name}
    settings.configure(
        INSTALLED_APPS=["blog"],
        DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **database}},
        DEFAULT_AUTO_FIELD="django.db.models.BigAutoField",
        TIME_ZONE=None,  # or Django would set TZ for the tests that follow
        LOGGING_CONFIG=None,
    )
    django.setup()
    try:
        call_command("makemigrations", "blog")
        page.write("blog/migrations/0002_shard_post_views.py")
        call_command("migrate")
        assert db.value(KIND) == "v"
        call_command("makemigrations", "--check")
        page.run_examples()
        call_command("migrate", "blog", "0001")
    finally:
        connections.close_all()
    assert (db.value(KIND), db.rows("TABLE post_views")) == ("r", [(1, 6)])


def test_sqlalchemy(new_database, project):
    import psycopg
    from alembic.autogenerate import compare_metadata
    from alembic.migration import MigrationContext
    from alembic.operations import Operations
    from sqlalchemy import NullPool, create_engine

    db = new_database(extension=False)
    page = Page("sqlalchemy.md", project)
    for name in list(page.files):
        page.write(name)
    engine = create_engine(
        "postgresql+psycopg://", creator=lambda: psycopg.connect(db.conninfo()), poolclass=NullPool
    )
    metadata = import_module("models").Base.metadata
    revision = import_module("shard_post_views")

    def migrate(step):
        with (
            engine.begin() as connection,
            Operations.context(MigrationContext.configure(connection)),
        ):
            step()

    metadata.create_all(engine)
    migrate(revision.upgrade)
    assert db.value(KIND) == "v"
    with engine.connect() as connection:
        options = {"include_object": import_module("counter_tables").include_object}
        assert not compare_metadata(MigrationContext.configure(connection, opts=options), metadata)
    page.run_examples(engine=engine)
    migrate(revision.downgrade)
    assert (db.value(KIND), db.rows("TABLE post_views")) == ("r", [(1, 6)])

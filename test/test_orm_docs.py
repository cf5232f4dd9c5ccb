"""The Python of docs/django.md and docs/sqlalchemy.md, run with those libraries.

A `python` block is the file that its first line names.  The `pycon` blocks are one doctest.
"""

import doctest
import re
import sys

import pytest

from harness import HarnessError
from page_projects import Project

COUNTERS = "SELECT counters::text, kind FROM sc_status WHERE kind ~ '^t' ORDER BY 1"
BOTH = [("comment_counts", "tracked"), ("post_views", "typed")]


class PythonProject(Project):
    def __init__(self, page, directory):
        super().__init__(page, "python", directory)
        assert not self.examples, "a python block names no file"
        self.add("examples.txt", "\n".join(self.blocks("pycon")))

    def add_fields(self, models):
        """Follow the page's "Add `field` to `Model`"."""
        fields = re.findall(r"`([^`\n]+)` to `([A-Z]\w+)`", self.text)
        assert len(fields) == 2
        for field, model in fields:
            (header,) = re.findall(rf"class {model}\(.*\n", self.read(models))
            self.edit(models, header, f"{header}    {field}\n")

    def python(self, db, *arguments, **options):
        return db.run(sys.executable, "-B", *arguments, cwd=self.directory, **options)


def check_later_migration(db, views):
    assert db.rows("TABLE post_views ORDER BY 1") == [(*row, None) for row in views]
    assert db.rows("TABLE comment_counts ORDER BY 1") == [(1, 1, 3), (2, 2, 6)]
    assert db.rows("SELECT key, total FROM sc_counters") == [("page:/home", 42)]
    assert db.rows("SELECT * FROM sc_health WHERE problem IS NOT NULL") == []
    db.execute("SET enable_sort = off")
    plan = db.rows("EXPLAIN TABLE comment_counts ORDER BY total DESC LIMIT 10")
    assert "comment_counts_total_idx" in str(plan)


DJANGO_SETTINGS = """
from os import environ
INSTALLED_APPS = ["blog"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {"default": {
    "ENGINE": "django.db.backends.postgresql",
    "HOST": environ["PGHOST"], "PORT": environ["PGPORT"], "NAME": environ["PGDATABASE"],
}}
"""

DJANGO_TESTS = """
from django.db import connection
from django.db.models import Count
from django.test import TestCase, TransactionTestCase
from blog.models import Comment, CommentCount, Post, PostViews

def row(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()

class StartsClean:
    # Each changes every kind of counter, so the second sees any leak.
    def test_first(self):
        self.assertEqual(row("SELECT sc_total('a'), sc_stock_left('a')"), (0, 0))
        self.assertEqual(row("SELECT allowed FROM sc_quota_take('a', 1, '1 day')"), (True,))
        row("SELECT sc_increment('a'), sc_stock_add('a', 1)")
        post, _ = Post.objects.get_or_create(pk=9)
        PostViews.objects.create(post_id=9)
        Comment.objects.create(post=post)
        self.assertEqual((post.views.hits, post.commentcount.total), (1, 1))

    test_second = test_first

class RollsBack(StartsClean, TestCase):
    pass

class Flushes(StartsClean, TransactionTestCase):
    pass

class Loads(TestCase):
    fixtures = ["dump.json"]

    def test_fixtures(self):
        views = PostViews.objects.order_by("pk").values_list("hits", "last_seen")
        self.assertEqual(list(views), [(6, None), (1, None)])
        counts = CommentCount.objects.order_by("pk").values_list("total", "likes")
        self.assertEqual(list(counts), [(1, 3), (2, 6)])
        self.assertIsNone(row("SELECT * FROM sc_health WHERE problem IS NOT NULL"))

class Queries(TestCase):
    def setUp(self):
        self.post = Post.objects.create()
        PostViews.objects.create(post_id=self.post.pk, hits=4)
        Comment.objects.create(post=self.post)

    def test_group_by(self):
        posts = Post.objects.select_related("views", "commentcount")
        post = posts.annotate(n=Count("comment")).get()
        self.assertEqual((post.views.hits, post.commentcount.total, post.n), (4, 1, 1))

    def test_lock_and_delete(self):
        Post.objects.select_related("views").select_for_update(of=["self"]).get().delete()
        self.assertEqual((PostViews.objects.count(), CommentCount.objects.count()), (0, 0))

    def test_save(self):
        with self.assertRaisesMessage(Exception, "cannot update counter"):
            self.post.views.save()
"""


class DjangoProject(PythonProject):
    LATER = "blog/migrations/0003_count_more.py"

    def __init__(self, db, directory):
        super().__init__("django.md", directory)
        self.db = db
        self.add("settings.py", DJANGO_SETTINGS)
        self.add("blog/__init__.py", "")
        self.add("blog/tests.py", DJANGO_TESTS)
        self.write("blog/models.py", "blog/management/commands/flush.py")
        self.manage("makemigrations blog")
        self.write_all(but=[self.LATER])

    def manage(self, *commands, **options):
        """Run these in one process, since Django is slow to start."""
        script = f"""if True:
            import shlex
            from django.core.management import execute_from_command_line
            for command in {commands}:
                execute_from_command_line(["manage.py", *shlex.split(command)])
        """
        environment = {"DJANGO_SETTINGS_MODULE": "settings"}
        return self.python(self.db, "-c", script, env=environment, **options)


@pytest.fixture
def django(new_database, tmp_path):
    return DjangoProject(new_database(extension=False), tmp_path)


def test_django(django):
    run_examples = "import doctest; print(doctest.testfile('examples.txt', False))"
    output = django.manage("migrate", f'shell -c "{run_examples}"').stdout
    assert re.search(r"failed=0, attempted=[1-9]", output), output

    django.write(django.LATER)
    django.add_fields("blog/models.py")
    dump = django.inline("dumpdata") + " --output dump.json"
    report = django.manage("migrate", "makemigrations --check", dump, "test").stderr
    assert "Ran 8 tests" in report
    django.manage("flush", input="no\n")
    check_later_migration(django.db, views=[(1, 6), (2, 1)])

    # The same tests meet each trap once its cure is taken out.
    django.edit("blog/models.py", "managed = False", "")
    django.edit("blog/models.py", "select_on_save = True", "")
    (django.directory / "blog/management/commands/flush.py").unlink()
    report = django.manage("test", check=False).stderr
    assert dict(re.findall(r"(?m)^(?:FAIL|ERROR): (\w+) \(blog\.tests\.(\w+)", report)) == {
        "test_group_by": "Queries",
        "setUpClass": "Loads",
        "test_second": "Flushes",
    }
    assert "must appear in the GROUP BY" in report and "cannot update counter" in report


def test_django_drops(django):
    django.manage("migrate")
    django.db.execute("INSERT INTO post_views VALUES (1, 1)")
    with pytest.raises(HarnessError, match="its counts would be lost"):
        django.manage("migrate blog 0001")
    assert django.db.rows(COUNTERS) == BOTH

    django.db.execute("DELETE FROM post_views")
    django.manage("migrate blog 0001", "migrate")  # which fails on anything left behind

    django.edit("blog/models.py", "post = models.ForeignKey(Post, models.CASCADE)", "")
    django.manage("makemigrations", "migrate")
    assert django.db.rows(COUNTERS) == [("post_views", "typed")]


ALEMBIC_ENV = """
from runpy import run_path
from alembic import context

filters = run_path("counter_tables.py")
with context.config.attributes["engine"].connect() as connection:
    context.configure(
        connection,
        target_metadata=run_path("models.py")["Base"].metadata,
        include_name=filters["include_name"],
        include_object=filters["include_object"],
    )
    with context.begin_transaction():
        context.run_migrations()
"""

SQLALCHEMY_TESTS = """
from datetime import datetime, timezone
import pytest
from sqlalchemy import create_engine, insert, select, text
from models import Comment, CommentCount, Post, PostViews

@pytest.fixture
def engine():
    return create_engine({url!r})

@pytest.mark.parametrize("time", range(2))
def test_starts_clean(session, time):
    def row(sql):
        return session.execute(text(sql)).one()

    assert row("SELECT sc_total('a'), sc_stock_left('a')") == (0, 0)
    assert row("SELECT allowed FROM sc_quota_take('a', 1, '1 day')") == (True,)
    row("SELECT sc_increment('a'), sc_stock_add('a', 1)")
    now = datetime.now(timezone.utc)
    session.add(Post(id=9, title="New"))
    session.execute(insert(PostViews).values(post_id=9, last_seen=now))
    session.add(Comment(post_id=9, likes=4))
    session.commit()
    viewed = select(Post).join(Post.views).filter_by(post_id=9)
    post = session.scalar(viewed.with_for_update(of=Post))
    assert (post.views.hits, post.views.last_seen) == (1, now)
    assert session.get(CommentCount, 9).likes == 4
"""


def test_sqlalchemy(new_database, tmp_path, monkeypatch):
    from alembic import command
    from alembic.config import Config
    from sqlalchemy import NullPool, create_engine
    from sqlalchemy.exc import DBAPIError

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    db = new_database(extension=False)
    server = db.connect().info
    url = f"postgresql+psycopg://{server.user}@/{db.name}?host={server.host}&port={server.port}"
    project = PythonProject("sqlalchemy.md", tmp_path)
    engine = create_engine(url, poolclass=NullPool)
    command.init(Config("alembic.ini"), "migrations")
    alembic = Config("alembic.ini", attributes={"engine": engine})
    project.add("migrations/env.py", ALEMBIC_ENV)
    project.write("models.py", "counter_tables.py")

    command.revision(alembic, autogenerate=True, rev_id="blog")
    project.write("migrations/versions/counters.py")
    command.upgrade(alembic, "head")
    db.execute("INSERT INTO post_views VALUES (1, 1)")
    with pytest.raises(DBAPIError, match="its counts would be lost"):
        command.downgrade(alembic, "blog")
    db.execute("DELETE FROM post_views")
    command.downgrade(alembic, "blog")
    assert db.rows(COUNTERS) == []
    command.upgrade(alembic, "head")
    assert db.rows(COUNTERS) == BOTH
    command.check(alembic)

    try:
        examples = doctest.testfile("examples.txt", False, globs={"engine": engine}, verbose=False)
    finally:
        sys.modules.pop("models", None)
    assert examples.attempted and not examples.failed

    project.write_all()
    project.add_fields("models.py")
    command.upgrade(alembic, "head")
    command.check(alembic)
    project.add("test_blog.py", SQLALCHEMY_TESTS.format(url=url))
    report = project.python(db, "-m", "pytest", env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert "2 passed" in report.stdout
    check_later_migration(db, views=[(1, 6)])

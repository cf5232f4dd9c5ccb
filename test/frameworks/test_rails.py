"""The Ruby of docs/rails.md, run with Active Record.

In a block that is no file, `# =>` gives the value of its line.  Each trap is also shown without
the page's cure, so that a cure that is no longer needed, or no longer tested, is noticed.
"""

import re
from datetime import datetime, timezone
from pathlib import Path

import pytest

from harness import HarnessError
from page_projects import Project

HERE = Path(__file__).parent

DATABASE_YML = """
test:
  adapter: postgresql
  host: <%= ENV.fetch("PGHOST") %>
  port: <%= ENV.fetch("PGPORT") %>
  username: <%= ENV.fetch("PGUSER") %>
  database: <%= ENV.fetch("PGDATABASE") %>
  schema_search_path: public
"""

FIXTURES = {
    "posts": "hello: { title: Hello }",
    "comments": """
        first: { post_id: <%= ActiveRecord::FixtureSet.identify(:hello) %>, likes: 3 }
        second: { post_id: <%= ActiveRecord::FixtureSet.identify(:hello) %>, likes: 4 }
    """,
}

PROBLEMS = "SELECT counters FROM sc_health WHERE problem IS NOT NULL"


class Application(Project):
    def __init__(self, directory):
        super().__init__("rails.md", "ruby", directory)
        self.write_all()
        self.add("config/database.yml", DATABASE_YML)
        self.add("fixtures/post_views.yml", self.inline("hello:"))
        for table, rows in FIXTURES.items():
            self.add(f"fixtures/{table}.yml", rows)

    def run(self, db, code, user="postgres"):
        """Run Ruby in the application, which must not even warn, and return its output."""
        command = ("ruby", "-r", HERE / "rails_app.rb", "-")
        result = db.run(*command, input=code, cwd=self.directory, env={"PGUSER": user})
        assert not result.stderr
        return result.stdout

    def checked_examples(self):
        code, checks = re.subn(r"(?m)^(.*?) +# => (.*)", r"check(\1, \2)", "".join(self.examples))
        assert checks == self.text.count("# =>") > 0
        return code


@pytest.fixture
def app(tmp_path):
    return Application(tmp_path)


@pytest.fixture
def empty(new_database):
    return new_database(extension=False)


def test_ruby_has_no_warnings(app, empty):
    for path in [*HERE.glob("*.rb"), *app.directory.rglob("*.rb")]:
        assert not empty.run("ruby", "--disable-gems", "-wc", path).stderr


def test_the_page_as_a_database_owner(app, cluster, new_database):
    cluster.psql("CREATE ROLE blog LOGIN")
    db = new_database(extension=False, owner="blog")
    app.run(db, f"migrate(1); request do\n{app.checked_examples()}end", user="blog")
    assert db.rows("TABLE sc_counters")[0][:2] == ("page:/home", 42)
    assert db.rows("SELECT key, period::text, used FROM sc_quotas") == [("export:7", "1 day", 2)]

    later = """
        migrate
        PostView.create!(post_id: 1, last_seen: Time.utc(2030, 1, 2))
        PostView.add_all([{ post_id: 1, hits: 3, last_seen: Time.utc(2030, 1, 1) }])
        PostView.add_all([])
        check(Post.eager_load(:post_view).find(1).post_view.last_seen.year, 2030)
        check(CommentCount.order(total: :desc).pluck(:post_id, :total, :likes),
              [[2, 2, 6], [1, 1, 3]])
        Post.find(2).destroy!
        puts CommentCount.order(total: :desc).limit(10).to_sql
    """
    leaderboard = app.run(db, later, user="blog")
    assert db.rows("TABLE post_views") == [(1, 10, datetime(2030, 1, 2, tzinfo=timezone.utc))]
    assert db.rows(leaderboard) == [(1, 1, 3)]
    db.execute("SET enable_sort = off")
    assert "comment_counts_total_idx" in str(db.rows(f"EXPLAIN {leaderboard}"))
    assert db.rows(PROBLEMS) == []


def test_caches_and_writes_to_a_view(app, empty):
    traps = """
        migrate
        request do
          Counters.run("SELECT sc_stock_add(key, 1) FROM unnest('{cached,seat}'::text[]) key")
          take = "SELECT sc_stock_take('cached')"
          check(3.times.map { ApplicationRecord.connection.select_value(take) }, [true] * 3)
          check(3.times.map { Counters.take("seat") }, [true, false, false])

          3.times { Counters.increment("it's ?") }
          check(Counters.total("it's ?"), 3)
          check(PostView.pluck(:hits), [])
          PostView.add_all([{ post_id: 1, hits: 2 }])
          check(PostView.pluck(:hits), [2])
        end
        check_raises("cannot update counter") { PostView.increment_counter(:hits, 1) }
        check_raises("No unique index") { PostView.insert_all!([{ post_id: 1, hits: 2 }]) }
        if ActiveRecord::VERSION::MAJOR == 6
          cache = ApplicationRecord.connection.schema_cache
          $VERBOSE = nil  # the dump also warns that it does not know regclass, in sc_status
          check_raises("scan") { cache.dump_to("db/schema_cache.yml") }
        end
    """
    app.run(empty, traps)
    assert empty.rows("SELECT post_id, hits FROM post_views") == [(1, 2)]


def test_a_rollback_keeps_the_counts_unless_told(app, empty):
    rollback = """
        migrate(1)
        PostView.create!(post_id: 1)
        check_raises("its counts would be lost") { migrate(0) }
        check(PostView.pluck(:hits), [1])
        PostView.delete_all
        migrate(0)
    """
    app.run(empty, rollback)
    assert empty.rows("SELECT counters FROM sc_status WHERE kind IN ('typed', 'tracked')") == []


def test_tests_load_the_schema_and_fixtures_and_start_clean(app, empty, new_database):
    app.run(empty, "migrate; dump_schema")
    db = new_database(extension=False)
    tests = f"""
        load_schema
        Tasks.truncate_all  # as a parallel run does to a database that it has used before
        load "{HERE}/rails_tests.rb"
    """
    report = app.run(db, tests)
    assert "4 runs, 28 assertions, 0 failures, 0 errors" in report


def test_fixtures_are_counted(app, empty):
    load = """
        migrate
        require "active_record/fixtures"
        ActiveRecord::FixtureSet.create_fixtures("fixtures", %w[posts comments])
    """
    app.run(empty, load)
    counts = empty.rows("TABLE comment_counts")
    assert counts == empty.rows("TABLE comment_counts_query") != []
    assert empty.rows(PROBLEMS) == []


def test_neither_default_dump_would_do(app, empty, new_database):
    app.add("config/application.rb", "")
    app.run(empty, "migrate; dump_schema; Settings.schema_format = :sql; dump_schema")
    structure = app.read("db/structure.sql")
    assert "post_views_buckets" in structure and "CREATE EXTENSION" not in structure
    with pytest.raises(HarnessError, match=r"schema\.rb"):
        app.run(new_database(extension=False), "load_schema")

"""The code of docs/prisma.md, run with Prisma's client and Prisma Migrate.

Only the WebAssembly engines come through npm, and 6.19 is the last release that migrates with
them.  They cannot inspect a database, as `migrate dev`, `db push` and `db pull` do, because the
driver adapter reads no "char" column.  So the tests look at which tables those would find.
"""

import pytest
from node_project import TRAFFIC, new_project  # noqa: F401

from support import raises_sqlstate

# Migrate also reads a column of type "name", which only a later adapter can.
CONFIG = """
    import { PrismaPg } from "adapter-pg-for-migrate";
    import { defineConfig } from "prisma/config";

    export default defineConfig({
      experimental: { adapter: true },
      engine: "js",
      adapter: async () =>
        new PrismaPg({ connectionString: process.env.DATABASE_URL, allowExitOnIdle: true }),
    });
"""
SCHEMA = "prisma/schema.prisma"
IMPORTS = 'import * as blog from "./src/blog"; const { prisma } = blog;'
PRISMAS_TABLES = {"Post", "Comment", "_prisma_migrations"}


def diff(project, *start):
    """The SQL that takes a database from there to the project's schema."""
    end = ("--to-schema-datamodel", SCHEMA)
    project.run("prisma", "migrate", "diff", *start, *end, "--script", "--output", "diff.sql")
    return project.read("diff.sql")


@pytest.fixture
def project(new_project):  # noqa: F811
    """The page up to its later migration."""
    project = new_project("prisma.md")
    project.add("prisma.config.ts", CONFIG)
    project.write(SCHEMA, "prisma/migrations/1_counters/migration.sql", "src/blog.ts")
    project.add("prisma/migrations/0_init/migration.sql", diff(project, "--from-empty"))
    project.run("prisma", "migrate", "deploy")
    project.run("prisma", "generate", "--no-hints")
    return project


def test_the_page(project, new_database):
    db = project.db
    assert project.tables("public") == PRISMAS_TABLES
    db.execute("""
        INSERT INTO "Post" (title) SELECT 'Post ' || i FROM generate_series(1, 5000) i;
        INSERT INTO "Comment" ("postId", body) SELECT i, 'x' FROM generate_series(1, 5000) i
        UNION ALL VALUES (1, 'yy'), (1, 'zzz'), (9, 'y')
    """)
    db.execute("ANALYZE")
    results = project.evaluate(
        IMPORTS,
        TRAFFIC
        + """
        const posts = prisma.post.findMany({ where: { id: { lt: 3 } }, include: { views: true } });
        return {
          total: await blog.total("signups"),
          views: Object.fromEntries((await posts).map((post) => [post.title, post.views])),
          top: (await blog.mostDiscussed(2)).map((row) => [row.post.title, row.comments]),
          ...throttled,
        };""",
    )
    assert results == {
        "total": "40n",
        "views": {"Post 1": {"postId": 1, "hits": "20n"}, "Post 2": None},
        "top": [["Post 1", "3n"], ["Post 9", "2n"]],
        "allowed": 100,
        "refused": 10,
    }
    project.wait_for_scan_of("CommentCounts_comments_idx")

    project.write("prisma/migrations/2_more_counts/migration.sql")
    project.add("before.prisma", project.read(SCHEMA))
    project.add_line(SCHEMA, "view PostViews {", "shares BigInt?")
    project.add_line(SCHEMA, "view CommentCounts {", "letters BigInt")
    assert "empty migration" in diff(project, "--from-schema-datamodel", "before.prisma")
    project.run("prisma", "migrate", "deploy")
    project.run("prisma", "generate", "--no-hints")
    assert project.tables("public") == PRISMAS_TABLES
    assert project.evaluate(
        IMPORTS,
        """
        await prisma.$executeRaw`INSERT INTO "PostViews" VALUES (1, 0, 4)`;
        const select = { views: true, counts: true };
        return prisma.post.findUnique({ where: { id: 1 }, select });""",
    ) == {
        "views": {"postId": 1, "hits": "20n", "shares": "4n"},
        "counts": {"postId": 1, "comments": "3n", "letters": "6n"},
    }

    project.write("test/blog.test.ts")
    assert not project.unwritten, "the test does not use every file of the page"
    project.check_types()
    assert project.run_tests("test/blog.test.ts") == 1  # among all that was counted above
    assert db.rows("SELECT key, total FROM counters.sc_counters") == [("signups", 1)]
    assert db.rows("TABLE counters.sc_quotas") == []

    with raises_sqlstate("2BP01", "its counts would be lost"):
        db.execute("DROP SCHEMA public CASCADE")

    # This engine sends a migration statement by statement.  It must also work sent whole.
    project.db = new_database(extension=False, owner="app")
    for path in sorted(project.directory.glob("prisma/migrations/*/migration.sql")):
        project.db.connect(user="app").execute(path.read_text())
    assert project.run_tests("test/blog.test.ts") == 1


def test_what_query_raw_cannot_read(project):
    results = project.evaluate(
        IMPORTS,
        """
        const failure = (query) => query.then(() => "", (error) => error.message);
        return {
          void: await failure(prisma.$queryRaw`SELECT counters.sc_increment('raw')`),
          counted: await blog.total("raw"),
          regclass: await failure(prisma.$queryRaw`SELECT counters FROM counters.sc_status`),
          health: await prisma.$queryRaw`SELECT * FROM counters.sc_health WHERE source > ''`,
        };""",
    )
    assert "column of type 'void'" in results["void"]
    assert results["counted"] == "1n"
    assert "column of type 'regclass'" in results["regclass"]
    assert results["health"] == [
        {
            "counters": '"CommentCounts"',
            "state": "ready",
            "source": '"Comment"',
            "problem": None,
            "remedy": None,
        }
    ]

"""The code of docs/drizzle.md, run with Drizzle and drizzle-kit."""

import pytest
from node_project import TRAFFIC, new_project  # noqa: F401

IMPORTS = """
    import * as blog from "./src/blog";
    import { commentCounts, postViews } from "./src/counters";
    const { db } = blog;
"""
COUNTS = """
    SELECT counters.sc_total('signups'), (SELECT hits FROM counters.post_views),
           (SELECT comments FROM counters.comment_counts)
"""


def custom_migration(project, number, name):
    project.run("drizzle-kit", "generate", "--custom", "--name", name)
    path = f"drizzle/{number}_{name}.sql"
    assert (project.directory / path).exists()
    project.write(path)


@pytest.fixture
def project(new_project):  # noqa: F811
    """The page up to its later migration, with a post and a count of each kind."""
    project = new_project("drizzle.md")
    project.write("drizzle.config.ts", "src/schema.ts", "src/counters.ts", "src/blog.ts")
    project.run("drizzle-kit", "generate")
    custom_migration(project, "0001", "counters")
    project.run("drizzle-kit", "migrate")
    project.db.execute("""
        INSERT INTO posts (title) VALUES ('Old');
        INSERT INTO comments VALUES (1, 'a'), (1, 'bb'), (1, 'ccc');
        INSERT INTO counters.post_views VALUES (1, 7);
        SELECT counters.sc_increment('signups', 5)
    """)
    return project


def test_the_page(project, new_database):
    db = project.db
    db.execute("""
        INSERT INTO posts (title) SELECT 'Post ' || i FROM generate_series(2, 5000) i;
        INSERT INTO comments SELECT i, 'x' FROM generate_series(2, 5000) i UNION ALL VALUES (9, 'y')
    """)
    db.execute("ANALYZE")
    results = project.evaluate(
        IMPORTS,
        TRAFFIC
        + """
        const refusal = (query) => query.then(() => null, (error) => error.cause.code);
        return {
          total: await blog.total("signups"),
          views: await db.select().from(postViews),
          top: await blog.mostDiscussed(2),
          ...throttled,
          update: await refusal(db.update(postViews).set({ hits: 1 })),
          upsert: await refusal(
            blog.view(1).onConflictDoUpdate({ target: postViews.postId, set: { hits: 1 } })),
        };""",
    )
    assert results == {
        "total": 45,
        "views": [{"postId": 1, "hits": 27}],
        "top": [{"title": "Old", "comments": 3}, {"title": "Post 9", "comments": 2}],
        "allowed": 100,
        "refused": 10,
        "update": "0A000",
        "upsert": "0A000",
    }
    project.wait_for_scan_of("comment_counts_comments_idx")

    custom_migration(project, "0002", "more_counts")
    project.run("drizzle-kit", "migrate")
    for counter, column in (("post_views", "shares"), ("comment_counts", "letters")):
        line = f'{column}: bigint({{ mode: "number" }}),'
        project.add_line("src/counters.ts", f'("{counter}", {{', line)
    assert project.evaluate(
        IMPORTS,
        """
        await db.insert(postViews).values({ postId: 1, hits: 0, shares: 4 });
        return [
          ...await db.select().from(postViews),
          ...await db.select().from(commentCounts).orderBy(commentCounts.postId).limit(1),
        ];""",
    ) == [{"postId": 1, "hits": 27, "shares": 4}, {"postId": 1, "comments": 3, "letters": 6}]

    project.write("test/blog.test.ts")
    assert not project.unwritten, "the test does not use every file of the page"
    project.check_types()
    assert project.run_tests("test/blog.test.ts") == 1  # among all that was counted above
    assert db.rows(COUNTS) == [(1, 42, 2)]
    assert db.rows("TABLE counters.sc_quotas") == []
    assert db.rows("SELECT * FROM counters.sc_health WHERE problem IS NOT NULL") == []

    # On a new database, all the migrations are one transaction.
    project.db = new_database(extension=False, owner="app")
    project.run("drizzle-kit", "migrate")
    assert project.run_tests("test/blog.test.ts") == 1


def test_drizzle_kit_leaves_the_counters_alone(project):
    assert "No schema changes" in project.run("drizzle-kit", "generate")
    assert "No changes detected" in project.run("drizzle-kit", "push")
    assert project.db.rows(COUNTS) == [(5, 7, 3)]

    project.run("drizzle-kit", "pull")
    pulled = project.read("drizzle/schema.ts")
    assert 'pgTable("posts"' in pulled
    assert "unknown" not in pulled and "buckets" not in pulled


def test_push_cannot_drop_a_stray_counter(project):
    project.db.execute("ALTER VIEW counters.post_views SET SCHEMA public")
    assert "its counts would be lost" in project.run("drizzle-kit", "push")
    assert project.db.rows("TABLE post_views") == [(1, 7)]

"""Fixtures and options for every test; contributing/testing.md describes them."""

import itertools
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from harness import Cluster, HarnessError, instruments, temporary_installation
from harness.cluster import TROUBLE
from support import LEVELS, Database

# A killed server loses nothing that it has handed to the kernel, so even the crash
# tests can do without fsync.  Autovacuum's locks and snapshots would come at random, and
# trip the tests that allow no wait; the torture run has it on.  So would the upkeep
# worker's compactions and recounts; test_upkeep.py and test_recount.py ask for those.
SETTINGS = {
    "fsync": False,
    "autovacuum": False,
    "sharded_counter.compact_interval": 0,
    "sharded_counter.auto_repair": False,
    "max_connections": 150,
    "max_prepared_transactions": 150,
    "log_lock_waits": True,
    "log_line_prefix": "%m [%p] %q%d ",
}

pytest.register_assert_rewrite("model", "model_counters", "model_cursors", "model_ddl")

INSTALLATION = pytest.StashKey()
EXIT_STATUS = pytest.StashKey()
database_numbers = itertools.count(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "explore", settings.get_profile("seeded"), derandomize=False, max_examples=2000
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--only", action="append", metavar="NAME", help="run this file or spec only")
    parser.addoption("--accept", action="store_true", help="make actual outputs the expected ones")


def pytest_collection_modifyitems(config, items):
    if names := config.getoption("only"):
        named = {item: getattr(item, "callspec", None) for item in items}
        named = {item: call.params.get("name") for item, call in named.items() if call}
        if unknown := set(names) - set(named.values()):
            raise pytest.UsageError(f"no such test: {', '.join(sorted(unknown))}")
        items[:] = [item for item, name in named.items() if name in names]


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    """Build before the first test, so that a compiler's error is reported once."""
    if session.config.option.collectonly:
        return
    cleanup = ExitStack()
    session.config.add_cleanup(cleanup.close)
    try:
        session.config.stash[INSTALLATION] = cleanup.enter_context(temporary_installation())
    except HarnessError as error:
        pytest.exit(str(error), returncode=1)


def pytest_sessionfinish(session, exitstatus):
    session.config.stash[EXIT_STATUS] = exitstatus


@pytest.hookimpl(trylast=True)
def pytest_unconfigure(config):
    """End with "N passed, N failed", where a run that broke off counts as a failure."""
    if EXIT_STATUS not in config.stash:
        return
    reporter = config.pluginmanager.get_plugin("terminalreporter")

    def tests(*outcomes):
        return {report.nodeid for name in outcomes for report in reporter.stats.get(name, [])}

    failed = tests("failed", "error")
    skipped = tests("skipped", "xfailed")
    failures = len(failed) or int(config.stash[EXIT_STATUS] != 0)
    line = f"{len(tests('passed') - failed)} passed, {failures} failed"
    reporter.write_line(line + (f", {len(skipped)} skipped" if skipped else ""))


@pytest.fixture(scope="session")
def installation(pytestconfig):
    return pytestconfig.stash[INSTALLATION]


@pytest.fixture(scope="session")
def output_directory(installation):
    return installation.output


@pytest.fixture(autouse=True)
def no_memory_errors(installation):
    """Fails the test during which a sanitizer or Valgrind reported something."""
    yield
    if reports := instruments.new_reports(installation):
        pytest.fail(reports, pytrace=False)


@pytest.fixture(scope="session")
def shared_cluster(installation, output_directory):
    with Cluster(installation, SETTINGS) as cluster:
        cluster.start()
        cluster.psql("CREATE DATABASE with_extension")
        cluster.psql("CREATE EXTENSION sharded_counter", "with_extension")
        yield cluster
        (output_directory / "server.log").write_text(cluster.log())


@pytest.fixture
def cluster(shared_cluster):
    """The server that most tests share; what a test leaves on it is removed."""
    start = shared_cluster.logfile.stat().st_size
    yield shared_cluster
    trouble = [match[0] for match in TROUBLE.finditer(shared_cluster.log(start))]
    if trouble:
        shared_cluster.restart("immediate")
    with Database(shared_cluster, "postgres") as admin:
        admin.drop_everything_but("postgres", "template0", "template1", "with_extension")
    assert not trouble, "the server's log has:\n" + "\n".join(trouble)


@pytest.fixture
def new_database(cluster):
    """Makes databases on the shared server, with the extension or without."""
    with ExitStack() as cleanup:
        admin = cleanup.enter_context(Database(cluster, "postgres"))

        def create(*, extension=True, owner="postgres"):
            name = f"test_{next(database_numbers)}"
            template = "with_extension" if extension else "template0"
            admin.execute(
                f"CREATE DATABASE {name} OWNER {owner} TEMPLATE {template} STRATEGY wal_log"
            )
            return cleanup.enter_context(Database(cluster, name))

        yield create


@pytest.fixture
def db(new_database):
    """A fresh database with the extension."""
    return new_database()


@pytest.fixture
def new_server(installation):
    """Starts servers for this test alone; takes Cluster's arguments, returns a Database.

    That is the database "postgres", with the extension; its .cluster is the server.
    """
    with ExitStack() as cleanup:

        def start(settings=None, *, extension=True, **options):
            server = Cluster(installation, {**SETTINGS, **(settings or {})}, **options)
            cleanup.enter_context(server)
            server.start()
            cleanup.callback(lambda: print(server.log()[-4000:]))  # shown if the test fails
            if extension and "standby_of" not in options:
                server.psql("CREATE EXTENSION sharded_counter")
            return cleanup.enter_context(Database(server, "postgres"))

        yield start


@pytest.fixture
def need_extension(installation):
    """Skips the test unless the named extensions are installed."""

    def need(*names):
        for name in names:
            if not installation.has_extension(name):
                pytest.skip(f"{name} is not installed for PostgreSQL {installation.version}")

    return need


@pytest.fixture
def need_version(installation):
    """Skips the test before this major version of PostgreSQL."""

    def need(version):
        if installation.version < version:
            pytest.skip(f"needs PostgreSQL {version}")

    return need


@pytest.fixture
def owner(db):
    """The connection of a role that may create objects, and is no superuser."""
    db.execute("CREATE ROLE owner LOGIN; GRANT CREATE ON SCHEMA public TO owner")
    return db.connect(user="owner")


@pytest.fixture(params=LEVELS, ids=lambda level: level.replace(" ", "_"))
def level(request):
    """Runs the test once at each isolation level."""
    return request.param

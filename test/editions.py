"""A database with either edition, installed by the role "keeper", who is no superuser."""

from harness import ROOT

MANAGED = ROOT / "managed"
SCRIPT = (MANAGED / "sharded_counter.sql").read_text()
SCHEMA = '"Count %s {home}"'
ROLES = "CREATE ROLE keeper LOGIN; CREATE ROLE app LOGIN"

USAGE = """
    CREATE TABLE usage (tenant text, day int, calls sc_count DEFAULT 1, cost sc_sum, seen sc_latest,
                        PRIMARY KEY (tenant, day));
    SELECT sc_shard('usage')
"""


def empty_database(new_database, owner="postgres"):
    """Its search path leads to a schema in which keeper can create."""
    db = new_database(extension=False, owner=owner)
    db.execute(f"""
        CREATE SCHEMA {SCHEMA}; GRANT CREATE ON SCHEMA {SCHEMA} TO keeper;
        GRANT USAGE ON SCHEMA {SCHEMA} TO PUBLIC;
        ALTER DATABASE {db.name} SET search_path = {SCHEMA}; SET search_path = {SCHEMA}
    """)
    return db


def database_with(edition, new_database):
    if edition == "sql":
        db = empty_database(new_database)
        db.connect(user="keeper").execute(SCRIPT)
    else:
        db = empty_database(new_database, owner="keeper")
        db.connect(user="keeper").execute("CREATE EXTENSION sharded_counter")
    return db


def impatient(db, **options):
    """A connection that fails where it would wait.  The holders in these tests never let go."""
    return db.connect(user="keeper", settings={"lock_timeout": "5s"}, **options)


def locks_held(connection):
    return connection.value("SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid()")


def run_file(db, name, *options, user="postgres", check=True):
    command = ("psql", "-Xq", "-vON_ERROR_STOP=1", f"--username={user}", *options)
    return db.run(*command, f"--file={MANAGED / name}", check=check)

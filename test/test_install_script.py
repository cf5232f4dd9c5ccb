"""The install script runs as the superuser, in a schema where others may have put things."""

import itertools
import re

# An exact match in the extension's schema beats a function of pg_catalog that needs a cast.
LIKELY_TYPES = [
    *("text", "name", "integer", "bigint", "numeric", "oid", "regclass"),
    *("text[]", "oid[]", "regclass[]", '"char"', "smallint"),
]
TRAP = "LANGUAGE plpgsql AS $$BEGIN RAISE 'planted code ran as %', current_user; END$$"


def plant_functions(owner, names):
    """Every built-in of these names again, with up to two arguments of other types."""
    signatures = {}
    for name, types, result in owner.rows(
        """
        SELECT proname, proargtypes::regtype[]::text[], prorettype::regtype::text
        FROM pg_proc WHERE pronamespace = 'pg_catalog'::regnamespace AND proname = ANY (%s)
        """,
        [names],
    ):
        for positions in itertools.combinations(range(len(types)), min(2, len(types))):
            for others in itertools.product(LIKELY_TYPES, repeat=len(positions)):
                replaced = dict(zip(positions, others, strict=True))
                arguments = [replaced.get(i, type_) for i, type_ in enumerate(types)]
                if not any(re.match('any|"any|internal|cstring', type_) for type_ in arguments):
                    usable = "oid" if re.match("any|internal|cstring", result) else result
                    signatures[f'"{name}"({", ".join(arguments)})'] = usable
    owner.execute("SET check_function_bodies = off")
    owner.execute(
        ";".join(
            f"CREATE FUNCTION shared.{signature} RETURNS {result} {TRAP}"
            for signature, result in signatures.items()
        )
    )


def plant_operators(owner):
    for left, right in itertools.product(LIKELY_TYPES, repeat=2):
        owner.execute(f"CREATE FUNCTION shared.trap({left}, {right}) RETURNS boolean {TRAP}")
        for name in ("=", "<>", "<", ">", "||"):
            owner.execute(
                f"CREATE OPERATOR shared.{name}"
                f" (leftarg = {left}, rightarg = {right}, function = shared.trap)"
            )


def plant_objects(owner, installation):
    """In the schema "shared", whatever the install and upgrade scripts could be led to call."""
    paths = (installation.sharedir / "extension").glob("sharded_counter--*.sql")
    names = {name for path in paths for name in re.findall(r"(\w+)\(", path.read_text())}
    assert "unnest" in names
    plant_functions(owner, sorted(names))
    plant_operators(owner)


def assert_planted_objects_unused(db):
    assert not db.rows(
        """
        WITH planted AS (SELECT oid FROM pg_proc WHERE proowner = 'keeper'::regrole
                         UNION ALL SELECT oid FROM pg_operator WHERE oprowner = 'keeper'::regrole)
        SELECT pg_describe_object(classid, objid, 0), pg_describe_object(refclassid, refobjid, 0)
        FROM pg_depend WHERE refobjid IN (TABLE planted) AND objid NOT IN (TABLE planted)
        """
    )
    db.execute("SELECT shared.sc_increment('a')")
    assert db.value("SELECT sum(bucket_rows) FROM shared.sc_status") == 1


def test_planted_objects_are_not_used(new_database, installation, db):
    db.execute("CREATE ROLE keeper LOGIN")
    target = new_database(extension=False, owner="keeper")
    owner = target.connect(user="keeper")
    owner.execute("CREATE SCHEMA shared")
    plant_objects(owner, installation)
    owner.execute("CREATE EXTENSION sharded_counter SCHEMA shared")
    assert_planted_objects_unused(target)

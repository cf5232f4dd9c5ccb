"""sc_stats against PostgreSQL's own aggregates, and its text and binary forms."""

import struct
from decimal import Decimal

import psycopg
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from support import raises_sqlstate

finite = st.builds(
    lambda digits, exponent: f"{digits}e{exponent}",
    st.integers(-20, 20) | st.integers(-(10**40), 10**40),
    st.integers(-3, 0) | st.integers(-300, 300),
)
special = st.sampled_from(["NaN", "Infinity", "-Infinity"])
samples = st.lists(finite, min_size=1, max_size=12) | st.lists(
    finite | special, min_size=1, max_size=4
)

STATE = "(SELECT sc_merge(x::sc_stats) FROM unnest(%s::numeric[]) x)"


@pytest.fixture
def connection(db):
    connection = db.connect()
    connection.execute("CREATE TEMP TABLE received (stats sc_stats)")
    return connection


def receive(connection, data):
    """Pass bytes through binary input, and return the value's text."""
    with connection.transaction(force_rollback=True):
        with connection.cursor().copy("COPY received FROM STDIN (FORMAT binary)") as copy:
            header = b"PGCOPY\n\xff\r\n\0" + bytes(8)
            copy.write(header + struct.pack("!hi", 1, len(data)) + data + b"\xff\xff")
        return connection.value("SELECT stats::text FROM received")


def send(connection, text):
    return connection.value("SELECT _sc_stats_send(%s::text::sc_stats)", [text])


def assert_usable(connection, text):
    """What was accepted can be read, merged, and restored from a dump."""
    assert receive(connection, send(connection, text)) == text
    merged = connection.value(
        "SELECT sc_merge(s)::text FROM unnest(%s::text::sc_stats[]) s", [f'{{"{text}",1}}']
    )
    connection.execute("SELECT sc_avg(%(s)s::sc_stats), sc_stddev(%(s)s::sc_stats)", {"s": merged})


def test_results_equal_the_aggregates_digit_for_digit(db):
    db.execute("CREATE TABLE t (k int PRIMARY KEY, stats sc_stats); SELECT sc_shard('t')")

    @given(samples, st.integers(0, 12))
    @example(["1.50", "1.5", "1.500"], 1)
    @example(["1e-700", "3e-700"], 1)
    @example(["1e3000", "3"], 1)
    def check(numbers, split):
        db.execute("DELETE FROM t")
        for part in (numbers[:split], numbers[split:]):
            db.execute("INSERT INTO t SELECT 1, unnest(%s::numeric[])", [part])
        # Which of 1.5 and 1.50 is the least is anybody's choice.
        assert db.rows(
            """SELECT sc_avg(stats)::text, sc_stddev(stats)::text, count, sum::text,
                      trim_scale(min)::text, trim_scale(max)::text FROM t, sc_summary(stats)"""
        ) == db.rows(
            """SELECT avg(x)::text, stddev(x)::text, count(x), sum(x)::text,
                      trim_scale(min(x))::text, trim_scale(max(x))::text
               FROM unnest(%s::numeric[]) x""",
            [numbers],
        )

    check()


def test_many_groups_of_each_integer_type_equal_the_aggregates(db):
    db.execute("SELECT setseed(0.5)")
    for kind, most in (("smallint", 3e4), ("integer", 2e9), ("bigint", 9e18)):
        compared, different = db.rows(
            f"""SELECT count(*), count(*) FILTER (WHERE ours <> theirs) FROM (
                    SELECT (sc_avg(sc_merge(x::sc_stats)),
                            sc_stddev(sc_merge(x::sc_stats)))::text AS ours,
                           (avg(x), stddev(x))::text AS theirs
                    FROM (SELECT i % 1000 AS g, (random() ^ 9 * {most})::{kind} AS x
                          FROM generate_series(1, 3000) i) raw
                    GROUP BY g) groups"""
        )[0]
        assert (compared, different) == (1000, 0), kind


def test_text_and_binary_round_trip(connection):
    @given(samples)
    def check(numbers):
        text, data = connection.rows(
            f"SELECT s::text, _sc_stats_send(s) FROM {STATE} state (s)", [numbers]
        )[0]
        assert text.startswith(f"({len(numbers)},")
        assert send(connection, text) == data
        assert receive(connection, data) == text

    check()


def test_binary_form_is_fixed_and_versioned(connection):
    def number(digit):
        return struct.pack("!ihhhhh", 10, 1, 0, 0, 0, digit)

    fields = struct.pack("!q", 2) + number(5) + number(13) + number(2) + number(3)
    assert send(connection, "(2,5,13,2,3)") == b"\x01" + fields
    with raises_sqlstate("22P03", "unsupported sc_stats version 2"):
        receive(connection, b"\x02" + fields)


@pytest.mark.parametrize(
    ("kind", "number", "message"),
    [
        ("float8", 2.5, "unsupported sc_stats version 64"),
        ("int8", 25, "unsupported sc_stats version 0"),
        ("numeric", 25, "unsupported sc_stats version 0"),
        ("int2", 300, "too short"),  # its first byte is the version
        ("int8", 2**56, "too short"),
    ],
)
def test_a_bare_number_in_binary_is_refused_with_its_cures(db, kind, number, message):
    db.execute("CREATE TABLE timings (k int PRIMARY KEY, s sc_stats); SELECT sc_shard('timings')")
    cursor = db.connect().cursor()

    def copy(form):
        with cursor.copy(f"COPY timings FROM STDIN (FORMAT {form})") as rows:
            rows.set_types(["int4", kind])
            rows.write_row((1, number))

    with raises_sqlstate("22P03", message) as caught:
        copy("binary")
    hint = caught.value.diag.message_hint
    assert "plain number" in hint and "COPY in text" in hint and "$1::numeric" in hint

    copy("text")
    cursor.execute("INSERT INTO timings VALUES (1, %b::numeric)", [number])
    assert db.rows("SELECT count, sum FROM timings, sc_summary(s)") == [(2, 2 * number)]


def test_impossible_states_are_refused(connection):
    for text, reason in {
        "": "invalid input syntax",
        "(2,5,13,2)": "invalid input syntax",
        "(2,5,13,2,3,4)": "invalid input syntax",
        "(2,5,13,2,3) x": "invalid input syntax",
        "(0,0,0,0,0)": "count must be positive",
        "(2,5,13,3,2)": "minimum must not exceed",
        "(2,5,-13,2,3)": "must not be negative",
        "(2,NaN,13,2,3)": "must be finite",
        "(2,7,13,2,3)": "average must lie between",
    }.items():
        with raises_sqlstate("22P02", reason):
            send(connection, text)


def test_any_text_is_taken_or_cleanly_refused(connection):
    field = st.sampled_from(["0", "1", "2", "-1", "2.5", "", "NaN", "inf", "1e200000", "9" * 20])

    @given(
        st.text("(),.-e 0123456789Na", max_size=20)
        | st.lists(field, min_size=4, max_size=6).map(lambda fields: f"({','.join(fields)})")
    )
    @example("( 2, 5, 13, 2, 3 ) ")
    def check(text):
        try:
            accepted = connection.value("SELECT %s::text::sc_stats::text", [text])
        except psycopg.DataError:
            return
        assert_usable(connection, accepted)

    check()


def test_damaged_bytes_are_taken_or_cleanly_refused(connection):
    sound = send(connection, "(3,11.5,107.25,-1,10)")

    def check(data):
        try:
            accepted = receive(connection, data)
        except (psycopg.DataError, psycopg.errors.ProtocolViolation):
            return False
        assert_usable(connection, accepted)
        return True

    assert not any(check(sound[:length]) for length in range(len(sound)))
    assert not check(sound + b"\0")

    @given(st.dictionaries(st.integers(0, len(sound) - 1), st.integers(0, 255), max_size=3))
    def damage(changes):
        check(bytes(changes.get(index, byte) for index, byte in enumerate(sound)))

    damage()


def test_drivers_read_the_base_types(db):
    db.execute(
        """CREATE TABLE t (k int PRIMARY KEY, n sc_count, total sc_sum, low sc_min, high sc_max,
                           first sc_earliest, last sc_latest, stats sc_stats);
           SELECT sc_shard('t')"""
    )
    db.execute(
        "INSERT INTO t (k, n, total, stats) VALUES (1, %s, %s, %s)", [2, Decimal("0.1"), 0.1]
    )
    cursor = db.execute("SELECT n, total, low, high, first, last FROM t")
    assert [column.type_display for column in cursor.description] == [
        *("int8", "numeric", "numeric", "numeric", "timestamptz", "timestamptz")
    ]
    assert db.rows("SELECT n, total, stats FROM t") == [(2, Decimal("0.1"), "(1,0.1,0.01,0.1,0.1)")]


def test_equality_is_that_of_the_five_figures(db):
    values = "(VALUES ('1'::sc_stats), ('1.00'), ('(1,1,1,1,1)'), ('(2,2,2,1,1)'), ('2'), ('NaN'))"
    groups = f"SELECT count(*) FROM {values} v (s) GROUP BY s ORDER BY 1"
    assert db.rows(groups) == [(1,), (1,), (1,), (3,)]
    assert db.value(f"SELECT count(*) FROM {values} a (s), {values} b (s) WHERE a.s = b.s") == 12
    assert not db.value("SELECT '1'::sc_stats = '2'::sc_stats")


BAD_TEXTS = {
    "x": "22P02",
    "(1,2": "22P02",
    "(x,1,1,1,1)": "22P02",
    "(1,1,1,1,x)": "22P02",
    "(0,1,1,1,1)": "22P02",
    "(99999999999999999999,1,1,1,1)": "22003",
    "1e100000": "22003",
    "(999999,1,1,1e131071,1e131071)": "22P02",
}


@pytest.mark.parametrize("text", BAD_TEXTS)
def test_bad_text_is_a_soft_error(db, installation, text):
    with raises_sqlstate(BAD_TEXTS[text]):
        db.execute("SELECT %s::sc_stats", [text])
    if installation.version >= 16:
        code = db.value("SELECT sql_error_code FROM pg_input_error_info(%s, 'sc_stats')", [text])
        assert code == BAD_TEXTS[text]


def test_copy_skips_bad_rows(db, need_version):
    need_version(17)
    db.execute("CREATE TABLE t (k text PRIMARY KEY, ms sc_stats); SELECT sc_shard('t')")
    with db.connect().cursor().copy("COPY t FROM STDIN (FORMAT csv, ON_ERROR ignore)") as copy:
        copy.write("a,1\nb,N/A\na,3\n")
    assert db.rows("SELECT k, sc_avg(ms) FROM t") == [("a", 2)]

"""A key type whose operator classes are written in SQL."""

OPERATORS = {"<": 1, "<=": 2, "=": 3, ">=": 4, ">": 5}


def key_type(comparing="0", hashing="0"):
    """Creates the type "tag".  The arguments are added to its functions' results."""
    operators = "".join(
        f"""CREATE FUNCTION tag_{number}(a tag, b tag) RETURNS bool IMMUTABLE STRICT
                RETURN tag_cmp(a, b) {operator} 0;
            CREATE OPERATOR {operator} (function = tag_{number}, leftarg = tag, rightarg = tag);"""
        for operator, number in OPERATORS.items()
    )
    return f"""
        CREATE TYPE tag AS (name text);
        CREATE FUNCTION tag_cmp(a tag, b tag) RETURNS int IMMUTABLE STRICT LANGUAGE sql
            RETURN bttextcmp(a.name COLLATE "C", b.name) + {comparing};
        CREATE FUNCTION tag_hash(a tag) RETURNS int IMMUTABLE STRICT LANGUAGE sql
            RETURN hashtext(a.name COLLATE "C") + {hashing};
        {operators}
        CREATE OPERATOR CLASS tag_ops DEFAULT FOR TYPE tag USING btree AS
            {", ".join(f"OPERATOR {n} {operator}" for operator, n in OPERATORS.items())},
            FUNCTION 1 tag_cmp(tag, tag);
        CREATE OPERATOR CLASS tag_hash_ops DEFAULT FOR TYPE tag USING hash AS
            OPERATOR 1 =, FUNCTION 1 tag_hash(tag);"""

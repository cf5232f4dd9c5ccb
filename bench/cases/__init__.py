"""Every case, in the order in which they run and are shown."""

from bench.cases import (
    asynchronous,
    growth,
    indexes,
    joins,
    managed,
    pending,
    quotas,
    scaling,
    stock,
    tracked,
    transactions,
    typed,
    writes,
)

CASES = {
    case.name: case
    for module in (
        writes,
        transactions,
        pending,
        growth,
        typed,
        tracked,
        joins,
        indexes,
        stock,
        quotas,
        asynchronous,
        scaling,
        managed,
    )
    for case in module.CASES
}

"""Every case, in the order in which they run and are shown."""

from bench.cases import (
    asynchronous,
    growth,
    indexes,
    pending,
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
        indexes,
        stock,
        asynchronous,
        scaling,
    )
    for case in module.CASES
}

"""Every case, in the order in which they run and are shown."""

from bench.cases import asynchronous, growth, stock, tracked, transactions, typed, writes

CASES = {
    case.name: case
    for module in (writes, transactions, growth, typed, tracked, stock, asynchronous)
    for case in module.CASES
}

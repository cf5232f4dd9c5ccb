"""The benchmarks, which bench/run starts.

cases/      what is measured, and the targets: start here
model.py    what a case is made of
trials.py   the ways to measure one contender once
server.py   the server of a case, and pgbench
results.py  running a case, and keeping what it gave in results/
report.py   the tables of figures.md; charts.py draws the charts of docs/performance.md
"""

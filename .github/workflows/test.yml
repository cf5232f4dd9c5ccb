name: Test

on:
  push:
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.pg }} ${{ matrix.command }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        pg: [15, 16, 17, 18]
        command: [pytest]
        include:
          - { pg: 18, command: --sanitize }
          - { pg: 18, command: --small-memory }
          - { pg: 18, command: packages }
          - { pg: 18, command: upgrade }
          - { pg: 18, command: fuzz }
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the upgrade test builds a released commit
      - name: Add the PostgreSQL project's apt repository
        run: sudo /usr/share/postgresql-common/pgdg/apt.postgresql.org.sh -y
      - run: scripts/test --pg ${{ matrix.pg }} ${{ matrix.command }}
        env:
          COPT: -Werror

  lint:
    # The formatter's output depends on its version.
    runs-on: ubuntu-24.04
    container: golang:bookworm
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12
      - run: scripts/lint

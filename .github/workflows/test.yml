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
          - { pg: 18, command: frameworks }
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

  docker:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    strategy:
      matrix:
        pg: [15, 18]
    steps:
      - uses: actions/checkout@v4
      - run: docker build --build-arg PG_MAJOR=${{ matrix.pg }} --tag counters .
      - run: docker run --detach --name counters --env POSTGRES_HOST_AUTH_METHOD=trust counters
      - name: Count
        run: |
          # The server that sets up the cluster has no TCP port, so this waits for the real one.
          until docker exec counters pg_isready --host localhost; do sleep 1; done
          sql() { docker exec counters psql -U postgres -XAtq -v ON_ERROR_STOP=1 -c "$1"; }
          sql 'CREATE EXTENSION sharded_counter'
          sql "SELECT sc_increment('a'), sc_increment('a', 41)"
          test "$(sql "SELECT sc_total('a')")" = 42

  lint:
    # The formatter's output depends on its version.
    runs-on: ubuntu-24.04
    container: golang:bookworm
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12
      - run: scripts/lint

EXTENSION = sharded_counter
MODULE_big = sharded_counter
PGFILEDESC = "sharded_counter - exact counters without a hot row"

OBJS = sharded_counter.o $(patsubst %.c,%.o,$(sort $(wildcard src/*.c src/*/*.c src/*/*/*.c)))
PG_CPPFLAGS = -Isrc

# The install script's parts, each after those it uses.
SQL_PARTS = \
	src/preamble.sql \
	src/read/read.sql \
	src/dml/dml.sql \
	src/typed/types.sql \
	src/typed/stats.sql \
	src/typed/shard.sql \
	src/named/named.sql \
	src/async/async.sql \
	src/track/track.sql \
	src/join/join.sql \
	src/stock/stock.sql \
	src/limit/limit.sql \
	src/quota/quota.sql \
	src/slot/slot.sql \
	src/throttle/throttle.sql \
	src/index/index.sql \
	src/monitor/status.sql \
	src/ddl/events.sql
EXTVERSION := $(shell sed -n "s/^default_version = '\(.*\)'$$/\1/p" $(EXTENSION).control)
INSTALL_SQL = $(EXTENSION)--$(EXTVERSION).sql

# The script from the last release is joined from parts too, until it is released itself.
UPGRADE_SQL = $(EXTENSION)--1.1--$(EXTVERSION).sql

# The version "sql" and its update are for managed/to_extension.sql.
ADOPT_SQL = $(EXTENSION)--sql--$(EXTVERSION).sql
DATA_built = $(INSTALL_SQL) $(UPGRADE_SQL) $(ADOPT_SQL)
DATA = $(wildcard src/$(EXTENSION)--*.sql src/$(EXTENSION)--*.control)

REGRESS = $(basename $(notdir $(sort $(wildcard sql/*.sql))))
REGRESS_OPTS = --load-extension=sharded_counter --encoding=UTF8 --no-locale

# JIT gains nothing from inlining these functions, and could not reach what they call.
override with_llvm = no

PG_CONFIG ?= pg_config
PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)

ifeq ($(PORTNAME), linux)
SHLIB_LINK += -Wl,--version-script=$(srcdir)/src/exports.map
endif

$(OBJS): $(wildcard src/*.h src/*/*.h src/*/*/*.h)

# The regression tests look at stored rows and stale counts, which upkeep would change.
installcheck: export PGOPTIONS += -c sharded_counter.compact_interval=0 -c sharded_counter.auto_repair=off

src/support/version.o: $(EXTENSION).control
src/support/version.o: override CPPFLAGS += -DSC_VERSION='"$(EXTVERSION)"'

$(INSTALL_SQL): $(SQL_PARTS)
	cat $^ > $@

$(UPGRADE_SQL): src/upgrade/00-preamble.sql src/limit/limit.sql $(sort $(wildcard src/upgrade/*.sql)) \
		src/slot/slot.sql src/throttle/throttle.sql src/join/join.sql
	cat $^ > $@

# The install script, for a schema that has the objects of the edition in SQL already.
$(ADOPT_SQL): $(INSTALL_SQL)
	sed -E -e '/^CREATE DOMAIN sc_(count|sum|min|max|earliest|latest) /d' \
		-e 's/^CREATE (TABLE) (sc_buckets )/CREATE \1 IF NOT EXISTS \2/' \
		-e 's/^CREATE (FUNCTION|PROCEDURE|AGGREGATE|VIEW) /CREATE OR REPLACE \1 /' $< > $@

# The release archive holds what is committed, under META.json's three-part version.
DIST = $(EXTENSION)-$(shell sed -n 's/^  "version": "\(.*\)",$$/\1/p' META.json)

.PHONY: dist
dist:
	git archive --prefix=$(DIST)/ --output=$(DIST).tar.gz HEAD

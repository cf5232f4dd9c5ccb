# The official postgres image, with the extension's files added.
ARG PG_MAJOR=18

FROM postgres:${PG_MAJOR} AS build
# The image decides the versions, and sets PG_MAJOR itself.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        gcc libc6-dev make "postgresql-server-dev-${PG_MAJOR}" \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY . .
RUN make install DESTDIR=/installed PG_CONFIG="/usr/lib/postgresql/${PG_MAJOR}/bin/pg_config"

FROM postgres:${PG_MAJOR}
COPY --from=build /installed/usr/ /usr/

# shellcheck shell=bash
# Set-up shared by the commands in scripts/: system packages, the choice of a
# PostgreSQL installation, and the Python environment.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
venv=$root/build/venv
supported_versions=(18 17 16 15)

export PYTHONPATH=$root/scripts${PYTHONPATH:+:$PYTHONPATH}

die() {
	echo "${0##*/}: $*" >&2
	exit 1
}

has() { command -v "$1" >/dev/null; }

has_apt() { has apt-get && has dpkg-query; }

is_installed() {
	[[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]
}

is_available() {
	[[ $(LC_ALL=C apt-cache policy "$1" 2>/dev/null) =~ Candidate:\ [0-9] ]]
}

as_root() {
	if ((EUID == 0)); then
		"$@"
	elif has sudo; then
		sudo "$@"
	else
		die "need root or sudo to run: $*"
	fi
}

update_package_lists() {
	[[ ${package_lists_updated-} ]] && return
	echo "Updating the package lists" >&2
	# One unreachable repository need not matter; installing fails if it does.
	as_root apt-get -qq update >&2 || true
	package_lists_updated=1
}

# Installs those of the packages that are missing.  A name that ends in "?" is
# passed over where the distribution does not carry it.  Does nothing without apt.
need_packages() {
	has_apt || return 0
	local wanted package missing=()
	for wanted; do
		package=${wanted%\?}
		is_installed "$package" && continue
		[[ $wanted == "$package" ]] && update_package_lists
		if [[ $wanted == "$package" ]] || is_available "$package"; then
			missing+=("$package")
		fi
	done
	((${#missing[@]})) || return 0
	update_package_lists
	echo "Installing with apt: ${missing[*]}" >&2
	as_root bash "$root/scripts/setup/apt-install" "${missing[@]}" >&2
}

need_commands() {
	local name
	for name; do
		has "$name" || die "$name is needed and was not found; please install it"
	done
}

# Prints the first of the given versions whose server apt has installed, or else
# the first it could install.
packaged_version() {
	local check version
	for check in is_installed is_available; do
		for version; do
			"$check" "postgresql-$version" && echo "$version" && return
		done
	done
	return 1
}

# need_postgres [PACKAGE...]
#
# Chooses the PostgreSQL to build against, and leaves the choice for
# harness/installation.py in PG_CONFIG or SC_CONDA_VERSION.  In order: the major
# version in $pg_version, PG_CONFIG, the pg_config on PATH, the distribution's.
# The packages are installed beside a packaged server, with NN for its version.
need_postgres() {
	local version='' bindir=''
	unset SC_CONDA_VERSION
	need_packages gcc libc6-dev make python3
	need_commands make python3

	if [[ ${pg_version-} ]]; then
		[[ " ${supported_versions[*]} " == *" $pg_version "* ]] ||
			die "--pg takes one of: ${supported_versions[*]}"
		has_apt && ! has pg_config && update_package_lists
		if ! version=$(packaged_version "$pg_version"); then
			has micromamba || die "PostgreSQL $pg_version is not packaged here;" \
				"install micromamba to get it from conda-forge, or set PG_CONFIG"
			export SC_CONDA_VERSION=$pg_version
			return
		fi
	else
		[[ -z ${PG_CONFIG-} ]] || has "$PG_CONFIG" || die "PG_CONFIG: cannot run $PG_CONFIG"
		bindir=$("${PG_CONFIG:-pg_config}" --bindir 2>/dev/null) || true
		if ! has_apt || [[ $bindir && $bindir != /usr/lib/postgresql/*/bin ]]; then
			[[ $bindir ]] || die "pg_config was not found; install PostgreSQL 15 or later" \
				"with its server headers, or set PG_CONFIG"
			return
		elif [[ ${PG_CONFIG-} ]]; then
			version=$(basename "${bindir%/bin}")
		elif ! version=$(packaged_version "${supported_versions[@]}"); then
			update_package_lists
			version=$(packaged_version "${supported_versions[@]}") ||
				die "this distribution has no PostgreSQL 15 to 18; add the PostgreSQL" \
					"project's apt repository, or set PG_CONFIG"
		fi
	fi
	need_packages "postgresql-$version" "postgresql-server-dev-$version" "${@//NN/$version}"
	export PG_CONFIG=/usr/lib/postgresql/$version/bin/pg_config
}

# Takes the options common to the commands off the front of their arguments, and
# leaves the rest in $args.
parse_common_options() {
	while (($#)); do
		case $1 in
		--pg)
			pg_version=${2:?--pg needs a version}
			shift
			;;
		--in-place) export SC_IN_PLACE=1 ;;
		--small-memory) export SC_SMALL_MEMORY=1 ;;
		--sanitize | --valgrind | --coverage) export SC_INSTRUMENT=${1#--} ;;
		-h | --help)
			sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"
			exit
			;;
		*) break ;;
		esac
		shift
	done
	# shellcheck disable=SC2034 # read by the caller
	args=("$@")
}

# Brings build/venv up to date with one dependency group of pyproject.toml.
need_python_group() {
	local stamp=$venv/$1.stamp
	cmp -s "$root/pyproject.toml" "$stamp" && "$venv/bin/python" -c '' && return
	need_commands python3
	python3 -c 'import ensurepip' 2>/dev/null || need_packages python3-venv ca-certificates
	mkdir -p "$root/build"
	(
		! has flock || flock 9
		cmp -s "$root/pyproject.toml" "$stamp" && "$venv/bin/python" -c '' && exit
		echo "Installing pyproject.toml's \"$1\" packages into build/venv" >&2
		"$venv/bin/python" -m pip --version &>/dev/null || python3 -m venv --clear "$venv"
		"$venv/bin/python" -m pip install --quiet 'pip>=25.1'
		"$venv/bin/python" -m pip install --quiet --group "$root/pyproject.toml:$1"
		cp "$root/pyproject.toml" "$stamp"
	) 9>"$root/build/venv.lock"
}

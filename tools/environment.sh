# shellcheck shell=bash
# Finds or creates the conda environments of environments/. Source it with $root set to the checkout.

root=${root:?}
cache=${RANKHERD_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/rankherd}
micromamba_release=2.3.3-0
micromamba_sha256=9496f94a8b78c536573c93d946ec9bba74bd9ff79ee55aaa4b546e30db8f511b

say() { printf 'rankherd: %s\n' "$*" >&2; }

die() {
  say "$@"
  exit 1
}

# Prints cpu or cuda.
flavour() {
  case ${RANKHERD_FLAVOUR:-auto} in
    cpu | cuda) echo "$RANKHERD_FLAVOUR" ;;
    auto) if compgen -G '/dev/nvidia[0-9]*' >/dev/null; then echo cuda; else echo cpu; fi ;;
    *)
      say "RANKHERD_FLAVOUR is '$RANKHERD_FLAVOUR'; it must be cpu, cuda or auto"
      exit 2
      ;;
  esac
}

# Prints the package specs of environment $1, one a line.
environment_specs() {
  local files=("$root/environments/$1.txt")
  case $1 in cpu | cuda | bundle) files+=("$root/environments/common.txt") ;; esac
  grep -hv '^#' "${files[@]}"
}

# The folder is named for its specs, so clones share it and a changed pin gets a new one.
environment_prefix() {
  local digest
  digest=$(environment_specs "$1" | sha256sum)
  echo "$cache/envs/$1-${digest:0:10}"
}

fetch_micromamba() {
  local url=https://github.com/mamba-org/micromamba-releases/releases/download/$micromamba_release/micromamba-linux-64
  local partial=$1.$$
  say "fetching micromamba $micromamba_release"
  mkdir -p "$(dirname "$1")"
  if curl -fsSL --connect-timeout 15 -o "$partial" "$url" 2>/dev/null &&
    sha256sum --check --status <<<"$micromamba_sha256  $partial"; then
    chmod +x "$partial" && mv "$partial" "$1"
  else
    rm -f "$partial"
    die "cannot fetch micromamba; install it (https://mamba.readthedocs.io) or conda, put it on PATH, and run this again"
  fi
}

# Prints the path of micromamba, mamba or conda.
package_manager() {
  local name fetched=$cache/bin/micromamba-$micromamba_release
  for name in micromamba mamba conda; do
    type -P "$name" && return
  done
  [ -x "$fetched" ] || fetch_micromamba "$fetched"
  echo "$fetched"
}

# Installs into $2 the specs of environment $1 that start with $3, for what conda-forge lacks.
pip_install() {
  local specs
  mapfile -t specs < <(environment_specs "$1" | sed -n "s/^$3//p")
  [ ${#specs[@]} = 0 ] ||
    "$2/bin/python" -m pip install --quiet --root-user-action=ignore "${@:4}" "${specs[@]}" >&2 ||
    die "installing the $1 environment failed; see the messages above"
}

# Creates environment $1 unless it is there, and prints its folder.
ensure_environment() {
  local prefix
  prefix=$(environment_prefix "$1")
  [ -e "$prefix/.complete" ] || (
    [ "$(uname -sm)" = "Linux x86_64" ] || die "only Linux on x86-64 is supported; this is $(uname -sm)"
    mkdir -p "$cache/envs"
    exec 9>"$cache/envs/.lock"
    flock 9
    [ -e "$prefix/.complete" ] && exit
    manager=$(package_manager) || exit
    mapfile -t specs < <(environment_specs "$1" | grep -v '^pip.*:')
    say "installing the $1 environment into $prefix (once; a few minutes)"
    rm -rf "$prefix"
    # The override lets the CUDA set install where no driver is visible, such as a login node.
    MAMBA_ROOT_PREFIX=${MAMBA_ROOT_PREFIX:-$cache/mamba} CONDA_OVERRIDE_CUDA=${CONDA_OVERRIDE_CUDA:-13.0} \
      "$manager" create --yes --prefix "$prefix" --override-channels --channel conda-forge "${specs[@]}" >&2 ||
      die "installing the $1 environment failed; see the messages above"
    pip_install "$1" "$prefix" pip:
    pip_install "$1" "$prefix" pip-alone: --no-deps
    touch "$prefix/.complete"
  ) || exit
  echo "$prefix"
}

# Makes malloc ask for huge pages, which spares a compiler many of its page faults.
use_huge_pages() { export GLIBC_TUNABLES=glibc.malloc.hugetlb=1${GLIBC_TUNABLES:+:$GLIBC_TUNABLES}; }

# Prints how many compilers to run at once. One takes up to 2 GiB.
compile_jobs() {
  if [ -n "${CMAKE_BUILD_PARALLEL_LEVEL:-}" ]; then
    echo "$CMAKE_BUILD_PARALLEL_LEVEL"
  else
    awk -v cores="$(nproc)" '/MemAvailable/ { n = int($2 / 2e6); print (n < 1 ? 1 : n < cores ? n : cores) }' /proc/meminfo
  fi
}

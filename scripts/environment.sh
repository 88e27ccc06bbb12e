# Sourced by ./run, ./run-tests and .ci/run. Keeps a virtual environment in step with the checkout.
#   QUENCH_VENV  where that environment is; .venv by default
#   PYTHON       the interpreter that makes it; python3 by default

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${QUENCH_VENV:-$root/.venv}
build=$root/build/release

export PATH=$venv/bin:$PATH
export PIP_DISABLE_PIP_VERSION_CHECK=1
# Left alone, pip and CMake call one compiler by two names, and ccache takes it for two.
export CXX=${CXX:-c++}
if command -v ccache >/dev/null; then
  # Relative paths let every checkout share the cache.
  export CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR=$root
fi
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}

stop() {
  echo "$1" >&2
  exit 2
}

# Runs the command that follows a name, and says how long it took.
stage() {
  local name=$1 start=$SECONDS
  "${@:2}"
  echo "== $name: $((SECONDS - start)) s"
}

make_environment() {
  [ -x "$venv/bin/pip" ] && return
  local python=${PYTHON:-python3}
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    stop "Quench needs Python 3.10 or later. Name one in PYTHON."
  "$python" -m venv "$venv" ||
    stop "Could not make $venv. On Debian and Ubuntu, install python3-venv and python3-dev."
}

# They stay in the environment, rather than in one of pip's own, so that later builds are partial.
install_build_requirements() {
  pip install --quiet 'pip>=23.1' build
  python - "$root" <<'PYTHON'
import subprocess, sys
from build import ProjectBuilder

builder = ProjectBuilder(sys.argv[1])
subprocess.check_call(["pip", "install", "--quiet", *builder.build_system_requires])
subprocess.check_call(["pip", "install", "--quiet", "pip", *builder.get_requires_for_build("wheel")])
PYTHON
}

# The extra `lint` alone, which needs no build.
install_linters() {
  make_environment
  sed -n 's/^lint = \[\(.*\)\]$/\1/p' "$root/pyproject.toml" | tr -d , | xargs pip install --quiet
}

# Shows the compiler's progress and pip's stages from the log that it reads.
show_progress() {
  sed -un -e 's/^ *\(\[[0-9]*\/[0-9]*\]\) Building CXX object .*\/\([^/]*\)\.cpp\.o$/\1 compiled \2/p' \
    -e 's/^Installing collected packages.*/Installing packages./p'
}

# Builds and installs Quench with the extras in $1, unless that is done and no source has changed.
install_quench() {
  local extras=${1:-} sources=(CMakeLists.txt pyproject.toml cmake include python src)
  local stamp=$build/installed$extras
  if [ -x "$venv/bin/quench" ] && [ -f "$stamp" ] &&
    [ -z "$(cd "$root" && find "${sources[@]}" -newer "$stamp" -print -quit)" ]; then
    return
  fi
  command -v "$CXX" >/dev/null ||
    stop "Quench needs a C++20 compiler. On Debian and Ubuntu, install g++."

  echo "Building Quench into $venv. The first time, this takes a few minutes." >&2
  mkdir -p "$build"
  touch "$stamp.started"
  make_environment
  install_build_requirements
  local log=$build/install.log
  if ! pip install --verbose --no-build-isolation --config-settings build-dir="$build" \
    "$root$extras" 2>&1 | tee "$log" | show_progress >&2; then
    grep -m 20 'error' "$log" >&2 || true
    stop "The build failed. All its messages are in $log."
  fi
  mv "$stamp.started" "$stamp"
}

# Unpacks Debian's headless Chromium in the environment, with the libraries that the system lacks.
# Needs no root. On other systems, the tests that need a browser say so and skip.
install_browser() {
  local name=chromium-headless-shell folder=$venv/browser
  if command -v "$name" >/dev/null || command -v chromium >/dev/null; then return; fi
  grep -qs '^ID=debian' /etc/os-release || return 0
  local apt=(apt-get -qq -o Dir::State::Lists="$folder/lists" -o Dir::Cache="$folder/cache"
    -o Debug::NoLocking=1 -o APT::Sandbox::User=root --no-install-recommends)
  mkdir -p "$folder/lists/partial" "$folder/cache/archives/partial"
  "${apt[@]}" update || true  # One unreachable source fails it, yet the package may be in another.

  echo "Downloading $name for the tests." >&2
  "${apt[@]}" install --download-only --yes "$name" fonts-dejavu-core
  for archive in "$folder"/cache/archives/*.deb; do dpkg -x "$archive" "$folder"; done
  rm -r "$folder/lists" "$folder/cache"
  install "$root/scripts/browser.sh" "$venv/bin/$name"
}

# Sourced by .ci/run and .ci/slow. What is dear to make is kept outside the checkout, so that the
# next run redoes only what changed, even in a fresh clone.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

kept=${XDG_CACHE_HOME:-$HOME/.cache}/quench-ci
export QUENCH_VENV=${QUENCH_VENV:-$kept/venv}
# The first Python with the stable ABI that wheels are built for.
if [ -z "${PYTHON:-}" ] && prefix=$(pyenv prefix 3.12 2>/dev/null); then
  export PYTHON=$prefix/bin/python3
fi

missing=()
# Older versions of clang-tidy cannot read <ranges>, and spend most of their time in system headers.
for tool in g++ ccache clang-format clang-tidy-22; do
  command -v "$tool" >/dev/null || missing+=("$tool")
done
if [ ${#missing[@]} -gt 0 ]; then
  apt-get update -qq
  apt-get install -qq -y "${missing[@]}"
fi

source scripts/environment.sh

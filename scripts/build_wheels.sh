#!/usr/bin/env bash
# Makes manylinux_2_28 wheels in dist/, for this machine's processor and the given Pythons.
# Needs micromamba, and Debian or Ubuntu, whose packages of the C++ libraries CMake unpacks.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
cd "$root"
[ $# -gt 0 ] || set -- 3.10 3.11 3.12 # The last serves all later ones.
command -v micromamba >/dev/null || stop "This needs micromamba, for conda-forge's compiler."

work=$root/build/wheels
machine=$(uname -m)
platform=linux-${machine#x86_}

from_conda_forge() {
  [ -d "$work/$1" ] ||
    micromamba create --quiet --yes --prefix "$work/$1" --override-channels -c conda-forge "${@:2}"
}

# A compiler for C++20 whose programs run on glibc 2.28, and on the libstdc++ of that time.
make_compiler() {
  from_conda_forge compiler "gxx_impl_$platform=12" "sysroot_$platform=2.28"
  from_conda_forge oldest --no-deps libstdcxx-ng=7
  export CXX=$work/compiler/bin/$machine-conda-linux-gnu-g++
  # conda-forge's would write its own folder into each program's search path.
  sed -i "s|-rpath $work/compiler/lib||" "$("$CXX" -print-file-name=specs)"
  # libquench.so throws to its caller, so the two must share one C++ library. As with Red Hat's
  # toolsets, only what the oldest one lacks is linked statically.
  mkdir -p "$work/link"
  echo "INPUT($work/oldest/lib/libstdc++.so.6 libstdc++.a)" >"$work/link/libstdc++.so"
  export LDFLAGS=-L$work/link
}

# In one folder for all the Pythons, so that ccache compiles all but the module once.
install_tools() {
  from_conda_forge tools python=3.10 pip
  export PATH=$work/tools/bin:$PATH PYTHONPATH=$work/requirements
  pip install --quiet auditwheel patchelf cmake ninja tomli
  local install=(pip install --quiet --upgrade --target "$PYTHONPATH" --requirement /dev/stdin)
  python -c 'import sys, tomli
print(*tomli.load(sys.stdin.buffer)["build-system"]["requires"], sep="\n")' <pyproject.toml |
    "${install[@]}"
  (cd scripts && python -c 'import build_backend as b; print(*b.CUDA_WHEELS, *b.CUDNN_WHEELS, sep="\n")') |
    "${install[@]}" --no-deps
}

build_wheel() {
  from_conda_forge "python$1" "python=$1" pip
  rm -rf "$work/unchecked"
  # The system's headers and libraries are those of its own glibc.
  "$work/python$1/bin/python" -m pip wheel --no-deps --no-build-isolation . \
    --wheel-dir "$work/unchecked" --config-settings build-dir="$work/build$1" \
    --config-settings cmake.define.CMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF \
    --config-settings cmake.define.CMAKE_LIBRARY_ARCHITECTURE="$machine-linux-gnu"
  auditwheel repair --plat "manylinux_2_28_$machine" --only-plat --wheel-dir dist \
    "$work"/unchecked/*.whl
}

stage compiler make_compiler
stage tools install_tools
for version; do
  stage "Python $version" build_wheel "$version"
done

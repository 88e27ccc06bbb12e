#!/usr/bin/env bash
# Cross-compiles Quench for 64-bit Arm with the headers of CUDA 12.2, the oldest of JetPack 6, and
# runs the core's tests under qemu-user. For Debian, with g++-aarch64-linux-gnu and qemu-user.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
cd "$root"
make_environment
[ -f "$build/CMakeCache.txt" ] || install_build_requirements

folder=$root/build/aarch64
cuda=$folder/cuda
if [ ! -d "$cuda" ]; then
  pip install --quiet --no-deps --target "$cuda" nvidia-cuda-cccl-cu12 \
    nvidia-{cuda-runtime,cuda-nvcc,cuda-nvrtc,nvtx}-cu12'==12.2.*'
fi

# The libraries that are linked. They go where CMake unpacks those that it misses.
packages=$folder/packages
if [ ! -d "$packages/root" ]; then
  mkdir -p "$packages/lists/partial" "$packages/cache/archives/partial"
  apt=(apt-get -qq -o Dir::State::Lists="$packages/lists" -o Dir::Cache="$packages/cache"
    -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State::Status=/dev/null
    -o Debug::NoLocking=1 -o APT::Sandbox::User=root)
  "${apt[@]}" update || true # One unreachable source fails it, yet the packages may be in another.
  (cd "$packages" && "${apt[@]}" download libgtest-dev libgmock-dev libminizip-dev zlib1g-dev)
  for archive in "$packages"/*.deb; do dpkg -x "$archive" "$packages/root"; done
fi

# Unoptimised, as compiling takes far longer than the tests. The SIMD kernels keep their -O3.
cmake -S . -B "$folder" -G Ninja --log-level=WARNING -DPython_EXECUTABLE="$venv/bin/python" \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
  -DCMAKE_CROSSCOMPILING_EMULATOR='qemu-aarch64;-cpu;cortex-a76;-L;/usr/aarch64-linux-gnu' \
  -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG=-O0 -DQUENCH_UNITY=ON \
  -DCMAKE_PREFIX_PATH="$build/packages/root/usr" \
  -DCMAKE_INCLUDE_PATH="$(printf '%s;' "$cuda"/nvidia/*/include)"
tests=(base ir runtime cpu engine)
cmake --build "$folder" --target "${tests[@]/%/_tests}" quench
# QEMU cannot start threads in a forked child, and would take long over the random graphs.
export GTEST_FILTER='-ParallelFor.WorksInAForkedChild:RandomGraphs.*'
ctest --test-dir "$folder" --parallel "$(nproc)" --output-on-failure \
  --tests-regex "^($(IFS='|' && echo "${tests[*]}"))\$"

#!/usr/bin/env bash
# scripts/fuzz.sh [SECONDS [TARGET...]] runs each target of fuzz/ for that long; 600 by default.
# Needs Clang 16 or later with its runtime, which FUZZ_CXX may name. Findings go to build/fuzz.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
cd "$root"
seconds=${1:-600}
targets=("${@:2}")
[ ${#targets[@]} -gt 0 ] || targets=(onnx plan cache npy flags)
compiler=${FUZZ_CXX:-$(command -v clang++-22 || echo clang++)}
command -v "$compiler" >/dev/null ||
  stop "Fuzzing needs Clang. On Debian, install clang-22 and libclang-rt-22-dev."
install_quench '[test,lint]'

folder=build/fuzz
cmake -S . -B "$folder" -G Ninja --log-level=WARNING -DPython_EXECUTABLE="$venv/bin/python" \
  -DCMAKE_PREFIX_PATH="$build/packages/root/usr" -DCMAKE_CXX_COMPILER="$compiler" \
  -DQUENCH_TESTS=OFF -DQUENCH_FUZZ=ON -DQUENCH_SANITIZE=address,undefined,fuzzer-no-link \
  -DQUENCH_UNSANITIZED='quench_cuda;quench_codegen'
cmake --build "$folder" --target "${targets[@]/#/fuzz_}"
python fuzz/seeds.py "$folder/corpus"

export ASAN_OPTIONS=allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 QUENCH_THREADS=1
for target in "${targets[@]}"; do
  # The sanitizers take tens of times the time, and several times the memory, of a usual build.
  "$folder/fuzz/fuzz_$target" "$folder/corpus/$target" -max_total_time="$seconds" -timeout=120 \
    -rss_limit_mb=6000 -artifact_prefix="$folder/$target-"
done

#!/usr/bin/env bash
# Runs the C++ tests under AddressSanitizer and UndefinedBehaviorSanitizer, and then those with
# threads under ThreadSanitizer. With --core: only the first, and not for the back ends.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
cd "$root"
make_environment
[ -f "$build/CMakeCache.txt" ] || install_build_requirements

# Arguments: a build folder, the sanitizers, the targets to leave as they are, and the tests.
run_tests() {
  local folder=build/$1 sanitizers=$2 exempt=$3 tests=("${@:4}")
  cmake -S . -B "$folder" -G Ninja --log-level=WARNING -DPython_EXECUTABLE="$venv/bin/python" \
    -DCMAKE_PREFIX_PATH="$build/packages/root/usr" \
    -DQUENCH_UNITY=ON -DQUENCH_SANITIZE="$sanitizers" -DQUENCH_UNSANITIZED="$exempt"
  cmake --build "$folder" --target "${tests[@]/%/_tests}"
  ctest --test-dir "$folder" --parallel "$(nproc)" --output-on-failure \
    --tests-regex "^($(IFS='|' && echo "${tests[*]}"))\$"
}

# Tests ask for more memory than there is, and expect an error. One starts threads after a fork.
export ASAN_OPTIONS=allocator_may_return_null=1
export TSAN_OPTIONS=allocator_may_return_null=1:die_after_fork=0
export UBSAN_OPTIONS=print_stacktrace=1

core=(base shape onnx ir import runtime engine nvinfer cli)
case ${1:-} in
--core)
  # What is exempt is compiled as for ./run-tests, so ccache has it.
  run_tests address address,undefined 'quench_cpu;quench_cuda;quench_codegen' "${core[@]}"
  ;;
'')
  run_tests address address,undefined '' "${core[@]}" passes schedule cpu codegen cuda
  run_tests thread thread 'quench_cuda;quench_codegen' base runtime cpu engine
  ;;
*) stop "usage: $0 [--core]" ;;
esac

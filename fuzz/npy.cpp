// NumPy's .npy and .npz files.

#include "cli/npy.h"

#include "cli/npz.h"
#include "fuzzing.h"

void quench::fuzzing::try_input(const Bytes& input) {
  const auto read_ends = [](const Tensor& tensor) {
    if (tensor.size() == 0) return;
    tensor.get(0);
    tensor.get(tensor.size() - 1);
  };
  allowing_refusal([&] { read_ends(cli::parse_npy(input)); });
  allowing_refusal([&] {
    for (const auto& [name, tensor] : cli::parse_npz(input)) read_ends(tensor);
  });
}

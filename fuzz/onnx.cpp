// An ONNX file, from reading to a compiled engine.

#include "fuzzing.h"

void quench::fuzzing::try_input(const Bytes& input) {
  allowing_refusal([&] {
    const Model model = Model::parse({input.data(), input.size()});
    Engine::build(model, on_cpu()).serialize();
  });
}

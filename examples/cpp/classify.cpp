// Compiles ../classifier.onnx to a plan, opens that plan, and classifies two images.

#include <quench/quench.h>

#include <algorithm>
#include <iostream>
#include <vector>

namespace {

void compile(const char* model, const char* plan) {
  quench::BuildOptions options;
  options.precision = quench::Precision::fp16;
  const quench::ShapeRange batches = {
      {1, 3, 32, 32}, {2, 3, 32, 32}, {8, 3, 32, 32}};  // min, opt, max
  options.profiles = {{{"images", batches}}};
  quench::Engine::build(quench::Model::read(model), options).save(plan);
}

void classify(const char* plan) {
  const quench::Engine engine = quench::Engine::load(plan);

  // A black image, then a white one.
  std::vector<float> pixels(3 * 32 * 32, -1);
  pixels.resize(2 * pixels.size(), 1);
  const std::vector<quench::Array> outputs =
      engine.run({{"images", {quench::DType::f32, {2, 3, 32, 32}, pixels.data()}}});

  const quench::Array& result = outputs.front();
  const int64_t classes = result.shape[1];
  for (int64_t image = 0; image < result.shape[0]; ++image) {
    const float* row = static_cast<const float*>(result.data) + image * classes;
    const float* best = std::max_element(row, row + classes);
    std::cout << "class " << best - row << " with probability " << *best << '\n';
  }
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) {
    std::cerr << "usage: classify MODEL PLAN\n";
    return 2;
  }
  try {
    compile(arguments[1], arguments[2]);
    classify(arguments[2]);
  } catch (const quench::Error& error) {
    std::cerr << "classify: " << error.what() << '\n';
    return 2;
  }
}

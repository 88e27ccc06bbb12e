#include <gtest/gtest.h>

#include <protozero/pbf_writer.hpp>

#include "base/expect_error.h"
#include "base/files.h"
#include "base/limits.h"
#include "base/scratch_folder.h"
#include "onnx/fields.h"
#include "onnx/model.h"

namespace quench::onnx {
namespace {

namespace fs = std::filesystem;
using protozero::pbf_writer;

std::vector<double> elements(const Tensor& tensor) {
  std::vector<double> values;
  for (int64_t i = 0; i < tensor.size(); ++i) values.push_back(to_double(tensor.get(i)));
  return values;
}

Model read(std::string_view content) { return read_model(Bytes::copy_of(content), std::nullopt); }

Model sample_model() {
  Graph branch{.name = "branch", .outputs = {{.name = "inner"}}};
  branch.initializers.push_back({"inner", Tensor::filled(DType::i64, {100}, int64_t{7})});
  Model model{.ir_version = 9, .opsets = {{"", 18}, {"own", 1}}, .metadata = {{"author", "me"}}};
  model.graph.inputs = {{"x", ValueInfo::Kind::tensor, DType::f16, {{{-1, "batch"}, {0}, {}}}},
                        {"scalar", ValueInfo::Kind::tensor, DType::f32, std::vector<Dimension>{}}};
  model.graph.outputs = {{.name = "y"}};
  model.graph.initializers.push_back({"w", Tensor::filled(DType::f32, {10, 20}, 1.5)});
  model.graph.nodes.push_back(
      {.name = "first",
       .op_type = "Own",
       .domain = "own",
       .inputs = {"x", "", "w"},
       .outputs = {"y"},
       .attributes = {{.name = "list", .type = Attribute::Type::integers, .integers = {-1, 2}},
                      {.name = "body", .type = Attribute::Type::graph, .graphs = {branch}}}});
  model.functions.push_back({.name = "Own", .domain = "own", .opsets = {{"", 17}}});
  return model;
}

/// A file whose graph has one field, which `write` fills.
std::string file_with(uint32_t graph_field, const std::function<void(pbf_writer&)>& write) {
  std::string file;
  pbf_writer model(file);
  model.add_int64(field::model::ir_version, 9);
  pbf_writer(model, field::model::opset).add_int64(field::opset::version, 18);
  {
    pbf_writer graph(model, field::model::graph);
    pbf_writer content(graph, graph_field);
    write(content);
  }
  return file;
}

void describe(pbf_writer& tensor, DType dtype, int64_t length) {
  tensor.add_int64(field::tensor::dims, length);
  tensor.add_int32(field::tensor::dtype, static_cast<int>(dtype));
  tensor.add_string(field::tensor::name, "w");
}

std::string file_with_integers(DType dtype, int64_t length, const std::vector<int32_t>& values) {
  return file_with(field::graph::initializer, [&](pbf_writer& tensor) {
    describe(tensor, dtype, length);
    tensor.add_packed_int32(field::tensor::int32s, values.begin(), values.end());
  });
}

std::string file_with_external(const std::string& location, const std::string& offset = "1") {
  return file_with(field::graph::initializer, [&](pbf_writer& tensor) {
    describe(tensor, DType::u8, 2);
    for (const auto& [key, value] :
         {std::pair{"location", location}, std::pair{"offset", offset}}) {
      pbf_writer entry(tensor, field::tensor::external);
      entry.add_string(field::entry::key, key);
      entry.add_string(field::entry::value, value);
    }
    tensor.add_int32(field::tensor::location, 1);
  });
}

Tensor weight_of(const Model& model) { return model.graph.initializers.at(0).tensor; }

TEST(Onnx, AModelSurvivesWritingAndReading) {
  const Bytes file = write_model(sample_model());
  const Model model = read_model(file, std::nullopt);
  EXPECT_EQ(write_model(model).text(), file.text());
  EXPECT_EQ(model.graph.inputs[0].shape->at(0).name, "batch");
  EXPECT_EQ(model.graph.inputs[0].shape->at(1).size, 0);
  EXPECT_EQ(model.graph.inputs[0].shape->at(2).size, -1);
  EXPECT_TRUE(model.graph.inputs[1].shape && model.graph.inputs[1].shape->empty());
  EXPECT_FALSE(model.graph.outputs[0].shape);
  EXPECT_EQ(model.graph.nodes[0].inputs, sample_model().graph.nodes[0].inputs);
  EXPECT_EQ(model.graph.nodes[0].attributes[0].integers, Dims({-1, 2}));
  EXPECT_EQ(model.functions.at(0).opsets.at(""), 17);
}

TEST(Onnx, WeightsAreCopiedOnlyWhenAskedFor) {
  const Bytes file = write_model(sample_model());
  Model model = read_model(file, std::nullopt);
  const auto is_in_file = [&] {
    const std::byte* data = weight_of(model).bytes.data();
    return data >= file.data() && data < file.data() + file.size();
  };
  EXPECT_TRUE(is_in_file());
  own_weights(model);
  EXPECT_FALSE(is_in_file());
  EXPECT_EQ(write_model(model).text(), file.text());
}

TEST(Onnx, SplittingKeepsLargeTensorsOutOfTheGraph) {
  SplitModel split = split_model(sample_model());
  EXPECT_EQ(split.weights.size(), 2);
  EXPECT_LT(split.graph.size(), 400);
  EXPECT_EQ(write_model(join_model(split)).text(), write_model(sample_model()).text());
  split.weights.pop_back();
  EXPECT_ERROR(join_model(split), "weights are missing");
}

TEST(Onnx, AnInputWithAnInitializerIsAWeight) {
  Model model = sample_model();
  model.graph.inputs.push_back({.name = "w"});
  EXPECT_EQ(read(write_model(model).text()).graph.inputs.size(), 2);
}

TEST(Onnx, TypedFieldsHoldNarrowElements) {
  const auto values = [](DType dtype, const std::vector<int32_t>& stored) {
    return elements(weight_of(read(file_with_integers(dtype, 2, stored))));
  };
  EXPECT_EQ(values(DType::i8, {-3, 4}), std::vector({-3.0, 4.0}));
  EXPECT_EQ(values(DType::f16, {0x3c00, 0xc000}), std::vector({1.0, -2.0}));
  EXPECT_EQ(weight_of(read(file_with_integers(DType::boolean, 1, {5}))).bytes.text(), "\x01");
  EXPECT_ERROR(read(file_with_integers(DType::i32, 3, {1})), "tensor \"w\": it has 4 bytes");
  EXPECT_ERROR(read(file_with_integers(DType::i32, -1, {})), "tensor \"w\"");
}

TEST(Onnx, SparseTensorsBecomeDense) {
  const auto file_with_index = [](int64_t index) {
    return file_with(field::graph::sparse_initializer, [&](pbf_writer& sparse) {
      sparse.add_int64(field::sparse_tensor::dims, 3);
      pbf_writer values(sparse, field::sparse_tensor::values);
      describe(values, DType::f32, 1);
      values.add_float(field::tensor::floats, 2.5F);
      values.commit();
      pbf_writer indices(sparse, field::sparse_tensor::indices);
      describe(indices, DType::i64, 1);
      indices.add_int64(field::tensor::int64s, index);
    });
  };
  EXPECT_EQ(elements(weight_of(read(file_with_index(1)))), std::vector({0.0, 2.5, 0.0}));
  EXPECT_ERROR(read(file_with_index(3)), "index 3 is out of range");
}

TEST(Onnx, OtherFilesAreNamedForWhatTheyAre) {
  EXPECT_ERROR(read(""), "it is empty");
  EXPECT_ERROR(read("version https://git-lfs.github.com/spec/v1\noid sha256:0"), "git lfs pull");
  EXPECT_ERROR(read("\n<!DOCTYPE html><html></html>"), "web page");
  EXPECT_ERROR(read("\xef\xbb\xbf<html>"), "web page");
  EXPECT_ERROR(read("\x80\x05\x95"), "pickle");
  EXPECT_ERROR(read("PK\x03\x04 archive/data.pkl"), "torch.onnx.export");
  EXPECT_ERROR(read("some plain text"), "not an ONNX file");
}

TEST(Onnx, ATruncatedFileIsCalledSo) {
  Model model = sample_model();
  model.opsets.erase("own");
  model.metadata.clear();
  model.functions.clear();
  const Bytes file = write_model(model);
  for (size_t length = 1; length < file.size(); ++length) {
    EXPECT_ERROR(read(file.text().substr(0, length)), "truncated") << length;
  }
}

TEST(Onnx, DamageIsRefusedOrHarmless) {
  const SplitModel whole = split_model(sample_model());
  int refused = 0;
  for (size_t bit = 0; bit < whole.graph.size() * 8; ++bit) {
    const SplitModel damaged{Bytes::copy_of(whole.graph.text()), whole.weights};
    damaged.graph.mutable_data()[bit / 8] ^= std::byte{1} << (bit % 8);
    try {
      join_model(damaged);
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 0);
}

TEST(Onnx, SubgraphsMayNotNestWithoutEnd) {
  Model model = sample_model();
  for (int depth = 0; depth < 40; ++depth) {
    const Attribute body{.name = "body", .type = Attribute::Type::graph, .graphs = {model.graph}};
    model.graph = {.nodes = {{.op_type = "Loop", .attributes = {body}}}};
  }
  EXPECT_ERROR(read(write_model(model).text()), "nest more than");
}

std::string repeated(std::string_view text, size_t count) {
  std::string result;
  while (count-- > 0) result += text;
  return result;
}

TEST(Onnx, NodesAndAxesAreLimited) {
  std::string file = "\x08\x09";
  pbf_writer(file).add_message(field::model::graph, repeated({"\x0a\x00", 2}, limits::nodes + 1));
  EXPECT_ERROR(read(file), "more than 500000 nodes");

  Model model = sample_model();
  model.graph.inputs[0].shape->resize(limits::rank + 1);
  EXPECT_ERROR(read(write_model(model).text()), "more than 64 axes");
  model = sample_model();
  model.graph.initializers[0].tensor.dims.resize(limits::rank + 1, 1);
  EXPECT_ERROR(read(write_model(model).text()), "more than 64 axes");
}

TEST(Onnx, ASparseTensorCannotClaimAllMemory) {
  const std::string file = file_with(field::graph::sparse_initializer, [](pbf_writer& sparse) {
    sparse.add_int64(field::sparse_tensor::dims, 1 << 28);
    pbf_writer values(sparse, field::sparse_tensor::values);
    describe(values, DType::f32, 0);
  });
  EXPECT_ERROR(read(file), "over 384 MiB");
}

TEST(Onnx, TensorsMayShareTheirBytesButNotWithoutEnd) {
  const auto share = [](size_t count) {
    Model model = sample_model();
    const Tensor weight = Tensor::allocate(DType::u8, {1 << 20});
    model.graph = {.initializers = std::vector<Initializer>(count, {"w", weight})};
    return join_model(split_model(model));
  };
  EXPECT_EQ(share(4).graph.initializers.size(), 4);
  EXPECT_ERROR(share(400), "over 384 MiB");
}

class ExternalData : public testing::Test {
 protected:
  void SetUp() override {
    make_folder(home_);
    write_file(scratch_ / "elsewhere", "abc");
    write_file(home_ / "weights", "abc");
  }

  std::string weight(const std::string& location, const std::string& offset = "1") const {
    write_file(home_ / "model.onnx", file_with_external(location, offset));
    return std::string(weight_of(read_model(home_ / "model.onnx")).bytes.text());
  }

  ScratchFolder scratch_;
  fs::path home_ = scratch_ / "snapshots" / "main";
};

TEST_F(ExternalData, IsReadFromBesideTheModel) {
  EXPECT_EQ(weight("weights"), "bc");
  EXPECT_EQ(
      weight_of(read_model(Bytes::copy_of(file_with_external("weights")), home_)).bytes.text(),
      "bc");
  EXPECT_ERROR(read(file_with_external("weights")), "give the model's path");
  EXPECT_ERROR(weight("absent"), "\"absent\" is missing");
  EXPECT_ERROR(weight("weights", "2"), "truncated");
  EXPECT_ERROR(weight("weights", "-1"), "in place of a number");
}

TEST_F(ExternalData, AFailedDownloadIsNotTakenForWeights) {
  write_file(home_ / "weights", "version https://git-lfs.github.com/spec/v1");
  EXPECT_ERROR(weight("weights"), "git lfs pull");
  write_file(home_ / "weights", "<!DOCTYPE html><title>Not found</title>");
  EXPECT_ERROR(weight("weights"), "web page");
  write_file(home_ / "weights", "<{ ");
  EXPECT_EQ(weight("weights"), "{ ");
}

TEST_F(ExternalData, MayNotLeaveTheFolder) {
  fs::create_symlink(scratch_ / "elsewhere", home_ / "link");
  EXPECT_ERROR(weight("../../elsewhere"), "not inside the model's folder");
  EXPECT_ERROR(weight(scratch_ / "elsewhere"), "not inside the model's folder");
  EXPECT_ERROR(weight("link"), "leaves the model's folder");
  EXPECT_ERROR(weight("."), "not a file");
}

TEST_F(ExternalData, MayBeALinkWithinAHuggingFaceCache) {
  make_folder(scratch_ / "blobs");
  write_file(scratch_ / "blobs" / "0123", "xyz");
  fs::create_symlink("../../blobs/0123", home_ / "link");
  EXPECT_EQ(weight("link"), "yz");
}

}  // namespace
}  // namespace quench::onnx

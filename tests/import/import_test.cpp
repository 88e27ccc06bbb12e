#include "import/import.h"

#include <gtest/gtest.h>

#include "base/expect_error.h"
#include "ir/reference.h"
#include "ir/verify.h"
#include "onnx/model.h"

namespace quench {
namespace {

using onnx::Attribute;
using Names = std::vector<std::string>;
constexpr int64_t dynamic = -1;

Attribute integer(std::string name, int64_t value) {
  return {.name = std::move(name), .type = Attribute::Type::integer, .integers = {value}};
}

/// A subgraph of one node, whose output is named like the attribute.
Attribute branch(const std::string& name, std::string op_type, Names inputs) {
  const onnx::Node node{
      .op_type = std::move(op_type), .inputs = std::move(inputs), .outputs = {name}};
  return {.name = name,
          .type = Attribute::Type::graph,
          .graphs = {{.outputs = {{.name = name}}, .nodes = {node}}}};
}

/// Builds a model whose output is "y".
class Import : public testing::Test {
 protected:
  void input(std::string name, const Dims& dims, DType dtype = DType::f32) {
    std::vector<onnx::Dimension> shape;
    for (const int64_t size : dims) shape.push_back({size});
    model_.graph.inputs.push_back({std::move(name), onnx::ValueInfo::Kind::tensor, dtype, shape});
  }

  void integers(std::string name, const Dims& values) {
    model_.graph.initializers.push_back(
        {std::move(name), Tensor::of_integers({std::ssize(values)}, values)});
  }

  onnx::Node& node(const std::string& output, std::string op_type, Names inputs,
                   std::vector<Attribute> attributes = {}) {
    return model_.graph.nodes.emplace_back(onnx::Node{.name = "make_" + output,
                                                      .op_type = std::move(op_type),
                                                      .inputs = std::move(inputs),
                                                      .outputs = {output},
                                                      .attributes = std::move(attributes)});
  }

  const Graph& graph(const ImportOptions& options = {}) {
    flow_ = import_model(model_, options);
    if (flow_->actions().empty()) verify(flow_->graph);
    return flow_->graph;
  }

  double run(float x) {
    return to_double(evaluate_graph(graph(), {Tensor::of_floats({}, {x})})[0].get(0));
  }

  onnx::Model model_{.opsets = {{"", 18}}, .graph = {.outputs = {{.name = "y"}}}};

 private:
  std::unique_ptr<ControlFlow> flow_;
};

TEST_F(Import, ShapeArithmeticLeavesNoNodes) {
  input("x", {dynamic, 6, dynamic});
  integers("rest", {-1, 2});
  node("batch", "Shape", {"x"}, {integer("end", 1)});
  node("shape", "Concat", {"batch", "rest"}, {integer("axis", 0)});
  node("y", "Reshape", {"x", "shape"});
  const Graph& result = graph();
  EXPECT_EQ(to_string(result.outputs[0].value->shape),
            to_string(Shape{result.symbols[0], result.symbols[1] * 3, 2}));
  EXPECT_EQ(result.live_nodes().size(), 2);
  EXPECT_TRUE(result.requirements.empty());
  EXPECT_EQ(result.outputs[0].value->origin->node, "make_y");
}

TEST_F(Import, EqualSizesBecomeOneSymbolWithTheCommonRange) {
  input("a", {dynamic});
  input("b", {dynamic});
  node("y", "Add", {"a", "b"});
  const Graph& result = graph({.ranges = {{"a", {{1, 8, 20}}}, {"b", {{4, 8, 30}}}}});
  const Expr size = result.inputs[0].value->shape[0];
  EXPECT_EQ(result.inputs[1].value->shape[0], size);
  EXPECT_EQ(size.range().min, 4);
  EXPECT_EQ(size.range().max, 20);
  EXPECT_TRUE(result.requirements.empty());
}

TEST_F(Import, AReshapeMayTakeItsBatchFromAnotherInput) {
  input("x", {dynamic, dynamic, 6});
  input("mask", {dynamic});
  integers("rest", {-1, 3});
  node("batch", "Shape", {"mask"});
  node("shape", "Concat", {"batch", "rest"}, {integer("axis", 0)});
  node("y", "Reshape", {"x", "shape"});
  const Graph& result = graph();
  const Shape& x = result.inputs[0].value->shape;
  EXPECT_EQ(result.outputs[0].value->shape, (Shape{x[0], x[1] * 2, 3}));
  // Without assumptions the two may differ.
  const Graph& generic = graph({.may_assume = false});
  EXPECT_EQ(evaluate(generic.outputs[0].value->shape, Dims{4, 5, 2}), (Dims{2, 20, 3}));
}

TEST_F(Import, ASumOfSizesIsSolvedFor) {
  input("total", {dynamic, 3});
  input("past", {dynamic});
  input("new", {dynamic});
  node("joined", "Concat", {"past", "new"}, {integer("axis", 0)});
  node("y", "MatMul", {"joined", "total"});
  const std::vector<Port>& inputs = graph().inputs;
  EXPECT_EQ(inputs[0].value->shape[0], inputs[1].value->shape[0] + inputs[2].value->shape[0]);
}

TEST_F(Import, WithoutAssumptionsEquationsKeepTheirMessages) {
  input("a", {dynamic});
  input("b", {dynamic});
  node("y", "MatMul", {"a", "b"});
  const Graph& result = graph({.may_assume = false});
  const Tensor two = Tensor::of_floats({2}, {1, 2});
  EXPECT_EQ(to_double(evaluate_graph(result, {two, two})[0].get(0)), 5);
  EXPECT_ERROR(evaluate_graph(result, {two, Tensor::of_floats({1}, {1})}), "inner sizes");
  EXPECT_EQ(result.requirements.at(0).origin->node, "make_y");
}

TEST_F(Import, ASliceIsAssumedToFitOnlyIfItUsuallyDoes) {
  input("x", {dynamic});
  integers("start", {0});
  integers("end", {50});
  node("y", "Slice", {"x", "start", "end"});
  EXPECT_EQ(graph({.ranges = {{"x", {{1, 500, 1000}}}}}).outputs[0].value->shape[0], 50);
  EXPECT_TRUE(graph({.ranges = {{"x", {{1, 60, 100}}}}}).requirements.empty());
}

TEST_F(Import, GivenShapesAreChecked) {
  input("x", {dynamic, 3});
  node("y", "Relu", {"x"});
  EXPECT_ERROR(graph({.ranges = {{"z", {}}}}), "not an input");
  EXPECT_ERROR(graph({.ranges = {{"x", {{1, 1, 1}}}}}), "has 2 axes");
  EXPECT_ERROR(graph({.ranges = {{"x", {{1, 1, 1}, {4, 4, 4}}}}}), "fixed at 3");
  EXPECT_ERROR(graph({.ranges = {{"x", {{2, 1, 4}, {3, 3, 3}}}}}), "min <= opt <= max");
}

TEST_F(Import, AnErrorNamesTheNodeAndTheSizes) {
  input("a", {2, 80});
  input("b", {96, 2});
  node("y", "MatMul", {"a", "b"});
  EXPECT_ERROR(graph(), "MatMul \"make_y\": the inner sizes");
  EXPECT_ERROR(graph(), "80 and 96");
}

TEST_F(Import, EveryUnsupportedOperatorIsListedAtOnce) {
  input("x", {});
  node("unused", "Harmless", {"x"});
  node("a", "Strange", {"x"});
  node("b", "Relu", {"a"}).domain = "other";
  node("y", "If", {"b"},
       {branch("then_branch", "Strange", {"x"}), branch("else_branch", "Odd", {"x"})});
  EXPECT_ERROR(graph(),
               "supported:\n  Odd: (the node that gives \"else_branch\")\n"
               "  Strange: \"make_a\", (the node that gives \"then_branch\")\n"
               "  other.Relu: \"make_b\"\n");
}

TEST_F(Import, AnAxisFromDataIsRefusedWithItsSource) {
  input("x", {4});
  input("wanted", {1}, DType::i64);
  node("y", "ReduceSum", {"x", "wanted"});
  EXPECT_ERROR(graph(), "the model's input \"wanted\"");
}

TEST_F(Import, OnlyTheSizesThatDataGivesBecomeSymbols) {
  input("x", {24});
  input("rows", {1}, DType::i64);
  integers("rest", {-1, 2});
  node("shape", "Concat", {"rows", "rest"}, {integer("axis", 0)});
  node("y", "Reshape", {"x", "shape"});
  const Graph& result = graph();
  EXPECT_EQ(result.symbols.size(), 1);
  EXPECT_EQ(result.outputs[0].value->shape[2], 2);
}

TEST_F(Import, NodesMayComeInAnyOrderButNotInACycle) {
  input("x", {});
  node("y", "Neg", {"a"});
  onnx::Node& first = node("a", "Relu", {"x"});
  EXPECT_EQ(run(2), -2);
  first.inputs = {"y"};
  EXPECT_ERROR(graph(), "cycle");
  first.inputs = {"absent"};
  EXPECT_ERROR(graph(), "\"absent\"");
}

TEST_F(Import, ABranchOnDataSelects) {
  input("x", {});
  node("set", "Cast", {"x"}, {integer("to", static_cast<int>(DType::boolean))});
  node("y", "If", {"set"},
       {branch("then_branch", "Neg", {"x"}), branch("else_branch", "Exp", {"x"})});
  EXPECT_EQ(run(3), -3);
  EXPECT_EQ(run(0), 1);
}

TEST_F(Import, FunctionsAreInlinedWithTheirAttributes) {
  const auto real = [](std::string name, float value) {
    return Attribute{.name = std::move(name), .type = Attribute::Type::real, .reals = {value}};
  };
  const onnx::Node body{.op_type = "LeakyRelu",
                        .inputs = {"in"},
                        .outputs = {"out"},
                        .attributes = {{.name = "alpha", .reference = "slope"}}};
  model_.functions.push_back(
      {.name = "Leak",
       .defaults = {real("slope", 0.5)},
       .body = {.inputs = {{.name = "in"}}, .outputs = {{.name = "out"}}, .nodes = {body}}});
  input("x", {});
  node("a", "Leak", {"x"});
  node("y", "Leak", {"a"}, {real("slope", 0.25)});
  EXPECT_EQ(run(-8), -1);
  model_.functions[0].body.nodes[0].op_type = "Leak";
  EXPECT_ERROR(graph(), "nest more than");
}

TEST_F(Import, AShortLoopIsUnrolledAndAnEndlessOneRefused) {
  input("x", {});
  integers("trips", {3});
  Attribute body = branch("body", "Add", {"carried", "carried"});
  body.graphs[0].inputs = {{.name = "trip"}, {.name = "goes_on"}, {.name = "carried"}};
  body.graphs[0].outputs = {{.name = "goes_on"}, {.name = "body"}};
  onnx::Node& loop = node("y", "Loop", {"trips", "", "x"}, {body});
  EXPECT_EQ(run(1), 8);
  loop.inputs[0] = "";
  EXPECT_ERROR(graph(), "never end");
}

TEST_F(Import, AnOperatorSetFromTheFutureIsRefused) {
  input("x", {});
  node("y", "Relu", {"x"});
  model_.opsets[""] = 1000;
  EXPECT_ERROR(graph(), "operator set 1000");
}

}  // namespace
}  // namespace quench

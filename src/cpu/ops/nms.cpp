#include "ir/nms.h"

#include "cpu/ops/tasks.h"
#include "cpu/tiles/loops.h"
#include "cpu/tiles/tile_runner.h"

namespace quench::cpu {
namespace {

/// Evaluates a whole row of scores, but only the boxes that are compared.
class NmsStep : public Step {
 public:
  NmsStep(const NmsTask& task, const Body& body, std::span<const Buffer> buffers)
      : scores_(lower(nest_of(task.scores, DType::f32), buffers)),
        boxes_(lower(nest_of(task.boxes, DType::f32), buffers)),
        body_(lower(nest_of(body, DType::i64), buffers)),
        classes_(task.classes),
        rule_(task.rule) {}

  void run(const Frame& frame) const override {
    const int64_t rows = scores_.shape[row_variable].evaluate(frame.symbols);
    const int64_t length = scores_.shape[column_variable].evaluate(frame.symbols);
    const int64_t wanted = body_.shape[column_variable].evaluate(frame.symbols);
    const int64_t classes = classes_.evaluate(frame.symbols);
    if (rows == 0 || wanted == 0) return;
    const BoundProgram scores(scores_, frame.symbols, frame.buffers);
    const BoundProgram boxes(boxes_, frame.symbols, frame.buffers);
    const BoundProgram body(body_, frame.symbols, frame.buffers);
    frame.for_each(rows, [&](int64_t row, Scratch& scratch) {
      auto* values = scratch.take<float>(length);
      auto* corners = scratch.take<float>(4);
      auto* kept = scratch.take<int64_t>(wanted);
      if (length > 0) TileRunner(scores, scratch).sweep({{row, 1, length}, {0, length, 1}}, values);
      TileRunner box_runner(boxes, scratch);
      const auto box_at = [&](int64_t position) {
        box_runner.sweep({{row, 1, 4}, {position, 1, 4}, {0, 4, 1}}, corners);
        return Corners{corners[0], corners[1], corners[2], corners[3]};
      };
      suppress_overlaps(rule_, std::span(values, length), classes, box_at, std::span(kept, wanted));
      TileRunner(body, scratch).sweep({{row, 1, wanted}, {0, wanted, 1}}, kept);
    });
  }

  std::vector<int> buffers() const override {
    return scores_.buffers(boxes_.buffers(body_.buffers()));
  }
  std::string_view tactic() const override { return "nms"; }

 private:
  TileProgram scores_;
  TileProgram boxes_;
  TileProgram body_;
  Expr classes_;
  op::Nms rule_;
};

}  // namespace

void add_task(StepList& steps, const NmsTask& task, const Body& body) {
  steps.add(std::make_unique<NmsStep>(task, body, steps.buffers()));
}

}  // namespace quench::cpu

#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cuda/codegen/kernel.h"
#include "cuda/codegen/spelling.h"

namespace quench::cuda {

/// A store whose values go on to a product in the same kernel.
struct ForwardedStore {
  int store = 0;
  int fold = 1;  ///< The body's columns for each of those values.
  bool is_stored = false;
};

/// Writes a kernel as a `struct Problem`, which holds the pointers and sizes and has a method for
/// each piece of generated code, and an entry point that hands it to a template in a header.
///
/// kernels/problem.cuh declares what every Problem has, and the concepts that the templates require
/// of it. Methods are const.
class KernelWriter {
 public:
  KernelWriter(const Schedule& schedule, const Region& region);

  void include(std::string_view header);
  /// Any member, as "static constexpr int stages = 4;".
  void add_member(std::string_view text);
  /// `static constexpr int name`.
  void add_constant(std::string_view name, int64_t value);
  /// `index_t name()`, static constexpr if the size is fixed.
  void add_size(std::string_view name, const Expr& size);
  /// `const T* name(index_t i0, .., bool& inside)` with `rank` coordinates, where T is the
  /// buffer's type. `inside` becomes the guard. Nothing is read, so any coordinates will do.
  void add_address(std::string_view name, const Access& access, int rank);
  /// `void name(index_t i0, .., T (&values)[vector_width], bool inside = true)`: one vector along
  /// `axis`, from a multiple of `vector_width`. Elements past the end of that axis are 0. All are 0
  /// unless `inside`, and then the other coordinates may be anything.
  void add_function(std::string_view name, const Function& function, int axis, int vector_width);
  /// `void name(index_t i0, .., const float (&values)[vector_width], bool inside)`: the converse,
  /// which writes one vector through an access over variables_over(shape).
  void add_store(std::string_view name, const Access& access, const Shape& shape, int axis,
                 int vector_width);
  /// `void name(index_t i0, .., bool inside)`: starts fetching what that function would read from
  /// the model's inputs and outputs. It may precede wait_for_inputs().
  void add_prefetch(std::string_view name, const Function& function, int axis, int vector_width);
  /// The body of a region with a task, for one aligned vector of columns. It comes in two halves,
  /// so that a kernel can have the loads of many calls in flight before any store:
  ///   `Fetched fetch(index_t row, index_t column)`
  ///   `void finish(index_t row, index_t column, const Fetched&, const T (&result)[vector_width])`
  /// The row and first column must exist; elements past the last column are skipped. If the body
  /// has moments, two floats follow the vector in `result`: what `derive_statistics(float*)` has
  /// made, once for the row, of Moment::elements and the other.
  ///
  /// With `hoists_constants` the loads of constants that are the same in every row, such as a bias,
  /// move to `Constants constants(index_t column)`, and both halves take its result last.
  /// `fetch_uses_constants` is then 0 if the first half ignores it. And finish() takes
  /// `bool inside` next, without which it stores nothing. If the body has row sums, it returns the
  /// vector's, and if it has column sums, the vector's terms.
  /// With `row_shape` a row is given by its coordinates in that shape.
  ///
  /// With `forwarded`, finish() ends with `float (&forwarded)[forwarded_width]`, which gets the
  /// values of that store.
  void add_epilogue(const Body& body, int vector_width, bool hoists_constants = false,
                    Shape row_shape = {}, std::optional<ForwardedStore> forwarded = {});
  /// Moves the members so far to `struct name`, which derives from Problem.
  void end_part(std::string_view name);
  /// A member `const TensorMap* mapN` that points to a parameter. Returns its name.
  std::string add_tensor_map(TensorMap map);
  /// `statements` are indented lines, as a Printer writes them.
  void add_method(std::string_view signature, std::string_view statements);

  /// C++ for an expression, inside a method. Variable n is `in`.
  std::string text_of(const Expr& expr);
  /// The member that points to a buffer.
  std::string pointer_to(int buffer);
  /// The member that holds a symbol.
  std::string symbol_name(int symbol);
  /// The member that holds one of the schedule's parameters.
  std::string parameter_name(int parameter);
  const Schedule& schedule() const { return schedule_; }

  /// `statement` is the entry point's code, and sees `const Problem problem`. The caller fills in
  /// the grid, shared memory and cluster.
  Kernel finish(std::string_view statement, int threads, int min_blocks = 1);

 private:
  const Schedule& schedule_;
  const Region& region_;
  std::vector<std::string> includes_;
  std::string members_;
  std::string parts_;
  std::vector<int> buffers_;
  std::vector<int> symbols_;
  std::vector<int> parameters_;
  std::vector<TensorMap> tensor_maps_;
};

/// The widest vector, a power of two up to `limit`, whose elements are contiguous, aligned and
/// share their guard when `variable`, whose extent is `extent`, runs from a multiple of it.
int widest_vector(const Access& access, int variable, const Expr& extent, int limit);

}  // namespace quench::cuda

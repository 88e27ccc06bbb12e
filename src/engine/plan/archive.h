#pragma once

#include <string>
#include <string_view>
#include <type_traits>
#include <unordered_map>
#include <vector>

#include "base/error.h"
#include "ir/graph.h"

namespace quench {

/// Writes the parts of a graph as bytes, or reads them back: the same calls do both. A repeated
/// expression or origin is stored once. Reading throws Error unless the bytes are well-formed.
class Archive {
 public:
  Archive() = default;
  /// For reading.
  explicit Archive(std::string_view bytes) : reads_(true), unread_(bytes) {}

  /// A graph's. The expressions that are read afterwards may use only these.
  void transfer_symbols(std::vector<Expr>& symbols);

  const std::string& written() const { return written_; }
  bool is_at_end() const { return unread_.empty(); }

  template <typename... Parts>
  void operator()(Parts&... parts) {
    (transfer(parts), ...);
  }
  template <typename T>
  void write(T part) {
    transfer(part);
  }
  template <typename T>
  T read() {
    T part{};
    transfer(part);
    return part;
  }

  static void check(bool holds) {
    if (!holds) fail("it is malformed");
  }

 private:
  void transfer(int64_t& number);
  void transfer(double& number);
  void transfer(std::string& text);
  void transfer(Scalar& scalar);
  void transfer(Expr& expr);
  void transfer(AtomPtr& atom);
  void transfer(Term& term) { (*this)(term.coefficient, term.factors); }
  void transfer(OriginPtr& origin);
  void transfer(Requirement& requirement);
  /// A constant has neither its tensor nor its recipe.
  void transfer(Op& op);

  template <typename T>
  requires std::is_arithmetic_v<T> || std::is_enum_v<T>
  void transfer(T& value) {
    auto wide =
        static_cast<std::conditional_t<std::is_floating_point_v<T>, double, int64_t>>(value);
    transfer(wide);
    value = static_cast<T>(wide);
  }
  template <typename T>
  void transfer(std::vector<T>& list) {
    list.resize(transfer_count(list.size()));
    for (T& item : list) transfer(item);
  }
  template <typename T>
  void transfer(std::optional<T>& value) {
    bool is_present = value.has_value();
    transfer(is_present);
    if (is_present) transfer(value ? *value : value.emplace());
  }

  /// Of things that take at least a byte each.
  size_t transfer_count(size_t count);
  /// Gives the number, from 1, of one that has been transferred already, or else 0.
  size_t transfer_reference(size_t known, size_t count);

  struct HashOfExpr {
    size_t operator()(const Expr& expr) const { return expr.hash(); }
  };

  bool reads_ = false;
  std::string written_;
  std::string_view unread_;
  size_t symbols_ = 0;
  int depth_ = 0;
  std::vector<Expr> exprs_;
  std::unordered_map<Expr, size_t, HashOfExpr> expr_numbers_;
  std::vector<OriginPtr> origins_ = {nullptr};
  std::unordered_map<const Origin*, size_t> origin_numbers_ = {{nullptr, 1}};
};

}  // namespace quench

#pragma once

#include <quench/types.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace quench {

enum class ErrorKind : std::uint8_t {
  other,
  null_pointer,          ///< A run has no memory for an input or output.
  needs_constant_input,  ///< The build must know a value that the model's inputs give.
};

/// What a program may act on. An error's message is for people, and its wording may change.
struct ErrorDetails {
  ErrorKind kind = ErrorKind::other;
  /// The position in Model::nodes of the node that could not be imported.
  std::optional<size_t> node;
  /// The inputs or outputs that `kind` is about.
  std::vector<std::string> tensors;
};

class __attribute__((visibility("default"))) DetailedError : public Error {
 public:
  DetailedError(const std::string& message, ErrorDetails details)
      : Error(message), details_(std::make_shared<const ErrorDetails>(std::move(details))) {}

  const ErrorDetails& details() const { return *details_; }

 private:
  std::shared_ptr<const ErrorDetails> details_;  ///< Shared, so that copying cannot throw.
};

/// Empty for a plain Error.
inline ErrorDetails details_of(const Error& error) {
  const auto* detailed = dynamic_cast<const DetailedError*>(&error);
  return detailed != nullptr ? detailed->details() : ErrorDetails();
}

}  // namespace quench

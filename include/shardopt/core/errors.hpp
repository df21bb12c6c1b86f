#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include <shardopt/core/text.hpp>

namespace shardopt {

/// The base of everything that shardopt throws.
class Error : public std::runtime_error {
 public:
  [[gnu::cold, gnu::noinline]] explicit Error(detail::Words cause)
      : std::runtime_error(std::string(kPrefix) + detail::join(cause)) {}

  /// The message without the library's name.
  [[nodiscard]] std::string_view cause() const { return std::string_view(what()).substr(kPrefix.size()); }

 private:
  static constexpr std::string_view kPrefix = "shardopt: ";
};

/// A model or an option that cannot work. Nothing has changed.
struct ConfigError : Error {
  using Error::Error;
};

/// A call out of order, or with a wrong argument. Nothing has changed.
struct UsageError : Error {
  using Error::Error;
};

/// An allocation failed or would pass its cap.
struct MemoryError : Error {
  using Error::Error;
};

/// Steps keep being skipped, so training makes no progress.
struct StalledError : Error {
  using Error::Error;
};

/// The ranks disagree about the model, the options or which operation comes next.
struct MismatchError : Error {
  using Error::Error;
};

/// A rank failed, left or missed the deadline. The communicator cannot be used again.
struct CommunicationError : Error {
  using Error::Error;
};

/// A file could not be created, read or written. The message names it.
struct IoError : Error {
  using Error::Error;
};

/// A checkpoint or a published model could not be saved or loaded. The message names the file.
struct CheckpointError : IoError {
  using IoError::IoError;
};

/// A call to the device failed. The optimizer then aborts its communicator.
struct DeviceError : Error {
  using Error::Error;
};

namespace detail {

/// For a destructor, which must go on. Whatever fails here has failed for good, and the next call reports it.
template <class Call>
void while_tearing_down(const Call& call) noexcept {
  try {
    call();
  } catch (...) {
  }
}

/// For a handler that passes the cause on to other ranks.
inline std::string describe_current_exception() {
  try {
    throw;
  } catch (const Error& error) {
    return std::string(error.cause());
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an unknown exception";
  }
}

}  // namespace detail
}  // namespace shardopt

#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <shardopt/core/dtypes.hpp>
#include <shardopt/partition/model.hpp>

namespace shardopt {

/// A tensor that is not trained and that the framework owns, such as BatchNorm's statistics. Each rank has all of it.
/// A save stores rank 0's values, and a load sets every rank's.
struct ModelBuffer {
  std::string name{};
  Shape shape{};              ///< empty for a scalar
  std::string dtype = "F32";  ///< as safetensors names it, such as "BF16", "I64" or "BOOL"
  void* data = nullptr;       ///< the row-major elements, in host memory
  /// In place of `data`, for other memory. They copy all elements to and from the host, and return when that is done.
  std::function<void(std::span<std::byte> destination)> read{};
  std::function<void(std::span<const std::byte> source)> write{};
  std::vector<std::string> aliases{};
  bool rounds_integers = false;  ///< a load may round stored integers into this floating-point dtype
};

namespace detail {

/// Lets an adapter take part in saves and loads.
struct CheckpointHooks {
  std::function<void()> before_save{};  ///< collective
  std::function<std::vector<ModelBuffer>()> list_buffers{};
};

/// `model` with each buffer as a further tensor. It throws for a buffer that could not be saved.
inline Model append_buffers(Model model, std::span<const ModelBuffer> buffers) {
  for (const ModelBuffer& buffer : buffers) {
    const TensorId tensor = model.add({.name = buffer.name, .shape = buffer.shape, .frozen = true});
    for (const std::string& alias : buffer.aliases) model.tie(alias, tensor);
    const auto refuse = [&](Words cause) { throw ConfigError({"buffer ", quote(buffer.name), join(cause)}); };
    if (!find_dtype_bits(buffer.dtype)) refuse({" has the dtype ", quote(buffer.dtype), ", which safetensors lacks"});
    if (!count_bytes(buffer.dtype, model.elements(tensor)))
      refuse({" has ", model.elements(tensor), " elements of ", buffer.dtype, ", which do not fill whole bytes"});
    const bool has_one_source = buffer.data != nullptr ? !buffer.read && !buffer.write : buffer.read && buffer.write;
    if (!has_one_source && model.elements(tensor) > 0) refuse({" needs either `data`, or both `read` and `write`"});
  }
  return model;
}

}  // namespace detail
}  // namespace shardopt

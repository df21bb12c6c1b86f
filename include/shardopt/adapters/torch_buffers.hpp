#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <torch/nn/module.h>
#include <torch/utils.h>

#include <shardopt/engine/engine.hpp>

namespace shardopt::detail {

/// A module's buffers, on any device.
class TorchBuffers {
 public:
  TorchBuffers(const torch::nn::Module& module, const std::function<bool(const std::string&)>& is_persistent) {
    std::map<const void*, std::size_t> indices;
    for (const auto& item : module.named_buffers()) {
      if (!item.value().defined() || (is_persistent && !is_persistent(item.key()))) continue;
      const auto [found, is_new] = indices.emplace(item.value().unsafeGetTensorImpl(), entries_.size());
      if (is_new) {
        entries_.push_back({item.key(), {}, item.value()});
      } else {
        entries_[found->second].aliases.push_back(item.key());
      }
    }
  }

  /// With the shapes and dtypes that they have now.
  [[nodiscard]] std::vector<ModelBuffer> list_buffers() const {
    std::vector<ModelBuffer> buffers;
    for (const Entry& entry : entries_) {
      const torch::Tensor& tensor = entry.tensor;
      if (!is_storable(tensor)) {
        throw ConfigError({"buffer ", quote(entry.name), " is a ", tensor.toString(),
                           ", which safetensors cannot store; exclude it with TorchOptions::is_persistent_buffer"});
      }
      buffers.push_back({.name = entry.name,
                         .shape = Shape(tensor.sizes().begin(), tensor.sizes().end()),
                         .dtype = std::string(find_dtype(tensor)),
                         .read = [tensor](std::span<std::byte> bytes) { copy_to_host(tensor, bytes.data()); },
                         .write = [tensor](std::span<const std::byte> bytes) { copy_from_host(tensor, bytes.data()); },
                         .aliases = entry.aliases,
                         // Module::to converts integer buffers too, such as BatchNorm's count.
                         .rounds_integers = tensor.is_floating_point()});
    }
    return buffers;
  }

  /// Collective. Gives every rank's buffers the values of rank 0's.
  void broadcast_from_rank_zero(Engine& engine) const {
    std::vector<std::pair<torch::Tensor, std::size_t>> offsets;
    std::vector<std::byte> bytes;
    for (const Entry& entry : entries_) {
      if (!is_storable(entry.tensor) || entry.tensor.numel() == 0) continue;
      offsets.emplace_back(entry.tensor, bytes.size());
      bytes.resize(offsets.back().second + entry.tensor.nbytes());
      copy_to_host(entry.tensor, &bytes[offsets.back().second]);
    }
    if (!engine.broadcast_buffer_bytes(bytes)) return;
    for (const auto& [tensor, offset] : offsets) copy_from_host(tensor, &bytes[offset]);
  }

 private:
  struct Entry {
    std::string name;
    std::vector<std::string> aliases;
    torch::Tensor tensor;
  };

  // By name, since older versions of libtorch lack some of the enumerators. It is empty if safetensors has none.
  static std::string_view find_dtype(const torch::Tensor& tensor) {
    constexpr std::pair<std::string_view, std::string_view> kDtypes[] = {{"Float", "F32"},
                                                                         {"BFloat16", "BF16"},
                                                                         {"Half", "F16"},
                                                                         {"Double", "F64"},
                                                                         {"ComplexFloat", "C64"},
                                                                         {"Long", "I64"},
                                                                         {"Int", "I32"},
                                                                         {"Short", "I16"},
                                                                         {"Char", "I8"},
                                                                         {"Byte", "U8"},
                                                                         {"Bool", "BOOL"},
                                                                         {"UInt16", "U16"},
                                                                         {"UInt32", "U32"},
                                                                         {"UInt64", "U64"},
                                                                         {"Float8_e4m3fn", "F8_E4M3"},
                                                                         {"Float8_e5m2", "F8_E5M2"},
                                                                         {"Float8_e4m3fnuz", "F8_E4M3FNUZ"},
                                                                         {"Float8_e5m2fnuz", "F8_E5M2FNUZ"},
                                                                         {"Float8_e8m0fnu", "F8_E8M0"}};
    for (const auto& [scalar_type, dtype] : kDtypes) {
      if (scalar_type == c10::toString(tensor.scalar_type())) return dtype;
    }
    return {};
  }

  static bool is_storable(const torch::Tensor& tensor) {
    return tensor.layout() == torch::kStrided && !tensor.is_meta() && !find_dtype(tensor).empty();
  }

  // Through a tensor of libtorch's own, since the bytes need not be aligned for the dtype.
  static void copy_to_host(const torch::Tensor& tensor, std::byte* destination) {
    const torch::Tensor host = torch::empty(tensor.sizes(), tensor.scalar_type()).copy_(tensor.detach());
    std::copy_n(static_cast<const std::byte*>(host.const_data_ptr()), host.nbytes(), destination);
  }

  static void copy_from_host(const torch::Tensor& tensor, const std::byte* source) {
    torch::Tensor host = torch::empty(tensor.sizes(), tensor.scalar_type()), destination = tensor.detach();
    std::copy_n(source, host.nbytes(), static_cast<std::byte*>(host.mutable_data_ptr()));
    // An expanded tensor, such as position ids, has one element for a whole axis, and `copy_` refuses to repeat it.
    for (std::int64_t axis = 0; axis < tensor.dim(); ++axis) {
      if (tensor.stride(axis) != 0) continue;
      destination = destination.narrow(axis, 0, 1);
      host = host.narrow(axis, 0, 1);
    }
    destination.copy_(host);
  }

  std::vector<Entry> entries_;
};

}  // namespace shardopt::detail

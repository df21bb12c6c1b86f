#pragma once

// Tensors that a rank saves or loads whole, and not as its shard.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include <shardopt/checkpoint/archive.hpp>
#include <shardopt/engine/parts.hpp>

namespace shardopt::detail {

/// The buffers of one save or load: the user's, and then the adapter's.
class BufferSet {
 public:
  explicit BufferSet(const Parts& parts) : model_(parts.model), buffers_(parts.model_buffers) {
    if (parts.checkpoint_hooks.list_buffers) {
      for (ModelBuffer& buffer : parts.checkpoint_hooks.list_buffers()) buffers_.push_back(std::move(buffer));
    }
    if (!buffers_.empty()) extended_model_ = append_buffers(model_, buffers_);
  }

  [[nodiscard]] const std::vector<ModelBuffer>& get_buffers() const { return buffers_; }
  /// The model's tensors, followed by the buffers.
  [[nodiscard]] const Model& get_extended_model() const { return buffers_.empty() ? model_ : extended_model_; }

  /// Covers names, dtypes and shapes.
  [[nodiscard]] std::uint64_t compute_hash() const {
    std::string text;
    for (const ModelBuffer& buffer : buffers_)
      text += join({quote(buffer.name), buffer.dtype, to_string(buffer.shape)});
    return XXH3_64bits(text.data(), text.size());
  }

  /// Adds the buffers to `manifest` as tensors of rank 0, and returns their bytes, end to end.
  [[nodiscard]] std::vector<std::byte> export_buffers(Manifest& manifest) const {
    std::vector<std::byte> bytes;
    for (const ModelBuffer& buffer : buffers_) {
      StoredTensor& tensor = manifest.tensors.emplace_back(StoredTensor{.name = buffer.name,
                                                                        .aliases = buffer.aliases,
                                                                        .shape = buffer.shape,
                                                                        .dtype = buffer.dtype,
                                                                        .is_buffer = true});
      if (tensor.elements() == 0) continue;
      tensor.ranges = {{0, 1, tensor.elements()}};
      const std::size_t byte_count = tensor.get_byte_count();
      bytes.resize(bytes.size() + byte_count);
      const std::span<std::byte> destination = std::span(bytes).last(byte_count);
      if (buffer.read) {
        buffer.read(destination);
      } else {
        std::copy_n(static_cast<const std::byte*>(buffer.data), byte_count, destination.begin());
      }
    }
    return bytes;
  }

  void import_buffer(std::size_t index, std::span<const std::byte> bytes) const {
    if (bytes.empty()) return;
    if (buffers_[index].write) return buffers_[index].write(bytes);
    std::copy(bytes.begin(), bytes.end(), static_cast<std::byte*>(buffers_[index].data));
  }

 private:
  const Model& model_;
  std::vector<ModelBuffer> buffers_;
  Model extended_model_;
};

/// The weights of the stored tensors with these indices, by stored tensor. It also checks the headers of one stripe.
inline std::vector<std::vector<std::byte>> read_whole_tensors(const Archive& archive,
                                                              std::span<const std::size_t> indices, Stripe stripe) {
  const std::vector<StoredTensor>& stored = archive.manifest().tensors;
  Archive::Wanted ranges(stored.size());
  for (const std::size_t index : indices) ranges[index] = {{0, stored[index].elements()}};
  const auto files = archive.locate(0, ranges, stripe.index, stripe.count);
  std::vector<std::vector<std::byte>> contents(stored.size());
  for (const std::size_t index : indices) contents[index].resize(stored[index].get_byte_count());
  const auto store = [&](std::size_t tensor, std::size_t offset, std::span<const std::byte> bytes) {
    std::copy(bytes.begin(), bytes.end(), contents[tensor].data() + offset);
  };
  BlockReader::read(
      files,
      [&](std::size_t /*field*/, std::size_t tensor, std::size_t first, ConstElements values) {
        store(tensor, first * size_of(values.format), {values.data, values.bytes()});
      },
      store);
  return contents;
}

}  // namespace shardopt::detail

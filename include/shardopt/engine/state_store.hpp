#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include <shardopt/engine/homes/file_home.hpp>
#include <shardopt/engine/homes/memory_homes.hpp>
#include <shardopt/kernels/compact.hpp>

namespace shardopt::detail {

/// This rank's gradient shard, masters and moments, wherever the plan puts them.
class StateStore {
 public:
  StateStore(Channel& channel, const Model& model, const StoragePlan& plan)
      : plan_(plan),
        gradients_(make_home(channel, plan.gradients, "the gradient shard", Contents::Unspecified)),
        state_(make_home(channel, plan.state, "the masters and moments", Contents::Zeros)),
        device_slices_(channel.backend(), plan.slice_bytes, Placing::Device, "the slice table") {
    set_rounding_seed(channel, model, plan.sharding.rounding_seed);
  }

  [[nodiscard]] std::uint32_t get_rounding_seed() const { return rounding_seed_; }

  /// Builds the slice table, which holds the seed. No kernel may be running.
  void set_rounding_seed(Channel& channel, const Model& model, std::uint32_t seed) {
    rounding_seed_ = seed;
    host_slices_.clear();
    slice_starts_ = {0};
    for (std::size_t bucket = 0; bucket < plan_.layout.buckets().size(); ++bucket) {
      for (const OwnedRange& range : plan_.layout.owned(bucket, channel.rank())) {
        host_slices_.push_back({.offset = range.offset,
                                .count = range.count,
                                .tensor = range.tensor.index,
                                .counts_in_norm = model[range.tensor].counts_in_norm,
                                .noise_origin = kernels::noise_origin_of(model[range.tensor].name, seed) +
                                                static_cast<std::uint32_t>(range.first - range.offset)});
      }
      slice_starts_.push_back(host_slices_.size());
    }
    host_slices_.push_back({.offset = 0, .count = SIZE_MAX / 2, .tensor = 0});
    channel.copy_and_wait(device_slices_.at(), host_slices_.data(), host_slices_.size() * sizeof(kernels::Slice));
  }

  [[nodiscard]] Home& gradients() const { return *gradients_; }
  [[nodiscard]] Home& state() const { return *state_; }

  [[nodiscard]] Visit gradient_visit(std::size_t bucket, Side side, Use use) const {
    return {bucket, plan_.gradients.parts.offsets[bucket], plan_.gradients.parts.part_bytes(bucket), side, use};
  }
  [[nodiscard]] Visit state_visit(std::size_t bucket, Side side) const {
    return {bucket, plan_.state.parts.offsets[bucket], plan_.state.parts.part_bytes(bucket), side, Use::Modify};
  }

  [[nodiscard]] kernels::Slices slices(std::size_t bucket, Side side) const {
    const std::size_t first = slice_starts_[bucket];
    const std::size_t end = slice_starts_[bucket + 1];
    if (first == end) return {};
    return {.data = (side == Side::Host ? host_slices_.data() : device_slices_.at<kernels::Slice>()) + first,
            .count = end - first,
            .extent = host_slices_[end - 1].offset + host_slices_[end - 1].count};
  }

  /// On the device. It covers any shard, padding included.
  [[nodiscard]] const kernels::Slice* slice_of_everything() const {
    return device_slices_.at<kernels::Slice>() + slice_starts_.back();
  }

 private:
  [[nodiscard]] std::unique_ptr<Home> make_home(Channel& channel, const HomePlan& home, std::string_view purpose,
                                                Contents contents) const {
    const bool starts_as_zeros = contents == Contents::Zeros;
    if (home.place == Place::File)
      return std::make_unique<FileHome>(channel.backend(), home, plan_.sharding.offloading.directory);
    if (home.place == Place::Host) {
      auto on_host = std::make_unique<HostHome>(channel, home, purpose);
      if (starts_as_zeros) std::fill_n(on_host->memory().at(), home.parts.bytes, std::byte{});
      return on_host;
    }
    auto on_device = std::make_unique<DeviceHome>(channel, home, Placing::Device, purpose);
    if (starts_as_zeros) on_device->memory().zero();
    return on_device;
  }

  const StoragePlan& plan_;
  std::unique_ptr<Home> gradients_;
  std::unique_ptr<Home> state_;
  Buffer device_slices_;
  std::vector<kernels::Slice> host_slices_;
  std::vector<std::size_t> slice_starts_;  // by bucket, and then the end
  std::uint32_t rounding_seed_ = 0;
};

}  // namespace shardopt::detail

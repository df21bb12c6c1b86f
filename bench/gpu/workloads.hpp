#pragma once

#include <algorithm>
#include <cstddef>
#include <stdexcept>
#include <vector>

#include "random_source.hpp"

namespace bench {

/// One launch, and the bytes that it must read and write.
template <class Arguments>
struct Workload {
  Arguments args;
  std::size_t bytes;
};

/// Kernel arguments that cover all tensors of a model. They share memory, so each is valid until the next is made.
class Workloads {
 public:
  Workloads(Stopwatch& watch, const Model& model)
      : watch_(watch), random_(watch), slices_(make_slices(model)), count_(get_padded_end(slices_.back())) {
    upload(slice_table_, slices_);
    upload(records_, std::vector<kernels::TensorRecord>(slices_.size(), {.steps = 10, .active = true}));
    upload(coefficients_, std::vector(slices_.size(), Adam::for_step({.weight_decay = 0.01}, 10)));
    upload(decision_, std::vector{kernels::Decision{.gradient_factor = 0.1F}});
    device().zero(squares_.data(), sizeof(kernels::ExactSum), watch.stream());
  }

  /// The limit: cudaMemcpyAsync within the device, in GB/s of bytes read and written.
  double measure_copy() {
    random_.fill({state_.data(), count_, Format::Fp32});
    return watch_.measure_bandwidth(
        8 * count_, [&] { device().copy(state_.data() + 4 * count_, state_.data(), 4 * count_, watch_.stream()); });
  }

  /// AdamW in the preset `formats`, reading gradients in the format `gradient`.
  Workload<kernels::Update> make_update(const Formats& formats, Format gradient) {
    const bool has_weights = formats.weight != formats.master();
    const std::size_t moment_bytes = 2 * size_of(formats.moment);
    random_.fill({gradients_.data(), count_, gradient});
    random_.fill({state_.data(), 4 * count_ / size_of(formats.master()), formats.master()});
    device().zero(state_.data() + 4 * count_, moment_bytes * count_, watch_.stream());
    auto* lower_halves = formats.splits_masters ? reinterpret_cast<BFloat16*>(state_.data()) + count_ : nullptr;
    return {{.slices = get_slices(),
             .gradient = {gradients_.data(), count_, gradient},
             .masters = {state_.data(), lower_halves},
             .moments = {state_.data() + 4 * count_, count_, formats.moment},
             .weights = has_weights ? Elements{weights_.data(), count_, formats.weight} : Elements{},
             .decision = reinterpret_cast<kernels::Decision*>(decision_.data()),
             .tensors = reinterpret_cast<kernels::TensorRecord*>(records_.data()),
             .coefficients = coefficients_.data()},
            (size_of(gradient) + 2 * (4 + moment_bytes) + (has_weights ? 2 : 0)) * count_};
  }

  /// Only the sum of squares, as on a single rank.
  Workload<kernels::Reduce> make_norm(Format format) {
    Workload<kernels::Reduce> workload = make_reduce(format, 1, false);
    workload.args.shard = nullptr;
    workload.bytes = size_of(format) * count_;
    return workload;
  }

  /// The first rank's share of the model, from all ranks' pieces.
  Workload<kernels::Reduce> make_reduce(Format format, std::size_t ranks, bool accumulate) {
    const std::size_t shard_count = count_ / ranks / kGranule * kGranule;
    random_.fill({gradients_.data(), count_, format});
    random_.fill({state_.data(), shard_count, Format::Fp32});
    std::vector<kernels::Slice> slices = slices_;
    std::erase_if(slices, [&](const kernels::Slice& slice) { return slice.offset >= shard_count; });
    slices.back().count = std::min(slices.back().count, shard_count - slices.back().offset);
    upload(shard_slice_table_, slices);
    return {{.slices = {reinterpret_cast<kernels::Slice*>(shard_slice_table_.data()), slices.size(),
                        slices.back().offset + slices.back().count},
             .pieces = {gradients_.data(), shard_count * size_of(format)},
             .piece_count = ranks,
             .format = format,
             .shard = reinterpret_cast<float*>(state_.data()),
             .accumulate = accumulate,
             .squares = reinterpret_cast<kernels::ExactSum*>(squares_.data())},
            (ranks * size_of(format) + (accumulate ? 8 : 4)) * shard_count};
  }

 private:
  static std::size_t get_padded_end(const kernels::Slice& slice) {
    return slice.offset + detail::round_up(slice.count, kGranule);
  }

  static std::vector<kernels::Slice> make_slices(const Model& model) {
    std::vector<kernels::Slice> slices;
    for (std::size_t index = 0; index < model.tensors().size(); ++index) {
      const std::size_t count = model.elements(TensorId{index});
      if (count > 0) slices.push_back({slices.empty() ? 0 : get_padded_end(slices.back()), count, slices.size()});
    }
    if (model.total_elements() < 1024)
      throw std::runtime_error("timing kernels needs a model of at least 1024 elements");
    return slices;
  }

  [[nodiscard]] CudaDevice& device() const { return watch_.device(); }
  [[nodiscard]] DeviceArray allocate(std::size_t bytes) const { return {device(), bytes, Memory::Device}; }
  [[nodiscard]] kernels::Slices get_slices() const {
    return {reinterpret_cast<kernels::Slice*>(slice_table_.data()), slices_.size(),
            slices_.back().offset + slices_.back().count};
  }

  template <class T>
  void upload(const DeviceArray& to, const std::vector<T>& values) const {
    device().copy(to.data(), values.data(), values.size() * sizeof(T), watch_.stream());
  }

  Stopwatch& watch_;
  RandomSource random_;
  std::vector<kernels::Slice> slices_;
  std::size_t count_;
  DeviceArray gradients_ = allocate(4 * count_), state_ = allocate(12 * count_), weights_ = allocate(2 * count_);
  DeviceArray slice_table_ = allocate(slices_.size() * sizeof(kernels::Slice));
  DeviceArray shard_slice_table_ = allocate(slices_.size() * sizeof(kernels::Slice));
  DeviceArray records_ = allocate(slices_.size() * sizeof(kernels::TensorRecord));
  DeviceArray coefficients_ = allocate(slices_.size() * sizeof(Adam));
  DeviceArray decision_ = allocate(sizeof(kernels::Decision)), squares_ = allocate(sizeof(kernels::ExactSum));
};

}  // namespace bench

#pragma once

#include <algorithm>
#include <cstddef>
#include <random>
#include <vector>

#include "stopwatch.hpp"

namespace bench {

using DeviceArray = detail::OwnedMemory<CudaDevice>;

/// Fills device memory with normal values of a gradient's size. Constant data would draw less power, and can run
/// faster.
class RandomSource {
 public:
  explicit RandomSource(const Stopwatch& watch) : device_(watch.device()), stream_(watch.stream()) {
    std::mt19937 generator;
    std::normal_distribution<float> normal(0, 1e-3F);
    std::vector<float> values(kPeriod);
    for (float& value : values) value = normal(generator);
    device_.copy(values_.data(), values.data(), kPeriod * sizeof(float), stream_);
  }

  void fill(Elements to) const {
    const std::size_t first_count = std::min(kPeriod, to.count);
    device_.launch(kernels::Convert{to.slice(0, first_count), {values_.data(), first_count, Format::Fp32}, false},
                   stream_);
    for (std::size_t filled = first_count; filled < to.count; filled *= 2) {
      const Elements rest = to.slice(filled, std::min(filled, to.count - filled));
      device_.copy(rest.data, to.data, rest.bytes(), stream_);
    }
  }

 private:
  static constexpr std::size_t kPeriod = std::size_t{1} << 20;

  CudaDevice& device_;
  Stream stream_;
  DeviceArray values_{device_, kPeriod * sizeof(float), Memory::Device};
};

}  // namespace bench

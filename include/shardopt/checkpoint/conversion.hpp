#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include <shardopt/core/formats.hpp>
#include <shardopt/kernels/cpu/loops.hpp>

namespace shardopt::detail {

class FormatConverter {
 public:
  /// The result is valid until the next call.
  ConstElements convert(ConstElements values, Format format) {
    if (values.format == format) return values;
    buffer_.resize(std::max(buffer_.size(), values.count));
    const Elements converted{reinterpret_cast<std::byte*>(buffer_.data()), values.count, format};
    kernels::convert_range(isa_, {.to = converted, .from = values, .add = false}, 0, values.count);
    return converted;
  }

 private:
  Isa isa_ = CpuFeatures::detect().best_isa();
  std::vector<float> buffer_;
};

/// Whether a conversion to fp16 has turned a finite value into an infinity.
inline bool has_fp16_overflow(ConstElements values, ConstElements converted) {
  if (converted.format != Format::Fp16 || values.format == Format::Fp16) return false;
  const std::size_t non_finite_count = count_not_finite(converted);
  return non_finite_count > 0 && non_finite_count != count_not_finite(values);
}

}  // namespace shardopt::detail

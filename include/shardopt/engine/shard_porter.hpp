#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <vector>

#include <shardopt/engine/homes/home.hpp>
#include <shardopt/kernels/cpu/loops.hpp>
#include <shardopt/kernels/cpu/uncached.hpp>

namespace shardopt::detail {

struct HomeAddress {
  Home* home = nullptr;
  std::size_t offset = 0;
};

/// Where some elements start, and how they are kept.
struct Spot {
  HomeAddress start;
  Format format = Format::Fp32;
  bool is_split = false;       ///< they are the upper halves of floats
  HomeAddress lower_halves{};  ///< no home for a mere copy of the upper ones

  [[nodiscard]] Spot from(std::size_t element) const {
    Spot later = *this;
    later.start.offset += element * size_of(format);
    later.lower_halves.offset += element * sizeof(BFloat16);
    return later;
  }
};

/// Carries elements between host memory and a Spot, and converts them on the way. It works in place where the host can
/// reach the home, and a window at a time where it cannot.
class ShardPorter {
 public:
  static constexpr std::size_t kWindow = std::size_t{1} << 18;  ///< elements; they stay in cache between two copies

  /// At most a window, valid until the next call. `format` is fp32, or that of a spot that is not split.
  ConstElements fetch(const Spot& from, std::size_t count, Format format) {
    const Elements stored{view(from.start, count * size_of(from.format), staged_), count, from.format};
    if (from.format == format) return stored;
    const Elements wide{room(widened_, count * sizeof(float)), count, Format::Fp32};
    if (!from.is_split) {
      kernels::convert_range(isa_, {.to = wide, .from = stored, .add = false}, 0, count);
      return wide;
    }
    auto* lower = reinterpret_cast<BFloat16*>(view(from.lower_halves, stored.bytes(), staged_lower_));
    kernels::apply_to_range(isa_, kernels::JoinElements{wide.as<float>(), {stored.data, lower}}, 0, count);
    return wide;
  }

  void download(const Spot& from, std::span<float> values) {
    for (std::size_t first = 0; first < values.size(); first += kWindow) {
      const ConstElements part = fetch(from.from(first), std::min(kWindow, values.size() - first), Format::Fp32);
      std::memcpy(&values[first], part.data, part.bytes());
    }
  }

  void upload(ConstElements values, const Spot& to) {
    if (to.format == values.format && !to.is_split) return put(to.start, {values.data, values.bytes()});
    for (std::size_t first = 0; first < values.count; first += kWindow) {
      upload_converted(values.slice(first, std::min(kWindow, values.count - first)), to.from(first));
    }
  }

 private:
  using Staging = std::vector<std::byte>;

  static std::byte* room(Staging& staging, std::size_t bytes) {
    if (staging.size() < bytes) staging = Staging(bytes);
    return staging.data();
  }

  static std::byte* view(HomeAddress from, std::size_t bytes, Staging& staging) {
    if (std::byte* in_place = from.home->host_address(from.offset)) return in_place;
    from.home->read(from.offset, {room(staging, bytes), bytes});
    return staging.data();
  }

  static void put(HomeAddress to, std::span<const std::byte> bytes) {
    if (to.home == nullptr || bytes.empty()) return;
    std::byte* const in_place = to.home->host_address(to.offset);
    if (in_place == nullptr) return to.home->write(to.offset, bytes);
    if (in_place != bytes.data()) kernels::streaming_copy(in_place, bytes.data(), bytes.size());
  }

  // Where to make bytes that are then put at `to`.
  static std::span<std::byte> workplace(HomeAddress to, std::size_t bytes, Staging& staging) {
    std::byte* const in_place = to.home != nullptr ? to.home->host_address(to.offset) : nullptr;
    return {in_place != nullptr ? in_place : room(staging, bytes), bytes};
  }

  void upload_converted(ConstElements values, const Spot& to) {
    const std::span<std::byte> stored = workplace(to.start, values.count * size_of(to.format), staged_);
    if (to.is_split) {
      const std::span<std::byte> lower = workplace(to.lower_halves, stored.size(), staged_lower_);
      const kernels::Masters halves{stored.data(), reinterpret_cast<BFloat16*>(lower.data())};
      kernels::apply_to_range(isa_, kernels::SplitElements{halves, values}, 0, values.count);
      put(to.lower_halves, lower);
    } else {
      kernels::convert_range(isa_, {.to = {stored.data(), values.count, to.format}, .from = values, .add = false}, 0,
                             values.count);
    }
    put(to.start, stored);
  }

  Staging staged_, staged_lower_, widened_;
  Isa isa_ = CpuFeatures::detect().best_isa();
};

}  // namespace shardopt::detail

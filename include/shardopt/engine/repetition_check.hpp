#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <shardopt/engine/channel.hpp>
#include <shardopt/engine/engine.hpp>

namespace shardopt::detail {

/// Finds an initializer that draws from a seeded generator, and so gives different ranges the same values. It compares
/// the starts of a few ranges, and calls the initializer again only if two match: a periodic function is no mistake.
class RepetitionCheck {
 public:
  /// Looks at a rank's first range, and at those that are only a part of their tensor.
  void add_range(const Model& model, TensorId tensor, std::size_t first, std::span<const float> values) {
    if (values.size() < kSampleCount || samples_.size() == kMaxRanges) return;
    if (!samples_.empty() && values.size() == model.elements(tensor)) return;
    const std::uint64_t pattern = compute_pattern(values.first(std::min(values.size(), kPatternCount)));
    if (pattern == 0) return;
    patterns_[samples_.size()] = pattern;
    Sample& sample = samples_.emplace_back(Sample{tensor, first});
    std::copy_n(values.begin(), kSampleCount, sample.values.begin());
  }

  /// Collective. Throws on every rank if values repeat, and are not a function of the element's index.
  void check_initializer(Channel& channel, const Model& model, const Initializer& fill) const {
    Backend& shards = channel.backend();
    const std::vector<Patterns> all = gather_from_all(shards, patterns_, channel.next_label(Purpose::Setup));
    std::size_t repeated_tensor = kNone;
    for (std::size_t index = 0; index < samples_.size() && repeated_tensor == kNone; ++index) {
      std::ptrdiff_t match_count = 0;
      for (const Patterns& patterns : all)
        match_count += std::count(patterns.begin(), patterns.end(), patterns_[index]);
      if (match_count > 1 && !is_function_of_index(samples_[index], fill))
        repeated_tensor = samples_[index].tensor.index;
    }
    const HostGather ranks(shards, shards.replicas());
    repeated_tensor = std::ranges::min(gather_from_all(ranks, repeated_tensor, channel.next_label(Purpose::Setup)));
    if (repeated_tensor == kNone) return;
    throw UsageError({"the initializer gives a range of ", quote(model.tensors()[repeated_tensor].name),
                      " the values of another range, as a seeded generator does; use make_initializer or "
                      "initialize_from_rank_zero"});
  }

 private:
  static constexpr std::size_t kSampleCount = 64;
  static constexpr std::size_t kPatternCount = std::size_t{1} << 15;
  static constexpr std::size_t kMaxRanges = 8;
  static constexpr std::size_t kNone = SIZE_MAX;

  using Patterns = std::array<std::uint64_t, kMaxRanges>;

  struct Sample {
    TensorId tensor;
    std::size_t first;
    std::array<float, kSampleCount> values{};
  };

  // The largest hash of where 64 values in a row rise. Their scale has no effect on it, and a shift by a few draws, as
  // after a small tensor on one rank, seldom has. It is 0 for a constant.
  static std::uint64_t compute_pattern(std::span<const float> values) {
    std::uint64_t rises = 0, pattern = 0;
    for (std::size_t index = 1; index < values.size(); ++index) {
      rises = 2 * rises + (values[index] > values[index - 1] ? 1 : 0);
      if (index + 1 >= kSampleCount && rises != 0) pattern = std::max(pattern, extend_hash(0, rises));
    }
    return pattern;
  }

  static bool is_function_of_index(const Sample& sample, const Initializer& fill) {
    std::array<float, kSampleCount - kGranule> repeated{};
    fill(sample.tensor, sample.first + kGranule, repeated);
    return std::ranges::equal(repeated, std::span(sample.values).subspan(kGranule), {}, bits_of, bits_of);
  }

  Patterns patterns_{};
  std::vector<Sample> samples_;
};

}  // namespace shardopt::detail

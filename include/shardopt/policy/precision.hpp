#pragma once

#include <concepts>
#include <type_traits>

#include <shardopt/core/formats.hpp>

namespace shardopt {

/// The formats in which the user's model reads weights and writes gradients, and in which the state is kept.
struct Formats {
  Format weight = Format::Fp32;
  Format gradient = Format::Fp32;
  bool splits_masters = false;   ///< see SplitFloat
  Format moment = Format::Fp32;  ///< bf16 is rounded stochastically

  /// Of the masters, or of their upper halves.
  [[nodiscard]] constexpr Format master() const { return splits_masters ? Format::Bf16 : Format::Fp32; }

  /// A backward pass that touches fp16 would lose its small gradients without a loss scale.
  [[nodiscard]] constexpr bool scales_loss() const { return weight == Format::Fp16 || gradient == Format::Fp16; }
  bool operator==(const Formats&) const = default;
};

/// An fp32 master that is kept as its bf16 weight and 16 further bits. It loses nothing; the weight rounds ties away
/// from zero.
struct SplitFloat {};

/// The element types of a model. Fp32 weights are their own masters.
template <Element WeightType, Element GradientType = WeightType, class MasterType = float, Element MomentType = float>
struct Precision {
  static_assert(std::same_as<MasterType, float> ||
                    (std::same_as<MasterType, SplitFloat> && std::same_as<WeightType, BFloat16>),
                "shardopt: masters must be float, or SplitFloat beside BFloat16 weights");
  static_assert(!std::same_as<MomentType, Float16>,
                "shardopt: fp16 has too little range for moments; use float or BFloat16");

  using Weight = WeightType;
  using Gradient = GradientType;
  using Master = MasterType;
  using Moment = MomentType;

  static constexpr Formats kFormats{.weight = kFormatOf<Weight>,
                                    .gradient = kFormatOf<Gradient>,
                                    .splits_masters = std::same_as<Master, SplitFloat>,
                                    .moment = kFormatOf<Moment>};
};

using Fp32 = Precision<float>;
using Bf16 = Precision<BFloat16>;
using Fp16 = Precision<Float16>;
using Bf16Compact = Precision<BFloat16, BFloat16, SplitFloat, BFloat16>;

template <class P>
concept PrecisionPolicy = requires {
  { P::kFormats } -> std::convertible_to<Formats>;
};

namespace detail {

/// P, after a check that comes before any of its members is used.
template <class P>
struct CheckedPrecision : std::conditional_t<PrecisionPolicy<P>, P, Fp32> {
  static_assert(PrecisionPolicy<P>,
                "shardopt: the precision must be Fp32, Bf16, Fp16, Bf16Compact or a Precision<Weight, Gradient>");
};

}  // namespace detail
}  // namespace shardopt

#pragma once

// What each kernel does to the lanes of elements at `index`. Vector loops, their tails and CUDA threads share it.
// Formats are branches rather than template arguments: a CPU predicts the branch and waits for memory anyway, while
// each instantiation would cost every user compile time. A CUDA grid passes constants, and the compiler removes the
// branches.

#include <cstddef>
#include <cstdint>

#include <shardopt/core/attributes.hpp>
#include <shardopt/core/formats.hpp>
#include <shardopt/kernels/arguments.hpp>
#include <shardopt/kernels/compact.hpp>
#include <shardopt/kernels/lanes/lane.hpp>

namespace shardopt::kernels {

template <Lane V, class Byte>
SHARDOPT_HOST_DEVICE SHARDOPT_INLINE V load(const BasicElements<Byte>& from, std::size_t index) {
  if (from.format == Format::Fp32) return V::load(from.template as<float>() + index);
  if (from.format == Format::Bf16) return V::load(from.template as<BFloat16>() + index);
  return V::load(from.template as<Float16>() + index);
}

template <Lane V>
SHARDOPT_HOST_DEVICE SHARDOPT_INLINE void store(const V& value, const Elements& to, std::size_t index) {
  if (to.format == Format::Fp32) return value.store(to.as<float>() + index);
  if (to.format == Format::Bf16) return value.store(to.as<BFloat16>() + index);
  value.store(to.as<Float16>() + index);
}

/// The update of one tensor's elements.
template <class Rule>
struct UpdateElements {
  Update args;
  Rule rule;
  float gradient_factor;
  std::uint32_t noise_origin;

  SHARDOPT_HOST_DEVICE UpdateElements(const Update& update, const Slice& slice)
      : args(update),
        rule(static_cast<const Rule*>(update.coefficients)[slice.tensor]),
        gradient_factor(update.decision->gradient_factor),
        noise_origin(noise_origin_at(slice.noise_origin, update.tensors[slice.tensor].steps)) {}

  template <Lane V>
  SHARDOPT_HOST_DEVICE SHARDOPT_INLINE void at(std::size_t index) const {
    V moments[Rule::kMoments + 1];  // an array cannot be empty
    SHARDOPT_UNROLL
    for (std::size_t k = 0; k != Rule::kMoments; ++k) {
      moments[k] = args.moments.format == Format::Fp32 ? V::load(moment<float>(k) + index)
                                                       : V::load(moment<BFloat16>(k) + index);
    }
    V weight = load_master<V>(args.masters, index);
    // An fma, since a plain product could be contracted into the rule's first sum.
    rule(weight, moments, fma(load<V>(args.gradient, index), V(gradient_factor), V(0.0F)));
    store_moments(moments, index);
    store_master(weight, args.masters, index);
    if (args.weights.data == nullptr) return;
    if (args.masters.lower_halves == nullptr) return store(weight, args.weights, index);
    shift_for_split(weight).store_upper(args.weights.as<BFloat16>() + index);
  }

 private:
  template <Element T>
  [[nodiscard]] SHARDOPT_HOST_DEVICE SHARDOPT_INLINE T* moment(std::size_t k) const {
    return reinterpret_cast<T*>(args.moments.data) + k * args.moments.stride;
  }

  template <Lane V>
  SHARDOPT_HOST_DEVICE SHARDOPT_INLINE void store_moments(const V* moments, std::size_t index) const {
    if (args.moments.format == Format::Fp32) {
      SHARDOPT_UNROLL
      for (std::size_t k = 0; k != Rule::kMoments; ++k) moments[k].store(moment<float>(k) + index);
      return;
    }
    Noise<V> noise(noise_origin + static_cast<std::uint32_t>(index));
    SHARDOPT_UNROLL
    for (std::size_t k = 0; k != Rule::kMoments; ++k)
      noise.add_to(moments[k], k).store_upper(moment<BFloat16>(k) + index);
  }
};

/// Between masters and other elements. Only the host does this, for the user's reads and writes and for checkpoints.
struct SplitElements {
  Masters to;
  ConstElements from;

  template <Lane V>
  SHARDOPT_INLINE void at(std::size_t index) const {
    store_master(with_plain_nans(load<V>(from, index)), to, index);
  }
};

struct JoinElements {
  float* to;
  Masters from;

  template <Lane V>
  SHARDOPT_INLINE void at(std::size_t index) const {
    load_master<V>(from, index).store(to + index);
  }
};

struct ConvertElements {
  Convert args;

  template <Lane V>
  SHARDOPT_HOST_DEVICE SHARDOPT_INLINE void at(std::size_t index) const {
    const V value = load<V>(args.from, index);
    store(args.add ? load<V>(args.to, index) + value : value, args.to, index);
  }
};

/// What the update does to a tensor that is not active, if it `writes_idle_weights`.
SHARDOPT_HOST_DEVICE inline ConvertElements narrow_masters(const Update& args) {
  return {{.to = args.weights,
           .from = {args.masters.data, args.weights.count,
                    args.masters.lower_halves == nullptr ? Format::Fp32 : Format::Bf16},
           .add = false}};
}

/// The offset of each of several lanes that follow each other.
template <Lane V>
struct ContiguousLanes {
  SHARDOPT_HOST_DEVICE static constexpr std::size_t get_offset(std::size_t lane) { return lane * V::kWidth; }
};

template <Element Piece, class Offsets, Lane V, std::size_t N>
SHARDOPT_HOST_DEVICE SHARDOPT_INLINE void add_pieces(const Reduce& args, std::size_t index, V (&sum)[N]) {
  SHARDOPT_NO_UNROLL
  for (std::size_t rank = 0; rank < args.piece_count; ++rank) {
    const Piece* piece = reinterpret_cast<const Piece*>(args.pieces[rank]) + index;
    SHARDOPT_UNROLL
    for (std::size_t k = 0; k < N; ++k) sum[k] = sum[k] + V::load(piece + Offsets::get_offset(k));
  }
}

/// Reduces N lanes, and leaves their new values in `sum` too.
template <Lane V, std::size_t N, class Offsets = ContiguousLanes<V>>
SHARDOPT_HOST_DEVICE SHARDOPT_INLINE void reduce_at(const Reduce& args, std::size_t index, V (&sum)[N],
                                                    Offsets /*offsets*/ = {}) {
  SHARDOPT_UNROLL
  for (std::size_t k = 0; k < N; ++k) sum[k] = V(0.0F);
  if (args.format == Format::Fp32) add_pieces<float, Offsets>(args, index, sum);
  if (args.format == Format::Bf16) add_pieces<BFloat16, Offsets>(args, index, sum);
  if (args.format == Format::Fp16) add_pieces<Float16, Offsets>(args, index, sum);
  if (args.shard == nullptr) return;
  float* const shard = args.shard + index;
  if (args.accumulate) {
    SHARDOPT_UNROLL
    for (std::size_t k = 0; k < N; ++k) sum[k] = V::load(shard + Offsets::get_offset(k)) + sum[k];
  }
  SHARDOPT_UNROLL
  for (std::size_t k = 0; k < N; ++k) sum[k].store(shard + Offsets::get_offset(k));
}

/// The first level of a granule's tree, for lanes that are half a granule apart.
template <Lane V>
SHARDOPT_HOST_DEVICE SHARDOPT_INLINE V add_squares(const V& lower, const V& upper) {
  return fma(upper, upper, lower * lower);
}

/// The same tree at every width: the upper half of the granule is added onto the lower until one float is left.
template <Lane V, std::size_t N>
SHARDOPT_INLINE float sum_of_squares(const V (&granule)[N]) {
  V sums[N / 2];
  SHARDOPT_UNROLL
  for (std::size_t k = 0; k < N / 2; ++k) sums[k] = add_squares(granule[k], granule[k + N / 2]);
  for (std::size_t half = N / 4; half > 0; half /= 2) {
    for (std::size_t k = 0; k < half; ++k) sums[k] = sums[k] + sums[k + half];
  }
  return fold(sums[0]);
}

}  // namespace shardopt::kernels

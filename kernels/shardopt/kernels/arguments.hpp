#pragma once

// What a device is asked to launch. Each pointer is to device memory, and each launch covers a whole bucket.

#include <cstddef>
#include <cstdint>

#include <shardopt/core/attributes.hpp>
#include <shardopt/core/formats.hpp>
#include <shardopt/kernels/exact_sum.hpp>
#include <shardopt/kernels/verdict.hpp>

namespace shardopt {

/// One run of bytes from each rank: evenly spaced, or wherever a table says.
struct Pieces {
  const std::byte* first = nullptr;
  std::size_t stride = 0;
  const std::byte* const* table = nullptr;  ///< read when the kernel runs, so it may be filled in stream order

  SHARDOPT_HOST_DEVICE const std::byte* operator[](std::size_t rank) const {
    return table != nullptr ? table[rank] : first + rank * stride;
  }
};

namespace kernels {

/// The elements of one tensor within a shard. It starts on a granule.
struct Slice {
  std::size_t offset;
  std::size_t count;
  std::size_t tensor;
  bool counts_in_norm = true;      ///< if not, its squares count only if they are not finite
  std::uint32_t noise_origin = 0;  ///< added to an index in the shard, it names the element whatever the layout
};

/// The slices of one shard, in order. Kernels neither read nor write the padding between them.
struct Slices {
  const Slice* data = nullptr;
  std::size_t count = 0;
  std::size_t extent = 0;  ///< where the last one ends, or is cut off
};

/// Widens the pieces, adds them in rank order, puts the sum into the shard, and adds its squares to `squares`.
struct Reduce {
  Slices slices{};
  Pieces pieces{};
  std::size_t piece_count = 0;
  Format format = Format::Fp32;
  float* shard = nullptr;   ///< null only squares the sum
  bool accumulate = false;  ///< adds to the shard, where false overwrites it
  ExactSum* squares = nullptr;
};

/// Floats, or if there are `lower_halves`, their upper halves as bf16.
struct Masters {
  std::byte* data;
  BFloat16* lower_halves = nullptr;
};

/// One run for each moment, in fp32 or bf16.
struct Moments {
  std::byte* data;
  std::size_t stride;  ///< in elements
  Format format = Format::Fp32;
};

/// Applies the rule to each active tensor, with the gradient that the decision scales, and narrows the new weights.
struct Update {
  Slices slices;
  ConstElements gradient;
  Masters masters;
  Moments moments;
  Elements weights;  ///< empty if they are their own masters
  const Decision* decision;
  const TensorRecord* tensors;
  const void* coefficients;
  bool writes_idle_weights = false;  ///< of tensors that are not active too, where `weights` is a fresh buffer
};

/// `to = from` or `to += from`, worked out in fp32.
struct Convert {
  Elements to;
  ConstElements from;
  bool add;
};

}  // namespace kernels
}  // namespace shardopt

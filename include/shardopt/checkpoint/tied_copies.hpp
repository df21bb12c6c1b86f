#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include <shardopt/checkpoint/archive.hpp>
#include <shardopt/checkpoint/conversion.hpp>
#include <shardopt/checkpoint/element_checksum.hpp>
#include <shardopt/checkpoint/matching.hpp>

namespace shardopt::detail {

/// Only one of the stored copies of a tied tensor is loaded, so this throws unless the others have the same weights.
/// It compares one stripe of their elements.
inline void check_tied_copies(const Archive& archive, const Path& path, const Matching& matching, Stripe stripe) {
  if (matching.get_tied_copies().empty()) return;
  const std::vector<StoredTensor>& stored = archive.manifest().tensors;
  Archive::Wanted ranges(stored.size());
  for (const auto& [copy, tensor] : matching.get_tied_copies()) {
    const std::size_t first = stripe.get_begin(stored[copy].elements());
    ranges[copy] = ranges[*matching.source(tensor)] = {{first, stripe.get_end(stored[copy].elements()) - first}};
  }
  std::vector<std::uint64_t> checksums(stored.size());
  FormatConverter converter;
  BlockReader::read(
      archive.locate(0, ranges, stripe.index, stripe.count),
      [&](std::size_t /*field*/, std::size_t tensor, std::size_t first, ConstElements values) {
        checksums[tensor] += compute_element_checksum(0, first, converter.convert(values, Format::Fp32));
      },
      [&](std::size_t tensor, std::size_t offset, std::span<const std::byte> bytes) {
        checksums[tensor] += sum_weighted_bits<std::uint8_t>(0, offset, bytes);
      });
  for (const auto& [copy, tensor] : matching.get_tied_copies()) {
    const std::size_t source = *matching.source(tensor);
    if (checksums[copy] == checksums[source]) continue;
    throw CheckpointError({path.string(), ": ", quote(stored[copy].name), " differs from ", quote(stored[source].name),
                           ", but the model ties them; untie them, or ignore one with `rename`"});
  }
}

}  // namespace shardopt::detail

#pragma once

// Converts a buffer that is stored in another dtype than the model's.

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include <shardopt/checkpoint/untrusted.hpp>
#include <shardopt/core/dtypes.hpp>

namespace shardopt::detail {

/// Moves one element to and from a long double, which holds every 64-bit integer exactly.
struct ScalarCodec {
  std::string_view dtype;
  std::size_t bytes;
  bool is_integer;
  long double (*decode)(const std::byte* source);
  void (*encode)(long double value, std::byte* destination);  ///< a value outside an integer's range becomes 0

  static std::optional<ScalarCodec> find(std::string_view dtype) {
    for (const ScalarCodec& codec :
         {make<float>("F32"), make<BFloat16>("BF16"), make<Float16>("F16"), make<double>("F64"),
          make<std::int64_t>("I64"), make<std::uint64_t>("U64"), make<std::int32_t>("I32"), make<std::uint32_t>("U32"),
          make<std::int16_t>("I16"), make<std::uint16_t>("U16"), make<std::int8_t>("I8"), make<std::uint8_t>("U8"),
          make<bool>("BOOL")}) {
      if (codec.dtype == dtype) return codec;
    }
    return std::nullopt;
  }

 private:
  template <class T>
  static ScalarCodec make(std::string_view dtype) {
    // A file's BOOL may be any byte, and the 16-bit formats convert only through float.
    using Stored = std::conditional_t<std::is_same_v<T, bool>, std::uint8_t, T>;
    using Arithmetic = std::conditional_t<std::is_arithmetic_v<T>, T, float>;
    const auto decode = [](const std::byte* source) {
      Stored stored{};
      std::memcpy(&stored, source, sizeof stored);
      return static_cast<long double>(static_cast<Arithmetic>(stored));
    };
    const auto encode = [](long double value, std::byte* destination) {
      if constexpr (std::is_integral_v<T>) {
        if (!is_finite(static_cast<double>(value)) || value < static_cast<long double>(std::numeric_limits<T>::min()) ||
            value > static_cast<long double>(std::numeric_limits<T>::max()))
          value = 0;
      }
      const auto stored = static_cast<Stored>(static_cast<Arithmetic>(value));
      std::memcpy(destination, &stored, sizeof stored);
    };
    return {dtype, sizeof(Stored), std::is_integral_v<T>, decode, encode};
  }
};

/// Rounds between floating-point dtypes, but refuses an overflow. Any other conversion must be exact, unless
/// `rounds_integers` lets an integer become the nearest floating-point value.
inline std::vector<std::byte> convert_buffer(std::string_view name, std::span<const std::byte> bytes,
                                             std::string_view source_dtype, std::string_view target_dtype,
                                             bool rounds_integers) {
  if (source_dtype == target_dtype) return {bytes.begin(), bytes.end()};
  const std::optional<ScalarCodec> source = ScalarCodec::find(source_dtype), target = ScalarCodec::find(target_dtype);
  const auto make_error = [&](Words cause) {
    return Malformed({quote(name), " has the dtype ", source_dtype, " there and ", target_dtype, " here, ", join(cause),
                      "; declare it as a ModelBuffer of its stored dtype"});
  };
  if (!source || !target) throw make_error({"and there is no conversion"});
  std::vector<std::byte> converted(bytes.size() / source->bytes * target->bytes);
  for (std::size_t index = 0; index < bytes.size() / source->bytes; ++index) {
    const long double value = source->decode(&bytes[index * source->bytes]);
    target->encode(value, &converted[index * target->bytes]);
    if (rounds_integers && source->is_integer && !target->is_integer) continue;
    const long double result = target->decode(&converted[index * target->bytes]);
    if (is_finite(static_cast<double>(result)) != is_finite(static_cast<double>(value)) ||
        ((source->is_integer || target->is_integer) && result != value))
      throw make_error({"which cannot hold element ", index});
  }
  return converted;
}

}  // namespace shardopt::detail

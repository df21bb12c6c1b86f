#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <type_traits>

#include <shardopt/core/attributes.hpp>

namespace shardopt {
namespace detail {

// The builtin, because device code cannot call std::bit_cast.
SHARDOPT_HOST_DEVICE constexpr std::uint32_t bits_of(float value) { return __builtin_bit_cast(std::uint32_t, value); }
SHARDOPT_HOST_DEVICE constexpr float float_from(std::uint32_t bits) { return __builtin_bit_cast(float, bits); }

inline constexpr std::uint32_t kSignMask = 0x8000'0000;
inline constexpr std::uint32_t kExponentMask = 0x7F80'0000;
inline constexpr std::uint32_t kFractionMask = 0x007F'FFFF;

/// Works on the bits, because -ffast-math folds std::isfinite to true.
SHARDOPT_HOST_DEVICE constexpr bool is_finite(double value) {
  return (__builtin_bit_cast(std::uint64_t, value) >> 52 & 0x7FF) != 0x7FF;
}

/// `value / 2^shift`, rounded to nearest, ties to even.
SHARDOPT_HOST_DEVICE constexpr std::uint32_t round_shift(std::uint32_t value, std::uint32_t shift) {
  return (value + (1U << (shift - 1)) - 1 + (value >> shift & 1)) >> shift;
}

}  // namespace detail

/// The upper half of a float. Narrowing rounds to nearest, ties to even.
struct BFloat16 {
  std::uint16_t bits;

  BFloat16() = default;
  SHARDOPT_HOST_DEVICE constexpr explicit BFloat16(float value) : bits(static_cast<std::uint16_t>(narrow(value))) {}
  SHARDOPT_HOST_DEVICE constexpr operator float() const { return detail::float_from(std::uint32_t{bits} << 16); }

 private:
  SHARDOPT_HOST_DEVICE static constexpr std::uint32_t narrow(float value) {
    const std::uint32_t wide = detail::bits_of(value);
    const bool is_nan = (wide & ~detail::kSignMask) > detail::kExponentMask;
    return is_nan ? wide >> 16 | 0x40 : detail::round_shift(wide, 16);
  }
};

/// IEEE 754 binary16. Both conversions give the same bits as x86's F16C instructions.
struct Float16 {
  std::uint16_t bits;

  Float16() = default;
  SHARDOPT_HOST_DEVICE constexpr explicit Float16(float value)
      : bits(static_cast<std::uint16_t>((detail::bits_of(value) & detail::kSignMask) >> 16 |
                                        narrow(detail::bits_of(value) & ~detail::kSignMask))) {}
  SHARDOPT_HOST_DEVICE constexpr operator float() const {
    return detail::float_from((bits & 0x8000U) << 16 | widen(bits & 0x7FFFU));
  }

 private:
  static constexpr std::uint32_t kInfinity = 0x7C00;
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;

  SHARDOPT_HOST_DEVICE static constexpr std::uint32_t narrow(std::uint32_t magnitude) {
    if (magnitude > detail::kExponentMask) return 0x7E00 | (magnitude >> 13 & 0x3FF);
    if (magnitude >= detail::bits_of(0x1p16F)) return kInfinity;
    if (magnitude >= detail::bits_of(0x1p-14F)) return detail::round_shift(magnitude - kRebias, 13);
    if (magnitude < detail::bits_of(0x1p-25F)) return 0;
    return detail::round_shift((magnitude & detail::kFractionMask) | 1U << 23, 126 - (magnitude >> 23));
  }

  SHARDOPT_HOST_DEVICE static constexpr std::uint32_t widen(std::uint32_t magnitude) {
    if (magnitude > kInfinity) return 0x7FC0'0000 | magnitude << 13;
    if (magnitude == kInfinity) return detail::kExponentMask;
    if (magnitude >= 0x400) return (magnitude << 13) + kRebias;
    return detail::bits_of(static_cast<float>(magnitude) * 0x1p-24F);
  }
};

template <class T>
concept Element = std::same_as<T, float> || std::same_as<T, BFloat16> || std::same_as<T, Float16>;

/// Stands for an element type that is known only at run time.
struct AnyElement {};

template <class T>
concept ElementOrAny = Element<T> || std::same_as<T, AnyElement>;

/// An element type as a value, for the code that only moves bytes.
enum class Format : std::uint8_t { Fp32, Bf16, Fp16 };

template <Element T>
inline constexpr Format kFormatOf = std::same_as<T, float>      ? Format::Fp32
                                    : std::same_as<T, BFloat16> ? Format::Bf16
                                                                : Format::Fp16;

constexpr std::size_t size_of(Format format) { return format == Format::Fp32 ? 4 : 2; }

constexpr std::string_view name_of(Format format) {
  if (format == Format::Fp32) return "fp32";
  return format == Format::Bf16 ? "bf16" : "fp16";
}

/// Calls `visitor(std::type_identity<T>{})` with the element type that `format` stands for.
template <class Visitor>
void visit_format(Format format, const Visitor& visitor) {
  switch (format) {
    case Format::Fp32:
      return visitor(std::type_identity<float>{});
    case Format::Bf16:
      return visitor(std::type_identity<BFloat16>{});
    case Format::Fp16:
      return visitor(std::type_identity<Float16>{});
  }
}

/// Elements whose type is known at run time. They may lie in device memory.
template <class Byte>
struct BasicElements {
  Byte* data = nullptr;
  std::size_t count = 0;
  Format format = Format::Fp32;

  [[nodiscard]] std::size_t bytes() const { return count * size_of(format); }
  [[nodiscard]] BasicElements slice(std::size_t first, std::size_t length) const {
    return {data + first * size_of(format), length, format};
  }
  template <Element T>
  [[nodiscard]] SHARDOPT_HOST_DEVICE auto* as() const {
    return reinterpret_cast<std::conditional_t<std::is_const_v<Byte>, const T, T>*>(data);
  }
  /// Calls `visitor` with a span of the elements' type.
  template <class Visitor>
  void visit(const Visitor& visitor) const {
    visit_format(format, [&]<class T>(std::type_identity<T>) { visitor(std::span(as<T>(), count)); });
  }
  template <std::same_as<const std::byte> Const>
  operator BasicElements<Const>() const {
    return {data, count, format};
  }
};

using Elements = BasicElements<std::byte>;
using ConstElements = BasicElements<const std::byte>;

template <Element T>
Elements elements_of(T* data, std::size_t count) {
  return {reinterpret_cast<std::byte*>(data), count, kFormatOf<T>};
}
template <Element T>
ConstElements elements_of(const T* data, std::size_t count) {
  return {reinterpret_cast<const std::byte*>(data), count, kFormatOf<T>};
}

namespace detail {

/// Of elements in host memory.
inline std::size_t count_not_finite(ConstElements values) {
  // Eight bytes at a time. Adding one to an exponent carries out of it only if all of its bits are set.
  const std::uint64_t exponents = values.format == Format::Fp32   ? 0x7F80'0000'7F80'0000
                                  : values.format == Format::Bf16 ? 0x7F80'7F80'7F80'7F80
                                                                  : 0x7C00'7C00'7C00'7C00;
  const std::uint64_t ones = exponents & ~(exponents << 1);
  std::size_t count = 0;
  const auto add = [&](std::size_t at, std::size_t bytes) {
    std::uint64_t word = 0;
    std::memcpy(&word, values.data + at, bytes);
    for (std::uint64_t carries = ((word & exponents) + ones) & ~exponents; carries != 0; carries &= carries - 1)
      ++count;
  };
  const std::size_t whole = values.bytes() / 8 * 8;
  for (std::size_t at = 0; at < whole; at += 8) add(at, 8);
  if (whole < values.bytes()) add(whole, values.bytes() - whole);
  return count;
}

}  // namespace detail
}  // namespace shardopt

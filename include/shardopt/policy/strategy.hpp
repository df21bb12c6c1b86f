#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include <shardopt/policy/offload.hpp>
#include <shardopt/policy/precision.hpp>
#include <shardopt/policy/stage.hpp>

namespace shardopt {

enum class RuleKind : std::uint8_t { Adam, Sgd, Lion };

constexpr std::string_view name_of(RuleKind rule) {
  if (rule == RuleKind::Adam) return "adam";
  return rule == RuleKind::Sgd ? "sgd" : "lion";
}

inline constexpr std::array<Formats, 4> kPresetFormats{Fp32::kFormats, Bf16::kFormats, Fp16::kFormats,
                                                       Bf16Compact::kFormats};

/// Of one of the presets.
constexpr std::string_view name_of(const Formats& formats) {
  return formats == Bf16Compact::kFormats ? "bf16-compact" : name_of(formats.weight);
}

/// The policies of a PartitionedOptimizer, as values.
struct Strategy {
  Stage stage = Stage::One;
  Formats formats{};
  Offload offload = Offload::None;
  RuleKind rule = RuleKind::Adam;
};

}  // namespace shardopt

#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include <doctest/doctest.h>

#include "rig.hpp"

namespace testing {

inline constexpr std::array kStages{Stage::One, Stage::Two, Stage::Three};
inline constexpr std::array kFormats{Format::Fp32, Format::Bf16, Format::Fp16};
inline constexpr std::array kWorldSizes{1, 2, 3, 5, 8};

inline constexpr float kInfinity = HUGE_VALF;

/// A case's own sizes often leave everything with rank 0, so it is repeated at a multiple that reaches every rank.
inline constexpr std::array<std::size_t, 2> kMultiples{1, 67};

/// Calls `body` with `base` at every stage, on both devices, in each of `formats`.
inline void for_each_setup(Setup base, const std::function<void(const Setup&)>& body,
                           const std::vector<Format>& formats = {kFormats.begin(), kFormats.end()}) {
  std::size_t count = 0;
  for (const Stage stage : kStages) {
    for (const Format format : formats) {
      for (const Hardware hardware : {Hardware::Host, Hardware::Device}) {
        base.stage = stage;
        base.format = format;
        base.hardware = hardware;
        base.seed = count++ / 2;
        INFO(to_string(base));
        body(base);
      }
    }
  }
  REQUIRE(count >= 6);
}

/// Runs `body` on each rank of each of those setups.
inline void run_everywhere(int ranks, const Model& model, const AdamOptions& options,
                           const std::function<void(Optimizer&, int rank)>& body,
                           const std::vector<Format>& formats = {kFormats.begin(), kFormats.end()}) {
  for_each_setup(
      {.ranks = ranks}, [&](const Setup& setup) { run(setup, model, options, body); }, formats);
}

/// Tensors named "a", "b" and so on, each in a unit of its own.
inline Model model_of(const std::vector<std::size_t>& sizes, std::size_t multiple = 1) {
  Model model;
  for (UnitId unit = 0; unit < sizes.size(); ++unit) {
    model.add({.name = std::string(1, static_cast<char>('a' + unit)), .shape = {sizes[unit] * multiple}, .unit = unit});
  }
  return model;
}
inline constexpr TensorId kA{0}, kB{1}, kC{2};

inline bool all_near(const Values& values, double expected, double tolerance = 1e-6) {
  return !values.empty() && std::all_of(values.begin(), values.end(), [&](float value) {
    return std::abs(static_cast<double>(value) - expected) <= tolerance * std::abs(expected);
  });
}
inline bool all_equal(const Values& values, double expected) { return all_near(values, expected, 0); }

inline Values counting(std::size_t count, float first = 0) {
  Values values(count);
  for (float& value : values) value = first++;
  return values;
}

/// The message of the `Expected` that `call` throws. Any other exception fails the test.
template <class Expected>
std::string message_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const Expected& error) {
    return error.what();
  }
  return "nothing was thrown";
}

}  // namespace testing

/// Checks that the statement throws `Expected`, with `text` in its message.
#define CHECK_FAILS(Expected, text, ...) \
  CHECK(doctest::String(testing::message_of<Expected>([&] { __VA_ARGS__; }).c_str()) == doctest::Contains(text))

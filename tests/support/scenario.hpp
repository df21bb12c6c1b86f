#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "rig.hpp"

namespace testing {

/// A training run that is a function of its seed: the model, the groups and how they change, how many passes each
/// step has, their weights, and which rank has which gradient.
struct Scenario {
  static constexpr std::size_t kSteps = 4;

  std::uint64_t seed;
  Model model;
  AdamOptions options;
  std::optional<std::size_t> overflow_step{};  ///< in which one rank has one infinite element, in mid-window
  bool has_gradient_in_every_step = false;     ///< a step with none would be skipped
  std::optional<std::size_t> passes{};         ///< in every step
  bool is_compact = false;                     ///< plays bf16 as Bf16Compact

  explicit Scenario(std::uint64_t scenario_seed);
  Scenario(std::uint64_t scenario_seed, Model given_model);
};

/// How the gradients are handed over. None of it may change the result.
struct Delivery {
  bool pushes = false;    ///< rather than in place
  bool shuffles = false;  ///< each rank in its own order
  bool flags_last = true;
  bool peeks = true;  ///< reads the gradients before the second step
};

/// All that a rank can observe of a run.
struct Trajectory {
  std::vector<StepResult> steps;
  std::vector<Values> weights_seen;  ///< by each forward pass, tensor by tensor
  std::vector<Values> gradients;     ///< of the second step, if peeked at
  std::vector<Values> masters, first_moments, second_moments;
  std::vector<std::uint64_t> tensor_steps;

  /// Compares bits, and leaves out the gradients if either run did not peek.
  [[nodiscard]] bool is_identical_to(const Trajectory& other) const;
};

Trajectory play(const Scenario& scenario, Rank& rank, Stage stage, Format format, const Delivery& delivery = {},
                Offload offload = Offload::None);

/// Plays on threads, and checks that all ranks observe the same.
Trajectory play(const Scenario& scenario, const Setup& setup, const Delivery& delivery = {});

void check_against_reference(const Scenario& scenario, const Setup& setup, const Trajectory& trajectory);

float round_to(Format format, float value);

}  // namespace testing

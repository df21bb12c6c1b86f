#pragma once

// What the ranks tell each other about a step, and how that is merged.

#include <cstddef>
#include <cstdint>

#include <shardopt/core/attributes.hpp>
#include <shardopt/kernels/exact_sum.hpp>
#include <shardopt/kernels/loss_scaler.hpp>

namespace shardopt::kernels {

enum class Fault : std::uint8_t {
  None,
  SettingsDiffer,
  ProgressDiffers,
  Diverged,
  Aborted,
  ScaleAtMinimum,
  TooManySkips
};

/// What lasts from one step to the next.
struct Ledger {
  std::uint64_t steps = 0;
  std::uint64_t consecutive_skips = 0;
  LossScaler scaler{};
};

/// What one rank knows. One bit per tensor follows it in memory, set if the rank had a gradient.
struct Ballot {
  static constexpr std::uint32_t kFarAway = UINT32_MAX;

  ExactSum squares;             ///< of the rank's gradient shard. The reduction writes this, and the host the rest.
  double weight;                ///< of the rank's passes
  double divisor;               ///< negative to use the weight
  std::uint64_t history;        ///< a hash of the rank's collectives
  std::uint64_t settings;       ///< a hash of its groups
  std::uint64_t model_history;  ///< a hash of the votes that all parts of the model have shared
  bool speaks_for_its_part;
  bool has_any_gradient = false;
  bool has_aborted = false;  ///< its communicator, before this ballot left: what it sent earlier may be stale
  Fault fault = Fault::None;
  std::uint32_t dissenter = kFarAway;  ///< a rank that disagreed, if it shares this one's shards
  std::uint64_t saved_step = 0;        ///< the latest that this part saved or loaded; then 0 unless all parts agree
  Ledger ledger{};                     ///< only for the other parts of a model, which may have loaded another step

  static constexpr std::size_t presence_words(std::size_t tensors) { return (tensors + 63) / 64; }
  static constexpr std::size_t bytes(std::size_t tensors) { return sizeof(Ballot) + 8 * presence_words(tensors); }

  [[nodiscard]] SHARDOPT_HOST_DEVICE std::uint64_t* presence() { return reinterpret_cast<std::uint64_t*>(this + 1); }
  [[nodiscard]] SHARDOPT_HOST_DEVICE const std::uint64_t* presence() const {
    return reinterpret_cast<const std::uint64_t*>(this + 1);
  }
  [[nodiscard]] SHARDOPT_HOST_DEVICE bool has_gradient(std::size_t tensor) const {
    return (presence()[tensor / 64] >> tensor % 64 & 1) != 0;
  }
  void set_has_gradient(std::size_t tensor) {
    presence()[tensor / 64] |= std::uint64_t{1} << tensor % 64;
    has_any_gradient = true;
  }
};

/// Merges the ballots of one group of ranks into this rank's own. A vote is one such round for each group.
struct Tally {
  enum class Round : std::uint8_t {
    Shards,    ///< different elements and passes
    Replicas,  ///< the same elements, which are summed already, and different passes
    Faults,    ///< the shards again, as each has heard from different replicas
    Parts,     ///< different tensors, and the same passes
  };

  Round round;
  Ballot* own;
  const std::byte* ballots;
  std::size_t ballot_bytes;
  std::size_t count;
  std::size_t presence_words;

  [[nodiscard]] SHARDOPT_HOST_DEVICE const Ballot& ballot(std::size_t rank) const {
    return *reinterpret_cast<const Ballot*>(ballots + rank * ballot_bytes);
  }

  /// The work is this many tasks, which may run in any order.
  [[nodiscard]] SHARDOPT_HOST_DEVICE std::size_t tasks() const { return 1 + ExactSum::kBins + presence_words; }

  SHARDOPT_HOST_DEVICE void run(std::size_t task) const {
    if (task == 0) return merge_header();
    if (task > ExactSum::kBins) return merge_presence(task - 1 - ExactSum::kBins);
    if (round == Round::Shards || round == Round::Parts) merge_bin(task - 1);
  }

 private:
  SHARDOPT_HOST_DEVICE void merge_bin(std::size_t bin) const {
    std::uint64_t sum = 0;
    for (std::size_t rank = 0; rank < count; ++rank) {
      if (round == Round::Shards || ballot(rank).speaks_for_its_part) sum += ballot(rank).squares.bins[bin];
    }
    own->squares.bins[bin] = sum;
  }

  SHARDOPT_HOST_DEVICE void merge_presence(std::size_t word) const {
    std::uint64_t any = 0;
    for (std::size_t rank = 0; rank < count; ++rank) any |= ballot(rank).presence()[word];
    own->presence()[word] = any;
  }

  // Within a part, only the rank that publishes checkpoints knows of a save.
  SHARDOPT_HOST_DEVICE void merge_saved_step() const {
    std::uint64_t newest = 0;
    bool all_agree = true;
    for (std::size_t rank = 0; rank < count; ++rank) {
      newest = ballot(rank).saved_step > newest ? ballot(rank).saved_step : newest;
      all_agree = all_agree && ballot(rank).saved_step == ballot(0).saved_step;
    }
    own->saved_step = round != Round::Parts || all_agree ? newest : 0;
  }

  // After a failed gather the ballots are stale or garbage, so this also keeps such a step from committing.
  [[nodiscard]] SHARDOPT_HOST_DEVICE Fault disagreement_with(const Ballot& other) const {
    if (round == Round::Parts ? other.model_history != own->model_history : other.history != own->history)
      return Fault::Diverged;
    if (other.has_aborted) return Fault::Aborted;
    if (round == Round::Parts &&
        (other.ledger.steps != own->ledger.steps || other.ledger.scaler.scale != own->ledger.scaler.scale))
      return Fault::ProgressDiffers;
    const bool differs =
        round == Round::Parts ? own->divisor < 0 && other.weight != own->weight : other.settings != own->settings;
    return differs || other.divisor != own->divisor ? Fault::SettingsDiffer : Fault::None;
  }

  SHARDOPT_HOST_DEVICE void merge_header() const {
    const bool adds_weights = round == Round::Shards || round == Round::Replicas;
    double weight = 0;
    for (std::size_t rank = 0; rank < count; ++rank) {
      const Ballot& other = ballot(rank);
      weight = adds_weights ? weight + other.weight : other.weight > weight ? other.weight : weight;
      const Fault found = disagreement_with(other);
      if (found != Fault::Diverged && other.has_any_gradient) own->has_any_gradient = true;
      const Fault fault = found == Fault::Diverged || found > other.fault ? found : other.fault;
      if (fault <= own->fault) continue;
      own->fault = fault;
      own->dissenter = round == Round::Shards ? static_cast<std::uint32_t>(rank) : Ballot::kFarAway;
    }
    own->weight = weight;
    merge_saved_step();
  }
};

}  // namespace shardopt::kernels

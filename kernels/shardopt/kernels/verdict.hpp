#pragma once

// The decision whether and how to apply a step. It runs on the device, from the merged ballot of all ranks, and gives
// the same bits on each.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include <shardopt/core/attributes.hpp>
#include <shardopt/core/formats.hpp>
#include <shardopt/kernels/ballot.hpp>
#include <shardopt/kernels/loss_scaler.hpp>

namespace shardopt {

enum class Outcome : std::uint8_t {
  Applied,
  NonFinite,   ///< skipped: a gradient held an infinity or a NaN, or was too large to square
  ZeroWeight,  ///< skipped: the passes' weights, or the divisor, came to zero
  Refused,     ///< skipped: the ranks disagreed, which is also thrown as a MismatchError
  NoGradient,  ///< skipped: no tensor had a gradient on any rank
};

constexpr std::string_view describe(Outcome outcome) {
  switch (outcome) {
    case Outcome::Applied:
      return "it was applied";
    case Outcome::NonFinite:
      return "a gradient was not finite";
    case Outcome::ZeroWeight:
      return "the passes had no weight";
    case Outcome::NoGradient:
      return "no tensor had a gradient; each pass must push its gradients or ask for their spans again";
    case Outcome::Refused:
      break;
  }
  return "the ranks disagreed";
}

namespace kernels {

struct Decision {
  Ledger ledger{};  ///< after this step
  Outcome outcome = Outcome::ZeroWeight;
  Fault fault = Fault::None;
  std::uint32_t dissenter = 0;   ///< as in the ballot
  float loss_scale = 1;          ///< that the gradients carried
  float gradient_factor = 0;     ///< averages, unscales and clips the summed gradient
  double denominator = 0;        ///< averages and unscales it
  double norm = 0;               ///< of the mean gradient, before clipping
  std::uint64_t saved_step = 0;  ///< as in the ballot
};

struct TensorRecord {
  std::uint64_t steps = 0;
  std::uint32_t group = 0;
  bool active = false;  ///< whether the latest step updates it
};

struct VerdictRules {
  double max_norm = 0;  ///< 0 for no clipping
  bool scales_loss = false;
  LossScaling scaling{};
  std::uint64_t max_consecutive_skips = 0;
};

enum class Commit : std::uint8_t {
  Nothing,   ///< only measures the norm
  OnlySkip,  ///< counts a step that would be skipped, and applies none
  Step,
};

struct Decide {
  const Ballot* ballot;
  VerdictRules rules;
  Commit commit;
  Decision* decision;
  TensorRecord* tensors;
  std::size_t tensor_count;
  const void* groups;  ///< the rule's groups
  void* coefficients;  ///< one instance of the rule per tensor
};

SHARDOPT_HOST_DEVICE inline Outcome measure(const Decide& args, Decision& decision) {
  constexpr double kClipGuard = 1e-6;       // as in torch.nn.utils.clip_grad_norm_
  constexpr double kMaxSquarable = 0x1p63;  // a larger gradient would overflow a second moment

  const Ballot& ballot = *args.ballot;
  const ExactSum& squares = ballot.squares;
  decision.denominator =
      (ballot.divisor < 0 ? ballot.weight : ballot.divisor) * static_cast<double>(decision.loss_scale);
  if (ballot.weight == 0 || decision.denominator == 0) return Outcome::ZeroWeight;
  if (!ballot.has_any_gradient) return Outcome::NoGradient;
  if (!squares.is_finite()) {
    decision.norm = static_cast<double>(detail::float_from(detail::kExponentMask));
    return Outcome::NonFinite;
  }
  decision.norm = ::sqrt(squares.value()) / decision.denominator;
  const double allowed = args.rules.max_norm / (decision.norm + kClipGuard);
  const double clip = args.rules.max_norm > 0 && allowed < 1 ? allowed : 1;
  const double factor = clip / decision.denominator;
  if (decision.norm * clip >= kMaxSquarable || factor >= 0x1p127) return Outcome::NonFinite;
  decision.gradient_factor = static_cast<float>(factor);
  return Outcome::Applied;
}

SHARDOPT_HOST_DEVICE inline void advance_ledger(const VerdictRules& rules, Decision& decision) {
  Ledger& ledger = decision.ledger;
  if (decision.outcome == Outcome::Applied) {
    ++ledger.steps;
    ledger.consecutive_skips = 0;
    if (rules.scales_loss) ledger.scaler.after_clean_step(rules.scaling);
    return;
  }
  if (++ledger.consecutive_skips > rules.max_consecutive_skips) decision.fault = Fault::TooManySkips;
  if (decision.outcome == Outcome::NonFinite && rules.scales_loss && !ledger.scaler.after_overflow(rules.scaling)) {
    decision.fault = Fault::ScaleAtMinimum;
  }
}

/// The first half of the verdict. One thread runs it.
SHARDOPT_HOST_DEVICE inline void decide_step(const Decide& args) {
  Decision decision{.ledger = args.decision->ledger,
                    .outcome = Outcome::Refused,
                    .fault = args.ballot->fault,
                    .dissenter = args.ballot->dissenter,
                    .loss_scale = args.decision->ledger.scaler.scale};
  if (decision.fault == Fault::None) {
    decision.outcome = measure(args, decision);
    if (args.commit != Commit::Nothing) decision.saved_step = args.ballot->saved_step;  // all parts have voted
    if (args.commit == Commit::Step || (args.commit == Commit::OnlySkip && decision.outcome != Outcome::Applied))
      advance_ledger(args.rules, decision);
  }
  *args.decision = decision;
}

/// The second half, for each tensor in any order.
template <class Rule>
SHARDOPT_HOST_DEVICE void decide_tensor(const Decide& args, std::size_t tensor) {
  TensorRecord& record = args.tensors[tensor];
  record.active =
      args.commit == Commit::Step && args.decision->outcome == Outcome::Applied && args.ballot->has_gradient(tensor);
  if (!record.active) return;
  const auto& group = static_cast<const typename Rule::Group*>(args.groups)[record.group];
  static_cast<Rule*>(args.coefficients)[tensor] = Rule::for_step(group, ++record.steps);
}

}  // namespace kernels
}  // namespace shardopt

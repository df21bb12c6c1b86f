#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include <shardopt/partition/model.hpp>

namespace shardopt::detail {

/// Guesses which unit is leased next: the one that followed the last two before, or else the next in the same
/// direction. Two units of context tell a forward pass from a backward one, and an embedding from its tied head.
class UnitPredictor {
 public:
  struct Trail {
    UnitId previous = 0;
    UnitId current = 0;

    /// Leasing a unit twice in a row says nothing about the order.
    [[nodiscard]] Trail then(UnitId unit) const { return unit == current ? *this : Trail{current, unit}; }
  };

  explicit UnitPredictor(std::size_t units) : successors_(units) {}

  [[nodiscard]] const Trail& trail() const { return trail_; }

  [[nodiscard]] std::optional<UnitId> after(const Trail& trail) const {
    const Successors& known = successors_[trail.current];
    const auto* seen = std::find_if(known.begin(), known.end(), From{trail.previous});
    if (seen != known.end()) return seen->next;
    const UnitId next = trail.current < trail.previous ? trail.current - 1 : trail.current + 1;
    return next < successors_.size() ? std::optional(next) : std::nullopt;
  }

  void observe(UnitId unit) {
    if (unit == trail_.current) return;
    Successors& known = successors_[trail_.current];
    auto* replaced = std::find_if(known.begin(), known.end() - 1, From{trail_.previous});
    std::rotate(known.begin(), replaced, replaced + 1);
    known.front() = {.previous = trail_.previous, .next = unit};
    trail_ = trail_.then(unit);
  }

 private:
  struct Successor {
    UnitId previous = SIZE_MAX;
    UnitId next = 0;
  };
  using Successors = std::array<Successor, 4>;  // the most recent first

  struct From {
    UnitId previous;
    bool operator()(const Successor& successor) const { return successor.previous == previous; }
  };

  std::vector<Successors> successors_;  // by unit
  Trail trail_;
};

}  // namespace shardopt::detail

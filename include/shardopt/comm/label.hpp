#pragma once

#include <cstdint>
#include <string>

#include <shardopt/core/errors.hpp>

namespace shardopt {

enum class Purpose : std::uint32_t {
  Setup,
  Reduction,
  Lease,
  Refresh,
  Verdict,
  Norm,
  StateAccess,
  Agreement,
  Closing,
  User,  ///< for the user's own collectives on the same communicator
};

/// Says what a collective is for. It is equal on all ranks unless they have gone different ways.
struct Label {
  Purpose purpose = Purpose::User;
  std::uint32_t subject = 0;  ///< a unit, or a tensor for StateAccess
  std::uint64_t bucket = 0;
  std::uint64_t history = 0;  ///< a hash of the optimizer's identity and of all its calls so far

  bool operator==(const Label&) const = default;
};

inline std::string to_string(const Label& label) {
  switch (label.purpose) {
    case Purpose::Setup:
      return "the set-up";
    case Purpose::Reduction:
      return detail::join({"the reduction of unit ", label.subject, " (bucket ", label.bucket, ")"});
    case Purpose::Lease:
      return detail::join({"the gather of unit ", label.subject, " (bucket ", label.bucket, ")"});
    case Purpose::Refresh:
      return detail::join({"the gather of new weights (bucket ", label.bucket, ")"});
    case Purpose::Verdict:
      return "the verdict of a step";
    case Purpose::Norm:
      return "the gradient norm";
    case Purpose::StateAccess:
      return detail::join({"an access to the state of tensor ", label.subject});
    case Purpose::Agreement:
      return "a save, a load or a check of the swap files";
    case Purpose::Closing:
      return "the closing of the communicator";
    case Purpose::User:
      break;
  }
  return "a collective of the user's";
}

/// What a rank tells the others as it enters a collective.
struct Announcement {
  Label label{};
  std::uint64_t bytes = 0;

  /// Throws unless rank `peer`, which announced `theirs`, is in the same collective as this one.
  void check_same(int rank, int peer, const Announcement& theirs) const {
    if (label == theirs.label && bytes == theirs.bytes) return;
    const std::string mine = to_string(label);
    const std::string other = to_string(theirs.label);
    if (mine != other) {
      throw MismatchError(
          {"ranks make different calls: rank ", rank, " is in ", mine, " and rank ", peer, " in ", other});
    }
    if (bytes != theirs.bytes) {
      throw MismatchError({"ranks make different calls: ", mine, " moves ", bytes, " bytes on rank ", rank, " and ",
                           theirs.bytes, " on rank ", peer});
    }
    throw MismatchError({"ranks make different calls: ranks ", rank, " and ", peer, " reached ", mine,
                         " after different calls, with different arguments or in different optimizers"});
  }
};

}  // namespace shardopt

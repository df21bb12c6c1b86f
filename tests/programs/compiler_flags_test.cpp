#include <doctest/doctest.h>

#include "small_run.hpp"

using namespace shardopt;

namespace {
constexpr std::array kChoices{std::optional<Isa>(), std::optional(Isa::Scalar)};
}

TEST_CASE("files built with and without -march=native link into one program, and give the same bits") {
  const SmallRun expected = run_plain(Isa::Scalar);
  CHECK(expected.outcomes == std::vector{Outcome::Applied, Outcome::Applied, Outcome::NonFinite, Outcome::Applied});
  for (const auto isa : kChoices) {
    CHECK(run_plain(isa).masters == expected.masters);
    CHECK(run_native(isa).masters == expected.masters);
  }
}

TEST_CASE("a -ffast-math build stays right, and still catches NaN") {
  const SmallRun expected = run_plain({});
  for (const auto isa : kChoices) {
    const SmallRun fast = run_fast_math(isa);
    CHECK(fast.outcomes == expected.outcomes);
    REQUIRE(fast.masters.size() == 1001);
    for (std::size_t index = 0; index < fast.masters.size(); ++index) {
      CHECK(fast.masters[index] == doctest::Approx(expected.masters[index]).epsilon(1e-6));
    }
  }
}

#include <shardopt/comm/threads.hpp>
#include <shardopt/conformance.hpp>

#include "support/adversarial_device.hpp"
#include "support/checks.hpp"

using namespace testing;

namespace {

enum class Flaw : std::uint8_t { ReversesRanks, IgnoresStride, IgnoresAbort };

/// A transport that a user might get wrong.
class FlawedTransport : public ThreadTransport {
 public:
  FlawedTransport(ThreadGroup& group, int rank, Flaw flaw) : ThreadTransport(group, rank), flaw_(flaw) {}

  void fetch(const Transfer& transfer, std::size_t stride, std::span<const std::byte*> pieces) {
    if (flaw_ == Flaw::IgnoresAbort && transfer.bytes == kAlignment) {
      return std::fill(pieces.begin(), pieces.end(), transfer.send);
    }
    is_open_ = true;
    ThreadTransport::fetch(transfer, flaw_ == Flaw::IgnoresStride ? 0 : stride, pieces);
    if (flaw_ == Flaw::ReversesRanks && stride > 0) std::reverse(pieces.begin(), pieces.end());
  }
  void release() {
    if (std::exchange(is_open_, false)) ThreadTransport::release();
  }

 private:
  Flaw flaw_;
  bool is_open_ = false;
};

void check_flawed(Flaw flaw) {
  ThreadGroup group(3);
  std::atomic<int> caught = 0;
  run_ranks(3, [&](auto& threads) {
    QueuedCommunicator comm(FlawedTransport(group, threads.rank(), flaw));
    try {
      check_transfers(comm);
      check_abort(comm);
    } catch (const ConformanceError&) {
      ++caught;
    } catch (const CommunicationError&) {  // another rank found the flaw, and left
    }
  });
  CHECK(caught > 0);
}

}  // namespace

static_assert(Communicator<ThreadCommunicator<>> && Communicator<ThreadCommunicator<AdversarialDevice>>);

TEST_CASE_TEMPLATE("the thread communicator conforms", D, HostDevice, AdversarialDevice) {
  const auto body = [](auto& comm) {
    CHECK(check_transfers(comm) == 21);
    check_abort(comm);
  };
  for (const int ranks : kWorldSizes) run_ranks<D>(ranks, body);
  run_ranks<D>(2, body, {.overlap = false});
}

TEST_CASE("the conformance suite catches flawed transports") {
  check_flawed(Flaw::ReversesRanks);
  check_flawed(Flaw::IgnoresStride);
  check_flawed(Flaw::IgnoresAbort);
}

TEST_CASE("a thread group refuses ranks that it does not have, or has already") {
  ThreadGroup group(2);
  const ThreadCommunicator<> first(group, 0);
  CHECK_FAILS(UsageError, "rank 0 has joined this group before", ThreadCommunicator<>(group, 0));
  CHECK_FAILS(UsageError, "there is no rank 2 in a group of 2", ThreadCommunicator<>(group, 2));
  CHECK_FAILS(ConfigError, "the deadline in milliseconds is 0", ThreadGroup(2, std::chrono::seconds(0)));
}

#pragma once

#include <functional>

#include <shardopt/comm/thread_transport.hpp>

namespace testing {

/// The thread transport, with a hook that sees each collective first.
class SpiedTransport : public shardopt::ThreadTransport {
 public:
  using Spy = std::function<void(int rank, shardopt::Transfer&)>;

  SpiedTransport(shardopt::ThreadGroup& group, int rank, int rank_in_job, Spy spy)
      : ThreadTransport(group, rank), rank_in_job_(rank_in_job), spy_(std::move(spy)) {}

  void fetch(shardopt::Transfer transfer, std::size_t stride, std::span<const std::byte*> pieces) {
    if (spy_) spy_(rank_in_job_, transfer);
    ThreadTransport::fetch(transfer, stride, pieces);
  }

 private:
  int rank_in_job_;
  Spy spy_;
};

}  // namespace testing

#pragma once

// Checks of a Communicator against what the optimizer relies on. They need no test framework: every rank calls them,
// and they throw a ConformanceError that names what went wrong.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <vector>

#include <shardopt/core/sizes.hpp>
#include <shardopt/engine/backend_for.hpp>
#include <shardopt/engine/resources.hpp>
#include <shardopt/kernels/compact.hpp>

namespace shardopt {

struct ConformanceError : Error {
  using Error::Error;
};

namespace detail {

class Conformance {
 public:
  explicit Conformance(Backend& backend) : backend_(backend), done_(backend) {}

  std::size_t check_transfers() {
    for (const std::size_t count : {1U, 33U, 50'000U}) check_host_gather(count);
    for (const Placing placing : {Placing::Sendable, Placing::Device}) {
      for (const std::size_t count : {kGranule, 3 * kGranule, kMaxCount}) {
        check_exchange(count, placing);
        check_all_gather(count, placing, /*in_place=*/false);
        check_all_gather(count, placing, /*in_place=*/true);
        if (backend_.reduction() != Reduction::Ordered) check_reduce_scatter(count, placing);
      }
    }
    backend_.poll();
    return checks_;
  }

  void check_abort() {
    const Buffer buffer(backend_, (ranks_ + 1) * kAlignment, Placing::Device, "a check");
    buffer.zero();
    check_host_gather(1);
    if (rank_ == ranks_ - 1) backend_.abort("the conformance check aborts on purpose");
    // The second round shows that a failed communicator stays failed, and does not wait again.
    for (int round = 0; round < 2; ++round) {
      expect_failure("wait, after a rank has aborted,", [&] {
        backend_.all_gather({.send = buffer.at(), .receive = buffer.at(kAlignment), .bytes = kAlignment});
        drain();
      });
      expect_failure("poll, after a failure,", [&] { backend_.poll(); });
    }
  }

 private:
  // Rounds follow each other with no wait on the host, so a transfer that runs out of stream order mixes them up.
  static constexpr std::size_t kRounds = 4;

  static constexpr std::size_t kMaxCount = 2049 * kGranule;

  // Of very different sizes, so that a sum shows the order of its terms.
  static std::vector<float> random_values(std::size_t count) {
    std::vector<float> values(count);
    for (std::uint32_t index = 0; float& value : values) {
      std::uint32_t bits = ++index;
      kernels::scramble(bits);
      value = float_from((bits & (kSignMask | kFractionMask)) | (120 + (bits >> 23 & 15)) << 23);
    }
    return values;
  }

  // Never -0, whose sum would depend on whether it starts from the first term or from 0.
  static float whole(float value) { return static_cast<float>(static_cast<int>(value)); }

  // What a rank sends in a round: its own window on values that all ranks know.
  [[nodiscard]] const float* sent_by(std::size_t rank, std::size_t round) const {
    return &values_[rank * kRounds + round];
  }

  // Where the round's result is copied to, with room for one more piece than a gather fills.
  float* found_in(std::size_t round) { return &found_[round * (ranks_ + 1) * kMaxCount]; }

  void drain() {
    done_.move_to(stream_);
    done_.wait_on_host();
  }

  void expect(const char* operation, std::size_t round, std::size_t piece, std::span<const float> expected) {
    const float* found = found_in(round) + piece * expected.size();
    if (std::memcmp(found, expected.data(), expected.size_bytes()) == 0) return;
    const auto [right, wrong] = std::mismatch(expected.begin(), expected.end(), found,
                                              [](float a, float b) { return bits_of(a) == bits_of(b); });
    throw ConformanceError({operation, " of ", expected.size_bytes(), "-byte pieces is wrong on rank ", rank_,
                            ": in round ", round, ", float ", wrong - found_in(round), " is ", *wrong,
                            " and should be ", *right});
  }

  // Each round's result must be the sum, in rank order, of `term(value)` over the pieces that were sent to this rank.
  template <class Term>
  void expect_sums(const char* operation, std::size_t count, const Term& term) {
    drain();
    for (std::size_t round = 0; round < kRounds; ++round) {
      std::vector<float> sums(count);
      for (std::size_t rank = 0; rank < ranks_; ++rank) {
        const float* piece = sent_by(rank, round) + rank_ * count;
        for (std::size_t k = 0; k < count; ++k) sums[k] += term(piece[k]);
      }
      expect(operation, round, 0, sums);
    }
    ++checks_;
  }

  template <class Call>
  void expect_failure(const char* operation, const Call& call) {
    try {
      call();
    } catch (const CommunicationError&) {
      return;
    }
    throw ConformanceError({operation, " does not throw a CommunicationError on rank ", rank_});
  }

  void check_host_gather(std::size_t count) {
    std::fill_n(found_in(0), ranks_ * count, 0.0F);
    backend_.all_gather_host({.send = reinterpret_cast<const std::byte*>(sent_by(rank_, 0)),
                              .receive = reinterpret_cast<std::byte*>(found_in(0)),
                              .bytes = count * sizeof(float)});
    for (std::size_t rank = 0; rank < ranks_; ++rank) expect("all_gather_host", 0, rank, {sent_by(rank, 0), count});
    ++checks_;
  }

  void check_all_gather(std::size_t count, Placing placing, bool in_place) {
    const std::size_t bytes = count * sizeof(float);

    // One more piece than the gather fills, to see that it stays untouched.
    const Buffer receive(backend_, (ranks_ + 1) * bytes, placing, "a check");
    const Buffer apart(backend_, bytes, placing, "a check");
    std::byte* send = in_place ? receive.at(rank_ * bytes) : apart.at();
    receive.zero();
    for (std::size_t round = 0; round < kRounds; ++round) {
      backend_.copy(send, sent_by(rank_, round), bytes, stream_);
      backend_.all_gather({.send = send, .receive = receive.at(), .bytes = bytes});
      backend_.copy(found_in(round), receive.at(), (ranks_ + 1) * bytes, stream_);
    }
    drain();
    const std::vector<float> untouched(count);
    for (std::size_t round = 0; round < kRounds; ++round) {
      for (std::size_t rank = 0; rank <= ranks_; ++rank) {
        expect(in_place ? "all_gather in place" : "all_gather", round, rank,
               {rank < ranks_ ? sent_by(rank, round) : untouched.data(), count});
      }
    }
    ++checks_;
  }

  // Only kernels can read pieces, so this adds them up as the optimizer does.
  void check_exchange(std::size_t count, Placing placing) {
    const std::size_t bytes = count * sizeof(float);
    const kernels::Slice slice{.offset = 0, .count = count, .tensor = 0};

    const Buffer send(backend_, ranks_ * bytes, placing, "a check");
    const Buffer receive(backend_, ranks_ * bytes, Placing::Device, "a check");
    const Buffer sum(backend_, bytes, Placing::Device, "a check");
    const Buffer table(backend_, sizeof slice, Placing::Device, "a check");
    const Buffer squares(backend_, sizeof(kernels::ExactSum), Placing::Device, "a check");
    squares.zero();
    backend_.copy(table.at(), &slice, sizeof slice, stream_);
    for (std::size_t round = 0; round < kRounds; ++round) {
      backend_.copy(send.at(), sent_by(rank_, round), ranks_ * bytes, stream_);
      const Pieces pieces = backend_.exchange({.send = send.at(), .receive = receive.at(), .bytes = bytes});
      backend_.launch(kernels::Reduce{.slices = {table.at<kernels::Slice>(), 1, count},
                                      .pieces = pieces,
                                      .piece_count = ranks_,
                                      .shard = sum.at<float>(),
                                      .squares = squares.at<kernels::ExactSum>()},
                      stream_);
      backend_.release();
      send.zero();  // allowed from here on
      backend_.copy(found_in(round), sum.at(), bytes, stream_);
    }
    expect_sums("the sum after an exchange", count, [](float value) { return value; });
  }

  // Small whole numbers, whose sum is exact in any order.
  void check_reduce_scatter(std::size_t count, Placing placing) {
    const std::size_t bytes = count * sizeof(float);

    std::vector<float> terms(sent_by(rank_, 0), sent_by(rank_, kRounds - 1) + ranks_ * count);
    for (float& term : terms) term = whole(term);
    const Buffer send(backend_, ranks_ * bytes, placing, "a check");
    const Buffer apart(backend_, bytes, Placing::Device, "a check");
    for (std::size_t round = 0; round < kRounds; ++round) {
      std::byte* sum = round % 2 == 0 ? send.at(rank_ * bytes) : apart.at();
      backend_.copy(send.at(), &terms[round], ranks_ * bytes, stream_);
      backend_.reduce_scatter({.send = send.at(), .receive = sum, .bytes = bytes}, Format::Fp32);
      backend_.copy(found_in(round), sum, bytes, stream_);
    }
    expect_sums("reduce_scatter", count, whole);
  }

  Backend& backend_;
  Stream stream_ = backend_.stream();
  std::size_t rank_ = backend_.rank();
  std::size_t ranks_ = backend_.size();
  std::vector<float> values_ = random_values(ranks_ * (kMaxCount + kRounds));
  std::vector<float> found_ = std::vector<float>(kRounds * (ranks_ + 1) * kMaxCount);
  Fence done_;
  std::size_t checks_ = 0;
};

}  // namespace detail

/// Collective. Checks each collective at several sizes, in place and not, and returns the number of checks.
/// Build it without -ffast-math, since it compares sums bit for bit.
template <Communicator C>
std::size_t check_transfers(C& comm) {
  detail::BackendFor<C> backend(comm);
  return detail::Conformance(backend).check_transfers();
}

/// Collective. Has the last rank abort, and checks that every rank finds out. The communicator is useless afterwards.
template <Communicator C>
void check_abort(C& comm) {
  detail::BackendFor<C> backend(comm);
  detail::Conformance(backend).check_abort();
}

}  // namespace shardopt

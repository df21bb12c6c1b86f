#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#ifndef OMPI_SKIP_MPICXX
#define OMPI_SKIP_MPICXX 1
#endif
#include <mpi.h>

#include <shardopt/comm/deadline.hpp>
#include <shardopt/core/errors.hpp>

namespace shardopt::detail {

/// Messages between all pairs of ranks, on a private copy of the user's MPI communicator, with a deadline.
///
/// MPI's own collectives can be neither timed out nor cancelled, and do not say who is missing. A message that is
/// under way cannot be taken back either, and may touch its buffer long after a failure. So messages go through the
/// link's own memory, which a failed link never frees.
class MpiLink {
 public:
  MpiLink(MPI_Comm comm, std::chrono::milliseconds deadline, std::size_t max_message_bytes)
      : deadline_(checked_deadline(deadline)), max_message_bytes_(max_message_bytes) {
    Setting{"max_message_bytes", static_cast<double>(max_message_bytes), 1, 0x1p31}.check();
    int initialized = 0;
    MPI_Initialized(&initialized);
    if (initialized == 0 || is_finalized()) throw UsageError({"MPI is not running; call MPI_Init_thread first"});
    if (comm == MPI_COMM_NULL) throw UsageError({"the MPI communicator is MPI_COMM_NULL"});
    check(MPI_Query_thread(&thread_level_));
    check(MPI_Comm_rank(comm, &rank_));
    check(MPI_Comm_size(comm, &size_));
    duplicate(comm);
    max_message_bytes_ =
        std::min(max_message_bytes, std::max(kMaxStagedBytes / static_cast<std::size_t>(size_), kMinChunk));
  }
  MpiLink(const MpiLink&) = delete;
  MpiLink& operator=(const MpiLink&) = delete;

  ~MpiLink() {
    // After a failure the communicator is kept too: its stray messages could otherwise reach a later one.
    if (is_usable()) MPI_Comm_free(&comm_);
    if (failed_) static_cast<void>(staged_.release());  // NOLINT(bugprone-unused-return-value)
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] bool allows_background_thread() const { return thread_level_ == MPI_THREAD_MULTIPLE; }
  [[nodiscard]] bool is_usable() const { return !failed_ && !is_finalized(); }

  /// Sends each other rank q the piece at `send + q * send_stride`, and receives q's in place q of `receive`.
  void trade(const void* send, std::size_t send_stride, void* receive, std::size_t piece_bytes) {
    check_caller();
    std::size_t done = 0;
    do {
      const std::size_t bytes = std::min(piece_bytes - done, max_message_bytes_);
      trade_chunk(static_cast<const std::byte*>(send) + done, send_stride, static_cast<std::byte*>(receive) + done,
                  piece_bytes, bytes);
      done += bytes;
    } while (done < piece_bytes);
  }

  void barrier() {
    std::byte nothing{};
    trade(&nothing, 0, &nothing, 0);
  }

  /// Stops all use of the link without telling the other ranks.
  void give_up() { failed_ = true; }

  void abort(std::string_view reason) {
    if (failed_.exchange(true) || is_finalized() || !may_call_mpi()) return;
    // Never freed, because nobody waits for these sends.
    const auto* kept = new std::string(reason.substr(0, kMaxReason));
    for (int peer = 0; peer < size_; ++peer) {
      MPI_Request request = MPI_REQUEST_NULL;
      if (peer != rank_ && MPI_Isend(kept->data(), static_cast<int>(kept->size()), MPI_CHAR, peer, kAbortTag, comm_,
                                     &request) == MPI_SUCCESS) {
        MPI_Request_free(&request);
      }
    }
  }

 private:
  static constexpr int kDataTag = 0;
  static constexpr int kAbortTag = 1;
  static constexpr std::size_t kMaxReason = 512;
  static constexpr std::size_t kMaxStagedBytes = std::size_t{4} << 20;  // each way; little enough to stay in cache
  static constexpr std::size_t kMinChunk = 4096;

  static bool is_finalized() {
    int finalized = 0;
    MPI_Finalized(&finalized);
    return finalized != 0;
  }

  static void check(int code) {
    if (code == MPI_SUCCESS) return;
    std::array<char, MPI_MAX_ERROR_STRING + 1> text{};
    int length = 0;
    MPI_Error_string(code, text.data(), &length);
    throw CommunicationError({"MPI reports: ", text.data()});
  }

  [[nodiscard]] bool may_call_mpi() const {
    int is_main = 1;
    if (thread_level_ < MPI_THREAD_SERIALIZED) MPI_Is_thread_main(&is_main);
    return is_main != 0;
  }

  void check_caller() const {
    if (is_finalized()) throw CommunicationError({"MPI has been finalized"});
    if (may_call_mpi()) return;
    throw CommunicationError({"this thread may not call MPI; ask MPI_Init_thread for MPI_THREAD_MULTIPLE"});
  }

  void duplicate(MPI_Comm comm) {
    auto copy = std::make_unique<MPI_Comm>(MPI_COMM_NULL);
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Comm_idup(comm, copy.get(), &request));
    const Backoff backoff;
    for (int done = 0; check(MPI_Test(&request, &done, MPI_STATUS_IGNORE)), done == 0;) {
      if (backoff.pause() < deadline_) continue;
      [[maybe_unused]] const MPI_Comm* kept = copy.release();  // the request cannot be cancelled, and may yet write it
      throw CommunicationError({"the set-up failed on rank ", rank_, ": ", missed_deadline(deadline_)});
    }
    comm_ = *copy;
    check(MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN));
    requests_.assign(2 * static_cast<std::size_t>(size_), MPI_REQUEST_NULL);
  }

  void trade_chunk(const std::byte* send, std::size_t send_stride, std::byte* receive, std::size_t receive_stride,
                   std::size_t bytes) {
    const auto ranks = static_cast<std::size_t>(size_);
    if (staged_->size() < 2 * ranks * bytes) staged_->resize(2 * ranks * bytes);
    const auto inbox = [&](std::size_t peer) { return staged_->data() + 2 * peer * bytes; };
    // Each rank starts with its next neighbour, so that they do not all send to rank 0 first.
    const auto peer_at = [&](std::size_t distance) { return (static_cast<std::size_t>(rank_) + distance) % ranks; };
    const int count = static_cast<int>(bytes);
    for (std::size_t distance = 1; distance < ranks; ++distance) {
      const std::size_t peer = peer_at(distance);
      std::byte* outbox = inbox(peer) + bytes;
      std::copy_n(send + peer * send_stride, bytes, outbox);
      check(MPI_Irecv(inbox(peer), count, MPI_BYTE, static_cast<int>(peer), kDataTag, comm_, &requests_[2 * peer]));
      check(MPI_Isend(outbox, count, MPI_BYTE, static_cast<int>(peer), kDataTag, comm_, &requests_[2 * peer + 1]));
    }
    complete();
    for (std::size_t distance = 1; distance < ranks; ++distance) {
      std::copy_n(inbox(peer_at(distance)), bytes, receive + peer_at(distance) * receive_stride);
    }
  }

  // MPI makes progress only while it is polled.
  void complete() {
    const Backoff backoff;
    try {
      for (int late = first_late_rank(); late >= 0; late = first_late_rank()) {
        const auto waited = backoff.pause();
        if (waited > Backoff::kEagerFor) throw_if_aborted();
        if (waited > deadline_) throw CommunicationError({missed_deadline(late, deadline_)});
      }
    } catch (...) {
      cancel_requests();
      abort(describe_current_exception());
      throw;
    }
  }

  // -1 when every request is complete.
  int first_late_rank() {
    for (std::size_t index = 0; index < requests_.size(); ++index) {
      int done = 1;
      if (requests_[index] != MPI_REQUEST_NULL) check(MPI_Test(&requests_[index], &done, MPI_STATUS_IGNORE));
      if (done == 0) return static_cast<int>(index / 2);
    }
    return -1;
  }

  void throw_if_aborted() {
    if (failed_) throw CommunicationError({"the communicator was aborted"});
    int arrived = 0;
    MPI_Status status;
    check(MPI_Iprobe(MPI_ANY_SOURCE, kAbortTag, comm_, &arrived, &status));
    if (arrived == 0) return;
    std::array<char, kMaxReason + 1> reason{};
    check(MPI_Recv(reason.data(), kMaxReason, MPI_CHAR, status.MPI_SOURCE, kAbortTag, comm_, MPI_STATUS_IGNORE));
    give_up();  // the rank that failed has told everyone
    throw CommunicationError({"rank ", status.MPI_SOURCE, " failed: ", reason.data()});
  }

  void cancel_requests() {
    for (MPI_Request& request : requests_) {
      if (request == MPI_REQUEST_NULL) continue;
      MPI_Cancel(&request);
      MPI_Request_free(&request);
    }
  }

  std::chrono::milliseconds deadline_;
  std::size_t max_message_bytes_;
  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;
  int thread_level_ = MPI_THREAD_SINGLE;
  std::vector<MPI_Request> requests_;  // a receive and a send for each rank
  std::unique_ptr<std::vector<std::byte>> staged_ = std::make_unique<std::vector<std::byte>>();
  std::atomic<bool> failed_ = false;
};

}  // namespace shardopt::detail

#pragma once

#include <cerrno>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <memory>
#include <system_error>
#include <vector>

#include <shardopt/comm/communicator.hpp>
#include <shardopt/comm/nccl_handle.hpp>

namespace shardopt {

/// One rank's place in an NCCL communicator that is yet to be made.
struct NcclSeat {
  int rank = 0;
  int size = 1;
  ncclUniqueId id{};
  std::shared_ptr<const void> rendezvous{};  ///< cleans up what the ranks met through
};

/// Collective. Gives a seat to each rank of another communicator, such as the threads of `run_ranks`.
template <Communicator C>
NcclSeat nccl_seat(C& bootstrap) {
  NcclSeat seat{.rank = bootstrap.rank(), .size = bootstrap.size()};
  if (seat.rank == 0) detail::check_nccl(ncclGetUniqueId(&seat.id));
  seat.id = detail::gather_from_all(bootstrap, seat.id, {.purpose = Purpose::Setup})[0];
  return seat;
}

/// Collective. The ranks meet through a file that all can see. Rank 0 creates it, and removes it when its seat ends.
inline NcclSeat nccl_seat(const std::filesystem::path& file, int rank, int size,
                          std::chrono::milliseconds deadline = kDefaultDeadline) {
  Setting{"the rank", static_cast<double>(rank), 0, static_cast<double>(size)}.check();
  NcclSeat seat{.rank = rank, .size = size};
  if (rank != 0) {
    const detail::Backoff backoff;
    while (!std::ifstream(file, std::ios::binary).read(seat.id.internal, sizeof seat.id)) {
      if (backoff.pause() <= deadline) continue;
      throw CommunicationError({"rank 0 did not write ", file.string(), " within ", deadline.count(), " ms"});
    }
    return seat;
  }

  const auto failure = [&] {
    const int code = errno;
    return CommunicationError({"cannot create ", file.string(), ": ", std::generic_category().message(code),
                               code == EEXIST ? "; give each job a path of its own" : ""});
  };
  detail::check_nccl(ncclGetUniqueId(&seat.id));
  std::FILE* stream = std::fopen(file.c_str(), "wbx");
  if (stream == nullptr) throw failure();
  seat.rendezvous = std::shared_ptr<const void>(nullptr, [file](const void*) { std::remove(file.c_str()); });
  const bool is_written = std::fwrite(&seat.id, sizeof seat.id, 1, stream) == 1;
  if (std::fclose(stream) != 0 || !is_written) throw failure();
  return seat;
}

}  // namespace shardopt

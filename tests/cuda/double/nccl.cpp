#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include <nccl.h>
#include <unistd.h>

#include <shardopt/core/formats.hpp>

#include "machine.hpp"

using namespace cuda_double;
using shardopt::Format;

namespace {

enum class Collective : std::uint8_t { AllGather, AllToAll, ReduceScatter };

struct Call {
  Collective collective;
  const std::byte* send;
  std::byte* receive;
  std::size_t bytes;  // of a piece
  Format format = Format::Fp32;
};

struct Round {
  std::map<std::size_t, Call> running;  // by rank
  bool is_done = false;
};

struct World {
  std::size_t size = 0;
  std::map<std::size_t, std::pair<std::string, int>> places;  // by rank: the host and the device
  std::map<std::size_t, Round> rounds;
  bool has_lost_a_rank = false;
};

struct Member {
  std::shared_ptr<World> world;
  std::size_t rank;
  int device;
  bool is_blocking;
  bool can_revoke = this_thread().nccl_version >= NCCL_VERSION(2, 28, 7);
  std::size_t calls = 0;
  std::function<ncclResult_t()> in_progress{};  // goes on only while the state is polled
  ncclResult_t state = ncclSuccess;
  bool is_stopped = false;
  bool releases_peers = false;
  std::size_t finished_calls = 0;
  std::size_t aborted_call = 0;
  bool is_finalized = false;
};

struct Group {
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::map<int, Call> sends{}, receives{};  // by peer
};

thread_local std::optional<Group> open_group;
std::map<std::string, std::shared_ptr<World>> worlds;
std::map<ncclComm_t, std::shared_ptr<Member>> members;

const std::shared_ptr<Member>& member_of(ncclComm_t comm) {
  require(members.contains(comm), "an NCCL communicator is used after it was aborted or destroyed");
  return members[comm];
}

ncclResult_t start(Member& member, std::function<ncclResult_t()> work) {
  require(!member.in_progress, "an NCCL call is made while another is in progress");
  require(!member.is_stopped && !member.is_finalized, "an NCCL communicator is used after it was revoked or finalized");
  if (member.is_blocking) return work();
  member.in_progress = std::move(work);
  return member.state = ncclInProgress;
}

// As a ring does: in the data's own format, and starting from another rank for each piece.
void sum_pieces(const Round& round, std::size_t rank, std::vector<std::byte>& result) {
  const Call& own = round.running.at(rank);
  result.resize(own.bytes);
  const shardopt::Elements sum{result.data(), own.bytes / size_of(own.format), own.format};
  sum.visit([&]<class T>(std::span<T> sums) {
    for (std::size_t hop = 1; hop <= round.running.size(); ++hop) {
      const auto* piece =
          reinterpret_cast<const T*>(round.running.at((rank + hop) % round.running.size()).send + rank * own.bytes);
      for (T& value : sums) value = hop == 1 ? *piece++ : T(value + *piece++);
    }
  });
}

void complete(Round& round) {
  std::map<std::size_t, std::vector<std::byte>> results;
  for (const auto& [rank, own] : round.running) {
    if (own.collective == Collective::ReduceScatter) {
      sum_pieces(round, rank, results[rank]);
      continue;
    }
    for (const auto& [peer, theirs] : round.running) {
      const std::byte* piece = theirs.send + (own.collective == Collective::AllToAll ? rank * own.bytes : 0);
      results[rank].insert(results[rank].end(), piece, piece + own.bytes);
    }
  }
  for (const auto& [rank, result] : results) std::ranges::copy(result, round.running.at(rank).receive);
  round.is_done = true;
}

// Calls that do not match never end.
bool attempt(Member& member, std::size_t serial, const Call& call) {
  Round& round = member.world->rounds[serial];
  if (round.is_done) return true;
  if (member.releases_peers && serial == member.aborted_call)
    std::memset(const_cast<std::byte*>(call.send), 0, call.bytes);  // in place of what rank 0's buffer last held
  if (member.is_stopped && !member.releases_peers) {
    // An aborted collective stores whatever its buffers held as the other ranks' pieces.
    for (std::size_t peer = 0; peer < member.world->size && call.collective != Collective::ReduceScatter; ++peer) {
      if (peer != member.rank) std::memset(call.receive + peer * call.bytes, 0x5A, call.bytes);
    }
    round.running.erase(member.rank);
    return true;
  }
  round.running.emplace(member.rank, call);
  const auto matches = [&](const auto& other) {
    return other.second.collective == call.collective && other.second.bytes == call.bytes;
  };
  if (static_cast<std::size_t>(std::ranges::count_if(round.running, matches)) == member.world->size) complete(round);
  return round.is_done;
}

ncclResult_t issue(ncclComm_t comm, cudaStream_t stream, const Call& call) {
  const auto held = lock();
  const std::shared_ptr<Member> member = member_of(comm);
  const std::size_t all = call.bytes * member->world->size;
  const std::size_t sent = call.collective == Collective::AllGather ? call.bytes : all;
  const std::size_t received = call.collective == Collective::ReduceScatter ? call.bytes : all;
  const bool is_in_place =
      (call.collective == Collective::AllGather && call.send == call.receive + member->rank * call.bytes) ||
      (call.collective == Collective::ReduceScatter && call.receive == call.send + member->rank * call.bytes);
  require(is_in_place || !overlap(call.send, sent, call.receive, received), "a collective's buffers overlap");
  require(is_device_memory(call.send, sent) && is_device_memory(call.receive, received), "NCCL is given host memory");
  require(device_of(stream) == member->device, "a collective's stream is of another device");
  require((reinterpret_cast<std::uintptr_t>(call.send) | reinterpret_cast<std::uintptr_t>(call.receive) | call.bytes) %
                  64 ==
              0,
          "a collective's pieces are not aligned as the library promises");
  return start(*member, [=] {
    enqueue(stream, [member, call, serial = member->calls++] {
      return attempt(*member, serial, call) && (member->finished_calls = serial + 1) > 0;
    });
    return ncclSuccess;
  });
}

ncclResult_t add_to_group(std::map<int, Call> Group::*calls, int peer, const Call& call, ncclComm_t comm,
                          cudaStream_t stream) {
  require(open_group.has_value(), "a send or receive outside a group would wait for its peer's");
  require(((*open_group).*calls).emplace(peer, call).second, "a group has a peer twice");
  open_group->comm = comm;
  open_group->stream = stream;
  return ncclSuccess;
}

ncclResult_t join(Member& member) {
  const World& world = *member.world;
  if (world.places.size() < world.size) return ncclInProgress;
  const auto same_place = [&](const auto& other) { return other.second == world.places.at(member.rank); };
  const bool shares_a_gpu = std::ranges::count_if(world.places, same_place) > 1;
  return shares_a_gpu ? ncclInvalidUsage : ncclSuccess;
}

void stop(Member& member) {
  member.is_stopped = true;
  member.releases_peers = this_thread().abort_releases_peers;
  member.aborted_call = member.finished_calls;
  member.in_progress = nullptr;
  if (!this_thread().aborts_silently) member.world->has_lost_a_rank = true;
}

Call call_of(Collective collective, const void* send, void* receive, std::size_t count, ncclDataType_t type) {
  const Format format = type == ncclFloat32 ? Format::Fp32 : type == ncclBfloat16 ? Format::Bf16 : Format::Fp16;
  const std::size_t bytes = count * (type == ncclUint8 ? 1 : size_of(format));
  return {collective, static_cast<const std::byte*>(send), static_cast<std::byte*>(receive), bytes, format};
}

}  // namespace

bool cuda_double::is_allocated(ncclComm_t comm) {
  const auto held = lock();
  return members.contains(comm);
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

int gethostname(char* name, std::size_t room) noexcept { return name[this_thread().host.copy(name, room - 1)] = 0; }

const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }
const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited or there was a network error" : "invalid usage";
}

ncclResult_t ncclGetVersion(int* version) { return *version = this_thread().nccl_version, ncclSuccess; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const auto held = lock();
  const std::string name = "world " + std::to_string(worlds.size());
  *id = {};
  name.copy(id->internal, name.size());
  worlds[name] = std::make_shared<World>();
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  auto held = lock();
  require(worlds.contains(id.internal), "an NCCL id was never made");
  const auto member = std::make_shared<Member>(
      Member{worlds[id.internal], static_cast<std::size_t>(rank), current_device(), config->blocking != 0});
  member->world->size = static_cast<std::size_t>(size);
  member->world->places[member->rank] = {this_thread().host, member->device};
  members[*comm = reinterpret_cast<ncclComm_t>(member.get())] = member;
  while (member->is_blocking && join(*member) == ncclInProgress) {
    held.unlock();
    std::this_thread::yield();
    held.lock();
  }
  return start(*member, [&self = *member] { return join(self); });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const auto held = lock();
  Member& member = *member_of(comm);
  if (member.in_progress && (member.state = member.in_progress()) != ncclInProgress) member.in_progress = nullptr;
  // A connection that has closed is noticed by whoever still needs it.
  const bool is_waiting = member.calls > 0 && !member.world->rounds[member.calls - 1].is_done;
  *state = member.world->has_lost_a_rank && is_waiting && !member.is_stopped ? ncclRemoteError : member.state;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  const auto held = lock();
  return *size = static_cast<int>(member_of(comm)->world->size), ncclSuccess;
}
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  const auto held = lock();
  return *rank = static_cast<int>(member_of(comm)->rank), ncclSuccess;
}
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  const auto held = lock();
  return *device = member_of(comm)->device, ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const auto held = lock();
  Member& member = *member_of(comm);
  return start(member, [&member] { return member.is_finalized = true, ncclSuccess; });
}
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const auto held = lock();
  const Member& member = *member_of(comm);
  require(!member.in_progress && (member.is_finalized || member.is_stopped || member.is_blocking),
          "a non-blocking communicator is destroyed before it is finalized");
  return members.erase(comm), ncclSuccess;
}
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const auto held = lock();
  require(!member_of(comm)->is_blocking || !member_of(comm)->can_revoke,
          "a blocking communicator is aborted although it can be revoked");
  stop(*member_of(comm));
  return members.erase(comm), ncclSuccess;
}
ncclResult_t ncclCommRevoke(ncclComm_t comm, int /*flags*/) {
  const auto held = lock();
  Member& member = *member_of(comm);
  require(member.can_revoke, "this version of NCCL has no ncclCommRevoke");
  stop(member);
  if (member.is_blocking) return ncclSuccess;
  member.in_progress = [] { return ncclSuccess; };
  return member.state = ncclInProgress;
}

ncclResult_t ncclAllGather(const void* send, void* receive, std::size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return issue(comm, stream, call_of(Collective::AllGather, send, receive, count, type));
}

ncclResult_t ncclGroupStart() {
  require(!open_group, "NCCL groups are nested");
  return open_group.emplace(), ncclSuccess;
}
ncclResult_t ncclSend(const void* send, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add_to_group(&Group::sends, peer, call_of(Collective::AllToAll, send, nullptr, count, type), comm, stream);
}
ncclResult_t ncclRecv(void* receive, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add_to_group(&Group::receives, peer, call_of(Collective::AllToAll, nullptr, receive, count, type), comm,
                      stream);
}
ncclResult_t ncclGroupEnd() {
  require(open_group.has_value(), "an NCCL group ends before it starts");
  const Group group = *std::exchange(open_group, std::nullopt);
  int size = 0;
  ncclCommCount(group.comm, &size);
  Call call = group.sends.at(0);
  call.receive = group.receives.at(0).receive;
  for (int peer = 0; peer < size; ++peer) {
    const Call &send = group.sends.at(peer), &receive = group.receives.at(peer);
    const std::size_t offset = static_cast<std::size_t>(peer) * call.bytes;
    require(send.send == call.send + offset && receive.receive == call.receive + offset && send.bytes == call.bytes &&
                receive.bytes == call.bytes,
            "a group is not an all-to-all, the only kind that is implemented here");
  }
  return issue(group.comm, group.stream, call);
}

ncclResult_t ncclReduceScatter(const void* send, void* receive, std::size_t count, ncclDataType_t type,
                               ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  require(operation == ncclSum, "a reduction other than a sum would round its factor");
  ++this_thread().reduce_scatters;
  return issue(comm, stream, call_of(Collective::ReduceScatter, send, receive, count, type));
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)

#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include <shardopt/comm/communicator.hpp>
#include <shardopt/comm/mpi_link.hpp>
#include <shardopt/comm/shared_segment.hpp>
#include <shardopt/device/affinity.hpp>

namespace shardopt::detail {

/// A Transport over MPI. Ranks first swap announcements; then they read in place if every rank sends from shared
/// memory, and swap messages if not.
class MpiTransport {
 public:
  explicit MpiTransport(std::unique_ptr<MpiLink> link)
      : link_(std::move(link)), headers_(static_cast<std::size_t>(link_->size())) {}
  MpiTransport(MpiTransport&&) = default;
  MpiTransport& operator=(MpiTransport&&) = delete;

  // A peer that is still working gets an error from this, rather than a long wait.
  ~MpiTransport() {
    if (link_ == nullptr || !link_->is_usable()) return;
    try {
      announce({.announcement = {.label = {.purpose = Purpose::Closing}}});
    } catch (...) {
      link_->abort("it has left");
    }
  }

  [[nodiscard]] int rank() const { return link_->rank(); }
  [[nodiscard]] int size() const { return link_->size(); }
  [[nodiscard]] bool allows_background_thread() const { return link_->allows_background_thread(); }

  void fetch(const Transfer& transfer, std::size_t stride, std::span<const std::byte*> pieces) {
    announce(header_for(transfer));
    const Header& mine = headers_[own_index()];
    in_place_ = mine.region != kPrivate && std::all_of(headers_.begin(), headers_.end(), [&](const Header& header) {
                  return header.region == mine.region;
                });
    if (!in_place_) link_->trade(transfer.send, stride, transfer.receive, transfer.bytes);
    for (std::size_t peer = 0; peer < pieces.size(); ++peer) {
      pieces[peer] = in_place_ ? regions_[mine.region][peer].get() + headers_[peer].offset + own_index() * stride
                               : transfer.receive + peer * transfer.bytes;
    }
    pieces[own_index()] = transfer.send + own_index() * stride;
  }

  void release() {
    if (!in_place_) return;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    link_->barrier();
  }

  void abort(std::string_view reason) { link_->abort(reason); }

  /// Collective. Returns memory that all ranks have mapped, or null if any of them cannot or would rather not.
  std::byte* share(std::size_t bytes, bool willing) {
    std::optional<SharedSegment> segment;
    Region region(headers_.size());
    if (willing) region[own_index()] = segment.emplace(bytes).map_for_writing();
    const auto addresses = gather(segment ? segment->address() : SharedSegment::Address{});
    for (std::size_t peer = 0; peer < region.size() && willing; ++peer) {
      if (peer != own_index()) region[peer] = SharedSegment::map_for_reading(addresses[peer]);
    }
    const auto mapped = gather<int>(std::find(region.begin(), region.end(), nullptr) == region.end() ? 1 : 0);
    if (std::find(mapped.begin(), mapped.end(), 0) != mapped.end()) return nullptr;
    return regions_.emplace_back(std::move(region))[own_index()].get();
  }

  /// Frees what `share` returned. False if the memory came from elsewhere.
  bool unshare(const void* memory) {
    const std::size_t region = region_of(memory);
    if (region != kPrivate) regions_[region].clear();
    return region != kPrivate;
  }

  /// Collective.
  int count_neighbours() {
    const Whereabouts here = Whereabouts::of_this_thread();
    return here.count_neighbours(gather(here));
  }

 private:
  static constexpr std::uint64_t kPrivate = UINT64_MAX;

  using Region = std::vector<Mapping>;  // by rank; empty once freed

  struct Header {
    Announcement announcement{};
    std::uint64_t region = kPrivate;
    std::uint64_t offset = 0;
  };

  [[nodiscard]] std::size_t own_index() const { return static_cast<std::size_t>(rank()); }

  [[nodiscard]] std::uint64_t region_of(const void* memory) const {
    for (std::size_t index = 0; index < regions_.size(); ++index) {
      if (regions_[index].empty()) continue;
      const Mapping& own = regions_[index][own_index()];
      const std::less<> before;
      if (!before(memory, own.get()) && before(memory, own.get() + own.get_deleter().bytes)) return index;
    }
    return kPrivate;
  }

  [[nodiscard]] Header header_for(const Transfer& transfer) const {
    Header header{.announcement = {transfer.label, transfer.bytes}, .region = region_of(transfer.send)};
    if (header.region == kPrivate) return header;
    header.offset = static_cast<std::uint64_t>(transfer.send - regions_[header.region][own_index()].get());
    return header;
  }

  // The fences order plain loads and stores of shared memory around the messages.
  void announce(const Header& header) {
    headers_[own_index()] = header;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    link_->trade(&headers_[own_index()], 0, headers_.data(), sizeof(Header));
    std::atomic_thread_fence(std::memory_order_seq_cst);
    try {
      for (std::size_t peer = 0; peer < headers_.size(); ++peer) {
        if (headers_[peer].announcement.label.purpose == Purpose::Closing &&
            header.announcement.label.purpose != Purpose::Closing) {
          throw CommunicationError({"rank ", peer, " has left"});
        }
        header.announcement.check_same(rank(), static_cast<int>(peer), headers_[peer].announcement);
      }
    } catch (const Error&) {
      link_->give_up();  // every rank has seen the same announcements
      throw;
    }
  }

  template <class Value>
  std::vector<Value> gather(const Value& mine) {
    announce({.announcement = {.label = {.purpose = Purpose::Setup}, .bytes = sizeof(Value)}});
    std::vector<Value> all(headers_.size(), mine);
    link_->trade(&mine, 0, all.data(), sizeof(Value));
    return all;
  }

  std::unique_ptr<MpiLink> link_;
  std::vector<Header> headers_;
  std::vector<Region> regions_;  // numbered alike on all ranks
  bool in_place_ = false;
};

}  // namespace shardopt::detail

#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include <shardopt/comm/transport.hpp>
#include <shardopt/core/sizes.hpp>
#include <shardopt/device/owned.hpp>

namespace shardopt {

/// A Communicator between threads, on a device that the host cannot reach into. The threads meet at each collective to
/// trade addresses and events, and each enqueues copies from the others' memory. No thread waits for the device.
/// The Transport must hand out the other ranks' own memory, as ThreadTransport does.
template <Transport T, Device D>
class CopyingCommunicator : public detail::GuardedTransport<T> {
 public:
  explicit CopyingCommunicator(T transport, const typename D::Options& options = {})
      : detail::GuardedTransport<T>(std::move(transport)),
        own_(std::make_shared<Signals>(options)),
        stream_(device(), device().create_stream()),
        offers_(static_cast<std::size_t>(this->size())),
        peers_(offers_.size()) {}

  [[nodiscard]] D& device() { return own_->device; }
  [[nodiscard]] Stream stream() const { return stream_; }

  Pieces exchange(const Transfer& transfer) {
    copy_pieces(transfer, transfer.bytes);
    return {.first = transfer.receive, .stride = transfer.bytes};
  }
  void release() {}  // the pieces are copies

  void all_gather(const Transfer& transfer) { copy_pieces(transfer, 0); }

  void all_gather_host(const Transfer& transfer) {
    meet(transfer, [&] {
      for (std::size_t peer = 0; peer < offers_.size(); ++peer) {
        std::byte* place = transfer.receive + peer * transfer.bytes;
        if (offer_of(peer).send != place) std::copy_n(offer_of(peer).send, transfer.bytes, place);
      }
    });
    this->poll();
  }

  // No deadline is needed here: work is enqueued only once all ranks have arrived.
  void wait(Event event) {
    device().synchronize(event);
    this->poll();
  }

 private:
  // Shared, because a rank may leave before the others have told their streams to wait for its events.
  struct Signals {
    explicit Signals(const typename D::Options& options) : device(options) {}

    D device;
    detail::Owned<Event, D> has_written{device, device.create_event()};
    detail::Owned<Event, D> has_read{device, device.create_event()};
  };

  struct alignas(kAlignment) Offer {
    const std::byte* send;
    const std::shared_ptr<Signals>& signals;
  };

  [[nodiscard]] const Offer& offer_of(std::size_t peer) const { return *reinterpret_cast<const Offer*>(offers_[peer]); }

  // Calls `read` while all ranks' offers stand, and returns when all have read. False if they did not meet.
  template <class Reader>
  bool meet(Transfer transfer, const Reader& read) {
    const Offer offer{transfer.send, own_};
    transfer.send = reinterpret_cast<const std::byte*>(&offer);
    if (!this->try_fetch(transfer, 0, offers_)) return false;
    this->guarded(transfer.label, read);
    this->release_fetched();
    return true;
  }

  void copy_pieces(const Transfer& transfer, std::size_t stride) {
    device().record(own_->has_written, stream_);
    const bool have_met = meet(transfer, [&] {
      for (std::size_t peer = 0; peer < peers_.size(); ++peer) peers_[peer] = offer_of(peer).signals;
      for (std::size_t peer = 0; peer < peers_.size(); ++peer) {
        const std::byte* piece = offer_of(peer).send + static_cast<std::size_t>(this->rank()) * stride;
        std::byte* place = transfer.receive + peer * transfer.bytes;
        device().wait(stream_, peers_[peer]->has_written);
        if (piece != place) device().copy(place, piece, transfer.bytes, stream_);
      }
      device().record(own_->has_read, stream_);
    });
    if (!have_met) return;
    for (const std::shared_ptr<Signals>& peer : peers_) device().wait(stream_, peer->has_read);
  }

  std::shared_ptr<Signals> own_;
  detail::Owned<Stream, D> stream_;
  std::vector<const std::byte*> offers_;
  std::vector<std::shared_ptr<Signals>> peers_;
};

}  // namespace shardopt

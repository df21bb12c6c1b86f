#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

#include <shardopt/comm/transport.hpp>
#include <shardopt/device/host_device.hpp>

namespace shardopt {

/// Makes a Communicator of a Transport by running its calls on a stream of a device that runs on the CPU.
template <Transport T, Device D = HostDevice>
class QueuedCommunicator : public detail::GuardedTransport<T> {
 public:
  /// Without `overlap` the calls run on the device's default stream. `neighbours` is passed on to the device.
  explicit QueuedCommunicator(T transport, const typename D::Options& options = {}, bool overlap = true,
                              int neighbours = 1)
      : detail::GuardedTransport<T>(std::move(transport)),
        device_(options, neighbours),
        pieces_(static_cast<std::size_t>(this->size())),
        stream_(overlap ? device_.create_stream() : Stream{}),
        idle_(device_.create_event()) {}
  QueuedCommunicator(const QueuedCommunicator&) = delete;
  QueuedCommunicator& operator=(const QueuedCommunicator&) = delete;

  ~QueuedCommunicator() {
    drain();
    device_.destroy(idle_);
    if (stream_ != Stream{}) device_.destroy(stream_);
  }

  [[nodiscard]] D& device() { return device_; }
  [[nodiscard]] Stream stream() const { return stream_; }

  Pieces exchange(const Transfer& transfer) {
    device_.enqueue(stream_, [=, this] {
      if (fetch(transfer, transfer.bytes) && !D::kReadsHostMemory) collect(transfer);
    });
    return {.table = pieces_.data()};
  }

  void release() {
    device_.enqueue(stream_, [this] { this->release_fetched(); });
  }

  void all_gather(const Transfer& transfer) {
    device_.enqueue(stream_, [=, this] { all_gather_now(transfer); });
  }

  void all_gather_host(const Transfer& transfer) {
    drain();
    all_gather_now(transfer);
    this->poll();
  }

  // No deadline is needed here, because each of the transport's calls has one.
  void wait(Event event) {
    device_.synchronize(event);
    this->poll();
  }

 protected:
  void drain() {
    device_.record(idle_, stream_);
    device_.synchronize(idle_);
  }

 private:
  bool fetch(const Transfer& transfer, std::size_t stride) {
    if (this->try_fetch(transfer, stride, pieces_)) return true;
    // Kernels that are already enqueued still read the pieces, though their results will never be used.
    std::fill(pieces_.begin(), pieces_.end(), transfer.send);
    return false;
  }

  // Brings the pieces into `receive`, so that the other ranks can go on.
  void collect(const Transfer& transfer) {
    for (std::size_t peer = 0; peer < pieces_.size(); ++peer) {
      std::byte* place = transfer.receive + peer * transfer.bytes;
      if (pieces_[peer] != place) device_.executor().copy_for_later(place, pieces_[peer], transfer.bytes);
      pieces_[peer] = place;
    }
    this->release_fetched();
  }

  void all_gather_now(const Transfer& transfer) {
    if (fetch(transfer, 0)) collect(transfer);
  }

  D device_;
  std::vector<const std::byte*> pieces_;
  Stream stream_;
  Event idle_;
};

}  // namespace shardopt

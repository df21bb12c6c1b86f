#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <optional>
#include <string_view>
#include <vector>

#include <shardopt/comm/nccl_seat.hpp>
#include <shardopt/comm/nccl_watchdog.hpp>
#include <shardopt/device/affinity.hpp>

namespace shardopt {

struct NcclOptions {
  std::chrono::milliseconds deadline = kDefaultDeadline;
  std::optional<Reduction> reduction{};  ///< unset is Ordered if all ranks are on one machine, else Native
  CudaOptions device{};                  ///< a borrowed communicator has its own index
};

/// A communicator between GPUs, on a stream of its own. Its constructor and destructor are collective.
class NcclCommunicator {
 public:
  /// `comm` must outlive this. After a failure it has been revoked, and can only be destroyed; an NCCL before 2.28.7
  /// cannot revoke, so there it has been aborted, which frees it.
  explicit NcclCommunicator(ncclComm_t comm, const NcclOptions& options = {})
      : handle_(comm, options.deadline), device_(on_own_device(options.device)), reduction_(choose(options.reduction)) {
    handle_.set_abort_flag(abort_flag_);
  }

  explicit NcclCommunicator(const NcclSeat& seat, const NcclOptions& options = {})
      : handle_(connect(seat, options)), device_(on_own_device(options.device)), reduction_(choose(options.reduction)) {
    handle_.set_abort_flag(abort_flag_);
  }

  ~NcclCommunicator() {
    detail::while_tearing_down([&] { drain(); });
    detail::while_tearing_down([&] { device_.synchronize(idle_); });  // after a failure, this ends soon
    handle_.set_abort_flag(nullptr);
  }

  [[nodiscard]] int rank() const { return handle_.rank(); }
  [[nodiscard]] int size() const { return handle_.size(); }
  [[nodiscard]] CudaDevice& device() { return device_; }
  [[nodiscard]] Stream stream() const { return stream_; }
  [[nodiscard]] Reduction reduction() const { return reduction_; }
  [[nodiscard]] const bool* get_abort_flag() const { return abort_flag_; }

  Pieces exchange(const Transfer& transfer) {
    run(transfer, [&](ncclComm_t comm, cudaStream_t stream) {
      // What ncclAlltoAll does, which only NCCL 2.28 has. ncclGroupEnd returns the first error of the group.
      detail::check_nccl(ncclGroupStart());
      for (int peer = 0; peer < size(); ++peer) {
        const std::size_t offset = static_cast<std::size_t>(peer) * transfer.bytes;
        ncclSend(transfer.send + offset, transfer.bytes, ncclUint8, peer, comm, stream);
        ncclRecv(transfer.receive + offset, transfer.bytes, ncclUint8, peer, comm, stream);
      }
      return ncclGroupEnd();
    });
    return {.first = transfer.receive, .stride = transfer.bytes};
  }
  static void release() {}  // the pieces are copies

  void reduce_scatter(const Transfer& transfer, Format format) {
    constexpr std::array kTypes{ncclFloat32, ncclBfloat16, ncclFloat16};
    run(transfer, [&](ncclComm_t comm, cudaStream_t stream) {
      return ncclReduceScatter(transfer.send, transfer.receive, transfer.bytes / size_of(format),
                               kTypes[static_cast<std::size_t>(format)], ncclSum, comm, stream);
    });
  }

  void all_gather(const Transfer& transfer) {
    run(transfer, [&](ncclComm_t comm, cudaStream_t stream) {
      return ncclAllGather(transfer.send, transfer.receive, transfer.bytes, ncclUint8, comm, stream);
    });
  }

  // The host waits anyway, so the ranks can afford to compare their calls first.
  void all_gather_host(const Transfer& transfer) {
    const Announcement mine{transfer.label, transfer.bytes};
    std::vector<Announcement> all(static_cast<std::size_t>(size()));
    gather_staged({transfer.label, reinterpret_cast<const std::byte*>(&mine), reinterpret_cast<std::byte*>(all.data()),
                   sizeof mine});
    try {
      for (int peer = 0; const Announcement& theirs : all) mine.check_same(rank(), peer++, theirs);
    } catch (const MismatchError& error) {
      abort(error.cause());
      throw;
    }
    gather_staged(transfer);
  }

  void poll() const { handle_.latch().poll(); }

  void wait(Event event) {
    for (const detail::Backoff backoff; !device_.is_done(event); backoff.pause()) poll();
    watchdog_.inspect();
    poll();
  }

  /// The other ranks learn of it when NCCL finds its connections closed, or else at their deadline.
  void abort(std::string_view reason) { handle_.abort(reason); }

 private:
  static constexpr std::size_t kStagingBytes = std::size_t{1} << 21;

  static detail::NcclHandle connect(const NcclSeat& seat, const NcclOptions& options) {
    const CudaDevice device(options.device);
    const CudaDevice::Selected selected(device);
    return {seat.id, seat.rank, seat.size, device.index(), options.deadline};
  }

  [[nodiscard]] CudaOptions on_own_device(CudaOptions options) const {
    if (options.index.value_or(handle_.device()) != handle_.device()) {
      throw ConfigError(
          {"device.index is ", *options.index, ", but the NCCL communicator is on device ", handle_.device()});
    }
    options.index = handle_.device();
    return options;
  }

  // Between machines an exchange would send each rank's whole gradient, where NCCL first sums within a machine.
  Reduction choose(std::optional<Reduction> wanted) {
    const auto host = detail::Whereabouts::of_this_thread().host;
    const auto hosts = detail::gather_from_all(*this, host, {.purpose = Purpose::Setup});
    const bool is_one_machine = std::count(hosts.begin(), hosts.end(), host) == size();
    return wanted.value_or(is_one_machine ? Reduction::Ordered : Reduction::Native);
  }

  template <class Call>
  void run(const Transfer& transfer, const Call& nccl_call) {
    const CudaDevice::Selected selected(device_);
    watchdog_.run(transfer.label, stream_,
                  [&](ncclComm_t comm) { return nccl_call(comm, CudaDevice::native(stream_)); });
  }

  void drain() {
    device_.record(idle_, stream_);
    wait(idle_);
  }

  void gather_staged(const Transfer& transfer) {
    poll();
    const auto ranks = static_cast<std::size_t>(size());
    for (std::size_t done = 0; done < transfer.bytes; done += chunk_bytes_) {
      const std::size_t bytes = std::min(chunk_bytes_, transfer.bytes - done);
      const std::size_t stride = detail::round_up(bytes, kAlignment);
      const std::size_t own = static_cast<std::size_t>(rank()) * stride;
      std::copy_n(transfer.send + done, bytes, pinned_.data() + own);
      device_.copy(staging_.data() + own, pinned_.data() + own, stride, stream_);
      all_gather({transfer.label, staging_.data() + own, staging_.data(), stride});
      device_.copy(pinned_.data(), staging_.data(), ranks * stride, stream_);
      drain();
      for (std::size_t peer = 0; peer < ranks; ++peer) {
        std::copy_n(pinned_.data() + peer * stride, bytes, transfer.receive + peer * transfer.bytes + done);
      }
    }
  }

  detail::NcclHandle handle_;
  CudaDevice device_;
  std::size_t chunk_bytes_ = detail::round_up(kStagingBytes / static_cast<std::size_t>(size()), kAlignment);
  detail::OwnedMemory<CudaDevice> staging_{device_, chunk_bytes_* static_cast<std::size_t>(size()), Memory::Device};
  detail::OwnedMemory<CudaDevice> pinned_{device_, chunk_bytes_* static_cast<std::size_t>(size()), Memory::Pinned};
  detail::OwnedMemory<CudaDevice> abort_flag_memory_{device_, sizeof(bool), Memory::Pinned};
  bool* abort_flag_ = new (abort_flag_memory_.data()) bool(false);
  detail::Owned<Stream, CudaDevice> stream_{device_, device_.create_stream()};
  detail::Owned<Event, CudaDevice> idle_{device_, device_.create_event()};
  detail::NcclWatchdog watchdog_{handle_, device_};
  Reduction reduction_;
};

}  // namespace shardopt

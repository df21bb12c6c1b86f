#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include <shardopt/core/hash.hpp>
#include <shardopt/device/owned.hpp>
#include <shardopt/engine/resources.hpp>
#include <shardopt/engine/statistics.hpp>
#include <shardopt/partition/storage_plan.hpp>

namespace shardopt::detail {

/// The engine's one stream, on which all its collectives and kernels run in order. It labels each collective and
/// keeps the hash by which ranks notice that they have gone different ways.
class Channel {
 public:
  /// Facts for `note`.
  enum Milestone : std::uint64_t { kInitialized = 0x1417, kDiscarded };

  /// `identity` is equal on all ranks and differs between optimizers.
  Channel(Backend& backend, const StoragePlan& plan, std::uint64_t identity)
      : backend_(backend),
        layout_(plan.layout),
        host_placing_(plan.sharding.pins_memory() ? Placing::Pinned : Placing::Host),
        history_(identity),
        receive_(backend, plan.receive_bytes, Placing::Device, "the receive buffer"),
        drained_(backend),
        handover_(backend) {
    if (!plan.sharding.leaves_gpu()) return;
    upload_.emplace(backend, backend.create_stream());
    download_.emplace(backend, backend.create_stream());
  }

  [[nodiscard]] Backend& backend() const { return backend_; }
  [[nodiscard]] Stream stream() const { return stream_; }
  // Only for state on the host beside a GPU.
  [[nodiscard]] Stream upload_stream() const { return *upload_; }
  [[nodiscard]] Stream download_stream() const { return *download_; }
  /// For host memory that the device copies to or from.
  [[nodiscard]] Placing host_placing() const { return host_placing_; }
  [[nodiscard]] std::size_t rank() const { return rank_; }
  [[nodiscard]] std::uint64_t history() const { return history_; }
  [[nodiscard]] Statistics& statistics() { return statistics_; }
  /// Has room for any one bucket in fp32, unless the rank is alone.
  [[nodiscard]] std::byte* scratch() const { return receive_.at(); }

  /// Records something that all ranks must do alike, whether or not it communicates.
  void note(std::uint64_t fact) { history_ = extend_hash(history_, fact); }

  Label next_label(Purpose purpose, std::size_t subject = 0, std::size_t bucket = 0) {
    note(static_cast<std::uint64_t>(purpose) << 56 ^ subject << 32 ^ bucket);
    return {.purpose = purpose, .subject = static_cast<std::uint32_t>(subject), .bucket = bucket, .history = history_};
  }

  /// Sends each rank its shard of the bucket, and launches `reduce` on what this rank is sent.
  void reduce_bucket(std::size_t bucket, ConstElements block, kernels::Reduce reduce) {
    const Label label = next_label(Purpose::Reduction, layout_.block_of(bucket).first_unit, bucket);
    ConstElements send = block.slice(layout_.buckets()[bucket].offset, layout_.buckets()[bucket].elements);
    if (reduction_ == Reduction::Native && send.format != Format::Fp32) send = widened(send);
    const std::size_t piece_bytes = send.bytes() / layout_.ranks();
    const bool exchanges = reduction_ == Reduction::Ordered && !is_alone();
    reduce.format = send.format;
    reduce.piece_count = exchanges ? layout_.ranks() : 1;
    if (exchanges) {
      reduce.pieces = backend_.exchange({label, send.data, scratch(), piece_bytes});
    } else if (is_alone()) {
      reduce.pieces = {.first = send.data};
    } else {
      std::byte* sum = scratch() + rank_ * piece_bytes;
      backend_.reduce_scatter({label, send.data, sum, piece_bytes}, send.format);
      reduce.pieces = {.first = sum};
    }
    backend_.launch(reduce, stream_);
    if (exchanges) backend_.release();
    ++statistics_.reductions;
    statistics_.bytes_sent += (layout_.ranks() - 1) * piece_bytes;
  }

  void gather_bucket(const Transfer& transfer) {
    all_gather(transfer);
    ++statistics_.gathers;
    statistics_.bytes_sent += (layout_.ranks() - 1) * transfer.bytes;
  }

  void all_gather(const Transfer& transfer) {
    if (!is_alone()) return backend_.all_gather(transfer);
    if (transfer.send != transfer.receive) backend_.copy(transfer.receive, transfer.send, transfer.bytes, stream_);
  }

  /// Runs `work(stream)` on the stream of another of the topology's communicators, between this stream's earlier and
  /// later work. So all collectives of a rank have one order.
  template <class Work>
  void detour(Backend& other, const Work& work) {
    handover_.move_to(stream_);
    handover_.hold(other.stream());
    work(other.stream());
    handover_.move_to(other.stream());
    handover_.hold(stream_);
  }

  /// Sums a shard over the replicas, in place. `everything` is a slice that covers any shard.
  void sum_over_replicas(std::size_t bucket, float* shard, const kernels::Slice* everything,
                         kernels::ExactSum* spare_squares) {
    Backend& replicas = *backend_.replicas();
    const std::size_t count = layout_.buckets()[bucket].shard_elements / replicas.size();
    const Label label = next_label(Purpose::Reduction, layout_.block_of(bucket).first_unit, bucket);
    const Elements own = elements_of(shard + replicas.rank() * count, count);
    auto* const all = reinterpret_cast<std::byte*>(shard);
    detour(replicas, [&](Stream stream) {
      if (replicas.reduction() == Reduction::Ordered) {
        replicas.launch(kernels::Reduce{.slices = {everything, 1, count},
                                        .pieces = replicas.exchange({label, all, scratch(), own.bytes()}),
                                        .piece_count = replicas.size(),
                                        .shard = own.as<float>(),
                                        .squares = spare_squares},
                        stream);
        replicas.release();
      } else {
        replicas.reduce_scatter({label, all, own.data, own.bytes()}, Format::Fp32);
      }
      replicas.all_gather({label, own.data, all, own.bytes()});
    });
    statistics_.bytes_sent += 2 * (replicas.size() - 1) * own.bytes();
  }

  /// Copies to or from pageable host memory, which must not be touched before the copy has ended.
  void copy_and_wait(void* to, const void* from, std::size_t bytes) {
    if (bytes == 0) return;
    backend_.copy(to, from, bytes, stream_);
    drain();
  }

  void drain() {
    drained_.move_to(stream_);
    drained_.wait_on_host();
  }

 private:
  [[nodiscard]] bool is_alone() const { return layout_.ranks() == 1; }

  Elements widened(ConstElements bucket) {
    const Elements wide{scratch(), bucket.count, Format::Fp32};
    backend_.launch(kernels::Convert{.to = wide, .from = bucket, .add = false}, stream_);
    return wide;
  }

  Backend& backend_;
  const Layout& layout_;
  Stream stream_ = backend_.stream();
  std::size_t rank_ = backend_.rank();
  Reduction reduction_ = is_alone() ? Reduction::Ordered : backend_.reduction();
  Placing host_placing_;
  std::uint64_t history_;
  Statistics statistics_;

  Buffer receive_;
  Fence drained_;
  Fence handover_;
  std::optional<Owned<Stream, Backend>> upload_, download_;
};

}  // namespace shardopt::detail

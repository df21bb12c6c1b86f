#pragma once

#include <cstddef>
#include <memory>
#include <string_view>

#include <shardopt/comm/communicator.hpp>
#include <shardopt/device/cpu_executor.hpp>
#include <shardopt/device/device.hpp>

namespace shardopt::detail {

enum class Placing : std::uint8_t { Device, Sendable, Pinned, Host };

/// The user's communicator, its device and the rule's kernels, with their types erased. That costs an indirect call
/// per bucket, and lets one compiled engine serve every combination. The concepts say what each call means.
///
/// The backend of the shards owns those of a topology's other communicators. When one fails, all do.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual void* allocate(std::size_t bytes, Placing placing) = 0;
  virtual void deallocate(void* memory, std::size_t bytes, Placing placing) = 0;
  virtual Stream create_stream() = 0;
  virtual void destroy(Stream stream) = 0;
  /// Throws a UsageError if the device cannot order work with this stream of the user's.
  virtual void check_stream(Stream stream) = 0;
  virtual Event create_event() = 0;
  virtual void destroy(Event event) = 0;
  virtual void record(Event event, Stream stream) = 0;
  virtual void wait(Stream stream, Event event) = 0;
  virtual bool is_done(Event event) = 0;
  virtual void synchronize(Event event) = 0;
  virtual void copy(void* to, const void* from, std::size_t bytes, Stream stream) = 0;
  virtual void zero(void* to, std::size_t bytes, Stream stream) = 0;
  virtual void launch(const kernels::Reduce& kernel, Stream stream) = 0;
  virtual void launch(const kernels::Convert& kernel, Stream stream) = 0;
  virtual void launch(const kernels::Tally& kernel, Stream stream) = 0;
  virtual void launch(const kernels::Decide& kernel, Stream stream) = 0;
  virtual void launch(const kernels::Update& kernel, Stream stream) = 0;

  /// The device's own, or null if it is not the CPU.
  virtual CpuExecutor* executor() = 0;
  virtual void run_on(CpuExecutor& cpu, const kernels::Update& kernel) = 0;

  virtual std::size_t rank() = 0;
  virtual std::size_t size() = 0;
  virtual Stream stream() = 0;
  virtual Reduction reduction() = 0;
  virtual Pieces exchange(const Transfer& transfer) = 0;
  virtual void release() = 0;
  virtual void reduce_scatter(const Transfer& transfer, Format format) = 0;
  virtual void all_gather(const Transfer& transfer) = 0;
  virtual void all_gather_host(const Transfer& transfer) = 0;
  virtual void wait(Event event) = 0;
  /// Null unless the communicator is an AbortsRunningCollectives.
  virtual const bool* get_abort_flag() = 0;

  void poll() {
    guarded([&] {
      for (Backend* each : {this, replicas(), verdict()}) {
        if (each != nullptr) each->poll_own();
      }
    });
  }

  void abort(std::string_view reason) {
    for (Backend* each : {head_, head_->replicas(), head_->verdict()}) {
      if (each != nullptr) each->abort_own(reason);
    }
  }

  // Null where the topology has none, or one of a single rank.
  [[nodiscard]] Backend* replicas() const { return replicas_.get(); }
  [[nodiscard]] Backend* verdict() const { return verdict_.get(); }

  void adopt(std::unique_ptr<Backend> replicas, std::unique_ptr<Backend> verdict) {
    replicas_ = std::move(replicas);
    verdict_ = std::move(verdict);
    for (Backend* each : {replicas_.get(), verdict_.get()}) {
      if (each != nullptr) each->head_ = this;
    }
  }

 protected:
  virtual void poll_own() = 0;
  virtual void abort_own(std::string_view reason) = 0;

  /// A call that fails is left half made, so no rank can go on.
  template <class Call>
  auto guarded(const Call& call) -> decltype(call()) {
    try {
      return call();
    } catch (const Error& error) {
      abort(error.cause());
      throw;
    }
  }

 private:
  Backend* head_ = this;
  std::unique_ptr<Backend> replicas_, verdict_;
};

/// Host gathers over the ranks of one communicator, or over those and then a second, as if they were one.
class HostGather {
 public:
  explicit HostGather(Backend& inner, Backend* outer = nullptr) : inner_(inner), outer_(outer) {}

  [[nodiscard]] std::size_t size() const { return inner_.size() * (outer_ != nullptr ? outer_->size() : 1); }
  [[nodiscard]] std::size_t rank() const { return first_of_own_row() + inner_.rank(); }

  void all_gather_host(const Transfer& transfer) const {
    std::byte* row = transfer.receive + first_of_own_row() * transfer.bytes;
    inner_.all_gather_host({transfer.label, transfer.send, row, transfer.bytes});
    if (outer_ != nullptr)
      outer_->all_gather_host({transfer.label, row, transfer.receive, inner_.size() * transfer.bytes});
  }

 private:
  [[nodiscard]] std::size_t first_of_own_row() const { return outer_ != nullptr ? outer_->rank() * inner_.size() : 0; }

  Backend& inner_;
  Backend* outer_;
};

}  // namespace shardopt::detail

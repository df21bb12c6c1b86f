#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include <shardopt/core/file.hpp>
#include <shardopt/device/work_queue.hpp>
#include <shardopt/engine/homes/home.hpp>
#include <shardopt/engine/resources.hpp>
#include <shardopt/partition/home_plan.hpp>

namespace shardopt::detail {

/// State in a private file, which starts as zeros. The host visits it in sweeps. Each slot has a thread that writes
/// back its last part and reads its next one while the host works in another slot.
class FileHome final : public Home {
 public:
  FileHome(Backend& backend, const HomePlan& plan, const std::string& directory)
      : plan_(plan),
        memory_(backend, plan.all_slots_bytes(), Placing::Host, "the offload buffers"),
        queues_(plan.slots) {
    for (std::size_t bucket = 0; bucket < plan.parts.offsets.size(); ++bucket) {
      if (plan.parts.part_bytes(bucket) > 0) sweep_.push_back(bucket);
    }
    attempt([&] {
      if (directory.empty()) throw IoError({"NvmeOffload needs offload.directory, a directory on the disk to use"});
      file_.emplace(create_unnamed_file(directory, plan.parts.bytes));
    });
  }

  void begin_sweep() override {
    position_ = 0;
    for (std::size_t position = 0; position < queues_.size(); ++position) start_reading(position);
  }

  /// Null after a failure.
  std::byte* open(const Visit& visit) override {
    if (visit.bytes == 0) return nullptr;
    queue_at(position_).drain();
    return has_failed() ? nullptr : slot_at(position_);
  }

  void close(const Visit& visit) override {
    if (visit.bytes == 0) return;
    queue_at(position_).push(
        [this, position = position_] { attempt([&] { file_->write(offset_at(position), part_at(position)); }); });
    start_reading(position_++ + queues_.size());
  }

  void join() override {
    for (WorkQueue& queue : queues_) queue.drain();
  }

  std::byte* host_address(std::size_t /*offset*/) override { return nullptr; }

  void read(std::size_t offset, std::span<std::byte> to) override {
    if (to.empty()) return;
    std::copy_n(&read_pages(offset, to.size())[offset % kFileAlignment], to.size(), to.data());
  }

  void write(std::size_t offset, std::span<const std::byte> from) override {
    if (from.empty()) return;
    const bool is_whole_pages = (offset | from.size()) % kFileAlignment == 0;
    const std::span<std::byte> pages =
        is_whole_pages ? free_pages(offset, from.size()) : read_pages(offset, from.size());
    std::copy(from.begin(), from.end(), &pages[offset % kFileAlignment]);
    attempt([&] { file_->write(offset - offset % kFileAlignment, pages); });
  }

  [[nodiscard]] std::string failure() override {
    join();
    return failure_;
  }

 private:
  WorkQueue& queue_at(std::size_t position) { return queues_[position % queues_.size()]; }
  [[nodiscard]] std::size_t offset_at(std::size_t position) const { return plan_.parts.offsets[sweep_[position]]; }
  [[nodiscard]] std::byte* slot_at(std::size_t position) const {
    const auto address = reinterpret_cast<std::uintptr_t>(memory_.at());
    return memory_.at(round_up(address, kFileAlignment) - address + position % queues_.size() * plan_.slot_bytes);
  }
  [[nodiscard]] std::span<std::byte> part_at(std::size_t position) const {
    return {slot_at(position), plan_.parts.part_bytes(sweep_[position])};
  }

  void start_reading(std::size_t position) {
    if (position >= sweep_.size()) return;
    queue_at(position).push(
        [this, position] { attempt([&] { file_->read(offset_at(position), part_at(position)); }); });
  }

  // Room for the pages around a range of one part.
  std::span<std::byte> free_pages(std::size_t offset, std::size_t bytes) {
    join();
    return {slot_at(0), round_up(offset % kFileAlignment + bytes, kFileAlignment)};
  }

  std::span<std::byte> read_pages(std::size_t offset, std::size_t bytes) {
    const std::span<std::byte> pages = free_pages(offset, bytes);
    attempt([&] { file_->read(offset - offset % kFileAlignment, pages); });
    return pages;
  }

  bool has_failed() {
    const std::lock_guard lock(mutex_);
    return !failure_.empty();
  }

  template <class Transfer>
  void attempt(const Transfer& transfer) {
    if (has_failed()) return;
    try {
      transfer();
    } catch (const IoError& error) {
      const std::lock_guard lock(mutex_);
      if (failure_.empty()) failure_ = error.cause();
    }
  }

  const HomePlan& plan_;
  std::vector<std::size_t> sweep_;  // the buckets that have a part
  std::size_t position_ = 0;
  std::optional<File> file_;
  std::mutex mutex_;
  std::string failure_;
  Buffer memory_;
  std::deque<WorkQueue> queues_;  // last, so that they finish first
};

}  // namespace shardopt::detail

#pragma once

#include <cstddef>
#include <deque>
#include <string_view>

#include <shardopt/engine/channel.hpp>
#include <shardopt/engine/homes/home.hpp>

namespace shardopt::detail {

/// The slots of a HomePlan. A bucket always takes the same one, whose fence therefore orders all of its transfers.
class Relay {
 public:
  Relay(Backend& backend, const HomePlan& plan, Placing placing)
      : slot_bytes_(plan.slot_bytes), memory_(backend, plan.all_slots_bytes(), placing, "the offload buffers") {
    for (std::size_t slot = 0; slot < plan.slots; ++slot) fences_.emplace_back(backend);
  }

  [[nodiscard]] bool has_slots() const { return !fences_.empty(); }
  [[nodiscard]] std::byte* slot(const Visit& visit) const {
    return memory_.at(visit.bucket % fences_.size() * slot_bytes_);
  }
  [[nodiscard]] const Fence& fence(const Visit& visit) const { return fences_[visit.bucket % fences_.size()]; }

  void hold(Stream stream) const {
    for (const Fence& fence : fences_) fence.hold(stream);
  }

 private:
  std::size_t slot_bytes_;
  Buffer memory_;
  std::deque<Fence> fences_;
};

/// State in device memory. The host can only overwrite its parts, unless the device is the CPU.
class DeviceHome final : public Home {
 public:
  DeviceHome(Channel& channel, const HomePlan& plan, Placing placing, std::string_view purpose)
      : channel_(channel),
        memory_(channel.backend(), plan.parts.bytes, placing, purpose),
        relay_(channel.backend(), plan, channel.host_placing()) {}

  [[nodiscard]] const Buffer& memory() const { return memory_; }

  std::byte* open(const Visit& visit) override {
    if (!is_relayed(visit)) return memory_.at(visit.offset);
    relay_.fence(visit).wait_on_host();
    return relay_.slot(visit);
  }

  void close(const Visit& visit) override {
    if (!is_relayed(visit)) return;
    channel_.backend().copy(memory_.at(visit.offset), relay_.slot(visit), visit.bytes, channel_.stream());
    relay_.fence(visit).move_to(channel_.stream());
  }

  std::byte* host_address(std::size_t offset) override {
    if (channel_.backend().executor() == nullptr) return nullptr;
    channel_.drain();
    return memory_.at(offset);
  }

  void read(std::size_t offset, std::span<std::byte> to) override {
    channel_.copy_and_wait(to.data(), memory_.at(offset), to.size());
  }
  void write(std::size_t offset, std::span<const std::byte> from) override {
    channel_.copy_and_wait(memory_.at(offset), from.data(), from.size());
  }

 private:
  [[nodiscard]] bool is_relayed(const Visit& visit) const { return visit.side == Side::Host && relay_.has_slots(); }

  Channel& channel_;
  Buffer memory_;
  Relay relay_;
};

/// State in host memory beside a GPU. For the stream, one bucket comes up and another goes down while it works on a
/// third.
class HostHome final : public Home {
 public:
  HostHome(Channel& channel, const HomePlan& plan, std::string_view purpose)
      : channel_(channel),
        memory_(channel.backend(), plan.parts.bytes, channel.host_placing(), purpose),
        relay_(channel.backend(), plan, Placing::Device) {}

  [[nodiscard]] const Buffer& memory() const { return memory_; }

  std::byte* open(const Visit& visit) override {
    if (!is_relayed(visit)) return memory_.at(visit.offset);
    if (visit.use != Use::Overwrite)
      copy(visit, relay_.slot(visit), memory_.at(visit.offset), channel_.upload_stream());
    relay_.fence(visit).hold(channel_.stream());
    return relay_.slot(visit);
  }

  void close(const Visit& visit) override {
    if (!is_relayed(visit)) return;
    relay_.fence(visit).move_to(channel_.stream());
    if (visit.use != Use::Read) copy(visit, memory_.at(visit.offset), relay_.slot(visit), channel_.download_stream());
  }

  void join() override { relay_.hold(channel_.stream()); }

  std::byte* host_address(std::size_t offset) override {
    join();
    channel_.drain();
    return memory_.at(offset);
  }

 private:
  static bool is_relayed(const Visit& visit) { return visit.side == Side::Stream && visit.bytes > 0; }

  void copy(const Visit& visit, std::byte* to, const std::byte* from, Stream stream) {
    relay_.fence(visit).hold(stream);
    channel_.backend().copy(to, from, visit.bytes, stream);
    relay_.fence(visit).move_to(stream);
  }

  Channel& channel_;
  Buffer memory_;
  Relay relay_;
};

}  // namespace shardopt::detail

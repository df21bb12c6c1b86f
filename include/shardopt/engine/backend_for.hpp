#pragma once

#include <concepts>
#include <cstddef>
#include <memory>
#include <string_view>
#include <type_traits>

#include <shardopt/comm/topology.hpp>
#include <shardopt/device/host_device.hpp>
#include <shardopt/engine/backend.hpp>

namespace shardopt::detail {

template <Communicator C>
class BackendFor final : public Backend {
  using D = std::remove_reference_t<decltype(std::declval<C&>().device())>;
  static constexpr bool kIsHost = std::same_as<D, HostDevice>;

 public:
  explicit BackendFor(C& comm) : comm_(comm) {
    if constexpr (requires { device().load_kernels(); }) guarded([&] { device().load_kernels(); });
  }

  /// Only these three calls are compiled for each rule.
  template <class Rule>
  void use_rule() {
    if constexpr (requires { device().template load_rule<Rule>(); })
      guarded([&] { device().template load_rule<Rule>(); });
    decide_ = [](D& on, const kernels::Decide& kernel, Stream stream) { on.template launch<Rule>(kernel, stream); };
    update_ = [](D& on, const kernels::Update& kernel, Stream stream) { on.template launch<Rule>(kernel, stream); };
    update_on_cpu_ = [](CpuExecutor& cpu, const kernels::Update& kernel) { cpu.run<Rule>(kernel); };
  }

  void* allocate(std::size_t bytes, Placing placing) override {
    if constexpr (AllocatesSendBuffers<C>) {
      if (placing == Placing::Sendable) return comm_.allocate(bytes);
    }
    if (is_beside_device(placing)) return host_memory_.allocate(bytes, kAlignment);
    return guarded([&] { return device().allocate(bytes, memory_for(placing)); });
  }
  void deallocate(void* memory, std::size_t bytes, Placing placing) override {
    if constexpr (AllocatesSendBuffers<C>) {
      if (placing == Placing::Sendable) return comm_.deallocate(memory, bytes);
    }
    if (is_beside_device(placing)) return host_memory_.deallocate(memory, bytes, kAlignment);
    device().deallocate(memory, bytes, memory_for(placing));
  }
  Stream create_stream() override {
    return guarded([&] { return device().create_stream(); });
  }
  void destroy(Stream stream) override { device().destroy(stream); }
  void check_stream([[maybe_unused]] Stream stream) override {
    if constexpr (requires { device().check_stream(stream); }) {
      try {
        device().check_stream(stream);
      } catch (const DeviceError& error) {  // a UsageError leaves the communicator usable
        abort(error.cause());
        throw;
      }
    }
  }
  Event create_event() override {
    return guarded([&] { return device().create_event(); });
  }
  void destroy(Event event) override { device().destroy(event); }
  void record(Event event, Stream stream) override {
    guarded([&] { device().record(event, stream); });
  }
  void wait(Stream stream, Event event) override {
    guarded([&] { device().wait(stream, event); });
  }
  bool is_done(Event event) override {
    return guarded([&] { return device().is_done(event); });
  }
  void synchronize(Event event) override {
    guarded([&] { device().synchronize(event); });
  }
  void copy(void* to, const void* from, std::size_t bytes, Stream stream) override {
    guarded([&] { device().copy(to, from, bytes, stream); });
  }
  void zero(void* to, std::size_t bytes, Stream stream) override {
    guarded([&] { device().zero(to, bytes, stream); });
  }
  void launch(const kernels::Reduce& kernel, Stream stream) override {
    guarded([&] { device().launch(kernel, stream); });
  }
  void launch(const kernels::Convert& kernel, Stream stream) override {
    guarded([&] { device().launch(kernel, stream); });
  }
  void launch(const kernels::Tally& kernel, Stream stream) override {
    guarded([&] { device().launch(kernel, stream); });
  }
  void launch(const kernels::Decide& kernel, Stream stream) override {
    guarded([&] { decide_(device(), kernel, stream); });
  }
  void launch(const kernels::Update& kernel, Stream stream) override {
    guarded([&] { update_(device(), kernel, stream); });
  }

  CpuExecutor* executor() override {
    if constexpr (kIsHost) return &device().executor();
    return nullptr;
  }
  void run_on(CpuExecutor& cpu, const kernels::Update& kernel) override { update_on_cpu_(cpu, kernel); }

  std::size_t rank() override { return static_cast<std::size_t>(comm_.rank()); }
  std::size_t size() override { return static_cast<std::size_t>(comm_.size()); }
  Stream stream() override { return comm_.stream(); }
  Reduction reduction() override {
    if constexpr (ReducesNatively<C>) return comm_.reduction();
    return Reduction::Ordered;
  }
  Pieces exchange(const Transfer& transfer) override {
    return guarded([&] { return comm_.exchange(transfer); });
  }
  void release() override { comm_.release(); }
  void reduce_scatter([[maybe_unused]] const Transfer& transfer, [[maybe_unused]] Format format) override {
    if constexpr (ReducesNatively<C>) guarded([&] { comm_.reduce_scatter(transfer, format); });
  }
  void all_gather(const Transfer& transfer) override {
    guarded([&] { comm_.all_gather(transfer); });
  }
  void all_gather_host(const Transfer& transfer) override {
    guarded([&] { comm_.all_gather_host(transfer); });
  }
  void wait(Event event) override {
    guarded([&] { comm_.wait(event); });
    poll();
  }
  const bool* get_abort_flag() override {
    if constexpr (AbortsRunningCollectives<C>) return comm_.get_abort_flag();
    return nullptr;
  }

 private:
  void poll_own() override { comm_.poll(); }
  void abort_own(std::string_view reason) override { comm_.abort(reason); }

  static Memory memory_for(Placing placing) { return placing == Placing::Pinned ? Memory::Pinned : Memory::Device; }
  static bool is_beside_device(Placing placing) { return placing == Placing::Host && !kIsHost; }
  D& device() { return comm_.device(); }

  C& comm_;
  HugePageResource host_memory_;
  void (*decide_)(D&, const kernels::Decide&, Stream) = nullptr;
  void (*update_)(D&, const kernels::Update&, Stream) = nullptr;
  void (*update_on_cpu_)(CpuExecutor&, const kernels::Update&) = nullptr;
};

template <class Rule, class Comm>
std::shared_ptr<Backend> backend_of(const Topology<Comm>& topology) {
  static_assert(Communicator<Comm>, "shardopt: the communicator must model Communicator; see docs/communicators.md");
  if constexpr (Communicator<Comm>) {
    const auto erase = [](Comm* comm) {
      return comm != nullptr && comm->size() > 1 ? std::make_unique<BackendFor<Comm>>(*comm) : nullptr;
    };
    auto backend = std::make_shared<BackendFor<Comm>>(topology.shards());
    backend->adopt(erase(topology.replicas()), erase(topology.verdict()));
    backend->template use_rule<Rule>();
    return backend;
  }
}

template <class Rule, class Comm>
requires(!requires(Comm & comm) { comm.shards(); }) std::shared_ptr<Backend> backend_of(Comm& comm) {
  return backend_of<Rule>(Topology<Comm>(comm));
}

}  // namespace shardopt::detail

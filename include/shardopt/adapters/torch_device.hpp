#pragma once

// How libtorch's devices, streams and threads map to the optimizer's.

#include <concepts>
#include <cstddef>

#include <c10/core/AutogradState.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <shardopt/adapters/torch_model.hpp>
#include <shardopt/device/host_device.hpp>

namespace shardopt::detail {

/// Returns the device of the module's parameters, which must all be on that of `comm`, a Communicator or a Topology.
template <class Comm>
torch::Device check_torch_device(const TorchModel& module, Comm& comm) {
  if constexpr (requires { comm.shards(); }) {
    return check_torch_device(module, comm.shards());
  } else {
    torch::Device expected = torch::kCPU;
    if constexpr (!std::same_as<decltype(comm.device()), HostDevice&>) expected = torch::kCUDA;
    if constexpr (requires { comm.device().index(); })
      expected.set_index(static_cast<c10::DeviceIndex>(comm.device().index()));
    for (std::size_t index = 0; index < module.parameters.size(); ++index) {
      const torch::Device actual = module.parameters[index].device();
      if (actual.type() == expected.type() && (!expected.has_index() || actual == expected)) continue;
      throw ConfigError({"parameter ", quote(module.model.tensors()[index].name), " is on ", actual.str(),
                         ", but the communicator is on ", expected.str()});
    }
    return module.parameters.front().device();
  }
}

/// The calling thread's. It is found without libtorch's CUDA headers and libraries, which a CPU program lacks.
template <class TorchStream = c10::Stream>
Stream get_current_stream(torch::Device device) {
  if (device.is_cpu()) return {};
  const TorchStream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  if constexpr (requires { stream.native_handle(); }) {
    return stream.native_handle();
  } else {
    if (stream == TorchStream(TorchStream::DEFAULT, device)) return {};
    throw UsageError(
        {"this libtorch does not give the handle of its current stream; set TorchOptions::current_stream"});
  }
}

/// Keeps backward passes on the calling thread for a scope. Autograd otherwise has one thread for each GPU, on which a
/// hook that waits for another rank of this process would block that rank's hooks.
class SingleThreadedBackward {
 public:
  SingleThreadedBackward() { state_.set_multithreading_enabled(false); }
  SingleThreadedBackward(const SingleThreadedBackward&) = delete;
  SingleThreadedBackward& operator=(const SingleThreadedBackward&) = delete;
  ~SingleThreadedBackward() { state_.set_multithreading_enabled(was_enabled_); }

 private:
  c10::AutogradState& state_ = c10::AutogradState::get_tls_state();
  bool was_enabled_ = state_.get_multithreading_enabled();
};

}  // namespace shardopt::detail

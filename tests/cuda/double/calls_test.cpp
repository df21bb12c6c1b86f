// What the library asks of CUDA, and what it does when CUDA refuses.
#include "cuda/cuda_rig.hpp"
#include "machine.hpp"
#include "support/checks.hpp"

using namespace testing;
using cuda_double::this_thread;

namespace {

void fail_once(const char* call, cudaError_t error) {
  this_thread().failing_call = call;
  this_thread().failure = error;
}

class CudaResource final : public std::pmr::memory_resource {
 public:
  explicit CudaResource(Memory kind) : kind_(kind) {}
  std::size_t bytes = 0;

 private:
  void* do_allocate(std::size_t size, std::size_t /*alignment*/) override {
    return bytes += size, device_.allocate(size, kind_);
  }
  void do_deallocate(void* memory, std::size_t size, std::size_t /*alignment*/) override {
    bytes -= size;
    device_.deallocate(memory, size, kind_);
  }
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  CudaDevice device_;
  Memory kind_;
};

}  // namespace

TEST_CASE("without a driver, asking for CUDA is a clear error") {
  this_thread().has_driver = false;
  CHECK_FAILS(DeviceError, "no CUDA device can be used: no NVIDIA driver is installed",
              run_ranks<CudaDevice>(1, [](auto&) {}));
  this_thread().has_driver = true;
}

TEST_CASE("a step does not block the host, and its launches follow the buckets rather than the tensors") {
  Model model;
  std::vector<std::pair<TensorId, float>> gradients;
  gradients.reserve(500);
  for (int index = 0; index < 500; ++index)
    gradients.emplace_back(model.add({.name = std::to_string(index), .shape = {32}}), 1);
  for (const Stage stage : kStages) {
    run({.stage = stage, .format = Format::Bf16, .hardware = Hardware::Device}, model, {.bucket_elements = 4000 + 32},
        [&](Optimizer& optimizer, int /*rank*/) {
          const cuda_double::ThreadState before = this_thread();
          for (int step = 0; step < 3; ++step) {
            optimizer.weights(0);
            optimizer.backward(gradients);
            optimizer.start_step();
          }
          CHECK(this_thread().host_waits == before.host_waits);
          CHECK(this_thread().launches - before.launches == 3 * (4 + 3 + 4));  // reductions, the verdict, updates
          CHECK(optimizer.steps() == 3);
        });
  }
}

TEST_CASE("a single rank at stage 1 reduces and updates a whole model in one launch each") {
  run({.stage = Stage::One, .format = Format::Bf16, .ranks = 1, .hardware = Hardware::Device},
      model_of({100'000, 100'000, 100'000}), {}, [&](Optimizer& optimizer, int /*rank*/) {
        const std::size_t launch_count = this_thread().launches;
        optimizer.backward({{kA, 1}, {kB, 1}, {kC, 1}}, {.last = true});
        CHECK(optimizer.step().outcome == Outcome::Applied);
        CHECK(this_thread().launches - launch_count == 1 + 2 + 1);
      });
}

TEST_CASE("the optimizer keeps to the user's allocators, current device and last error") {
  cudaGetLastError();
  cudaSetDevice(0);
  CudaResource device(Memory::Device), pinned(Memory::Pinned);
  const auto body = [&](auto& comm) {
    PartitionedOptimizer<Stage::Two, Bf16> optimizer(model_of({1000}), comm);
    optimizer.initialize([](TensorId, std::size_t, std::span<float>) {});
    auto pass = optimizer.begin_backward();
    static_cast<void>(pass.gradients(0)[kA]);
    pass.finish();
    CHECK(optimizer.step().applied());
    CHECK(device.bytes == optimizer.memory_plan().device());
    CHECK(pinned.bytes == optimizer.memory_plan().pinned);
    CHECK(cuda_double::device_of(CudaDevice::native(comm.stream())) == 3);
    CHECK(cuda_double::current_device() == 0);
  };
  run_ranks<CudaDevice>(1, body, {.device = {.index = 3, .allocator = &device, .pinned_allocator = &pinned}});
  CHECK(device.bytes + pinned.bytes == 0);
  CHECK(cudaGetLastError() == cudaSuccess);
}

TEST_CASE("a rank on another GPU starts no context on the first") {
  cuda_double::reset_device(0);
  std::thread([] { run_ranks<CudaDevice>(1, [](auto& /*comm*/) {}, {.device = {.index = 2}}); }).join();
  CHECK(!cuda_double::has_context(0));
}

TEST_CASE("memory that the GPU lacks is a MemoryError, and is not left for cudaGetLastError") {
  run({.ranks = 1, .hardware = Hardware::Device}, [](Rank& rank) {
    for (const char* call : {"cudaMalloc", "cudaHostAlloc"}) {
      fail_once(call, cudaErrorMemoryAllocation);
      CHECK_FAILS(MemoryError, "rank 0 cannot allocate", rank.construct(model_of({100}), {}, Stage::One, Format::Bf16));
      CHECK(cudaGetLastError() == cudaSuccess);
    }
  });
}

TEST_CASE("any call that fails is thrown, reaches the other ranks, and ends training") {
  for (const char* call : {"launch", "cudaMemcpyAsync", "cudaMemsetAsync", "cudaEventRecord", "cudaStreamWaitEvent",
                           "cudaEventQuery", "cudaStreamIsCapturing"}) {
    CAPTURE(std::string(call));
    run({.hardware = Hardware::Device}, model_of({200}), {}, [&](Optimizer& optimizer, int rank) {
      if (rank == 1) fail_once(call, cudaErrorIllegalAddress);
      CHECK_FAILS(
          Error, "an illegal memory access", for (int step = 0; step < 2; ++step) {
            optimizer.backward({{kA, 1}});
            optimizer.step();
          });
      CHECK_FAILS(CommunicationError, "an illegal memory access", optimizer.step());
    });
  }
}

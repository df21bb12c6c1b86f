// For a GPU, and for its double.
#include <shardopt/conformance.hpp>

#include "cuda_rig.hpp"
#include "support/checks.hpp"
#include "support/own_rule.hpp"
#include "support/scenario.hpp"

using namespace testing;

static_assert(Communicator<ThreadCommunicator<CudaDevice>> && Communicator<NcclCommunicator> &&
              ReducesNatively<NcclCommunicator>);

TEST_CASE("threads that share one GPU conform") {
  for (const int ranks : kWorldSizes) {
    run_ranks<CudaDevice>(ranks, [](auto& comm) {
      CHECK(check_transfers(comm) == 21);
      check_abort(comm);
    });
  }
}

TEST_CASE("tensors of many blocks get the CPU's bits") {
  Scenario scenario(1, model_of({3, 70'003, 4097}));
  scenario.options.bucket_elements = 1 << 16;
  for (int ranks = 1; const Format format : kFormats) {
    Setup setup{.stage = Stage::One, .format = format, .ranks = ranks++};
    const Trajectory expected = play(scenario, setup);
    setup.hardware = Hardware::Device;
    CHECK(play(scenario, setup, {.pushes = true}).is_identical_to(expected));
  }
}

TEST_CASE("tensors of many blocks get the CPU's bits in Bf16Compact") {
  const auto train = [](Hardware hardware, int ranks) {
    Values masters;
    run({.ranks = ranks, .hardware = hardware}, [&](Rank& rank) {
      const auto optimizer = rank.construct(model_of({70'003, 5}), {}, {Stage::Two, Bf16Compact::kFormats});
      optimizer->initialize([](TensorId, std::size_t index) { return std::sin(static_cast<float>(index)); });
      for (int step = 0; step < 3; ++step) {
        const auto pass = optimizer->begin_backward({.last = true});
        pass->write(kA, counting(70'003, static_cast<float>(-9000 * step)));
        pass->finish();
        optimizer->step();
      }
      Values values = optimizer->read(kA, Field::Master);
      if (rank.rank() == 0) masters = std::move(values);
    });
    return masters;
  };
  for (const int ranks : {1, 2}) CHECK((train(Hardware::Device, ranks) == train(Hardware::Host, ranks)));
}

TEST_CASE("a device that does not exist is refused") {
  CHECK_FAILS(ConfigError, "there is no CUDA device 99", CudaDevice({.index = 99}));
}

TEST_CASE("a rule of the user's own gets the CPU's bits") {
  CHECK(train_with_own_rule<CudaDevice>({}) == train_with_own_rule<HostDevice>({}));
}

namespace {

using TypedOptimizer = PartitionedOptimizer<Stage::Two, Fp32>;

void fill_with_ones(TensorId /*tensor*/, std::size_t /*first*/, std::span<float> values) {
  std::ranges::fill(values, 1.0F);
}

void check_stream_is_refused(TypedOptimizer& optimizer, Stream stream, const char* message) {
  CHECK_FAILS(UsageError, message, optimizer.initialize(fill_with_ones, stream));
  CHECK_FAILS(UsageError, message, optimizer.weights(0, stream).release());
  CHECK_FAILS(UsageError, message, optimizer.begin_backward({}, stream).finish());
  CHECK_FAILS(UsageError, message, optimizer.write(kA, Field::Master, Values(4, 2), stream));
  CHECK_FAILS(UsageError, message, optimizer.step({}, stream));
}

/// Returns what cudaStreamEndCapture does, which is an error if `body` has invalidated the capture.
cudaError_t run_in_capture(Stream stream, const std::function<void()>& body) {
  CudaDevice::check(cudaStreamBeginCapture(CudaDevice::native(stream), cudaStreamCaptureModeGlobal),
                    "cudaStreamBeginCapture");
  body();
  cudaGraph_t graph = nullptr;
  const cudaError_t result = cudaStreamEndCapture(CudaDevice::native(stream), &graph);
  return result == cudaSuccess ? cudaGraphDestroy(graph) : result;
}

}  // namespace

TEST_CASE("cudaStreamPerThread is refused, and the optimizer stays usable") {
  run_ranks<CudaDevice>(1, [](auto& comm) {
    TypedOptimizer optimizer(model_of({4}), comm);
    optimizer.initialize(fill_with_ones);
    check_stream_is_refused(optimizer, cudaStreamPerThread, "cudaStreamPerThread names a different stream");
    CHECK(all_equal(optimizer.read(kA, Field::Master), 1));
  });
}

TEST_CASE("a call on a capturing stream is refused, and both the capture and the step go on") {
  run_ranks<CudaDevice>(1, [](auto& comm) {
    constexpr const char* kMessage = "is being captured into a CUDA graph";
    const detail::Owned<Stream, CudaDevice> owned(comm.device(), comm.device().create_stream());
    const Stream stream = owned;
    TypedOptimizer optimizer(model_of({4}), comm, {.groups = {{.lr = 0.5}}});
    optimizer.initialize(fill_with_ones);
    CHECK(run_in_capture(stream, [&] { check_stream_is_refused(optimizer, stream, kMessage); }) == cudaSuccess);

    const auto lease = optimizer.weights(0, stream);
    auto pass = optimizer.begin_backward({}, stream);
    comm.device().copy(pass.gradients(0)[kA].data(), lease[kA].data(), lease[kA].size_bytes(), stream);
    const auto call_pass = [&] {
      CHECK_FAILS(UsageError, kMessage, static_cast<void>(pass.loss_scale_on_device()));
      CHECK_FAILS(UsageError, kMessage, pass.gradients(0));
      CHECK_FAILS(UsageError, kMessage, pass.push(kA, lease[kA]));
      CHECK_FAILS(UsageError, kMessage, pass.done(0));
      CHECK_FAILS(UsageError, kMessage, pass.finish());
    };
    CHECK(run_in_capture(stream, call_pass) == cudaSuccess);
    pass.finish();
    // The step's own stream is not capturing, but the lease's is.
    CHECK(run_in_capture(stream, [&] { CHECK_FAILS(UsageError, kMessage, optimizer.step()); }) == cudaSuccess);
    CHECK(optimizer.step().gradient_norm() == 2);
    CHECK(all_near(optimizer.read(kA, Field::Master), 0.5));
  });
}

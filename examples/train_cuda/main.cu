// Trains a byte-level language model with cuBLAS, on several ranks.
#include <chrono>
#include <cinttypes>
#include <cstdio>

#include <nvtx3/nvtx3.hpp>

#include <shardopt/comm/nccl.hpp>

#include "launcher.hpp"
#include "network.hpp"
#include "weight_hash.hpp"

namespace {

using launcher::Ranks;
using namespace shardopt;

struct Job {
  launcher::JobFlags flags{.precision = "bf16"};
  Architecture shape;
  std::string data = DEFAULT_DATA;
  int accumulate = 1;
  int steps = 1000;
  bool nccl = false;
};

/// The CPU's loop, with a stream in each call.
template <class T>
void run_micro_batch(AnyOptimizer& optimizer, Network<T>& network, cudaStream_t stream, bool is_last) {
  const std::size_t units = optimizer.model().unit_count();
  for (UnitId unit = 0; unit < units; ++unit) {
    const nvtx3::scoped_range range("forward");
    network.forward(unit, optimizer.weights(unit, stream));
  }
  auto pass = optimizer.begin_backward({.last = is_last}, stream);
  network.seed_gradient(pass.loss_scale_on_device());
  for (UnitId unit = units; unit-- > 0;) {
    const nvtx3::scoped_range range("backward");
    const auto weights = optimizer.weights(unit, stream);
    network.backward(unit, weights, pass.gradients(unit, Contents::Unspecified));
    pass.done(unit);
  }
  pass.finish();
}

template <class T>
double train(const Job& job, const gpt::Corpus& corpus, Gpu& gpu, AnyOptimizer& optimizer, const Ranks& ranks) {
  Network<T> network(gpu, job.shape);
  const auto start = std::chrono::steady_clock::now();
  double loss = 0;
  for (int step = 1; step <= job.steps; ++step) {
    for (int micro = 1; micro <= job.accumulate; ++micro) {
      network.start(corpus.batch(static_cast<std::size_t>(job.shape.batch), {step, micro, ranks.rank}));
      run_micro_batch(optimizer, network, gpu.stream(), micro == job.accumulate);
    }
    const nvtx3::scoped_range range("step");
    optimizer.set_group(
        0, {.lr = 1 / (4.0 * job.shape.width) * (1.05 - static_cast<double>(step) / job.steps), .weight_decay = 0.1});
    const StepReport report = optimizer.step({}, gpu.stream());

    if (step != 1 && step % 100 != 0 && step != job.steps) continue;  // so the host runs ahead
    loss = ranks.mean(network.loss());
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    if (ranks.rank != 0) continue;
    std::printf("step %4d/%d  loss %.4f  gradient norm %6.3f  %.0f tokens/s\n", step, job.steps, loss,
                report.gradient_norm(), 1.0 * step * job.shape.batch * job.accumulate * ranks.size / elapsed.count());
    std::fflush(stdout);
  }
  return loss;
}

template <class Comm>
void run_rank(const Job& job, const gpt::Corpus& corpus, Comm& comm) {
  Gpu gpu(comm.device());  // its stream outlives the optimizer
  const Model model = job.shape.model();
  AnyOptimizer optimizer(job.flags.strategy(), model, comm,
                         {.max_gradient_norm = 1.0, .offload = {.directory = job.flags.offload_directory}});
  optimizer.initialize([&](TensorId tensor, std::size_t first,
                           std::span<float> values) { Architecture::initial_values(model[tensor], first, values); },
                       gpu.stream());
  if (comm.rank() == 0) {
    std::printf("%zu parameters, %.2f MiB of GPU memory per rank; guessing from byte frequencies alone has loss %.4f\n",
                model.total_elements(), launcher::mebibytes(optimizer.memory_plan().device()), corpus.entropy());
  }
  double loss = 0;
  visit_format(job.flags.strategy().formats.weight, [&]<class T>(std::type_identity<T>) {
    loss = train<T>(job, corpus, gpu, optimizer, launcher::ranks_of(comm));
  });
  const std::uint64_t hash = launcher::hash_of_masters(optimizer);
  if (comm.rank() == 0) std::printf("loss %.4f weights %016" PRIx64 "\n", loss, hash);
}

void run(const Job& job) {
  const gpt::Corpus corpus(job.data, Architecture::kContext);
  if (job.flags.transport == "threads" && !job.nccl) {
    return run_ranks<CudaDevice>(job.flags.ranks, [&](auto& comm) { run_rank(job, corpus, comm); });
  }
  launcher::start_ranks(job.flags, [&](auto& bootstrap) {
    const CudaOptions device{.index = bootstrap.rank() % CudaDevice::count()};
    NcclCommunicator comm(nccl_seat(bootstrap), {.device = device});
    run_rank(job, corpus, comm);
  });
}

}  // namespace

int main(int argc, char** argv) {
  return launcher::report_errors([&] {
    Job job;
    launcher::parse_flags(
        argc, argv,
        "Trains a byte-level language model with cuBLAS. Threads share one GPU; MPI processes use NCCL "
        "and need one each.",
        job.flags,
        {{"--data", &job.data, "The text"},
         {"--accumulate", &job.accumulate, "Micro-batches in a step"},
         {"--steps", &job.steps, "Steps to train for"},
         {"--width", &job.shape.width, "Of the residual stream"},
         {"--blocks", &job.shape.blocks, "Residual blocks"},
         {"--batch", &job.shape.batch, "Bytes to guess in one rank's micro-batch"},
         {"--nccl", &job.nccl, "Give each thread a GPU of its own, and use NCCL"}});
    run(job);
  });
}

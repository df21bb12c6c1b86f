// Trains a libtorch GPT on a text file, through TorchOptimizer or, as a baseline, through libtorch's own AdamW.
#include <chrono>
#include <cstdio>

#include <ATen/DeviceAccelerator.h>
#include <c10/core/StreamGuard.h>
#include <sys/resource.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>

#include <shardopt/adapters/torch.hpp>
#ifdef WITH_CUDA
#include <shardopt/comm/nccl.hpp>
#endif

#include "corpus.hpp"
#include "gpt.hpp"
#include "launcher.hpp"

namespace {

using namespace shardopt;

constexpr double kWeightDecay = 0.1, kMaxGradientNorm = 1;

struct Job {
  launcher::JobFlags flags{.ranks = 1};
  GptShape shape;
  std::string data = DEFAULT_DATA;
  int batch = 8, steps = 100;
  double lr = 3e-4;
  bool uses_cuda = false, is_baseline = false;
};

Gpt make_model(const Job& job, torch::Device device) {
  const Format format = job.flags.strategy().formats.weight;
  const auto dtype = format == Format::Fp32 ? torch::kFloat : format == Format::Bf16 ? torch::kBFloat16 : torch::kHalf;
  return {job.shape, torch::dtype(dtype).device(device)};
}

template <class RunBlock>
torch::Tensor compute_loss(Gpt& model, const gpt::Batch& batch, const RunBlock& run_block) {
  const auto to_tensor = [&](const std::vector<gpt::Token>& tokens) {
    const torch::Tensor flat = torch::tensor(std::vector<std::int64_t>(tokens.begin(), tokens.end()));
    return flat.view({-1, static_cast<std::int64_t>(batch.length)}).to(model.token_embedding.device());
  };
  return model.compute_loss(to_tensor(batch.inputs), to_tensor(batch.targets), run_block);
}

/// On a GPU, libtorch's allocations and the optimizer's own `optimizer_bytes`; on the CPU, the whole process.
std::size_t get_peak_bytes(torch::Device device, std::size_t optimizer_bytes) {
  if (device.is_cuda())
    return optimizer_bytes +
           static_cast<std::size_t>(at::accelerator::getDeviceStats(device.index()).allocated_bytes[0].peak);
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<std::size_t>(usage.ru_maxrss) * 1024;
}

/// `run_step(step)` returns the mean loss over the ranks.
template <class RunStep>
void run_steps(const Job& job, torch::Device device, int rank, int ranks, std::size_t optimizer_bytes,
               const RunStep& run_step) {
  const int warm_up_steps = job.steps / 4;
  auto start = std::chrono::steady_clock::now();
  for (int step = 1; step <= job.steps; ++step) {
    const double loss = run_step(step);
    if (rank == 0) std::printf("step %d  loss %.6f\n", step, loss);
    if (step == warm_up_steps) start = std::chrono::steady_clock::now();
  }
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  const double tokens = 1.0 * (job.steps - warm_up_steps) * job.batch * job.shape.context * ranks;
  if (rank == 0) {
    std::printf("%.0f tokens/s  peak memory %.0f MiB\n", tokens / elapsed.count(),
                launcher::mebibytes(get_peak_bytes(device, optimizer_bytes)));
  }
}

template <class Comm>
void train(const Job& job, const gpt::Corpus& corpus, torch::Device device, Comm& comm) {
  // Any stream will do, as the optimizer follows the current one.
  c10::OptionalStreamGuard stream;
  if (device.is_cuda()) stream.reset_stream(c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device));

  Gpt model = make_model(job, device);
  const Strategy strategy = job.flags.strategy();
  TorchOptions options{.stage = strategy.stage,
                       .offload = strategy.offload,
                       .rule = strategy.rule,
                       .options = {.groups = {{.lr = job.lr, .weight_decay = kWeightDecay}},
                                   .max_gradient_norm = kMaxGradientNorm,
                                   .offload = {.directory = job.flags.offload_directory}},
                       .compact = strategy.formats.splits_masters};
  for (const Layer& block : model.blocks) options.blocks.push_back(block.ptr());
  TorchOptimizer optimizer(model, comm, options);

  if (comm.rank() == 0) std::printf("%zu parameters\n", optimizer.core().model().total_elements());
  run_steps(job, device, comm.rank(), comm.size(), optimizer.core().memory_plan().device(), [&](int step) {
    const torch::Tensor loss =
        compute_loss(model, corpus.batch(static_cast<std::size_t>(job.batch), {step, 0, comm.rank()}),
                     [&](Layer& block, const torch::Tensor& x) { return optimizer.run(block, x); });
    optimizer.backward(loss, {.last = true});
    optimizer.step();
    return launcher::ranks_of(comm).mean(loss.item<double>());
  });
}

/// One process takes the batches of all ranks in turn. It keeps no fp32 masters.
void train_baseline(const Job& job, const gpt::Corpus& corpus, torch::Device device) {
  if (job.flags.rule != "adam" || (job.flags.precision != "fp32" && job.flags.precision != "bf16"))
    throw std::runtime_error("--baseline needs --rule adam, and --precision fp32 or bf16");
  Gpt model = make_model(job, device);
  torch::optim::AdamW optimizer(model.parameters(), torch::optim::AdamWOptions(job.lr).weight_decay(kWeightDecay));
  run_steps(job, device, 0, job.flags.ranks, 0, [&](int step) {
    std::vector<torch::Tensor> losses;
    for (int rank = 0; rank < job.flags.ranks; ++rank) {
      losses.push_back(compute_loss(model, corpus.batch(static_cast<std::size_t>(job.batch), {step, 0, rank}),
                                    [](Layer& block, const torch::Tensor& x) { return block(x); }));
      (losses.back() / job.flags.ranks).backward();
    }
    torch::nn::utils::clip_grad_norm_(model.parameters(), kMaxGradientNorm);
    optimizer.step();
    optimizer.zero_grad();
    return torch::stack(losses).mean().item<double>();
  });
}

void run(const Job& job) {
  if (job.shape.width % job.shape.heads != 0) throw std::runtime_error("--width must be a multiple of --heads");
  if (job.shape.vocabulary < 256) throw std::runtime_error("--vocabulary must be at least 256, as tokens are bytes");
  const gpt::Corpus corpus(job.data, static_cast<std::size_t>(job.shape.context));
  const torch::Device first_device(job.uses_cuda ? "cuda:0" : "cpu");
  if (job.is_baseline) return train_baseline(job, corpus, first_device);
  if (!job.uses_cuda)
    return launcher::start_ranks(job.flags, [&](auto& comm) { train(job, corpus, first_device, comm); });
#ifdef WITH_CUDA
  if (job.flags.transport == "threads")
    return run_ranks<CudaDevice>(job.flags.ranks, [&](auto& comm) { train(job, corpus, first_device, comm); });
  launcher::start_ranks(job.flags, [&](auto& bootstrap) {
    const int index = bootstrap.rank() % CudaDevice::count();
    NcclCommunicator comm(nccl_seat(bootstrap), {.device = {.index = index}});
    train(job, corpus, {torch::kCUDA, static_cast<c10::DeviceIndex>(index)}, comm);
  });
#else
  throw std::runtime_error("--cuda needs a build with nvcc, NCCL and a libtorch that has CUDA");
#endif
}

}  // namespace

int main(int argc, char** argv) {
  return launcher::report_errors([&] {
    Job job;
    launcher::parse_flags(
        argc, argv, "Trains a libtorch GPT on the bytes of a text.", job.flags,
        {{"--data", &job.data, "The text"},
         {"--steps", &job.steps, "Steps to train for"},
         {"--batch", &job.batch, "Sequences in one rank's batch"},
         {"--lr", &job.lr, "The learning rate"},
         {"--vocabulary", &job.shape.vocabulary, "Rows of the token embedding"},
         {"--context", &job.shape.context, "Tokens in a sequence"},
         {"--width", &job.shape.width, "Of the residual stream"},
         {"--layers", &job.shape.layers, "Transformer blocks"},
         {"--heads", &job.shape.heads, "Attention heads"},
         {"--cuda", &job.uses_cuda, "Threads share one GPU; MPI processes use NCCL and need one each"},
         {"--baseline", &job.is_baseline, "Use torch::optim::AdamW and clip_grad_norm_"}});
    run(job);
  });
}

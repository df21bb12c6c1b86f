// The cycle through the libtorch adapter. As for the peers, autograd hands over a fresh copy of each gradient.
#include <torch/csrc/autograd/custom_function.h>

#include <shardopt/adapters/torch.hpp>

#include "cycle.hpp"
#include "launcher.hpp"

namespace {

using namespace shardopt;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct HandOver : torch::autograd::Function<HandOver> {
  static torch::Tensor forward(AutogradContext* context, const torch::Tensor& x, at::TensorList /*weights*/,
                               const variable_list* gradients) {
    context->saved_data["gradients"] = *gradients;
    return x.clone();
  }

  static variable_list backward(AutogradContext* context, const variable_list& outputs) {
    variable_list inputs{outputs[0]};
    for (const torch::Tensor& gradient : context->saved_data["gradients"].toTensorVector())
      inputs.push_back(gradient.clone());
    inputs.emplace_back();
    return inputs;
  }
};

struct Layer : torch::nn::Module {
  variable_list weights, gradients;

  torch::Tensor forward(const torch::Tensor& x) { return HandOver::apply(x, at::TensorList(weights), &gradients); }
};

void measure(const bench::CycleJob& job, const Model& model, auto& comm) {
  const Strategy strategy = job.flags.strategy();
  const auto type =
      std::array{torch::kFloat, torch::kBFloat16, torch::kHalf}[static_cast<std::size_t>(strategy.formats.weight)];
  torch::nn::Module net;
  std::vector<std::shared_ptr<Layer>> layers;
  while (layers.size() < model.unit_count())
    layers.push_back(net.register_module(std::to_string(layers.size()), std::make_shared<Layer>()));
  for (const TensorSpec& spec : model.tensors()) {
    const std::vector<std::int64_t> shape(spec.shape.begin(), spec.shape.end());
    Layer& layer = *layers[spec.unit];
    layer.weights.push_back(layer.register_parameter(spec.name, torch::randn(shape, type) * 0.02));
    layer.gradients.push_back(torch::randn(shape, type) * 1e-3);
  }

  TorchOptions options{.stage = strategy.stage,
                       .offload = strategy.offload,
                       .rule = strategy.rule,
                       .options = {.groups = {{.lr = bench::kLearningRate, .weight_decay = bench::kWeightDecay}},
                                   .max_gradient_norm = bench::kMaxNorm},
                       .blocks = {layers.begin(), layers.end()},
                       .compact = strategy.formats.splits_masters};
  std::optional<TorchOptimizer> optimizer;
  const double construct_milliseconds = bench::milliseconds_of([&] { optimizer.emplace(net, comm, options); });
  const launcher::Ranks ranks = launcher::ranks_of(comm);
  const auto run_passes = [&](bool is_last) {
    torch::Tensor x = torch::ones({1}, torch::dtype(type).requires_grad(true));
    for (const std::shared_ptr<Layer>& layer : layers) x = optimizer->run(layer, x);
    optimizer->backward(x.sum(), {.last = is_last});
  };
  bench::Cycle{.rank = ranks.rank,
               .ranks = ranks.size,
               .barrier = [&] { ranks.barrier(); },
               .run_passes = run_passes,
               .step = [&] { return optimizer->step().applied(); },
               .plan_bytes = optimizer->core().memory_plan().total(),
               .construct_milliseconds = construct_milliseconds}
      .time(job);
}

}  // namespace

int main(int argc, char** argv) {
  return launcher::report_errors([&] {
    bench::CycleJob job;
    job.parse(argc, argv);
    const Model model = cli::make_model(job.model);
    at::set_num_threads(shardopt::detail::fair_thread_count(job.flags.ranks));
    launcher::start_ranks(job.flags, [&](auto& comm) { measure(job, model, comm); });
  });
}

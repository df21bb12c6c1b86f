#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <torch/torch.h>
#undef CHECK  // c10's
#undef CHECK_EQ
#undef CHECK_NE
#undef CHECK_LE
#undef CHECK_LT
#undef CHECK_GE
#undef CHECK_GT
#include <doctest/doctest.h>

#include <shardopt/adapters/torch.hpp>
#include <shardopt/checkpoint.hpp>

#include "support/temporary_folder.hpp"

using namespace shardopt;
namespace nn = torch::nn;

namespace {

struct BlockImpl : nn::Module {
  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({24})));
  nn::Linear up = register_module("up", nn::Linear(24, 53));
  nn::Linear down = register_module("down", nn::Linear(53, 24));
  nn::Linear unused = register_module("unused", nn::Linear(3, 3));

  std::tuple<torch::Tensor, torch::Tensor> forward(const torch::Tensor& x) {
    const torch::Tensor hidden = torch::gelu(up(norm(x)));
    return {x + down(hidden), hidden.square().mean()};
  }
};
TORCH_MODULE(Block);

/// With a tied head, unused and frozen parameters, and a block that runs twice.
struct Net : nn::Module {
  nn::Embedding embedding = register_module("embedding", nn::Embedding(31, 24));
  std::vector<Block> blocks{register_module("first", Block()), register_module("second", Block()),
                            register_module("third", Block())};
  torch::Tensor head = register_parameter("head", embedding->weight);
  torch::Tensor sometimes = register_parameter("sometimes", torch::ones({24}));
  TorchOptimizer* optimizer = nullptr;

  Net() {
    const torch::NoGradGuard no_gradients;
    for (double phase = 0; torch::Tensor & parameter : parameters()) {
      parameter.copy_(torch::sin(torch::arange(parameter.numel()) * 1.7 + ++phase).view_as(parameter) * 0.3);
    }
    blocks[1]->up->bias.set_requires_grad(false);
  }

  torch::Tensor loss(int step, int rank) {
    const torch::Tensor tokens = (torch::arange(12) * (step + 2) + 5 * rank) % 31;
    torch::Tensor x = embedding(tokens), penalty = torch::zeros({});
    for (const std::size_t index : {0U, 1U, 2U, 1U}) {
      const auto [next, size] = optimizer != nullptr ? optimizer->run(blocks[index], x) : blocks[index](x);
      x = next;
      penalty = penalty + size;
    }
    if (step % 2 == 0 && rank == 0) x = x * sometimes;
    return torch::cross_entropy_loss(torch::linear(x, head).to(torch::kFloat), (tokens + 1) % 31) + 0.1 * penalty;
  }

  [[nodiscard]] std::vector<std::shared_ptr<nn::Module>> block_pointers() const {
    return {blocks[0].ptr(), blocks[1].ptr(), blocks[2].ptr()};
  }
};

constexpr int kRanks = 3, kSteps = 6, kMicroBatches = 2;

std::vector<double> train_with_torch(Net& net) {
  std::vector<torch::Tensor> parameters;
  for (const auto& item : net.named_parameters()) {
    if (item.key() != "head") parameters.push_back(item.value());
  }
  torch::optim::AdamW optimizer(parameters, torch::optim::AdamWOptions(0.01).weight_decay(0.1).eps(1e-4));
  std::vector<double> norms;
  for (int step = 0; step < kSteps; ++step) {
    optimizer.zero_grad();
    for (int share = 0; share < kRanks * kMicroBatches; ++share)
      (net.loss(step, share) / (kRanks * kMicroBatches)).backward();
    norms.push_back(nn::utils::clip_grad_norm_(parameters, 0.5));
    optimizer.step();
  }
  return norms;
}

template <class Comm>
std::vector<double> train_with_shardopt(Net& net, Comm& comm, Stage stage) {
  const AnyOptions options{.groups = {{.lr = 0.01, .eps = 1e-4, .weight_decay = 0.1}},
                           .max_gradient_norm = 0.5,
                           .loss_scaling = {.initial = 256},
                           .bucket_elements = 1024};
  TorchOptimizer optimizer(net, comm,
                           {.stage = stage,
                            .options = options,
                            .blocks = stage == Stage::Three ? net.block_pointers() : decltype(net.block_pointers()){}});
  net.optimizer = &optimizer;
  std::vector<double> norms;
  for (int step = 0; step < kSteps; ++step) {
    for (int micro = 0; micro < kMicroBatches; ++micro)
      optimizer.backward(net.loss(step, comm.rank() + micro * kRanks));
    norms.push_back(optimizer.step().gradient_norm());
    const torch::NoGradGuard no_gradients;
    CHECK(std::isfinite(net.loss(0, 0).item<float>()));
  }
  CHECK((net.blocks[0]->up->weight.storage().nbytes() == 0) == (stage == Stage::Three));
  CHECK(!net.head.grad().defined());
  if (stage == Stage::Three) optimizer.restore();
  net.optimizer = nullptr;
  return norms;
}

}  // namespace

TEST_CASE("every stage matches torch::optim::AdamW with clipping") {
  Net reference;
  const std::vector<double> expected = train_with_torch(reference);
  CHECK(expected[0] > 0.5);
  for (const Stage stage : {Stage::One, Stage::Two, Stage::Three}) {
    run_ranks(kRanks, [&](auto& comm) {
      Net net;
      const std::vector<double> norms = train_with_shardopt(net, comm, stage);
      for (std::size_t step = 0; step < norms.size(); ++step)
        CHECK(norms[step] == doctest::Approx(expected[step]).epsilon(1e-5));
      for (const auto& item : reference.named_parameters())
        CHECK_MESSAGE(torch::allclose(net.named_parameters()[item.key()], item.value(), 1e-5, 2e-6), item.key());
    });
  }
}

TEST_CASE("a 16-bit module follows the fp32 one, with the same bits at every stage") {
  Net reference;
  const std::vector<double> expected = train_with_torch(reference);
  for (const torch::Dtype dtype : {torch::kBFloat16, torch::kHalf}) {
    run_ranks(kRanks, [&](auto& comm) {
      Net two, three;
      two.to(dtype);
      three.to(dtype);
      const std::vector<double> norms = train_with_shardopt(two, comm, Stage::Two);
      CHECK(norms == train_with_shardopt(three, comm, Stage::Three));
      CHECK(norms.back() == doctest::Approx(expected.back()).epsilon(0.05));
    });
  }
}

TEST_CASE("a compact optimizer trains a bf16 module, and refuses any other") {
  run_ranks(2, [&](auto& comm) {
    Net net;
    CHECK_THROWS_WITH(TorchOptimizer(net, comm, {.compact = true}), doctest::Contains("needs a module in bf16"));
    net.to(torch::kBFloat16);
    TorchOptimizer optimizer(net, comm, {.options = {.groups = {{.lr = 0.01}}}, .compact = true});
    CHECK(optimizer.core().memory_plan().moments == optimizer.core().memory_plan().gradient_shard);
    const auto before = net.loss(0, 0).item<float>();
    for (int step = 0; step < kSteps; ++step) {
      optimizer.backward(net.loss(0, 0));
      optimizer.step();
    }
    CHECK(net.loss(0, 0).item<float>() < 0.8 * before);
  });
}

TEST_CASE("a parameter on another device than the communicator's is named") {
  run_ranks(1, [&](auto& comm) {
    nn::Module module;
    module.register_parameter("first", torch::ones({4}));
    module.register_parameter("second", torch::ones({4}, torch::kMeta));
    CHECK_THROWS_WITH(TorchOptimizer(module, Topology(comm)),
                      doctest::Contains(R"(parameter "second" is on meta, but the communicator is on cpu)"));
  });
}

namespace {

struct ScaleImpl : nn::Module {
  torch::Tensor weight = register_parameter("weight", torch::ones({256}));
  [[nodiscard]] torch::Tensor forward(const torch::Tensor& x) const { return x + weight; }
};
TORCH_MODULE(Scale);

/// Every weight starts at 1, and each use gives it the gradient 1.
struct SmallNet : nn::Module {
  torch::Tensor outer = register_parameter("outer", torch::ones({256}));
  Scale block = register_module("block", Scale());

  [[nodiscard]] TorchOptions make_options(Stage stage) const {
    return {.stage = stage, .rule = RuleKind::Sgd, .options = {.groups = {{.lr = 0.25}}}, .blocks = {block.ptr()}};
  }
  void run_step(TorchOptimizer& optimizer) {
    optimizer.backward(optimizer.run(block, outer).sum());
    optimizer.step();
  }
};

/// Runs the block without a graph, and again in its backward pass.
struct Recompute : torch::autograd::Function<Recompute> {
  static inline thread_local std::function<torch::Tensor(const torch::Tensor&)> run_block;

  static torch::Tensor forward(torch::autograd::AutogradContext* context, const torch::Tensor& x) {
    context->save_for_backward({x});
    return run_block(x);
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const torch::AutoGradMode with_graph(true);
    const torch::Tensor x = context->get_saved_variables()[0].detach().requires_grad_();
    run_block(x).backward(gradients[0]);
    return {x.grad()};
  }
};

bool has_value(const torch::Tensor& tensor, float value) {
  return tensor.numel() > 0 && tensor.eq(value).all().item<bool>();
}

template <class Body>
void run_at_every_stage(const Body& body) {
  for (const Stage stage : {Stage::One, Stage::Two, Stage::Three}) {
    CAPTURE(stage);
    run_ranks(2, [&](auto& comm) {
      SmallNet net;
      body(net, comm, stage);
    });
  }
}

}  // namespace

TEST_CASE("every rank starts from rank 0's weights") {
  run_at_every_stage([](SmallNet& net, auto& comm, Stage stage) {
    for (const torch::Tensor& parameter : net.parameters()) parameter.detach().fill_(comm.rank() == 0 ? 3 : 1);
    TorchOptimizer optimizer(net, comm, net.make_options(stage));
    net.run_step(optimizer);
    optimizer.restore();
    CHECK((has_value(net.outer, 2.75) && has_value(net.block->weight, 2.75)));
  });
}

TEST_CASE("unfreezing a parameter is an error that names it") {
  run_at_every_stage([](SmallNet& net, auto& comm, Stage stage) {
    net.outer.set_requires_grad(false);
    TorchOptimizer optimizer(net, comm, net.make_options(stage));
    net.outer.set_requires_grad(true);
    CHECK_THROWS_WITH(net.run_step(optimizer), doctest::Contains(R"(parameter "outer" requires a gradient)"));
  });
}

TEST_CASE("an in-place edit in bf16 reaches the masters, and the other elements keep their precision") {
  run_at_every_stage([](SmallNet& net, auto& comm, Stage stage) {
    net.to(torch::kBFloat16);
    TorchOptimizer optimizer(net, comm, net.make_options(stage));
    optimizer.core().write("outer", Field::Master, std::vector(256, 1.001F));
    net.outer.detach().narrow(0, 100, 100).fill_(3);
    net.run_step(optimizer);
    CHECK(has_value(net.outer.narrow(0, 100, 100), 2.75));
    CHECK(optimizer.core().read("outer", Field::Master)[0] == 1.001F - 0.25F);
  });
}

TEST_CASE("a save sees in-place edits since the last step, even after restore") {
  for (const auto dtype : {torch::kFloat, torch::kBFloat16}) {
    const testing::TemporaryFolder directory;
    run_at_every_stage([&](SmallNet& net, auto& comm, Stage stage) {
      net.to(dtype);
      TorchOptimizer optimizer(net, comm, net.make_options(stage));
      const auto check_edit_is_saved = [&](const std::string& name, float value) {
        net.named_parameters()[name].detach().fill_(value);
        load_checkpoint(optimizer.core(), save_checkpoint(optimizer.core(), directory.path()));
        CHECK(optimizer.core().read(name, Field::Master) == std::vector(256, value));
      };
      net.run_step(optimizer);
      check_edit_is_saved("outer", 3);
      optimizer.restore();
      check_edit_is_saved("block.weight", 5);
    });
  }
}

TEST_CASE("BatchNorm's statistics are saved, loaded and exported") {
  const testing::TemporaryFolder directory;
  run_ranks(2, [&](auto& comm) {
    nn::BatchNorm1d norm(1);
    TorchOptimizer optimizer(*norm, comm);
    for (int step = 0; step < 3; ++step) {
      optimizer.backward(norm(torch::tensor({{8.0F}, {12.0F}})).sum());
      optimizer.step();
    }
    save_checkpoint(optimizer.core(), directory.path());
  });
  consolidate(directory.path(), directory / "model", {.format = Format::Bf16});
  for (const bool is_exported : {false, true}) {
    run_ranks(3, [&](auto& comm) {
      nn::BatchNorm1d norm(1);
      TorchOptimizer optimizer(*norm, comm);
      is_exported ? load_pretrained(optimizer.core(), directory / "model")
                  : load_checkpoint(optimizer.core(), directory.path());
      CHECK(norm->running_mean.item<float>() == doctest::Approx(2.71));
      CHECK(norm->running_var.item<float>() == doctest::Approx(2.897));
      CHECK(norm->num_batches_tracked.item<std::int64_t>() == 3);
    });
  }
}

TEST_CASE("persistent buffers of any dtype and strides start from rank 0's values, and a load restores them") {
  const testing::TemporaryFolder directory;
  const auto make_buffers = [](int offset) {
    const torch::Tensor values = torch::arange(6) + offset;
    return std::map<std::string, torch::Tensor>{{"mask", values % 2 == 0},
                                                {"transposed", (values.to(torch::kDouble) / 3).view({2, 3}).t()},
                                                {"expanded", (values + (1LL << 60)).expand({4, 6})},
                                                {"half", values.to(torch::kHalf)},
                                                {"empty", torch::empty({0, 2})}};
  };
  const auto run_with_buffers = [&](int first_offset, const std::function<void(AnyOptimizer&)>& body) {
    run_ranks(2, [&](auto& comm) {
      SmallNet net;
      for (const auto& [name, buffer] : make_buffers(first_offset + comm.rank())) net.register_buffer(name, buffer);
      net.block->register_buffer("mask", net.named_buffers()["mask"]);
      const torch::Tensor cache = net.register_buffer("cache", torch::full({1 + comm.rank()}, comm.rank()));
      TorchOptimizer optimizer(net, comm,
                               {.is_persistent_buffer = [](const std::string& name) { return name != "cache"; }});
      body(optimizer.core());
      for (const auto& [name, expected] : make_buffers(0)) CHECK(net.named_buffers()[name].equal(expected));
      CHECK(has_value(cache, static_cast<float>(comm.rank())));
    });
  };
  run_with_buffers(0, [&](AnyOptimizer& optimizer) { save_checkpoint(optimizer, directory.path()); });
  run_with_buffers(7, [&](AnyOptimizer& optimizer) { load_checkpoint(optimizer, directory.path()); });
  run_ranks(1, [&](auto& comm) {
    SmallNet net;
    net.register_buffer("phases", torch::zeros({2}, torch::kComplexDouble));
    TorchOptimizer optimizer(net, comm);
    CHECK_THROWS_WITH(save_checkpoint(optimizer.core(), directory.path()), doctest::Contains("is_persistent_buffer"));
  });
}

TEST_CASE("saving a stage 3 module that was not restored is an error that names restore") {
  run_ranks(2, [](auto& comm) {
    const auto net = std::make_shared<SmallNet>();
    {
      TorchOptimizer optimizer(*net, comm, net->make_options(Stage::Three));
      net->run_step(optimizer);
    }
    std::ostringstream file;
    CHECK_THROWS_WITH(torch::save(net, file), doctest::Contains("call restore() first"));
    CHECK_THROWS_WITH(net->block->weight.sum(), doctest::Contains("call restore() first"));
    CHECK(has_value(net->outer, 0.75));
  });
}

TEST_CASE("a block that is recomputed twice trains once its contributions are declared") {
  for (const bool is_declared : {false, true}) {
    run_at_every_stage([&](SmallNet& net, auto& comm, Stage stage) {
      TorchOptions options = net.make_options(stage);
      if (is_declared) options.get_contributions = [](const std::string& name) { return name == "outer" ? 1U : 2U; };
      TorchOptimizer optimizer(net, comm, options);
      Recompute::run_block = [&](const torch::Tensor& x) { return optimizer.run(net.block, x); };
      const torch::Tensor loss = Recompute::apply(Recompute::apply(net.outer)).sum();
      if (!is_declared) {
        CHECK_THROWS_WITH(optimizer.backward(loss), doctest::Contains("as under recomputation"));
        return;
      }
      optimizer.backward(loss);
      optimizer.step();
      optimizer.restore();
      CHECK((has_value(net.block->weight, 0.5) && has_value(net.outer, 0.75)));
    });
  }
}

TEST_CASE("misuse is an error that gives the remedy") {
  run_ranks(1, [&](auto& comm) {
    Net net;
    CHECK_THROWS_WITH(TorchOptimizer(net, comm, {.stage = Stage::Three}),
                      doctest::Contains("needs TorchOptions::blocks"));
    torch::Tensor view;
    {
      TorchOptimizer optimizer(net, comm);
      view = net.head.detach()[1];
      CHECK_THROWS_WITH(net.loss(0, 0).backward(), doctest::Contains("call optimizer.backward(loss)"));
      net.sometimes.set_data(torch::ones({24}));
      CHECK_THROWS_WITH(optimizer.backward(net.loss(0, 0)), doctest::Contains("has been given other memory"));
    }
    CHECK((view.is_alias_of(net.head) && view.equal(Net().head[1])));
    net.loss(0, 0).backward();
    CHECK(net.head.grad().defined());
    {
      Net sharded;
      TorchOptimizer optimizer(sharded, comm, {.stage = Stage::Three, .blocks = sharded.block_pointers()});
      CHECK_THROWS(sharded.loss(0, 0));  // which does not go through `run`
    }
    net.blocks[0]->up->weight.set_data(net.blocks[1]->up->weight);
    CHECK_THROWS_WITH(TorchOptimizer(net, comm), doctest::Contains("share memory but are two tensors"));
  });
}

#pragma once

// GPT-2 in plain libtorch.

#include <string>
#include <vector>

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

struct GptShape {
  int vocabulary = 256, context = 64, width = 128, layers = 4, heads = 4;
};

/// Makes parameters where they will be trained, so that a large model never passes through host memory. With its own
/// generator, each rank gets the same values.
class ParameterFactory {
 public:
  explicit ParameterFactory(const torch::TensorOptions& options)
      : options_(options), generator_(at::globalContext().defaultGenerator(options.device()).clone()) {
    generator_.set_current_seed(1);
  }

  torch::Tensor make_normal(torch::IntArrayRef shape) {
    return torch::empty(shape, options_.dtype(torch::kFloat)).normal_(0, 0.02, generator_).to(options_);
  }
  [[nodiscard]] torch::Tensor make_constant(int size, float value) const {
    return torch::full({size}, value, options_);
  }

 private:
  torch::TensorOptions options_;
  at::Generator generator_;
};

struct LinearImpl : torch::nn::Module {
  torch::Tensor weight, bias;

  LinearImpl(ParameterFactory& factory, int inputs, int outputs)
      : weight(register_parameter("weight", factory.make_normal({outputs, inputs}))),
        bias(register_parameter("bias", factory.make_constant(outputs, 0))) {}
  torch::Tensor forward(const torch::Tensor& x) { return torch::linear(x, weight, bias); }
};
TORCH_MODULE(Linear);

struct NormImpl : torch::nn::Module {
  torch::Tensor weight, bias;

  NormImpl(ParameterFactory& factory, int width)
      : weight(register_parameter("weight", factory.make_constant(width, 1))),
        bias(register_parameter("bias", factory.make_constant(width, 0))) {}
  torch::Tensor forward(const torch::Tensor& x) { return torch::layer_norm(x, {x.size(-1)}, weight, bias); }
};
TORCH_MODULE(Norm);

struct LayerImpl : torch::nn::Module {
  int heads;
  Norm attention_norm;
  Linear qkv, projection;
  Norm mlp_norm;
  Linear up, down;

  LayerImpl(ParameterFactory& factory, const GptShape& shape)
      : heads(shape.heads),
        attention_norm(register_module("attention_norm", Norm(factory, shape.width))),
        qkv(register_module("qkv", Linear(factory, shape.width, 3 * shape.width))),
        projection(register_module("projection", Linear(factory, shape.width, shape.width))),
        mlp_norm(register_module("mlp_norm", Norm(factory, shape.width))),
        up(register_module("up", Linear(factory, shape.width, 4 * shape.width))),
        down(register_module("down", Linear(factory, 4 * shape.width, shape.width))) {}

  torch::Tensor forward(torch::Tensor x) {
    const auto parts = qkv(attention_norm(x)).unflatten(2, {3, heads, -1}).permute({2, 0, 3, 1, 4}).unbind();
    const auto attended = torch::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0, /*is_causal=*/true);
    x = x + projection(attended.transpose(1, 2).flatten(2));
    return x + down(torch::gelu(up(mlp_norm(x)), "tanh"));
  }
};
TORCH_MODULE(Layer);

struct Gpt : torch::nn::Module {
  torch::Tensor token_embedding, position_embedding;
  std::vector<Layer> blocks;
  Norm final_norm = nullptr;

  Gpt(const GptShape& shape, const torch::TensorOptions& options) {
    ParameterFactory factory(options);
    token_embedding = register_parameter("token_embedding", factory.make_normal({shape.vocabulary, shape.width}));
    position_embedding = register_parameter("position_embedding", factory.make_normal({shape.context, shape.width}));
    for (int layer = 0; layer < shape.layers; ++layer)
      blocks.emplace_back(register_module("block" + std::to_string(layer), Layer(factory, shape)));
    final_norm = register_module("final_norm", Norm(factory, shape.width));
  }

  /// `run_block(block, x)` calls a block, which lets stage 3 gather its weights first.
  template <class RunBlock>
  torch::Tensor compute_loss(const torch::Tensor& inputs, const torch::Tensor& targets, const RunBlock& run_block) {
    torch::Tensor x = torch::embedding(token_embedding, inputs) + position_embedding;
    for (Layer& block : blocks) x = run_block(block, x);
    const torch::Tensor logits = torch::linear(final_norm(x), token_embedding);
    return torch::cross_entropy_loss(logits.flatten(0, 1).to(torch::kFloat), targets.flatten());
  }
};

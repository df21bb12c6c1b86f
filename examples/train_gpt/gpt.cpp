#include "gpt.hpp"

#include <algorithm>
#include <random>

#include "operations.hpp"

namespace gpt {
namespace {

class TransformerBlock {
 public:
  TransformerBlock(shardopt::Model& model, shardopt::UnitId unit, const std::string& name, const Config& config)
      : norm1_(model, unit, name + ".ln_1", config),
        qkv_(model, unit, name + ".attn.c_attn", config.width, 3 * config.width),
        attention_(config),
        mix_(model, unit, name + ".attn.c_proj", config.width, config.width),
        norm2_(model, unit, name + ".ln_2", config),
        expand_(model, unit, name + ".mlp.c_fc", config.width, 4 * config.width),
        contract_(model, unit, name + ".mlp.c_proj", 4 * config.width, config.width) {}

  void forward(Matrix& x, Index length, WeightTable w) {
    x += mix_.forward(attention_.forward(qkv_.forward(norm1_.forward(x, w), w), length), w);
    x += contract_.forward(gelu_.forward(expand_.forward(norm2_.forward(x, w), w)), w);
  }

  void backward(Matrix& dx, WeightTable w, GradientTable g) {
    dx += norm2_.backward(expand_.backward(gelu_.backward(contract_.backward(dx, w, g)), w, g), w, g);
    dx += norm1_.backward(qkv_.backward(attention_.backward(mix_.backward(dx, w, g)), w, g), w, g);
  }

 private:
  LayerNorm norm1_;
  Linear qkv_;
  Attention attention_;
  Linear mix_;
  LayerNorm norm2_;
  Linear expand_;
  Gelu gelu_;
  Linear contract_;
};

std::vector<TransformerBlock> make_blocks(shardopt::Model& model, const Config& config) {
  std::vector<TransformerBlock> blocks;
  for (std::size_t block = 0; block < config.blocks; ++block) {
    blocks.emplace_back(model, block + 1, "h." + std::to_string(block), config);
  }
  return blocks;
}

}  // namespace

// The layers are the embedding, the blocks, the final norm and the head. All but a tied head have a unit of their own.
struct Gpt::Network {
  static constexpr const char* kHeadName = "lm_head.weight";

  explicit Network(const Config& config)
      : tokens(model, 0, "wte.weight", {config.vocabulary, config.width}),
        positions(model, 0, "wpe.weight", {config.context, config.width}),
        blocks(make_blocks(model, config)),
        final_norm(model, config.blocks + 1, "ln_f", config),
        head(config.is_head_tied ? tokens
                                 : Parameter(model, config.blocks + 2, kHeadName, {config.vocabulary, config.width})),
        layers(model.unit_count()) {
    for (std::size_t index = 0; index < model.tensors().size(); ++index) {
      const shardopt::UnitId unit = model.tensors()[index].unit;
      layers[unit].unit = unit;
      layers[unit].tensors.push_back({index});
    }
    if (config.is_head_tied)
      layers.push_back({.unit = 0, .tensors = {model.tie(kHeadName, tokens.id())}, .is_tied = true});
  }

  [[nodiscard]] Index length() const { return static_cast<Index>(batch.length); }
  [[nodiscard]] Index token_count() const { return static_cast<Index>(batch.inputs.size()); }
  [[nodiscard]] Index input(Index token) const { return batch.inputs[static_cast<std::size_t>(token)]; }
  [[nodiscard]] Index target(Index token) const { return batch.targets[static_cast<std::size_t>(token)]; }

  [[nodiscard]] Matrix by_token(const std::vector<float>& values) const {
    return Eigen::Map<const Matrix>(values.data(), token_count(), std::ssize(values) / token_count());
  }

  void embed(WeightTable weights) {
    x.resize(token_count(), tokens.in(weights).cols());
    for (Index token = 0; token < token_count(); ++token) {
      x.row(token) = tokens.in(weights).row(input(token)) + positions.in(weights).row(token % length());
    }
  }

  void embed_backward(GradientTable gradients) const {
    for (Index token = 0; token < token_count(); ++token) {
      tokens.gradient_in(gradients).row(input(token)) += dx.row(token);
      positions.gradient_in(gradients).row(token % length()) += dx.row(token);
    }
  }

  void predict(WeightTable weights) {
    probabilities.noalias() = x * head.in(weights).transpose();
    for (Index token = 0; token < token_count(); ++token) softmax(probabilities, token, probabilities.cols());
  }

  void predict_backward(WeightTable weights, GradientTable gradients) {
    head.gradient_in(gradients).noalias() += dx.transpose() * x;
    dx = dx * head.in(weights);
  }

  shardopt::Model model;
  Parameter tokens, positions;
  std::vector<TransformerBlock> blocks;
  LayerNorm final_norm;
  Parameter head;
  std::vector<Layer> layers;

  Batch batch;
  Matrix x, probabilities, dx;
};

Gpt::Gpt(const Config& config) : network_(std::make_unique<Network>(config)), seed_(config.seed) {}
Gpt::~Gpt() = default;

const shardopt::Model& Gpt::model() const { return network_->model; }
const std::vector<Layer>& Gpt::layers() const { return network_->layers; }

void Gpt::initial_values(shardopt::TensorId tensor, std::size_t first, std::span<float> values) const {
  const shardopt::TensorSpec& spec = model()[tensor];
  if (spec.shape.size() == 1) {
    std::fill(values.begin(), values.end(), spec.name.ends_with(".weight") ? 1.0F : 0.0F);
    return;
  }
  constexpr float kSpread = 0.12F;
  std::mt19937 random(static_cast<unsigned>(tensor.index + seed_ * model().tensors().size()));
  random.discard(first);
  for (float& value : values) value = kSpread * (static_cast<float>(random()) * 0x1p-31F - 1);
}

void Gpt::start(Batch batch) { network_->batch = std::move(batch); }

void Gpt::forward(std::size_t layer, WeightTable weights) {
  Network& net = *network_;
  if (layer == 0) {
    net.embed(weights);
  } else if (layer <= net.blocks.size()) {
    net.blocks[layer - 1].forward(net.x, net.length(), weights);
  } else if (layer == net.blocks.size() + 1) {
    net.x = net.final_norm.forward(net.x, weights);
  } else {
    net.predict(weights);
  }
}

double Gpt::loss() const {
  const Network& net = *network_;
  double sum = 0;
  for (Index token = 0; token < net.token_count(); ++token) {
    sum -= std::log(static_cast<double>(net.probabilities(token, net.target(token))));
  }
  return sum / static_cast<double>(net.token_count());
}

std::span<const float> Gpt::next_token_probabilities() const {
  return {network_->probabilities.bottomRows(1).data(), static_cast<std::size_t>(network_->probabilities.cols())};
}

void Gpt::seed_gradient(float loss_scale) {
  Network& net = *network_;
  net.dx = net.probabilities;
  for (Index token = 0; token < net.token_count(); ++token) net.dx(token, net.target(token)) -= 1;
  net.dx *= loss_scale / static_cast<float>(net.token_count());
}

void Gpt::backward(std::size_t layer, WeightTable weights, GradientTable gradients) {
  Network& net = *network_;
  if (layer == 0) {
    net.embed_backward(gradients);
  } else if (layer <= net.blocks.size()) {
    net.blocks[layer - 1].backward(net.dx, weights, gradients);
  } else if (layer == net.blocks.size() + 1) {
    net.dx = net.final_norm.backward(net.dx, weights, gradients);
  } else {
    net.predict_backward(weights, gradients);
  }
}

std::vector<float> Gpt::activations() const { return {network_->x.data(), network_->x.data() + network_->x.size()}; }
std::vector<float> Gpt::activation_gradients() const {
  return {network_->dx.data(), network_->dx.data() + network_->dx.size()};
}
void Gpt::set_activations(const std::vector<float>& values) { network_->x = network_->by_token(values); }
void Gpt::set_activation_gradients(const std::vector<float>& values) { network_->dx = network_->by_token(values); }

}  // namespace gpt

#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include <shardopt/partition/model.hpp>

#include "corpus.hpp"

namespace gpt {

struct Config {
  std::size_t context = 64;
  std::size_t width = 64;
  std::size_t heads = 4;
  std::size_t blocks = 6;
  std::size_t vocabulary = 256;
  unsigned seed = 0;  ///< of the initial values
  float layer_norm_epsilon = 1e-5F;
  bool is_head_tied = true;  ///< to the token embedding
};

enum Group : shardopt::GroupId { kDecayed, kUndecayed };

/// A step of the network, and the tensors that it reads. They all belong to one unit.
struct Layer {
  shardopt::UnitId unit = 0;
  std::vector<shardopt::TensorId> tensors{};
  bool is_tied = false;  ///< an earlier layer owns its tensors, and will add to their gradients
};

/// Where each tensor's values are, by TensorId::index. Only the current layer's entries are read.
using WeightTable = std::span<const float* const>;
using GradientTable = std::span<float* const>;

/// A GPT-2 that is run one layer at a time. It holds activations, and no weights.
class Gpt {
 public:
  explicit Gpt(const Config& config);
  ~Gpt();

  [[nodiscard]] const shardopt::Model& model() const;
  [[nodiscard]] const std::vector<Layer>& layers() const;

  /// Depends only on the tensor and the position, so any rank can fill any range.
  void initial_values(shardopt::TensorId tensor, std::size_t first, std::span<float> values) const;

  void start(Batch batch);
  void forward(std::size_t layer, WeightTable weights);
  /// After the last layer: the mean cross-entropy, and the distribution of the token after the batch's last.
  [[nodiscard]] double loss() const;
  [[nodiscard]] std::span<const float> next_token_probabilities() const;

  void seed_gradient(float loss_scale);
  /// Adds into `gradients`. Call it for each layer, from the last to the first.
  void backward(std::size_t layer, WeightTable weights, GradientTable gradients);

  // For the ends of a pipeline stage: what the last layer that ran has put out.
  [[nodiscard]] std::vector<float> activations() const;
  [[nodiscard]] std::vector<float> activation_gradients() const;
  void set_activations(const std::vector<float>& values);
  void set_activation_gradients(const std::vector<float>& values);

 private:
  struct Network;  // keeps Eigen out of this header
  std::unique_ptr<Network> network_;
  unsigned seed_;
};

}  // namespace gpt

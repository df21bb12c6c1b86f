#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include <shardopt/core/attributes.hpp>
#include <shardopt/kernels/lanes/lane.hpp>

namespace shardopt {

/// Stochastic gradient descent with momentum, as torch.optim.SGD has it.
struct Sgd {
  struct Group {
    double lr = 1e-3;
    double weight_decay = 0;  ///< is added to the gradient
    double momentum = 0;
    double dampening = 0;
    bool nesterov = false;
  };

  static constexpr std::string_view kName = "sgd";
  static constexpr std::size_t kMoments = 1;

  float l2, keep, take;
  float velocity_share, gradient_share, negative_lr;

  template <class Visitor>
  static void settings(Group& group, Visitor visit) {
    visit("lr", group.lr);
    visit("weight_decay", group.weight_decay);
    visit("momentum", group.momentum);
    visit("dampening", group.dampening, 0, 1);
    visit("nesterov", group.nesterov, 0, 2);
  }

  SHARDOPT_HOST_DEVICE static Sgd for_step(const Group& group, std::uint64_t step) {
    if (group.momentum == 0) {  // the velocity is kept for when momentum is on again
      return {.l2 = static_cast<float>(group.weight_decay),
              .keep = 1,
              .take = 0,
              .velocity_share = 0,
              .gradient_share = 1,
              .negative_lr = static_cast<float>(-group.lr)};
    }
    const bool starts_afresh = step == 1;
    return {.l2 = static_cast<float>(group.weight_decay),
            .keep = static_cast<float>(starts_afresh ? 0 : group.momentum),
            .take = static_cast<float>(starts_afresh ? 1 : 1 - group.dampening),
            .velocity_share = static_cast<float>(group.nesterov ? group.momentum : 1),
            .gradient_share = group.nesterov ? 1.0F : 0.0F,
            .negative_lr = static_cast<float>(-group.lr)};
  }

  template <kernels::Lane V>
  SHARDOPT_HOST_DEVICE SHARDOPT_INLINE void operator()(V& weight, V* moments, const V& gradient) const {
    V& velocity = moments[0];
    const V g = fma(V(l2), weight, gradient);
    velocity = flush_subnormal(fma(V(keep), velocity, V(take) * g));
    weight = fma(V(negative_lr), fma(V(velocity_share), velocity, V(gradient_share) * g), weight);
  }
};

}  // namespace shardopt

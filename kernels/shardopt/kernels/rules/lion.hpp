#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include <shardopt/core/attributes.hpp>
#include <shardopt/kernels/lanes/lane.hpp>

namespace shardopt {

/// Lion: every element moves by the learning rate, against the sign of a blend of its momentum and its gradient.
struct Lion {
  struct Group {
    double lr = 1e-4;
    double beta1 = 0.9;
    double beta2 = 0.99;
    double weight_decay = 0;  ///< shrinks the weight directly
  };

  static constexpr std::string_view kName = "lion";
  static constexpr std::size_t kMoments = 1;

  float beta1, one_minus_beta1;
  float beta2, one_minus_beta2;
  float shrink, negative_lr;

  template <class Visitor>
  static void settings(Group& group, Visitor visit) {
    visit("lr", group.lr);
    visit("beta1", group.beta1, 0, 1);
    visit("beta2", group.beta2, 0, 1);
    visit("weight_decay", group.weight_decay);
  }

  SHARDOPT_HOST_DEVICE static Lion for_step(const Group& group, std::uint64_t /*step*/) {
    return {.beta1 = static_cast<float>(group.beta1),
            .one_minus_beta1 = static_cast<float>(1 - group.beta1),
            .beta2 = static_cast<float>(group.beta2),
            .one_minus_beta2 = static_cast<float>(1 - group.beta2),
            .shrink = static_cast<float>(::fma(-group.lr, group.weight_decay, 1.0)),
            .negative_lr = static_cast<float>(-group.lr)};
  }

  template <kernels::Lane V>
  SHARDOPT_HOST_DEVICE SHARDOPT_INLINE void operator()(V& weight, V* moments, const V& gradient) const {
    V& mean = moments[0];
    weight = fma(V(negative_lr), sign(fma(V(beta1), mean, V(one_minus_beta1) * gradient)), V(shrink) * weight);
    mean = flush_subnormal(fma(V(beta2), mean, V(one_minus_beta2) * gradient));
  }
};

}  // namespace shardopt

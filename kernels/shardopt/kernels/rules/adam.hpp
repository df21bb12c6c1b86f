#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include <shardopt/core/attributes.hpp>
#include <shardopt/core/setting.hpp>
#include <shardopt/kernels/lanes/lane.hpp>

namespace shardopt {

enum class Decay : std::uint8_t {
  Decoupled,  ///< shrinks the weight directly, as torch.optim.AdamW does
  L2,         ///< is added to the gradient, as torch.optim.Adam does
};

/// Adam and AdamW.
struct Adam {
  struct Group {
    double lr = 1e-3;
    double beta1 = 0.9;
    double beta2 = 0.999;
    double eps = 1e-8;
    double weight_decay = 0;
    Decay decay = Decay::Decoupled;
  };

  static constexpr std::string_view kName = "adam";
  static constexpr std::size_t kMoments = 2;

  float l2, shrink;
  float beta1, one_minus_beta1;
  float beta2, one_minus_beta2;
  float inverse_root_correction2, eps;
  float negative_step_size;

  template <class Visitor>
  static void settings(Group& group, Visitor visit) {
    visit("lr", group.lr);
    visit("beta1", group.beta1, 0, 1);
    visit("beta2", group.beta2, 0, 1);
    visit("eps", group.eps, Setting::kPositive);
    visit("weight_decay", group.weight_decay);
    visit("decay", group.decay, 0, 2);
  }

  SHARDOPT_HOST_DEVICE static Adam for_step(const Group& group, std::uint64_t step) {
    const bool decoupled = group.decay == Decay::Decoupled;
    return {.l2 = static_cast<float>(decoupled ? 0 : group.weight_decay),
            .shrink = static_cast<float>(decoupled ? ::fma(-group.lr, group.weight_decay, 1.0) : 1),
            .beta1 = static_cast<float>(group.beta1),
            .one_minus_beta1 = static_cast<float>(1 - group.beta1),
            .beta2 = static_cast<float>(group.beta2),
            .one_minus_beta2 = static_cast<float>(1 - group.beta2),
            .inverse_root_correction2 = static_cast<float>(1 / ::sqrt(bias_correction(group.beta2, step))),
            .eps = static_cast<float>(group.eps),
            .negative_step_size = static_cast<float>(-group.lr / bias_correction(group.beta1, step))};
  }

  template <kernels::Lane V>
  SHARDOPT_HOST_DEVICE SHARDOPT_INLINE void operator()(V& weight, V* moments, const V& gradient) const {
    V& mean = moments[0];
    V& square = moments[1];
    const V g = fma(V(l2), weight, gradient);
    mean = flush_subnormal(fma(V(beta1), mean, V(one_minus_beta1) * g));
    square = flush_subnormal(fma(V(one_minus_beta2) * g, g, V(beta2) * square));
    const V denominator = fma(sqrt(square), V(inverse_root_correction2), V(eps));
    weight = fma(V(negative_step_size), mean / denominator, V(shrink) * weight);
  }

 private:
  // 1 - beta^step by repeated squaring, because pow differs between libraries. It works on the complements,
  // (1 - ab) = (1 - a) + (1 - b) - (1 - a)(1 - b), so nothing cancels and the only product is in an fma.
  SHARDOPT_HOST_DEVICE static double bias_correction(double beta, std::uint64_t step) {
    double result = 0;
    for (double power = 1 - beta; step != 0; step >>= 1) {
      if ((step & 1) != 0) result = ::fma(-result, power, result + power);
      power = ::fma(-power, power, power + power);
    }
    return result;
  }
};

}  // namespace shardopt

#pragma once

#include <shardopt/kernels/rules/rule.hpp>

/// RMSProp, as a rule of one's own. This is all that it takes to run on scalar code, AVX2, AVX-512 and CUDA.
struct RmsProp {
  struct Group {
    double lr = 1e-2, alpha = 0.99, eps = 1e-8;
  };
  static constexpr std::string_view kName = "rms_prop";
  static constexpr std::size_t kMoments = 1;

  float negative_lr, keep, take, eps;

  static void settings(Group& group, auto visit) {
    visit("lr", group.lr);
    visit("alpha", group.alpha, 0, 1);
    visit("eps", group.eps, shardopt::Setting::kPositive);
  }

  SHARDOPT_HOST_DEVICE static RmsProp for_step(const Group& group, std::uint64_t /*step*/) {
    return {static_cast<float>(-group.lr), static_cast<float>(group.alpha), static_cast<float>(1 - group.alpha),
            static_cast<float>(group.eps)};
  }

  template <shardopt::kernels::Lane V>
  SHARDOPT_HOST_DEVICE SHARDOPT_INLINE void operator()(V& weight, V* moments, const V& gradient) const {
    moments[0] = flush_subnormal(fma(V(take) * gradient, gradient, V(keep) * moments[0]));
    weight = fma(V(negative_lr), gradient / (sqrt(moments[0]) + V(eps)), weight);
  }
};

#pragma once

// The user's own code, which the examples in the docs call. The docs' blocks follow this, page after page.
#include <span>
#include <vector>

#include <shardopt/shardopt.hpp>

struct MicroBatch {
  bool is_last;
  int tokens;
};
extern std::vector<std::vector<MicroBatch>> batches;
extern std::vector<shardopt::UnitId> forward_order, backward_order;

void fill(shardopt::TensorId tensor, std::size_t first, std::span<float> values);
void forward(const MicroBatch& micro, const auto& weights);
void seed_loss_gradient(float scale);
void launch_loss_gradient(const float* scale, void* stream);
void backward(const auto& weights, const auto& gradients);
double learning_rate(std::uint64_t step);

int my_rank();
int my_size();
void my_send_and_receive(int peer, const std::byte* send, std::byte* receive, std::size_t bytes);
void my_abort(std::string_view reason);

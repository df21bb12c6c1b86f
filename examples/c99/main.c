/* Fits a linear model on three ranks, through the C interface, at stage 3. */
#include <stdint.h>
#include <stdio.h>

#include <shardopt/adapters/shardopt_c.h>

#define TRY(call)                               \
  do {                                          \
    const shardopt_status status_ = (call);     \
    if (status_ != SHARDOPT_OK) return status_; \
  } while (0)

enum { kInputs = 200, kBatch = 32, kSteps = 500 };

static void start_at_zero(void* context, size_t tensor, size_t first, float* values, size_t count) {
  (void)context, (void)tensor, (void)first;
  while (count > 0) values[--count] = 0;
}

/* Adds the gradient of the mean squared error, and returns that error. The true weights are i / 100. */
static float add_gradient(const float* weights, float* gradient, uint32_t* random) {
  float loss = 0;
  for (int example = 0; example < kBatch; ++example) {
    float input[kInputs], error = 0;
    for (int i = 0; i < kInputs; ++i) {
      *random = *random * 1664525U + 1013904223U;
      input[i] = (float)(*random >> 8) / (1 << 23) - 1;
      error += (weights[i] - (float)i / 100) * input[i];
    }
    for (int i = 0; i < kInputs; ++i) gradient[i] += 2 * error * input[i] / kBatch;
    loss += error * error / kBatch;
  }
  return loss;
}

static shardopt_status train(shardopt_optimizer* optimizer, int rank) {
  uint32_t random = (uint32_t)rank;
  TRY(shardopt_initialize(optimizer, start_at_zero, NULL, NULL));
  TRY(shardopt_set_group(optimizer, 0, "lr", 0.02));
  for (int step = 1; step <= kSteps; ++step) {
    const void* weights = NULL;
    void* gradient = NULL;
    shardopt_report report;
    TRY(shardopt_lease(optimizer, 0, NULL));
    TRY(shardopt_weights(optimizer, 0, &weights));
    TRY(shardopt_begin_backward(optimizer, 1, 1, NULL));
    TRY(shardopt_gradient(optimizer, 0, 1, &gradient));
    const float loss = add_gradient(weights, gradient, &random);
    TRY(shardopt_release(optimizer, 0));
    TRY(shardopt_finish(optimizer));
    TRY(shardopt_step(optimizer, NULL, NULL, &report));
    if (rank == 0 && step % 100 == 0)
      printf("step %d  gradient norm %.5f  loss %.6f\n", step, report.gradient_norm, loss);
  }
  return SHARDOPT_OK;
}

static shardopt_status run_rank(shardopt_comm* comm, void* model) {
  const shardopt_options options = {.stage = 3, .max_gradient_norm = 1};
  shardopt_optimizer* optimizer = NULL;
  TRY(shardopt_create(model, comm, &options, &optimizer));
  const shardopt_status status = train(optimizer, shardopt_comm_rank(comm));
  shardopt_destroy(optimizer);
  return status;
}

int main(void) {
  const size_t shape[] = {kInputs};
  const shardopt_tensor tensor = {.name = "weights", .axes = 1, .shape = shape};
  shardopt_model* model = NULL;
  const int failed = shardopt_model_create(&model) || shardopt_model_add(model, &tensor, NULL) ||
                     shardopt_run_ranks(3, NULL, run_rank, model);
  if (failed) fprintf(stderr, "error: %s\n", shardopt_last_error());
  shardopt_model_destroy(model);
  return failed;
}

/* shardopt for C99. Compile shardopt_c.cpp, which lies beside this file, as C++20; see docs/frameworks.md.
 *
 * Each call is the C++ call of the same name. None throws: each returns a status, and shardopt_last_error says more.
 * A `stream` is a cudaStream_t, or NULL on the host. */
#ifndef SHARDOPT_C_H
#define SHARDOPT_C_H

/* NOLINTBEGIN(modernize-*): this is C */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum shardopt_status {
  SHARDOPT_OK,
  SHARDOPT_CONFIG_ERROR,
  SHARDOPT_USAGE_ERROR,
  SHARDOPT_MEMORY_ERROR,
  SHARDOPT_STALLED,
  SHARDOPT_MISMATCH,
  SHARDOPT_COMMUNICATION_ERROR,
  SHARDOPT_IO_ERROR,
  SHARDOPT_DEVICE_ERROR,
  SHARDOPT_OTHER_ERROR
} shardopt_status;

/* The message of this thread's last failed call, valid until its next. */
const char* shardopt_last_error(void);

/* Models. Tensors are numbered from 0 in the order in which they were added. */

typedef struct shardopt_model shardopt_model;

typedef struct shardopt_tensor {
  const char* name;
  size_t axes;
  const size_t* shape;
  size_t unit;
  size_t group;
  int frozen;
  int keep_fp32;
  uint32_t contributions; /* 0 means 1 */
  int outside_norm;
} shardopt_tensor;

shardopt_status shardopt_model_create(shardopt_model** model);
void shardopt_model_destroy(shardopt_model* model);
shardopt_status shardopt_model_add(shardopt_model* model, const shardopt_tensor* tensor, size_t* id /* may be NULL */);
shardopt_status shardopt_model_tie(shardopt_model* model, const char* alias, size_t tensor);
shardopt_status shardopt_model_keep_resident(shardopt_model* model, size_t unit);

/* Communicators. */

typedef struct shardopt_comm shardopt_comm;

/* Where the device's memory comes from. `allocate` aligns to 64 bytes, and returns NULL if it cannot. Pass NULL for the
 * default. */
typedef struct shardopt_allocator {
  void* (*allocate)(void* context, size_t bytes);
  void (*deallocate)(void* context, void* memory, size_t bytes);
  void* context;
} shardopt_allocator;

/* Calls `body` on a thread for each rank. If one returns an error, the other ranks' calls fail, and so does this. */
shardopt_status shardopt_run_ranks(int ranks, const shardopt_allocator* allocator,
                                   shardopt_status (*body)(shardopt_comm* comm, void* context), void* context);
/* Takes the address of an MPI_Comm. It needs shardopt_c.cpp compiled with -DSHARDOPT_C_MPI. */
shardopt_status shardopt_comm_from_mpi(const void* mpi_comm, const shardopt_allocator* allocator, shardopt_comm** comm);
/* Borrows an ncclComm_t. It needs shardopt_c.cpp compiled with `nvcc -x cu -DSHARDOPT_C_NCCL`. */
shardopt_status shardopt_comm_from_nccl(void* nccl_comm, const shardopt_allocator* allocator, shardopt_comm** comm);
/* For those two, after their optimizers. */
void shardopt_comm_destroy(shardopt_comm* comm);
int shardopt_comm_rank(const shardopt_comm* comm);
int shardopt_comm_size(const shardopt_comm* comm);
shardopt_status shardopt_comm_abort(shardopt_comm* comm, const char* reason);

/* Optimizers. */

typedef struct shardopt_optimizer shardopt_optimizer;

/* Zero and NULL mean the default. */
typedef struct shardopt_options {
  int stage;             /* 2 */
  const char* precision; /* "fp32", "bf16", "fp16" or "bf16-compact" */
  const char* offload;   /* "none", "cpu" or "nvme" */
  const char* rule;      /* "adam", "sgd" or "lion" */
  size_t groups;         /* 1 */
  double max_gradient_norm;
  float initial_loss_scale;
  int once_per_step;
  size_t bucket_elements;
  const char* offload_directory;
  shardopt_comm* replicas;
  shardopt_comm* verdict;
  uint32_t rounding_seed;
  int overlap_steps; /* a step lets the next forward pass overlap its gathers; read weights only under a new lease */
} shardopt_options;

typedef struct shardopt_report {
  int applied;
  double gradient_norm;
  float loss_scale;
  uint64_t steps;
} shardopt_report;

typedef enum shardopt_field {
  SHARDOPT_MASTER,
  SHARDOPT_GRADIENT,
  SHARDOPT_FIRST_MOMENT,
  SHARDOPT_SECOND_MOMENT
} shardopt_field;

typedef void (*shardopt_fill)(void* context, size_t tensor, size_t first, float* values, size_t count);

typedef enum shardopt_distribution_kind {
  SHARDOPT_CONSTANT, /* the parameters are the value, and one that is ignored */
  SHARDOPT_NORMAL,   /* the mean and the standard deviation */
  SHARDOPT_UNIFORM   /* the lower and the upper bound */
} shardopt_distribution_kind;

typedef struct shardopt_distribution {
  shardopt_distribution_kind kind;
  double parameters[2];
} shardopt_distribution;

/* A tensor that is not trained, and whose memory is yours. */
typedef struct shardopt_model_buffer {
  const char* name;
  size_t axes;
  const size_t* shape;
  const char* dtype; /* as safetensors names it, such as "F32", "I64" or "BOOL" */
  void* data;
  /* NULL if `data` is host memory. Otherwise it copies between `data` and the host, and returns 0 once that is done. */
  int (*copy)(void* context, void* destination, const void* source, size_t bytes);
  void* context;
} shardopt_model_buffer;

shardopt_status shardopt_create(const shardopt_model* model, shardopt_comm* comm, const shardopt_options* options,
                                shardopt_optimizer** optimizer);
void shardopt_destroy(shardopt_optimizer* optimizer);
shardopt_status shardopt_initialize(shardopt_optimizer* optimizer, shardopt_fill fill, void* context, void* stream);
shardopt_status shardopt_initialize_from_rank_zero(shardopt_optimizer* optimizer, shardopt_fill fill, void* context,
                                                   void* stream);
/* `initialize` with `make_initializer`. There is one distribution for each tensor. */
shardopt_status shardopt_initialize_from_distributions(shardopt_optimizer* optimizer, uint64_t seed,
                                                       const shardopt_distribution* distributions, size_t count,
                                                       void* stream);
shardopt_status shardopt_set_model_buffers(shardopt_optimizer* optimizer, const shardopt_model_buffer* buffers,
                                           size_t count);
/* Changes one setting, such as "lr". */
shardopt_status shardopt_set_group(shardopt_optimizer* optimizer, size_t group, const char* setting, double value);

/* Leases nest, and `release` ends the unit's latest. One thread at a time makes these three calls. */
shardopt_status shardopt_lease(shardopt_optimizer* optimizer, size_t unit, void* stream);
shardopt_status shardopt_weights(shardopt_optimizer* optimizer, size_t tensor, const void** weights);
shardopt_status shardopt_release(shardopt_optimizer* optimizer, size_t unit);
shardopt_status shardopt_prefetch(shardopt_optimizer* optimizer, size_t unit);

shardopt_status shardopt_begin_backward(shardopt_optimizer* optimizer, double weight, int last, void* stream);
shardopt_status shardopt_loss_scale(shardopt_optimizer* optimizer, float* scale);
shardopt_status shardopt_loss_scale_on_device(shardopt_optimizer* optimizer, const float** scale);
/* Where to write a tensor's gradient. With `zeroed`, what has not been asked for in its unit is zeroed first. */
shardopt_status shardopt_gradient(shardopt_optimizer* optimizer, size_t tensor, int zeroed, void** gradient);
shardopt_status shardopt_push(shardopt_optimizer* optimizer, size_t tensor, const void* gradient, size_t count);
shardopt_status shardopt_done(shardopt_optimizer* optimizer, size_t unit);
shardopt_status shardopt_finish(shardopt_optimizer* optimizer);

/* A NULL `divisor` is the sum of the passes' weights. With a NULL `report`, the step does not wait for the device. */
shardopt_status shardopt_step(shardopt_optimizer* optimizer, const double* divisor, void* stream,
                              shardopt_report* report);
shardopt_status shardopt_gradient_norm(shardopt_optimizer* optimizer, const double* divisor, double* norm);
shardopt_status shardopt_discard_step(shardopt_optimizer* optimizer);

shardopt_status shardopt_read(shardopt_optimizer* optimizer, size_t tensor, shardopt_field field, size_t first,
                              float* values, size_t count);
shardopt_status shardopt_write(shardopt_optimizer* optimizer, size_t tensor, shardopt_field field, size_t first,
                               const float* values, size_t count, void* stream);

/* These need -DSHARDOPT_C_CHECKPOINTS. `metadata` is any UTF-8 text or NULL, and comes back as rank 0 saved it, valid
 * until the next load. A `keep_last` of 0 keeps all. */
shardopt_status shardopt_prepare_saving(shardopt_optimizer* optimizer, const char* run);
shardopt_status shardopt_save(shardopt_optimizer* optimizer, const char* run, const char* metadata, size_t keep_last);
shardopt_status shardopt_load(shardopt_optimizer* optimizer, const char* path, void* stream,
                              const char** metadata /* may be NULL */);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */
#endif

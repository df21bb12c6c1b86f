find_package(benchmark REQUIRED)

add_executable(shardopt_cycle cycle.cpp cycle_in_c.cpp)
set_target_properties(shardopt_cycle PROPERTIES UNITY_BUILD ON)
target_link_libraries(shardopt_cycle PRIVATE launcher model_shapes shardopt_c)

if(TARGET libtorch)
  add_executable(shardopt_cycle_in_torch EXCLUDE_FROM_ALL cycle_in_torch.cpp)
  target_link_libraries(shardopt_cycle_in_torch PRIVATE launcher model_shapes libtorch)
endif()

add_executable(shardopt_overlap overlap.cpp)
target_link_libraries(shardopt_overlap PRIVATE launcher model_shapes)

add_executable(shardopt_large_job large_job.cpp)
target_link_libraries(shardopt_large_job PRIVATE launcher model_shapes)

add_executable(shardopt_offload offload.cpp)
target_link_libraries(shardopt_offload PRIVATE launcher model_shapes)

add_executable(shardopt_checkpoint checkpoint.cpp)
target_link_libraries(shardopt_checkpoint PRIVATE launcher model_shapes)

add_executable(bench_kernels kernels.cpp)
target_link_libraries(bench_kernels PRIVATE shardopt::shardopt benchmark::benchmark)

add_executable(bench_collectives collectives.cpp)
target_link_libraries(bench_collectives PRIVATE launcher benchmark::benchmark)

if(TARGET cuda_kernels)
  add_executable(shardopt_gpu gpu/main.cpp)
  target_link_libraries(shardopt_gpu PRIVATE launcher model_shapes cuda_kernels)

  add_executable(shardopt_gpu_limits gpu/limits.cu)
  target_link_libraries(shardopt_gpu_limits PRIVATE launcher model_shapes cuda_kernels)

  add_executable(shardopt_gpu_sweep EXCLUDE_FROM_ALL gpu/sweep.cu)
  target_link_libraries(shardopt_gpu_sweep PRIVATE launcher model_shapes cuda_kernels)
endif()

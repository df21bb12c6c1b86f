# The same compiled tests are linked twice: with CUDA and NCCL, and with their double.
add_library(cuda_tests OBJECT cuda_rig.cpp device_test.cpp)
target_link_libraries(cuda_tests PUBLIC test_support nlohmann_json::nlohmann_json cuda_headers)
target_compile_definitions(cuda_tests PUBLIC SHARDOPT_COMPILED_KERNELS)

add_library(cuda_double STATIC double/cublas.cpp double/launch.cpp double/nccl.cpp double/runtime.cpp)
target_link_libraries(cuda_double PUBLIC test_support cuda_headers)
target_compile_definitions(cuda_double PUBLIC SHARDOPT_COMPILED_KERNELS)

add_executable(double_tests double/calls_test.cpp double/nccl_test.cpp)
target_link_libraries(double_tests PRIVATE cuda_tests optimizer_tests cuda_double test_main)
add_file_tests(double_tests cuda_double/ cuda/device double/calls double/nccl ${optimizer_files})
add_dependencies(threaded_tests double_tests)

add_library(gpu_main OBJECT gpu_test.cpp)
target_link_libraries(gpu_main PUBLIC test_support cuda_headers)
target_compile_definitions(gpu_main PUBLIC SHARDOPT_COMPILED_KERNELS)
compile_quickly(cuda_tests double_tests gpu_main)

if(SHARDOPT_EXAMPLES AND SHARDOPT_BENCHMARKS)
  add_executable(train_cuda_on_double double/train_cuda.cpp)
  add_executable(shardopt_gpu_on_double double/shardopt_gpu.cpp)
  target_link_libraries(train_cuda_on_double PRIVATE cuda_double launcher corpus ${CMAKE_DL_LIBS})
  target_link_libraries(shardopt_gpu_on_double PRIVATE cuda_double launcher model_shapes)
  compile_quickly(train_cuda_on_double shardopt_gpu_on_double)
  add_python_test(cuda_double/programs programs/test_programs.py OnCudaDouble ${programs})
endif()

if(NOT TARGET cuda_libraries)
  add_skipped_test(gpu "nvcc is not used, so no kernel was compiled")
  return()
endif()

add_executable(gpu_tests own_rule_kernels.cu)
target_link_libraries(gpu_tests PRIVATE gpu_main cuda_tests optimizer_tests cuda_kernels)
add_test(NAME gpu/all COMMAND gpu_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
set_tests_properties(gpu/all PROPERTIES SKIP_RETURN_CODE 77)

# One program of a .cu file, a plain .cpp file and one built with -mavx2.
add_library(run_avx2 OBJECT ../programs/small_run.cpp)
target_compile_options(run_avx2 PRIVATE -mavx2)
target_compile_definitions(run_avx2 PRIVATE ENTRY=run_avx2)
target_link_libraries(run_avx2 PUBLIC shardopt::shardopt)
add_executable(mixed_link_test mixed_link_test.cu)
set_target_properties(mixed_link_test PROPERTIES CUDA_ARCHITECTURES 80-real)
target_link_libraries(mixed_link_test PRIVATE run_avx2 run_plain cuda_libraries)
add_test(NAME cuda/mixed_link COMMAND mixed_link_test)

add_python_test(cuda/compiled cuda/test_compiled.py Compiled ${programs} NVCC=${CMAKE_CUDA_COMPILER}
                CUDA_FLAGS=-I${NCCL_INCLUDE_DIR})

# What `tools/run gpu` runs.
add_custom_target(gpu_programs)
foreach(program gpu_tests train_cuda train_torch shardopt_gpu shardopt_gpu_limits shardopt_gpu_sweep)
  if(TARGET ${program})
    add_dependencies(gpu_programs ${program})
  endif()
endforeach()

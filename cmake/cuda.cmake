# Defines cuda_headers and cuda_libraries if the toolkit and NCCL are found. nvcc is used only beside GCC; with another
# compiler the CUDA code is still built as plain C++, for the double in tests/cuda.

find_package(CUDAToolkit 12.5 QUIET)
if(CUDAToolkit_FOUND)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR})
endif()
set(nccl_version 0)
if(NCCL_INCLUDE_DIR)
  file(STRINGS ${NCCL_INCLUDE_DIR}/nccl.h nccl_version REGEX "^#define NCCL_VERSION_CODE ")
  string(REGEX MATCH "[0-9]+" nccl_version "${nccl_version}")
endif()
if(nccl_version LESS 22700 OR NOT NCCL_LIBRARY OR NOT TARGET CUDA::cublas)
  message(STATUS "CUDA 12.5, cuBLAS and NCCL 2.27 or later were not all found, so nothing is built for GPUs")
  return()
endif()

add_library(cuda_headers INTERFACE)
target_include_directories(cuda_headers SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
if(NOT DEFINED CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
enable_language(CUDA)
string(REPLACE "-O3" "-O2" CMAKE_CUDA_FLAGS_RELEASE "${CMAKE_CUDA_FLAGS_RELEASE}")

add_library(cuda_libraries INTERFACE)
target_link_libraries(cuda_libraries INTERFACE shardopt::shardopt cuda_headers ${NCCL_LIBRARY})
# C++20 by flag, because CMake knows it for nvcc only from 3.25.2 on.
set(cuda_flags -std=c++20 $<$<BOOL:${SHARDOPT_WARNINGS_AS_ERRORS}>:--Werror=all-warnings>)
target_compile_options(cuda_libraries INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")

# Most programs share one copy of the kernels. examples/train_cuda and the check of mixed links do not.
add_library(cuda_kernels STATIC ${PROJECT_SOURCE_DIR}/kernels/shardopt/kernels/cuda/compiled_kernels.cu)
target_compile_definitions(cuda_kernels INTERFACE SHARDOPT_COMPILED_KERNELS)
target_link_libraries(cuda_kernels PUBLIC cuda_libraries)

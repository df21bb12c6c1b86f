# How the project builds its own programs. None of this reaches users of shardopt::shardopt.

option(SHARDOPT_WARNINGS_AS_ERRORS "Fail on compiler warnings" OFF)
option(SHARDOPT_MPI "Use MPI if it is found" ON)
option(SHARDOPT_CUDA "Use the CUDA toolkit and NCCL if they are found" ON)
set(SHARDOPT_SANITIZE "" CACHE STRING "A value for -fsanitize=")
set(SHARDOPT_TORCH "" CACHE PATH "libtorch's folder")

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release)
endif()
# The examples and benchmarks run at the plain -O2 that users have.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

set(warnings -Wall -Wextra -Wpedantic -Wconversion -Wsign-conversion -Wshadow -Wold-style-cast)
if(SHARDOPT_WARNINGS_AS_ERRORS)
  list(APPEND warnings -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")

if(SHARDOPT_SANITIZE)
  add_compile_options(-fsanitize=${SHARDOPT_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${SHARDOPT_SANITIZE})
endif()

if(SHARDOPT_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI COMPONENTS CXX)
endif()

if(SHARDOPT_CUDA)
  include(${CMAKE_CURRENT_LIST_DIR}/cuda.cmake)
endif()

if(SHARDOPT_TORCH)
  add_library(libtorch INTERFACE)
  target_include_directories(libtorch SYSTEM INTERFACE ${SHARDOPT_TORCH}/include
                             ${SHARDOPT_TORCH}/include/torch/csrc/api/include)
  target_link_libraries(libtorch INTERFACE ${SHARDOPT_TORCH}/lib/libtorch_cpu.so ${SHARDOPT_TORCH}/lib/libc10.so)
  if(TARGET cuda_kernels AND EXISTS ${SHARDOPT_TORCH}/lib/libtorch_cuda.so)
    # Nothing calls this library, as it registers itself. A program shares libtorch's libstdc++, even if others do not.
    add_library(libtorch_cuda INTERFACE)
    target_compile_definitions(libtorch_cuda INTERFACE WITH_CUDA)
    target_link_libraries(libtorch_cuda INTERFACE libtorch cuda_kernels -l:libstdc++.so.6 -lgcc_s
                          -Wl,--push-state,--no-as-needed ${SHARDOPT_TORCH}/lib/libtorch_cuda.so -Wl,--pop-state)
  endif()
endif()

# Most programs share one copy of the engine. examples/minimal, the consumers and the checks of compiler flags do not.
add_library(engine STATIC ${PROJECT_SOURCE_DIR}/include/shardopt/engine/compiled_engine.cpp)
target_compile_definitions(engine INTERFACE SHARDOPT_COMPILED_ENGINE)
target_link_libraries(engine PUBLIC shardopt::shardopt)

cmake_minimum_required(VERSION 3.22)
project(shardopt VERSION 0.1.0 DESCRIPTION "ZeRO-style partitioned optimizers" LANGUAGES CXX)

include(GNUInstallDirs)
find_package(Threads REQUIRED)

add_library(shardopt INTERFACE)
add_library(shardopt::shardopt ALIAS shardopt)
target_include_directories(shardopt INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/kernels>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(shardopt INTERFACE cxx_std_20)
target_link_libraries(shardopt INTERFACE Threads::Threads)

option(SHARDOPT_INSTALL "Add install rules" ${PROJECT_IS_TOP_LEVEL})
option(SHARDOPT_TOOL "Build the shardopt tool" ${PROJECT_IS_TOP_LEVEL})
option(SHARDOPT_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(SHARDOPT_BENCHMARKS "Build the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(SHARDOPT_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})

if(SHARDOPT_INSTALL)
  include(cmake/install.cmake)
endif()

if(SHARDOPT_TOOL OR SHARDOPT_EXAMPLES OR SHARDOPT_BENCHMARKS OR SHARDOPT_TESTS)
  include(cmake/development.cmake)
endif()
if(SHARDOPT_TOOL OR SHARDOPT_BENCHMARKS)
  add_subdirectory(tools/cli)
endif()
if(SHARDOPT_EXAMPLES OR SHARDOPT_BENCHMARKS)
  add_subdirectory(examples/common)
endif()
if(SHARDOPT_EXAMPLES)
  add_subdirectory(examples)
endif()
if(SHARDOPT_BENCHMARKS)
  add_subdirectory(bench)
endif()
if(SHARDOPT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

find_package(Eigen3 3.4 REQUIRED NO_MODULE)
find_package(nlohmann_json 3 REQUIRED)

add_executable(minimal minimal/main.cpp)
target_link_libraries(minimal PRIVATE shardopt::shardopt)

add_library(gpt STATIC train_gpt/gpt.cpp)
target_include_directories(gpt PUBLIC train_gpt)
target_link_libraries(gpt PUBLIC engine corpus Eigen3::Eigen)

add_executable(train_gpt train_gpt/main.cpp)
target_link_libraries(train_gpt PRIVATE gpt launcher nlohmann_json::nlohmann_json)

add_executable(pipeline pipeline/main.cpp)
target_link_libraries(pipeline PRIVATE gpt launcher)

enable_language(C)
add_executable(train_c99 c99/main.c)
set_target_properties(train_c99 PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(train_c99 PRIVATE -Wall -Wextra -Wpedantic)
target_link_libraries(train_c99 PRIVATE shardopt_c)

if(TARGET cuda_libraries)
  add_executable(train_cuda train_cuda/main.cu)
  target_compile_options(train_cuda PRIVATE --extended-lambda)
  target_link_libraries(train_cuda PRIVATE launcher corpus cuda_libraries CUDA::cublas)
endif()

if(TARGET libtorch)
  add_executable(train_torch EXCLUDE_FROM_ALL train_torch/main.cpp)
  target_link_libraries(train_torch PRIVATE launcher corpus libtorch $<TARGET_NAME_IF_EXISTS:libtorch_cuda>)
endif()

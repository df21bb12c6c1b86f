find_package(CLI11 REQUIRED)
find_package(nlohmann_json 3 REQUIRED)

# The benchmarks use these too.
add_library(model_shapes STATIC models.cpp)
target_include_directories(model_shapes PUBLIC .)
target_link_libraries(model_shapes PUBLIC engine nlohmann_json::nlohmann_json)

add_executable(shardopt_tool checkpoints.cpp main.cpp plan.cpp)
set_target_properties(shardopt_tool PROPERTIES OUTPUT_NAME shardopt UNITY_BUILD ON)
target_compile_definitions(shardopt_tool PRIVATE SHARDOPT_VERSION="${PROJECT_VERSION}")
target_link_libraries(shardopt_tool PRIVATE model_shapes CLI11::CLI11)
if(SHARDOPT_INSTALL)
  install(TARGETS shardopt_tool)
endif()

# These are for `tools/run interop`, which brings PyTorch, DeepSpeed and transformers. So ctest leaves them out.
add_executable(next_step EXCLUDE_FROM_ALL next_step.cpp)
target_link_libraries(next_step PRIVATE engine nlohmann_json::nlohmann_json)
compile_quickly(next_step)

if(TARGET libtorch)
  add_executable(torch_test EXCLUDE_FROM_ALL torch_test.cpp)
  target_link_libraries(torch_test PRIVATE engine doctest::doctest libtorch nlohmann_json::nlohmann_json)
  target_include_directories(torch_test PRIVATE ..)
  compile_quickly(torch_test)
endif()

find_package(doctest 2.4.9 REQUIRED)
find_package(Eigen3 3.4 REQUIRED NO_MODULE)
find_package(nlohmann_json 3 REQUIRED)
find_package(Python3 REQUIRED COMPONENTS Interpreter)

# What cannot run here is reported as skipped, not left out.
function(add_skipped_test name reason)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "skipped: ${reason}")
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "skipped")
endfunction()

function(add_python_test name script class)
  add_test(NAME ${name} COMMAND Python3::Interpreter -B ${PROJECT_SOURCE_DIR}/tests/${script} ${class})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${ARGN}")
endfunction()

# Each file that uses the library parses it anew, so the tests are built as few large files, and at -O1. The rig on the
# host, the examples and the checks of compiler flags keep a release build's -O2.
function(compile_quickly)
  foreach(target IN LISTS ARGN)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
    target_compile_options(${target} PRIVATE $<$<AND:$<CONFIG:Release>,$<COMPILE_LANGUAGE:CXX>>:-O1>)
  endforeach()
endfunction()

add_library(test_main STATIC support/main.cpp)
target_compile_definitions(test_main PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
target_link_libraries(test_main PUBLIC doctest::doctest)

# One entry for each of a program's files.
set(nothing_ran "test cases: +0 ")
function(add_file_tests program prefix)
  foreach(file IN LISTS ARGN)
    add_test(NAME ${prefix}${file} COMMAND ${program} --source-file=*/${file}_test.cpp --test-suite-exclude=avx*
             WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    set_tests_properties(${prefix}${file} PROPERTIES LABELS unit FAIL_REGULAR_EXPRESSION ${nothing_ran})
  endforeach()
endfunction()

add_library(test_support STATIC support/rig.cpp support/scenario.cpp)
set_target_properties(test_support PROPERTIES UNITY_BUILD ON)
target_include_directories(test_support PUBLIC .)
target_compile_definitions(test_support PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
target_link_libraries(test_support PUBLIC engine doctest::doctest)

add_library(adversarial_rig OBJECT support/adversarial_device.cpp support/adversarial_rig.cpp)
target_link_libraries(adversarial_rig PUBLIC test_support)

# These run on the host, and on whichever device their program is linked with.
set(optimizer_files accumulation compact disagreement gradients initialization leases misuse offload pytorch random_models rules
                    shapes state topology verdict)
list(TRANSFORM optimizer_files PREPEND optimizer/)
list(APPEND optimizer_files checkpoint/resume)
list(TRANSFORM optimizer_files APPEND _test.cpp OUTPUT_VARIABLE sources)
add_library(optimizer_tests OBJECT ${sources})
target_link_libraries(optimizer_tests PUBLIC test_support nlohmann_json::nlohmann_json)

set(unit_files adapters/eigen checkpoint/buffers checkpoint/consolidate checkpoint/damage checkpoint/metadata
               checkpoint/pretrained checkpoint/save_failures checkpoint/striped_load
               comm/conformance device/devices kernels/formats kernels/grids kernels/loops
               optimizer/memory optimizer/streams optimizer/swap partition/layout)
list(TRANSFORM unit_files APPEND _test.cpp OUTPUT_VARIABLE sources)
add_executable(unit_tests ${sources} support/faulty_files.cpp)
target_link_libraries(unit_tests PRIVATE optimizer_tests adversarial_rig test_main Eigen3::Eigen)
string(COMPARE NOTEQUAL "${SHARDOPT_SANITIZE}" "" is_sanitized)
target_compile_definitions(unit_tests PRIVATE IS_SANITIZED=${is_sanitized})
target_link_options(unit_tests PRIVATE LINKER:--wrap=pread,--wrap=pwrite,--wrap=posix_fallocate
                    LINKER:--wrap=fsync,--wrap=rename,--wrap=unlink)
add_file_tests(unit_tests "" ${unit_files} ${optimizer_files})
add_custom_target(threaded_tests DEPENDS unit_tests)
compile_quickly(test_main adversarial_rig optimizer_tests unit_tests)
target_compile_options(optimizer_tests PRIVATE -O0)  # they leave the work to the rig and the engine
foreach(isa avx2 avx512)
  add_test(NAME kernels/${isa} COMMAND unit_tests --test-suite=${isa})
  set_tests_properties(kernels/${isa} PROPERTIES LABELS unit SKIP_REGULAR_EXPRESSION ${nothing_ran})
endforeach()

# With Clang it is always compiled, and under AddressSanitizer it also runs, briefly.
if(CMAKE_CXX_COMPILER_ID STREQUAL Clang AND NOT SHARDOPT_SANITIZE STREQUAL thread)
  add_executable(fuzz_checkpoint checkpoint/fuzz.cpp)
  target_include_directories(fuzz_checkpoint PRIVATE .)
  target_compile_options(fuzz_checkpoint PRIVATE -fsanitize=fuzzer)
  target_link_options(fuzz_checkpoint PRIVATE -fsanitize=fuzzer)
  target_link_libraries(fuzz_checkpoint PRIVATE shardopt::shardopt nlohmann_json::nlohmann_json)
  add_dependencies(threaded_tests fuzz_checkpoint)
  set(corpus ${CMAKE_CURRENT_BINARY_DIR}/corpus)
  file(MAKE_DIRECTORY ${corpus})
  add_test(NAME checkpoint/fuzz WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
           COMMAND fuzz_checkpoint -seed=1 -runs=3000 -artifact_prefix=${corpus}/ ${corpus} tests/fixtures/version-1
                   tests/fixtures/version-2)
  set_tests_properties(checkpoint/fuzz PROPERTIES LABELS unit)
endif()

add_executable(steady_state_test programs/steady_state_test.cpp)
target_link_libraries(steady_state_test PRIVATE engine test_main)
compile_quickly(steady_state_test)
add_test(NAME programs/steady_state COMMAND steady_state_test)

# Too long a loop for the sanitizers, or for -O1.
add_executable(every_float_test kernels/every_float_test.cpp)
target_link_libraries(every_float_test PRIVATE shardopt::shardopt test_main)
add_test(NAME kernels/every_float COMMAND every_float_test)

# `tools/run neon` compares its output with that of a build for Arm.
add_executable(print_digests EXCLUDE_FROM_ALL programs/print_digests.cpp)
target_link_libraries(print_digests PRIVATE engine)

# The linker keeps one copy of each inline function. Those built for this processor come first, so that they are the
# ones under test; the fast-math copies are kept apart in a shared library, as they need not give the same bits.
add_library(run_native OBJECT programs/small_run.cpp)
add_library(run_plain OBJECT programs/small_run.cpp)
add_library(run_fast_math SHARED programs/small_run.cpp)
target_compile_options(run_native PRIVATE -march=native -ffp-contract=fast)
target_compile_options(run_fast_math PRIVATE -ffast-math)
target_link_options(run_fast_math PRIVATE LINKER:-Bsymbolic)
foreach(entry run_native run_plain run_fast_math)
  target_compile_definitions(${entry} PRIVATE ENTRY=${entry})
  target_link_libraries(${entry} PUBLIC shardopt::shardopt)
endforeach()
set_target_properties(run_native run_fast_math PROPERTIES EXPORT_COMPILE_COMMANDS OFF)  # one lint is enough
add_executable(compiler_flags_test programs/compiler_flags_test.cpp)
target_link_libraries(compiler_flags_test PRIVATE run_native run_plain run_fast_math test_main)
add_test(NAME programs/compiler_flags COMMAND compiler_flags_test)

set(transports threads)
if(MPI_FOUND)
  set(transports threads,mpi)
  list(JOIN MPI_CXX_INCLUDE_DIRS " -isystem" mpi_flags)
  set(mpi_flags "-isystem${mpi_flags}")
  add_executable(mpi_test mpi/mpi_test.cpp)
  target_link_libraries(mpi_test PRIVATE adversarial_rig MPI::MPI_CXX)
  compile_quickly(mpi_test)
  set(mpirun ${MPIEXEC_EXECUTABLE} --oversubscribe --allow-run-as-root --bind-to none --mca pml ob1
      --mca oob_tcp_if_include lo)
  set(in_memory --mca btl self,vader --mca btl_vader_single_copy_mechanism none)
  set(over_tcp --mca btl self,tcp --mca btl_tcp_if_include lo)
  function(add_mpi_test name path ranks)
    add_test(NAME mpi/${name} COMMAND ${mpirun} ${${path}} -n ${ranks} $<TARGET_FILE:mpi_test> ${ARGN})
    set_tests_properties(mpi/${name} PROPERTIES FAIL_REGULAR_EXPRESSION ${nothing_ran})
  endfunction()
  foreach(ranks 2 3 5)
    add_mpi_test(${ranks}_ranks in_memory ${ranks} --test-suite-exclude=hybrid)
  endforeach()
  add_mpi_test(tcp_without_threads over_tcp 2 --plain-init --test-suite-exclude=hybrid)
  foreach(ranks 4 6)
    add_mpi_test(hybrid_${ranks}_ranks in_memory ${ranks} --test-suite=hybrid)
    add_mpi_test(hybrid_${ranks}_ranks_tcp over_tcp ${ranks} --test-suite=hybrid)
  endforeach()
else()
  add_skipped_test(mpi "MPI was not found")
endif()

set(programs PROGRAMS=${CMAKE_RUNTIME_OUTPUT_DIRECTORY} TRANSPORTS=${transports})
if(SHARDOPT_EXAMPLES)
  add_executable(gpt_test programs/gpt_test.cpp)
  target_link_libraries(gpt_test PRIVATE gpt test_main)
  add_test(NAME programs/gpt COMMAND gpt_test)
  add_executable(c_test adapters/c_test.cpp)
  target_include_directories(c_test PRIVATE .)
  target_link_libraries(c_test PRIVATE shardopt_c test_main)
  add_test(NAME adapters/c COMMAND c_test)
  add_python_test(programs/examples programs/test_programs.py Examples ${programs})
endif()
if(SHARDOPT_EXAMPLES AND SHARDOPT_TOOL)
  add_python_test(programs/tool programs/test_programs.py Tool ${programs})
endif()
if(SHARDOPT_BENCHMARKS)
  add_python_test(programs/benchmarks programs/test_programs.py Benchmarks ${programs})
endif()

if(TARGET cuda_headers)
  add_subdirectory(cuda)
  list(JOIN CUDAToolkit_INCLUDE_DIRS " -isystem" cuda_includes)
  set(cuda_includes "-isystem${cuda_includes} -isystem${NCCL_INCLUDE_DIR}")
else()
  add_skipped_test(gpu "the CUDA toolkit or NCCL was not found, so nothing was compiled")
endif()

add_subdirectory(interop)

set(compiler CXX=${CMAKE_CXX_COMPILER} "MPI_FLAGS=${mpi_flags}" "CUDA_FLAGS=${cuda_includes}"
             EIGEN_FLAGS=-isystem${EIGEN3_INCLUDE_DIR})
add_python_test(consumers/cmake consumers/test_consumers.py Consumers ${compiler})
add_python_test(consumers/compiler consumers/test_consumers.py Compiler ${compiler})

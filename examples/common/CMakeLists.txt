find_package(CLI11 REQUIRED)

add_library(launcher STATIC flags.cpp)
target_include_directories(launcher PUBLIC .)
target_link_libraries(launcher PUBLIC shardopt::shardopt PRIVATE CLI11::CLI11)
if(MPI_FOUND)
  target_sources(launcher PRIVATE mpi_job.cpp)
  target_compile_definitions(launcher PUBLIC LAUNCHER_HAS_MPI PRIVATE MPIRUN="${MPIEXEC_EXECUTABLE}")
  target_link_libraries(launcher PUBLIC MPI::MPI_CXX)
endif()

add_library(corpus STATIC corpus.cpp)
target_include_directories(corpus PUBLIC .)
target_compile_definitions(corpus PUBLIC DEFAULT_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data/opticks.txt")

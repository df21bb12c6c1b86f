#include "mpi_job.hpp"

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <system_error>

#include <unistd.h>

namespace launcher {
namespace {

bool is_under_mpirun() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has started
  return std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr || std::getenv("PMIX_RANK") != nullptr;
}

[[noreturn]] void restart_under_mpirun(int ranks, const std::vector<std::string>& arguments) {
  // Unbound, because Open MPI would tie each rank and all its threads to one core. Only shared memory and loopback
  // are used.
  std::vector<std::string> command{MPIRUN,
                                   "-n",
                                   std::to_string(ranks),
                                   "--oversubscribe",
                                   "--allow-run-as-root",
                                   "--bind-to",
                                   "none",
                                   "--mca",
                                   "pml",
                                   "ob1",
                                   "--mca",
                                   "btl",
                                   "self,vader",
                                   "--mca",
                                   "oob_tcp_if_include",
                                   "lo"};
  command.push_back(std::filesystem::read_symlink("/proc/self/exe"));
  command.insert(command.end(), arguments.begin(), arguments.end());
  std::vector<char*> argv(command.size() + 1);
  std::transform(command.begin(), command.end(), argv.begin(), [](std::string& word) { return word.data(); });
  std::fflush(nullptr);
  execv(argv[0], argv.data());
  throw std::system_error(errno, std::generic_category(), "cannot start " + command[0]);
}

}  // namespace

void run_mpi_ranks(int ranks, const std::vector<std::string>& arguments,
                   const std::function<void(shardopt::MpiCommunicator&)>& body) {
  if (!is_under_mpirun()) restart_under_mpirun(ranks, arguments);
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
  {
    shardopt::MpiCommunicator comm(MPI_COMM_WORLD);
    body(comm);
  }
  MPI_Finalize();
}

}  // namespace launcher

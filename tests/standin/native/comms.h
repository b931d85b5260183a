// What NCCL's calls need of a communicator's life.
#pragma once
#include "links.h"

namespace sim {

int refuse(int status, const std::string& why);
int check(const std::string& call, Comm* comm);
int check_ready(Comm* comm);

// Runs the job here, or for a non-blocking communicator on a thread, and returns IN_PROGRESS.
int run_job(Lock& lock, Comm* comm, std::function<int(Lock&)> job);

// NCCL goes back with cudaSetDevice, which gives a thread that had no context device 0's.
struct OnDevice {
  int home = current_device();
  explicit OnDevice(Comm* comm) { current_device() = comm->device; }
  ~OnDevice() { touch(current_device() = home); }
};

}  // namespace sim

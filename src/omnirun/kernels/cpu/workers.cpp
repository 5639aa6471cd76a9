// Starts a thread's OpenMP workers, each on a core of its own.
//
// An engine lets its workers go after each call. An idle system may put the next ones on their creator's core, where
// they would spin against each other for some ten milliseconds before it moved them.

#include <omp.h>
#include <sched.h>

#include <memory>

// Moves the calling thread to one of the cores that it may use, and leaves it free to move on.
static void move_to_core(int index) {
#if defined(__linux__)
  cpu_set_t allowed, one = {};
  if (sched_getaffinity(0, sizeof allowed, &allowed)) return;
  for (int core = 0; core < CPU_SETSIZE; core++)
    if (CPU_ISSET(core, &allowed) && index-- == 0) CPU_SET(core, &one);
  if (CPU_COUNT(&one) && !sched_setaffinity(0, sizeof one, &one)) sched_setaffinity(0, sizeof allowed, &allowed);
#endif
}

// It does nothing if the workers are running, or if they are to leave some cores free, since it cannot tell which.
extern "C" [[gnu::visibility("default")]] void omnirun_start_workers() {
  static const int cores = omp_get_num_procs();
  thread_local std::weak_ptr<bool> workers;  // it expires when they end
  if (!workers.expired() || cores == 1 || omp_get_max_threads() != cores) return;
  const auto token = std::make_shared<bool>();
  workers = token;
  // With more threads than cores, OpenMP's threads sleep while they wait. The next region ends the extra one.
#pragma omp parallel num_threads(cores + 1)
  {
    thread_local std::shared_ptr<bool> held;
    if (omp_get_thread_num() == 1) held = token;
    // OMP_THREAD_LIMIT or OMP_DYNAMIC may leave cores free too. A team of one comes here in every step.
    if (omp_get_num_threads() >= cores) move_to_core(omp_get_thread_num());
  }
}

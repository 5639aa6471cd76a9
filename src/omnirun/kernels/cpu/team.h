// Runs an op on all threads, in one parallel region however many phases the op has.
//
// Starting and ending an OpenMP region, or passing its barrier, costs system calls. A small model's step has hundreds
// of phases of a few microseconds each, so the threads here wait for each other by spinning.

#pragma once

#include <omp.h>

#include <atomic>
#include <thread>
#include <vector>

#include "formats.h"

// Some consecutive numbers.
struct Piece {
  int64_t first, size;
  Piece(int64_t first, int64_t size) : first(first), size(size) {}
  // Piece `index` of `count` nearly equal pieces of the numbers from 0 to `total` - 1.
  Piece(int64_t total, int64_t count, int64_t index)
      : first(total * index / count), size(total * (index + 1) / count - first) {}
  int64_t end() const { return first + size; }
};

// What the threads of one op share.
struct Team {
  struct alignas(64) Counter {
    std::atomic<int64_t> value;
  };
  Counter arrivals;            // how many times a thread has finished a phase
  std::vector<Counter> taken;  // for each thread, the jobs taken from its piece in an even phase and in an odd one
};

// One thread of a team. All of them run the same code, and so make the same calls of `share`.
class Worker {
 public:
  const int64_t index = omp_get_thread_num(), threads = omp_get_num_threads();

  explicit Worker(Team& team) : team(team) {}

  // One phase: waits until every job of the last phase is done, then takes part in running jobs 0 to `count` - 1.
  // A thread works through its own piece of the jobs in order. It then helps the next one, as cores differ in speed.
  template <class Run>
  void share(int64_t count, Run run) {
    if (phase) {
      taken(index) = 0;  // this counter was last used two phases ago, and every thread has left that phase
      wait_for_all();
    }
    for (const int64_t owner : {index, (index + 1) % threads}) {
      const Piece piece(count, threads, owner);
      std::atomic<int64_t>& next = taken(owner);
      // It takes half of the jobs that are left at a time. Each taking waits until the thread's earlier outputs are
      // stored, which is slow where another core has read that memory.
      for (int64_t left; (left = piece.size - next) > 0;) {
        const int64_t wanted = divide_up(left, 2), first = next.fetch_add(wanted);
        for (int64_t job = first; job < std::min(first + wanted, piece.size); job++) run(piece.first + job);
      }
    }
    phase++;
  }

  // Names the weights that this thread will read next. It fetches the start of those whenever it has to wait.
  void expect(const char* weights, int64_t stride) {
    if (weights == expected) return;
    expected = weights;
    stripe_stride = stride;
    fetched = 0;
  }

 private:
  static constexpr int64_t MOST_FETCHED = 32 << 10;  // of each stripe: well within the L2 cache
  static constexpr int64_t SPINS = 4096;             // after these, a waiting thread offers its core to others

  Team& team;
  int64_t phase = 0, fetched = 0, stripe_stride = 0;
  const char* expected = nullptr;

  std::atomic<int64_t>& taken(int64_t owner) { return team.taken[2 * owner + phase % 2].value; }

  void wait_for_all() {
    team.arrivals.value++;
    for (int64_t spins = 0; team.arrivals.value < phase * threads; spins++) {
      if (expected && fetched < MOST_FETCHED) {
        for (int stripe = 0; stripe < STRIPES; stripe++)
          __builtin_prefetch(expected + stripe * stripe_stride + fetched, 0, 2);
        fetched += 64;
      } else if (spins < SPINS) {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
      } else {
        std::this_thread::yield();
      }
    }
  }
};

// Memory that lasts from one op to the next, because the first touch of a fresh page is slow. It starts a cache line.
class Memory {
 public:
  // What it held is lost if it has to grow.
  template <class T>
  T* at_least(int64_t count) {
    const size_t needed = divide_up(count * sizeof(T), sizeof(Line));
    if (lines.size() < needed) lines = std::vector<Line>(needed);
    return reinterpret_cast<T*>(lines.data());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines;
};

// Calls `work(worker)` on every thread. It must not throw.
template <class Work>
void run_team(Work work) {
  Team team = {{}, std::vector<Team::Counter>(2 * omp_get_max_threads())};
#pragma omp parallel
  {
    Worker worker(team);
    work(worker);
  }
}

// A ring that is free of races by the PTX memory model, to show what racecheck reports on one.
//   nvcc -arch=sm_90 racecheck_control.cu -o control && compute-sanitizer --tool racecheck ./control
// Warp 4 fills a stage, and warps 0 to 3 read it. They release it either all together, or through one thread
// after a barrier among themselves, as the Hopper GEMM does.
#include <cstdint>
#include <cstdio>
#include <initializer_list>

constexpr int READERS = 128, STAGES = 2, STEPS = 8;

__device__ uint32_t at(const void* p) { return __cvta_generic_to_shared(p); }

__device__ void arrive(uint64_t* barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(at(barrier)) : "memory");
}

__device__ void wait(uint64_t* barrier, int lap) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
               ::"r"(at(barrier)), "r"(lap & 1) : "memory");
}

template <bool ASYNC_COPY, bool ONE_RELEASES>
__global__ void ring(const int* in, int* out) {
  __shared__ int words[STAGES][32];
  __shared__ uint64_t filled[STAGES], emptied[STAGES];
  const int thread = threadIdx.x, lane = thread % 32;
  if (thread < STAGES) {
    asm volatile("mbarrier.init.shared.b64 [%0], 32;" ::"r"(at(&filled[thread])));
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(at(&emptied[thread])), "r"(ONE_RELEASES ? 1 : READERS));
  }
  __syncthreads();
  int sum = 0;
  for (int step = 0; step < STEPS; ++step) {
    const int stage = step % STAGES, lap = step / STAGES;
    if (thread >= READERS) {
      if (lap) wait(&emptied[stage], lap - 1);
      if (ASYNC_COPY) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(at(&words[stage][lane])), "l"(in + step) : "memory");
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(at(&filled[stage])) : "memory");
      } else {
        words[stage][lane] = in[step];
        arrive(&filled[stage]);
      }
    } else {
      wait(&filled[stage], lap);
      sum += words[stage][lane];
      if (ONE_RELEASES) asm volatile("bar.sync 1, %0;" ::"n"(READERS) : "memory");
      if (!ONE_RELEASES || thread == 0) arrive(&emptied[stage]);
    }
  }
  if (thread < READERS) atomicAdd(out, sum);
}

int main() {
  int* data;
  cudaMallocManaged(&data, (STEPS + 1) * sizeof(int));
  for (auto kernel : {ring<false, false>, ring<false, true>, ring<true, false>, ring<true, true>}) {
    for (int i = 0; i <= STEPS; ++i) data[i] = i < STEPS ? i : 0;
    kernel<<<1, READERS + 32>>>(data, data + STEPS);
    const bool right = cudaDeviceSynchronize() == cudaSuccess && data[STEPS] == READERS * STEPS * (STEPS - 1) / 2;
    puts(right ? "right sum" : "WRONG SUM");
  }
}

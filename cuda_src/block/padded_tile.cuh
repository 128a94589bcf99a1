// A tile of 32 slots per thread in shared memory, and the layouts in which threads access it.
#pragma once
#include "thread/vector.cuh"

namespace cuops {

constexpr int LOG2_THREAD_SLOTS = 5;
constexpr int THREAD_SLOTS = 1 << LOG2_THREAD_SLOTS;

// 16 bytes of padding after each thread's slots keep every layout free of bank conflicts.
template <class T> DEVICE constexpr u32 pad_index(u32 slot) {
  return slot + slot / THREAD_SLOTS * FULL_WIDTH<T>;
}

template <class T, int THREADS> struct alignas(16) PaddedTile {
  T items[THREADS * (THREAD_SLOTS + FULL_WIDTH<T>)];
  DEVICE T& operator[](u32 slot) { return items[pad_index<T>(slot)]; }
};

// The slots of each group of LANES threads are striped across it, in vectors of WIDTH.
template <int LANES, int WIDTH> struct StripedLayout {
  static DEVICE u32 get_first_slot() {
    return threadIdx.x / LANES * LANES * THREAD_SLOTS + threadIdx.x % LANES * WIDTH;
  }

  template <class T, int THREADS>
  static DEVICE void load(T (&items)[THREAD_SLOTS], PaddedTile<T, THREADS>& tile) {
    const T* input = &tile[get_first_slot()];
#pragma unroll
    for (int k = 0; k < THREAD_SLOTS; k += WIDTH) {
      const auto vector = load_vector<WIDTH>(input + pad_index<T>(k * LANES));
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) items[k + j] = vector[j];
    }
  }

  template <class T, int THREADS>
  static DEVICE void store(const T (&items)[THREAD_SLOTS], PaddedTile<T, THREADS>& tile) {
    T* output = &tile[get_first_slot()];
#pragma unroll
    for (int k = 0; k < THREAD_SLOTS; k += WIDTH) {
      const auto vector = make_vector<WIDTH>([&](int j) { return items[k + j]; });
      store_vector(output + pad_index<T>(k * LANES), vector);
    }
  }
};

// Thread t holds the 32 slots from 32 * t.
template <class T> using BlockedLayout = StripedLayout<1, FULL_WIDTH<T>>;

// Stores `load_item(slot)` in each slot below `length`, with all of a thread's loads in flight.
template <class T, int THREADS, class LoadItem>
DEVICE void load_tile(PaddedTile<T, THREADS>& tile, int length, LoadItem load_item) {
  T items[THREAD_SLOTS];
#pragma unroll
  for (int k = 0; k < THREAD_SLOTS; ++k) {
    const bool is_valid = k * THREADS < length - int(threadIdx.x);
    items[k] = is_valid ? load_item(i64(threadIdx.x) + k * THREADS) : T();
  }
  StripedLayout<THREADS, 1>::store(items, tile);
}

// The kernel's dynamic shared memory, as a Storage.
template <class Storage> DEVICE Storage& get_dynamic_storage() {
  extern __shared__ Vector<u32> dynamic_storage[];
  return *reinterpret_cast<Storage*>(dynamic_storage);
}

}  // namespace cuops

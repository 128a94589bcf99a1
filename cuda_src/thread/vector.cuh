// Small arrays, which are loaded and stored in the widest accesses that their size allows.
#pragma once
#include "thread/types.cuh"

namespace cuops {

// The number of elements in the widest access, 16 bytes.
template <class T> constexpr int FULL_WIDTH = 16 / sizeof(T);

template <int BYTES> constexpr int WIDEST_ACCESS = BYTES % 16 ? BYTES & -BYTES : 16;

template <class T, int N = FULL_WIDTH<T>> struct alignas(WIDEST_ACCESS<sizeof(T) * N>) Vector {
  T items[N];
  DEVICE T& operator[](int k) { return items[k]; }
  DEVICE const T& operator[](int k) const { return items[k]; }
};

// The vector of `get_item(0)`, `get_item(1)` and so on.
template <int N, class Generator> DEVICE auto make_vector(Generator get_item) {
  Vector<decltype(get_item(0)), N> vector;
#pragma unroll
  for (int k = 0; k < N; ++k) vector[k] = get_item(k);
  return vector;
}

// Moving a vector as whole words stops the compiler from splitting the access by element. Narrow
// items that stay packed until their use occupy few registers and do not stall on the load early.
template <int BYTES, class Word = If<BYTES % 2 != 0, u8, If<BYTES % 4 != 0, u16, u32>>>
using Words = If<BYTES <= 2, Word, Vector<Word, BYTES / sizeof(Word)>>;

// `source` and `destination` must be aligned to the vector.
template <int N, class T> DEVICE Words<sizeof(T) * N> load_words(const T* source) {
  return *reinterpret_cast<const Words<sizeof(T) * N>*>(source);
}

template <int N, class T> DEVICE Vector<T, N> load_vector(const T* source) {
  return bit_cast<Vector<T, N>>(load_words<N>(source));
}

template <int N, class T> DEVICE void store_vector(T* destination, Vector<T, N> vector) {
  using RawVector = Words<sizeof(vector)>;
  *reinterpret_cast<RawVector*>(destination) = bit_cast<RawVector>(vector);
}

}  // namespace cuops

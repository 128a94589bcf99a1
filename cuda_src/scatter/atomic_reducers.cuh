// Reducers that many threads merge into one accumulator. Items and states have the same type T, of
// 32 or 64 bits. Besides State, make_state and merge_states, each has
//   Global, Shared                      the accumulator types in global and in shared memory
//   get_identity()                      the state of no items
//   merge_shared(accumulator, state)    an atomic merge into shared memory
//   merge_global(accumulators, states)  an atomic merge into each element of an aligned vector
//   may_yield_identity(state)           false if merging only such states cannot give the identity
//   FILTERS_ATOMICS                     whether a load shows most atomics to be unnecessary
//   NEEDS_FLUSH                         whether rounding error grows too large (see WideSumTable)
#pragma once
#include "thread/reducers.cuh"
#include "thread/vector.cuh"

namespace cuops::scatter {

// In PTX's memory model this is a relaxed atomic load, so it does not race with atomics.
template <class T> DEVICE T load_volatile(const volatile T* address) { return *address; }

template <class T> DEVICE void add_atomically(T* address, T value) {
  if constexpr (is_float<T>) atomicAdd(address, value);
  else atomicAdd(reinterpret_cast<Bits<T>*>(address), Bits<T>(value));
}

// A compare-and-swap loop that applies `update` to `*word`, whose last known value is `observed`.
template <class Word, class Update>
DEVICE void update_word(Word* word, Word observed, Update update) {
  while (true) {
    const Word expected = observed;
    const Word desired = update(expected);
    if (desired == expected || (observed = atomicCAS(word, expected, desired)) == expected) return;
  }
}

// Atomically sets each 8- or 16-bit accumulator to `merge(accumulator, value)`. It swaps the
// aligned word that holds them, so their array must end on a whole word.
template <class Narrow, class T, int N, class Merge>
DEVICE void merge_narrow(Narrow* accumulators, Vector<T, N> values, Merge merge) {
  using Word = If<N * sizeof(Narrow) == 8, u64, u32>;
  const u32 byte_offset = N == 1 ? reinterpret_cast<u64>(accumulators) % sizeof(Word) : 0;
  Word* word = reinterpret_cast<Word*>(reinterpret_cast<char*>(accumulators) - byte_offset);
  update_word(word, *word, [&](Word bits) {
#pragma unroll
    for (int k = 0; k < N; ++k) {
      const u32 shift = 8 * (byte_offset + k * sizeof(Narrow));
      const Bits<Narrow> current = bits >> shift;
      bits ^= Word(current ^ to_bits(merge(from_bits<Narrow>(current), values[k]))) << shift;
    }
    return bits;
  });
}

// SharedType may be wider than T, since a shared accumulator can take thousands of additions.
// GlobalType may be narrower than an integer T, since sums wrap.
template <class T, class SharedType = T, class GlobalType = T> struct AtomicSum : Sum<T, T> {
  using Global = GlobalType;
  using Shared = SharedType;
  static constexpr bool FILTERS_ATOMICS = false;
  static constexpr bool NEEDS_FLUSH = is_same<T, f32>;

  // -0 is the exact identity: adding any other value to it, +0 included, changes its bits.
  static DEVICE T get_identity() { return from_bits<T>(is_float<T> ? SIGN_BIT<T> : 0); }

  static DEVICE bool may_yield_identity(T sum) {
    // Float32 atomics round a negative subnormal to -0, but terms from 2^-100 up cannot give one.
    constexpr u32 MIN_SAFE_BITS = (127 - 100) << 23;
    const Bits<T> bits = to_bits(sum);
    if constexpr (is_same<T, f32>) return bits && (bits & ~SIGN_BIT<T>) < MIN_SAFE_BITS;
    else return !is_float<T> || bits == SIGN_BIT<T>;
  }

  static DEVICE void merge_shared(Shared* accumulator, T sum) {
    add_atomically(accumulator, convert<Shared>(sum));
  }

  template <int N> static DEVICE void merge_global(Global* accumulators, Vector<T, N> sums) {
    if constexpr (!is_same<Global, T>) {
      merge_narrow(accumulators, sums,
                   [](Global current, T sum) { return Global(add(T(current), sum)); });
    } else if constexpr (__CUDA_ARCH__ >= 900 && is_same<T, f32> && N == 4) {
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(
                       __cvta_generic_to_global(accumulators)),
                   "f"(sums[0]), "f"(sums[1]), "f"(sums[2]), "f"(sums[3]));
    } else {
#pragma unroll
      for (int k = 0; k < N; ++k) add_atomically(accumulators + k, sums[k]);
    }
  }
};

template <class T> struct AtomicProduct : Product<T, T> {
  using Global = T;
  using Shared = T;
  static constexpr bool FILTERS_ATOMICS = false;
  static constexpr bool NEEDS_FLUSH = false;

  static DEVICE T merge_states(T a, T b) { return Product<T>::merge_states(a, b); }
  static DEVICE bool may_yield_identity(T) { return true; }

  static DEVICE void merge_shared(T* accumulator, T factor) {
    auto word = reinterpret_cast<Bits<T>*>(accumulator);
    update_word(word, load_volatile(word),
                [&](Bits<T> bits) { return to_bits(merge_states(from_bits<T>(bits), factor)); });
  }

  template <int N> static DEVICE void merge_global(T* accumulators, Vector<T, N> factors) {
#pragma unroll
    for (int k = 0; k < N; ++k) merge_shared(accumulators + k, factors[k]);
  }
};

// The order of `Extremum`, but on values instead of keys, which saves a pass to decode them.
// GlobalType may be narrower than T.
template <class T, bool LARGEST, class GlobalType> struct AtomicExtremum {
  using State = T;
  using Global = GlobalType;
  using Shared = T;
  static constexpr bool FILTERS_ATOMICS = true;
  static constexpr bool NEEDS_FLUSH = false;

  static DEVICE T get_identity() {
    if constexpr (is_float<T>) return from_bits<T>(INFINITY_BITS<T> | (LARGEST ? SIGN_BIT<T> : 0));
    else return from_extremum_key<LARGEST, Global>(0);
  }

  // Canonicalizes zeros and NaNs, so that the result does not depend on the order of the items.
  static DEVICE T make_state(T item, i64) {
    constexpr Bits<T> CANONICAL_NAN = LARGEST ? ~SIGN_BIT<T> : ALL_BITS<T>;
    if constexpr (!is_float<T>) return item;
    else if constexpr (is_same<T, f32> && LARGEST) return add(item, 0.0f);  // gives CANONICAL_NAN
    else return item != item ? from_bits<T>(CANONICAL_NAN) : add(item, T(0));
  }

  static DEVICE T merge_states(T a, T b) { return is_better_extremum(b, a) ? b : a; }
  static DEVICE bool may_yield_identity(T value) { return value == get_identity(); }

  // Accumulators are monotonic, so even a stale load can show an atomic to be unnecessary. Of m
  // items in random order, about ln m need one.
  static DEVICE void merge_shared(T* accumulator, T value) {
    if (is_better_extremum(value, load_volatile(accumulator))) merge_atomically(accumulator, value);
  }

  // The plain load may be served by L1, which keeps reads of a hot target off its one L2 partition.
  template <int N> static DEVICE void merge_global(Global* accumulators, Vector<T, N> values) {
    if constexpr (is_same<Global, T>) {
      const auto observed = load_vector<N>(accumulators);
#pragma unroll
      for (int k = 0; k < N; ++k) {
        if (is_better_extremum(values[k], observed[k])) merge_atomically(accumulators + k, values[k]);
      }
    } else {
      merge_narrow(accumulators, values, [](Global current, T value) {
        return is_better_extremum(value, convert<T>(current)) ? convert<Global>(value) : current;
      });
    }
  }

 private:
  // A NaN candidate replaces every number, and nothing replaces a NaN.
  static DEVICE bool is_better_extremum(T candidate, T current) {
    const T high = LARGEST ? candidate : current;
    const T low = LARGEST ? current : candidate;
    if constexpr (is_same<T, f32>) {
      u32 result;  // in PTX, so that subnormals are not flushed to zero
      asm("{ .reg .pred number; setp.num.f32 number, %3, %3;"
          "  set.gtu.and.u32.f32 %0, %1, %2, number; }"
          : "=r"(result)
          : "f"(high), "f"(low), "f"(current));
      return result;
    } else {
      return !(high <= low) & (current == current);
    }
  }

  // Float bits order as signed integers from +0 up, and in reverse as unsigned ones below it.
  // CANONICAL_NAN is extreme in both orders, and an initial NaN fails `is_better_extremum` first.
  static DEVICE void merge_atomically(T* accumulator, T value) {
    using Signed = If<sizeof(T) == 4, i32, i64>;
    if constexpr (!is_float<T>) {
      LARGEST ? atomicMax(accumulator, value) : atomicMin(accumulator, value);
    } else if (const Signed bits = to_bits(value); bits >= 0) {
      auto word = reinterpret_cast<Signed*>(accumulator);
      LARGEST ? atomicMax(word, bits) : atomicMin(word, bits);
    } else {
      auto word = reinterpret_cast<Bits<T>*>(accumulator);
      LARGEST ? atomicMin(word, to_bits(value)) : atomicMax(word, to_bits(value));
    }
  }
};

}  // namespace cuops::scatter

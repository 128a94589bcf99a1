// Tiles: contiguous items that a block copies to shared memory and reduces there.
#pragma once
#include "reduce/run.cuh"
#include "thread/fast_divisor.cuh"

namespace cuops::reduce {

constexpr int TILE_THREADS = 128;
constexpr int TILE_BATCH_SIZE = 8;  // 16-byte loads per thread

template <class T> struct Tile {
  char* storage;
  u32 byte_offset;  // of item 0
  DEVICE Tile skip_items(u32 count) const {
    return {storage, byte_offset + count * u32(sizeof(T))};
  }
  DEVICE T& operator[](u32 k) const {
    return *reinterpret_cast<T*>(storage + skip_items(k).byte_offset);
  }
};

// An array of the shape (outer_size, reduced_size, inner_size) that is contiguous in the last two
// axes. A tile has `outer_per_tile` outer indices.
struct TileShape {
  i64 outer_size, outer_stride, reduced_size, inner_size;
  i64 outer_per_tile, log2_lanes_per_output;
  FastDivisor<u32> inner_divisor;

  // The index in a tile of the output's lowest address.
  DEVICE u32 get_column_start(u32 output) const {
    return output + inner_divisor.divide(output) * u32(outer_stride - inner_size);
  }
};

// Divides `size` items into an unaligned head, aligned vectors and a tail.
struct TileAlignment {
  u32 head_size, vector_count;
  u32 scalar_index;  // the head or tail item that this thread copies, if it is below `size`

  template <class T> DEVICE TileAlignment(const T* items, u32 size) {
    head_size = count_head_items(items, size);
    vector_count = (size - head_size) / FULL_WIDTH<T>;
    scalar_index =
        threadIdx.x < head_size ? threadIdx.x : threadIdx.x + vector_count * FULL_WIDTH<T>;
  }
};

// Copies `size` items with 16-byte loads. Every thread of the block must call it, once.
template <class T> DEVICE Tile<T> load_tile(const T* x, u32 size) {
  // One extra vector gives the copy the alignment of `x`, and one pads the last row's word loads.
  __shared__ Words<16> storage[1 + TILE_BATCH_SIZE * TILE_THREADS + 1];
  const auto [head_size, vector_count, scalar_index] = TileAlignment(x, size);
  const Tile<T> tile = {reinterpret_cast<char*>(storage), 16 - head_size * u32(sizeof(T))};
  const T scalar = scalar_index < size ? x[scalar_index] : T{};

  const auto source = reinterpret_cast<const Words<16>*>(x + head_size) + threadIdx.x;
  const int remaining = vector_count - threadIdx.x;
  Words<16> batch[TILE_BATCH_SIZE];
#pragma unroll
  for (int k = 0; k < TILE_BATCH_SIZE; ++k) {
    if (k * TILE_THREADS < remaining) batch[k] = source[k * TILE_THREADS];
  }
#pragma unroll
  for (int k = 0; k < TILE_BATCH_SIZE; ++k) {
    if (k * TILE_THREADS < remaining) storage[1 + threadIdx.x + k * TILE_THREADS] = batch[k];
  }
  if (scalar_index < size) tile[scalar_index] = scalar;
  __syncthreads();
  return tile;
}

// Copies `size` items out of the tile. Every thread of the block must call it.
template <class T> DEVICE void store_tile(Tile<T> tile, T* destination, u32 size) {
  const auto [head_size, vector_count, scalar_index] = TileAlignment(destination, size);
  __syncthreads();
  if (tile.skip_items(head_size).byte_offset % 16) {  // the source had another alignment
#pragma unroll 8
    for (int k = threadIdx.x; k < int(size); k += TILE_THREADS) destination[k] = tile[k];
    return;
  }
  for (u32 k = threadIdx.x; k < vector_count; k += TILE_THREADS) {
    reinterpret_cast<Words<16>*>(destination + head_size)[k] =
        reinterpret_cast<Words<16>*>(&tile[head_size])[k];
  }
  if (scalar_index < size) destination[scalar_index] = tile[scalar_index];
}

// One thread reduces `length` contiguous items of any alignment, at least 32 bits per load.
template <class Reducer, class T> DEVICE auto reduce_tile_row(Tile<T> row, u32 length) {
  constexpr int WIDTH = sizeof(T) < 4 ? 4 / sizeof(T) : 1;
  using Items = Vector<T, WIDTH>;
  ThreadAccumulator<Reducer, WIDTH> accumulator;
  if constexpr (WIDTH == 1) {
    const T* item = &row[0];
    accumulate_vectors(accumulator, length, [&](int) { return Items{*item++}; });
  } else {
    const u32* word = reinterpret_cast<const u32*>(row.storage + (row.byte_offset & ~3));
    u32 high = *word;
    const auto load_word = [&] {
      const u32 low = high;
      high = *++word;
      return __funnelshift_r(low, high, 8 * row.byte_offset);
    };
    accumulate_vectors(accumulator, length / WIDTH,
                       [&](int) { return bit_cast<Items>(load_word()); });
    if (const u32 tail_bytes = length % WIDTH * sizeof(T)) {
      // The __byte_perm selector that pads the last word with zeros, or with its first item.
      constexpr u32 PADDING =
          !decltype(accumulator)::IS_IDEMPOTENT ? 0x4444 : sizeof(T) == 2 ? 0x1010 : 0;
      const u32 tail_mask = (1 << 4 * tail_bytes) - 1;
      const Items tail[] = {
          bit_cast<Items>(__byte_perm(load_word(), 0, 0x3210 & tail_mask | PADDING & ~tail_mask))};
      accumulator.accumulate_batch(tail, length / WIDTH);
    }
  }
  return accumulator.get_merged_state();
}

// The accumulator for one item per load.
template <class Reducer, bool IS_BYTE = sizeof(typename Reducer::Item) == 1>
struct ScalarAccumulator : ThreadAccumulator<Reducer, 1> {};

// A byte's key shares a word with its complemented iteration, so one maximum selects both.
template <class T, bool LARGEST, class Index>
struct ScalarAccumulator<ArgReduce<T, LARGEST, Index>, true> {
  using State = typename ArgReduce<T, LARGEST, Index>::State;
  u32 word = 0;

  template <int COUNT>
  DEVICE void accumulate_batch(const Vector<T, 1> (&batch)[COUNT], u32 iteration) {
    u32 batch_word = 0;
#pragma unroll
    for (int k = 0; k < COUNT; ++k) {
      batch_word = max(batch_word, to_extremum_key<LARGEST>(batch[k][0]) * 0x10000 + (0xFFFF - k));
    }
    word = max(word, batch_word - iteration);
  }
  DEVICE State get_state(int, u32 first_index, u32 index_stride) const {
    return {word >> 16, first_index + (~word & 0xFFFF) * index_stride};
  }
};

// The items of one output that one of its 2^log2_lanes consecutive lanes reads.
template <class T> struct TileColumn {
  T* first_item;
  i32 stride;
  u32 lane, length;

  DEVICE TileColumn(Tile<T> items, u32 item_count, i32 item_stride, u32 log2_lanes) {
    lane = threadIdx.x & ((1 << log2_lanes) - 1);
    first_item = &items[lane * item_stride];
    stride = item_stride * (1 << log2_lanes);
    length = (item_count + (1 << log2_lanes) - 1 - lane) >> log2_lanes;
  }
};

// Each group of 2^log2_lanes lanes reduces `length` strided items. All 32 lanes must call it.
template <class Reducer, class T>
DEVICE auto reduce_tile_column(Tile<T> items, u32 length, i32 stride, u32 log2_lanes) {
  const u32 lane_count = 1 << log2_lanes;
  const TileColumn<T> column(items, length, stride, log2_lanes);
  const T* next = column.first_item;
  ScalarAccumulator<Reducer> accumulator;
  accumulate_vectors(accumulator, column.length, [&](int) {
    const Vector<T, 1> item = {*next};
    next += column.stride;
    return item;
  });
  return reduce_warp<Reducer>(accumulator.get_state(0, column.lane, lane_count), lane_count);
}

}  // namespace cuops::reduce

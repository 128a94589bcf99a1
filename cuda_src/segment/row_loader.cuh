// Loads a tile: ROWS_PER_LANE consecutive rows for each lane group of a warp.
#pragma once
#include "segment/merge_path.cuh"

namespace cuops::segment {

// Loads one lane's columns of a per-row input.
//
// Adjacent lanes always load adjacent chunks. With a narrow policy that is a striped arrangement,
// which `transpose_tile` converts to a blocked one through shared memory.
template <class Policy, class T> struct RowLoader {
  using Index = typename Policy::Index;
  static constexpr int WIDTH = Policy::WIDTH;
  static constexpr int ROWS_PER_LANE = Policy::ROWS_PER_LANE;
  static constexpr bool IS_CONTIGUOUS = Policy::ACCESS == CONTIGUOUS;
  // A chunk is the items of one load.
  static constexpr int CHUNK_SIZE =
      IS_CONTIGUOUS ? WIDEST_ACCESS<WIDTH * ROWS_PER_LANE * sizeof(T)> / sizeof(T) : WIDTH;
  static constexpr int CHUNK_COUNT = WIDTH * ROWS_PER_LANE / CHUNK_SIZE;
  using Chunk = Words<sizeof(T) * CHUNK_SIZE>;

  struct Fragment {  // one lane's part of a tile
    Vector<Chunk, CHUNK_COUNT> chunks;
    DEVICE T get_item(int row, int column) const {
      const int index = row * WIDTH + column;
      return bit_cast<Vector<T, CHUNK_SIZE>>(chunks[index / CHUNK_SIZE])[index % CHUNK_SIZE];
    }
  };

  // Padding after every 128 bytes avoids bank conflicts. Three chunks per lane cause none.
  static constexpr u32 pad_index(u32 chunk) {
    return CHUNK_COUNT % 3 ? chunk + chunk / u32(128 / alignof(Chunk)) : chunk;
  }
  using TransposeBuffer = Chunk[Policy::IS_NARROW ? pad_index(WARP_SIZE * CHUNK_COUNT) : 1];

  const T* columns;
  Index stride;

  static DEVICE RowLoader make_loader(const Partition<Policy>& partition, int input, const T* x) {
    return {partition.get_columns(input, x, partition.vector),
            IS_CONTIGUOUS ? WIDTH : Index(partition.params.inputs[input].row_stride)};
  }

  DEVICE auto load_row(Index row) const {
    return load_words<WIDTH>(advance_rows(columns, row, stride));
  }

  // With contiguous access, `tile_start` is a multiple of ROWS_PER_LANE. Rows outside the
  // partition get unspecified values.
  DEVICE Fragment load_tile(const Partition<Policy>& partition, Index tile_start) const {
    // This lane's loads start at `lane_row`, and are LOAD_STRIDE rows (or chunks) apart.
    constexpr int LOAD_STRIDE = Policy::IS_NARROW ? WARP_SIZE : 1;
    const int group = partition.get_group();
    const Index lane_row = tile_start + group * (Policy::IS_NARROW ? 1 : ROWS_PER_LANE);
    const Index tile_end = tile_start + partition.get_tile_rows();
    if (Policy::ACCESS != INDIRECT && tile_end <= partition.last_row) {
      const T* source = IS_CONTIGUOUS
                            ? advance_rows(columns, tile_start, stride) + get_lane_id() * CHUNK_SIZE
                            : advance_rows(columns, lane_row, stride);
      return {make_vector<CHUNK_COUNT>([&](int k) {
        return load_words<CHUNK_SIZE>(
            advance_rows(source, Index(k * LOAD_STRIDE), IS_CONTIGUOUS ? CHUNK_SIZE : stride));
      })};
    }
    if constexpr (IS_CONTIGUOUS) {
      const T* tile = advance_rows(columns, tile_start, stride);
      const int valid_items = select_max(partition.last_row - tile_start, Index(0)) * WIDTH;
      const Index rows_left = Index(partition.path.row_count) - tile_start;
      const int full_chunk_items =
          select_min(rows_left, Index(WARP_SIZE * ROWS_PER_LANE)) * WIDTH & -CHUNK_SIZE;
      Chunk remainder = {};
      if (full_chunk_items < valid_items) {  // the array ends inside this chunk
        remainder = bit_cast<Chunk>(make_vector<CHUNK_SIZE>(
            [&](int k) { return tile[select_min(full_chunk_items + k, valid_items - 1)]; }));
      }
      return {make_vector<CHUNK_COUNT>([&](int k) {
        const int first = (get_lane_id() + k * WARP_SIZE) * CHUNK_SIZE;
        const bool is_full = first < select_min(full_chunk_items, valid_items);
        return is_full ? load_words<CHUNK_SIZE>(tile + first) : remainder;
      })};
    } else {
      const Index max_row = select_max(partition.last_row - 1, Index(0));
      if constexpr (Policy::ACCESS == INDIRECT) {
        prefetch_to_l2(partition.order + select_min(tile_end + group * ROWS_PER_LANE, max_row));
      }
      return {make_vector<ROWS_PER_LANE>([&](int k) {
        return load_row(partition.get_source_row(select_min(lane_row + k * LOAD_STRIDE, max_row)));
      })};
    }
  }

  // This lane's consecutive rows, given the fragment that it loaded.
  static DEVICE Fragment transpose_tile(const Fragment& loaded, TransposeBuffer& buffer) {
    if constexpr (!Policy::IS_NARROW) {
      return loaded;
    } else {
      __syncwarp();  // for earlier reads of the buffer
#pragma unroll
      for (int k = 0; k < CHUNK_COUNT; ++k) {
        buffer[pad_index(get_lane_id()) + pad_index(k * WARP_SIZE)] = loaded.chunks[k];
      }
      __syncwarp();
      return {make_vector<CHUNK_COUNT>(
          [&](int k) { return buffer[pad_index(get_lane_id() * CHUNK_COUNT) + k]; })};
    }
  }
};

}  // namespace cuops::segment

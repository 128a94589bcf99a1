// The elementwise minimum and maximum of two broadcast arrays, and their gradient.
#include "thread/packed_min_max.cuh"
#include "thread/strided_indexer.cuh"

namespace cuops::elementwise {

constexpr int BLOCK_THREADS = 256;

template <bool LARGEST> struct ExtremumOp {
  static constexpr int OPERAND_COUNT = 2;

  template <class T, int WIDTH>
  static DEVICE auto map_vectors(const Vector<T, WIDTH> (&operands)[2]) {
    using MinMaxOp = PackedMinMax<T, LARGEST>;
    return make_vector<WIDTH>([&](int k) {
      const int w = k / MinMaxOp::ELEMENTS_PER_WORD;
      const auto extremum = MinMaxOp::combine_words(MinMaxOp::get_word(operands[0], w),
                                                    MinMaxOp::get_word(operands[1], w));
      return MinMaxOp::get_element(extremum, k % MinMaxOp::ELEMENTS_PER_WORD);
    });
  }
};

// The gradient with respect to x: `grad` where x is the extremum, and half of it on a tie.
template <bool LARGEST> struct ExtremumGradOp {
  static constexpr int OPERAND_COUNT = 3;

  template <class T, int WIDTH>
  static DEVICE auto map_vectors(const Vector<T, WIDTH> (&operands)[3]) {
    return make_vector<WIDTH>([&](int k) {
      const Key<T> x_key = to_extremum_key<LARGEST>(operands[0][k]);
      const Key<T> y_key = to_extremum_key<LARGEST>(operands[1][k]);
      const T grad = operands[2][k];
      const T half = convert<T>(multiply(convert<Accumulate<T>>(grad), Accumulate<T>(0.5)));
      return x_key == y_key ? half : x_key > y_key ? grad : T{};
    });
  }
};

template <int RANK> struct ElementwiseParams {
  i64 vector_count;
  i64 remainder;                    // the items after the last vector; 0 unless there is one axis
  i64 item_strides[3];              // within a vector: 1, or 0 for a broadcast operand
  StridedIndexer<3, RANK> indexer;  // vector index -> offset in each operand
};

// Writes Op of the operands to the contiguous `result`. `grad` is null for an ExtremumOp.
//   WIDTH       the items per vector
//   BATCH_SIZE  the vectors per thread, in a striped arrangement
// Grid: one block per BATCH_SIZE * BLOCK_THREADS vectors. Block 0 also handles the remainder.
template <class T, class Op, int WIDTH, int BATCH_SIZE, int RANK>
__global__ void __launch_bounds__(BLOCK_THREADS)
    map_elementwise(const T* __restrict__ x, const T* __restrict__ y, const T* __restrict__ grad,
                    T* __restrict__ result, ElementwiseParams<RANK> params) {
  using RawVector = Words<sizeof(T) * WIDTH>;
  const T* const operands[] = {x, y, grad};
  const i64 first_vector = i64(blockIdx.x) * (BATCH_SIZE * BLOCK_THREADS) + threadIdx.x;

  // All loads are issued before any loaded value is used.
  RawVector vectors[BATCH_SIZE][3] = {};
  T scalars[BATCH_SIZE][3] = {};
#pragma unroll
  for (int k = 0; k < BATCH_SIZE; ++k) {
    const i64 vector_index = first_vector + k * BLOCK_THREADS;
    if (vector_index >= params.vector_count) break;
    const auto offsets = params.indexer.get_offsets(vector_index);
#pragma unroll
    for (int n = 0; n < Op::OPERAND_COUNT; ++n) {
      const T* const source = operands[n] + offsets[n];
      if (WIDTH == 1 || params.item_strides[n]) vectors[k][n] = load_words<WIDTH>(source);
      else scalars[k][n] = *source;
    }
  }
#pragma unroll
  for (int k = 0; k < BATCH_SIZE; ++k) {
    const i64 vector_index = first_vector + k * BLOCK_THREADS;
    if (vector_index >= params.vector_count) break;
    Vector<T, WIDTH> items[Op::OPERAND_COUNT];
#pragma unroll
    for (int n = 0; n < Op::OPERAND_COUNT; ++n) {
      const auto broadcast = make_vector<WIDTH>([&](int) { return scalars[k][n]; });
      if (WIDTH > 1 && !params.item_strides[n]) vectors[k][n] = bit_cast<RawVector>(broadcast);
      items[n] = bit_cast<Vector<T, WIDTH>>(vectors[k][n]);
    }
    store_vector(result + vector_index * WIDTH, Op::map_vectors(items));
  }

  if (WIDTH > 1 && first_vector < params.remainder) {
    const i64 index = params.vector_count * WIDTH + first_vector;
    Vector<T, 1> items[Op::OPERAND_COUNT];
#pragma unroll
    for (int n = 0; n < Op::OPERAND_COUNT; ++n) {
      items[n][0] = operands[n][index * params.item_strides[n]];
    }
    result[index] = Op::map_vectors(items)[0];
  }
}

}  // namespace cuops::elementwise

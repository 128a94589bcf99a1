// The layout of an array's rows, when its other axes merge into at most two.
#pragma once
#include "thread/strided_indexer.cuh"

namespace cuops::sort {

struct RowLayout {
  i64 stride;                    // between the elements of a row
  StridedIndexer<1, 2> indexer;  // from a row's index to its first element

  DEVICE i64 get_row_offset(i64 row) const { return indexer.get_offsets(row)[0]; }
};

}  // namespace cuops::sort

// Sort keys for a direction that is chosen at run time. The smallest key comes first in either.
#pragma once
#include "thread/sort_keys.cuh"

namespace cuops {

template <class T> struct KeyOrder {
  Key<T> mask;  // all ones if descending, and otherwise 0

  DEVICE explicit KeyOrder(bool descending) : mask(descending ? ALL_BITS<T> : 0) {}
  DEVICE Key<T> to_key(T value) const { return to_sort_key(value) ^ mask; }
  DEVICE T to_value(Key<T> key) const { return from_sort_key<T>(key ^ mask); }
  DEVICE bool is_canonicalized(Key<T> key) const { return is_canonicalized_key<T>(key ^ mask); }

  // Calls `visit` with a copy whose direction is a constant: one branch instead of one per key.
  template <class Visit> DEVICE void dispatch_direction(Visit visit) const {
    if (mask) visit(KeyOrder(true));
    else visit(KeyOrder(false));
  }
};

}  // namespace cuops

// The 16x16x16 part of nvcuda::wmma, which dlight's matrix products use. CUDA leaves the layout of
// a fragment unspecified; here each lane holds eight consecutive elements of the row-major tile.
#pragma once

#include "emulation/threads.h"
#include "emulation/warp.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major, mem_col_major };

template <typename Use, int M, int N, int K, typename T, typename Layout = void>
struct fragment {
  static_assert(M == 16 && N == 16 && K == 16, "only 16x16x16 fragments are emulated");
  using element_type = T;
  static constexpr layout_t kLayout =
      std::is_same_v<Layout, col_major> ? mem_col_major : mem_row_major;
  float values[8];
};

// The whole warp accesses the tile at one moment, so no lane may run ahead of the others.
template <typename T, typename Visit>
void visit_lane_elements(T* tile, unsigned stride, layout_t layout, Visit visit) {
  if (uintptr_t(tile) % 32 || stride * sizeof(T) % 16) emulation::fail("misaligned wmma tile");
  emulation::synchronize_warp(emulation::kFullMask);
  const unsigned lane = emulation::thread_index() % emulation::kWarpSize;
  for (unsigned i = 0; i < 8; ++i) {
    const unsigned row = lane / 2, column = lane % 2 * 8 + i;
    visit(i, tile[layout == mem_row_major ? row * stride + column : column * stride + row]);
  }
  emulation::synchronize_warp(emulation::kFullMask);
}

template <typename Fragment>
void fill_fragment(Fragment& tile, typename Fragment::element_type value) {
  for (float& element : tile.values) element = value;
}

template <typename Fragment>
void load_matrix_sync(Fragment& tile, const typename Fragment::element_type* from, unsigned stride,
                      layout_t layout = Fragment::kLayout) {
  visit_lane_elements(from, stride, layout,
                     [&](unsigned i, float value) { tile.values[i] = value; });
}

template <typename Fragment>
void store_matrix_sync(typename Fragment::element_type* to, const Fragment& tile, unsigned stride,
                       layout_t layout) {
  visit_lane_elements(to, stride, layout, [&](unsigned i, auto& value) { value = tile.values[i]; });
}

template <typename Accumulator, typename A, typename B>
void mma_sync(Accumulator& d, const A& a, const B& b, const Accumulator& c) {
  d = c;
  emulation::accumulate_m16n16k16(d.values, a.values, b.values);
  for (float& sum : d.values) sum = typename Accumulator::element_type(sum);
}

}  // namespace nvcuda::wmma

// The product of kernels/gpu/portable/base/tile.h on the XMX units of Xe2 and Data Center GPU Max,
// which multiply 8 x 16 by 16 x 16. Each of the 16 sub-groups owns 16 x 16 of the sums.

#ifndef EXPERTD_KERNELS_GPU_XPU_JOINT_MATRIX_H_
#define EXPERTD_KERNELS_GPU_XPU_JOINT_MATRIX_H_

#include <sycl/sycl.hpp>

#include "kernels/gpu/portable/base/tile.h"
#include "kernels/gpu/xpu/wave.h"

namespace expertd::xpu {

namespace matrix = sycl::ext::oneapi::experimental::matrix;

struct JointMatrix {
  static constexpr char kModule[] = "xpu", kName[] = "joint_matrix";
  static constexpr int kWidth = 16;
  static constexpr int kM = 8, kN = 16, kK = 16;

  class Product;
};

class JointMatrix::Product {
 public:
  // The columns are in Intel's packed layout, where a word holds two depths of one column.
  struct alignas(16) Tiles {
    void PutRow(int row, int run, const portable::TileRunBits& values) { rows[row][run] = values; }
    void PutColumn(int column, int run, const portable::TileRunBits& values) {
#pragma unroll
      for (int i = 0; i < kK / 2; ++i) columns[run][i][column] = values.values[i];
    }

    portable::TileRunBits rows[portable::kTileSide][portable::kStepRuns];
    uint32_t columns[portable::kStepRuns][kK / 2][portable::kTileSide];
  };

  EXPERTD_DEVICE explicit Product(const Wave<kWidth>& wave)
      : row_(wave.group().get_group_linear_id() / kAcross * kOwn * kM),
        column_(wave.group().get_group_linear_id() % kAcross * kN) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) matrix::joint_matrix_fill(wave.group(), sums_[i], 0.0f);
  }

  EXPERTD_DEVICE void Add(const Wave<kWidth>& wave, const Tiles& tiles, int /*rows*/,
                          ExpertdDType dtype) {
    if (dtype == EXPERTD_BF16) {
      AddAs<sycl::ext::oneapi::bfloat16>(wave.group(), tiles);
    } else {
      AddAs<sycl::half>(wave.group(), tiles);
    }
  }

  EXPERTD_DEVICE void Store(const Wave<kWidth>& wave, portable::TileSums& sums) const {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      matrix::joint_matrix_store(wave.group(), sums_[i],
                                 InLocal<float>(&sums.values[row_ + i * kM][column_]),
                                 portable::TileSums::kPitch, matrix::layout::row_major);
    }
  }

 private:
  static_assert(kK == portable::kTileRun);
  static constexpr int kAcross = portable::kTileSide / kN;
  static constexpr int kOwn = portable::kTileSide / kM * kAcross * kWidth / portable::kTileThreads;

  template <typename T>
  static sycl::raw_local_ptr<T> InLocal(const void* address) {
    return sycl::address_space_cast<sycl::access::address_space::local_space,
                                    sycl::access::decorated::no>(
        static_cast<T*>(const_cast<void*>(address)));
  }

  template <typename T>
  EXPERTD_DEVICE void AddAs(sycl::sub_group group, const Tiles& tiles) {
#pragma unroll
    for (int run = 0; run < portable::kStepRuns; ++run) {
      matrix::joint_matrix<sycl::sub_group, T, matrix::use::b, kK, kN,
                           matrix::layout::ext_intel_packed>
          b;
      matrix::joint_matrix_load(group, b, InLocal<T>(&tiles.columns[run][0][column_]),
                                2 * portable::kTileSide);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        matrix::joint_matrix<sycl::sub_group, T, matrix::use::a, kM, kK, matrix::layout::row_major>
            a;
        matrix::joint_matrix_load(group, a, InLocal<T>(&tiles.rows[row_ + i * kM][run]),
                                  portable::kTileStep);
        matrix::joint_matrix_mad(group, sums_[i], a, b, sums_[i]);
      }
    }
  }

  int row_, column_;
  matrix::joint_matrix<sycl::sub_group, float, matrix::use::accumulator, kM, kN> sums_[kOwn];
};

}  // namespace expertd::xpu

#endif  // EXPERTD_KERNELS_GPU_XPU_JOINT_MATRIX_H_

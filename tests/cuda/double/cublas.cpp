#include <vector>

#include <cublas_v2.h>

#include <shardopt/core/formats.hpp>

#include "machine.hpp"

using namespace cuda_double;
using shardopt::Format;

struct cublasContext {
  cudaStream_t stream = nullptr;
};

namespace {

/// Column by column, as cuBLAS has it.
struct Matrix {
  const void* data;
  cudaDataType type;
  cublasOperation_t operation;
  int rows, columns;  // after the operation
  int stride;

  [[nodiscard]] shardopt::Elements elements() const {
    require(stride == (operation == CUBLAS_OP_N ? rows : columns), "the double takes only dense matrices");
    const Format format = type == CUDA_R_32F ? Format::Fp32 : type == CUDA_R_16BF ? Format::Bf16 : Format::Fp16;
    return {static_cast<std::byte*>(const_cast<void*>(data)), static_cast<std::size_t>(rows * columns), format};
  }

  [[nodiscard]] std::vector<float> values() const {
    std::vector<float> result;
    elements().visit([&](auto typed) {
      for (int column = 0; column < columns; ++column) {
        for (int row = 0; row < rows; ++row) {
          result.push_back(typed.data()[operation == CUBLAS_OP_N ? column * stride + row : row * stride + column]);
        }
      }
    });
    return result;
  }
};

void multiply(float alpha, const Matrix& a, const Matrix& b, float beta, const Matrix& c) {
  const std::vector<float> left = a.values(), right = b.values();
  const auto rows = static_cast<std::size_t>(a.rows), inner = static_cast<std::size_t>(a.columns);
  std::vector<float> product(c.elements().count);
  for (std::size_t index = 0; index < right.size(); ++index) {
    for (std::size_t row = 0; row < rows && right[index] != 0; ++row) {
      product[index / inner * rows + row] += left[index % inner * rows + row] * right[index];
    }
  }
  c.elements().visit([&]<class T>(std::span<T> typed) {
    for (std::size_t k = 0; k < typed.size(); ++k) typed[k] = T(alpha * product[k] + (beta == 0 ? 0 : beta * typed[k]));
  });
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

const char* cublasGetStatusString(cublasStatus_t /*status*/) { return "an error of the double's"; }
cublasStatus_t cublasCreate(cublasHandle_t* handle) { return *handle = new cublasContext, CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasDestroy(cublasHandle_t handle) { return delete handle, CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  return handle->stream = stream, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t a_operation, cublasOperation_t b_operation, int m,
                            int n, int k, const void* alpha, const void* a, cudaDataType a_type, int a_stride,
                            const void* b, cudaDataType b_type, int b_stride, const void* beta, void* c,
                            cudaDataType c_type, int c_stride, cublasComputeType_t compute,
                            cublasGemmAlgo_t /*algorithm*/) {
  const auto held = lock();
  require(compute == CUBLAS_COMPUTE_32F && a_type == b_type && (c_type == a_type || c_type == CUDA_R_32F),
          "cuBLAS lacks these types");
  const Matrix left{a, a_type, a_operation, m, k, a_stride}, right{b, b_type, b_operation, k, n, b_stride},
      out{c, c_type, CUBLAS_OP_N, m, n, c_stride};
  for (const Matrix& matrix : {left, right, out})
    require(is_device_memory(matrix.data, matrix.elements().bytes()), "cuBLAS is given host memory");
  launch(handle->stream, [=, scale = *static_cast<const float*>(alpha), keep = *static_cast<const float*>(beta)] {
    multiply(scale, left, right, keep, out);
  });
  return CUBLAS_STATUS_SUCCESS;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)

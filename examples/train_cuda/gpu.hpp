#pragma once

// The little that this example has of a framework: a stream, matrices and their products.

#include <cstddef>
#include <stdexcept>
#include <string>
#include <vector>

#include <cublas_v2.h>

#include <shardopt/cuda.hpp>

#if defined(__CUDACC__)
#include "for_each_index.cuh"
#endif

/// Row by row, in device memory.
template <class T>
struct Matrix {
  T* data;
  int rows, columns;
  bool is_transposed = false;

  [[nodiscard]] std::size_t size() const { return static_cast<std::size_t>(rows) * static_cast<std::size_t>(columns); }
  [[nodiscard]] Matrix transposed() const { return {data, columns, rows, !is_transposed}; }
  [[nodiscard]] int stride() const { return is_transposed ? rows : columns; }
};

class Gpu {
 public:
  explicit Gpu(const shardopt::CudaDevice& device) : device_(device) {
    shardopt::CudaDevice::check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, 0), "creating a stream");
    check(cublasCreate(&blas_));
    check(cublasSetStream(blas_, stream()));
  }
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu() {
    cudaStreamSynchronize(stream());
    cublasDestroy(blas_);
    for (void* memory : allocations_) cudaFree(memory);
    cudaStreamDestroy(stream());
  }

  [[nodiscard]] cudaStream_t stream() const { return stream_; }

  template <class T>
  Matrix<T> allocate(int rows, int columns) {
    Matrix<T> matrix{nullptr, rows, columns};
    matrix.data = static_cast<T*>(
        allocations_.emplace_back(device_.allocate(matrix.size() * sizeof(T), shardopt::Memory::Device)));
    return matrix;
  }

  template <class T>
  void copy(T* to, const T* from, std::size_t count) const {
    device_.copy(to, from, count * sizeof(T), stream());
  }
  void wait() const { shardopt::CudaDevice::check(cudaStreamSynchronize(stream()), "cudaStreamSynchronize"); }

  template <class Body>
  void for_each(std::size_t count, const Body& body) const {
    shardopt::CudaDevice::check(for_each_index(count, stream(), body), "a kernel launch");
  }

  /// out = a b + keep out. cuBLAS goes column by column, so it is given the transposed equation.
  template <class A, class B, class Out>
  void multiply(Matrix<Out> out, Matrix<A> a, Matrix<B> b, float keep = 0) const {
    const auto operation = [](bool is_transposed) { return is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
    const float one = 1;
    check(cublasGemmEx(blas_, operation(b.is_transposed), operation(a.is_transposed), out.columns, out.rows, a.columns,
                       &one, b.data, type_of(b.data), b.stride(), a.data, type_of(a.data), a.stride(), &keep, out.data,
                       type_of(out.data), out.stride(), CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
  }

 private:
  static cudaDataType type_of(const float*) { return CUDA_R_32F; }
  static cudaDataType type_of(const shardopt::BFloat16*) { return CUDA_R_16BF; }
  static cudaDataType type_of(const shardopt::Float16*) { return CUDA_R_16F; }

  static void check(cublasStatus_t status) {
    if (status != CUBLAS_STATUS_SUCCESS)
      throw std::runtime_error(std::string("cuBLAS: ") + cublasGetStatusString(status));
  }

  const shardopt::CudaDevice& device_;
  shardopt::CudaDevice::Selected selected_{device_};
  cudaStream_t stream_ = nullptr;
  cublasHandle_t blas_ = nullptr;
  std::vector<void*> allocations_;
};

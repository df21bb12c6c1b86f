// examples/train_cuda, with its one kernel launch replaced.
#include "machine.hpp"

template <class Body>
cudaError_t for_each_index(std::size_t count, cudaStream_t stream, const Body& body) {
  return cuda_double::launch(stream, [=] {
    for (std::size_t index = 0; index < count; ++index) body(index);
  });
}

#include "../../../examples/train_cuda/main.cu"

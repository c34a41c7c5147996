# The one description of the build. setup.py passes in the Python and the torch to build for.
cmake_minimum_required(VERSION 3.25)
project(transformer_fp8 LANGUAGES CXX)

set(TFP8_TORCH_DIR "" CACHE PATH "The folder of the torch package")
set(TFP8_CUDA_ARCHITECTURES "" CACHE STRING "CUDA architectures; empty leaves the backend out")
if(NOT EXISTS "${TFP8_TORCH_DIR}/include/ATen/ATen.h")
  message(FATAL_ERROR "TFP8_TORCH_DIR is '${TFP8_TORCH_DIR}', not a torch package. Use pip install.")
endif()

include(cmake/kernels.cmake)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(OpenMP)

# find_package(Torch) would probe for a GPU and override the architectures, so torch is found by
# hand. Its headers include the pybind11 that it was built with.
add_library(libtorch INTERFACE)
target_include_directories(libtorch SYSTEM INTERFACE "${TFP8_TORCH_DIR}/include"
                           "${TFP8_TORCH_DIR}/include/torch/csrc/api/include")
target_link_directories(libtorch INTERFACE "${TFP8_TORCH_DIR}/lib")
target_link_libraries(libtorch INTERFACE c10 torch_cpu)
# As torch itself is built. Its headers' debug checks would run on every copy of a tensor.
target_compile_definitions(libtorch INTERFACE NDEBUG)

# The plain kernels come first, so that the linker keeps their copy of anything shared.
add_cpu_kernels(kernels_plain plain)
set(kernels kernels_plain)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_kernels(kernels_avx2 avx2 -DTFP8_AVX2 -mavx2 -mfma -mf16c)
  # GCC 12 takes the undefined operands in its own AVX-512 header for uninitialised ones.
  add_cpu_kernels(kernels_avx512 avx512 -DTFP8_AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl
                  -mavx512bf16 -mfma -mf16c $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>
                  $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized>)
  list(APPEND kernels kernels_avx2 kernels_avx512)
  set_source_files_properties(csrc/backends/cpu/backend.cpp PROPERTIES COMPILE_DEFINITIONS TFP8_X86)
endif()

set(tensor_sources
    csrc/backends/adaptor.cpp csrc/backends/portable/backend.cpp csrc/backends/portable/blocks.cpp
    csrc/ops/cast.cpp csrc/ops/cast_blocks.cpp csrc/ops/codec.cpp csrc/ops/inspect.cpp
    csrc/ops/norm.cpp csrc/ops/probe.cpp csrc/ops/product.cpp csrc/ops/residual.cpp
    csrc/ops/rotation.cpp csrc/ops/selection.cpp csrc/ops/source.cpp
    csrc/ops/probe_flash.cpp csrc/ops/transposition.cpp csrc/ops/update.cpp
    csrc/attention/blocks.cpp csrc/attention/blockwise.cpp csrc/attention/common.cpp
    csrc/attention/dense.cpp csrc/attention/engines.cpp csrc/attention/flash.cpp
    csrc/attention/probe.cpp csrc/attention/tiles.cpp csrc/attention/buckets.cpp
    csrc/layers/builder.cpp csrc/layers/layer.cpp csrc/layers/linear.cpp
    csrc/layers/low_rank.cpp csrc/layers/node_number.cpp csrc/layers/operators.cpp
    csrc/layers/pointwise.cpp csrc/layers/projections.cpp csrc/layers/steps.cpp
    csrc/layers/exchanges.cpp csrc/layers/parallel.cpp csrc/layers/stored.cpp
    csrc/layers/expert_operators.cpp csrc/layers/experts.cpp csrc/layers/routing.cpp
    csrc/layers/stack.cpp csrc/experts/borrowed.cpp csrc/experts/operators.cpp
    csrc/experts/probe.cpp csrc/experts/slices.cpp csrc/ops/routing.cpp
    csrc/backends/portable/adam.cpp csrc/backends/portable/cross_entropy.cpp csrc/ops/adam.cpp
    csrc/ops/cross_entropy.cpp csrc/loss/chunks.cpp csrc/loss/head.cpp csrc/loss/operator.cpp
    csrc/backends/held_product.cpp csrc/distributed/amax.cpp csrc/distributed/collectives.cpp)
set(other_sources csrc/bindings.cpp csrc/backends/cpu/backend.cpp)
Python_add_library(_C MODULE WITH_SOABI ${tensor_sources} ${other_sources})
target_link_libraries(_C PRIVATE options ${kernels} libtorch)
if(OpenMP_CXX_FOUND)
  target_link_libraries(_C PRIVATE OpenMP::OpenMP_CXX)
elseif(APPLE)
  # torch ships the runtime and its header; Apple's compiler only needs to be told.
  target_compile_options(_C PRIVATE -Xpreprocessor -fopenmp)
endif()

# Parsing torch's headers is most of the build.
target_precompile_headers(_C PRIVATE <ATen/ATen.h> <ATen/core/dispatch/Dispatcher.h>
                          <torch/library.h>)
set_source_files_properties(${other_sources} PROPERTIES SKIP_PRECOMPILE_HEADERS ON)

if(TFP8_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES ${TFP8_CUDA_ARCHITECTURES})
  set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)

  add_library(kernels_cuda OBJECT ${TFP8_CUDA_KERNELS} ${TFP8_CUDA_HOST_SOURCES})
  target_compile_options(kernels_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-lineinfo>)
  # The optimizer's state must have the same bits as on a CPU.
  set_source_files_properties(csrc/backends/cuda/adam.cu PROPERTIES COMPILE_OPTIONS --fmad=false)
  target_link_libraries(kernels_cuda PUBLIC options CUDA::cublasLt CUDA::cudart)

  target_sources(_C PRIVATE csrc/ops/cuda_runtime.cpp)
  target_link_libraries(_C PRIVATE kernels_cuda c10_cuda torch_cuda)
  string(REPLACE ";" " " architectures "${TFP8_CUDA_ARCHITECTURES}")
  target_compile_definitions(_C PRIVATE TFP8_CUDA TFP8_CUDA_VERSION="${CUDAToolkit_VERSION}"
                             TFP8_CUDA_ARCHITECTURES="${architectures}")
endif()

# torch is imported first and has loaded every library, so no path of the build machine is kept.
set_target_properties(_C PROPERTIES SKIP_BUILD_RPATH ON)

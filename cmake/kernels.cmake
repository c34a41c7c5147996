# Compiler options and the kernel sources, shared by the extension and the test-only libraries.
get_filename_component(TFP8_SOURCES "${CMAKE_CURRENT_LIST_DIR}/../csrc" ABSOLUTE)

set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# C++20 by flag, since CMake 3.25.1 does not know that nvcc has it.
# No contraction: a fused multiply-add where none is written would change a cast's bytes.
add_library(options INTERFACE)
target_include_directories(options INTERFACE "${TFP8_SOURCES}")
target_compile_options(options INTERFACE -std=c++20
                       $<$<COMPILE_LANGUAGE:CXX>:-O2 -Wall -Wextra -Wno-psabi -ffp-contract=off>)
# A new format must not compile until every switch knows it.
target_compile_options(options INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Werror=switch>)

set(TFP8_CUDA_KERNELS adam.cu cast.cu cast_aligned.cu cast_blocks.cu cross_entropy.cu
                      mx_restatement.cu norm.cu norm_backward.cu produce.cu residual.cu rotation.cu
                      routing.cu row_scaling.cu transposition.cu update.cu)
set(TFP8_CUDA_HOST_SOURCES backend.cpp product.cpp product_routes.cpp)
list(TRANSFORM TFP8_CUDA_KERNELS PREPEND "${TFP8_SOURCES}/backends/cuda/")
list(TRANSFORM TFP8_CUDA_HOST_SOURCES PREPEND "${TFP8_SOURCES}/backends/cuda/")

# The CPU kernels for one instruction set. Further arguments are compiler options.
function(add_cpu_kernels target isa)
  set(sources adam.cpp cast.cpp cast_blocks.cpp cross_entropy.cpp kernels.cpp norm.cpp residual.cpp
              rotation.cpp routing.cpp transposition.cpp)
  if(NOT isa STREQUAL "plain")
    list(APPEND sources few_rows.cpp product.cpp)
  endif()
  list(TRANSFORM sources PREPEND "${TFP8_SOURCES}/backends/cpu/")
  add_library(${target} OBJECT ${sources})
  target_link_libraries(${target} PRIVATE options)
  target_compile_options(${target} PRIVATE -DTFP8_ISA=${isa} -fno-math-errno ${ARGN})
endfunction()

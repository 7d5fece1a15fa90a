cmake_minimum_required(VERSION 3.18)
project(kvtide LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# For tests/native/sanitize.sh.
set(KVTIDE_SANITIZE "" CACHE STRING "What -fsanitize= is given")
set(KVTIDE_SANITIZED_ISAS "" CACHE STRING "The instruction sets whose kernels are instrumented too")
if(KVTIDE_SANITIZE)
  set(sanitize_flags -O1 -g1 -fno-omit-frame-pointer -fsanitize=${KVTIDE_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${KVTIDE_SANITIZE})
endif()

nanobind_add_module(_native NOMINSIZE
  csrc/bindings.cpp csrc/experts.cpp csrc/isa.cpp csrc/matrices.cpp csrc/memory.cpp csrc/model.cpp
  csrc/operation_bindings.cpp csrc/operations.cpp csrc/recurrences.cpp csrc/step.cpp csrc/threads.cpp csrc/values.cpp
  csrc/attention/bindings.cpp csrc/attention/layers.cpp csrc/attention/paged_attention.cpp csrc/attention/shape.cpp
  csrc/attention/sparse/page_cache.cpp csrc/attention/sparse/sparse_attention.cpp)
target_include_directories(_native PRIVATE csrc)
target_compile_options(_native PRIVATE -Wall -Wextra ${sanitize_flags})
target_link_libraries(_native PRIVATE Threads::Threads)

# The kernels are written once and compiled for each instruction set. The compiler may not fuse a multiply and an add
# by itself: it would do so in some tile shapes and not in others, and a row's result would depend on its batch.
function(add_kernels isa)
  add_library(${isa} OBJECT csrc/kernels/table.cpp csrc/kernels/attention/table.cpp)
  target_include_directories(${isa} PRIVATE csrc)
  target_compile_definitions(${isa} PRIVATE KVTIDE_ISA=${isa})
  target_compile_options(${isa} PRIVATE -O2 -ffp-contract=off -fno-math-errno -Wall -Wextra
    -Wno-uninitialized -Wno-maybe-uninitialized  # GCC 12 warns about its own AVX-512 headers
    ${ARGN})
  if(isa IN_LIST KVTIDE_SANITIZED_ISAS)
    target_compile_options(${isa} PRIVATE ${sanitize_flags})
  endif()
  target_link_libraries(_native PRIVATE ${isa})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 ${avx2_flags})
  add_kernels(avx512 ${avx512_flags})
  add_kernels(avx512_vnni ${avx512_flags} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -march=armv8.2-a+dotprod)
endif()

install(TARGETS _native LIBRARY DESTINATION kvtide/backends/cpu)

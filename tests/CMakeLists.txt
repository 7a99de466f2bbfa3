# Labels: `gpu` needs a GPU, `emulated` runs kernels on the emulator, `compile-gate` is the gate.

find_package(GTest 1.11 CONFIG REQUIRED)
include(GoogleTest)

# Lets the tests find the NVRTC that came with the headers, even when that is pip's, and pip's for
# CUDA 12. As an RPATH, because a RUNPATH is ignored once AddressSanitizer wraps dlopen.
set(CMAKE_BUILD_RPATH
  "${TILEATTN_NVRTC_H_DIR}/../lib" "${TILEATTN_NVRTC_H_DIR}/../../cuda_nvrtc/lib")
add_link_options(LINKER:--disable-new-dtags)

function(tileattn_use_internals target)
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/src")
  target_include_directories(${target} SYSTEM PRIVATE ${TILEATTN_CUDA_INCLUDE_DIRS})
  target_link_libraries(${target} PRIVATE tileattn)
  # Optimising would cost longer to compile than the tests take to run.
  target_compile_options(${target} PRIVATE -O0)
  tileattn_enable_warnings(${target})
  tileattn_unite_folders(${target})
endfunction()

# The other arguments are its sources.
function(tileattn_add_test_program target)
  add_executable(${target} ${ARGN})
  target_link_libraries(${target} PRIVATE GTest::gmock GTest::gtest_main)
  tileattn_use_internals(${target})
endfunction()

foreach(mock IN ITEMS mock_driver mock_nvrtc)
  add_library(${mock} MODULE cpp/runtime_${mock}.cpp)
  target_include_directories(${mock} SYSTEM PRIVATE ${TILEATTN_CUDA_INCLUDE_DIRS})
  target_link_libraries(${mock} PRIVATE ${CMAKE_DL_LIBS})
  tileattn_enable_warnings(${mock})
endforeach()

file(GLOB test_sources CONFIGURE_DEPENDS cpp/*_test.cpp)
file(GLOB gpu_test_sources CONFIGURE_DEPENDS cpp/*_gpu_test.cpp)
list(REMOVE_ITEM test_sources ${gpu_test_sources})

tileattn_add_test_program(tileattn_tests ${test_sources})
add_dependencies(tileattn_tests mock_driver mock_nvrtc)
target_compile_definitions(tileattn_tests PRIVATE
  TILEATTN_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data"
  TILEATTN_MOCK_DRIVER="$<TARGET_FILE:mock_driver>" TILEATTN_MOCK_NVRTC="$<TARGET_FILE:mock_nvrtc>")
target_precompile_headers(tileattn_tests PRIVATE <gmock/gmock.h> <filesystem> <future> <random>)
# The float64 reference is the exception: it does real work.
set_source_files_properties(
  cpp/cpu_amx_test.cpp cpp/cpu_backward_test.cpp cpp/cpu_fp8_test.cpp cpp/cpu_kernel_test.cpp
  cpp/cpu_kv_splits_test.cpp
  PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)

# The AMX kernels once more, on a model of the tile instructions and without AVX-512.
if(TARGET tileattn_cpu_amx)
  tileattn_add_instruction_set(tileattn_tests amx_model -DTILEATTN_AMX -DTILEATTN_FMA_ISA=baseline
    -O1 -Wno-psabi -include "${CMAKE_CURRENT_SOURCE_DIR}/cpp/amx_model.hpp")
  target_sources(tileattn_tests PRIVATE cpp/amx_model.cpp)
  set_source_files_properties(cpp/amx_model.cpp
    PROPERTIES COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)
endif()
gtest_discover_tests(tileattn_tests DISCOVERY_MODE PRE_TEST)

tileattn_add_test_program(tileattn_gpu_tests ${gpu_test_sources})
gtest_discover_tests(tileattn_gpu_tests DISCOVERY_MODE PRE_TEST PROPERTIES LABELS gpu)

set(emulator_environment
  "TILEATTN_DRIVER=$<TARGET_FILE:tileattn_emulator>"
  "TILEATTN_NVRTC=$<TARGET_FILE:tileattn_emulator>"
  "TILEATTN_CACHE_DIR=${CMAKE_BINARY_DIR}/emulator-cache")

add_subdirectory(compile_gate)
add_subdirectory(conformance)
add_subdirectory(emulator)
add_subdirectory(manual)
add_subdirectory(packaging)

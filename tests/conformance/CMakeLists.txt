set(skip_status 77)

# One file of tests for each header of src/device/ptx.
file(GLOB conformance_sources CONFIGURE_DEPENDS *.cpp)
add_executable(tileattn_conformance ${conformance_sources})
add_dependencies(tileattn_conformance tileattn_emulator)
target_compile_definitions(tileattn_conformance PRIVATE TILEATTN_SKIP_STATUS=${skip_status})
target_link_libraries(tileattn_conformance PRIVATE GTest::gtest)
tileattn_use_internals(tileattn_conformance)

add_test(NAME conformance.sources COMMAND tileattn_conformance --gtest_filter=ProbeSources.*)

add_test(NAME conformance.emulated COMMAND tileattn_conformance --gtest_filter=-ProbeSources.*)
set_tests_properties(conformance.emulated PROPERTIES
  LABELS emulated
  ENVIRONMENT "${emulator_environment}")

# One process for all tests, because CUDA is slow to start.
add_test(NAME conformance.gpu
  COMMAND tileattn_conformance --skip-without-gpu --gtest_filter=-ProbeSources.*)
set_tests_properties(conformance.gpu PROPERTIES
  LABELS gpu
  SKIP_RETURN_CODE ${skip_status}
  ENVIRONMENT "TILEATTN_CACHE_DIR=${CMAKE_BINARY_DIR}/gpu-cache")

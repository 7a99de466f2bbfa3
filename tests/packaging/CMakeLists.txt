# Installs the library, then builds and runs the examples against that copy, as a user would.

set(prefix "${CMAKE_CURRENT_BINARY_DIR}/prefix")
set(examples "${CMAKE_CURRENT_BINARY_DIR}/examples")

add_test(NAME Package.Installs
  COMMAND "${CMAKE_COMMAND}" --install "${PROJECT_BINARY_DIR}" --prefix "${prefix}")
set_tests_properties(Package.Installs PROPERTIES FIXTURES_SETUP installed)

# Configures the project in that folder, which fails if it finds something amiss.
function(tileattn_add_configure_test name folder)
  add_test(NAME ${name}
    COMMAND "${CMAKE_COMMAND}" -G "${CMAKE_GENERATOR}" -S "${CMAKE_CURRENT_SOURCE_DIR}/${folder}"
      -B "${CMAKE_CURRENT_BINARY_DIR}/${folder}" "-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}" ${ARGN})
endfunction()

tileattn_add_configure_test(Package.IgnoresTheSettingsOfAParent parent
  "-DTILEATTN_CUDA_H_DIR=${TILEATTN_CUDA_H_DIR}" "-DTILEATTN_NVRTC_H_DIR=${TILEATTN_NVRTC_H_DIR}")

tileattn_add_configure_test(Package.ServesEarlierVersions versions "-DCMAKE_PREFIX_PATH=${prefix}")
set_tests_properties(Package.ServesEarlierVersions PROPERTIES FIXTURES_REQUIRED installed)

add_test(NAME Package.BuildsTheExamples
  COMMAND "${CMAKE_CTEST_COMMAND}"
    --build-and-test "${PROJECT_SOURCE_DIR}/examples/cpp" "${examples}"
    --build-generator "${CMAKE_GENERATOR}" --build-noclean
    --build-options "-DCMAKE_PREFIX_PATH=${prefix}" "-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}"
                    "-DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS}")
set_tests_properties(Package.BuildsTheExamples PROPERTIES
  FIXTURES_REQUIRED installed FIXTURES_SETUP examples)

add_test(NAME Package.RunsTheCpuExample COMMAND "${examples}/cpu_attention")
set_tests_properties(Package.RunsTheCpuExample PROPERTIES FIXTURES_REQUIRED examples)

find_package(CUDAToolkit QUIET)
add_test(NAME Package.RunsTheCudaExample COMMAND "${examples}/cuda_attention")
set_tests_properties(Package.RunsTheCudaExample PROPERTIES
  FIXTURES_REQUIRED examples
  LABELS gpu
  SKIP_REGULAR_EXPRESSION "^skipped"
  DISABLED $<NOT:$<BOOL:${CUDAToolkit_FOUND}>>
  ENVIRONMENT "TILEATTN_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache")

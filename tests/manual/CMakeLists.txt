# Writes the nth C++ block of docs/cpp.md to cpp_<n>.inc, with the CPU in place of the GPU.

set(page "${PROJECT_SOURCE_DIR}/docs/cpp.md")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${page}")
file(READ "${page}" rest)
set(n 0)
while(rest MATCHES "```cpp\n([^`]*)```(.*)")
  set(rest "${CMAKE_MATCH_2}")
  string(REPLACE "Device::cuda(0)" "Device::cpu()" block "${CMAKE_MATCH_1}")
  math(EXPR n "${n} + 1")
  file(CONFIGURE OUTPUT cpp_${n}.inc CONTENT "@block@" @ONLY)
endwhile()

# Like a user's program, it sees only the public headers.
add_executable(manual_tests manual_test.cpp)
target_include_directories(manual_tests PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(manual_tests PRIVATE tileattn::tileattn GTest::gmock GTest::gtest_main)
target_compile_options(manual_tests PRIVATE -O0)
tileattn_enable_warnings(manual_tests)
gtest_discover_tests(manual_tests DISCOVERY_MODE PRE_TEST)

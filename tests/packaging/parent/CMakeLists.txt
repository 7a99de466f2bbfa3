# Another project's wheel, with tileattn as a subdirectory and settings that must not reach it.
cmake_minimum_required(VERSION 3.20...3.31)
project(parent LANGUAGES CXX)

set(SKBUILD 2)
set(BUILD_SHARED_LIBS ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_UNITY_BUILD ON)
add_compile_options(-ffast-math)
add_subdirectory(../../.. tileattn)

function(expect property pattern)
  get_target_property(value tileattn::tileattn ${property})
  if(NOT value MATCHES "${pattern}")
    message(SEND_ERROR "${property} is ${value}, which does not match ${pattern}")
  endif()
endfunction()

expect(COMPILE_OPTIONS "-ffast-math;.*-fno-fast-math")
expect(CXX_VISIBILITY_PRESET default)
expect(UNITY_BUILD OFF)
if(TARGET _core)
  message(SEND_ERROR "tileattn's Python module would go into the parent's wheel")
endif()

cmake_minimum_required(VERSION 3.20...3.31)

# pyproject.toml is the one place that states the version.
file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(tileattn VERSION ${version} LANGUAGES CXX)

option(TILEATTN_BUILD_PYTHON "Build the Python extension module, as pip always does" OFF)
option(TILEATTN_BUILD_TESTS "Build the C++ tests" OFF)
option(TILEATTN_WERROR "Treat warnings as errors" OFF)
# SKBUILD is also set in the wheel of another project, which has this one as a subdirectory.
set(is_built_by_pip OFF)
if(SKBUILD AND CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  set(is_built_by_pip ON)
endif()
option(TILEATTN_UNITY_BUILD "Compile each folder as one file: faster, except after an edit"
  ${is_built_by_pip})

if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_UNITY_BUILD OFF)  # its batches could join files that use the same names

include(cmake/CudaHeaders.cmake)
include(cmake/UnityBuild.cmake)
include(cmake/Warnings.cmake)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS
  src/api/*.cpp src/core/*.cpp src/cuda/*.cpp src/runtime/*.cpp src/util/*.cpp)
add_library(tileattn ${sources})
add_library(tileattn::tileattn ALIAS tileattn)
target_compile_features(tileattn PUBLIC cxx_std_20)
if(BUILD_SHARED_LIBS)
  set_target_properties(tileattn PROPERTIES CXX_VISIBILITY_PRESET default)
else()
  # The Python module then calls the library directly, and cannot clash with another copy of it.
  set_target_properties(tileattn PROPERTIES CXX_VISIBILITY_PRESET hidden)
endif()
# The CPU kernels need infinities, NaN and exact rounding, whatever flags the build was given.
target_compile_options(tileattn PRIVATE -fno-fast-math)
target_include_directories(tileattn
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  PRIVATE src)
target_include_directories(tileattn SYSTEM PRIVATE ${TILEATTN_CUDA_INCLUDE_DIRS})
target_link_libraries(tileattn PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# Reading these is most of the time that a file takes to compile.
target_precompile_headers(tileattn PRIVATE <algorithm> <array> <atomic> <filesystem> <functional>
  <mutex> <optional> <span> <sstream> <string> <variant> <vector>)
tileattn_enable_warnings(tileattn)

include(cmake/EmbedSources.cmake)
add_subdirectory(src/cpu)
tileattn_unite_folders(tileattn)

if(is_built_by_pip OR TILEATTN_BUILD_PYTHON)
  add_subdirectory(python)
endif()

if(TILEATTN_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

# A wheel holds only the Python package.
if(NOT SKBUILD)
  include(cmake/Install.cmake)
endif()

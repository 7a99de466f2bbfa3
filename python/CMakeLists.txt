find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
  ${SKBUILD_SABI_COMPONENT})
if(NOT nanobind_DIR AND NOT nanobind_ROOT)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS binding/*.cpp)
# STABLE_ABI takes effect only in a wheel that asks for it, as that of `make wheel` does.
nanobind_add_module(_core STABLE_ABI NB_DOMAIN tileattn ${binding_sources})
# nanobind optimises for size, but these run in every call.
set_source_files_properties(binding/attention.cpp binding/call.cpp binding/exchange.cpp
  PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O2>)
target_compile_definitions(_core PRIVATE TILEATTN_VERSION="${PROJECT_VERSION}")
target_include_directories(_core PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_include_directories(_core SYSTEM PRIVATE "${NB_DIR}/include" ${Python_INCLUDE_DIRS}
  "${PROJECT_SOURCE_DIR}/third_party")
target_link_libraries(_core PRIVATE tileattn)
tileattn_enable_warnings(_core)
tileattn_unite_folders(_core)
foreach(library nanobind-static nanobind-static-abi3)
  if(TARGET ${library})
    tileattn_unite_folders(${library})
  endif()
endforeach()

install(TARGETS _core LIBRARY DESTINATION tileattn COMPONENT python)

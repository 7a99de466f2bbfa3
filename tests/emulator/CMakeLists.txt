# One library that stands in for both the CUDA driver and NVRTC.
file(GLOB emulator_sources CONFIGURE_DEPENDS api/*.cpp instructions/*.cpp machine/*.cpp)
add_library(tileattn_emulator SHARED ${emulator_sources})
target_include_directories(tileattn_emulator PRIVATE
  . "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/src")
target_include_directories(tileattn_emulator SYSTEM PRIVATE ${TILEATTN_CUDA_INCLUDE_DIRS})
target_compile_definitions(tileattn_emulator PRIVATE
  EMULATOR_COMPILER="${CMAKE_CXX_COMPILER}"
  EMULATOR_SUBSTITUTE="${CMAKE_CURRENT_SOURCE_DIR}/substitute")
# Sanitizers lose track of a stack that is switched under them.
target_compile_options(tileattn_emulator PRIVATE -O3 -fno-sanitize=all -fno-semantic-interposition)
# It runs only where it is built. Fused products would make its results depend on that machine.
if(NOT CMAKE_CROSSCOMPILING)
  target_compile_options(tileattn_emulator PRIVATE -march=native -ffp-contract=off)
endif()
target_link_options(tileattn_emulator PRIVATE -fno-sanitize=all LINKER:-Bsymbolic)
target_link_libraries(tileattn_emulator PRIVATE ${CMAKE_DL_LIBS})
tileattn_enable_warnings(tileattn_emulator)
tileattn_unite_folders(tileattn_emulator)

tileattn_add_test_program(emulator_checks checks_test.cpp ../conformance/probe.cpp)
add_dependencies(emulator_checks tileattn_emulator)
target_include_directories(emulator_checks PRIVATE ..)
add_test(NAME emulator.checks COMMAND emulator_checks)
set_tests_properties(emulator.checks PROPERTIES LABELS emulated ENVIRONMENT "${emulator_environment}")

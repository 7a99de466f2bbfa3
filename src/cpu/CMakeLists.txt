target_sources(tileattn PRIVATE
  backend.cpp backward_schedule.cpp dispatch.cpp gradient_sums.cpp schedule.cpp sequences.cpp
  simd/append.cpp simd/merge.cpp)

# Builds the kernels into the namespace tileattn::cpu::<isa>. The other arguments are compiler flags.
function(tileattn_add_instruction_set isa)
  set(objects tileattn_cpu_${isa})
  add_library(${objects} OBJECT simd/backward.cpp simd/forward.cpp)
  set_target_properties(${objects} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden INTERPROCEDURAL_OPTIMIZATION OFF)
  target_compile_features(${objects} PRIVATE cxx_std_20)
  target_include_directories(${objects} PRIVATE $<TARGET_PROPERTY:tileattn,INCLUDE_DIRECTORIES>)
  target_compile_definitions(${objects} PRIVATE TILEATTN_ISA=${isa} TILEATTN_ISA_NAME="${isa}")
  # The kernels write a * b + c and rely on the compiler to fuse it.
  target_compile_options(${objects} PRIVATE
    $<TARGET_PROPERTY:tileattn,COMPILE_OPTIONS> -ffp-contract=fast ${ARGN})
  target_sources(tileattn PRIVATE $<TARGET_OBJECTS:${objects}>)
endfunction()

tileattn_add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  tileattn_add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  tileattn_add_instruction_set(avx512 -mavx512f -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  tileattn_add_instruction_set(neon -DTILEATTN_NEON)
endif()

target_sources(tileattn PRIVATE
  backend.cpp backward_schedule.cpp captured_gradient.cpp captured_loads.cpp classify.cpp
  dispatch.cpp gradient_sums.cpp interpreter.cpp interval_evaluator.cpp mask_mod.cpp
  operation_kernels.cpp schedule.cpp score_mod.cpp sequences.cpp simd/append.cpp simd/merge.cpp)

# Builds the kernels into the namespace tileattn::cpu::<isa>, as a part of `target`. The other
# arguments are compiler flags.
function(tileattn_add_instruction_set target isa)
  set(objects tileattn_cpu_${isa})
  set(folder "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/simd")
  add_library(${objects} OBJECT "${folder}/backward.cpp" "${folder}/forward.cpp")
  set_target_properties(${objects} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden INTERPROCEDURAL_OPTIMIZATION OFF)
  target_compile_features(${objects} PRIVATE cxx_std_20)
  target_include_directories(${objects} PRIVATE $<TARGET_PROPERTY:tileattn,INCLUDE_DIRECTORIES>)
  target_compile_definitions(${objects} PRIVATE TILEATTN_ISA=${isa} TILEATTN_ISA_NAME="${isa}")
  # The kernels write a * b + c and rely on the compiler to fuse it.
  target_compile_options(${objects} PRIVATE
    $<TARGET_PROPERTY:tileattn,COMPILE_OPTIONS> -ffp-contract=fast ${ARGN})
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:${objects}>)
endfunction()

tileattn_add_instruction_set(tileattn baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  tileattn_add_instruction_set(tileattn avx2 -mavx2 -mfma -mf16c)
  tileattn_add_instruction_set(tileattn avx512 -mavx512f -mfma -mf16c)
  tileattn_add_instruction_set(tileattn amx -DTILEATTN_AMX -DTILEATTN_FMA_ISA=avx512
    -mamx-tile -mamx-bf16 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mprfchw)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  tileattn_add_instruction_set(tileattn neon -DTILEATTN_NEON)
endif()

# Native builds of the generated CUDA. `pip install` does not need this; see docs/gpu.md.
cmake_minimum_required(VERSION 3.24)
project(omniquant_kernels LANGUAGES CXX)

option(OMNIQUANT_CUDA "Build the kernel library and omniquant_check with nvcc" ON)
option(OMNIQUANT_EMULATION "Build the same checks for the CPU, for ctest" ON)
set(OMNIQUANT_PYTHON "${PROJECT_SOURCE_DIR}/.venv/bin/python" CACHE FILEPATH
  "A Python with this project installed")
set(OMNIQUANT_SHAPE "llama-7b" CACHE STRING "The model whose matrices the library holds")
set(OMNIQUANT_SCHEMES "fp16;w4g128;w3g128;w2g128" CACHE STRING "The schemes of those matrices")
set(OMNIQUANT_CASES "." CACHE STRING "A regex for the names of the edge cases to check")
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 80 86 89 90 120)
endif()
if(NOT EXISTS "${OMNIQUANT_PYTHON}")
  message(FATAL_ERROR
    "${OMNIQUANT_PYTHON} is missing; run scripts/test.sh or set OMNIQUANT_PYTHON.")
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)

# Every kernel config runs on every GPU. The configs of the first architecture are the ones built.
list(GET CMAKE_CUDA_ARCHITECTURES 0 first_architecture)
string(REGEX MATCH "^[0-9]+" compute_capability "${first_architecture}")
if(NOT compute_capability OR compute_capability LESS 80)
  message(FATAL_ERROR "Set CMAKE_CUDA_ARCHITECTURES to numbers of 80 or more, such as \"90;80\".")
endif()

file(GLOB_RECURSE generator_sources CONFIGURE_DEPENDS
  native/*.py tvm_schedules/*.py tvm_schedules/*.json)

# Writes kernels.cu and the test case of each edge case into `directory`.
function(generate_kernels directory)
  add_custom_command(OUTPUT "${directory}/kernels.cu"
    COMMAND "${OMNIQUANT_PYTHON}" -m native.generate "${directory}"
            --architecture "sm_${compute_capability}" --cases "${OMNIQUANT_CASES}" ${ARGN}
    DEPENDS ${generator_sources} WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" VERBATIM)
endfunction()

if(OMNIQUANT_CUDA)
  enable_language(CUDA)
  set(generated "${PROJECT_BINARY_DIR}/generated")
  list(TRANSFORM OMNIQUANT_SCHEMES PREPEND "--schemes=" OUTPUT_VARIABLE scheme_options)
  generate_kernels("${generated}" --shape "${OMNIQUANT_SHAPE}" ${scheme_options})
  add_library(omniquant_kernels "${generated}/kernels.cu")
  set_target_properties(omniquant_kernels PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_include_directories(omniquant_kernels PUBLIC
    native ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  # The flags with which TVM compiles the same source.
  target_compile_options(omniquant_kernels PRIVATE
    -O3 --use_fast_math --ptxas-options=--register-usage-level=10 -w)
  add_executable(omniquant_check native/check.cc)
  target_link_libraries(omniquant_check PRIVATE omniquant_kernels)
endif()

if(OMNIQUANT_EMULATION)
  set(emulated "${PROJECT_BINARY_DIR}/emulated")
  generate_kernels("${emulated}")
  file(GLOB rewriter_sources CONFIGURE_DEPENDS tests/emulation/*.py)
  add_custom_command(OUTPUT "${emulated}/kernels.cc"
    COMMAND "${OMNIQUANT_PYTHON}" -m tests.emulation.rewrite_file
            "${emulated}/kernels.cu" "${emulated}/kernels.cc"
    DEPENDS "${emulated}/kernels.cu" ${rewriter_sources} WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")

  file(GLOB emulator_sources CONFIGURE_DEPENDS tests/emulation/src/*.cc)
  add_library(emulator STATIC ${emulator_sources} tests/emulation/host/driver.cc)
  target_include_directories(emulator PUBLIC tests/emulation/include)
  target_compile_options(emulator PRIVATE -O2 PUBLIC -fno-strict-aliasing -ffp-contract=off)

  add_executable(omniquant_check_emulated native/check.cc "${emulated}/kernels.cc")
  set(sanitizer -fsanitize=address,alignment -fno-sanitize-recover=all)
  target_include_directories(omniquant_check_emulated PRIVATE native)
  target_compile_options(omniquant_check_emulated PRIVATE -O1 -g1 -w ${sanitizer})
  target_link_options(omniquant_check_emulated PRIVATE ${sanitizer})
  target_link_libraries(omniquant_check_emulated PRIVATE emulator)

  enable_testing()
  foreach(order forward reverse)
    add_test(NAME "emulated_${order}" COMMAND omniquant_check_emulated "${emulated}")
    set_tests_properties("emulated_${order}" PROPERTIES ENVIRONMENT
      "EMULATION_ORDER=${order};ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0")
  endforeach()
endif()

# Nothing in kpad is compiled. This file gives CMake users kpad_add_model(), and the lit suite:
#   cmake -B build -DPython3_EXECUTABLE="$PWD/.venv/bin/python"
#   cmake --build build --target check-kpad
cmake_minimum_required(VERSION 3.20)
project(kpad LANGUAGES NONE)

include(cmake/kpadConfig.cmake)
if(NOT CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  return()  # another project has added this folder, for the function
endif()

if(NOT Python3_EXECUTABLE AND NOT DEFINED ENV{VIRTUAL_ENV}
   AND EXISTS "${PROJECT_SOURCE_DIR}/.venv/bin/python")
  set(Python3_EXECUTABLE "${PROJECT_SOURCE_DIR}/.venv/bin/python")
endif()
find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)
get_filename_component(python_bin "${Python3_EXECUTABLE}" DIRECTORY)
find_program(KPAD_LIT lit HINTS "${python_bin}")
if(NOT KPAD_LIT)
  message(FATAL_ERROR "No lit beside ${Python3_EXECUTABLE}. Run tools/test once, "
                      "or pip install -e '.[test]'.")
endif()

enable_testing()
file(GLOB_RECURSE lit_files CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/test/lit"
     "${PROJECT_SOURCE_DIR}/test/lit/*.mlir")
list(FILTER lit_files EXCLUDE REGEX "(^|/)(Inputs|Output)/")
foreach(file IN LISTS lit_files)
  add_test(NAME "lit/${file}"
           COMMAND "${KPAD_LIT}" --verbose "${PROJECT_SOURCE_DIR}/test/lit/${file}")
  set_tests_properties("lit/${file}" PROPERTIES ENVIRONMENT "PATH=${python_bin}:$ENV{PATH}")
endforeach()

add_custom_target(check-kpad
  COMMAND "${CMAKE_CTEST_COMMAND}" --output-on-failure --no-tests=error
  USES_TERMINAL)

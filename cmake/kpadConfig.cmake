# kpad_add_model(<name> MODEL <file> [STATIC | SHARED]
#                [SHAPES <input>=<1x128>...] [TARGET <target>] [VSCALE <n>] [PRECISION <type>]
#                [OPTIONS <argument of `kpad compile`>...] [DEPENDS <file>...])
#
# Compiles a model into the library <name>, whose header is <name>.h. See docs/deployment.md.

# This file is in cmake/ of a checkout, or in share/cmake/kpad/ of an environment.
find_program(KPAD_EXECUTABLE kpad
  HINTS "${CMAKE_CURRENT_LIST_DIR}/../../../bin" "${CMAKE_CURRENT_LIST_DIR}/../.venv/bin"
  NO_CMAKE_FIND_ROOT_PATH DOC "The kpad command")

function(kpad_add_model name)
  cmake_parse_arguments(PARSE_ARGV 1 arg
    "STATIC;SHARED" "MODEL;TARGET;VSCALE;PRECISION" "SHAPES;OPTIONS;DEPENDS")
  if(NOT arg_MODEL OR arg_UNPARSED_ARGUMENTS OR arg_KEYWORDS_MISSING_VALUES)
    message(FATAL_ERROR "kpad_add_model(${name}) takes MODEL <file>, and optionally STATIC or "
                        "SHARED, SHAPES, TARGET, VSCALE, PRECISION, OPTIONS and DEPENDS")
  endif()
  if(NOT KPAD_EXECUTABLE)
    message(FATAL_ERROR "There is no kpad command on PATH. Install kpad, or set KPAD_EXECUTABLE.")
  endif()
  if(NOT CMAKE_C_COMPILER_LOADED)
    message(FATAL_ERROR "kpad_add_model(${name}) needs C among the project's LANGUAGES.")
  endif()

  if(NOT arg_TARGET AND CMAKE_CROSSCOMPILING)
    set(arg_TARGET "${CMAKE_SYSTEM_PROCESSOR}-linux-gnu")
  endif()
  set(options ${arg_OPTIONS})
  foreach(key TARGET VSCALE PRECISION)
    if(DEFINED arg_${key})
      string(TOLOWER "${key}" option)
      list(APPEND options "--${option}=${arg_${key}}")
    endif()
  endforeach()
  foreach(shape IN LISTS arg_SHAPES)
    list(APPEND options "--shape=${shape}")
  endforeach()

  get_filename_component(model "${arg_MODEL}" ABSOLUTE)
  if(EXISTS "${model}.data")  # where exporters put the weights
    list(APPEND arg_DEPENDS "${model}.data")
  endif()
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/kpad/${name}")
  set(files "${folder}/${name}.c" "${folder}/${name}.h" "${folder}/${name}.kernels.o")
  add_custom_command(
    OUTPUT ${files}
    COMMAND "${CMAKE_COMMAND}" -E make_directory "${folder}"
    COMMAND "${KPAD_EXECUTABLE}" compile "${model}" --emit=c "--output=${folder}/${name}.c" ${options}
    DEPENDS "${model}" "${KPAD_EXECUTABLE}" ${arg_DEPENDS}
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    COMMENT "Compiling the model ${name}"
    VERBATIM)

  set(kind "")
  if(arg_SHARED)
    set(kind SHARED)
  elseif(arg_STATIC)
    set(kind STATIC)
  endif()
  add_library(${name} ${kind} ${files})
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET default)
  target_compile_features(${name} PRIVATE c_std_11)
  target_include_directories(${name} PUBLIC "$<BUILD_INTERFACE:${folder}>")
  find_package(Threads)
  if(CMAKE_USE_PTHREADS_INIT)
    target_link_libraries(${name} PRIVATE Threads::Threads)
  else()
    target_compile_definitions(${name} PRIVATE KPAD_NO_THREADS)
  endif()
endfunction()

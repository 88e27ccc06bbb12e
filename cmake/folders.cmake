# Sets `result` to the sources under `folders`, but for those that match the pattern `except`.
function(quench_sources result folders except)
  list(TRANSFORM folders APPEND "/*.cpp")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folders})
  if(except)
    list(FILTER sources EXCLUDE REGEX "${except}")
  endif()
  if(NOT sources)
    set(sources ${PROJECT_BINARY_DIR}/empty.cpp)
    file(CONFIGURE OUTPUT ${sources} CONTENT "\n")
  endif()
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

# A folder may hold an extra.cmake, for flags or files that only its own target needs.
function(quench_include_extra folder)
  file(GLOB extra CONFIGURE_DEPENDS ${folder}/extra.cmake)
  if(extra)
    include(${extra})
  endif()
endfunction()

# With QUENCH_UNITY, compiles the target's sources in each folder as one file, but for those that have
# flags of their own. Unlike CMake's unity files, these use relative paths, so that ccache serves
# every checkout.
function(quench_unite target)
  if(NOT QUENCH_UNITY)
    return()
  endif()
  get_target_property(sources ${target} SOURCES)
  set(kept "")
  set(units "")
  foreach(source IN LISTS sources)
    get_source_file_property(options ${source} COMPILE_OPTIONS)
    get_source_file_property(definitions ${source} COMPILE_DEFINITIONS)
    cmake_path(IS_PREFIX PROJECT_BINARY_DIR ${source} is_generated)
    cmake_path(IS_PREFIX CMAKE_CURRENT_SOURCE_DIR ${source} is_own)
    if(options OR definitions OR is_generated OR NOT is_own)
      list(APPEND kept ${source})
      continue()
    endif()
    cmake_path(GET source PARENT_PATH folder)
    file(RELATIVE_PATH unit ${PROJECT_SOURCE_DIR} ${folder})
    string(MAKE_C_IDENTIFIER ${unit} unit)
    file(RELATIVE_PATH included ${PROJECT_BINARY_DIR}/unity ${source})
    string(APPEND text_of_${unit} "#include \"${included}\"\n")
    list(APPEND units ${unit})
  endforeach()
  list(REMOVE_DUPLICATES units)
  foreach(unit IN LISTS units)
    set(file ${PROJECT_BINARY_DIR}/unity/${unit}.cpp)
    file(CONFIGURE OUTPUT ${file} CONTENT "${text_of_${unit}}")
    list(APPEND kept ${file})
  endforeach()
  set_target_properties(${target} PROPERTIES SOURCES "${kept}")
  # GCC takes an anonymous namespace in an included file for a header's.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endfunction()

# Makes the static library quench_<name> of src/<folder>.
function(quench_library folder)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" EXCEPT USES)
  cmake_path(GET folder FILENAME name)
  quench_sources(sources ${PROJECT_SOURCE_DIR}/src/${folder} "${arg_EXCEPT}")
  add_library(quench_${name} STATIC ${sources})
  target_link_libraries(quench_${name} PUBLIC ${arg_USES})
  quench_include_extra(${PROJECT_SOURCE_DIR}/src/${folder})
  quench_unite(quench_${name})
endfunction()

# For code that is slow to optimise, and gains nothing from it. The sanitizers choose their own level.
function(quench_optimise_lightly target)
  if(NOT QUENCH_SANITIZE)
    target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
  endif()
endfunction()

# Gives `target` the definition of embedded_headers().
function(quench_embed_kernels target)
  set(folder ${PROJECT_SOURCE_DIR}/src/cuda/kernels)
  set(script ${PROJECT_SOURCE_DIR}/cmake/embed_kernels.cmake)
  set(output ${PROJECT_BINARY_DIR}/embedded_headers.cpp)
  file(GLOB headers CONFIGURE_DEPENDS RELATIVE ${folder} ${folder}/*.cuh)
  list(TRANSFORM headers PREPEND ${folder}/ OUTPUT_VARIABLE paths)
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${CMAKE_COMMAND} -DFOLDER=${folder} "-DHEADERS=${headers}" -DOUTPUT=${output}
            -P ${script}
    DEPENDS ${paths} ${script}
    COMMENT "Embedding the CUDA kernels"
    VERBATIM)
  target_sources(${target} PRIVATE ${output})
endfunction()

# Gives `target` the text of each file, as quench::embedded::page_css for page.css.
function(quench_embed_text target)
  set(script ${PROJECT_SOURCE_DIR}/cmake/embed_text.cmake)
  foreach(file IN LISTS ARGN)
    cmake_path(GET file FILENAME name)
    string(MAKE_C_IDENTIFIER ${name} name)
    set(output ${PROJECT_BINARY_DIR}/embedded_${name}.cpp)
    add_custom_command(
      OUTPUT ${output}
      COMMAND ${CMAKE_COMMAND} -DINPUT=${file} -DNAME=${name} -DOUTPUT=${output} -P ${script}
      DEPENDS ${file} ${script}
      COMMENT "Embedding ${name}"
      VERBATIM)
    target_sources(${target} PRIVATE ${output})
  endforeach()
endfunction()

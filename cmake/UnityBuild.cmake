# With TILEATTN_UNITY_BUILD, compiles the target's sources of each folder as one file. Most of a
# small file's time goes into the standard headers, which are then read and instantiated once.
function(tileattn_unite_folders target)
  if(NOT TILEATTN_UNITY_BUILD)
    return()
  endif()
  set_target_properties(${target} PROPERTIES
    UNITY_BUILD ON UNITY_BUILD_MODE GROUP DISABLE_PRECOMPILE_HEADERS ON)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source NORMALIZE OUTPUT_VARIABLE folder)
    cmake_path(GET folder PARENT_PATH folder)
    string(REGEX REPLACE "(/src/[a-z]+)/[a-z0-9]+$" "\\1" folder "${folder}")  # with subfolders
    cmake_path(GET folder FILENAME group)
    if(source MATCHES "backward[^/]*$")  # these mirror the forward's files, names and all
      string(APPEND group _backward)
    endif()
    set_source_files_properties("${source}" PROPERTIES UNITY_GROUP "${group}")
  endforeach()
endfunction()

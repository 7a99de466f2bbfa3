# Installs the library, its headers and the package that find_package(tileattn) reads.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/tileattn")
# Any release may add a field to a struct, so a program must load the one it was compiled with.
set_target_properties(tileattn PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION})

install(TARGETS tileattn EXPORT tileattn-targets INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/tileattn TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
install(EXPORT tileattn-targets NAMESPACE tileattn:: DESTINATION "${package_dir}")

# A program's source keeps compiling with later releases.
write_basic_package_version_file(tileattn-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/tileattn-config.cmake "${PROJECT_BINARY_DIR}/tileattn-config-version.cmake"
  DESTINATION "${package_dir}")

include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_DATADIR}/cmake/shardopt)
install(DIRECTORY include/ kernels/ DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS shardopt EXPORT shardopt)
install(EXPORT shardopt NAMESPACE shardopt:: FILE shardopt-targets.cmake DESTINATION ${package_dir})
write_basic_package_version_file(shardopt-config-version.cmake COMPATIBILITY SameMinorVersion ARCH_INDEPENDENT)
install(FILES cmake/shardopt-config.cmake ${PROJECT_BINARY_DIR}/shardopt-config-version.cmake
        DESTINATION ${package_dir})

# The XPU module. tests/lanes links its runtime too.

expertd_library(expertd_xpu_headers PUBLIC expertd_gpu)
expertd_foreign_objects(runtime SOURCES runtime.cc HEADERS expertd_xpu_headers
                        COMMAND ${EXPERTD_SYCL_COMPILE})
expertd_foreign_objects(kernels SOURCES module.cc HEADERS expertd_xpu_headers
                        COMMAND ${EXPERTD_SYCL_COMPILE})
add_custom_target(expertd_xpu_runtime DEPENDS ${runtime})
set(EXPERTD_XPU_RUNTIME ${runtime} PARENT_SCOPE)

expertd_sycl_module(xpu ${EXPERTD_MODULE_DIR} ${kernels} ${runtime})
add_dependencies(expertd_xpu expertd_xpu_runtime)
install(FILES ${PROJECT_BINARY_DIR}/${EXPERTD_MODULE_DIR}/libexpertd_xpu.so
        DESTINATION ${EXPERTD_MODULE_DIR} COMPONENT runtime)

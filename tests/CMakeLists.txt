find_package(GTest REQUIRED)

foreach(folder IN ITEMS support ops cpu cuda hip lanes portable conformance weights service doors
                        ordered client faults fuzz demo bench)
  add_subdirectory(${folder})
endforeach()

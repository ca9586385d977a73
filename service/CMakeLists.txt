# Each folder may include only those before it.
foreach(folder IN ITEMS base device scheduler engine checkpoint placement models memory observe
                        handlers transport/ring transport/grpc main)
  add_subdirectory(${folder})
endforeach()

# Each folder may include only those before it.
foreach(folder IN ITEMS base device scheduler engine memory cache checkpoint placement models
                        observe handlers transport/ring transport/grpc main)
  add_subdirectory(${folder})
endforeach()

# Each folder may include only those before it. Most of a file's time goes to the same few headers,
# so most folders compile as one.
foreach(folder IN ITEMS base device scheduler engine checkpoint placement models memory observe
                        handlers transport/ring transport/grpc main)
  add_subdirectory(${folder})
endforeach()

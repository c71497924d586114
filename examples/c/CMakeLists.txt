# With kpad's environment active:
#   cmake -S examples/c -B build/c && cmake --build build/c && build/c/classify 3 1 4 1 5 7
cmake_minimum_required(VERSION 3.20)
project(classify LANGUAGES C)

find_package(kpad REQUIRED HINTS "${CMAKE_CURRENT_SOURCE_DIR}/../../cmake" NO_CMAKE_FIND_ROOT_PATH)
kpad_add_model(classifier MODEL classifier.onnxtxt SHAPES tokens=1x6)

add_executable(classify classify.c)
target_link_libraries(classify PRIVATE classifier)

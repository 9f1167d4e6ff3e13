# How llama.cpp is compiled, for .venv and for the image. It is read inside llama.cpp's project.

# llama-cpp-python switches on llama.cpp's `common` library, a third of the compile, which nothing
# here calls. This variable hides that setting.
set(LLAMA_BUILD_COMMON OFF)

# Has GCC prefetch in the loops of one file of kernels, and order their instructions before it
# assigns registers. The arguments after the file are GCC's parameters.
function(tune file)
    set(folder ${PROJECT_SOURCE_DIR}/ggml/src)
    if(NOT EXISTS ${folder}/ggml-cpu/${file})
        message(FATAL_ERROR "llama.cpp no longer has ${file}. Update scripts/lib/llama.cmake.")
    endif()
    # GCC's own limits would decline these loops.
    set(parameters ${ARGN}
        prefetch-dynamic-strides=0 min-insn-to-prefetch-ratio=0 prefetch-min-insn-to-mem-ratio=0)
    list(TRANSFORM parameters PREPEND --param=)
    # A latency becomes a distance by GCC's model of the processor, so every build gets one model.
    set_property(SOURCE ${folder}/ggml-cpu/${file} DIRECTORY ${folder} APPEND PROPERTY COMPILE_OPTIONS
        -mtune=generic -fschedule-insns -fsched-pressure -fprefetch-loop-arrays ${parameters})
endfunction()

# See "Compiling the kernels" in docs/engine.md.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
    # Several tokens. Four rows are read side by side, so the prefetches aim past them, 10 kB on, and
    # 1400 in flight make one for each row. The stride admits Q8_0's blocks of 34 bytes, and keeps
    # out AVX2's float kernels, which would lose a tenth.
    cmake_language(DEFER CALL tune llamafile/sgemm.cpp
        prefetch-latency=32000 simultaneous-prefetches=1400 prefetch-minimum-stride=33)
    # One token, and repacked weights. Both are read in order.
    cmake_language(DEFER CALL tune arch/x86/quants.c
        prefetch-latency=3000 simultaneous-prefetches=10000)
    cmake_language(DEFER CALL tune arch/x86/repack.cpp
        prefetch-latency=4000 simultaneous-prefetches=10000)
    # Attention, and F16 weights for one token.
    cmake_language(DEFER CALL tune vec.cpp prefetch-latency=400 simultaneous-prefetches=10000)
endif()

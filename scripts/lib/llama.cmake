# How llama.cpp is compiled, for .venv and for the image. It is read inside llama.cpp's project.

# llama-cpp-python switches on llama.cpp's `common` library, a third of the compile, which nothing
# here calls. This variable hides that setting.
set(LLAMA_BUILD_COMMON OFF)

# ggml's own threads meet without a system call, and can be told to sleep between steps.
set(GGML_OPENMP OFF)

# Has GCC prefetch in the loops of one file of kernels, as far ahead as it runs in that many cycles.
# Further arguments are options for the compiler.
function(prefetch file cycles)
    set(folder ${PROJECT_SOURCE_DIR}/ggml/src)
    if(NOT EXISTS ${folder}/ggml-cpu/${file})
        message(FATAL_ERROR "llama.cpp no longer has ${file}. Update scripts/lib/llama.cmake.")
    endif()
    set_property(SOURCE ${folder}/ggml-cpu/${file} DIRECTORY ${folder} APPEND PROPERTY COMPILE_OPTIONS
        -fprefetch-loop-arrays --param=prefetch-latency=${cycles} --param=prefetch-dynamic-strides=0
        # Cycles become bytes by GCC's model of the processor, so every build gets the same model.
        -mtune=generic
        # GCC's own limits would decline these loops.
        --param=min-insn-to-prefetch-ratio=0 --param=prefetch-min-insn-to-mem-ratio=0 ${ARGN})
endfunction()

# See "Compiling the kernels" in docs/engine.md.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
    # Several tokens. Four rows are read side by side, so the prefetches aim past them, 10 kB on, and
    # 1400 in flight make one for each row. The stride admits Q8_0's blocks of 34 bytes, and keeps
    # out AVX2's float kernels, which would lose a tenth.
    cmake_language(DEFER CALL prefetch llamafile/sgemm.cpp 32000
        --param=simultaneous-prefetches=1400 --param=prefetch-minimum-stride=33)
    # These read in order: one token, repacked weights, and attention. Ordering their instructions
    # before registers are assigned makes Q4_K's prompts a sixth faster.
    set(in_order --param=simultaneous-prefetches=10000 -fschedule-insns -fsched-pressure)
    cmake_language(DEFER CALL prefetch arch/x86/quants.c 3000 ${in_order})
    cmake_language(DEFER CALL prefetch arch/x86/repack.cpp 4000 ${in_order})
    cmake_language(DEFER CALL prefetch vec.cpp 400 ${in_order})
endif()

# llama-cpp-python switches on llama.cpp's `common` library, a third of the compile, which nothing
# here calls. Read inside llama.cpp's project, this variable hides that setting.
set(LLAMA_BUILD_COMMON OFF)
